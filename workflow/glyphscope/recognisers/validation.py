"""Validate an external recogniser's predictions, and convert them to one column per class."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.names import GROUP_NAMES, ID_NAMES, LABEL_NAMES, compose_unicode
from glyphscope.io.text_parsing import is_number, normalise_column_name, normalise_float_labels

PredictionColumns = Mapping[str, Sequence[str]]

# In order of precedence: a `label` column next to a `predicted` column holds the true label.
_PREDICTION_COLUMN_NAMES = [
    "predicted",
    "prediction",
    "pred",
    "predicted_label",
    "y_pred",
    *LABEL_NAMES,
]
METADATA_COLUMN_NAMES = {
    *_PREDICTION_COLUMN_NAMES,
    *ID_NAMES,
    *GROUP_NAMES,
    "",
    "unnamed:_0",
    "index",
    "row",
    "part",
    "fold",
}
METADATA_COLUMN_NAMES |= {"split", "cluster", "confidence", "true_label", "y_true"}
_PROBABILITY_PREFIX = re.compile("^(p|prob|proba|probability)_")
_SUM_TOLERANCE = 0.1  # of a row of probabilities, to allow for rounding; heuristic
_MAX_LISTED_NAMES = 12  # in an error message


def _replace_decimal_commas(values: Any) -> Any:
    """Return `values` with decimal commas replaced by points.

    If any value has a point, commas may be thousands separators, so nothing is replaced.
    """
    array = np.asarray(values)
    if array.dtype.kind not in "OU":
        return array
    texts = array.astype(np.dtypes.StringDType())
    has_points = (np.strings.find(texts, ".") >= 0).any()
    return array if has_points else np.strings.replace(texts, ",", ".").astype(object)


def parse_finite_matrix(values: Any, ids: Sequence[str], description: str) -> np.ndarray:
    """Return `values` as finite float32, one row per id. `description` names them in errors."""
    try:
        array = np.asarray(_replace_decimal_commas(values), np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"the {description} are not all numbers ({error})") from None
    if array.ndim != 2 or len(array) != len(ids):
        raise InputError(
            f"expected one row of {description} per image; "
            f"got shape {array.shape} for {len(ids):,} images"
        )
    if len(invalid_rows := np.flatnonzero(~np.isfinite(array).all(axis=1))):
        raise InputError(
            f"the {description} are NaN or infinite for {len(invalid_rows):,} images, "
            f"such as {ids[invalid_rows[0]]}"
        )
    return array


class PredictionValidator:
    """Converts predictions for the images `ids` to len(ids) x len(classes) probabilities.

    `relabel` maps the source's class names to those in `classes`, or to None for a dropped class.
    """

    def __init__(
        self,
        classes: Sequence[str],
        ids: Any,
        relabel: Mapping[str, str | None] | None = None,
    ) -> None:
        self.classes = classes
        self.ids = ids
        class_indices = {compose_unicode(name): index for index, name in enumerate(classes)}
        # All dropped classes map to one extra column, which is removed afterwards.
        relabelled_indices = {
            old_name: class_indices.get(new_name or "", len(class_indices))
            for old_name, new_name in (relabel or {}).items()
        }
        self._class_indices = relabelled_indices | class_indices

    def _get_class_index(self, name: Any) -> int:
        is_integer = isinstance(name, float | np.floating) and float(name).is_integer()
        text = name.decode() if isinstance(name, bytes) else str(int(name) if is_integer else name)
        if compose_unicode(text) not in self._class_indices:
            (text,) = normalise_float_labels([text])  # `7.0` or `7,0`
        if (index := self._class_indices.get(compose_unicode(text))) is None:
            listed_names = ", ".join(self.classes[:_MAX_LISTED_NAMES])
            if len(self.classes) > _MAX_LISTED_NAMES:
                listed_names += ", ..."
            raise InputError(
                f"`{text}` is no class of this dataset; expected one of {listed_names}"
            )
        return index

    def _normalise_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Remove the column of dropped classes and renormalise. An all-zero row becomes uniform."""
        probabilities = probabilities[:, :-1]
        probabilities[~probabilities.any(axis=1)] = 1
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def convert_labels(self, labels: Any) -> np.ndarray:
        labels = np.asarray(labels)
        if labels.shape not in ((len(self.ids),), (len(self.ids), 1)):
            raise InputError(
                f"expected one label per image; "
                f"got shape {labels.shape} for {len(self.ids):,} images"
            )
        probabilities = np.zeros((len(labels), len(self.classes) + 1), np.float32)
        probabilities[
            np.arange(len(labels)), list(map(self._get_class_index, labels.ravel().tolist()))
        ] = 1
        return self._normalise_probabilities(probabilities)

    def convert_probabilities(self, values: Any, class_names: Sequence[Any]) -> np.ndarray:
        input_probabilities = parse_finite_matrix(values, self.ids, "probabilities")
        if input_probabilities.shape[1] != len(class_names):
            raise InputError(
                f"the probabilities have {input_probabilities.shape[1]:,} columns "
                f"for {len(class_names):,} classes"
            )
        is_invalid = (input_probabilities < 0).any(axis=1) | (
            abs(input_probabilities.sum(axis=1) - 1) > _SUM_TOLERANCE
        )
        if is_invalid.any():
            row = is_invalid.argmax()
            raise InputError(
                f"expected non-negative probabilities that sum to 1; those of {self.ids[row]} have "
                f"minimum {input_probabilities[row].min():.3g} and sum "
                f"{input_probabilities[row].sum():.3g}; if they are logits, apply a softmax"
            )
        probabilities = np.zeros((len(input_probabilities), len(self.classes) + 1), np.float32)
        for name, column in zip(class_names, input_probabilities.T, strict=True):
            probabilities[:, self._get_class_index(name)] += column
        return self._normalise_probabilities(probabilities)

    def convert_columns(self, columns: PredictionColumns, expected: Collection[str]) -> np.ndarray:
        """Convert a column of labels, or one column of probabilities per `expected` class."""
        class_names = {
            column_name: column_name
            if column_name in self._class_indices
            else _PROBABILITY_PREFIX.sub("", column_name)
            for column_name in columns
        }
        class_columns = [
            column_name
            for column_name in columns
            if compose_unicode(class_names[column_name]) in self._class_indices
        ]
        if len(class_columns) < 2:
            columns_by_normalised_name = {
                normalise_column_name(column_name): column_name for column_name in columns
            }
            if not (
                label_columns := [
                    columns_by_normalised_name[name]
                    for name in _PREDICTION_COLUMN_NAMES
                    if name in columns_by_normalised_name
                ]
            ):
                listed_names = ", ".join(list(columns)[:_MAX_LISTED_NAMES]) or "none"
                raise InputError(
                    "there must be a column `label`, or one named after each class, such as "
                    f"`{self.classes[0]}`; got {listed_names}"
                )
            return self.convert_labels(columns[label_columns[0]])
        # Include every numeric column, so that an unknown class raises an error. Ignore text.
        used_columns = [
            column_name
            for column_name, cells in columns.items()
            if column_name in class_columns
            or (
                normalise_column_name(column_name) not in METADATA_COLUMN_NAMES
                and all(map(is_number, cells))
            )
        ]
        present_classes = {
            self._get_class_index(class_names[column_name]) for column_name in used_columns
        }
        if missing_classes := [
            name for name in expected if self._get_class_index(name) not in present_classes
        ]:
            raise InputError(f"there is no column for the class `{missing_classes[0]}`")
        cells = [[cell or "nan" for cell in columns[column_name]] for column_name in used_columns]
        return self.convert_probabilities(
            np.array(cells, object).T, [class_names[column_name] for column_name in used_columns]
        )
