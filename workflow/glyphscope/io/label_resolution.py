"""Resolve labels, groups and splits from their sources, in order of precedence.

Image files are joined by name. Rows of an array or a manifest may also be matched by position.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, is_archive, open_entries
from glyphscope.io.label_joining import (
    ImageNameIndex,
    SidecarLabels,
    TableJoin,
    UnmatchedTableError,
    find_label_text_files,
    get_joined_cells,
    has_label_file_suffix,
    read_label_text_files,
    read_sidecar_tables,
)
from glyphscope.io.label_paths import (
    extract_pattern_fields,
    infer_directory_labels,
    infer_file_name_labels,
    suggest_patterns,
)
from glyphscope.io.label_tables import (
    RequestedColumns,
    TextTable,
    identify_label_columns,
    read_label_tables,
    require_label_column,
)
from glyphscope.io.names import (
    ID_NAMES,
    LabelSpec,
    infer_format,
    infer_role,
    infer_split,
    is_file_id,
    unify_unicode_forms,
)
from glyphscope.io.readers.array_files import LazyArray, list_arrays
from glyphscope.io.readers.arrays import read_labels_and_writers
from glyphscope.io.source import Source
from glyphscope.io.splits import parse_file_name_splits, parse_splits
from glyphscope.io.text_parsing import (
    IMAGE_NAME_PATTERN,
    detect_json_format,
    find_column,
    is_paddleocr,
)

CellsByColumn = dict[str, dict[int, str]]  # column name to image index to cell

UNUSED_FILE_REASON = "holds no glyphs or labels of this set"
_NO_LABELS_HINT = ". If it has none, say so with --no-labels (`labels: false`)"
_UNLABELLED_PATTERN = re.compile(r"_?unlabell?ed_?", re.IGNORECASE)


def _check_value_count(name: str, values: list[str], image_count: int) -> None:
    if len(values) != image_count:
        raise InputError(f"{name}: has {len(values):,} entries for {image_count:,} images")


def _read_array_values(array: LazyArray, records: pd.DataFrame, column: str) -> list[str]:
    """Return the values of `column` ("label" or "group") in `array`, one per record."""
    labels, writers = read_labels_and_writers(array)
    if writers is None or column == "label":
        _check_value_count(array.name, labels, len(records))
        return labels
    # QMNIST's test file extends MNIST's 10,000 rows; equal labels confirm that the rows align.
    if labels[: len(records)] != records["label"].tolist():
        raise InputError(
            f"{array.name}: its labels are not this set's, so its writers cannot be used as groups"
        )
    return writers[: len(records)]


def _read_array_files(
    entries: list[Entry], records: pd.DataFrame, column: str, spec: LabelSpec
) -> list[str]:
    """Return the values of `column` from the only array, or from one array per split."""
    arrays = [array for entry in entries for array in list_arrays(entry)]
    if spec.column:
        array_names = ", ".join(array.name for array in arrays[:6])
        if not (arrays := [array for array in arrays if array.name.endswith(f":{spec.column}")]):
            raise InputError(f"{spec.file}: has no array `{spec.column}` among {array_names}")
    if len(arrays) == 1:
        return _read_array_values(arrays[0], records, column)
    values = pd.Series("", records.index)
    for split, rows in records.groupby("part"):
        split_arrays = [array for array in arrays if infer_split(array.name) == split]
        matching_arrays = [
            array for array in split_arrays if infer_role(array.name) == f"{column}s"
        ]
        matching_arrays = matching_arrays or [
            array for array in split_arrays if infer_role(array.name) == "labels"
        ]
        if len(matching_arrays) != 1:
            raise InputError(
                f"{spec.file}: cannot tell which array has the {column}s of {rows['id'].iloc[0]}"
            )
        values[rows.index] = _read_array_values(matching_arrays[0], rows, column)
    return list(values)


def _select_file_columns(
    table: TextTable, id_column: int | None, column: str, spec: LabelSpec
) -> dict[str, list[str]]:
    """Select `column` from `table`; a label table may also supply groups and splits."""
    columns = identify_label_columns(table, id_column, RequestedColumns(**{column: spec.column}))
    if column == "label":
        return require_label_column(table, columns, f"{spec.file}:")
    identified = columns.identified
    candidates = (
        [identified["label"]] if "label" in identified else list(columns.candidates.values())
    )
    if "group" not in identified and len(candidates) not in ((1,) if table.has_header else (1, 2)):
        raise InputError(
            f"{table.name}: cannot tell which column holds the groups "
            f"({table.describe_columns()}); "
            f"name it with --groups (`groups:`), as in '{spec.file}:COLUMN'"
        )
    return {"group": identified.get("group") or candidates[-1]}


def _prepare_positional_table(table: TextTable, image_count: int) -> tuple[TextTable, int | None]:
    """Return `table`, with any header detected, and the index of its row-number column or None."""
    if not table.has_header and table.row_count == image_count + 1:
        is_title = [
            column[0] not in column[1:] and not column[0].isdigit() for column in table.columns
        ]
        table = table.promote_first_row() if all(is_title) and len(is_title) > 1 else table
    counter_columns = [[str(start + row) for row in range(table.row_count)] for start in (0, 1)]
    return table, next(
        (index for index, cells in enumerate(table.columns[:-1]) if cells in counter_columns), None
    )


def _has_id_column(table: TextTable) -> bool:
    """Return True if `table` has a column of image ids, so that its row order is irrelevant."""
    has_ids = find_column(table.header, None, ID_NAMES, table.name) is not None
    return has_ids or any(IMAGE_NAME_PATTERN.search(column[0]) for column in table.columns)


def _join_label_tables(
    tables: list[TextTable], records: pd.DataFrame, column: str, spec: LabelSpec, has_order: bool
) -> CellsByColumn:
    """Join `tables` to `records` by name, or by position if `has_order` and no name matches."""
    name_index = ImageNameIndex(records["id"], records["part"].tolist())
    example_id = records["id"].iloc[0]
    table, counter_column = _prepare_positional_table(tables[0], len(records))
    is_numbered = counter_column is not None and table.row_count == len(records)
    joins: list[TableJoin] = []
    if is_file_id(example_id) or not is_numbered:
        joins = [join for table in tables if (join := name_index.join_table(table))]
    if not joins and has_order and (is_numbered or not _has_id_column(table)):
        columns = _select_file_columns(table, counter_column, column, spec)
        _check_value_count(table.name, columns[column], len(records))
        return {name: dict(enumerate(values)) for name, values in columns.items()}
    if not joins:
        raise InputError(
            f"{table.name}: no column names the images, such as {example_id} "
            f"({table.describe_columns()}); add one, since image files have no defined order"
        )
    cells_by_column: CellsByColumn = {}
    for join in joins:
        for name, cells in get_joined_cells(
            join, _select_file_columns(join.table, join.column, column, spec)
        ).items():
            existing_cells = cells_by_column.setdefault(name, {})
            if conflicts := [
                image_index
                for image_index, cell in cells.items()
                if existing_cells.setdefault(image_index, cell) != cell
            ]:
                raise InputError(
                    f"{table.name}: its sheets differ on {records['id'][conflicts[0]]}"
                )
    is_listed = records.index.isin(
        [image_index for join in joins for image_index in join.rows_by_image]
    )
    is_expected = records["part"].isin(records["part"][is_listed])  # a test split may be unlabelled
    if 2 * is_listed.sum() < is_expected.sum():
        missing_id = records["id"][is_expected & ~is_listed].iloc[0]
        raise InputError(f"{table.name}: has no line for most images, such as {missing_id}")
    return cells_by_column


def read_label_file(
    spec: LabelSpec, records: pd.DataFrame, column: str, source_path: Path, encoding: str
) -> CellsByColumn:
    """Return the values of `column` ("label" or "group") that `spec.file` has for `records`."""
    assert spec.file
    example_id = records["id"].iloc[0]
    has_order = not is_file_id(example_id) or not (source_path.is_dir() or is_archive(source_path))
    with open_entries(spec.file, encoding) as entries:
        if arrays := [entry for entry in entries if infer_format(entry.name) == "arrays"]:
            if not has_order:
                raise InputError(
                    f"{spec.file.name}: an array cannot say which of the files, such as "
                    f"{example_id}, each {column} is for; use a table with the columns `path` "
                    f"and `{column}`"
                )
            return {column: dict(enumerate(_read_array_files(arrays, records, column, spec)))}
        if len(entries) != 1:
            raise InputError(
                f"{spec.file}: expected one file that has the {column}s; got {len(entries)} files"
            )
        if (
            entries[0].suffix == ".box"
            or detect_json_format(entries[0])
            or is_paddleocr(entries[0])
        ):
            if records["label"].any() and not is_file_id(example_id):  # already used for cropping
                return {column: dict(enumerate(records[column]))}
            raise InputError(
                f"{spec.file.name}: holds boxes, not labels; instead of naming it, "
                "specify the directory that contains both it and the pages"
            )
        if not (tables := read_label_tables(entries[0], spec.column)):
            raise InputError(f"{spec.file.name}: holds no table of {column}s")
    return _join_label_tables(tables, records, column, spec, has_order)


@dataclass
class LabelProvenance:
    """The sources of the labels, and the files that supplied none, for reporting."""

    notes: list[str] = field(default_factory=list)
    unused_files: dict[str, str] = field(default_factory=dict)  # file name to reason
    missing_files: list[str] = field(default_factory=list)  # in a table, but not among the images


def _fill_columns(
    records: pd.DataFrame, columns: Mapping[str, Mapping[int, str] | pd.Series]
) -> None:
    """Fill the empty cells of `records` from `columns`; a split also overwrites an existing one."""
    for name, cells in columns.items():
        values = pd.Series(cells, records.index, str).fillna("")
        is_unchanged = values == "" if name == "part" else records[name] != ""
        records[name] = records[name].where(is_unchanged, values)


def _apply_label_settings(
    records: pd.DataFrame,
    specs: Mapping[str, LabelSpec],
    source: Source,
    provenance: LabelProvenance,
) -> None:
    for column, spec in specs.items():
        if spec.file:
            cells_by_column: dict = read_label_file(
                spec, records, column, source.path, source.encoding
            )
            if cells := cells_by_column.get("part"):
                splits = parse_splits(list(cells.values()), spec.file.name, provenance.notes)
                cells_by_column["part"] = dict(zip(cells, splits, strict=True))
        elif spec.pattern:
            cells_by_column = dict(extract_pattern_fields(records["id"], spec.pattern).items())
            if column not in cells_by_column:
                raise InputError(f"the pattern `{spec.pattern}` has no {{{column}}}")
        else:
            continue
        if column == "group" and (specs["label"] != LabelSpec() or spec.file):
            cells_by_column = {column: cells_by_column[column]}
        records[[name for name in cells_by_column if name != "part"]] = ""
        _fill_columns(records, cells_by_column)


class MissingLabelsError(InputError):
    """No source supplied any label."""


def _make_missing_labels_error(
    records: pd.DataFrame, source_path: Path, problem: str | None = None
) -> InputError:
    """Return the error for a dataset without labels, with path patterns to try if any fit."""
    ids = records["id"]
    suggestions = suggest_patterns(ids) if is_file_id(ids.iloc[0]) else ""
    if suggestions:
        problem = (
            problem or f"{source_path}: cannot tell which part of {ids.iloc[-1]} could be the class"
        )
        return MissingLabelsError(
            f"{problem}; give a pattern with --labels (`labels:`), as in "
            f"{suggestions}{_NO_LABELS_HINT}"
        )
    remedy = "name their column, file or path pattern with --labels (`labels:`)"
    return MissingLabelsError(
        f"{problem or f'{source_path}: found no labels'}; {remedy}{_NO_LABELS_HINT}"
    )


def _apply_sidecar_files(
    records: pd.DataFrame,
    specs: Mapping[str, LabelSpec],
    source: Source,
    directory_labels: pd.Series | None,
    provenance: LabelProvenance,
) -> None:
    requested_columns = RequestedColumns(
        *(None if spec.file else spec.column for spec in specs.values())
    )
    unread_names = {
        name for name, reason in provenance.unused_files.items() if reason == UNUSED_FILE_REASON
    }
    if not any(requested_columns) and not any(map(has_label_file_suffix, unread_names)):
        return
    needs_labels = bool((records["label"] == "").all())
    with open_entries(source.path, source.encoding) as entries:
        sidecar_entries = [
            entry
            for entry in entries
            if entry.name in unread_names and has_label_file_suffix(entry.name)
        ]
        texts = find_label_text_files(records["id"], sidecar_entries)
        text_file_names = {entry.name for entry in texts.values()}
        tables = [entry for entry in sidecar_entries if entry.name not in text_file_names]
        try:
            results = [
                read_sidecar_tables(
                    tables, records, requested_columns, directory_labels, needs_labels
                )
            ]
        except UnmatchedTableError as error:
            if not texts:
                raise _make_missing_labels_error(records, source.path, str(error)) from None
            results = [SidecarLabels()]
        if needs_labels and texts and not results[0].columns.get("label"):
            results.append(read_label_text_files(texts, directory_labels))
    for sidecar_labels in results:
        _fill_columns(records, sidecar_labels.columns)
        provenance.unused_files |= sidecar_labels.skipped_files
        provenance.missing_files += sidecar_labels.missing_files
        provenance.notes += sidecar_labels.notes
        for name in sidecar_labels.used_files:
            provenance.unused_files.pop(name, None)
        column_list = " and ".join(
            f"{name}s" for name, cells in sidecar_labels.columns.items() if cells
        )
        if column_list:
            file_list = ", ".join(list(dict.fromkeys(sidecar_labels.used_files))[:3])
            if len(sidecar_labels.used_files) > 3:
                file_list += "..."
            provenance.notes.append(
                f"The {column_list} are from {file_list}.".replace("....", "...")
            )


def _apply_path_labels(
    records: pd.DataFrame, directory_labels: pd.Series | None, provenance: LabelProvenance
) -> None:
    has_label = records["label"] != ""
    if directory_labels is not None and not has_label.any():
        records["label"] = directory_labels
        provenance.notes.append("The labels are the folders' names.")
    elif directory_labels is not None:
        declared_labels = unify_unicode_forms(records["label"][has_label])
        directory_names = unify_unicode_forms(directory_labels)
        # If the directories are classes, they label the unlisted images.
        if declared_labels.isin(directory_names).mean() > 0.5:
            _fill_columns(records, {"label": directory_labels})
            if mismatch_count := (declared_labels != directory_names[has_label]).sum():
                provenance.notes.append(
                    f"Labels that overrule their folder's name: {mismatch_count:,}."
                )
    elif not has_label.any() and (inferred := infer_file_name_labels(records["id"])):
        labels, note = inferred
        records["label"] = labels
        provenance.notes.append(note)


def resolve_labels(
    records: pd.DataFrame,
    source: Source,
    labels: LabelSpec,
    groups: LabelSpec,
    is_optional: bool = False,
    ignore_labels: bool = False,
) -> LabelProvenance:
    """Fill the `label`, `group` and `part` columns of `records`, which hold the reader's values.

    Labels come from the first of these sources that has any:

    1. the `labels` setting: a path pattern, a file or a column;
    2. the data format, such as a label array or a page's boxes;
    3. sidecar tables that list the images;
    4. a sidecar text file per image;
    5. directory names;
    6. file names.

    Groups use sources 1 to 3. A split in a table overrides one in a directory name, and file
    names are used only if no other source declares a split.

    If `is_optional`, a dataset without labels is accepted. If `ignore_labels`, all labels are
    cleared.
    """
    specs = {"label": labels, "group": groups}
    provenance = LabelProvenance()
    label_files = {spec.file.resolve() for spec in specs.values() if spec.file}
    base_directory = source.path if source.path.is_dir() else source.path.parent
    for name in source.ignored:
        file_name = name.rpartition("/")[2]
        if not fnmatchcase(file_name, source.members):
            provenance.unused_files[name] = "left out by `members`"
        elif all(
            file_name != file.name or (base_directory / name).resolve() != file
            for file in label_files
        ):
            provenance.unused_files[name] = UNUSED_FILE_REASON
    _apply_label_settings(records, specs, source, provenance)
    if ignore_labels:
        records["label"] = ""
    elif is_file_id(records["id"].iloc[0]) or is_file_id(records["id"].iloc[-1]):
        has_explicit_labels = bool(labels.file or labels.pattern)
        directory_labels = None if has_explicit_labels else infer_directory_labels(records["id"])
        if source.path.is_dir() or is_archive(source.path):
            _apply_sidecar_files(records, specs, source, directory_labels, provenance)
        if not has_explicit_labels:
            _apply_path_labels(records, directory_labels, provenance)
        unlabelled = list(filter(_UNLABELLED_PATTERN.fullmatch, records["label"].unique()))
        records["label"] = records["label"].mask(records["label"].isin(unlabelled), "")
    if is_file_id(records["id"].iloc[0]) and (records["part"] == "").all():
        records["part"] = parse_file_name_splits(records["id"].tolist())
    if (records["label"] == "").all() and not is_optional:
        raise _make_missing_labels_error(records, source.path)
    for column in specs:
        records[column] = unify_unicode_forms(records[column])
    return provenance
