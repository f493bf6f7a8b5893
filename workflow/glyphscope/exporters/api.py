"""The `export` function, which also implements `glyphscope export`."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs, select_unlabelled
from glyphscope.dataset.load import load
from glyphscope.dataset.pack import read_uncorrected_images
from glyphscope.dataset.store import compute_digests
from glyphscope.errors import InputError, NotPossible
from glyphscope.exporters import EXPORT_FORMATS
from glyphscope.exporters.images import ExportPlan, convert_for_loaders, read_original_batches
from glyphscope.exporters.writers import write_directories, write_npz, write_parquet
from glyphscope.io.entries import check_outside_sources
from glyphscope.io.hashing import Origin
from glyphscope.io.label_tables import (
    GIVEN_ORIGIN,
    MANIFEST_COLUMNS,
    MANIFEST_FILE_NAME,
    PREDICTED_ORIGIN,
    find_manifest,
)
from glyphscope.model_selection.clean_split import (
    CleanSplit,
    add_predicted_images,
    make_clean_split,
)
from glyphscope.model_selection.fractions import SPLITS, TRAIN, Fractions, parse_fractions
from glyphscope.model_selection.stratify import UNASSIGNED
from glyphscope.sections.splits.page import describe_sizes, describe_split
from glyphscope.tables import read_table, write_table
from glyphscope.utils.atomic import create_directory_atomic
from glyphscope.utils.memo import Memoizer, compute_uncached
from glyphscope.utils.parallel import resolve_thread_count

_WRITERS_BY_FORMAT = {"folders": write_directories, "parquet": write_parquet, "npz": write_npz}


def _hash_exported_images(directory: Path, paths: pd.Series) -> pd.Series:
    """Hash the images at `paths`, for a version 1 manifest: it has only ids, which may be stale."""
    try:
        exported = load(directory)
    except InputError as error:
        raise InputError(
            f"extend: {MANIFEST_FILE_NAME} has no `hash` column, and the exported images "
            f"cannot be read ({error})"
        ) from None
    ids = exported.labelled.decided["id"]
    return paths.map(dict(zip(ids, compute_digests(exported.store), strict=True)))


def _read_exported_rows(directory: Path) -> pd.DataFrame:
    manifest = read_table(find_manifest(directory))
    rows = manifest[manifest["split"] != ""]
    if unknown := sorted(set(rows["split"]) - set(SPLITS)):
        raise InputError(
            f"extend: {directory / MANIFEST_FILE_NAME} has the split {unknown[0]!r}; "
            f"expected {', '.join(SPLITS)}"
        )
    if "hash" not in rows:
        rows = rows.assign(hash=_hash_exported_images(directory, rows["path"]))
    return rows.assign(split=rows["split"].map(SPLITS.index))[["id", "hash", "split"]]


def match_previous_splits(directory: Path, ids: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return each image's split in the export at `directory`, or `UNASSIGNED`.

    Each exported image matches at most one image: by id and pixels, else by pixels (it was
    renamed), else by id (it was edited).
    """
    previous = _read_exported_rows(directory).astype({"id": object, "hash": object})
    images = pd.DataFrame({"id": ids, "hash": digests}, dtype=object)
    splits = np.full(len(images), UNASSIGNED)
    for columns in ["id", "hash"], ["hash"], ["id"]:
        left, right = (
            table.assign(occurrence=table.groupby(columns).cumcount()).reset_index(names="index")
            for table in (images, previous.dropna(subset=columns))
        )
        matches = left.merge(right, on=[*columns, "occurrence"], suffixes=("", "_previous"))
        splits[matches["index"]] = matches["split"]
        images = images.drop(matches["index"])
        previous = previous.drop(matches["index_previous"])
    if (splits == UNASSIGNED).all():
        raise InputError(
            f"extend: no image of {directory} is in this set; the set must contain the earlier "
            "images as well as the new ones"
        )
    return splits


@dataclass(frozen=True, repr=False)
class Export:
    """The result of `export`. Print it for a summary of the exported and excluded images.

    Attributes:
        manifest: The contents of manifest.csv, with one row per input image or skipped file.
        classes: The labels, in the order of the loaders' class indices.
        findings: Summary sentences, with the headline first.
    """

    manifest: pd.DataFrame
    classes: list[str]
    findings: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.findings)


@dataclass(frozen=True)
class ExportOptions:
    """The validated arguments of `export`."""

    format: str
    fractions: Fractions | None
    extend: Path | None
    drop_near_duplicates: bool
    predictions: pd.DataFrame | None = None  # the table `predictions`, to export its accepted rows
    memoize: Memoizer = compute_uncached  # holds the duplicate searches of a study's own split


def _make_export_plan(split: CleanSplit) -> ExportPlan:
    glyphs = split.glyphs
    records = glyphs.labelled.decided
    is_exported_class = split.counts.any(axis=0)
    codes = np.full(len(records), -1)
    codes[glyphs.rows] = (is_exported_class.cumsum() - 1)[glyphs.label_codes]
    return ExportPlan(
        ids=records["id"].to_numpy(object),
        splits=split.table["split"].to_numpy(object),
        codes=codes,
        groups=None if glyphs.groups is None else records["group"].to_numpy(object),
        classes=[glyphs.classes[code] for code in np.flatnonzero(is_exported_class)],
        value_range=glyphs.ingest_metadata.range,
        ranges=glyphs.recipe.ranges,
    )


def _build_manifest(
    split: CleanSplit,
    locations: dict[int, str],
    source: str,
    digests: np.ndarray,
    accepted: pd.DataFrame | None,
) -> pd.DataFrame:
    """Return one row per input image, followed by one per file that yielded no image."""
    label_data = split.glyphs.labelled
    summary = split.glyphs.summary
    paths = [locations.get(row, "") for row in range(len(split.table))]
    images = label_data.decided.assign(**split.table, path=paths, hash=digests, confidence=np.nan)
    images["label_origin"] = np.where(images["label"] == "", "", GIVEN_ORIGIN)
    if accepted is not None:
        images.loc[accepted.index, "label_origin"] = PREDICTED_ORIGIN
        images["confidence"] = accepted["confidence"].astype(float)
    skipped = label_data.skipped.iloc[: len(label_data.skipped) - summary.other_files]
    unread_files = skipped[~skipped["id"].isin(images["id"])]
    all_rows = pd.concat([images, unread_files], ignore_index=True).assign(source=source)
    numeric_columns = {"row": all_rows["row"].astype("Int64"), "confidence": all_rows["confidence"]}
    text_columns = all_rows[MANIFEST_COLUMNS].drop(columns=list(numeric_columns)).fillna("")
    manifest = text_columns.assign(**numeric_columns)[MANIFEST_COLUMNS]
    return manifest.assign(synthetic=True) if summary.synthetic else manifest


def _match_previous_export(
    glyphs: Glyphs, digests: np.ndarray, directory: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each input row's split in the export at `directory`, and a mask of train-only rows.

    A row is train-only if it shares a group or a cluster with a predicted image of that export.
    """
    splits = np.full(len(digests), UNASSIGNED)
    is_training_only = np.zeros(len(digests), bool)
    if directory is None:
        return splits, is_training_only
    glyphs = select_unlabelled(glyphs, include_unlabelled=True)
    # Labelled images come first, so that they win a match against an unlabelled duplicate.
    order = np.argsort(glyphs.label_codes < 0, kind="stable")
    rows = glyphs.rows[order]
    splits[rows] = match_previous_splits(directory, glyphs.ids[order], digests[rows])
    if (is_predicted := (glyphs.label_codes < 0) & (splits[glyphs.rows] == TRAIN)).any():
        for codes in glyphs.group_codes, glyphs.copies:
            is_training_only[glyphs.rows] |= np.isin(codes, codes[is_predicted])
    return splits, is_training_only


def _make_split(
    glyphs: Glyphs, digests: np.ndarray, options: ExportOptions, accepted: pd.DataFrame | None
) -> CleanSplit:
    previous_splits, is_training_only = _match_previous_export(glyphs, digests, options.extend)
    glyphs = select_unlabelled(glyphs, include_unlabelled=False)
    threads = resolve_thread_count(None)
    try:
        split = make_clean_split(
            glyphs,
            options.fractions,
            threads,
            drop_near_duplicates=options.drop_near_duplicates,
            previous_splits=previous_splits[glyphs.rows],
            digests=digests,
            is_training_only=is_training_only[glyphs.rows],
            memoize=options.memoize,
        )
    except NotPossible as reason:
        raise InputError(str(reason)) from None
    if accepted is None or accepted.empty:
        return replace(split, has_predictions=accepted is not None)
    return add_predicted_images(
        split,
        accepted["predicted"],
        previous_splits,
        threads,
        drop_near_duplicates=options.drop_near_duplicates,
    )


def _predict_unlabelled(glyphs: Glyphs) -> pd.DataFrame:
    """Return the table `predictions`, as `audit` computes it."""
    from glyphscope.sections.config import resolve_config
    from glyphscope.steps.memory_store import MemoryStore

    config, sections = resolve_config({"datasets": [{"name": "glyphs", "path": "."}]})
    store = MemoryStore(glyphs, "glyphs", config, resolve_thread_count(None))
    return store.compute_results([sections["label_next"]])["label_next"].tables["predictions"]


def _describe_predicted_images(manifest: pd.DataFrame) -> str:
    is_predicted = (manifest["label_origin"] == PREDICTED_ORIGIN) & (manifest["split"] != "")
    if not is_predicted.any():
        return "No image has a predicted label; the report says which predictions are accepted."
    return (
        f"Training images with a predicted label: {is_predicted.sum():,}; `label_origin` in "
        f"{MANIFEST_FILE_NAME} marks them. They were predicted from all given labels, those of "
        "val and test too, so for an unbiased score label a new random sample."
    )


def write_export(
    glyphs: Glyphs, origin: Origin, output_directory: Path, options: ExportOptions
) -> Export:
    """Write the splits, manifest.csv and classes.json to the empty `output_directory`."""
    if not glyphs.classes:
        raise InputError("no image has a label yet, so there is nothing to export")
    digests = compute_digests(glyphs.store)
    accepted = None
    if (predictions := options.predictions) is not None:
        accepted = predictions[predictions["accepted"].astype(bool)].set_index("row")
    split = _make_split(glyphs, digests, options, accepted)
    plan = _make_export_plan(split)
    is_exported = plan.splits != ""
    batches = read_original_batches(origin, plan.ids.tolist(), is_exported, glyphs.recipe.transpose)
    if options.format != "npz":  # it holds arrays, which no image loader decodes
        audited_images = read_uncorrected_images(glyphs, np.flatnonzero(is_exported))
        batches = convert_for_loaders(batches, audited_images, plan)
    write_result = _WRITERS_BY_FORMAT[options.format](batches, plan, output_directory)
    manifest = _build_manifest(split, write_result.locations, origin.name, digests, accepted)
    write_table(manifest, output_directory / MANIFEST_FILE_NAME)
    classes_json = json.dumps(write_result.classes, ensure_ascii=False)
    (output_directory / "classes.json").write_text(classes_json + "\n", "utf-8")
    findings = [
        f"Exported {describe_sizes(split)}.",
        *([] if accepted is None else [_describe_predicted_images(manifest)]),
        *describe_split(split),
        *sorted(plan.notes),
    ]
    findings += split.glyphs.summary.correction_warnings
    return Export(manifest, write_result.classes, findings)


def export(
    glyphs: Glyphs,
    folder: str | os.PathLike[str],
    format: str = "folders",
    split: str | Sequence[float] | None = None,
    *,
    extend: str | os.PathLike[str] | None = None,
    drop_near_duplicates: bool = False,
    with_predictions: bool = False,
) -> Export:
    """Write a dataset's original images, deduplicated, in splits without leakage.

    Args:
        glyphs: The result of `load`. Its source is read again, and must not have changed.
        folder: A new or empty output directory, which is created atomically.
        format: "folders", "parquet" or "npz".
        split: The proportions of train, val and test, as "80/10/10" or (80, 10, 10). By default
            the dataset's declared splits are repaired, and one without any gets 80/10/10.
        extend: The directory of an earlier export of this dataset. Its images keep their splits.
        drop_near_duplicates: Keep one image per label of each cluster in `glyphs.copies`. By
            default only the same image saved again under the same label is excluded.
        with_predictions: Add to train the unlabelled images whose prediction is accepted in
            `audit(glyphs).tables["predictions"]`. The manifest marks them as predicted.

    Returns:
        An `Export`, whose `manifest` has one row per input image or skipped file.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> import glyphscope
        >>> images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
        >>> glyphs = glyphscope.load(images, ["a", "b"] * 10)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     result = glyphscope.export(glyphs, directory, split="80/20")
        >>> result.classes, len(result.manifest)
        (['a', 'b'], 20)
    """
    if not isinstance(glyphs, Glyphs) or glyphs.origin is None:
        raise InputError("`export` takes what `load` gives; for a study, run `glyphscope export`")
    if format not in EXPORT_FORMATS:
        raise InputError(f"`format` must be one of {', '.join(EXPORT_FORMATS)}; got {format!r}")
    options = ExportOptions(
        format,
        None if split is None else parse_fractions(split),
        None if extend is None else Path(extend).expanduser(),
        drop_near_duplicates,
    )
    output_directory = Path(folder).expanduser()
    inputs = [glyphs.origin.source.path] if glyphs.origin.images is None else []
    check_outside_sources(output_directory, [*inputs, options.extend] if options.extend else inputs)
    with create_directory_atomic(output_directory) as temporary_directory:
        if with_predictions and glyphs.classes:
            options = replace(options, predictions=_predict_unlabelled(glyphs))
        return write_export(glyphs, glyphs.origin, temporary_directory, options)
