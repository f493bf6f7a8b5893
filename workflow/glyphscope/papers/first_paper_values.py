"""The values that Uchida et al. report, for the claims, findings and figures."""

from glyphscope.papers import PAPER_SIZE

PAPER_LABEL = "Uchida et al."
PAPER_PATTERN_SIZE = 32  # pixels per side
# error = 1.27 N^-0.4. The prefactor is our reading of a misprint; see docs/methods.md.
PAPER_PREFACTOR = 1.27
PAPER_EXPONENT = 0.4
PAPER_ERROR = 0.0054  # measured at PAPER_SIZE prototypes
EXTRAPOLATION_FACTOR = 100
PAPER_EXTRAPOLATED_ERROR = 0.0011  # stated for EXTRAPOLATION_FACTOR times PAPER_SIZE
PAPER_CORRECT_DISTANCE = 100  # pixels; the mean with all prototypes
PAPER_INCORRECT_DISTANCES = (150, 200)  # pixels; the range given for the mean
PAPER_OUTLIER_K = 7
PAPER_OUTLIERS_PER_ERROR = 0.5  # outliers at PAPER_OUTLIER_K per 1-NN error, with all prototypes
PAPER_MIN_OUTLIER_FRACTION = 200 / PAPER_SIZE  # its outlier count never falls below 200
