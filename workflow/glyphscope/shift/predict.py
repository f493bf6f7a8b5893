"""Train a recogniser on `FieldDataset.train` and predict `FieldDataset.test`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from glyphscope.artifacts import REFERENCE_ONLY, FieldPredictionsKey
from glyphscope.dataset.field import FieldDataset
from glyphscope.errors import InputError, NotPossible
from glyphscope.recognisers.cross_validation import import_recogniser
from glyphscope.recognisers.task import Predictions, TrainingTask
from glyphscope.search.results import MISSING, Neighbors


def _read_field_predictions(field: FieldDataset, settings: Mapping[str, Any]) -> np.ndarray:
    """Return the user's probabilities, padded with zeros for classes that the reference lacks."""
    from glyphscope.recognisers.precomputed import prefix_input_errors, read_probabilities

    reference_classes = field.datasets[0].classes
    with prefix_input_errors("predictions"):
        probabilities = read_probabilities(
            field.target, reference_classes, field.target_labels, settings
        )
    return np.pad(probabilities, [(0, 0), (0, len(field.classes) - len(reference_classes))])


def _read_field_embeddings(field: FieldDataset, settings: Mapping[str, Any]) -> np.ndarray:
    """Return the user's embeddings of the reference, followed by those of the field."""
    from glyphscope.recognisers.precomputed import read_embeddings

    reference_embeddings = read_embeddings(field.datasets[0], settings["reference"])
    field_embeddings = read_embeddings(field.target, settings)
    if field_embeddings.shape[1] != reference_embeddings.shape[1]:
        raise InputError(
            f"embeddings: expected {reference_embeddings.shape[1]:,} values per image, "
            f"as in the reference; got {field_embeddings.shape[1]:,}"
        )
    return np.vstack([reference_embeddings, field_embeddings])


def predict_field(
    field: FieldDataset,
    key: FieldPredictionsKey,
    settings: Mapping[str, Any],
    get_shape_features: Callable[[], np.ndarray],
    threads: int,
) -> Predictions:
    """Train the recogniser that `key` names, and return its predictions for `field.test`."""
    train = field.train[: field.target_offset if key.training == REFERENCE_ONLY else None]
    labels = field.label_codes[train]
    if len(np.unique(labels)) < 2:
        raise NotPossible("there are fewer than two classes to learn")
    if key.recogniser == "predictions":
        return Predictions.from_probabilities(
            field, field.test, _read_field_predictions(field, settings)
        )
    get_features = (
        (lambda: _read_field_embeddings(field, settings))
        if "file" in settings
        else get_shape_features
    )
    is_trusted = np.append(np.zeros(field.target_offset, bool), field.is_reviewed)[train]
    task = TrainingTask(
        key.recogniser,
        settings,
        field,
        get_features,
        train,
        labels,
        field.test,
        0,
        threads,
        is_trusted,
    )
    probabilities = import_recogniser(key.recogniser, settings).run(task)
    return Predictions.from_probabilities(field, field.test, probabilities)


def predict_field_from_neighbors(field: FieldDataset, neighbors: Neighbors) -> Predictions:
    """Return the pixel 1-NN's predictions: one class per image, with probability 1."""
    nearest = np.where(neighbors.index[:, :1] == MISSING, 0, neighbors.index[:, :1])
    probabilities = np.ones((len(field.test), 1), np.float32)
    return Predictions(
        field.test, field.label_codes[nearest], probabilities, 1 - neighbors.error, neighbors.error
    )
