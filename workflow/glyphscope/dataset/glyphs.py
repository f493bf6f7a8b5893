"""The dataset type, its sampling units, and the selection of its rows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from glyphscope.dataset.families import select_families
from glyphscope.dataset.records import DatasetMetadata, IngestMetadata, LabelCodes, LabelTable
from glyphscope.duplicates.records import DuplicateClusters, filter_by_context, list_duplicate_pairs
from glyphscope.io.names import make_natural_sort_key
from glyphscope.preprocessing.records import NormalisationParams, PackedImages
from glyphscope.utils.partitions import find_first_occurrence, make_dense_codes

if TYPE_CHECKING:
    from glyphscope.dataset.store import ImageStore
    from glyphscope.io.hashing import Origin


RESAMPLING_BIN_COUNT = 400  # heuristic; the maximum number of bins that the bootstrap resamples


def encode_names(names: pd.Series) -> np.ndarray:
    """Return an integer code for each of `names`. Each empty name gets a unique negative code."""
    codes = names.mask(names == "").factorize()[0]
    return np.where(codes < 0, -1 - np.arange(len(codes)), codes)


def _count_code_pairs(
    first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted distinct pairs of two non-negative code arrays, and their counts."""
    base = int(second.max(initial=0)) + 1
    pairs, counts = np.unique(first.astype(np.int64) * base + second, return_counts=True)
    return pairs // base, pairs % base, counts


def get_sampling_units(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return each image's sampling unit, which confidence intervals treat as independent.

    `groups` has a code per image, negative if it is ungrouped. `copies` has a code per duplicate
    cluster. A cluster always lies in one unit. If it spans several groups it is assigned to one of
    them, since merging the groups could leave a single unit. If it spans most groups, or none, it
    is a separate unit.
    """
    is_grouped = groups >= 0
    cluster_count = int(copies.max(initial=0)) + 1
    pair_clusters, pair_groups, _ = _count_code_pairs(copies[is_grouped], groups[is_grouped])
    owner_groups = np.full(cluster_count, -1)
    np.maximum.at(owner_groups, pair_clusters, pair_groups)
    owner_groups[
        np.bincount(pair_clusters, minlength=cluster_count)
        > max(1, len(np.unique(pair_groups)) / 2)
    ] = -1
    return make_dense_codes(
        np.where(owner_groups[copies] >= 0, owner_groups[copies], -1 - copies.astype(np.int64))
    )


def get_split_blocks(groups: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Return each image's block, the unit that a splitter assigns.

    A group always lies in one block, so some duplicates may span blocks. A group that consists
    mostly of duplicates of another group shares that group's block.
    """
    units = get_sampling_units(groups, copies)
    is_grouped = groups >= 0
    pair_groups, pair_units, counts = _count_code_pairs(groups[is_grouped], units[is_grouped])
    group_sizes = np.bincount(groups[is_grouped])
    group_blocks = len(units) + np.arange(len(group_sizes))
    is_majority = 2 * counts > group_sizes[pair_groups]
    group_blocks[pair_groups[is_majority]] = pair_units[is_majority]
    units[is_grouped] = group_blocks[groups[is_grouped]]
    return make_dense_codes(units)


def permute_units(units: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rank of each image's unit in a random permutation of `units`."""
    ranks: np.ndarray = rng.permutation(units.max() + 1)[units]
    return ranks


@dataclass(frozen=True, repr=False, eq=False)
class Glyphs:
    """A dataset of N glyph images in input order, as returned by `glyphscope.load`.

    Attributes:
        images: N x height x width uint8, with high foreground. They keep the input size if all
            images share one of up to 48 x 48 pixels, and are otherwise `size` x `size` crops.
        bits: N x (size² / 8) uint8, in the layout of `numpy.packbits`.
        ids: N strings that identify each image's file or row.
        labels, groups, parts: N strings each, or None if the dataset has none. A dataset loaded
            with `like` retains its unlabelled images, whose label is "".
        classes: The distinct labels, in natural sort order.
        ink: The polarity of the input's foreground, "light" or "dark".
        skipped: The id and reason of each file or row that yielded no image.
        copies: N indices: the first image of each image's duplicate cluster, computed on first
            access. Duplicates may be re-encoded, resized, shifted, zoomed, rotated or sheared.
            In an augmented dataset, all detected versions of one source form a cluster.
        resaved: N indices: the first image that is equal, re-encoded or resized, in the same
            pose. This partition refines `copies`.
        identical: N indices: the first image with equal pixels.
        copy_pairs: A DataFrame of the pairs that define `copies`: `pattern`, the earlier
            `other_pattern`, and their similarity `likeness`, at most 1.

    Example:
        >>> import numpy as np
        >>> import glyphscope
        >>> images = np.zeros((4, 28, 28), np.uint8)
        >>> images[:2, 4:24, 13:15] = images[2:, 13:15, 4:24] = 255
        >>> glyphs = glyphscope.load(images, ["1", "1", "-", "-"])
        >>> glyphs.images[glyphs.labels == "1"].shape
        (2, 28, 28)
        >>> glyphs.identical.tolist()
        [0, 0, 2, 2]
    """

    ingest_metadata: IngestMetadata
    packed: PackedImages
    labelled: LabelTable
    # Takes an optional thread count, and caches its result.
    find_copies: Callable[..., DuplicateClusters]
    store: "ImageStore"  # the decoded input images
    query_order: np.ndarray | None = None  # query indices, ordered for search efficiency
    origin: "Origin | None" = None  # set by `load`, so that an export can read the source again

    def __len__(self) -> int:
        return self.summary.images

    def __repr__(self) -> str:
        counts = f"{len(self):,} images, {len(self.classes):,} classes"
        return f"<Glyphs: {counts}, {self.summary.groups:,} groups>"

    def _select_retained(self, values: np.ndarray) -> np.ndarray:
        """Return the rows of `values`, an array over the input, that this dataset retains."""
        return values if len(values) == len(self) else values[self.rows]

    def _decode_column(self, column: str) -> np.ndarray | None:
        """Return the strings of `column`, or None if all are empty."""
        values = self.labelled.patterns[column]
        names = values.cat.categories.to_numpy(str)
        return names[values.cat.codes.to_numpy()] if any(names) else None

    @property
    def images(self) -> np.ndarray:
        return self._select_retained(self.packed.grey)

    @cached_property
    def bits(self) -> np.ndarray:
        return self._select_retained(self.packed.bits)

    @cached_property
    def ids(self) -> np.ndarray:
        return np.asarray(self.labelled.patterns["id"], object)

    @cached_property
    def labels(self) -> np.ndarray | None:
        return self._decode_column("label")

    @cached_property
    def groups(self) -> np.ndarray | None:
        return self._decode_column("group")

    @cached_property
    def parts(self) -> np.ndarray | None:
        return self._decode_column("part")

    @property
    def classes(self) -> list[str]:
        return self.summary.classes

    @property
    def ink(self) -> str:
        return self.recipe.ink

    @property
    def skipped(self) -> list[tuple[str, str]]:
        return list(self.labelled.skipped.itertuples(index=False, name=None))

    @cached_property
    def input_copies(self) -> DuplicateClusters:
        """The duplicates among all input rows, after filtering by labels and pages."""
        duplicates = self.find_copies()
        if not len(duplicates.pairs):
            return duplicates

        labels, pages = np.full((2, len(duplicates.clusters)), -1)
        labels[self.rows] = self.label_codes
        pages[self.rows] = get_page_codes(self.labelled)
        identical = find_first_occurrence(self.packed.fingerprints)
        return filter_by_context(duplicates, identical, labels, self.classes, pages)

    @cached_property
    def families(self) -> np.ndarray | None:
        return select_families(self.find_copies(), self.labelled.codes)

    @cached_property
    def copies(self) -> np.ndarray:
        if self.families is not None:
            return find_first_occurrence(self.families)
        return find_first_occurrence(self.input_copies.clusters[self.rows])

    @cached_property
    def resaved(self) -> np.ndarray:
        return find_first_occurrence(self.input_copies.resaved[self.rows])

    @property
    def identical(self) -> np.ndarray:
        return self.labelled.codes.identical

    @cached_property
    def copy_pairs(self) -> pd.DataFrame:
        parts = self.labelled.patterns["part"].cat.codes.to_numpy()
        return list_duplicate_pairs(self.input_copies, self.packed.fingerprints, self.rows, parts)

    # The members below are for analyses, in which a pattern is the index of a retained image.

    @property
    def summary(self) -> DatasetMetadata:
        return self.labelled.summary

    @property
    def digest(self) -> str:
        """A hash of the input's pixels and the current labels."""
        hasher = hashlib.sha256(self.packed.fingerprints.data)
        hasher.update(self.label_codes.tobytes() + "\0".join(self.classes).encode())
        return hasher.hexdigest()[:16]

    @property
    def recipe(self) -> NormalisationParams:
        return self.packed.recipe

    @property
    def size(self) -> int:
        return self.summary.size

    @property
    def rows(self) -> np.ndarray:
        return self.labelled.codes.rows

    @property
    def label_codes(self) -> np.ndarray:
        return self.labelled.codes.labels

    @property
    def group_codes(self) -> np.ndarray:
        return self.labelled.codes.groups

    @property
    def order(self) -> np.ndarray:
        return np.arange(len(self)) if self.query_order is None else self.query_order

    @cached_property
    def queries(self) -> np.ndarray:
        """The pattern of each row of a neighbor list; all patterns unless queries are sampled."""
        return np.sort(self.order)

    @cached_property
    def units(self) -> np.ndarray:
        return get_sampling_units(self.group_codes, self.copies)

    @cached_property
    def bins(self) -> np.ndarray:
        """Each query's bootstrap bin. Sampling units are assigned to bins at random."""
        units = make_dense_codes(self.units[self.queries])
        return permute_units(units, np.random.default_rng(0)) % RESAMPLING_BIN_COUNT

    def get_exclusion_keys(self, exclusion: str) -> list[np.ndarray]:
        """Return the code arrays on which a query excludes candidates.

        They hold its row if `exclusion` is "row", and otherwise its group and duplicate cluster.
        """
        return [np.arange(len(self))] if exclusion == "row" else [self.group_codes, self.copies]

    def permute_patterns(self, seed: int, exclusion: str = "row") -> np.ndarray:
        """Return the permutation whose prefixes are the prototype subsets.

        Unless `exclusion` is "row", the sampling units of a grouped dataset are contiguous in it.
        """
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self))
        if exclusion == "row" or not self.summary.groups:
            return order
        return order[np.argsort(permute_units(self.units, rng)[order], kind="stable")]

    def read_grey_images(self, patterns: np.ndarray) -> np.ndarray:
        """Return `images[patterns]`, reading only those rows from a study's cache."""
        images: np.ndarray = self.packed.grey[self.rows[patterns]]
        return images

    def unpack_bitmaps(self, patterns: np.ndarray | list[int]) -> np.ndarray:
        """Return the bits of `patterns` as a len(patterns) x size x size array of 0 and 1."""
        pixels = np.unpackbits(self.bits[patterns], axis=1, count=self.size**2)
        return pixels.reshape(-1, self.size, self.size)

    def names(self, patterns: np.ndarray) -> np.ndarray:
        """Return the label strings of `patterns`, with "" for an unlabelled one."""
        names: np.ndarray = np.array([*self.classes, ""], object)[self.label_codes[patterns]]
        return names

    def get_label(self, pattern: int) -> str:
        return self.classes[self.label_codes[pattern]]


def _to_natural_categorical(values: pd.Series) -> pd.Categorical:
    """Return `values` as a categorical whose categories are in natural sort order."""
    codes, names = pd.factorize(values)
    sorted_names = pd.Index(sorted(names, key=make_natural_sort_key), names.dtype)
    return pd.Categorical.from_codes(sorted_names.get_indexer(names)[codes], sorted_names)


def can_leave_groups_out(records: pd.DataFrame) -> bool:
    """Return True if some image is ungrouped or some class occurs in two groups.

    Otherwise, excluding a query's group would exclude its entire class.
    """
    if "" in records["group"].cat.categories:
        return True
    return not records[["label", "group"]].drop_duplicates()["label"].is_unique


def get_class_names(records: pd.DataFrame) -> list[str]:
    return [name for name in records["label"].cat.categories if name]


def select_records(input_records: pd.DataFrame, is_selected: np.ndarray) -> pd.DataFrame:
    """Return the rows `is_selected` of `input_records`, with categorical text columns."""
    records = input_records[["row", "id", "label", "group", "part"]]
    if not is_selected.all():
        records = records[is_selected].reset_index(drop=True)
    return records.assign(
        **{name: _to_natural_categorical(records[name]) for name in records.columns[2:]}
    )


def encode_records(records: pd.DataFrame, fingerprints: np.ndarray, use_groups: bool) -> LabelCodes:
    rows = records["row"].to_numpy()
    groups = -1 - np.arange(len(records))
    if use_groups and (has_group := (records["group"] != "").to_numpy()).any():
        groups[has_group] = records["group"][has_group].cat.remove_unused_categories().cat.codes
    labels = records["label"].cat.set_categories(get_class_names(records)).cat.codes
    columns = rows, labels, groups, find_first_occurrence(fingerprints[rows])
    return LabelCodes(*(np.asarray(values, np.int32) for values in columns))


def select_unlabelled(glyphs: Glyphs, include_unlabelled: bool) -> Glyphs:
    """Return `glyphs`, with its unlabelled rows only if `include_unlabelled` is True.

    If the rows change, label and group codes are recomputed and `query_order` is reset.
    """
    if glyphs.summary.keeps_unlabelled == include_unlabelled or not glyphs.summary.unlabelled:
        return glyphs
    label_table = glyphs.labelled
    is_selected = (label_table.decided["label"] != "").to_numpy(copy=True)
    is_selected[label_table.unlabelled] = include_unlabelled
    selected = select_rows(glyphs, label_table.decided, is_selected).labelled
    summary = replace(selected.summary, keeps_unlabelled=include_unlabelled)
    return replace(glyphs, labelled=replace(selected, summary=summary), query_order=None)


def select_rows(glyphs: Glyphs, records: pd.DataFrame, is_selected: np.ndarray) -> Glyphs:
    """Return the input rows `is_selected` of `glyphs`, with the labels of `records`."""
    label_table = glyphs.labelled
    selected_records = select_records(records, is_selected)
    codes = encode_records(
        selected_records, glyphs.packed.fingerprints, can_leave_groups_out(selected_records)
    )
    group_count = max(0, int(codes.groups.max()) + 1)
    summary = replace(
        label_table.summary,
        images=len(selected_records),
        groups=group_count,
        classes=get_class_names(selected_records),
    )
    labelled = LabelTable(
        codes, summary, selected_records, records, label_table.skipped, label_table.unlabelled
    )
    return replace(glyphs, labelled=labelled, query_order=None)


def get_page_codes(labelled: LabelTable) -> np.ndarray:
    """Return a code for each retained image's page, negative if it has no page."""
    return encode_names(labelled.decided["page"].iloc[labelled.codes.rows])
