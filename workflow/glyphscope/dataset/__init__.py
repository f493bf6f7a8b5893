"""The dataset type `Glyphs`, and the steps that build it: ingest, pack and label."""
