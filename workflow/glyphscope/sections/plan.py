"""The artifacts that meet each `Need` of one data set."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from glyphscope.artifacts import (
    ALL,
    CLEANED,
    EACH_FOLD,
    REFERENCE_ONLY,
    SINGLE_THREADED_RECOGNISERS,
    SMALLER,
    ArtifactKey,
    ClassifierKey,
    CoverageKey,
    CurveKey,
    FeaturesKey,
    FieldFeaturesKey,
    FieldNeighborsKey,
    FieldPredictionsKey,
    LabelIssuesKey,
    NeighborsKey,
    PcaKey,
    ReferenceKey,
    SweepKey,
    TrainingKey,
    TuningKey,
    count_tested_folds,
    list_reduced_trainings,
)
from glyphscope.search import sizes
from glyphscope.sections.needs import FIELD_NEEDS, Need

_MAX_SINGLE_JOB_IMAGES = 20_000


class DatasetPlan(NamedTuple):
    """The properties of a data set and its config that determine which artifacts meet a need."""

    image_count: int
    class_count: int
    has_groups_or_copies: bool  # if false, a strict search equals a plain one
    fractions: list[float]
    seeds: list[int]
    models: list[str]
    group_count: int
    recognisers: dict[str, dict[str, Any]]  # the settings of those that are trained
    unlabelled_count: int
    keeps_unlabelled: bool
    corrected_count: int
    preset: str | None
    reference: "DatasetPlan | None"

    @classmethod
    def from_metadata(
        cls,
        summary: Mapping[str, Any],
        has_copies: bool,
        config: Any,
        name: str,
        reference: "DatasetPlan | None" = None,
    ) -> "DatasetPlan":
        size = summary["images"], len(summary["classes"])
        return cls(
            *size,
            has_groups_or_copies=bool(summary["groups"]) or has_copies,
            fractions=[
                fraction for fraction in config.fractions if sizes.is_searched(fraction, *size)
            ],
            seeds=config.seeds,
            models=list(config.classifiers.models),
            group_count=summary["groups"],
            recognisers=get_recogniser_settings(config, name),
            # Planning reads an older release's summary, which lacks these, before rebuilding it.
            unlabelled_count=summary.get("unlabelled", 0),
            keeps_unlabelled=summary.get("keeps_unlabelled", False),
            corrected_count=summary.get("decided", 0),
            preset=config.get_dataset(name).preset,
            reference=reference,
        )

    @classmethod
    def from_json(cls, values: list[Any]) -> "DatasetPlan":
        *field_values, reference = values
        return cls._make([*field_values, reference and cls.from_json(reference)])

    @property
    def lacks_labels(self) -> bool:
        return self.keeps_unlabelled and self.unlabelled_count > 0

    def _list_field_predictions(self) -> list[FieldPredictionsKey]:
        """Return the field predictions. Only `shape` predicts a single set's unlabelled images."""
        names = list(self.recognisers) if self.reference else ["shape"]
        retrained_names = [
            name
            for name in names
            if self.reference and self.corrected_count and name != "predictions"
        ]
        return [
            *map(FieldPredictionsKey, names),
            *(FieldPredictionsKey(name, REFERENCE_ONLY) for name in retrained_names),
        ]

    def _list_field_keys(self, need: Need) -> list[ArtifactKey]:
        if not self.reference and not self.unlabelled_count:
            return []
        match need:
            case Need.FIELD_SHAPES:
                return [FieldFeaturesKey()]
            case Need.FIELD_LISTS:
                return [FieldNeighborsKey("pixels")] if self.reference else []
            case Need.COVERAGE:
                return [CoverageKey()]
            case Need.TRANSFERS:
                return list(self._list_field_predictions())
        reference_need = Need.STRICT_LISTS if need is Need.REFERENCE_LISTS else Need.PREDICTIONS
        keys: list[Any] = self.reference.list_keys(reference_need) if self.reference else []
        return list(map(ReferenceKey, keys))

    def _list_training_keys(self, need: Need) -> Iterator[TrainingKey]:
        reduced_trainings = list_reduced_trainings(
            self.image_count, self.class_count, self.group_count
        )
        for name, settings in self.recognisers.items():
            is_single_job = (
                name in SINGLE_THREADED_RECOGNISERS and self.image_count < _MAX_SINGLE_JOB_IMAGES
            )
            trainings = [ALL]
            seeds = settings["seeds"][:1]
            if need is Need.CLEANED:
                trainings = [CLEANED] if settings["curve"] else []
            elif need is Need.SMALLER:
                trainings = [SMALLER] if is_single_job else reduced_trainings
                seeds = settings["seeds"]
                trainings = trainings if reduced_trainings and settings["curve"] else []
            for training, seed in product(trainings, seeds):
                fold_count = count_tested_folds(training, self.image_count, settings["folds"])
                folds = [f"fold{index}" for index in range(fold_count)]
                folds = [EACH_FOLD] if is_single_job or name == "predictions" else folds
                yield from (TrainingKey(name, training, seed, fold) for fold in folds)

    def list_keys(self, need: Need) -> list[ArtifactKey]:
        if need in FIELD_NEEDS:
            return self._list_field_keys(need)
        if self.lacks_labels:
            return []
        is_strict = need.startswith("strict") and self.has_groups_or_copies
        exclusion = "group" if is_strict else "row"
        match need:
            case Need.PLAIN_LISTS | Need.STRICT_LISTS:
                return [NeighborsKey(exclusion)]
            case Need.PLAIN_CURVE | Need.STRICT_CURVE:
                return [CurveKey(exclusion, seed) for seed in self.seeds]
            case Need.PLAIN_RUNS:
                return [
                    NeighborsKey(exclusion, fraction, seed)
                    for fraction in self.fractions
                    for seed in self.seeds
                ]
            case Need.STRICT_RUNS:
                curve_fractions = sizes.compute_curve_fractions(self.image_count, self.class_count)
                fractions = [
                    fraction for fraction in self.fractions if fraction not in curve_fractions
                ]
                return [
                    NeighborsKey(exclusion, fraction, seed)
                    for fraction in fractions
                    for seed in self.seeds
                ]
            case Need.FIRST_SEED:
                return [
                    NeighborsKey(exclusion, fraction, self.seeds[0]) for fraction in self.fractions
                ]
            case Need.PLAIN_FITS | Need.STRICT_FITS:
                return [
                    ClassifierKey(model, "strict" if is_strict else "plain", seed)
                    for model, seed in product(self.models, self.seeds)
                ]
            case Need.TUNED_SVM:
                return [TuningKey("polynomial_svm", "predefined")]
            case Need.COMPONENTS:
                return [PcaKey(seed) for seed in self.seeds]
            case Need.SWEEPS:
                return [SweepKey(model, seed) for model, seed in product(self.models, self.seeds)]
            case Need.SHAPES:
                return [FeaturesKey()]
            case Need.DOUBTS:
                return [LabelIssuesKey()]
        return list(self._list_training_keys(need))

    def list_files(self, needs: Iterable[Need]) -> list[str]:
        return list(dict.fromkeys(key.file for need in needs for key in self.list_keys(need)))

    def is_searched(self, needs: Iterable[Need]) -> bool:
        """Return True if `needs` include a search, whose queries may be a sample."""
        return any(
            isinstance(key, NeighborsKey | CurveKey)
            for need in needs
            for key in self.list_keys(need)
        )


def get_recogniser_settings(config: Any, name: str) -> dict[str, dict[str, Any]]:
    """Return the settings of each recogniser that is trained on the data set `name`."""
    settings = {
        key: recogniser.model_dump()
        for key, recogniser in config.recognisers.items()
        if key != "nearest"
    }
    dataset = config.get_dataset(name)
    if dataset.embeddings and (
        not dataset.reference or config.get_dataset(dataset.reference).embeddings
    ):
        settings["embeddings"] = settings["shape"] | {"file": dataset.embeddings}
    if dataset.predictions:
        settings["predictions"] = settings["shape"] | {"file": dataset.predictions, "curve": False}
    return settings
