"""The keys of the artifacts that steps compute, with their paths in a study's cache."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from glyphscope.search import sizes

# The names of a fold's training sets. A subsample is named by its fraction.
ALL = "all"
HALF = "0.5"
THINNED = "thinned"
CLEANED = "cleaned"
SMALLER = "smaller"  # all reduced training sets, in one job
EACH_FOLD = "folds"  # all folds, in one job
SINGLE_THREADED_RECOGNISERS = "shape", "embeddings"  # several of these can train in one process
_MIN_TESTED_IMAGES = 25_000
_TRAINING_FRACTIONS = (0.0625, 0.125, 0.25, 0.5)

SHAPE_CANDIDATES = 8
REFERENCE_ONLY = "before"  # training on the reference alone, without the labelled field images

REFERENCE_PREFIX = "reference/"


class OrderKey(NamedTuple):
    file: str = "order.npy"


class ShardKey(NamedTuple):
    leave: str
    fraction: float
    seed: int
    shard: int
    shards: int


class FieldShardKey(NamedTuple):
    by: str
    shard: int
    shards: int


class NeighborsKey(NamedTuple):
    leave: str  # "row" or "group"
    fraction: float = 1.0
    seed: int = 0

    @property
    def file(self) -> str:
        """The cache path. Fraction 1 is the same for every seed."""
        seed = self.seed if self.fraction < 1 else 0
        return f"neighbors/{self.leave}/{self.fraction}_seed{seed}.npz"


class CurveKey(NamedTuple):
    """One seed's points of the error curve."""

    leave: str
    seed: int

    @property
    def file(self) -> str:
        return f"curve_points/{self.leave}/seed{self.seed}.npz"


class TuningKey(NamedTuple):
    """A classifier's hyperparameters, which all seeds share."""

    model: str
    split: str  # "plain", "strict", or "predefined" for the data set's own train and test parts

    @property
    def file(self) -> str:
        return f"classifiers/{self.model}/{self.split}_tuning.json"


class ClassifierKey(NamedTuple):
    model: str
    split: str  # "plain" or "strict"
    seed: int

    @property
    def file(self) -> str:
        return f"classifiers/{self.model}/{self.split}_seed{self.seed}.json"


class PcaKey(NamedTuple):
    seed: int

    @property
    def file(self) -> str:
        return f"components/seed{self.seed}.npz"


class SweepKey(NamedTuple):
    model: str
    seed: int

    @property
    def file(self) -> str:
        return f"classifiers/{self.model}/sweep_seed{self.seed}.json"


class FeaturesKey(NamedTuple):
    file: str = "shapes.npy"


class LabelIssuesKey(NamedTuple):
    file: str = "doubts.npz"


def count_tested_folds(training: str, image_count: int, fold_count: int) -> int:
    """Return how many folds to run. Except for `ALL`, `_MIN_TESTED_IMAGES` predictions suffice."""
    return (
        fold_count
        if training == ALL
        else min(fold_count, math.ceil(_MIN_TESTED_IMAGES * fold_count / image_count))
    )


def list_reduced_trainings(image_count: int, class_count: int, group_count: int) -> list[str]:
    fractions = [
        str(fraction)
        for fraction in _TRAINING_FRACTIONS
        if sizes.is_searched(0.8 * fraction, image_count, class_count)
    ]
    return [*fractions, THINNED] if fractions and group_count else fractions


class TrainingKey(NamedTuple):
    recogniser: str
    training: str
    seed: int
    fold: str

    @property
    def file(self) -> str:
        return f"recognisers/{self.recogniser}/{self.training}_seed{self.seed}_{self.fold}.npz"

    def get_fold_indices(self, fold_count: int) -> Iterable[int]:
        return (
            range(fold_count) if self.fold == EACH_FOLD else [int(self.fold.removeprefix("fold"))]
        )

    def list_trainings(self, image_count: int, class_count: int, group_count: int) -> list[str]:
        is_single = self.training != SMALLER
        return (
            [self.training]
            if is_single
            else list_reduced_trainings(image_count, class_count, group_count)
        )


class FieldFeaturesKey(NamedTuple):
    file: str = "field/shapes.npz"


class FieldNeighborsKey(NamedTuple):
    by: str  # "pixels" or "shapes"

    @property
    def file(self) -> str:
        return f"field/by_{self.by}.npz"

    @property
    def k(self) -> int:
        return SHAPE_CANDIDATES if self.by == "shapes" else 1


class CoverageKey(NamedTuple):
    file: str = "field/coverage.npz"


class FieldPredictionsKey(NamedTuple):
    recogniser: str
    training: str = ALL

    @property
    def file(self) -> str:
        return f"field/recognisers/{self.recogniser}/{self.training}.npz"


class ReferenceKey(NamedTuple):
    key: TrainingKey | NeighborsKey | FeaturesKey

    @property
    def file(self) -> str:
        return REFERENCE_PREFIX + self.key.file


# Each key denotes one file of a study's cache.
_DatasetKey = (
    OrderKey
    | NeighborsKey
    | CurveKey
    | TuningKey
    | ClassifierKey
    | PcaKey
    | SweepKey
    | FeaturesKey
    | LabelIssuesKey
    | TrainingKey
)
ArtifactKey = (
    _DatasetKey
    | FieldFeaturesKey
    | FieldNeighborsKey
    | CoverageKey
    | FieldPredictionsKey
    | ReferenceKey
)


def get_recogniser_module_name(name: str, settings: Mapping[str, Any]) -> str:
    """Return the name of the module of `recognisers` that trains this recogniser."""
    if settings["estimator"] or settings["command"]:
        return "external"
    return "precomputed" if name in ("embeddings", "predictions") else name
