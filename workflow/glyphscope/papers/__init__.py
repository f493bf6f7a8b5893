"""The second paper's classifiers and PCA, and the verdicts on both papers' claims."""

from pathlib import Path

PAPER_SIZE = 832_612  # the number of digits in the first paper's dataset
SMALLEST_PAPER_SIZE = 833  # the prototype count at the first point of its error curve
CLAIMS_CAPTION = Path(__file__).with_name("claims.rst")
