"""Detect the format of a source's files and dispatch them to a reader."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from glyphscope.errors import InputError
from glyphscope.io.entries import MIN_PIXEL_COUNT, Entry, make_file_entry, open_entries
from glyphscope.io.names import (
    infer_format,
    infer_role,
    infer_split,
    make_input_sort_key,
    reject_unsupported_formats,
    strip_compression_suffix,
)
from glyphscope.io.readers.array_files import list_arrays
from glyphscope.io.readers.arrays import infer_array_role, read_arrays
from glyphscope.io.readers.box_selection import list_annotated_files
from glyphscope.io.readers.pixel_tables import read_arff, read_delimited
from glyphscope.io.readers.text_formats import (
    is_bitmap,
    read_bitmaps,
    read_libsvm,
    read_number_grid,
)
from glyphscope.io.source import Batch, Source
from glyphscope.io.text_parsing import (
    SAMPLE_LINE_COUNT,
    find_delimiter,
    is_box_text,
    is_manifest,
    is_number,
    iter_numbered_lines,
    parse_number,
    split_cells,
)

_MANIFEST_SUFFIXES = (".xlsx", ".jsonl", ".json", ".box")
_DATA_FILE_NAME = re.compile(r"(^[^.]*|\.(txt|dat|data|train|test|tra|tes))$", re.IGNORECASE)
_SPARSE_LINE = re.compile(r"\S+(\s+\d+:\S+){3}")
_SNIFF_BYTE_COUNT = 4096  # heuristic; enough for a magic number, or a NUL byte in a binary file

# Heuristic: next to pixel data in another format, up to this many image files are illustrations.
_MAX_ILLUSTRATION_COUNT = 20


def _read_sample_lines(entry: Entry) -> list[str]:
    return [line for _, line in islice(iter_numbered_lines(entry), SAMPLE_LINE_COUNT)]


def _sniff_format(entry: Entry) -> str | None:
    """Return the format of `entry`; by default "delimited" for text and None for binary data."""
    with entry.open() as file:
        head = file.read(_SNIFF_BYTE_COUNT)
    if head.startswith((b"\x89HDF", b"\x93NUMPY")) or re.match(rb"\0\0[\x08-\x0e][\1-\4]", head):
        return "arrays"
    if b"\0" in head and not _DATA_FILE_NAME.search(
        strip_compression_suffix(entry.name).rpartition("/")[2]
    ):
        return None
    lines = _read_sample_lines(entry)
    if any(line.lower().startswith("@relation") for line in lines):
        return "arff"
    if 2 * sum(bool(_SPARSE_LINE.match(line.strip())) for line in lines) > len(lines):
        return "libsvm"
    return "bitmaps" if is_bitmap(lines) else "delimited"


def detect_file_format(entry: Entry) -> str:
    """Return the key in `READERS` for a source that consists of the single file `entry`."""
    reject_unsupported_formats([entry.name])
    if entry.name.lower().endswith(_MANIFEST_SUFFIXES):
        return "manifest"
    if not (file_format := infer_format(entry.name) or _sniff_format(entry)):
        raise InputError(
            f"{entry.name}: not a format that glyphscope reads; see docs/your-data.md for the list"
        )
    return "manifest" if file_format == "delimited" and is_manifest(entry) else file_format


def _has_pixel_rows(entry: Entry, min_pixel_count: int) -> bool:
    """Return True if `entry` has rows of at least `min_pixel_count` numbers that are not labels.

    A label table is narrow, or is one-hot with an id column, or is a single line.
    """
    lines = _read_sample_lines(entry)
    if not lines or is_manifest(entry) or (len(lines) == 1 and infer_role(entry.name) == "labels"):
        return False
    delimiter, _ = find_delimiter(lines)
    rows = [list(filter(is_number, split_cells(line, delimiter))) for line in lines[1:] or lines]
    wide_rows = [row for row in rows if len(row) >= min_pixel_count]
    return any(sum(parse_number(cell) > 0 for cell in row) > 2 for row in wide_rows)


def detect_pixel_format(entry: Entry, source: Source, open_arrays: bool = True) -> str | None:
    """Return the format of `entry` if it holds glyphs and is not an image file, otherwise None."""
    min_pixel_count = math.prod(source.shape) if source.shape else MIN_PIXEL_COUNT
    if entry.name.lower().endswith(_MANIFEST_SUFFIXES):
        return None
    file_format = infer_format(entry.name) or _sniff_format(entry)
    if file_format == "arrays" and open_arrays:
        return (
            file_format
            if any(infer_array_role(array, source) == "images" for array in list_arrays(entry))
            else None
        )
    if file_format == "parquet":
        from glyphscope.io.readers.parquet import has_parquet_images

        return file_format if has_parquet_images(entry, min_pixel_count) else None
    if file_format == "delimited" and not _has_pixel_rows(entry, min_pixel_count):
        return None
    return None if file_format == "image" else file_format


def group_by_pixel_format(
    entries: list[Entry], source: Source, strict: bool
) -> dict[str, list[Entry]]:
    """Group the `entries` that hold glyphs by format.

    An unreadable text file that is named like a data file raises InputError only if `strict`.
    """
    entries_by_format: dict[str, list[Entry]] = defaultdict(list)
    text_entries = [entry for entry in entries if infer_format(entry.name) in (None, "delimited")]
    for entry in entries:
        base_name = strip_compression_suffix(entry.name).rpartition("/")[2]
        try:
            file_format = detect_pixel_format(entry, source, open_arrays=False)
            if file_format in (None, "delimited") and len(text_entries) > 2 and not source.shape:
                is_text = infer_format(base_name) == "delimited" or base_name.lower().endswith(
                    ".txt"
                )
                file_format = (
                    "bitmaps"
                    if is_text and strict and read_number_grid(entry) is not None
                    else file_format
                )
        except InputError as error:
            named_format = infer_format(base_name)
            is_data = named_format or (
                _DATA_FILE_NAME.search(base_name)
                and (infer_split(base_name) or infer_role(base_name))
            )
            if named_format not in (None, "delimited") or (strict and is_data):
                raise
            if strict and _DATA_FILE_NAME.search(base_name):
                source.skipped.append((entry.name, str(error).removeprefix(f"{entry.name}: ")))
            continue
        if file_format:
            entries_by_format[file_format].append(entry)
    # Opening a .mat file is slow, so array files are inspected only if there are other candidates.
    if "arrays" in entries_by_format and (len(entries_by_format) > 1 or not strict):
        entries_by_format["arrays"] = [
            entry for entry in entries_by_format["arrays"] if detect_pixel_format(entry, source)
        ]
    return {file_format: files for file_format, files in entries_by_format.items() if files}


# These readers are imported on first use, because they load pyarrow and Pillow's font support.
def _read_parquet(entries: list[Entry], source: Source) -> Iterator[Batch]:
    from glyphscope.io.readers.parquet import read_parquet

    return read_parquet(entries, source)


def _read_fonts(entries: list[Entry], source: Source) -> Iterator[Batch]:
    from glyphscope.io.readers.image_files import read_fonts

    return read_fonts(entries, source)


def _read_image_files(entries: list[Entry], source: Source) -> Iterator[Batch]:
    from glyphscope.io.readers.image_files import read_image_files

    return read_image_files(entries, source)


def _read_manifest(entries: list[Entry], source: Source) -> Iterator[Batch]:
    from glyphscope.io.readers.image_files import read_manifest

    return read_manifest(entries, source)


# In order of precedence: if a directory has one split in two formats, the earlier is read.
READERS: dict[str, Callable[[list[Entry], Source], Iterator[Batch]]] = {
    "arrays": read_arrays,
    "parquet": _read_parquet,
    "delimited": read_delimited,
    "arff": read_arff,
    "libsvm": read_libsvm,
    "bitmaps": read_bitmaps,
    "font": _read_fonts,
    "image": _read_image_files,
    "manifest": _read_manifest,
}


def _get_sort_key(entry: Entry) -> tuple[int, tuple[str, str]]:
    return make_input_sort_key(entry.name, infer_split(entry.name))


def _read_format(file_format: str, entries: list[Entry], source: Source) -> Iterator[Batch]:
    if file_format != "image":
        entries = sorted(entries, key=_get_sort_key)
    yield from READERS[file_format](entries, source)


def _warn_unread_format(files: list[Entry], source: Source) -> None:
    source.warnings.append(
        f"{files[0].name} holds glyphs in another format, and was not read; "
        "choose the files to read with `members`."
    )


def _read_image_directory(entries: list[Entry], source: Source) -> Iterator[Batch]:
    """Read the image files in `entries`, and warn about pixel data in other formats."""
    data_entries = [entry for entry in entries if infer_format(entry.name) not in (None, "image")]
    for entry in data_entries[:_MAX_ILLUSTRATION_COUNT]:
        with suppress(InputError):  # a malformed table is reported when labels are read
            if detect_pixel_format(entry, source):
                _warn_unread_format([entry], source)
    yield from _read_format("image", entries, source)


def _read_data_files(
    entries_by_format: dict[str, list[Entry]], entries: list[Entry], source: Source
) -> Iterator[Batch]:
    """Read each split in one format only, since a second format usually repeats its glyphs."""
    claimed_names = {entry.name for files in entries_by_format.values() for entry in files}
    claimed_names |= {name for name, _ in source.skipped}
    source.sidecar_entries = [entry for entry in entries if entry.name not in claimed_names]
    file_formats = [file_format for file_format in READERS if file_format in entries_by_format]
    selected_entries = {file_formats[0]: entries_by_format[file_formats[0]]}
    splits = {infer_split(entry.name) for entry in entries_by_format[file_formats[0]]}
    for file_format in file_formats[1:]:
        new_splits = {infer_split(entry.name) for entry in entries_by_format[file_format]} - {
            "",
            *splits,
        }
        new_splits = set() if "" in splits else new_splits
        if files := [
            entry
            for entry in entries_by_format[file_format]
            if infer_split(entry.name) in new_splits
        ]:
            selected_entries[file_format] = files
        if redundant_entries := [
            entry
            for entry in entries_by_format[file_format]
            if infer_split(entry.name) not in new_splits
        ]:
            source.skipped += [
                (entry.name, "a second format; see `members`") for entry in redundant_entries
            ]
            _warn_unread_format(redundant_entries, source)
        splits |= new_splits
    for file_format in sorted(
        selected_entries,
        key=lambda file_format: min(map(_get_sort_key, selected_entries[file_format])),
    ):
        yield from _read_format(file_format, selected_entries[file_format], source)
    source.ignored += [entry.name for entry in source.sidecar_entries]


def _drop_compressed_duplicates(entries: list[Entry], source: Source) -> list[Entry]:
    """Drop compressed files that are also present decompressed, as torchvision stores them."""
    names = {entry.name for entry in entries}
    duplicate_names = {name for name in names if name != strip_compression_suffix(name) in names}
    source.ignored += sorted(duplicate_names)
    return [entry for entry in entries if entry.name not in duplicate_names]


def _read_directory(entries: list[Entry], source: Source) -> Iterator[Batch]:
    formats = {entry.name: infer_format(entry.name) for entry in entries}
    image_names = [name for name, file_format in formats.items() if file_format == "image"]
    if len(image_names) > _MAX_ILLUSTRATION_COUNT:
        entries_by_format = {}
        if tables := [entry for entry in entries if formats[entry.name] == "parquet"]:
            from glyphscope.io.readers.parquet import has_external_images

            entries_by_format = {"parquet": tables} if all(map(has_external_images, tables)) else {}
    else:
        entries = _drop_compressed_duplicates(entries, source)
        # A .txt file with the stem of an image holds that image's label or boxes.
        stems = {name.rpartition("/")[2].rpartition(".")[0] + ".txt" for name in image_names}
        candidates = [entry for entry in entries if entry.name.rpartition("/")[2] not in stems]
        candidates = [entry for entry in candidates if not (image_names and is_box_text(entry))]
        entries_by_format = group_by_pixel_format(candidates, source, strict=not image_names)
    if entries_by_format:
        return _read_data_files(entries_by_format, entries, source)
    if image_names:
        return _read_image_directory(entries, source)
    reject_unsupported_formats(formats)
    for entry in entries:
        if (file_format := formats[entry.name]) in ("delimited", "parquet"):
            # The reader raises a more specific error.
            return _read_data_files({file_format: [entry]}, entries, source)
    cause = "".join(f" ({name}: {reason})" for name, reason in source.skipped[:1])
    raise InputError(
        f"{source.path}: expected images, fonts or data files; found none that can be read{cause}"
    )


def read_batches(source: Source) -> Iterator[Batch]:
    """Yield the images of `source` in batches, and record skipped and ignored files on it."""
    with open_entries(source.path, source.encoding, source.skipped) as all_entries:
        entries = []
        for entry in all_entries:
            if fnmatchcase(entry.name.rpartition("/")[2], source.members):
                entries.append(entry)
            else:
                source.ignored.append(entry.name)
        if source.path.is_file() and (files := list_annotated_files(source.path, source.encoding)):
            pages = [make_file_entry(path, name, source.encoding) for name, path in files]
            yield from _read_format("image", pages, source)
        elif source.path.is_file() and [entry.name for entry in entries] == [source.path.name]:
            yield from _read_format(detect_file_format(entries[0]), entries, source)
        else:
            yield from _read_directory(entries, source)
