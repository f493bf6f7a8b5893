"""A recogniser's training task and predictions, and operations on predictions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from glyphscope.dataset.field import FieldDataset
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.search.results import MISSING, Neighbors

STORED_CLASS_COUNT = 6  # per image


@dataclass(frozen=True)
class TrainingTask:
    """A request to fit on `train` and return len(test) x len(glyphs.classes) probabilities."""

    name: str
    settings: Mapping[str, Any]  # of the recogniser `name`
    glyphs: Glyphs | FieldDataset
    get_features: Callable[[], np.ndarray]  # for all images: shape features, or a precomputed array
    train: np.ndarray  # image indices
    labels: np.ndarray  # class indices of `train`; may differ from `glyphs.label_codes`
    test: np.ndarray  # image indices
    seed: int
    threads: int
    is_trusted: np.ndarray | None = None  # mask over `train` of the labels that the user confirmed

    def shuffle_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return shuffled `train`, `labels` and `test`, and the inverse permutation of `test`.

        Shuffling prevents the row order from leaking the labels.
        """
        rng = np.random.default_rng(self.seed)
        train_order = rng.permutation(len(self.train))
        test_order = rng.permutation(len(self.test))
        return (
            self.train[train_order],
            self.labels[train_order],
            self.test[test_order],
            np.argsort(test_order),
        )


@dataclass(frozen=True)
class Predictions:
    """Held-out predictions: no image's duplicates or group were in its training set."""

    images: np.ndarray  # image indices, ascending
    classes: np.ndarray  # images x at most STORED_CLASS_COUNT, in descending order of probability
    probabilities: np.ndarray  # of `classes`
    label_probability: np.ndarray  # the probability of each image's label
    error: np.ndarray  # 0 or 1, or the expected error where the top classes tie

    @classmethod
    def from_probabilities(
        cls, glyphs: Glyphs | FieldDataset, test: np.ndarray, probabilities: np.ndarray
    ) -> "Predictions":
        """Store the top classes of `probabilities`, which is len(test) x classes."""
        return cls.from_labels(test, glyphs.label_codes[test], probabilities)

    @classmethod
    def from_labels(
        cls, test: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
    ) -> "Predictions":
        """Store the top classes of `probabilities`, given the class index of each of `test`."""
        probabilities = np.asarray(probabilities, np.float32)
        stored_count = min(STORED_CLASS_COUNT, probabilities.shape[1])
        classes = np.sort(
            np.argpartition(-probabilities, stored_count - 1, axis=1)[:, :stored_count], axis=1
        )
        order = np.argsort(-np.take_along_axis(probabilities, classes, 1), axis=1, kind="stable")
        classes = np.take_along_axis(classes, order, 1).astype(np.int32)
        top_probabilities = np.take_along_axis(probabilities, classes, 1)
        label_probability = probabilities[np.arange(len(test)), labels]
        error = 1 - (label_probability == top_probabilities[:, 0]) / (
            probabilities == top_probabilities[:, :1]
        ).sum(axis=1)
        return cls(test, classes, top_probabilities, label_probability, error)


def compute_confidence(predictions: Predictions) -> np.ndarray:
    """Return the top-2 log-probability margin, relative to the margin over the other classes.

    Far from the training images all scores shrink, and this ratio is invariant to that.
    """
    log_probabilities = np.log(np.maximum(predictions.probabilities, 1e-35))
    margins: np.ndarray = log_probabilities[:, 0] - log_probabilities[:, :2][:, -1]
    return (
        margins
        if log_probabilities.shape[1] < 3
        else margins / (log_probabilities[:, 0] - log_probabilities[:, 2:].mean(axis=1) + 1e-9)
    )


def concat_folds(folds: Iterable[Predictions]) -> Predictions:
    """Concatenate the predictions of `folds`, sorted by image index."""
    fold_predictions = list(folds)
    columns = [
        np.concatenate([getattr(fold, field.name) for fold in fold_predictions])
        for field in fields(Predictions)
    ]
    order = np.argsort(columns[0])
    return Predictions(*(column[order] for column in columns))


PredictionsByTrainingSet = dict[str, Predictions]  # by the name of the training set


def flatten_predictions(predictions_by_set: PredictionsByTrainingSet) -> dict[str, np.ndarray]:
    """Return the arrays of `predictions_by_set`, with keys of the form "training set/field"."""
    return {
        f"{name}/{key}": array
        for name, predictions in predictions_by_set.items()
        for key, array in vars(predictions).items()
    }


def unflatten_predictions(arrays: Mapping[str, np.ndarray]) -> PredictionsByTrainingSet:
    """Invert `flatten_predictions`."""
    names = dict.fromkeys(key.partition("/")[0] for key in arrays)
    return {
        name: Predictions(*(arrays[f"{name}/{field.name}"] for field in fields(Predictions)))
        for name in names
    }


def group_by_recogniser(
    trials: Iterable[tuple[Any, PredictionsByTrainingSet]],
) -> dict[str, list[PredictionsByTrainingSet]]:
    """Return each recogniser's predictions per seed, with the folds concatenated."""
    folds: dict[str, dict[int, dict[str, list[Predictions]]]] = {}
    for trial, predictions_by_set in trials:
        seed_folds = folds.setdefault(trial.recogniser, {}).setdefault(trial.seed, {})
        for training, predictions in predictions_by_set.items():
            seed_folds.setdefault(training, []).append(predictions)
    return {
        name: [
            {
                training: concat_folds(fold_predictions)
                for training, fold_predictions in by_training_set.items()
            }
            for by_training_set in seeds.values()
        ]
        for name, seeds in folds.items()
    }


def predict_from_neighbors(glyphs: Glyphs, neighbors: Neighbors) -> Predictions:
    """Return the pixel 1-NN's predictions for `glyphs.queries`.

    The two stored classes are the label and the nearest other class. Their probabilities are their
    fractions of the tied nearest neighbors.
    """
    labels = glyphs.label_codes[glyphs.queries]
    error = neighbors.error
    has_alternative = neighbors.incorrect_index != MISSING
    alternative_classes = glyphs.label_codes[
        np.where(has_alternative, neighbors.incorrect_index, glyphs.queries)
    ]
    classes = np.column_stack([labels, alternative_classes])
    classes[error > 0.5] = classes[error > 0.5, ::-1]
    probabilities = np.c_[np.maximum(error, 1 - error), np.minimum(error, 1 - error)]
    return Predictions(glyphs.queries, classes, probabilities, 1 - error, error)
