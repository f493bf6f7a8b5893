"""What changed in a study since its last run. Only the report reads this state."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.browser_data import get_decided_rows
from glyphscope.report.formatting import format_count, format_list, format_percent
from glyphscope.sections.result import DatasetResult
from glyphscope.sections.suspects.suspects import DEFECT_CATEGORIES
from glyphscope.utils.atomic import open_atomic, replace_atomic

_FORMAT_VERSION = 2
State = dict[str, Any]


def _get_table(dataset_result: DatasetResult, section: str, table: str = "") -> pd.DataFrame | None:
    result = dataset_result.results.get(section)
    return result.tables[table or section] if result and not result.not_possible else None


def _index_by_content(glyphs: Glyphs, rows: np.ndarray) -> dict[str, str]:
    """Return these rows' ids by their pixels and source label, since ids shift between runs."""
    records = glyphs.labelled.decided.iloc[rows]
    columns = glyphs.packed.fingerprints[rows], records["source_label"], records["id"]
    return {f"{pixels} {label}": image_id for pixels, label, image_id in zip(*columns, strict=True)}


def _build_state(dataset_result: DatasetResult) -> State:
    glyphs = dataset_result.glyphs
    errors = {}
    if (table := _get_table(dataset_result, "recognisers")) is not None:
        errors = {f"The error of {row.recogniser}": row.error for row in table.itertuples()}
    if (table := _get_table(dataset_result, "transfer")) is not None:
        for row in table.itertuples():
            errors[f"The estimated error of {row.recogniser}"] = row.estimated_error
            errors |= {f"The error of {row.recogniser}": row.error} if row.labelled else {}
    suspects = _get_table(dataset_result, "suspects", "review")
    return {
        "data": glyphs.summary.digests | {"pixels": glyphs.digest},
        "images": len(glyphs),
        "decided": glyphs.summary.decided,
        "classes": glyphs.classes,
        "errors": {name: format_percent(error) for name, error in errors.items()},
        "suspects": None
        if suspects is None
        else _index_by_content(
            glyphs, suspects["row"][suspects["kind"].isin(DEFECT_CATEGORIES)].to_numpy(int)
        ),
    }


def _count_shared(previous: pd.DataFrame, current: pd.DataFrame, columns: list[str]) -> int:
    """Return the size of the intersection of both tables' multisets of these columns."""
    counts = [table.value_counts(columns) for table in (previous, current)]
    return int(np.minimum(*counts[0].align(counts[1], join="inner")).sum())


def _track_source_labels(glyphs: Glyphs, file: Path) -> int:
    """Store the source's labels in `file`, and count those that differ from the stored ones.

    Images are matched by their pixels, since renaming a class directory also changes their ids.
    """
    labels = glyphs.labelled.decided["source_label"]
    current = pd.DataFrame({"pixels": glyphs.packed.fingerprints, "label": labels})
    changed_count = 0
    with suppress(OSError, ValueError):
        previous = pd.read_parquet(file)
        matched_count = _count_shared(previous, current, ["pixels"])
        changed_count = matched_count - _count_shared(previous, current, ["pixels", "label"])
    with replace_atomic(file) as temporary_path:
        current.to_parquet(temporary_path)
    return changed_count


def _describe_differences(previous: State, current: State, glyphs: Glyphs) -> Iterator[str]:
    if changed_count := current["changed_labels"]:
        subject = format_count(changed_count, "image has", "images have")
        yield f"{subject} another label in the source."
    for key, subject in ("images", "The number of images"), ("decided", "Labels that you decided"):
        if previous[key] != current[key]:
            yield f"{subject} went from {previous[key]:,} to {current[key]:,}."
    for subject, newer, older in (
        ("New classes", current, previous),
        ("Classes that are gone", previous, current),
    ):
        older_classes = set(older["classes"])
        if older_classes and (
            names := [name for name in newer["classes"] if name not in older_classes]
        ):
            yield f"{subject}: {format_list(names, 8)}."
    for name, error in current["errors"].items():
        if previous["errors"].get(name, error) != error:
            yield f"{name} went from {previous['errors'][name]} to {error}."
    if previous["suspects"] is not None and current["suspects"] is not None:
        if new_ids := sorted(
            current["suspects"][key]
            for key in current["suspects"].keys() - previous["suspects"].keys()
        ):
            subject = format_count(len(new_ids), "suspect is", "suspects are")
            yield f"{subject} new: {format_list(new_ids, 3)}."
        removed_keys = set(previous["suspects"]) - set(current["suspects"])
        decided_keys = removed_keys.intersection(
            _index_by_content(glyphs, get_decided_rows(glyphs))
        )
        for ids, outcome in (
            (decided_keys, "settled"),
            (removed_keys - decided_keys, "undecided but no longer listed"),
        ):
            if ids:
                subject = format_count(len(ids), "earlier suspect is", "earlier suspects are")
                yield f"{subject} {outcome}."


def describe_changes(
    dataset_results: Sequence[DatasetResult], state_path: Path
) -> dict[str, list[str]]:
    """Return change messages by data set. A rerun on unchanged data repeats the last ones."""
    history: dict[str, dict[str, State]] = {}
    with suppress(OSError, ValueError):  # without a stored state, no change is reported
        stored = json.loads(state_path.read_text("utf-8"))
        history = stored["sets"] if stored.get("format") == _FORMAT_VERSION else {}
    states = {
        dataset_result.name: _build_state(dataset_result) for dataset_result in dataset_results
    }
    is_same = all(
        history[name]["now"]["data"] == current["data"]
        for name, current in states.items()
        if name in history
    )
    glyphs = {dataset_result.name: dataset_result.glyphs for dataset_result in dataset_results}
    for name, current in states.items():
        labels_file = state_path.with_name(f"{state_path.stem}.{name}.parquet")
        current["changed_labels"] = _track_source_labels(glyphs[name], labels_file)
        if is_same and name in history:
            current["changed_labels"] = history[name]["now"]["changed_labels"]
        previous = history.get(name, {}).get("before" if is_same else "now")
        history[name] = {"now": current} | ({"before": previous} if previous else {})
    with open_atomic(state_path) as file:
        json.dump({"format": _FORMAT_VERSION, "sets": history}, file)
    return {
        name: list(_describe_differences(history[name]["before"], current, glyphs[name]))
        if "before" in history[name]
        else []
        for name, current in states.items()
    }
