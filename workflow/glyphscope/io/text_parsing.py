"""Parse lines, cells, numbers and labels, and detect text formats from file contents."""

import csv
import io
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import LIMITS, Entry, check_limit
from glyphscope.io.names import IMAGE_SUFFIXES

SAMPLE_LINE_COUNT = 60  # heuristic; lines that are read to detect a format, delimiter or header
_MAX_MANIFEST_LINE_LENGTH = 1000  # characters; heuristic: a longer line is a row of pixels
# Excludes `1,000`, whose comma may be a thousands separator.
_FLOAT_PATTERN = re.compile(r"-?\d+(\.|,(?!\d{3}$))\d+(e[-+]?\d+)?", re.IGNORECASE)
IMAGE_NAME_PATTERN = re.compile(
    rf"[^\s,;]({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE
)

_HEAD_BYTES = 4096  # enough for a header, or for the start of a first line
_PADDLEOCR_LINE = re.compile(r"""[^\t\n]+\t\s*\[\s*(\{\s*["']|\]\s*$)""", re.MULTILINE)
_NUMBER_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_YOLO_LINE = re.compile(rf"{_NUMBER_PATTERN}([ \t]+{_NUMBER_PATTERN}){{4}}(\s|$)")


def iter_numbered_lines(entry: Entry) -> Iterator[tuple[int, str]]:
    """Yield (one-based line number, text) for each non-blank line of `entry`."""
    with entry.open() as file:
        stream = io.TextIOWrapper(file, entry.encoding)
        line_number = 0
        character_count = 0
        while line := stream.readline(LIMITS["characters in one line"] + 1):
            line = line if line_number else line.removeprefix("\ufeff")
            line_number += 1
            character_count += len(line)
            check_limit(entry.name, len(line), "characters in one line")
            check_limit(entry.name, character_count, "bytes when decompressed")
            if "\0" in line:
                raise UnicodeError  # UTF-16 decodes to NUL characters in most other encodings
            if line.strip() and (len(line) < 4 or line.strip(' ,;\t\n"')):
                yield line_number, line.rstrip("\n")


def split_cells(line: str, delimiter: str) -> list[str]:
    if line.strip() == '"':  # a literal quote character, in a file with one label per line
        return ['"']
    line = line.strip() if delimiter == " " else line
    try:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a cell exceeds the field size limit, so `delimiter` is wrong
        return [line]
    return [cell.strip() or cell for cell in row]


def find_delimiter(lines: Sequence[str], candidates: str = "\t;,| ") -> tuple[str, int]:
    """Return the first candidate that splits over 80% of `lines` equally, and the column count."""

    def score_delimiter(delimiter: str) -> tuple[bool, bool, int]:
        width_counts = Counter(len(split_cells(line, delimiter)) for line in reversed(lines))
        width, matching_line_count = width_counts.most_common(1)[0]
        return width > 1, 5 * matching_line_count > 4 * len(lines), width

    delimiter = max(candidates, key=lambda delimiter: score_delimiter(delimiter)[:2])
    return delimiter, score_delimiter(delimiter)[2]


def is_manifest(entry: Entry) -> bool:
    """Return True if most of the first lines of `entry` contain an image file name."""
    lines = [line for _, line in islice(iter_numbered_lines(entry), SAMPLE_LINE_COUNT)]
    image_lines = [
        line
        for line in lines
        if len(line) < _MAX_MANIFEST_LINE_LENGTH and IMAGE_NAME_PATTERN.search(line)
    ]
    return 2 * len(image_lines) > len(lines)


def normalise_column_name(name: str) -> str:
    """Case-fold `name`, strip a leading `#`, and replace separators with `_`."""
    return re.sub(r"[\s_-]+", "_", name.lstrip("# ").strip().casefold())


def find_column(
    names: Sequence[str], requested_name: str | None, default_names: Sequence[str], location: str
) -> int | None:
    """Return the index of column `requested_name`, or else of the first of `default_names` present.

    `requested_name` may also be "first" or "last". Raise InputError if it matches no column.
    """
    normalised_names = [normalise_column_name(name) for name in names]
    for name in [normalise_column_name(requested_name)] if requested_name else default_names:
        if normalised_names.count(name) > 1:
            raise InputError(
                f"{location}: two columns are called `{name}`; rename one so that names are unique"
            )
        if name in normalised_names:
            return normalised_names.index(name)
    if requested_name in ("first", "last"):
        return 0 if requested_name == "first" else len(names) - 1
    if requested_name:
        displayed_names = ", ".join(names if len(names) < 9 else [*names[:4], "...", *names[-3:]])
        raise InputError(
            f"`{requested_name}` is neither a file nor a column of {location} ({displayed_names})"
        )
    return None


def normalise_float_labels(texts: Sequence[str]) -> list[str]:
    """Convert `7.0` or `7.000e+00` to `7`, if all `texts` are integers written as floats."""
    values_by_text = {
        text: float(text.replace(",", ".")) for text in set(texts) if _FLOAT_PATTERN.fullmatch(text)
    }
    if len(values_by_text) == len(set(texts)) and all(
        map(float.is_integer, values_by_text.values())
    ):
        return [str(int(values_by_text[text])) for text in texts]
    return list(texts)


def parse_number(text: str) -> float:
    """Parse `text` as a float, accepting a decimal comma, `true` and `false`."""
    text = text.strip().lower()
    return float(text == "true") if text in ("true", "false") else float(text.replace(",", "."))


def is_number(text: str) -> bool:
    try:
        parse_number(text)
    except ValueError:
        return False
    return True


def parse_label_column(texts: list[str]) -> list[str]:
    """Convert `7.0` to `7`, ignoring empty cells, which make pandas write integers as floats."""
    nonempty_texts = list(set(texts) - {""})
    labels = dict(zip(nonempty_texts, normalise_float_labels(nonempty_texts), strict=True))
    return [labels.get(text, "") for text in texts]


def is_one_hot(values: np.ndarray) -> bool:
    """Return True if each row has at most one 1, and all other values are 0 or -1."""
    return bool(np.isin(values, (-1, 0, 1)).all() and ((values == 1).sum(axis=1) <= 1).all())


def decode_one_hot(values: np.ndarray, column_names: list[str]) -> list[str]:
    """Return each row's one-hot column name, without a common prefix such as `label_`.

    Column indices are used if any name is empty. A row without a 1 gets an empty label.
    """
    common_prefix = os.path.commonprefix(column_names)
    prefix = common_prefix[: max(map(common_prefix.rfind, "_= ")) + 1]
    names = [name.removeprefix(prefix) for name in column_names]
    if not all(names):
        names = list(map(str, range(len(names))))
    is_hot = values == 1
    return list(
        np.array([*names, ""], object)[np.where(is_hot.any(axis=1), is_hot.argmax(axis=1), -1)]
    )


def convert_labels_to_text(values: np.ndarray, location: str) -> list[str]:
    """Convert a vector, a single row or column, or a one-hot matrix to string labels."""
    if values.ndim == 2 and 1 not in values.shape and values.dtype.kind in "buif":
        is_hot = values == values.max(initial=0)
        if axes := [axis for axis in (1, 0) if (is_hot.sum(axis=axis) == 1).all()]:
            values = is_hot.argmax(axis=axes[0])
    if sum(length != 1 for length in values.shape) > 1:
        raise InputError(
            f"{location}: expected a label vector or one-hot labels; got shape {values.shape}"
        )
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", errors="backslashreplace")
    if values.dtype.kind == "f":
        return [
            "" if math.isnan(value) else str(int(value)) if value.is_integer() else f"{value:g}"
            for value in values.ravel().tolist()
        ]
    if values.dtype.kind in "iu":
        unique_values, inverse = np.unique(values.ravel(), return_inverse=True)
        labels: list[str] = unique_values.astype(str).astype(object)[inverse].tolist()
        return labels
    return ["" if value is None else str(value) for value in values.ravel().tolist()]


def read_text_head(entry: Entry) -> str:
    """Return the start of the text file `entry`, without its BOM and leading whitespace."""
    try:
        with entry.open() as file:
            head = file.read(_HEAD_BYTES)
    except InputError:  # empty, unreadable or markup: no line-based format
        return ""
    return head.decode(entry.encoding, "replace").removeprefix("\ufeff").lstrip()


def is_paddleocr(entry: Entry) -> bool:
    return entry.suffix == ".txt" and bool(_PADDLEOCR_LINE.match(read_text_head(entry)))


def is_yolo(entry: Entry) -> bool:
    return entry.suffix == ".txt" and bool(_YOLO_LINE.match(read_text_head(entry)))


def is_box_text(entry: Entry) -> bool:
    """Return True if `entry` holds box coordinates, which could be mistaken for rows of pixels."""
    return is_paddleocr(entry) or ("labels" in entry.name.split("/") and is_yolo(entry))


def detect_json_format(entry: Entry) -> str | None:
    if entry.suffix != ".json":
        return None
    text = entry.read_bytes().decode(entry.encoding, "replace")

    def has_keys(*keys: str) -> bool:
        return all(f'"{key}"' in text for key in keys)

    if has_keys("images", "image_id") and (has_keys("bbox") or has_keys("segmentation")):
        return "COCO"
    if has_keys("shapes") and (has_keys("imagePath") or has_keys("points", "label")):
        return "LabelMe"
    if has_keys("original_width") or has_keys("rectanglelabels") or has_keys("polygonlabels"):
        return "Label Studio"
    return None
