"""Read Parquet files with pixel columns, tensors, encoded images or image paths."""

import json
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from glyphscope.errors import InputError
from glyphscope.io.entries import MIN_PIXEL_COUNT, Entry, check_limit, make_file_entry
from glyphscope.io.names import (
    GROUP_NAMES,
    LABEL_NAMES,
    infer_format,
    infer_role,
    infer_split_from_id,
)
from glyphscope.io.readers.decoding import EncodedImage, decode_files
from glyphscope.io.readers.pixel_tables import PixelTable, PixelTableChunks, read_pixel_table
from glyphscope.io.readers.pixels import convert_to_grey_images, reshape_images
from glyphscope.io.source import BATCH_PIXELS, Batch, Source, make_row_ids
from glyphscope.io.splits import SPLIT_COLUMN_NAMES, find_split_column, resolve_splits
from glyphscope.io.text_parsing import (
    SAMPLE_LINE_COUNT,
    convert_labels_to_text,
    decode_one_hot,
    find_column,
)

_ROWS_PER_BATCH = 1024
_IMAGE_REPRESENTATIONS = ["encoded", "list", "path"]  # in order of preference
_TYPE_SAMPLE_ROW_COUNT = 16  # heuristic; rows searched for a non-null cell


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return getattr(data_type, "storage_type", data_type)


def is_variable_tensor(data_type: pa.DataType) -> bool:
    """Return True if `data_type` has the layout of Arrow's `variable_shape_tensor`."""
    storage = get_storage_type(data_type)
    return pa.types.is_struct(storage) and {field.name for field in storage} == {"data", "shape"}


def _get_permutation(field: pa.Field) -> list[int] | None:
    """Return the axis permutation of a tensor `field`, if it has one.

    pyarrow has no class for variable-shape tensors, so theirs is parsed from the serialised type.
    """
    if not is_variable_tensor(field.type):
        return getattr(field.type, "permutation", None)
    serialised = pa.schema([field]).serialize().to_pybytes()
    _, separator, suffix = serialised.partition(b'"permutation":')
    return json.loads(suffix[: suffix.index(b"]") + 1]) if separator else None


def decode_tensors(cells: list[Any], field: pa.Field, table_name: str) -> list[np.ndarray]:
    """Return each cell in its logical shape: the stored shape, with any permutation applied."""
    permutation = _get_permutation(field)
    shape = getattr(field.type, "shape", None)

    def decode_cell(cell: Any) -> np.ndarray:
        if isinstance(cell, dict):
            tensor = np.reshape(cell["data"], cell["shape"])
        else:
            tensor = np.reshape(cell, shape) if shape else np.array(cell)
        return tensor.transpose(permutation) if permutation else tensor

    try:
        return list(map(decode_cell, cells))
    except ValueError:
        raise InputError(
            f"{table_name}: expected a rectangular array in each cell of the column "
            f"`{field.name}`; got a null or ragged cell"
        ) from None


def decode_label_lists(cells: list[Any], column_name: str) -> list[str]:
    """Return one label per cell, where a cell is a list of one label or a one-hot vector.

    `cells` must be the entire column, since a few rows cannot distinguish the two encodings.
    """
    rows = [row for row, cell in enumerate(cells) if cell is not None and cell != []]
    lengths = {len(cells[row]) if isinstance(cells[row], list) else 0 for row in rows}
    error = InputError(
        f"{column_name} has several labels in a row; expected one label or a one-hot vector. "
        "Name another column with --labels (`labels:`)"
    )
    if len(lengths) > 1 or 0 in lengths:
        raise error
    try:
        values = np.array([cells[row] for row in rows]).reshape(len(rows), -1 if rows else 1)
    except ValueError:
        raise error from None
    if values.shape[1] == 1:
        labels = convert_labels_to_text(values.ravel(), column_name)
    else:
        # Accept any two levels, which covers label smoothing and -1 for the other classes.
        if values.dtype.kind not in "buif" or len(np.unique(values)) != 2 or values.max() > 1:
            raise error
        is_hot = values == values.max()
        if (is_hot.sum(axis=1) > 1).any():
            raise error
        labels = decode_one_hot(is_hot, [""] * values.shape[1])
    label_by_row = dict(zip(rows, labels, strict=True))
    return [label_by_row.get(row, "") for row in range(len(cells))]


@contextmanager
def _open_parquet(entry: Entry) -> Iterator[ParquetFile]:
    with entry.open() as file:
        try:
            yield ParquetFile(file)
        except pa.ArrowException as error:
            raise EOFError(error) from None


def _count_numbers(cell: Any) -> int:
    return (
        sum(map(_count_numbers, cell)) if isinstance(cell, list) else isinstance(cell, int | float)
    )


def _detect_representation(column: pa.Array, min_pixel_count: int) -> str | None:
    """Return "encoded", "list" or "path" if `column` can hold images, otherwise None."""
    if is_variable_tensor(column.type):
        return "list"
    if pa.types.is_struct(column.type):
        return "encoded" if {"bytes", "path"} & {field.name for field in column.type} else None
    cell = next(iter(column.drop_null()[:1].to_pylist()), None)
    if isinstance(cell, str):
        return "path" if infer_format(cell) == "image" else None
    return (
        "encoded"
        if isinstance(cell, bytes)
        else "list"
        if _count_numbers(cell) >= min_pixel_count
        else None
    )


def _find_image_column(
    file: ParquetFile, min_pixel_count: int = MIN_PIXEL_COUNT
) -> tuple[str, str] | None:
    """Return the name and representation of the column with one image per cell, if there is one."""
    names = [field.name for field in file.schema_arrow if not pa.types.is_primitive(field.type)]
    head = next(file.iter_batches(_TYPE_SAMPLE_ROW_COUNT, columns=names), None)
    representations = (
        {name: _detect_representation(head[name], min_pixel_count) for name in names}
        if head
        else {}
    )
    candidates = [
        (name, representation)
        for name, representation in representations.items()
        if representation and name not in LABEL_NAMES
    ]
    if len(file.schema_arrow) - len(names) >= MIN_PIXEL_COUNT:  # pixel columns override paths
        candidates = [column for column in candidates if column[1] != "path"]
    candidates.sort(
        key=lambda candidate: (
            candidate[1] == "path",
            infer_role(candidate[0]) != "images",
            _IMAGE_REPRESENTATIONS.index(candidate[1]),
        )
    )
    return candidates[0] if candidates else None


def _get_referenced_path(cell: Any) -> str:
    """Return the path that `cell` references, or "" if it embeds the image."""
    if isinstance(cell, dict):
        cell = None if cell.get("bytes") else cell.get("path")
    return cell.replace("\\", "/").removeprefix("./") if isinstance(cell, str) else ""


def _iter_referenced_paths(file: ParquetFile) -> Iterator[str]:
    column, representation = _find_image_column(file) or ("", "list")
    if representation == "list" or (
        representation == "encoded" and not pa.types.is_struct(file.schema_arrow.field(column).type)
    ):
        return
    for group_index in range(file.num_row_groups):
        row_group = file.metadata.row_group(group_index)
        column_chunks = (row_group.column(index) for index in range(row_group.num_columns))
        statistics = next(
            (
                chunk.statistics
                for chunk in column_chunks
                if chunk.path_in_schema == f"{column}.bytes"
            ),
            None,
        )
        if statistics is None or statistics.null_count != 0:
            for rows in file.iter_batches(_ROWS_PER_BATCH, [group_index], [column]):
                yield from filter(None, map(_get_referenced_path, rows[column].to_pylist()))


def list_parquet_files(path: Path) -> list[tuple[str, Path]]:
    """Return the id and path of each external image file that the Parquet file references."""
    with _open_parquet(make_file_entry(path)) as file:
        return [(name, path.parent / name) for name in _iter_referenced_paths(file)]


def has_external_images(entry: Entry) -> bool:
    with _open_parquet(entry) as file:
        return any(_iter_referenced_paths(file))


def has_parquet_images(entry: Entry, min_pixel_count: int) -> bool:
    with _open_parquet(entry) as file:
        return (
            len(file.schema_arrow) >= min_pixel_count
            or _find_image_column(file, min_pixel_count) is not None
        )


def _convert_column_to_text(column: pa.Array) -> list[str]:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return convert_labels_to_text(column.to_numpy(zero_copy_only=False), "a column")


def _read_class_names(file: ParquetFile, column: str) -> dict[str, str]:
    """Map label codes to the class names in Hugging Face's metadata, and -1 (unlabelled) to ""."""
    schema = file.schema_arrow
    data_type = schema.field(column).type
    info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
    feature = info.get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    class_names = {str(code): name for code, name in enumerate(feature.get("names", []))}
    if class_names:
        class_names["-1"] = ""
    elif pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        codes = set(file.read([column])[column].drop_null().unique().to_pylist())
        if codes != {-1, 1} and min(codes, default=0) == -1:
            class_names["-1"] = ""
    return class_names


def _make_label_converter(file: ParquetFile, column: str) -> Callable[[pa.Array], list[str]]:
    class_names = _read_class_names(file, column)
    return lambda cells: [class_names.get(text, text) for text in _convert_column_to_text(cells)]


def _is_nested(field: pa.Field) -> bool:
    return bool(pa.types.is_nested(get_storage_type(field.type)))


def _read_labels(file: ParquetFile, column: str, table_name: str) -> list[str]:
    """Read all of `column` at once, so that no label depends on the batch boundaries."""
    cells = file.read([column])[column].combine_chunks()
    if _is_nested(file.schema_arrow.field(column)):
        texts = decode_label_lists(cells.to_pylist(), f"{table_name}: the column `{column}`")
    else:
        texts = _convert_column_to_text(cells)
    class_names = _read_class_names(file, column)
    return [class_names.get(text, text) for text in texts]


def _read_split_cells(file: ParquetFile, image_column: str, table_name: str) -> list[str]:
    """Return the cells of the split column, or an empty list if there is none."""
    names = [
        field.name
        for field in file.schema_arrow
        if field.name != image_column and not _is_nested(field)
    ]
    head = next(file.iter_batches(SAMPLE_LINE_COUNT, columns=names), None) if names else None
    sample = [_convert_column_to_text(column) for column in head.columns] if head else []
    index = find_split_column(names, sample, table_name)
    return [] if index is None else _read_labels(file, names[index], table_name)


def _iter_raw_batches(
    file: ParquetFile, image_column: str, name: str, source: Source
) -> Iterator[Batch]:
    """Yield batches whose `images` are the undecoded cells of `image_column`."""
    names = file.schema_arrow.names
    label_column = find_column(names, source.label_column, LABEL_NAMES, name)
    group_column = find_column(names, source.group_column, GROUP_NAMES, name)
    labels = None if label_column is None else _read_labels(file, names[label_column], name)
    split_cells = _read_split_cells(file, image_column, name)
    start_row = 0
    for rows in file.iter_batches(_ROWS_PER_BATCH):
        window = slice(start_row, start_row + len(rows))
        yield Batch(
            rows[image_column].to_pylist(),
            make_row_ids(name, start_row, len(rows)),
            None if labels is None else labels[window],
            None if group_column is None else _convert_column_to_text(rows[group_column]),
            resolve_splits(split_cells[window], name, source.warnings),
        )
        start_row += len(rows)


def _iter_encoded_images(
    row_batches: Iterator[Batch], table_name: str, source: Source
) -> Iterator[EncodedImage]:
    """Yield the embedded bytes of each row, or the contents of the file that it references."""
    sidecar_entries = {entry.name: entry for entry in source.sidecar_entries}
    used_names = set()
    for batch in row_batches:
        for row, cell in enumerate(batch.images):
            name = batch.ids[row]
            data = cell.get("bytes") if isinstance(cell, dict) else cell
            if path := _get_referenced_path(cell):
                name = posixpath.normpath(posixpath.join(posixpath.dirname(table_name), path))
                entry = sidecar_entries.get(name) or sidecar_entries.get(path)
                if source.path.name == table_name and (source.path.parent / path).is_file():
                    entry = make_file_entry(source.path.parent / path, name)
                if entry is None:
                    source.skipped.append((name, "no such file"))
                    continue
                if entry.name in used_names:
                    raise InputError(f"{table_name}: lists {path} twice; remove one of the rows")
                check_limit(name, entry.size, "bytes in one image file")
                name = entry.name
                data = entry.read_bytes()
                used_names.add(name)
            label, group = (
                values[row] if values else "" for values in (batch.labels, batch.groups)
            )
            split = batch.parts if isinstance(batch.parts, str) else batch.parts[row]
            yield EncodedImage(
                name, bytes(data or b""), label, group, split or infer_split_from_id(name)
            )
    source.sidecar_entries = [
        entry for entry in source.sidecar_entries if entry.name not in used_names
    ]


def _make_pixel_table(file: ParquetFile, name: str, source: Source) -> PixelTable:
    names = [field.name for field in file.schema_arrow if not _is_nested(field)]
    categorical_names = (*LABEL_NAMES, *SPLIT_COLUMN_NAMES, (source.label_column or "").lower())
    label_columns = {column for column in names if column.lower() in categorical_names}
    converters = [
        _make_label_converter(file, column) if column in label_columns else _convert_column_to_text
        for column in names
    ]

    def iter_chunks(pixel_columns: list[int]) -> PixelTableChunks:
        text_columns = set(range(len(names))) - set(pixel_columns)
        for rows in file.iter_batches(
            max(1, 2 * BATCH_PIXELS // len(pixel_columns)), columns=names
        ):
            values = np.array(
                [rows[column].to_numpy(zero_copy_only=False) for column in pixel_columns]
            ).T
            yield values, {column: converters[column](rows[column]) for column in text_columns}

    head = next(file.iter_batches(SAMPLE_LINE_COUNT, columns=names))
    sample = [convert(cells) for convert, cells in zip(converters, head.columns, strict=True)]
    return PixelTable(name, names, list(map(list, zip(*sample, strict=True))), iter_chunks)


def _read_parquet_file(
    file: ParquetFile, name: str, source: Source, is_only_input: bool
) -> Iterator[Batch]:
    row_count = file.metadata.num_rows
    check_limit(name, row_count, "patterns")
    min_pixel_count = int(np.prod(source.shape)) if source.shape else MIN_PIXEL_COUNT
    column, representation = _find_image_column(file, min_pixel_count) or ("", "")
    if not row_count:
        source.skipped.append((name, "no rows"))
    elif representation == "list":
        convert_images = reshape_images if source.keep_originals else convert_to_grey_images
        for batch in _iter_raw_batches(file, column, name, source):
            tensors = decode_tensors(list(batch.images), file.schema_arrow.field(column), name)
            batch.images = [
                convert_images(tensor[None], name, source.shape)[0] for tensor in tensors
            ]
            yield batch
    elif representation:
        yield from decode_files(
            _iter_encoded_images(_iter_raw_batches(file, column, name, source), name, source),
            row_count,
            source,
        )
    elif all(map(_is_nested, file.schema_arrow)):
        raise InputError(f"{name}: expected a column of images; got {file.schema_arrow.names}")
    else:
        yield from read_pixel_table(_make_pixel_table(file, name, source), source, is_only_input)


def read_parquet(entries: list[Entry], source: Source) -> Iterator[Batch]:
    for entry in entries:
        with _open_parquet(entry) as file:
            yield from _read_parquet_file(file, entry.name, source, is_only_input=len(entries) == 1)
