"""Label noise: per-image error probabilities, the error count, systematic errors and junk."""
