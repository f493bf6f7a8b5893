"""The shared searches and fits that an analysis can request."""

from enum import StrEnum, auto


class Need(StrEnum):
    """A plain search excludes the query's own row. A strict one excludes its group and copies."""

    PLAIN_LISTS = auto()  # neighbor lists, with all images as prototypes
    STRICT_LISTS = auto()
    PLAIN_CURVE = auto()  # the 1-NN error at about three sizes a decade, up to all images
    STRICT_CURVE = auto()
    PLAIN_RUNS = auto()  # lists for each configured fraction and seed
    STRICT_RUNS = auto()  # the same, but only where the curve has no point
    FIRST_SEED = auto()  # plain lists for each fraction
    PLAIN_FITS = auto()  # each classifier, trained and tested for each seed
    STRICT_FITS = auto()
    TUNED_SVM = auto()  # the polynomial SVM's hyperparameters, from the predefined train part
    COMPONENTS = auto()  # the PCA of each seed
    SWEEPS = auto()  # each classifier on each number of principal components, for each seed
    SHAPES = auto()  # the shape features
    PREDICTIONS = auto()  # each recogniser's out-of-fold predictions
    SMALLER = auto()  # the same, from smaller training sets
    CLEANED = auto()  # the same, with the probable label errors corrected
    DOUBTS = auto()  # the probability that each label is wrong
    # The remaining needs apply to a field set, or to the unlabelled images of a data set.
    FIELD_SHAPES = auto()
    FIELD_LISTS = auto()  # their nearest training image by pixels
    COVERAGE = auto()
    TRANSFERS = auto()  # each recogniser's predictions for them
    REFERENCE_PREDICTIONS = auto()  # its out-of-fold predictions on the reference
    REFERENCE_LISTS = auto()


FIELD_NEEDS = list(Need)[list(Need).index(Need.FIELD_SHAPES) :]
