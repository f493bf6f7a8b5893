"""Read label tables and export manifests, and identify their label, group and split columns."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, is_archive, make_file_entry, open_entries
from glyphscope.io.names import (
    GROUP_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    SPLITS_BY_KEYWORD,
    make_natural_sort_key,
    parse_split_name,
)
from glyphscope.io.source import Source
from glyphscope.io.splits import find_split_column
from glyphscope.io.text_parsing import (
    IMAGE_NAME_PATTERN,
    SAMPLE_LINE_COUNT,
    find_column,
    find_delimiter,
    iter_numbered_lines,
    normalise_column_name,
    normalise_float_labels,
    split_cells,
)
from glyphscope.tables import unescape_cell

MANIFEST_FILE_NAME = "manifest.csv"
_MANIFEST_LABEL_COLUMNS = ["path", "label", "group", "split"]
# Every manifest version starts with these columns, which identify the file.
_MANIFEST_V1_COLUMNS = [
    *_MANIFEST_LABEL_COLUMNS,
    "row",
    "id",
    "reason",
    "other_id",
    "source_label",
    "correction",
    "source",
]
MANIFEST_COLUMNS = [*_MANIFEST_V1_COLUMNS, "hash", "page", "label_origin", "confidence"]
# Values of the column `label_origin`
GIVEN_ORIGIN = "given"
PREDICTED_ORIGIN = "predicted"

EASYOCR_HEADER = "filename,words"  # its loader splits each line at the first comma only
_TWO_DELIMITERS = re.compile(r"\w([,;| ])(?!\1)[,;|]$")  # as in `7.png ,`
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')

MAX_DISPLAYED_CELL_LENGTH = 24  # characters, in messages
_MAX_HEADER_SEARCH_ROWS = 10  # heuristic; applies if no cell names an image
NumberedRows = list[tuple[int, list[str]]]  # line number and cells

_TRANSCRIPTION_NAMES = ["words", "transcription"]  # the label columns of OCR tools
# Columns that describe a file, and are never its class.
_METADATA_COLUMN_NAMES = {
    *("", "unnamed:_0", "index", "row", "width", "height", "size", "bytes", "dpi", "format"),
    *("date", "time", "timestamp", "url", "source", "license", "licence", "md5", "sha256", "hash"),
    *("note", "notes", "comment", "comments", "score", "confidence", "fold", "batch", "page"),
    *ID_NAMES,
}


def _is_export_manifest(entry: Entry) -> bool:
    header = ",".join(_MANIFEST_V1_COLUMNS).encode()
    with entry.open() as file:
        return bool(file.read(len(header)) == header)


def find_manifest(directory: Path) -> Path:
    path = directory / MANIFEST_FILE_NAME
    if not path.is_file() or not _is_export_manifest(make_file_entry(path, MANIFEST_FILE_NAME)):
        raise InputError(
            f"extend: {directory} is not an export; expected its {MANIFEST_FILE_NAME} there"
        )
    return path


def _read_manifest_columns(entry: Entry, names: list[str]) -> dict[str, list[str]]:
    """Return the columns in `names` that the manifest has, for the exported images only."""
    header, *rows = csv.reader(
        io.StringIO(entry._replace(encoding="utf-8").read_text(), newline="")
    )
    indices = {name: header.index(name) for name in names if name in header}
    min_length = max(indices.values()) + 1
    rows = [row for row in rows if len(row) >= min_length and row[0]]
    cells = {name: [row[index] for row in rows] for name, index in indices.items()}
    return {
        name: [unescape_cell(cell) if cell.startswith("'") else cell for cell in column]
        for name, column in cells.items()
    }


def read_exported_columns(entry: Entry) -> dict[str, list[str]] | None:
    """Return the path, label, group and split columns, or None if `entry` is another table."""
    return (
        _read_manifest_columns(entry, _MANIFEST_LABEL_COLUMNS)
        if _is_export_manifest(entry)
        else None
    )


def read_exported_values(source: Source, column: str) -> dict[str, str]:
    """If `source` is an export, return the non-empty cells of its manifest's `column`, by id."""
    names = {name for name in source.ignored if name.rpartition("/")[2] == MANIFEST_FILE_NAME}
    if not names or not (source.path.is_dir() or is_archive(source.path)):
        return {}
    values: dict[str, str] = {}
    with open_entries(source.path, source.encoding) as entries:
        for entry in entries:
            if entry.name in names and _is_export_manifest(entry):
                columns = _read_manifest_columns(entry, ["path", column])
                prefix = entry.name.removesuffix(MANIFEST_FILE_NAME)
                rows = zip(columns["path"], columns.get(column, []), strict=False)
                values |= {prefix + path: value for path, value in rows if value}
    return values


def read_exported_pages(source: Source) -> dict[str, str]:
    """If `source` is an export, return the page that each of its crops was cut from, by id."""
    return read_exported_values(source, "page")


def read_predicted_ids(source: Source) -> list[str]:
    """If `source` is an export, return the ids of the images whose labels were predicted."""
    origins = read_exported_values(source, "label_origin")
    return [image_id for image_id, origin in origins.items() if origin == PREDICTED_ORIGIN]


def sample_unambiguous_lines(lines: list[str]) -> list[str]:
    """Return the first `lines` with an unambiguous delimiter; a list may start with `,` labels."""
    if lines[0].strip() == EASYOCR_HEADER:
        return lines[:1]
    sample = list(islice(filterfalse(_TWO_DELIMITERS.search, lines), SAMPLE_LINE_COUNT))
    return sample or lines[:SAMPLE_LINE_COUNT]


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _quote_label(line: str, delimiter: str) -> str:
    """Quote the text after the first `delimiter`, unless it is quoted already."""
    name, _, label = line.partition(delimiter)
    if name.startswith('"') or not label.strip() or _QUOTED_CELL.fullmatch(label.strip()):
        return line
    return name + delimiter + _quote_cell(label)


def _quote_symbol_label(line: str, delimiter: str) -> str:
    """Quote a label that is only `delimiter` or a quote, in either column of two."""
    text = line.strip(" ")
    for symbol in delimiter.strip(), '"':
        for name in text.removesuffix(delimiter + symbol), text.removeprefix(symbol + delimiter):
            if symbol and name != text and name and not {delimiter, '"'} & set(name):
                row = [name, _quote_cell(symbol)]
                return delimiter.join(row if text.startswith(name) else reversed(row))
    return line


def quote_literal_labels(lines: list[str], delimiter: str) -> list[str]:
    """Return `lines` with CSV quoting around the labels that a CSV parser would misread."""
    if lines[0].strip() == EASYOCR_HEADER:
        return [_quote_label(line, ",") for line in lines]
    if not any('"' in line or delimiter * 2 in line for line in lines):
        return lines
    if delimiter == "\t":  # PaddleOCR's lists, like TSV as IANA registers it, have no quoting
        if all(line.rstrip().count("\t") <= 1 and "\t" in line for line in lines):
            lines = [_quote_label(line.rstrip(" \t"), "\t") for line in lines]
        return [re.sub(r'(^|(?<=\t))" *(?=\t)|(?<=\t)" *$', '""""', line) for line in lines]
    quoted = [_quote_symbol_label(line, delimiter) for line in lines]
    # With a third column, `name,,` is a row of empty cells.
    return quoted if all(len(split_cells(line, delimiter)) <= 2 for line in quoted) else lines


class TextTable(NamedTuple):
    """A table of text cells, stored by column."""

    name: str  # the file's path relative to the source
    header: list[str]  # "1", "2", ... if the file has no header
    columns: list[list[str]]
    has_header: bool
    is_exact: bool = False  # True if no spreadsheet can have coerced the cells

    @property
    def row_count(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def describe_columns(self) -> str:
        names = self.header if len(self.header) < 13 else [*self.header[:9], "...", self.header[-1]]
        if self.has_header:
            titles = (name[:MAX_DISPLAYED_CELL_LENGTH] or "(unnamed)" for name in names)
            return f"its columns are {', '.join(titles)}"
        first_cells = ", ".join(
            column[0][:MAX_DISPLAYED_CELL_LENGTH] for column in self.columns[:9] if column
        )
        return f"it has no header, so its columns are {', '.join(names)}, and start {first_cells}"

    def promote_first_row(self) -> "TextTable":
        return TextTable(
            self.name,
            [column[0] for column in self.columns],
            [column[1:] for column in self.columns],
            True,
        )


def _find_header(
    rows: list[list[str]], width: int, requested_column: str | None
) -> tuple[list[str] | None, int]:
    """Return the header row of `rows`, or None, and the index of the first data row."""
    known_names = {*ID_NAMES, *LABEL_NAMES, *GROUP_NAMES}
    known_names |= (
        {normalise_column_name(requested_column)}
        if requested_column and not requested_column.isdigit()
        else set()
    )
    known_names -= {"y"} if width == 1 else set()  # in a single column, `y` may be the first label
    first_file_row = next(
        (index for index, row in enumerate(rows) if IMAGE_NAME_PATTERN.search("\n".join(row))), None
    )
    header_candidates = [
        row
        for row in rows[: _MAX_HEADER_SEARCH_ROWS if first_file_row is None else first_file_row]
        if len(row) >= width
    ]

    def has_column_name(row: list[str]) -> bool:
        names = known_names & set(map(normalise_column_name, row))
        return bool(names - {"y"} or (names and row is rows[0]))

    header = next(filter(has_column_name, header_candidates), None)
    if first_file_row is None:
        return header, rows.index(header) + 1 if header else 0
    # A title fills only one cell.
    is_header = bool(header_candidates) and (width == 1 or any(header_candidates[-1][1:]))
    return header or (header_candidates[-1] if is_header else None), first_file_row


def _build_table(
    name: str, rows: NumberedRows, width: int, requested_column: str | None
) -> TextTable:
    header, first_data_row = _find_header(
        [row for _, row in rows[:SAMPLE_LINE_COUNT]], width, requested_column
    )
    names = header or [str(column + 1) for column in range(width)]
    rows = rows[first_data_row:]
    for line_number, row in rows:
        if any(row[len(names) :]):
            raise InputError(
                f"{name}, line {line_number}: {len(row)} cells where others have {len(names)}; "
                "put quotes around text that holds the delimiter"
            )
    columns = [
        [row[column_index] if column_index < len(row) else "" for _, row in rows]
        for column_index in range(len(names))
    ]
    return TextTable(name, names, columns, header is not None)


def _parse_delimited_rows(
    entry: Entry, lines: list[tuple[int, str]], delimiter: str
) -> NumberedRows:
    """Parse `lines` as CSV. A quoted cell may span lines, unless it contains an image name."""
    texts = ((line.strip() if delimiter == " " else line) + "\n" for _, line in lines)
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True)
    rows = []
    consumed_count = 0
    try:
        for row in reader:
            multiline_cells = [cell for cell in row if "\n" in cell]
            if any(
                cell.endswith("\n") or IMAGE_NAME_PATTERN.search(cell) for cell in multiline_cells
            ):
                raise csv.Error
            rows.append((lines[consumed_count][0], [cell.strip() or cell for cell in row]))
            consumed_count = reader.line_num
    except csv.Error:
        raise InputError(
            f"{entry.name}, line {lines[consumed_count][0]}: a quote is not closed; "
            'a cell that is a quote is written """"'
        ) from None
    return [(line_number, row) for line_number, row in rows if any(row)]


def _read_delimited(entry: Entry, requested_column: str | None) -> Iterator[TextTable]:
    if exported := read_exported_columns(entry):
        yield TextTable(entry.name, list(exported), list(exported.values()), True, is_exact=True)
        return
    if not (lines := list(iter_numbered_lines(entry))):
        raise InputError(f"{entry.name}: the file is empty")
    texts = [line for _, line in lines]
    delimiter, width = find_delimiter(sample_unambiguous_lines(texts))
    if width > 1 and (quoted := quote_literal_labels(texts, delimiter)) != texts:
        lines = [(line_number, text) for (line_number, _), text in zip(lines, quoted, strict=True)]
        delimiter, width = find_delimiter(quoted[:SAMPLE_LINE_COUNT], delimiter)
    has_spaced_header = len(split_cells(lines[0][1], " ")) == width
    if delimiter == " " and not has_spaced_header and not IMAGE_NAME_PATTERN.search(lines[-1][1]):
        width = 1  # one column of names with spaces in them
    if width == 1:
        rows = [(line_number, split_cells(line, "\0")) for line_number, line in lines]
    else:
        rows = _parse_delimited_rows(entry, lines, delimiter)
    yield _build_table(entry.name, rows, width, requested_column)


def _format_cell(value: Any) -> str:
    """Return `value` as cell text: "" for None and NaN, and no decimals for an integral float."""
    if isinstance(value, list) and len(value) == 1:
        return _format_cell(value[0])
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value).strip() or str(value)


def _format_workbook_cell(cell: Any) -> str:
    """Return the displayed text of a workbook `cell`: 7 in the number format `000` is `007`."""
    text = _format_cell(cell.value)
    is_padded = text.isdigit() and re.fullmatch("0+", cell.number_format or "")
    return text.zfill(len(cell.number_format)) if is_padded else text


def _add_split_column(table: TextTable, split: str) -> TextTable:
    if find_split_column(table.header, table.columns, table.name) is not None:
        return table
    columns = [*table.columns, [split] * table.row_count]
    return table._replace(header=[*table.header, "split"], columns=columns)


def _read_workbook(entry: Entry, requested_column: str | None) -> Iterator[TextTable]:
    from openpyxl import load_workbook

    with entry.open() as file:
        contents = io.BytesIO(file.read())
    try:
        sheets = {}
        for sheet in load_workbook(contents, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs write incorrect dimensions
            sheets[sheet.title] = [
                list(map(_format_workbook_cell, row)) for row in sheet.iter_rows()
            ]
    except (zipfile.BadZipFile, LookupError, SyntaxError, ValueError, OSError):
        raise InputError(
            f"{entry.name}: not a workbook, or corrupt or password-protected"
        ) from None
    sheets = {title: rows for title, rows in sheets.items() if any(map(any, rows))}
    has_sheet_per_split = len(set(map(parse_split_name, sheets)) - {""}) > 1
    for title, sheet in sheets.items():
        rows = [
            (
                line_number,
                row[: max(column_index for column_index, cell in enumerate(row) if cell) + 1],
            )
            for line_number, row in enumerate(sheet, 1)
            if any(row)
        ]
        table = _build_table(
            entry.name, rows, max(len(row) for _, row in rows[:SAMPLE_LINE_COUNT]), requested_column
        )
        yield _add_split_column(table, parse_split_name(title)) if has_sheet_per_split else table


def _convert_records_to_tables(name: str, records: Iterable[Any]) -> Iterator[TextTable]:
    rows = list(records)
    if rows and all(isinstance(row, Mapping) for row in rows):
        keys = list(dict.fromkeys(key for row in rows for key in row))
        yield TextTable(
            name, keys, [[_format_cell(row.get(key)) for row in rows] for key in keys], True
        )


def parse_json(text: str, location: str) -> Any:
    """Parse `text` as JSON, or raise an InputError that names `location`."""
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location}: not valid JSON ({error})") from None


def _read_json_lines(entry: Entry, _: str | None) -> Iterator[TextTable]:
    lines = iter_numbered_lines(entry)
    return _convert_records_to_tables(
        entry.name,
        (parse_json(line, f"{entry.name}, line {line_number}") for line_number, line in lines),
    )


def _convert_to_records(value: Any) -> list[Any]:
    """Convert the JSON `value` to a list of records.

    It may be a list of records, a mapping from file to label or record, or a mapping from split
    to either of those or to a list of files.
    """
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else []
    if all(key.lower() in SPLITS_BY_KEYWORD for key in value):
        return [
            (record if isinstance(record, dict) else {"path": record}) | {"split": split}
            for split, members in value.items()
            for record in _convert_to_records(members)
        ]
    return [
        {"path": key} | (record if isinstance(record, dict) else {"label": record})
        for key, record in value.items()
    ]


def _read_json(entry: Entry, _: str | None) -> Iterator[TextTable]:
    return _convert_records_to_tables(
        entry.name, _convert_to_records(parse_json(entry.read_text(), entry.name))
    )


def _read_parquet(entry: Entry, _: str | None) -> Iterator[TextTable]:
    from pyarrow import ArrowException, parquet

    with entry.open() as file:
        try:
            return _convert_records_to_tables(entry.name, parquet.read_table(file).to_pylist())
        except ArrowException as error:
            raise EOFError(error) from None


def _reject_workbook(entry: Entry, _: str | None) -> Iterator[TextTable]:
    raise InputError(
        f"{entry.name}: {entry.suffix} workbooks are not read; save it as .xlsx or CSV"
    )


TABLE_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], _read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm"], _read_workbook),
    **dict.fromkeys([".xls", ".ods", ".numbers"], _reject_workbook),
    **dict.fromkeys([".jsonl", ".ndjson"], _read_json_lines),
    ".json": _read_json,
    ".parquet": _read_parquet,
}


def read_label_tables(entry: Entry, requested_column: str | None = None) -> list[TextTable]:
    """Return the non-empty tables in `entry`; `requested_column` helps to identify the header."""
    tables = TABLE_READERS.get(entry.suffix, _read_delimited)(entry, requested_column)
    return [table for table in tables if table.row_count]


class RequestedColumns(NamedTuple):
    """The column names that the `labels` and `groups` settings specify."""

    label: str | None = None
    group: str | None = None


class LabelColumns(NamedTuple):
    identified: dict[str, list[str]]  # `label`, `group` and the unparsed `part`, where present
    candidates: dict[str, list[str]]  # the other columns by header, if `label` is not identified


def _decode_one_hot(columns: dict[str, list[str]]) -> list[str] | None:
    """Return the header of each row's active column ("" if none), or None if not one-hot."""
    true_values = {"1", "1.0", "true"}
    flags = {
        name: [cell.lower() in true_values for cell in column]
        for name, column in columns.items()
        if {cell.lower() for cell in set(column)} <= {"0", "0.0", "false", "", *true_values}
    }
    active_counts = list(map(sum, zip(*flags.values(), strict=True)))
    if len(flags) < 2 or max(active_counts) > 1 or 2 * sum(active_counts) <= len(active_counts):
        return None
    names = list(flags)
    return [names[row.index(True)] if any(row) else "" for row in zip(*flags.values(), strict=True)]


def identify_label_columns(
    table: TextTable, id_column: int | None, requested_columns: RequestedColumns
) -> LabelColumns:
    """Identify the columns of `table` other than `id_column`, which holds the image names.

    In a table without a header, the one column that remains after the labels holds the groups.
    """
    header = table.header
    # Among one-hot columns, `Y` is a class.
    label_names = [
        name for name in LABEL_NAMES if name != "y" or "x" not in map(normalise_column_name, header)
    ]
    label_names += _TRANSCRIPTION_NAMES
    indices = {
        "label": find_column(header, requested_columns.label, label_names, table.name),
        "group": find_column(header, requested_columns.group, GROUP_NAMES, table.name),
        "part": find_split_column(header, table.columns, table.name),
    }
    remaining_indices = [
        index
        for index, column in enumerate(table.columns)
        if index not in (id_column, *indices.values())
        and any(column)
        and normalise_column_name(header[index]) not in _METADATA_COLUMN_NAMES
    ]
    if not table.has_header and indices["label"] is not None and len(remaining_indices) == 1:
        indices["group"] = remaining_indices.pop() if indices["group"] is None else indices["group"]
    identified = {key: table.columns[index] for key, index in indices.items() if index is not None}
    candidates = {header[index]: table.columns[index] for index in remaining_indices}
    if "label" in identified:
        if "source_label" in header:  # the manifest of a glyphscope export
            identified = {
                key: list(map(unescape_cell, column)) for key, column in identified.items()
            }
        if not table.is_exact:
            identified["label"] = normalise_float_labels(identified["label"])
    elif table.has_header and (labels := _decode_one_hot(candidates)):
        identified["label"] = labels
    return LabelColumns(identified, {} if "label" in identified else candidates)


def require_label_column(
    table: TextTable, columns: LabelColumns, option_prefix: str
) -> dict[str, list[str]]:
    """Return the identified columns with `label`, inferred if only one column can hold it.

    Otherwise raise InputError. `option_prefix` precedes column names in its hint: `labels.csv:`.
    """
    identified = columns.identified
    candidates = list(columns.candidates.values())
    if "label" in identified:
        return identified
    if len(candidates) == 1 or (
        len(candidates) == 2 and not table.has_header and "group" not in identified
    ):
        return identified | dict(
            zip(
                ["label", "group"],
                [normalise_float_labels(candidates[0]), *candidates[1:]],
                strict=False,
            )
        )
    raise make_ambiguous_column_error(table, columns, option_prefix)


def make_ambiguous_column_error(
    table: TextTable, columns: LabelColumns, option_prefix: str, extra_hint: str = ""
) -> InputError:
    """Return the error for an ambiguous label column, with up to three suggested columns."""
    class_counts = {name: len(set(column)) for name, column in columns.candidates.items()}
    candidate_names = [
        name for name, class_count in class_counts.items() if 1 < class_count < table.row_count
    ] or list(class_counts)
    hints = [
        f"'{option_prefix}{name}' ({summarise_classes(columns.candidates[name])})"
        for name in candidate_names[:3]
    ]
    remedy = f"name it with --labels (`labels:`), as in {' or '.join(hints)}{extra_hint}"
    return InputError(
        f"{table.name}: cannot tell which column holds the labels ({table.describe_columns()}); "
        f"{remedy if hints else 'add one called `label`'}"
    )


def summarise_classes(labels: list[str]) -> str:
    """Return the class count and the first three classes of `labels`, for a hint."""
    classes = sorted(set(labels) - {""}, key=make_natural_sort_key)
    examples = ", ".join(label[:MAX_DISPLAYED_CELL_LENGTH] for label in classes[:3]) + (
        "..." if len(classes) > 3 else ""
    )
    return f"{len(classes):,} {'class' if len(classes) == 1 else 'classes'}: {examples}"
