"""Cross-validate a recogniser, on each fold's full training set or on subsets of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from glyphscope.artifacts import (
    ALL,
    CLEANED,
    SINGLE_THREADED_RECOGNISERS,
    THINNED,
    TrainingKey,
    get_recogniser_module_name,
)
from glyphscope.dataset.glyphs import Glyphs, permute_units
from glyphscope.errors import NotPossible
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.recognisers.task import (
    Predictions,
    PredictionsByTrainingSet,
    TrainingTask,
    concat_folds,
)
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.partitions import make_dense_codes
from glyphscope.utils.progress import track_progress

# Fraction of the labels. Retraining after fewer corrections shows no measurable gain; heuristic.
_MIN_CORRECTED_FRACTION = 0.0005


class CorrectedLabels(Protocol):
    """The part of the label check's result that training uses."""

    @property
    def corrected(self) -> np.ndarray: ...


@dataclass(frozen=True)
class TrialInputs:
    """The inputs of `run_trial`. Expensive inputs are functions, so they are loaded lazily."""

    glyphs: Glyphs
    get_features: Callable[[], np.ndarray]
    get_label_issues: Callable[[], CorrectedLabels]
    threads: int


def _select_training_rows(
    inputs: TrialInputs, train: np.ndarray, training: str, rng: np.random.Generator
) -> np.ndarray:
    """Return the rows of `train` in the training set named `training`.

    Fractional subsets are nested and consist of whole groups. `THINNED` subsamples each group.
    """
    glyphs = inputs.glyphs
    if training in (ALL, CLEANED):
        return train
    order = rng.permutation(train)
    if training == THINNED:  # every second image of each group and class
        by_group_and_class = np.lexsort((glyphs.label_codes[order], glyphs.units[order]))
        return np.sort(order[by_group_and_class][::2])
    unit_ranks = permute_units(make_dense_codes(glyphs.units[order]), rng)
    return np.sort(
        order[np.argsort(unit_ranks, kind="stable")][: round(float(training) * len(train))]
    )


def _generate_tasks(
    inputs: TrialInputs, trial: TrainingKey, settings: Mapping[str, Any]
) -> Iterator[tuple[str, TrainingTask]]:
    """Yield the training set's name and the task, for each fold and training set of `trial`."""
    glyphs = inputs.glyphs
    folds = make_group_folds(
        glyphs.group_codes, glyphs.copies, glyphs.label_codes, settings["folds"]
    )
    if len(folds) < 2 or not all(len(fold.train) for fold in folds):
        raise NotPossible(
            "cross-validation needs at least 2 folds with a non-empty training set; got "
            f"{sum(len(fold.train) > 0 for fold in folds)} of {len(folds)}, because there are "
            "too few groups or distinct images"
        )
    for fold_index in trial.get_fold_indices(settings["folds"]):
        if fold_index >= len(folds):  # there are fewer groups than folds
            continue
        for training in trial.list_trainings(
            len(glyphs), len(glyphs.classes), glyphs.summary.groups
        ):
            rng = np.random.default_rng([trial.seed, fold_index])
            train = _select_training_rows(inputs, folds[fold_index].train, training, rng)
            labels = (
                inputs.get_label_issues().corrected if training == CLEANED else glyphs.label_codes
            )
            test = folds[fold_index].test
            yield (
                training,
                TrainingTask(
                    trial.recogniser,
                    settings,
                    glyphs,
                    inputs.get_features,
                    train,
                    labels[train],
                    test,
                    trial.seed,
                    inputs.threads,
                ),
            )


def import_recogniser(name: str, settings: Mapping[str, Any]) -> Any:
    """Import and return the module whose `run` trains the recogniser `name`."""
    module_name = get_recogniser_module_name(name, settings)
    return import_module(f"{__package__}.{module_name}")


def run_trial(
    inputs: TrialInputs, trial: TrainingKey, settings: Mapping[str, Any]
) -> PredictionsByTrainingSet:
    """Return the out-of-fold predictions of `trial`, by training set."""
    if len(inputs.glyphs.classes) < 2:
        raise NotPossible("there is only one class")
    module = import_recogniser(trial.recogniser, settings)
    if hasattr(module, "read_features"):  # read the user's file once for all tasks
        get_features = cache(
            partial(module.read_features, trial.recogniser, inputs.glyphs, settings)
        )
        inputs = TrialInputs(inputs.glyphs, get_features, inputs.get_label_issues, inputs.threads)
    if trial.training == CLEANED:
        is_corrected = inputs.get_label_issues().corrected != inputs.glyphs.label_codes
        if is_corrected.mean() < _MIN_CORRECTED_FRACTION:
            return {}

    def run_task(task: TrainingTask) -> Predictions:
        return Predictions.from_probabilities(task.glyphs, task.test, module.run(task))

    named_tasks = list(_generate_tasks(inputs, trial, settings))
    fold_predictions: dict[str, list[Predictions]] = {}
    worker_count = inputs.threads if trial.recogniser in SINGLE_THREADED_RECOGNISERS else 1
    results = map_in_threads(run_task, (task for _, task in named_tasks), worker_count)
    for (training, _), predictions in zip(
        named_tasks, track_progress(results, "training", len(named_tasks)), strict=True
    ):
        fold_predictions.setdefault(training, []).append(predictions)
    return {training: concat_folds(folds) for training, folds in fold_predictions.items()}
