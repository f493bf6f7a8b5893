"""Read tables with one column per pixel: CSV, TSV and ARFF."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple, NoReturn

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import MIN_PIXEL_COUNT, Entry
from glyphscope.io.names import GROUP_NAMES, ID_NAMES, LABEL_NAMES
from glyphscope.io.readers.arrays import describe_columns, find_sidecar_file, read_sidecar_labels
from glyphscope.io.readers.pixels import convert_to_grey_images, infer_image_shape
from glyphscope.io.source import BATCH_PIXELS, Batch, Source, make_row_ids
from glyphscope.io.splits import find_split_column, resolve_splits
from glyphscope.io.text_parsing import (
    SAMPLE_LINE_COUNT,
    decode_one_hot,
    find_column,
    find_delimiter,
    is_number,
    is_one_hot,
    iter_numbered_lines,
    parse_label_column,
    parse_number,
    split_cells,
)

_INDEX_NAMES = ["unnamed:_0", "index", "idx", "row", "_index_level_0_", "imageid"]
_INDEX_NAMES += [name for name in ID_NAMES if name != "name"]  # `name` may be the class name
# Heuristics that distinguish label columns from pixel columns.
_MAX_LABEL_MODE_FRACTION = 0.95  # of the rows; a more constant column is a background pixel
_MAX_LABEL_CORRELATION = 0.5  # with the adjacent pixel column
_MIN_ONE_HOT_ROW_FRACTION = 0.9  # of the rows, which must have a 1

PixelTableChunks = Iterator[tuple[np.ndarray, dict[int, list[str]]]]

_ARFF_ATTRIBUTE = r"""(?i)^(@attribute (?:'[^']*'|"[^"]*"|[^\s'"]+))\s+"""


class PixelTable(NamedTuple):
    """A table with one column per pixel."""

    name: str
    columns: list[str]  # empty strings where there is no header
    sample: list[list[str]]  # the first rows
    # Yields the columns at the specified indices as numbers, and all others as text.
    read_chunks: Callable[[list[int]], PixelTableChunks]


class PixelTableColumns(NamedTuple):
    """The column indices of a pixel table, by role."""

    pixels: list[int]
    one_hot: list[int]  # one-hot labels
    label: int | None
    group: int | None
    split: int | None
    row_id: int | None


def _is_row_numbering(values: list[str]) -> bool:
    """Return True if `values` are consecutive integers from 0 or 1."""
    return values in ([str(base + row) for row in range(len(values))] for base in (0, 1))


def _is_label_column(edge_cells: list[str], adjacent_pixels: np.ndarray) -> bool:
    """Return True if `edge_cells` are labels, and not the values of a corner pixel.

    A corner pixel is almost constant, or has values similar to `adjacent_pixels`.
    """
    if not all(map(is_number, set(edge_cells))):
        return True
    if {text.lower() for text in edge_cells} <= {"true", "false"}:
        return False
    values = np.array([float(text.replace(",", ".")) for text in edge_cells])
    mode_count = np.unique(values, return_counts=True)[1].max()
    is_constant = mode_count > _MAX_LABEL_MODE_FRACTION * len(values)
    if is_constant or (values != values.round()).any() or _is_row_numbering(edge_cells):
        return False
    adjacent_std = adjacent_pixels.std()
    if adjacent_std == 0:
        return True
    is_similar = (
        abs(values.mean() - adjacent_pixels.mean()) + abs(values.std() - adjacent_std)
        < adjacent_std / 2
    )
    return not is_similar and np.corrcoef(values, adjacent_pixels)[0, 1] < _MAX_LABEL_CORRELATION


def _find_edge_label_column(table: PixelTable, columns: list[int]) -> int:
    """Return the first or the last of `columns`, whichever holds the labels.

    All rows are read, since a file that is sorted by class starts with a constant label.
    """
    edge_cells: dict[int, list[str]] = {columns[0]: [], columns[-1]: []}
    adjacent_chunks = []
    for pixels, texts in table.read_chunks(columns[1:-1]):
        adjacent_chunks.append(pixels[:, [0, -1]].astype(float))
        for column, values in edge_cells.items():
            values += texts[column]
    adjacent_columns = np.concatenate(adjacent_chunks).T
    label_columns = [
        column
        for column, adjacent_pixels in zip(edge_cells, adjacent_columns, strict=True)
        if _is_label_column(edge_cells[column], adjacent_pixels)
    ]
    if len(label_columns) != 1:
        raise InputError(
            f"{table.name}: cannot tell whether the label column is the first or the last; "
            "set `labels: first` or `labels: last` (--labels)"
        )
    return label_columns[0]


def _find_one_hot_columns(
    table: PixelTable, numeric_columns: list[int], source: Source
) -> list[int]:
    """Return the shortest one-hot prefix or suffix of `numeric_columns` that leaves an image."""
    head = [[row[column] for column in numeric_columns] for row in table.sample[:5]]
    head_values = np.array(
        [[parse_number(cell) if is_number(cell) else np.nan for cell in row] for row in head]
    )
    column_count = len(numeric_columns)
    sizes = [
        size
        for size in range(2, column_count)
        if infer_image_shape(column_count - size, source.shape)
    ]
    sizes = [size for size in sizes if source.shape or column_count - size >= MIN_PIXEL_COUNT]
    spans = [span for size in sizes for span in (slice(-size, None), slice(size))]
    spans = [
        span for span in spans if head_values[:, span].any() and is_one_hot(head_values[:, span])
    ]
    totals = [np.zeros(len(numeric_columns[span]), int) for span in spans]
    row_count = 0
    for values, _ in table.read_chunks(numeric_columns) if spans else ():
        valid_indices = [index for index, span in enumerate(spans) if is_one_hot(values[:, span])]
        totals = [
            totals[index] + (values[:, spans[index]] == 1).sum(axis=0) for index in valid_indices
        ]
        spans = [spans[index] for index in valid_indices]
        row_count += len(values)
        if not spans:
            break
    for span, total in zip(spans, totals, strict=True):
        if np.count_nonzero(total) > 1 and total.sum() >= _MIN_ONE_HOT_ROW_FRACTION * row_count:
            return numeric_columns[span]
    return []


def classify_columns(table: PixelTable, source: Source, is_only_input: bool) -> PixelTableColumns:
    names = table.columns
    table_name = table.name
    sample = list(map(list, zip(*table.sample, strict=True)))
    group_column = find_column(names, source.group_column, GROUP_NAMES, table_name)
    split_column = find_split_column(names, sample, table_name)
    id_column = find_column(names, None, _INDEX_NAMES, table_name)
    remaining_columns = [
        column
        for column in range(len(names))
        if column not in (group_column, split_column, id_column)
    ]
    remaining_columns = [
        column
        for column in remaining_columns
        if any(sample[column]) or names[column].lower() in LABEL_NAMES
    ]
    has_unnamed_index = names[0] == "" and (any(names) or _is_row_numbering(sample[0]))
    if has_unnamed_index and (
        any(names) or infer_image_shape(len(remaining_columns) - 2, source.shape)
    ):
        remaining_columns = [column for column in remaining_columns if column]
        id_column = id_column or 0
    text_columns = [
        column
        for column in remaining_columns
        if 2 * sum(map(is_number, sample[column])) <= len(sample[column])
    ]
    numeric_columns = [column for column in remaining_columns if column not in text_columns]
    one_hot_columns = (
        [] if source.label_column else _find_one_hot_columns(table, numeric_columns, source)
    )
    remaining_columns = [column for column in remaining_columns if column not in one_hot_columns]
    # The requested label column may be in another file only: test splits often have no labels.
    has_only_pixels = not text_columns and infer_image_shape(len(remaining_columns), source.shape)
    has_other_files = not is_only_input or find_sidecar_file(
        table_name, "labels", is_only_input, source
    )
    requested_name = None if has_only_pixels and has_other_files else source.label_column
    label_index = find_column(
        [names[column] for column in remaining_columns], requested_name, LABEL_NAMES, table_name
    )
    label_column = None if label_index is None else remaining_columns[label_index]
    if label_column is None and len(text_columns) == 1 and not one_hot_columns:
        label_column = text_columns[0]
    pixel_columns = [
        column
        for column in remaining_columns
        if column != label_column and column not in text_columns
    ]
    if len(pixel_columns) < (1 if source.shape else MIN_PIXEL_COUNT):
        raise InputError(
            f"{table_name}: expected columns of pixels or names of image files; got neither "
            f"({describe_columns(names)}); if the images are that small, set `shape`"
        )
    if label_column is None and infer_image_shape(len(pixel_columns) - 1, source.shape):
        if find_sidecar_file(table_name, "labels", is_only_input, source) and _is_row_numbering(
            sample[pixel_columns[0]]
        ):
            id_column = pixel_columns.pop(0)
        else:
            label_column = _find_edge_label_column(table, pixel_columns)
            pixel_columns.remove(label_column)
    return PixelTableColumns(
        pixel_columns, one_hot_columns, label_column, group_column, split_column, id_column
    )


def _argsort_numbered_names(names: list[str]) -> np.ndarray | slice:
    """Return the index that sorts `names` such as `pixel0`, `pixel1` by their number."""
    split_names = [re.split(r"([0-9]{1,9})", name) for name in names]
    if any(len(tokens) != 3 or tokens[::2] != split_names[0][::2] for tokens in split_names):
        return slice(None)
    return np.argsort([int(tokens[1]) for tokens in split_names], kind="stable")


def _get_one_hot_names(table: PixelTable, columns: PixelTableColumns) -> list[str]:
    """Return the one-hot column names, or empty names if they continue the pixel numbering."""
    names = [table.columns[column] for column in columns.one_hot]
    stems = {re.sub("[0-9]+", "0", name) for name in (*names, table.columns[columns.pixels[0]])}
    return names if len(stems) > 1 else [""] * len(names)


def _scan_row_ids(table: PixelTable, columns: PixelTableColumns) -> tuple[int, list[str] | None]:
    """Return the row count of `table`, and its row ids if it has an id column."""
    row_count = 0
    ids = []
    for values, texts in table.read_chunks(columns.pixels):
        row_count += len(values)
        ids += [] if columns.row_id is None else texts[columns.row_id]
    return row_count, ids or None


def read_pixel_table(table: PixelTable, source: Source, is_only_input: bool) -> Iterator[Batch]:
    names = table.columns
    table_name = table.name
    pixel_columns, one_hot_columns, label_column, group_column, split_column, _ = columns = (
        classify_columns(table, source, is_only_input)
    )
    has_role = {
        "labels": label_column is not None or bool(one_hot_columns),
        "groups": group_column is not None,
    }
    sidecar_roles = [
        role
        for role in has_role
        if not has_role[role] and find_sidecar_file(table_name, role, is_only_input, source)
    ]
    sidecar_values = (
        read_sidecar_labels(
            table_name, sidecar_roles, *_scan_row_ids(table, columns), is_only_input, source
        )
        if sidecar_roles
        else {}
    )
    if label_column is not None:
        source.notes.append(
            f"{table_name}: the labels are column {names[label_column] or label_column + 1}."
        )
    elif one_hot_columns:
        source.notes.append(
            f"{table_name}: columns {one_hot_columns[0] + 1} to {one_hot_columns[-1] + 1} "
            "are one-hot labels."
        )

    numeric_columns = sorted(pixel_columns + one_hot_columns)
    order = np.searchsorted(numeric_columns, pixel_columns)[
        _argsort_numbered_names([names[column] for column in pixel_columns])
    ]
    start_row = 0
    is_in_order = order.tolist() == list(range(len(numeric_columns)))
    for values, texts in table.read_chunks(numeric_columns):
        values_by_role = {
            role: role_values[start_row : start_row + len(values)]
            for role, role_values in sidecar_values.items()
        }
        if label_column is not None:
            values_by_role["labels"] = parse_label_column(texts[label_column])
        elif one_hot_columns:
            indicators = values[:, np.searchsorted(numeric_columns, one_hot_columns)]
            values_by_role["labels"] = decode_one_hot(
                indicators, _get_one_hot_names(table, columns)
            )
        split_values = (
            values_by_role.get("splits", []) if split_column is None else texts[split_column]
        )
        yield Batch(
            convert_to_grey_images(
                values if is_in_order else values[:, order], table_name, source.shape
            ),
            make_row_ids(table_name, start_row, len(values)),
            values_by_role.get("labels"),
            values_by_role.get("groups") if group_column is None else texts[group_column],
            resolve_splits(split_values, table_name, source.warnings),
        )
        start_row += len(values)


class _DelimitedLayout(NamedTuple):
    delimiter: str
    column_count: int
    header_line_count: int  # including title lines


def _raise_line_error(
    entry: Entry, lines: list[tuple[int, str]], layout: _DelimitedLayout, pixel_columns: list[int]
) -> NoReturn:
    """Raise InputError for the first malformed line among (line number, text) `lines`."""
    for line_number, line in lines:
        row = split_cells(line, layout.delimiter)
        location = f"{entry.name}, line {line_number}"
        if len(row) != layout.column_count:
            raise InputError(
                f"{location}: expected {layout.column_count} cells, as on other lines; "
                f"got {len(row)}"
            )
        for column in pixel_columns:
            if not is_number(row[column]):
                raise InputError(
                    f"{location}, column {column + 1}: expected a pixel value; "
                    f"got {row[column][:20]!r}"
                )
    raise InputError(f"{entry.name}, line {lines[0][0]} or later: a quote is not closed")


def _parse_delimited_lines(
    lines: list[str], layout: _DelimitedLayout, fields: list[Any], pixel_columns: list[int]
) -> np.ndarray:
    delimiter = None if layout.delimiter == " " else layout.delimiter
    load_rows = partial(np.loadtxt, lines, fields, None, delimiter, quotechar='"', ndmin=1)
    try:
        return load_rows()
    except ValueError:  # decimal commas and booleans need the slower Python converter
        return load_rows(converters=dict.fromkeys(pixel_columns, parse_number))


def _iter_delimited_chunks(
    entry: Entry, layout: _DelimitedLayout, pixel_columns: list[int]
) -> PixelTableChunks:
    fields: list[Any] = []
    for is_pixel, column_run in groupby(
        range(layout.column_count), set(pixel_columns).__contains__
    ):
        columns = list(column_run)
        fields.append((str(columns[0]), np.float32 if is_pixel else object, (len(columns),)))
    lines = islice(iter_numbered_lines(entry), layout.header_line_count, None)
    while chunk := list(islice(lines, max(1, BATCH_PIXELS // layout.column_count))):
        try:
            rows = _parse_delimited_lines(
                [line for _, line in chunk], layout, fields, pixel_columns
            )
        except ValueError:
            _raise_line_error(entry, chunk, layout, pixel_columns)
        if len(rows) != len(chunk):
            _raise_line_error(entry, chunk, layout, pixel_columns)
        texts = {
            int(name) + offset: [cell.strip() or cell for cell in rows[name][:, offset]]
            for name, dtype, (field_width,) in fields
            if dtype is object
            for offset in range(field_width)
        }
        yield np.hstack([rows[name] for name, dtype, _ in fields if dtype is not object]), texts


def _is_header(row: list[str]) -> bool:
    """Return True if `row` is mostly non-numeric, or numbers the columns from 0 or 1."""
    numeric_cells = [cell for cell in row if is_number(cell)]
    is_sequence = numeric_cells in (
        [str(index + base) for index in range(len(numeric_cells))] for base in (0, 1)
    )
    return is_sequence or 2 * len(numeric_cells) < sum(map(bool, row))


def _is_title(row: list[str], column_count: int) -> bool:
    """Return True if `row` fills under half of the columns and is not a truncated data row."""
    nonempty_cells = [cell for cell in row if cell]
    return 2 * len(nonempty_cells) < column_count and not (
        len(nonempty_cells) > 3 and all(map(is_number, nonempty_cells[1:]))
    )


def _open_delimited_table(entry: Entry) -> PixelTable:
    lines = list(islice(iter_numbered_lines(entry), SAMPLE_LINE_COUNT))
    if not lines:
        raise InputError(f"{entry.name}: the file is empty")
    delimiter, column_count = find_delimiter([line for _, line in lines])
    rows = [split_cells(line, delimiter) for _, line in lines]
    header_line_count = next(
        (index for index, row in enumerate(rows) if not _is_title(row, column_count)), 0
    )
    names = [""] * column_count
    if _is_header(rows[header_line_count]):
        header = rows[header_line_count]
        header_line_count += 1
        header = header[1:] if header[0] == "#" and len(header) > column_count else header
        # R omits the header cell of its column of row names.
        omits_first_name = len(header) == column_count - 1 and rows[-1][-1]
        names = ["", *header] if omits_first_name else [*header, ""][:column_count]
    layout = _DelimitedLayout(delimiter, column_count, header_line_count)
    if not rows[header_line_count:]:
        raise InputError(f"{entry.name}: expected rows of pixels; got only a header")
    if len(names) != column_count or any(
        len(row) != column_count for row in rows[header_line_count:]
    ):
        _raise_line_error(
            entry, lines[header_line_count - (len(names) != column_count) :], layout, []
        )
    return PixelTable(
        entry.name, names, rows[header_line_count:], partial(_iter_delimited_chunks, entry, layout)
    )


def read_delimited(entries: list[Entry], source: Source) -> Iterator[Batch]:
    for entry in entries:
        yield from read_pixel_table(
            _open_delimited_table(entry), source, is_only_input=len(entries) == 1
        )


def _normalise_arff_line(line: str) -> str:
    """Rewrite what Weka accepts and liac-arff rejects or misreads."""
    if not line.startswith("@"):
        # Remove a trailing instance weight, such as `, {2}`.
        return re.sub(r",\s*\{[0-9.eE+-]+\}$", "", line) if line.endswith("}") else line
    line = re.sub(r"^(@\w+)\s+", r"\1 ", line)
    # To Weka, `integer` and `real` are synonyms of `numeric`; liac-arff truncates integers.
    line = re.sub(rf"{_ARFF_ATTRIBUTE}(integer|real|numeric)\b.*", r"\1 numeric", line)
    return re.sub(rf"{_ARFF_ATTRIBUTE}date\b.*", r"\1 string", line)


@contextmanager
def _open_arff(entry: Entry) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """Yield the attribute names and a row iterator; convert parse errors to InputError."""
    # SciPy's ARFF reader supports neither sparse rows nor string attributes.
    from sklearn.externals import _arff as liac_arff

    current_line_number = 0

    def iter_normalised_lines() -> Iterator[str]:
        nonlocal current_line_number
        for line_number, line in iter_numbered_lines(entry):
            current_line_number = line_number
            yield _normalise_arff_line(line.strip())

    try:
        contents = liac_arff.load(iter_normalised_lines(), return_type=liac_arff.DENSE_GEN)
        yield [name for name, _ in contents["attributes"]], contents["data"]
    except InputError:
        raise
    except (liac_arff.ArffException, ValueError, IndexError) as error:
        cause = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()
        raise InputError(
            f"{entry.name}, line {current_line_number}: not valid ARFF ({cause})"
        ) from None


def _format_arff_value(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _iter_arff_chunks(entry: Entry, pixel_columns: list[int]) -> PixelTableChunks:
    with _open_arff(entry) as (names, rows):
        text_columns = set(range(len(names))) - set(pixel_columns)
        while chunk := list(islice(rows, max(1, BATCH_PIXELS // 4 // len(names)))):
            values = np.array(chunk, object)
            texts = {
                column: list(map(_format_arff_value, values[:, column])) for column in text_columns
            }
            yield values[:, pixel_columns].astype(np.float32), texts


def read_arff(entries: list[Entry], source: Source) -> Iterator[Batch]:
    for entry in entries:
        with _open_arff(entry) as (names, rows):
            sample = [list(map(_format_arff_value, row)) for row in islice(rows, SAMPLE_LINE_COUNT)]
        if not sample:
            raise InputError(f"{entry.name}: expected rows of pixels after `@data`; got none")
        table = PixelTable(entry.name, names, sample, partial(_iter_arff_chunks, entry))
        yield from read_pixel_table(table, source, is_only_input=len(entries) == 1)
