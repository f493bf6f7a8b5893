"""Join label tables and sidecar files to images by name."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple
from unicodedata import normalize

import pandas as pd

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry
from glyphscope.io.label_tables import (
    TABLE_READERS,
    RequestedColumns,
    TextTable,
    identify_label_columns,
    make_ambiguous_column_error,
    read_label_tables,
    require_label_column,
)
from glyphscope.io.names import ID_NAMES, IMAGE_SUFFIXES, infer_split
from glyphscope.io.splits import parse_splits
from glyphscope.io.text_parsing import IMAGE_NAME_PATTERN, is_manifest, normalise_column_name

_MAX_SAMPLED_CELLS = 2000  # cells sampled to test whether a column holds image names
_MIN_DISTINCT_FRACTION = 0.9  # of the sampled cells, for names without a suffix; heuristic
_IGNORED_SUFFIXES = (*IMAGE_SUFFIXES, ".txt")
_ROW_COUNTER_NAMES = ("", "unnamed:_0", "index", "row", "line")

_TEXT_SUFFIXES = (".gt.txt", ".txt", ".cls")
_LABEL_FILE_NAME_PATTERN = re.compile(
    r"label|truth|annot|meta|manifest|list|train|test|val|(?<![a-z])(gt|rec|dev)(?![a-z])"
)


class TableJoin(NamedTuple):
    table: TextTable
    column: int  # index of the column of image names
    rows_by_image: dict[int, int]  # image index to table row


def normalise_path(name: str) -> str:
    """Return `name` in NFC, with forward slashes and without a leading `./`."""
    return normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def _strip_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_IGNORED_SUFFIXES) else name


def _make_lenient_key(name: str) -> str:
    """Return the most lenient join key of `name`.

    It ignores directories, the suffix, case, leading zeros (which spreadsheets remove) and the
    hexadecimal prefix that Label Studio adds to an upload.
    """
    stem = _strip_suffix(re.split("[/:]", name)[-1]).casefold()
    stem = stem[9:] if re.match("[0-9a-f]{8}-.", stem) and not stem[:8].isdigit() else stem
    return stem.removesuffix(".0").lstrip("0") or "0" if stem[:1].isdigit() else stem


def _make_tail_key(component_count: int, strip_suffix: Callable[[str], str], name: str) -> str:
    """Return the join key made of the last `component_count` components of the path `name`."""
    return strip_suffix("/".join(name.split("/")[-component_count:]))


def _iterate_key_functions() -> Iterator[Callable[[str], str]]:
    """Yield functions from a path to its join key, from the strictest to the most lenient."""
    for strip_suffix in str, _strip_suffix:
        yield strip_suffix
        for component_count in 3, 2, 1:
            yield partial(_make_tail_key, component_count, strip_suffix)
    yield _make_lenient_key


class ImageNameIndex:
    """An index of image ids and their splits, to which tables are joined."""

    def __init__(self, ids: Sequence[str], parts: Sequence[str]) -> None:
        self.ids = list(map(normalise_path, ids))
        self.parts = parts

    @cached_property
    def _lenient_keys(self) -> set[str]:
        return set(map(_make_lenient_key, self.ids))

    def _is_image_name(self, cell: str) -> bool:
        return bool(cell) and _make_lenient_key(normalise_path(cell)) in self._lenient_keys

    def _find_name_column(self, table: TextTable) -> int | None:
        """Return the index of the image-name column; labels and counters can match by chance."""
        scores = []
        for index, (title, column) in enumerate(zip(table.header, table.columns, strict=True)):
            sample = column[:: len(column) // _MAX_SAMPLED_CELLS + 1]
            matching_cells = {cell for cell in sample if self._is_image_name(cell)}
            is_distinct = len(set(sample)) / max(len(sample), 1) > _MIN_DISTINCT_FRACTION
            has_suffix = any(map(IMAGE_NAME_PATTERN.search, matching_cells))
            is_counter = (
                normalise_column_name(title) in _ROW_COUNTER_NAMES
                and "".join(matching_cells).isdigit()
            )
            if has_suffix or (matching_cells and is_distinct and not is_counter):
                has_id_header = normalise_column_name(title) in ID_NAMES
                if (
                    has_suffix
                    or has_id_header
                    or 2 * len(matching_cells) > min(len(sample), len(self.ids))
                ):
                    scores.append((has_suffix, has_id_header, len(matching_cells), -index))
        return -max(scores)[-1] if scores else None

    def _iterate_scopes(self, table: TextTable) -> Iterator[Sequence[int]]:
        """Yield the candidate image indices for `table`: under its directory, then in its split."""
        directory = posixpath.dirname(table.name)
        split = infer_split(table.name)
        descendants = [
            index for index, name in enumerate(self.ids) if name.startswith(f"{directory}/")
        ]
        yield descendants or range(len(self.ids))
        if split:
            yield [index for index, image_split in enumerate(self.parts) if image_split == split]

    def _match_rows(self, table: TextTable, keys: dict[str, int]) -> dict[int, int]:
        """Return image index to table row, by the key function with most unambiguous matches."""
        directory = posixpath.dirname(table.name)
        paths = {
            posixpath.normpath(posixpath.join(directory, key)): row for key, row in keys.items()
        }
        best_rows = {index: paths[name] for index, name in enumerate(self.ids) if name in paths}
        ambiguous_key = None
        for scope in self._iterate_scopes(table):
            for make_key in _iterate_key_functions():
                if len(best_rows) >= min(len(keys), len(scope)):
                    break
                rows = {make_key(key): row for key, row in keys.items()}
                names = {
                    index: name for index in scope if (name := make_key(self.ids[index])) in rows
                }
                key_counts = Counter(names.values()) + Counter(map(make_key, keys))
                if repeated_key := next(
                    (name for name in names.values() if key_counts[name] > 2), None
                ):
                    ambiguous_key = ambiguous_key or repeated_key
                elif len(names) > len(best_rows):
                    best_rows = {index: rows[name] for index, name in names.items()}
        if ambiguous_key and not best_rows:
            raise InputError(
                f"{table.name}: {ambiguous_key} could be any of several images; "
                "add each image's directory to the table"
            )
        return best_rows

    def _check_not_shifted(self, table: TextTable, keys: Sequence[str]) -> None:
        """Raise InputError if numeric `keys` are off by one: most would join the wrong image."""
        if all(map(str.isdecimal, keys)) and all(map(str.isdecimal, self._lenient_keys)):
            table_numbers = sorted(map(int, keys))
            image_numbers = sorted(map(int, self._lenient_keys))
            if len(table_numbers) > 1 and any(
                table_numbers == [image_number + offset for image_number in image_numbers]
                for offset in (1, -1)
            ):
                raise InputError(
                    f"{table.name}: it counts from {table_numbers[0]}, but the images from "
                    f"{image_numbers[0]}; use the images' file names as ids"
                )

    def join_table(self, table: TextTable) -> TableJoin | None:
        """Join `table` to the images; return None if no column holds their names."""
        if (column := self._find_name_column(table)) is None:
            return None
        first_is_title = not table.has_header and not self._is_image_name(table.columns[column][0])
        if first_is_title and not IMAGE_NAME_PATTERN.search(table.columns[column][0]):
            table = table.promote_first_row()
        keys = {normalise_path(key): row for row, key in enumerate(table.columns[column]) if key}
        self._check_not_shifted(table, list(keys))
        rows_by_image = self._match_rows(table, keys)
        return TableJoin(table, column, rows_by_image) if rows_by_image else None


def get_joined_cells(join: TableJoin, columns: dict[str, list[str]]) -> dict[str, dict[int, str]]:
    """Return each column's cells by image index; raise InputError for conflicting repeated rows."""
    keys = join.table.columns[join.column]
    if len(set(keys)) < len(keys):
        values_by_key: dict[str, list[str]] = {}
        for key, *values in zip(keys, *columns.values(), strict=True):
            if key and values_by_key.setdefault(key, values) != values:
                raise InputError(f"{join.table.name}: lists {key} twice, and the two lines differ")
    return {
        name: {
            image_index: column[row]
            for image_index, row in join.rows_by_image.items()
            if column[row]
        }
        for name, column in columns.items()
    }


def list_unmatched_names(join: TableJoin) -> list[str]:
    """Return the names in the joined table that match no image."""
    keys = join.table.columns[join.column]
    matched_keys = {keys[row] for row in join.rows_by_image.values()}
    return [key for key in dict.fromkeys(keys) if key and key not in matched_keys]


@dataclass
class SidecarLabels:
    """The values that sidecar files declare, and which of the files were used."""

    columns: dict[str, dict[int, str]] = field(default_factory=dict)  # by name, then image index
    used_files: list[str] = field(default_factory=list)
    skipped_files: dict[str, str] = field(default_factory=dict)  # file name to reason
    missing_files: list[str] = field(default_factory=list)  # in a table, but not among the images
    notes: list[str] = field(default_factory=list)


def has_label_file_suffix(name: str) -> bool:
    """Return True if the file `name` has the suffix of a table or a label text file."""
    return name.lower().removesuffix(".gz").endswith((*TABLE_READERS, *_TEXT_SUFFIXES))


def find_label_text_files(ids: Sequence[str], entries: list[Entry]) -> dict[int, Entry]:
    """Return, by image index, the text file in `entries` that is named after the image."""
    entries_by_path = {
        normalise_path(entry.name): entry
        for entry in entries
        if entry.name.endswith(_TEXT_SUFFIXES)
    }
    entries_by_image: dict[int, Entry] = {}
    for image_index, name in enumerate(map(normalise_path, ids) if entries_by_path else ()):
        for stem in name, name.rpartition(".")[0], re.sub(r"(\.bin|\.nrm)?\.\w+$", "", name):
            for suffix in _TEXT_SUFFIXES:
                if stem + suffix in entries_by_path:
                    entries_by_image.setdefault(image_index, entries_by_path[stem + suffix])
    return entries_by_image


def read_label_text_files(
    texts: dict[int, Entry], directory_labels: pd.Series | None
) -> SidecarLabels:
    """Return the label in each of `texts`, which maps image indices to text files.

    Texts that appear to be captions are ignored if `directory_labels` provides other labels.
    """
    labels = {image_index: entry.read_text().strip("\r\n") for image_index, entry in texts.items()}
    labels = {image_index: label.strip() or label for image_index, label in labels.items()}
    multiline_indices = [image_index for image_index, label in labels.items() if "\n" in label]
    are_captions = multiline_indices or len(set(labels.values())) > max(len(labels) / 2, 1)
    is_ground_truth = all(entry.name.endswith(".gt.txt") for entry in texts.values())
    may_be_captions = are_captions and not is_ground_truth
    if (
        directory_labels is not None
        and may_be_captions
        and not set(labels.values()) & set(directory_labels)
    ):
        return SidecarLabels()
    if multiline_indices:
        raise InputError(
            f"{texts[multiline_indices[0]].name}: expected a label on one line; got several "
            "lines. An image of several characters needs a box around each (docs/your-data.md)"
        )
    nonempty_labels = {image_index: label for image_index, label in labels.items() if label}
    return SidecarLabels({"label": nonempty_labels}, [entry.name for entry in texts.values()])


def _get_exclusion_reason(table: TextTable) -> str | None:
    """Return why `table` must not be used for labels, or None if it may be."""
    if {"action", "new_label"} <= set(map(normalise_column_name, table.header)):
        return "a file of corrections; give it with --corrections to apply it"
    if re.search("submission|prediction", table.name.rpartition("/")[2].lower()):
        return "its name says that it holds guesses, not labels"
    return None


def _is_image_list(entry: Entry) -> bool:
    try:
        return entry.suffix == ".txt" and is_manifest(entry)
    except InputError:
        return False


def _is_same_partition(first_labels: Sequence[str], second_labels: Sequence[str]) -> bool:
    """Return True if the two label sequences are equal up to a renaming of the classes."""
    return (
        len(set(zip(first_labels, second_labels, strict=True)))
        == len(set(first_labels))
        == len(set(second_labels))
    )


def _select_sidecar_columns(
    join: TableJoin,
    requested_columns: RequestedColumns,
    directory_labels: pd.Series | None,
    needs_labels: bool,
) -> dict[str, list[str]]:
    """Return the label, group and split columns of the joined table, where they exist."""
    table = join.table
    available_names = [*map(normalise_column_name, table.header), "first", "last"]
    requested_columns = RequestedColumns(
        *(
            name if name and normalise_column_name(name) in available_names else None
            for name in requested_columns
        )
    )
    columns = identify_label_columns(table, join.column, requested_columns)
    if not needs_labels:
        return {name: column for name, column in columns.identified.items() if name != "label"}
    if not columns.candidates:
        return columns.identified
    if directory_labels is None or not table.has_header:
        return require_label_column(table, columns, "")
    # The directories may be the classes, but so may a column with an unrecognised name.
    joined_directory_labels = directory_labels[list(join.rows_by_image)].tolist()
    candidate_columns = [
        [column[row] for row in join.rows_by_image.values()]
        for column in columns.candidates.values()
    ]
    candidate_columns = [
        cells for cells in candidate_columns if 1 < len(set(cells)) <= len(cells) / 2
    ]
    if candidate_columns and not any(
        _is_same_partition(cells, joined_directory_labels) for cells in candidate_columns
    ):
        raise make_ambiguous_column_error(
            table, columns, "", "; or specify a directory pattern, '{label}/*'"
        )
    return columns.identified


def _get_splits(
    join: TableJoin, cells: list[str] | None, known_splits: list[str], notes: list[str]
) -> list[str]:
    """Return each row's split: that of its cell, or else that of the table's file name."""
    table = join.table
    defaults = [infer_split(table.name.rpartition("/")[2])] * table.row_count
    if defaults[0] == "train":  # `trainLabels.csv` may also cover a directory `val/`
        for image_index, row in join.rows_by_image.items():
            defaults[row] = known_splits[image_index] or "train"
    splits = parse_splits(cells, table.name, notes) if cells else defaults
    return [split or default for split, default in zip(splits, defaults, strict=True)]


def _merge_columns(
    sidecar_labels: SidecarLabels, join: TableJoin, columns: dict[str, list[str]], ids: pd.Series
) -> None:
    """Merge `columns` into `sidecar_labels`; raise InputError if a label or group conflicts."""
    name = join.table.name
    for column, cells in get_joined_cells(join, columns).items():
        existing_cells = sidecar_labels.columns.setdefault(column, {})
        conflicts = [
            image_index
            for image_index, cell in cells.items()
            if existing_cells.setdefault(image_index, cell) != cell
        ]
        if conflicts and column == "part":  # cross-validation folds list an image in several splits
            existing_cells.update(dict.fromkeys(conflicts, ""))
        elif conflicts:
            used_files = " or ".join(sidecar_labels.used_files[-3:])
            raise InputError(
                f"{name} and {used_files} differ on the {column} of "
                f"{ids[conflicts[0]]}; name the right file with --{column}s (`{column}s:`)"
            )
    sidecar_labels.used_files.append(name)
    sidecar_labels.missing_files += list_unmatched_names(join)


def read_sidecar_tables(
    entries: list[Entry],
    records: pd.DataFrame,
    requested_columns: RequestedColumns,
    directory_labels: pd.Series | None,
    needs_labels: bool,
) -> SidecarLabels:
    """Join the tables in `entries` to `records`, and return their labels, groups and splits.

    If `needs_labels` is True or a group column is requested, a table that cannot be parsed is an
    error. Otherwise it is skipped, with the reason.
    """
    sidecar_labels = SidecarLabels()
    known_splits = records["part"].tolist()
    name_index = ImageNameIndex(records["id"], known_splits)
    headers = []
    unmatched_tables = []
    for entry in entries:
        has_generic_suffix = entry.suffix in (".txt", ".json", ".cls")
        is_table = not has_generic_suffix or bool(
            _LABEL_FILE_NAME_PATTERN.search(entry.name.lower())
        )
        tables = None
        try:
            for table in (
                tables := read_label_tables(
                    entry, requested_columns.label or requested_columns.group
                )
            ):
                if reason := _get_exclusion_reason(table):
                    sidecar_labels.skipped_files[entry.name] = reason
                elif join := name_index.join_table(table):
                    headers += join.table.header
                    columns = _select_sidecar_columns(
                        join, requested_columns, directory_labels, needs_labels
                    )
                    splits = _get_splits(
                        join, columns.pop("part", None), known_splits, sidecar_labels.notes
                    )
                    if any(splits):
                        columns["part"] = splits
                    if columns:
                        _merge_columns(sidecar_labels, join, columns, records["id"])
                    else:
                        sidecar_labels.skipped_files[entry.name] = (
                            f"has no labels; {table.describe_columns()}"
                        )
                elif is_table:
                    sidecar_labels.skipped_files[entry.name] = (
                        f"names no image; {table.describe_columns()}"
                    )
                    unmatched_tables.append(table)
        except InputError as error:
            is_table = is_table or _is_image_list(entry)
            if (needs_labels or requested_columns.group) and (is_table or tables):
                raise
            if is_table or tables:
                sidecar_labels.skipped_files[entry.name] = str(error).removeprefix(
                    f"{entry.name}: "
                )
    valid_names = [*map(normalise_column_name, headers), "first", "last"] if headers else []
    for name in filter(None, requested_columns):
        if normalise_column_name(name) not in valid_names:
            header_list = ", ".join(headers[:12]) or "none does"
            raise InputError(
                f"`{name}` is neither a file, nor a pattern with {{label}} or {{group}}, nor a "
                f"column of a table that names the images ({header_list})"
            )
    for table in (
        unmatched_tables if needs_labels and not sidecar_labels.columns.get("label") else ()
    ):
        if 2 * table.row_count >= len(records):  # a table this long presumably describes the images
            raise UnmatchedTableError(table)
    return sidecar_labels


class UnmatchedTableError(InputError):
    """A table appears to describe the images, but none of its columns identifies them."""

    def __init__(self, table: TextTable) -> None:
        super().__init__(f"{table.name}: no column names the images ({table.describe_columns()})")
