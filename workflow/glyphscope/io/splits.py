"""Splits that a table declares in a column, or that image files declare in their names."""

import re
from collections.abc import Iterable, Sequence

from glyphscope.io.names import LABEL_NAMES, SPLITS_BY_KEYWORD, infer_split, parse_split_name
from glyphscope.io.text_parsing import find_column, normalise_column_name

# Earlier names take precedence when a table has several.
SPLIT_COLUMN_NAMES = ["split", "part", "set", "subset", "usage", "partition", "splits"]
SPLIT_COLUMN_NAMES += ["split_name", "data_split", "dataset_split"]
# Fraction of the image files; heuristic. Held-out splits are rarely smaller, and file names that
# contain a keyword by chance, such as a single `test.png`, are far rarer.
MIN_KEYWORD_FRACTION = 0.05
_SPLIT_KEYWORD_PATTERN = re.compile("|".join(SPLITS_BY_KEYWORD))


def _has_only_keywords(cells: Iterable[str]) -> bool:
    values = {cell.lower() for cell in set(cells)} - {""}
    return bool(values) and values <= SPLITS_BY_KEYWORD.keys()


def find_split_column(
    names: Sequence[str], columns: Sequence[Iterable[str]], table_name: str
) -> int | None:
    """Return the index of the split column, by its name or else by its values.

    `columns` may hold a sample of the rows.
    """
    index = find_column(names, None, SPLIT_COLUMN_NAMES, table_name)
    if index is not None and any(map(parse_split_name, set(columns[index]))):
        return index
    candidates = (
        column_index
        for column_index, name in enumerate(names)
        if normalise_column_name(name) not in LABEL_NAMES
    )
    return next(
        (column_index for column_index in candidates if _has_only_keywords(columns[column_index])),
        index,
    )


def parse_splits(cells: Sequence[str], table_name: str, messages: list[str]) -> list[str]:
    """Return each cell's split, or "". Values that name no split are reported in `messages`."""
    splits = {cell: parse_split_name(cell) for cell in set(cells)}
    if unknown := sorted(cell for cell, split in splits.items() if cell and not split):
        prefix = f"{table_name}: the split column has values that name no split"
        if not any(message.startswith(prefix) for message in messages):
            messages.append(
                f"{prefix}, such as {unknown[0][:24]!r}, and these were ignored; "
                "expected train, validation or test."
            )
    return [splits[cell] for cell in cells]


def resolve_splits(cells: Sequence[str], table_name: str, messages: list[str]) -> list[str] | str:
    """Return each row's split from its cell, defaulting to the split in `table_name`.

    If `cells` is empty, return that default as a single string.
    """
    default = infer_split(table_name)
    return [split or default for split in parse_splits(cells, table_name, messages)] or default


def parse_file_name_splits(ids: Sequence[str]) -> list[str]:
    """Return the split that each file's name contains, if enough names contain one; else ""."""
    file_names = (name.rpartition("/")[2] for name in ids)
    # The search is much faster than `parse_split_name`, and excludes most names.
    splits = [
        parse_split_name(name) if _SPLIT_KEYWORD_PATTERN.search(name.lower()) else ""
        for name in file_names
    ]
    is_declared = sum(map(bool, splits)) >= max(2, MIN_KEYWORD_FRACTION * len(ids))
    return splits if is_declared else [""] * len(ids)
