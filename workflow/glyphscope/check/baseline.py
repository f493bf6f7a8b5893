"""Read and write baselines, and compare a dataset with one by image content."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from glyphscope.check.limits import Limits
from glyphscope.check.results import CheckResult, Status, evaluate_count
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.load import load
from glyphscope.dataset.store import compute_digests
from glyphscope.errors import InputError
from glyphscope.io.entries import check_outside_sources
from glyphscope.io.names import infer_split, infer_split_from_id, parse_split_name
from glyphscope.io.text_parsing import find_delimiter, normalise_column_name
from glyphscope.tables import unescape_cell, write_table
from glyphscope.utils.atomic import replace_atomic

BASELINE_COLUMNS = ["id", "label", "split", "hash"]
_REQUIRED_MANIFEST_COLUMNS = {"path", "label", "split", "row", "id", "source_label", "source"}
_ROW_INDEX_PATTERN = r":[0-9]+$"  # ends the id of an array's row or a page's box
# Images are paired on each list of columns in turn, so that equal images keep their identity.
_CONTENT_KEYS = [
    ["hash", "label", "split", "id"],
    ["hash", "label", "split"],
    ["hash", "id"],
    ["hash", "split"],
    ["hash", "label"],
    ["hash"],
]


def tabulate_images(glyphs: Glyphs) -> pd.DataFrame:
    """Return the `BASELINE_COLUMNS` of each image. One in no split has the split ""."""
    images = glyphs.labelled.patterns.rename(columns={"part": "split"})
    images = images.assign(hash=compute_digests(glyphs.store)[glyphs.rows])
    return images[BASELINE_COLUMNS].astype(str).reset_index(drop=True)


def validate_baseline_output(path: Path, data_path: Path) -> None:
    """Raise InputError if writing `path` would alter the data or replace another kind of file."""
    try:
        check_outside_sources(path, [data_path])
    except InputError:
        raise InputError(
            f"--write-baseline: {path} is inside {data_path}, where it would be read as a table "
            "of labels; specify a path outside the data"
        ) from None
    if path.exists():
        with path.open("rb") as file:
            header = file.readline().strip()
        if header not in (b"", ",".join(BASELINE_COLUMNS).encode()):
            raise InputError(
                f"--write-baseline: {path} exists and was not written by --write-baseline; "
                "specify another path"
            )


def write_baseline(images: pd.DataFrame, path: Path) -> None:
    with replace_atomic(path) as temporary_path:
        write_table(images, temporary_path)


def _read_text_cells(path: Path) -> pd.DataFrame:
    """Read `path` as text, also after a spreadsheet has changed its delimiter or header."""
    with path.open(encoding="utf-8-sig") as file:
        delimiter, _ = find_delimiter([file.readline()], "\t;,")
    table = pd.read_csv(
        path, sep=delimiter, dtype=str, na_filter=False, skipinitialspace=True, index_col=False
    )
    table = table.rename(columns=normalise_column_name).map(unescape_cell)
    table = table[table.ne("").any(axis=1)].reset_index(drop=True)
    if "hash" in table:
        table["hash"] = table["hash"].mask(table["hash"] == "")
    return table


def read_baseline(path: Path) -> pd.DataFrame:
    """Read a file from `write_baseline`, or an export's manifest of any version."""
    if not path.is_file():
        raise InputError(f"--baseline: {path} is not a file; expected a CSV file")
    error_prefix = f"--baseline: {path} is not an export's manifest.csv or a --write-baseline file"
    try:
        table = _read_text_cells(path)
    except ValueError as error:  # includes pandas's parser errors and UnicodeDecodeError
        raise InputError(f"{error_prefix} ({' '.join(str(error).split())})") from None
    if not set(BASELINE_COLUMNS).issubset(table) and not _REQUIRED_MANIFEST_COLUMNS.issubset(table):
        raise InputError(f"{error_prefix}; its columns are {', '.join(table)[:80]}")
    if table.empty:
        raise InputError(f"--baseline: {path} lists no images")
    splits = {name: parse_split_name(name) for name in table["split"].unique()}
    if unknown_names := [name for name, split in splits.items() if name and not split]:
        raise InputError(
            f"--baseline: {path} has the split {unknown_names[0]!r}; "
            "expected train, validation or test"
        )
    return table.assign(split=table["split"].map(splits))


@dataclass(frozen=True)
class Comparison:
    """The pairing of a dataset's images with a baseline's."""

    role: str  # what the dataset is to the baseline: "dataset", "export" or "source"
    matched: pd.DataFrame  # the image's columns, and the baseline's with the prefix `old_`
    added: pd.DataFrame
    removed: pd.DataFrame
    notes: list[str]

    @property
    def relabelled(self) -> pd.DataFrame:
        pairs = self.matched
        is_changed = pairs["label"].ne(pairs["old_label"]) & pairs["old_label"].ne("")
        is_changed &= pairs["label"].ne(pairs["old_corrected_label"])
        return pairs.loc[is_changed, ["id", "old_id", "label", "old_label"]]

    @property
    def moved(self) -> pd.DataFrame:
        """The images whose split changed. As in an export, no split is equivalent to train."""
        pairs = self.matched.dropna(subset="old_split")[["id", "old_id", "split", "old_split"]]
        pairs = pairs.replace({"split": {"": "train"}, "old_split": {"": "train"}})
        return pairs[pairs["split"] != pairs["old_split"]]

    @property
    def renamed_count(self) -> int:
        return int((self.matched["id"] != self.matched["old_id"]).sum())

    @property
    def edited_count(self) -> int:
        pairs = self.matched.dropna(subset="old_hash")
        return int((pairs["hash"] != pairs["old_hash"]).sum())

    @property
    def distance(self) -> tuple[int, int]:
        """The count of all differences, and that without renames, which breaks a tie."""
        change_count = sum(map(len, [self.added, self.removed, self.relabelled, self.moved]))
        return change_count + self.renamed_count, change_count


def _pair_rows(left: pd.DataFrame, right: pd.DataFrame) -> pd.Series:
    """Pair rows with equal values one to one. Return `right`'s index, indexed by `left`'s."""
    columns = list(left)
    left, right = (
        table.assign(occurrence=table.groupby(columns).cumcount()).reset_index(names="index")
        for table in (left.dropna(), right.dropna())
    )
    pairs = left.merge(right, on=[*columns, "occurrence"])
    return pd.Series(pairs["index_y"].to_numpy(), pairs["index_x"].to_numpy())


def _is_in(values: pd.Series, other_values: pd.Series) -> pd.Series:
    """Return `values.isin(other_values)`, without pandas's slow path for Arrow strings."""
    return values.astype(object).isin(other_values.to_numpy(object))


def _get_unique_file_names(ids: pd.Series) -> pd.Series:
    names = ids.str.replace(r"^.*/", "", regex=True)
    return names.mask(names.duplicated(keep=False))


def _compare_images(
    images: pd.DataFrame, baseline: pd.DataFrame, role: str, notes: list[str]
) -> Comparison:
    """Pair `images` with `baseline` by content, and the remainder by name.

    `baseline` has the `BASELINE_COLUMNS`, in which an unknown hash or split is missing, and
    `corrected_label`, which is accepted as well as `label`. The absence of a row is a removal
    only where `is_required` is True.
    """
    baseline = baseline.astype(dict.fromkeys(BASELINE_COLUMNS, str))
    if not _is_in(baseline["hash"], images["hash"]).any():  # all were converted, as by an export
        baseline["hash"] = pd.Series(index=baseline.index, dtype=str)
    has_hash = baseline["hash"].notna()
    # A row index identifies no image once its content is known to differ.
    is_named = ~(baseline["id"].str.contains(_ROW_INDEX_PATTERN) & has_hash)
    current = images.assign(path=images["id"], file_name=_get_unique_file_names(images["id"]))
    previous = baseline.assign(
        path=baseline["id"].where(is_named),
        file_name=_get_unique_file_names(baseline["id"]).mask(has_hash),
    )
    baseline_indices = pd.Series(-1, images.index)
    for columns in [*_CONTENT_KEYS, ["path"], ["file_name"]]:
        if current.empty or previous.empty:
            break
        pairs = _pair_rows(current[columns], previous[columns])
        baseline_indices[pairs.index] = pairs
        current = current.drop(pairs.index)
        previous = previous.drop(pairs.to_numpy())
    baseline_indices = baseline_indices[baseline_indices >= 0]
    old_rows = baseline.loc[baseline_indices].set_axis(baseline_indices.index)
    matched = images.join(old_rows.add_prefix("old_"), how="inner")
    if name_match_count := int(matched["old_hash"].isna().sum()):
        notes = [
            *notes,
            f"The baseline has no usable hash for {name_match_count:,} of the images, "
            "which were matched by name; --write-baseline records all hashes.",
        ]
    return Comparison(role, matched, current, previous[previous["is_required"]], notes)


def _hash_images(path: Path) -> dict[str, str]:
    """Return the hash of each image in `path` by its id, or {} if it cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            glyphs = load(path, labels=False, infer_groups=False)
    except (InputError, OSError):
        return {}  # the comparison reports the images that have no hash
    return dict(zip(glyphs.labelled.decided["id"], compute_digests(glyphs.store), strict=True))


def _resolve_hashes(
    manifest: pd.DataFrame, directory: Path, images: pd.DataFrame, data_path: Path
) -> tuple[pd.Series, pd.Series]:
    """Return the hash of each row's exported image, and that of its source image.

    A manifest has the source's hashes, or none in version 1. An export may convert its images, so
    those in `directory` are hashed if the manifest's hashes leave any of them unmatched.
    """
    hashes = manifest.reindex(columns=["hash"])["hash"].astype(str)
    is_exported = manifest["path"] != ""
    is_data = directory.resolve() == data_path.resolve()
    exported_hashes = {}
    if is_data:
        if "hash" not in manifest:
            exported_hashes = dict(zip(images["id"], images["hash"], strict=True))
    elif not _is_in(hashes[is_exported], images["hash"]).all():
        files = manifest["path"][is_exported].str.replace(":.*", "", regex=True).unique()
        if any((directory / file).is_file() for file in files):
            exported_hashes = _hash_images(directory)
    export_hashes = manifest["path"].map(exported_hashes).astype(str).fillna(hashes)
    source_path = Path(manifest["source"].iloc[0])
    if is_data and export_hashes[is_exported].isna().any() and source_path.is_absolute():
        # A file that has left its path in a version 1 export can be hashed only in the source.
        export_hashes = export_hashes.fillna(manifest["id"].map(_hash_images(source_path)))
    return export_hashes, hashes.fillna(export_hashes)


def _infer_splits(ids: pd.Series) -> pd.Series:
    """Return the split that each id's directory, or its array's name, declares."""
    has_index = ids.str.contains(_ROW_INDEX_PATTERN)
    prefixes = ids.str.replace(_ROW_INDEX_PATTERN, "", regex=True)
    prefixes = prefixes.where(has_index, ids.str.replace(r"[^/]*$", "", regex=True))
    splits = {
        prefix: (infer_split_from_id if prefix.endswith("/") else infer_split)(prefix)
        for prefix in prefixes.unique()
    }
    return prefixes.map(splits)


def _compare_as_source(images: pd.DataFrame, manifest: pd.DataFrame) -> Comparison:
    """Compare `images` with the source of an export, as its `manifest` describes that source."""
    notes = []
    if (_infer_splits(images["id"]) == images["split"]).all():
        splits = _infer_splits(manifest["id"])
    else:
        splits = manifest["split"].mask(manifest["split"] == "")
        notes.append(
            "A manifest does not record the splits that a source declares in a table, so they "
            "were compared with the export's; --write-baseline records them."
        )
    baseline = manifest.assign(
        label=manifest["source_label"],
        corrected_label=manifest["label"],
        split=splits,
        is_required=(manifest["label"] != "") & (manifest["source_label"] != ""),
    )
    return _compare_images(images, baseline, "source", notes)


def _compare_with_manifest(
    images: pd.DataFrame, manifest: pd.DataFrame, directory: Path, data_path: Path
) -> Comparison:
    """Compare `images` with the export and with its source, and return the closer comparison."""
    manifest = manifest[manifest["row"] != ""]
    export_hashes, source_hashes = _resolve_hashes(manifest, directory, images, data_path)
    exported = manifest.assign(
        id=manifest["path"], hash=export_hashes, corrected_label=manifest["label"], is_required=True
    )[manifest["path"] != ""]
    if directory.resolve() == data_path.resolve():
        note = (
            "The baseline is the data's own manifest, so changes to that file are not detected; "
            "use an earlier copy of it."
        )
        return _compare_images(images, exported, "export", [note])
    comparisons = [
        _compare_images(images, exported, "export", []),
        _compare_as_source(images, manifest.assign(hash=source_hashes)),
    ]
    return min(comparisons, key=lambda comparison: comparison.distance)


def compare_with_baseline(
    images: pd.DataFrame, baseline: pd.DataFrame, baseline_path: Path, data_path: Path
) -> Comparison:
    """Pair the images of a dataset with those of a baseline.

    Args:
        images: The result of `tabulate_images` for the dataset at `data_path`.
        baseline: The result of `read_baseline` for `baseline_path`.

    Raises:
        InputError: If they have no image in common.
    """
    if "path" in baseline:
        comparison = _compare_with_manifest(images, baseline, baseline_path.parent, data_path)
    else:
        baseline = baseline.assign(corrected_label=baseline["label"], is_required=True)
        comparison = _compare_images(images, baseline, "dataset", [])
    if comparison.matched.empty:
        raise InputError(
            f"--baseline: no image of {baseline_path} is in {data_path}; "
            "expected a baseline of the same dataset"
        )
    return comparison


def check_changes(comparison: Comparison, limits: Limits) -> Iterator[CheckResult]:
    """Check the changes against `limits`.

    A removed image without a hash may be one of the added images under another name. A check that
    such pairs could fail is not possible.
    """
    added = comparison.added[["id", "label", "split"]]
    removed = comparison.removed
    matched_count = len(comparison.matched)
    baseline_count = matched_count + len(removed)
    yield evaluate_count("added", "added", limits["added"], added, baseline_count)
    yield evaluate_count(
        "removed", "removed", limits["removed"], removed[["id", "label"]], baseline_count
    )
    unhashed = removed[removed["hash"].isna()]
    unidentified_count = min(len(unhashed), len(added))
    unidentified_test_count = min(
        int((unhashed["split"] != "test").sum()), int((added["split"] == "test").sum())
    )
    moved = comparison.moved
    for check_id, changes, possible_count in (
        ("relabelled", comparison.relabelled, unidentified_count),
        ("moved", moved, unidentified_count),
        ("moved_into_test", moved[moved["split"] == "test"], unidentified_test_count),
    ):
        limit = limits[check_id]
        result = evaluate_count(check_id, check_id.replace("_", " "), limit, changes, matched_count)
        max_count = limit.get_max_count(matched_count) or 0
        if result.status is Status.PASSED and len(changes) + possible_count > max_count:
            reason = f"{possible_count:,} added images may be removed ones, which have no hash"
            result = replace(result, status=Status.NOT_POSSIBLE, reason=reason)
        yield result
