"""Bind a study's typed corrections to the images that they were first applied to.

Remembered corrections get the hash in their own file. The file that the config names is the
user's, so its hashes are stored beside them, in `NAME.bindings`.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from glyphscope.io.corrections import (
    Decision,
    bind_decisions,
    format_decisions_csv,
    normalise_nfc,
    read_decisions,
)
from glyphscope.steps import paths
from glyphscope.steps.corrections_store import get_remembered_file
from glyphscope.utils.atomic import open_atomic

Binder = Callable[[list[Decision]], list[Decision]]


def get_bindings_file(study_directory: Path, name: str) -> Path:
    return get_remembered_file(study_directory, name).with_suffix(".bindings")


def inherit_hashes(decisions: Sequence[Decision], bound_file: Path) -> list[Decision]:
    """Give each decision without a hash that of the same line in `bound_file`, if it exists."""
    bound = read_decisions(bound_file) if bound_file.exists() else []
    hashes = {decision[:4]: decision.hash for decision in bound}
    return [
        decision._replace(hash=decision.hash or hashes.get(decision[:4], ""))
        for decision in decisions
    ]


def read_bound_decisions(study_directory: Path, name: str, file: Path) -> list[Decision]:
    """Read the set's remembered file, or the file that its config names."""
    if file == get_remembered_file(study_directory, name):
        return read_decisions(file)
    return inherit_hashes(read_decisions(file), get_bindings_file(study_directory, name))


def compute_unbound_digest(file: Path) -> str:
    """Digest the decisions without their hashes, so that binding them reruns no job."""
    unbound = [decision._replace(hash="") for decision in read_decisions(file)]
    return hashlib.sha256(json.dumps(unbound).encode()).hexdigest()[:16]


def _update_bindings(study_directory: Path, name: str, files: Sequence[Path], bind: Binder) -> None:
    for file in files:
        decisions = read_bound_decisions(study_directory, name, file)
        if (bound := bind(decisions)) != decisions:
            is_remembered = file == get_remembered_file(study_directory, name)
            with open_atomic(
                file if is_remembered else get_bindings_file(study_directory, name)
            ) as output:
                output.write(format_decisions_csv(bound))


def save_bindings(
    study_directory: Path,
    name: str,
    files: Sequence[Path],
    ids: Sequence[str],
    hashes: Sequence[str],
) -> None:
    """Bind the unbound decisions of `files`, which were just applied to these images."""
    _update_bindings(
        study_directory, name, files, lambda decisions: bind_decisions(decisions, ids, hashes)
    )


def migrate_version_1(study_directory: Path, name: str, files: Sequence[Path]) -> None:
    """Bind corrections from before the `hash` column to the images in the study's old cache.

    The source may have changed since they were applied, so this must precede `ingest`.
    """
    summary, table, images = (
        study_directory / paths.GLYPHS[key].format(name=name)
        for key in ("summary", "decided", "images")
    )
    if not all(file.exists() for file in (summary, table, images)):
        return
    is_version_1 = "correction_warnings" not in json.loads(summary.read_text("utf-8"))
    if not is_version_1 or images.stat().st_mtime > table.stat().st_mtime:
        return
    from glyphscope.dataset.store import ImageStore, compute_content_hashes

    try:
        hashes = compute_content_hashes(ImageStore(images))
    except ValueError:  # a store in another format; `label` then binds to the source as it is
        return
    label_records = pd.read_parquet(table)
    actions = dict(
        zip(map(normalise_nfc, label_records["id"]), label_records["correction"], strict=True)
    )

    def bind_applied(decisions: list[Decision]) -> list[Decision]:
        # An id that the old cache has no correction for was typed since, for today's source.
        bound = bind_decisions(decisions, label_records["id"].tolist(), hashes)
        undone_ids = {decision.id for decision in decisions if decision.action == "undo"}
        return [
            after if actions.get(before.id) or before.id in undone_ids else before
            for before, after in zip(decisions, bound, strict=True)
        ]

    _update_bindings(study_directory, name, files, bind_applied)
