"""Read LIBSVM files and text bitmaps."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby, islice

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, check_limit
from glyphscope.io.names import infer_split
from glyphscope.io.readers.pixels import convert_to_grey_images
from glyphscope.io.source import BATCH_PIXELS, Batch, Source, make_row_ids
from glyphscope.io.text_parsing import convert_labels_to_text, iter_numbered_lines

_ZERO_BASED = re.compile(r"^[^#]*\s0:|^# Column indices are zero-based")
# Ratio of the foreground runs that cross a row boundary with zero-based indices to those with
# one-based indices. The correct base has almost none, so any ratio well below 1 separates them.
MAX_BOUNDARY_RUN_RATIO = 0.5
_SHAPE_SAMPLE_SIZE = 200  # images; heuristic
_MIN_LAST_INDEX = 4  # the pixel count of a 2 x 2 image

_BITMAP_ROW = re.compile(r"[01]{5,}|[.#]{5,}")
_MIN_BITMAP_HEIGHT = 5  # heuristic, as are the next two
_MAX_GRID_SIDE = 256  # rows
_MAX_BITMAP_ASPECT = 4  # height / width; a taller bitmap is several glyphs without separators
_GLYPHS_PER_BATCH = 2000


def _scan_index_range(entries: list[Entry]) -> tuple[int, int]:
    """Return the index base (0 if any line shows it, otherwise 1) and the highest index."""
    index_base = 1
    max_index = 0
    for entry in entries:
        for _, line in iter_numbered_lines(entry):
            index_base = 0 if index_base and _ZERO_BASED.search(line) else index_base
            if index := re.search(r"([0-9]{1,18}):\S*\s*$", line.partition("#")[0][-60:]):
                max_index = max(max_index, int(index[1]))
        check_limit(entry.name, max_index, "pixels in one image")
    return index_base, max_index


def _iter_libsvm_chunks(
    entry: Entry, index_base: int, pixel_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    from sklearn.datasets import load_svmlight_file

    lines = iter_numbered_lines(entry)
    while chunk := list(islice(lines, max(1, BATCH_PIXELS // pixel_count))):
        text = io.BytesIO("\n".join(line for _, line in chunk).encode())
        try:
            values, labels = load_svmlight_file(
                text, n_features=pixel_count, dtype=np.float32, zero_based=index_base == 0
            )
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"{entry.name}, line {chunk[0][0]} or later: expected "
                f"`label index:value ...` ({error})"
            ) from None
        yield values.toarray(), labels


def _infer_square_shape(entry: Entry, index_base: int, stored_pixel_count: int) -> Sequence[int]:
    """Return the square shape whose side maximises the autocorrelation at a lag of one row.

    Trailing zeros are not stored, so `stored_pixel_count` is only a lower bound on the area.
    """
    values, _ = next(_iter_libsvm_chunks(entry, index_base, stored_pixel_count))
    values = values[:_SHAPE_SAMPLE_SIZE] - values[:_SHAPE_SAMPLE_SIZE].mean()
    min_side = math.isqrt(stored_pixel_count - 1) + 1
    candidate_sides = range(min_side, min(stored_pixel_count, min_side * 3 // 2))
    autocorrelations = [
        float(np.mean(values[:, side:] * values[:, :-side])) for side in candidate_sides
    ]
    side = (
        min_side
        if min_side * min_side == stored_pixel_count or not candidate_sides
        else candidate_sides[int(np.argmax(autocorrelations))]
    )
    return side, side


def _infer_index_base(entry: Entry, shape: Sequence[int], source: Source) -> int:
    """Infer the index base of a file in which neither end of the index range occurs.

    The wrong base wraps a column of pixels to the opposite edge, which splits strokes. If neither
    base splits a stroke, return the one that centres the glyphs better.
    """
    values, _ = next(_iter_libsvm_chunks(entry, 0, math.prod(shape)))
    is_foreground = values != 0
    is_run = is_foreground[:, :-1] & is_foreground[:, 1:]
    width = shape[1]
    zero_based_count = is_run[:, width - 1 :: width].sum()
    one_based_count = is_run[:, ::width].sum()
    if zero_based_count or one_based_count:
        index_base = 0 if zero_based_count < MAX_BOUNDARY_RUN_RATIO * one_based_count else 1
    else:
        has_foreground = np.roll(is_foreground, -1, axis=1).reshape(-1, *shape).any(axis=1)
        margin_difference = np.mean(
            has_foreground[:, ::-1].argmax(axis=1) - has_foreground.argmax(axis=1)
        )
        index_base = 0 if margin_difference > 1 else 1  # a shift by one column changes it by 2
    source.notes.append(
        f"{entry.name} does not show whether its indices start at 0 or 1; they were read from "
        f"{index_base}. The other base would shift every image by one pixel."
    )
    return index_base


def read_libsvm(entries: list[Entry], source: Source) -> Iterator[Batch]:
    index_base, max_index = _scan_index_range(entries)
    if max_index < _MIN_LAST_INDEX:
        raise InputError(
            f"{entries[0].name}: expected lines `label index:value ...` with indices up to at "
            f"least {_MIN_LAST_INDEX}; the highest index is {max_index}"
        )
    shape = source.shape or _infer_square_shape(entries[0], index_base, max_index + 1 - index_base)
    if index_base == 1 and max_index < math.prod(shape):
        index_base = _infer_index_base(entries[0], shape, source)
    has_splits = any(infer_split(entry.name) for entry in entries)
    for entry in entries:
        start_row = 0
        split = infer_split(entry.name)
        for values, labels in _iter_libsvm_chunks(entry, index_base, math.prod(shape)):
            yield Batch(
                convert_to_grey_images(values, entry.name, shape),
                make_row_ids(entry.name, start_row, len(values)),
                convert_labels_to_text(labels, entry.name),
                parts=split or ("train" if has_splits else ""),
            )
            start_row += len(values)


def is_bitmap(lines: list[str]) -> bool:
    """Return True if over a third of `lines` are bitmap rows, which allows for a header."""
    row_count = sum(bool(_BITMAP_ROW.fullmatch(line.strip())) for line in lines)
    return row_count >= _MIN_BITMAP_HEIGHT and 3 * row_count > len(lines)


def read_number_grid(entry: Entry) -> np.ndarray | None:
    """Return the pixels if `entry` is a square matrix of numbers, otherwise None."""
    lines = islice(iter_numbered_lines(entry), _MAX_GRID_SIDE + 1)
    rows = [re.findall(r"[^\s,;]+", line) for _, line in lines]
    if len(rows) < _MIN_BITMAP_HEIGHT or any(len(row) != len(rows) for row in rows):
        return None
    try:
        return np.array(rows, np.float32)
    except ValueError:
        return None


def _parse_bitmap(name: str, rows: list[tuple[int, str]]) -> np.ndarray:
    """Convert (line number, text) `rows` to a binary image. `1` and `#` are foreground."""
    for line_number, row in rows:
        if len(row) != len(rows[0][1]):
            raise InputError(
                f"{name}, line {line_number}: expected a row of {len(rows[0][1])} pixels; "
                f"got {len(row)}"
            )
    text = "".join(row for _, row in rows)
    check_limit(name, len(text), "pixels in one image")
    is_foreground = np.isin(np.frombuffer(text.encode(), np.uint8), list(b"1#"))
    return is_foreground.astype(np.uint8).reshape(len(rows), -1)


def _parse_bitmap_file(entry: Entry) -> tuple[list[np.ndarray], list[str]]:
    """Return the images in `entry` and their labels. A single image needs no label."""

    def is_row(line: tuple[int, str]) -> bool:
        return bool(_BITMAP_ROW.fullmatch(line[1]))

    lines = ((line_number, line.strip()) for line_number, line in iter_numbered_lines(entry))
    images: list[np.ndarray] = []
    labels: list[str] = []
    for is_pixel_block, group in groupby(dropwhile(lambda line: not is_row(line), lines), is_row):
        block = list(group)
        if is_pixel_block:
            images.append(_parse_bitmap(entry.name, block))
            if images[-1].shape != images[0].shape:
                raise InputError(
                    f"{entry.name}, line {block[0][0]}: expected a glyph of shape "
                    f"{images[0].shape}; got {images[-1].shape}"
                )
        elif len(block) > 1 or len(block[0][1]) >= images[0].shape[1]:
            raise InputError(
                f"{entry.name}, line {block[-1][0]}: expected a row of pixels or one label; "
                f"got {block[-1][1][:20]!r}"
            )
        else:
            labels.append(block[0][1])
    is_unseparated = (
        images and not labels and len(images[0]) > _MAX_BITMAP_ASPECT * images[0].shape[1]
    )
    if is_unseparated or len(images) > max(1, len(labels)):
        raise InputError(
            f"{entry.name}: expected a label line after each glyph; got none after the last "
            f"{len(images[-1])} rows of pixels"
        )
    return images, labels


def read_bitmaps(entries: list[Entry], source: Source) -> Iterator[Batch]:
    for start in range(0, len(entries), _GLYPHS_PER_BATCH):
        unlabelled_images: dict[str, np.ndarray] = {}
        for entry in entries[start : start + _GLYPHS_PER_BATCH]:
            images, labels = _parse_bitmap_file(entry)
            if labels:
                ids = make_row_ids(entry.name, 0, len(images))
                yield Batch(np.array(images), ids, labels, parts=infer_split(entry.name))
            elif (image := images[0] if images else read_number_grid(entry)) is not None:
                unlabelled_images[entry.name] = image
            else:
                source.skipped.append((entry.name, "not one square of numbers"))
        splits = [infer_split(name.rpartition("/")[0] + "/") for name in unlabelled_images]
        yield Batch(list(unlabelled_images.values()), list(unlabelled_images), parts=splits)
