"""Recognisers that use the user's precomputed predictions or embeddings."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.errors import InputError
from glyphscope.io.entries import make_file_entry
from glyphscope.io.label_joining import ImageNameIndex, get_joined_cells
from glyphscope.io.label_tables import TextTable, read_label_tables
from glyphscope.io.names import ID_NAMES, is_file_id
from glyphscope.io.text_parsing import IMAGE_NAME_PATTERN, normalise_column_name
from glyphscope.recognisers import shape
from glyphscope.recognisers.task import TrainingTask
from glyphscope.recognisers.validation import (
    METADATA_COLUMN_NAMES,
    PredictionValidator,
    parse_finite_matrix,
)

# An array, or a table's columns without the ids.
PrecomputedRows = np.ndarray | dict[str, list[str]]


# Ratio of the pixel 1-NN's error rate to the predictions'. No known recogniser exceeds it.
_MAX_ERROR_REDUCTION = 100
_MIN_BASELINE_ERROR_COUNT = 30  # 1-NN errors; with fewer, zero errors may be chance; heuristic
_BASELINE_SAMPLE_SIZE = 20_000  # images
_MIN_Z_SCORE = 3  # standard errors of the agreement above chance; heuristic


@contextmanager
def prefix_input_errors(setting: str) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with `setting`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{setting}: {error}") from None


def _match_rows_by_position(
    glyphs: Glyphs, name: str, row_count: int, has_order: bool
) -> np.ndarray:
    """Return each image's row index in an array of `row_count` rows.

    The array may have one row per input image, or one per image that `glyphs` retains.
    """
    if not has_order:
        raise InputError(
            f"{name} has no image ids, such as {glyphs.ids[0]}, and the order of image files is "
            "undefined; provide a table with a column `id`, or a .npz with an array `ids`"
        )
    if row_count not in (len(glyphs), glyphs.ingest_metadata.image_count):
        raise InputError(
            f"{name} has {row_count:,} rows for {glyphs.ingest_metadata.image_count:,} images; "
            "expected one row per image"
        )
    return glyphs.rows if row_count == glyphs.ingest_metadata.image_count else np.arange(row_count)


def _match_table_rows(glyphs: Glyphs, table: TextTable) -> dict[str, list[str]]:
    """Return the columns of `table`, reordered to one cell per image of `glyphs`."""
    parts = [""] * len(glyphs) if glyphs.parts is None else glyphs.parts.tolist()
    if not (join := ImageNameIndex(glyphs.ids.tolist(), parts).join_table(table)):
        has_ids = set(map(normalise_column_name, table.header)) & set(ID_NAMES)
        if has_ids or any(IMAGE_NAME_PATTERN.search(column[0]) for column in table.columns):
            raise InputError(
                f"{table.name}: no id matches the dataset; expected ids such as {glyphs.ids[0]}"
            )
        rows = _match_rows_by_position(
            glyphs, table.name, table.row_count, not is_file_id(glyphs.ids[0])
        )
        columns = dict(zip(table.header, table.columns, strict=True))
        row_numbers = [str(row) for row in range(table.row_count)]
        for column_name, column in columns.items():
            if (
                normalise_column_name(column_name) in ("row", "index", "", "unnamed:_0")
                and column != row_numbers
            ):
                raise InputError(
                    f"{table.name}: expected the column `{column_name}` to count up from 0, "
                    "but the rows are out of order; add a column `id`"
                )
        return {
            column_name: [column[row] for row in rows] for column_name, column in columns.items()
        }
    if missing_ids := [
        image_id for index, image_id in enumerate(glyphs.ids) if index not in join.rows_by_image
    ]:
        raise InputError(
            f"{table.name} lacks {len(missing_ids):,} of the {len(glyphs):,} images, "
            f"such as {missing_ids[0]}"
        )
    indexed_columns = enumerate(zip(join.table.header, join.table.columns, strict=True))
    cells = get_joined_cells(
        join,
        {
            column_name: column
            for index, (column_name, column) in indexed_columns
            if index != join.column
        },
    )
    return {
        column_name: [cell_by_row.get(index, "") for index in range(len(glyphs))]
        for column_name, cell_by_row in cells.items()
    }


def _read_array_rows(glyphs: Glyphs, file: Path) -> np.ndarray:
    """Return the array in the .npy or .npz `file`, reordered to one row per image of `glyphs`."""
    try:
        loaded = np.load(file)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{file.name} is corrupt or contains Python objects; save text with .astype(str)"
        ) from None
    id_keys = [key for key in arrays if key.removesuffix("s") in ID_NAMES and arrays[key].ndim == 1]
    candidates = [array for key, array in arrays.items() if key not in id_keys and array.ndim]
    if len(candidates := [array for array in candidates if array.ndim > 1] or candidates) != 1:
        raise InputError(
            f"{file.name} must contain one array besides `ids`; got {', '.join(arrays)}"
        )
    values: np.ndarray = candidates[0]
    if not id_keys:
        return values[
            _match_rows_by_position(glyphs, file.name, len(values), not is_file_id(glyphs.ids[0]))
        ]
    ids = arrays[id_keys[0]].astype(str).tolist()
    if len(ids) != len(values):
        raise InputError(f"{file.name} has {len(ids):,} ids for {len(values):,} rows")
    row_tokens = [f"#{row}" for row in range(len(ids))]  # the prefix prevents a match with an id
    columns = _match_table_rows(
        glyphs, TextTable(file.name, ["id", "position"], [ids, row_tokens], True)
    )
    return values[[int(token[1:]) for token in columns["position"]]]


def read_precomputed_rows(glyphs: Glyphs, settings: Mapping[str, Any]) -> PrecomputedRows:
    """Return one row per image, from `settings["values"]` if set, else from `settings["file"]`."""
    if hasattr(values := settings.get("values"), "columns"):
        frame: Any = values
        frame = (
            frame
            if frame.index.name is None and frame.index.dtype.kind == "i"
            else frame.reset_index()
        )
        columns = [list(map(str, column)) for _, column in frame.items()]
        return _match_table_rows(
            glyphs, TextTable("the table", list(map(str, frame)), columns, True)
        )
    if values is not None:
        array = np.atleast_1d(values)
        return array[_match_rows_by_position(glyphs, "the array", len(array), has_order=True)]
    if not (file := Path(settings["file"]).expanduser()).is_file():
        raise InputError(f"{file}: no such file")
    if file.suffix.lower() in (".npy", ".npz"):
        return _read_array_rows(glyphs, file)
    tables = read_label_tables(make_file_entry(file, encoding=settings.get("encoding", "utf-8")))
    if len(tables) != 1:
        raise InputError(f"{file.name} must contain one table; got {len(tables)}")
    return _match_table_rows(glyphs, tables[0])


def _check_agreement(glyphs: Glyphs, predicted: np.ndarray) -> None:
    """Raise `InputError` unless `predicted` agrees with the labels more often than by chance."""
    labels = glyphs.label_codes
    class_count = len(glyphs.classes)
    frequencies = [
        np.bincount(codes, minlength=class_count) / len(labels) for codes in (labels, predicted)
    ]
    chance_agreement = frequencies[0] @ frequencies[1]
    agreement = np.mean(predicted == labels)
    sampling_error = _MIN_Z_SCORE * np.sqrt(chance_agreement * (1 - chance_agreement) / len(labels))
    if agreement <= min(chance_agreement + sampling_error, (1 + chance_agreement) / 2):
        raise InputError(
            f"they agree with {agreement:.1%} of the labels, which is no better than chance "
            f"({chance_agreement:.1%}); check the ids and the order of the rows and the classes"
        )


def _check_out_of_fold_error(glyphs: Glyphs, predicted: np.ndarray) -> None:
    """Raise `InputError` if `predicted` is too accurate to be out-of-fold."""
    if (error := np.mean(predicted != glyphs.label_codes)) * _MAX_ERROR_REDUCTION > 1:
        return
    from glyphscope.search.api import neighbors

    sample = np.random.default_rng(0).permutation(len(glyphs))[:_BASELINE_SAMPLE_SIZE]
    baseline_errors = neighbors(glyphs.bits[sample], glyphs.label_codes[sample], 1, 1).error
    if (
        baseline_errors.sum() >= _MIN_BASELINE_ERROR_COUNT
        and error * _MAX_ERROR_REDUCTION < baseline_errors.mean()
    ):
        raise InputError(
            f"they agree with {1 - error:.2%} of the labels, while the pixel 1-NN's error rate is "
            f"{baseline_errors.mean():.1%}, so they cannot be out-of-fold; predict each image "
            "with a model that was not trained on it"
        )


def read_probabilities(
    glyphs: Glyphs, classes: list[str], labels: np.ndarray, settings: Mapping[str, Any]
) -> np.ndarray:
    """Return the user's predictions as len(glyphs) x len(classes) probabilities.

    `labels` has indices into `classes`, or -1. It selects the column order of an unnamed array.
    """
    validator = PredictionValidator(classes, glyphs.ids, settings.get("relabel"))
    rows = read_precomputed_rows(glyphs, settings)
    if isinstance(rows, dict) and len(rows) == 1:  # a single column holds labels, whatever its name
        return validator.convert_labels(*rows.values())
    if isinstance(rows, dict):
        return validator.convert_columns(rows, classes)
    if rows[0].size == 1:
        return validator.convert_labels(rows)
    class_orders = classes, sorted(classes)  # 10 sorts after 9 as a number, and before it as text
    if class_orders[0] != class_orders[1] and (labels < 0).all():
        raise InputError(
            "cannot infer the class order of an array's columns without labels; provide a table "
            "with one column named after each class"
        )
    candidates = (validator.convert_probabilities(rows, order) for order in class_orders)
    return max(
        candidates, key=lambda probabilities: np.mean(probabilities.argmax(axis=1) == labels)
    )


def read_predictions(glyphs: Glyphs, settings: Mapping[str, Any]) -> np.ndarray:
    """Return the user's out-of-fold probabilities, after checking that they are plausible."""
    with prefix_input_errors("predictions"):
        probabilities = read_probabilities(glyphs, glyphs.classes, glyphs.label_codes, settings)
        _check_agreement(glyphs, probabilities.argmax(axis=1))
        _check_out_of_fold_error(glyphs, probabilities.argmax(axis=1))
    return probabilities


def read_embeddings(glyphs: Glyphs, settings: Mapping[str, Any]) -> np.ndarray:
    """Return one finite float32 vector per image of `glyphs`."""
    with prefix_input_errors("embeddings"):
        rows = read_precomputed_rows(glyphs, settings)
        if isinstance(rows, dict):  # drop metadata columns, since a label column would leak
            metadata_names = METADATA_COLUMN_NAMES - {"y"} if "x" in rows else METADATA_COLUMN_NAMES
            feature_columns = [
                cells
                for column_name, cells in rows.items()
                if normalise_column_name(column_name) not in metadata_names
            ]
            rows = np.array(
                [[cell or "nan" for cell in cells] for cells in feature_columns], object
            ).T
        vectors = parse_finite_matrix(rows.reshape(len(glyphs), -1), glyphs.ids.tolist(), "vectors")
        if not np.ptp(vectors, axis=0).any():
            raise InputError(f"expected distinct vectors; all {len(vectors):,} are identical")
    return vectors


def read_features(name: str, glyphs: Glyphs, settings: Mapping[str, Any]) -> np.ndarray:
    """Return the array that replaces the shape features for the recogniser `name`."""
    read_array = read_predictions if name == "predictions" else read_embeddings
    return read_array(glyphs, settings)


def run(task: TrainingTask) -> np.ndarray:
    if task.name == "embeddings":
        return shape.run(task)
    probabilities: np.ndarray = task.get_features()[task.test]
    return probabilities
