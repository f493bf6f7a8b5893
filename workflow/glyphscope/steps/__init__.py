"""The step graph, declared once and run over a memory store or a file store."""
