"""Run all checks on a loaded dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from glyphscope.check.baseline import (
    Comparison,
    check_changes,
    compare_with_baseline,
    tabulate_images,
    write_baseline,
)
from glyphscope.check.limits import Limits
from glyphscope.check.quality import check_images, check_input, check_leaks
from glyphscope.check.results import CheckReport, CheckResult
from glyphscope.dataset.glyphs import Glyphs


class Baseline(NamedTuple):
    path: Path
    table: pd.DataFrame  # from `read_baseline`


def _summarise_comparison(comparison: Comparison, path: Path) -> dict[str, Any]:
    return {
        "path": str(path),
        "role": comparison.role,
        "images": len(comparison.matched) + len(comparison.removed),
        "matched": len(comparison.matched),
        "renamed": comparison.renamed_count,
        "edited": comparison.edited_count,
    }


def _list_stale_manifest_paths(comparison: Comparison, glyphs: Glyphs) -> Sequence[str]:
    """Return the paths that an export's manifest lists for files that were moved or removed.

    The comparison reports those changes, so they are not counted again as unreadable files.
    """
    if comparison.role != "export":
        return []
    paths = {*comparison.matched["old_id"], *comparison.removed["id"]}
    return list(paths.difference(name for name, _ in glyphs.ingest_metadata.skipped))


def run_checks(
    glyphs: Glyphs,
    data_path: Path,
    limits: Limits,
    threads: int,
    baseline: Baseline | None = None,
    baseline_output: Path | None = None,
) -> CheckReport:
    """Check a dataset against `limits`.

    Args:
        glyphs: The dataset, loaded from `data_path`.
        limits: The result of `parse_limits`.
        threads: The thread count.
        baseline: The baseline to compare with, if any.
        baseline_output: The path of a new baseline. It is not written if a check against
            `baseline` fails, since a second run would then accept the change.
    """
    notes = [*glyphs.ingest_metadata.warnings, *glyphs.summary.correction_warnings]
    images = tabulate_images(glyphs) if baseline or baseline_output else None
    change_checks: list[CheckResult] = []
    baseline_summary = None
    stale_paths: Sequence[str] = []
    if baseline:
        comparison = compare_with_baseline(images, baseline.table, baseline.path, data_path)
        change_checks += check_changes(comparison, limits)
        baseline_summary = _summarise_comparison(comparison, baseline.path)
        stale_paths = _list_stale_manifest_paths(comparison, glyphs)
        notes += comparison.notes
    checks = [
        *check_leaks(glyphs, limits),
        *check_images(glyphs, limits, threads),
        *check_input(glyphs, limits, stale_paths),
        *change_checks,
    ]
    if baseline_output and any(check.is_failure for check in change_checks):
        notes.append(f"{baseline_output} was not written; omit --baseline to accept the changes.")
    elif baseline_output:
        write_baseline(images, baseline_output)
        notes.append(f"The baseline was written to {baseline_output}.")
    return CheckReport(
        str(data_path),
        len(glyphs),
        len(glyphs.classes),
        bool(glyphs.summary.synthetic),
        checks,
        notes,
        baseline_summary,
    )
