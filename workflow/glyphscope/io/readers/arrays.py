"""Read image arrays, and pair them by name with arrays or sidecar files of labels and groups."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import MIN_PIXEL_COUNT, Entry
from glyphscope.io.names import (
    GROUP_NAMES,
    ID_NAMES,
    LABEL_NAMES,
    get_shard_pattern,
    infer_format,
    infer_role,
    infer_split,
    make_input_sort_key,
    make_pairing_key,
    strip_compression_suffix,
)
from glyphscope.io.readers.array_files import LazyArray, list_arrays, wrap_array
from glyphscope.io.readers.pixels import convert_to_grey_images, infer_image_shape, reshape_images
from glyphscope.io.source import Batch, Source, make_row_ids
from glyphscope.io.splits import SPLIT_COLUMN_NAMES, find_split_column, resolve_splits
from glyphscope.io.text_parsing import (
    SAMPLE_LINE_COUNT,
    convert_labels_to_text,
    decode_one_hot,
    find_column,
    find_delimiter,
    is_number,
    is_one_hot,
    iter_numbered_lines,
    normalise_float_labels,
    parse_label_column,
    parse_number,
    split_cells,
)

_ROW_ID_NAMES = ["index", "idx", "row", "imageid", *(name for name in ID_NAMES if name != "name")]
_LABEL_FILE = re.compile(r"(^[^.]*|\.(csv|tsv|txt|dat|data|labels?))$", re.IGNORECASE)
_MAX_LISTED_COLUMN_COUNT = 20  # in an error message
_MAX_HEADER_ROW_COUNT = 10  # heuristic; title and header rows above the data

_QMNIST_COLUMN_COUNT = 8  # of QMNIST's extended label arrays
_QMNIST_WRITER_COLUMN = 2
_MAX_LISTED_ARRAY_COUNT = 6  # in an error message


def describe_columns(names: Sequence[str]) -> str:
    """Return a clause that lists the column `names`, for an error message."""
    if not any(names):
        return f"it has {len(names)} columns and no header"
    if len(names) > _MAX_LISTED_COLUMN_COUNT:
        names = [*names[:_MAX_LISTED_COLUMN_COUNT], "..."]
    return "its columns are " + ", ".join(names)


def _check_entry_count(name: str, entry_count: int, images_name: str, image_count: int) -> None:
    if entry_count != image_count:
        raise InputError(
            f"{name}: has {entry_count:,} entries, but {images_name} has {image_count:,} images"
        )


def find_matching_name(images_name: str, candidates: list[str], is_only_input: bool) -> str | None:
    """Return the candidate whose name matches `images_name`, or else the one of the same split.

    If `is_only_input`, fall back to any candidate that does not belong to another split.
    """
    split = infer_split(images_name)
    matches = [
        name for name in candidates if make_pairing_key(name) == make_pairing_key(images_name)
    ]
    matches = matches or [name for name in candidates if split and infer_split(name) == split]
    if is_only_input and not matches:
        matches = [name for name in candidates if not (split and infer_split(name))]
    if len(matches) > 1:
        raise InputError(
            f"{images_name}: expected one matching file or array; "
            f"got {matches[0]} and {matches[1]}; "
            "specify one with `labels:` or `groups:`, or exclude one with `members`"
        )
    return matches[0] if matches else None


def find_sidecar_file(
    images_name: str, role: str, is_only_input: bool, source: Source
) -> Entry | None:
    """Return the sidecar file for `role` ("labels" or "groups") of `images_name`, or None."""
    if role in source.external_roles:
        return None
    files = {}
    for entry in source.sidecar_entries:
        base_name = strip_compression_suffix(entry.name).rpartition("/")[2]
        if infer_role(base_name) == role and (
            infer_format(base_name) == "arrays" or _LABEL_FILE.search(base_name)
        ):
            files[entry.name] = entry
    name = find_matching_name(images_name.partition(":")[0], list(files), False)
    return files.get(name or find_matching_name(images_name, list(files), is_only_input) or "")


def _read_sidecar_rows(entry: Entry, image_count: int) -> tuple[list[str], list[list[str]]]:
    """Return the column names (empty without a header) and the padded data rows of `entry`."""
    lines = [line for _, line in iter_numbered_lines(entry)]
    if not lines:
        raise InputError(f"{entry.name}: the file is empty")
    delimiter, column_count = find_delimiter(lines[:SAMPLE_LINE_COUNT])
    if len(lines) == 1 and column_count == image_count:  # all labels are on one line
        return [""], [[cell] for cell in split_cells(lines[0], delimiter)]
    if delimiter == " " and not is_number(split_cells(lines[-1], " ")[0]):
        column_count = 1  # a single column of labels that contain spaces
    rows = [split_cells(line, delimiter if column_count > 1 else "\0") for line in lines]
    rows = [row for row in rows if any(row) or column_count == 1] or rows
    header_names = {*_ROW_ID_NAMES, *LABEL_NAMES, *GROUP_NAMES} - {"y"}
    # A name that also occurs in the data, such as `digit`, is a class name.
    header_names -= {cell.lower() for row in rows[_MAX_HEADER_ROW_COUNT:] for cell in row}
    header_row_count = max(len(rows) - image_count, 0)
    header_indices = [
        index
        for index, row in enumerate(rows[:_MAX_HEADER_ROW_COUNT])
        if header_names & {cell.lower() for cell in row}
    ]
    # Treat a surplus row as a header only if it resembles one: a mistake shifts every label.
    last_surplus_row = rows[header_row_count - 1]
    is_text_header = not all(map(is_number, last_surplus_row)) and all(
        row[-1] != last_surplus_row[-1] for row in rows[header_row_count:]
    )
    if header_indices or (header_row_count and (is_text_header or last_surplus_row[0] == "")):
        header_row_count = (
            header_row_count
            if header_row_count - 1 in header_indices or not header_indices
            else header_indices[0] + 1
        )
        names = rows[header_row_count - 1]
        rows = rows[header_row_count:]
    else:
        names = [""] * column_count
    for row in rows:
        if any(row[len(names) :]):
            raise InputError(
                f"{entry.name}: expected {len(names)} cells per line; got {len(row)} in {row[:9]}"
            )
    return names, [row + [""] * (len(names) - len(row)) for row in rows]


def _match_rows(
    name: str, images_name: str, table_ids: list[str], image_ids: list[str] | None
) -> list[int]:
    """Return each image's row index, by matching `table_ids` to `image_ids` or to row numbers."""
    row_by_id = {key: row for row, key in enumerate(normalise_float_labels(table_ids))}
    row_numberings = [[str(base + row) for row in range(len(table_ids))] for base in (0, 1)]
    for expected_ids in [
        *([normalise_float_labels(image_ids)] if image_ids else row_numberings),
        make_row_ids(images_name, 0, len(table_ids)),
    ]:
        if len(row_by_id) == len(table_ids) and row_by_id.keys() == set(expected_ids):
            return [row_by_id[key] for key in expected_ids]
    raise InputError(
        f"{name}: its ids, such as {table_ids[-1]!r}, are not the images' ids or row numbers; "
        "remove that column if the rows are in the images' order"
    )


def _read_sidecar_table(
    entry: Entry,
    role: str,
    images_name: str,
    image_count: int,
    image_ids: list[str] | None,
    source: Source,
) -> dict[str, list[str]]:
    """Return the values for `role`, and any "groups" and "splits", in the order of the images."""
    names, rows = _read_sidecar_rows(entry, image_count)
    _check_entry_count(entry.name, len(rows), images_name, image_count)
    columns = [[row[column] for row in rows] for column in range(len(names))]
    nonempty_columns = [index for index, column in enumerate(columns) if any(column)]
    requested_name = {"labels": source.label_column, "groups": source.group_column}[role]
    role_column = find_column(
        names, requested_name, LABEL_NAMES if role == "labels" else GROUP_NAMES, entry.name
    )
    id_column = (
        find_column(names, None, _ROW_ID_NAMES, entry.name) if len(nonempty_columns) > 1 else None
    )
    if (
        id_column is None
        and len(nonempty_columns) > 1
        and not names[0]
        and len(set(columns[0])) == image_count
    ):
        id_column = 0
    group_column = find_column(names, None, GROUP_NAMES, entry.name) if role == "labels" else None
    split_column = (
        find_split_column(names, columns, entry.name) if len(nonempty_columns) > 1 else None
    )
    metadata_columns = id_column, group_column, split_column
    candidate_columns = [column for column in nonempty_columns if column not in metadata_columns]
    values_by_role = {
        name: columns[index]
        for name, index in (("groups", group_column), ("splits", split_column))
        if index is not None
    }
    values = [column for index, column in enumerate(columns) if index not in metadata_columns]
    is_numeric = len(candidate_columns) > 1 and all(
        is_number(cell) for column in values for cell in set(column)
    )
    if is_numeric and is_one_hot(indicators := np.vectorize(parse_number)(values).T):
        values_by_role[role] = decode_one_hot(
            indicators, [name for index, name in enumerate(names) if index not in metadata_columns]
        )
    elif role_column is not None or len(candidate_columns) == 1:
        values_by_role[role] = parse_label_column(
            columns[candidate_columns[0] if role_column is None else role_column]
        )
    else:
        raise InputError(
            f"{entry.name}: cannot tell which column has the {role} ({describe_columns(names)}); "
            f"name it with `{role}:`"
        )
    order = (
        range(image_count)
        if id_column is None
        else _match_rows(entry.name, images_name, columns[id_column], image_ids)
    )
    return {name: [column[row] for row in order] for name, column in values_by_role.items()}


def read_sidecar_labels(
    images_name: str,
    roles: list[str],
    image_count: int,
    image_ids: list[str] | None,
    is_only_input: bool,
    source: Source,
) -> dict[str, list[str]]:
    """Return the values that sidecar files give for `roles`, and any column of "splits".

    `image_ids` join the rows of a table to the images. Used files are removed from `source`.
    """
    values_by_role: dict[str, list[str]] = {}
    for role in roles:
        if not (entry := find_sidecar_file(images_name, role, is_only_input, source)):
            continue
        if infer_format(entry.name) == "arrays":
            arrays = list_arrays(entry)
            if len(arrays) != 1:
                raise InputError(f"{entry.name}: holds {len(arrays)} arrays; save the {role} alone")
            values_by_role[role] = convert_labels_to_text(arrays[0].read_all(), entry.name)
            _check_entry_count(entry.name, len(values_by_role[role]), images_name, image_count)
        else:
            values_by_role |= _read_sidecar_table(
                entry, role, images_name, image_count, image_ids, source
            )
        source.sidecar_entries.remove(entry)
        source.notes.append(f"{entry.name} gives the {role} of {images_name}.")
    return values_by_role


def _get_file_name(array: LazyArray) -> str:
    return array.name.partition(":")[0]


def _get_array_key(array: LazyArray) -> str:
    return array.name.rpartition(":")[2].rpartition("/")[2]


def _is_matlab(array: LazyArray) -> bool:
    return ".mat:" in array.name.lower()


def _is_image_row(pixel_count: int, shape: Sequence[int] | None) -> bool:
    return bool(infer_image_shape(pixel_count, shape) and (shape or pixel_count >= MIN_PIXEL_COUNT))


def infer_array_role(array: LazyArray, source: Source) -> str | None:
    """Return "images", "labels", "groups" or None, from the name and shape of `array`."""
    key = _get_array_key(array)
    dimension_count = len(array.shape)
    names = key, array.name, array.name.partition(":")[2]
    for role, requested_name in ("labels", source.label_column), ("groups", source.group_column):
        if requested_name and requested_name in names:
            return role
    inferred_role = infer_role(key)
    if inferred_role is None and (
        key.startswith("arr_") or infer_role(_get_file_name(array)) == "labels"
    ):
        # The key does not identify the role, so use the file name.
        inferred_role = (
            infer_role(_get_file_name(array).rpartition("/")[2]) if dimension_count < 3 else None
        )
        inferred_role = (
            "labels" if dimension_count == 1 and inferred_role != "groups" else inferred_role
        )
    if inferred_role in ("labels", "groups"):
        return (
            None
            if (source.label_column if inferred_role == "labels" else source.group_column)
            else inferred_role
        )
    candidate_lengths = array.shape if _is_matlab(array) else array.shape[1:]
    is_flat = dimension_count == 2 and any(
        _is_image_row(length, source.shape) for length in candidate_lengths
    )
    is_named = (
        inferred_role
        and dimension_count == 2
        and (source.shape or max(candidate_lengths) >= MIN_PIXEL_COUNT)
    )
    return "images" if array.is_ragged or dimension_count > 2 or is_flat or is_named else None


def read_labels_and_writers(array: LazyArray) -> tuple[list[str], list[str] | None]:
    """Return the labels in `array`, and the writer ids if it has QMNIST's layout."""
    values = array.read_all()
    is_integer = values.dtype.kind == "i"
    if values.shape[1:] == (_QMNIST_COLUMN_COUNT,) and is_integer and values.max() > 1:
        labels = values[:, 0]
        writers = values[:, _QMNIST_WRITER_COLUMN]
        return convert_labels_to_text(labels, array.name), convert_labels_to_text(
            writers, array.name
        )
    return convert_labels_to_text(values, array.name), None


def _find_split_array(images: LazyArray, arrays: list[LazyArray]) -> LazyArray | None:
    """Return the vector, such as `split` or `split.npy`, with one split name per image."""
    for array in arrays:
        is_named = _get_array_key(array).lower().removesuffix(".npy") in SPLIT_COLUMN_NAMES
        is_colocated = _get_file_name(array) in (_get_file_name(images), array.name)
        is_vector = [side for side in array.shape if side != 1] == [images.shape[0]]
        if is_named and is_colocated and is_vector:
            return array
    return None


def _select_image_arrays(
    arrays: list[LazyArray], source: Source, array_summary: str
) -> list[LazyArray]:
    """Return the image arrays in input order. `array_summary` is for error messages."""
    image_arrays = [array for array in arrays if infer_array_role(array, source) == "images"]
    # If a file has an array with a key such as `images`, ignore keys such as `mean` in that file.
    files_with_named_images = {
        _get_file_name(array) for array in image_arrays if infer_role(_get_array_key(array))
    }
    image_arrays = [
        array
        for array in image_arrays
        if infer_role(_get_array_key(array))
        or infer_split(_get_array_key(array))
        or _get_file_name(array) not in files_with_named_images
    ]
    if not image_arrays:
        causes = "".join(
            f"; {array.name} {array.error_message}"
            for array in arrays[:_MAX_LISTED_ARRAY_COUNT]
            if array.error_message
        )
        raise InputError(f"{source.path}: no array of images among {array_summary}{causes}")
    for split in {infer_split(array.name) for array in image_arrays} - {""}:
        split_arrays = [array for array in image_arrays if infer_split(array.name) == split]
        shard_patterns = {get_shard_pattern(array.name) for array in split_arrays}
        if len(shard_patterns) > 1:
            raise InputError(
                f"{source.path}: holds several sets ({array_summary}); "
                "choose one, as in `members: 'NAME-*'`"
            )
    return sorted(
        image_arrays, key=lambda array: make_input_sort_key(array.name, infer_split(array.name))
    )


def _apply_label_mapping(
    labels: list[str], images: LazyArray, entries: list[Entry], source: Source
) -> list[str]:
    """Apply EMNIST's mapping file, whose lines have a label and a Unicode code point."""
    for entry in entries:
        if entry.name.endswith("mapping.txt") and make_pairing_key(entry.name) <= make_pairing_key(
            images.name
        ):
            lines = [line.split() for _, line in iter_numbered_lines(entry)]
            source.sidecar_entries = [
                sidecar for sidecar in source.sidecar_entries if sidecar is not entry
            ]
            try:
                characters = {line[0]: chr(int(line[1])) for line in lines}
                return [characters[label] for label in labels]
            except (ValueError, LookupError, OverflowError):
                raise InputError(
                    f"{entry.name}: expected a line `LABEL CODE` for each label of {images.name}"
                ) from None
    return labels


def _is_sample_axis_last(
    images: LazyArray, label_count: int | None, shape: Sequence[int] | None
) -> bool:
    """Return True if the last axis of `images` indexes the images, as is usual in MATLAB."""
    dimensions = images.shape
    if label_count in (dimensions[0], dimensions[-1]) and dimensions[0] != dimensions[-1]:
        return label_count == dimensions[-1]
    if len(dimensions) == 2:
        return _is_image_row(dimensions[0], shape) and not _is_image_row(dimensions[1], shape)
    if len(dimensions) == 3 and shape:
        return dimensions[:2] == tuple(shape) != dimensions[1:]
    if len(dimensions) == 3:
        is_longest = dimensions[2] > dimensions[0] and dimensions[1] != dimensions[2]
        return _is_matlab(images) and (is_longest or dimensions[0] == dimensions[1])
    return len(dimensions) == 4 and _is_matlab(images) and dimensions[2] <= 4 < dimensions[3]


def _convert_chunk(chunk: np.ndarray, images: LazyArray, source: Source) -> np.ndarray:
    shape = source.shape
    convert_images = reshape_images if source.keep_originals else convert_to_grey_images
    if (
        chunk.ndim == 2
        and images.is_column_major
        and (image_shape := infer_image_shape(chunk.shape[1], shape))
    ):
        return convert_images(chunk, images.name, image_shape[::-1]).swapaxes(1, 2)
    return convert_images(chunk, images.name, shape)


def _iter_array_batches(
    images: LazyArray, values_by_role: dict[str, list[str]], source: Source
) -> Iterator[Batch]:
    if len(images.shape) == 2 and _is_matlab(images):
        pixel_order = "column by column" if images.is_column_major else "row by row"
        source.warnings.append(
            f"{images.name}: each image was read {pixel_order}; "
            "if they lie on their side, set `transpose`."
        )
    start_row = 0
    for chunk in images.iter_chunks():
        chunk_values = {
            role: values[start_row : start_row + len(chunk)]
            for role, values in values_by_role.items()
        }
        yield Batch(
            [_convert_chunk(np.array([cell]), images, source)[0] for cell in chunk]
            if images.is_ragged
            else _convert_chunk(chunk, images, source),
            make_row_ids(images.name, start_row, len(chunk)),
            chunk_values.get("labels"),
            chunk_values.get("groups"),
            resolve_splits(chunk_values.get("splits", []), images.name, source.warnings),
        )
        start_row += len(chunk)


def read_arrays(entries: list[Entry], source: Source) -> Iterator[Batch]:
    sidecar_entries = source.sidecar_entries
    entries = entries + [entry for entry in sidecar_entries if infer_format(entry.name) == "arrays"]
    source.sidecar_entries = [
        entry for entry in sidecar_entries if infer_format(entry.name) != "arrays"
    ]
    arrays_by_file = {entry.name: list_arrays(entry) for entry in entries}
    arrays = {array.name: array for file_arrays in arrays_by_file.values() for array in file_arrays}
    descriptions = [f"{array.name} {array.shape}" for array in arrays.values()]
    array_summary = ", ".join(descriptions[:_MAX_LISTED_ARRAY_COUNT]) or "its contents"
    image_arrays = _select_image_arrays(list(arrays.values()), source, array_summary)
    used_names = {images.name for images in image_arrays}
    is_only_input = len(image_arrays) == 1
    candidates = {
        role: [name for name, array in arrays.items() if infer_array_role(array, source) == role]
        for role in ("labels", "groups")
    }
    unresolved_names = {"labels": source.label_column, "groups": source.group_column}
    for images in image_arrays:
        values_by_role: dict[str, list[str]] = {}
        for role, names in candidates.items():
            readable_names = [name for name in names if not arrays[name].error_message]
            if name := find_matching_name(
                images.name, readable_names, is_only_input
            ) or find_matching_name(images.name, names, is_only_input):
                values_by_role[role], writers = read_labels_and_writers(arrays[name])
                values_by_role |= {"groups": writers} if writers else {}
                used_names.add(name)
                if len(values_by_role[role]) not in (images.shape[0], images.shape[-1]):
                    _check_entry_count(
                        name, len(values_by_role[role]), images.name, images.shape[0]
                    )
        if _is_sample_axis_last(
            images, next(map(len, values_by_role.values()), None), source.shape
        ):
            transposed = wrap_array(images.name, np.moveaxis(images.read_all(), -1, 0))
            images = transposed._replace(is_column_major=images.is_column_major)
        for role, values in values_by_role.items():
            _check_entry_count(f"the array of {role}", len(values), images.name, images.shape[0])
        missing_roles = [role for role in candidates if role not in values_by_role]
        values_by_role = (
            read_sidecar_labels(
                images.name, missing_roles, images.shape[0], None, is_only_input, source
            )
            | values_by_role
        )
        if splits := _find_split_array(images, list(arrays.values())):
            values_by_role["splits"] = convert_labels_to_text(splits.read_all(), splits.name)
            used_names.add(splits.name)
        if "labels" in values_by_role:
            values_by_role["labels"] = _apply_label_mapping(
                values_by_role["labels"], images, sidecar_entries, source
            )
        unresolved_names = {
            role: requested_name
            for role, requested_name in unresolved_names.items()
            if role not in values_by_role
        }
        yield from _iter_array_batches(images, values_by_role, source)
    for requested_name in filter(None, unresolved_names.values()):
        raise InputError(f"`{requested_name}` is neither a file nor an array among {array_summary}")
    unused_arrays = [array for name, array in arrays.items() if name not in used_names]
    source.skipped += [
        (array.name, array.error_message) for array in unused_arrays if array.error_message
    ]
    source.ignored += [array.name for array in unused_arrays if not array.error_message]
    source.ignored += [name for name, file_arrays in arrays_by_file.items() if not file_arrays]
