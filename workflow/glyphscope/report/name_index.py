"""The index through which the page's search finds images that have no thumbnail."""

import json
from typing import Any

import pandas as pd

_KEY_COLUMNS = "label", "part", "group"
_MIN_BYTES_PER_ID = len('"0", ')


def build_name_index(records: pd.DataFrame, byte_budget: float) -> list[list[Any]]:
    """Return [label, part, group, ids] lists for the first `records` that fit in `byte_budget`."""
    candidates = records.head(max(int(byte_budget / _MIN_BYTES_PER_ID), 0))
    columns = (candidates[name].tolist() for name in ("id", *_KEY_COLUMNS))
    ids_by_key: dict[tuple[str, ...], list[str]] = {}
    for image_id, *fields in zip(*columns, strict=True):
        key = tuple(fields)
        byte_budget -= len(json.dumps(image_id)) + len(", ")
        if key not in ids_by_key:
            byte_budget -= len(json.dumps([*key, []])) + len(", ")
        if byte_budget < 0:
            break
        ids_by_key.setdefault(key, []).append(image_id)
    return [[*key, ids] for key, ids in ids_by_key.items()]
