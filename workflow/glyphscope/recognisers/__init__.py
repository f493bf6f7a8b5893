"""Recognisers: modules whose `run` takes a `TrainingTask` and returns probabilities."""
