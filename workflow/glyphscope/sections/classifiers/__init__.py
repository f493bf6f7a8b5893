"""The second paper's Table 1: four classifiers, with intervals and paired tests."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from glyphscope.config.fields import Count, Listed, Settings, Sorted, Text, validate_settings
from glyphscope.sections.needs import Need
from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.utils.resources import ResourceModel

Scaling = Literal["plain", "centred", "standardised", "normalised"]
Grid = Annotated[list[Annotated[float, Field(gt=0)]], Listed, Sorted, Field(min_length=1)]
_DEFAULT_MODELS: dict[str, dict[str, Any] | None] = {
    "logistic": {"C": [1.0, 10.0]},
    "linear_svm": {"C": [0.1, 1.0]},
    "polynomial_svm": {"C": [1.0, 10.0]},
    "knn": {"k": [1, 3, 5, 7, 11, 15]},
}


class _PenaltyGrid(Settings):
    C: Grid


class _NeighborCountGrid(Settings):
    k: Annotated[list[Count], Listed, Sorted, Field(min_length=1)]


class ClassifierSettings(Settings):
    """The `classifiers` key of the config."""

    train_per_class: Annotated[Count, Field(ge=5)] = 1500
    test_per_class: Count = 300
    max_train: Annotated[Count, Field(ge=20, le=30_000)] = 15_000
    folds: Annotated[int, Field(ge=2, le=10)] = 3
    scalings: Annotated[list[Scaling], Listed, Sorted, Field(min_length=1)] = [
        "normalised",
        "plain",
    ]
    max_iterations: Count = 100
    models: dict[Annotated[str, Field(pattern=r"^\w+$")], dict[str, Any] | None] = _DEFAULT_MODELS
    on_whole_set: Annotated[list[Text], Listed, Sorted] = []

    @field_validator("models")
    @classmethod
    def _validate_models(cls, overrides: dict[str, Any]) -> dict[str, Any]:
        models = {
            name: grid for name, grid in (_DEFAULT_MODELS | overrides).items() if grid is not None
        }
        for name, grid in models.items():
            if name in _DEFAULT_MODELS:
                models[name] = validate_settings(
                    _NeighborCountGrid if name == "knn" else _PenaltyGrid, grid
                ).model_dump()
            elif "estimator" not in grid:
                raise ValueError(
                    f"`{name}` needs an `estimator`, or to be one of {', '.join(_DEFAULT_MODELS)}"
                )
        if not models:
            raise ValueError(
                "expected at least one model, but all are null; to skip the section, remove "
                "classifiers from `analyses`"
            )
        return {
            name: models[name] for name in [*_DEFAULT_MODELS, *sorted(models)] if name in models
        }


def _is_full_dataset_requested(config: Any, name: str) -> bool:
    settings: ClassifierSettings = config.classifiers
    return name in settings.on_whole_set and "polynomial_svm" in settings.models


SECTION = Section(
    "Classifiers",
    analyses=(
        Analysis(
            "classifiers",
            ("classifiers", "classifier_pairs", "tuning", "k_choice"),
            tests_claims=True,
            needs=(Need.PLAIN_FITS, Need.STRICT_FITS),
            columns={"classifiers": ("classifier", "error", "low", "high")},
        ),
        Analysis(
            "whole_set",
            ("whole_set",),
            tests_claims=True,
            needs=(Need.TUNED_SVM,),
            settings=("classifiers.max_iterations",),
            rates=ResourceModel(mb=15_000, seconds=20_000, base_mb=2500, threads=2, list_count=0),
            applies=_is_full_dataset_requested,
        ),
    ),
    figures=(
        Figure("classifiers", "Test error of the classifiers", "classifiers"),
        Figure("k_choice", "The choice of k", "k_choice"),
    ),
    shown_tables=("classifiers", "classifier_pairs"),
    settings={"classifiers": ClassifierSettings},
    paper="second",
    about=(
        "The second paper's four classifiers, each tuned on the training images alone: logistic "
        "regression, two support vector machines (SVM), and a vote of the k nearest (kNN)."
    ),
)
