"""Seeded training and test samples with a fixed number of images per class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glyphscope.dataset.glyphs import Glyphs, get_split_blocks, permute_units
from glyphscope.errors import NotPossible
from glyphscope.model_selection.stratify import UNASSIGNED, draw_keys, split_groups
from glyphscope.utils.partitions import select_representatives

MAX_CLASS_COUNT = 100  # the cost of one-versus-one classifiers is quadratic in the class count
_MIN_CLASS_SIZE = 6  # images; heuristic


class SampleSplit(NamedTuple):
    train: np.ndarray  # image indices
    test: np.ndarray
    fold_order: np.ndarray  # modulo the fold count, the fold of each training image


def select_largest_classes(glyphs: Glyphs) -> np.ndarray:
    """Return the sorted codes of the largest classes that have enough images to split."""
    counts = np.bincount(glyphs.label_codes)
    largest_codes = np.argsort(-counts, kind="stable")[:MAX_CLASS_COUNT]
    classes = np.sort(largest_codes[counts[largest_codes] >= _MIN_CLASS_SIZE])
    if len(classes) < 2:
        raise NotPossible(f"it takes two classes with at least {_MIN_CLASS_SIZE} patterns each")
    return classes


def make_random_split(
    glyphs: Glyphs, train_size: int, test_size: int, seed: int = 0, tuning_rows: Sequence[int] = ()
) -> SampleSplit:
    """Return a random split with `train_size` and `test_size` images per class, as in the paper.

    A smaller class is split in the same proportion. No image of `tuning_rows` is tested.
    """
    order = np.random.default_rng(seed).permutation(len(glyphs))
    labels = glyphs.label_codes[order]
    train_parts = []
    test_parts = []
    for label in select_largest_classes(glyphs):
        members = order[labels == label]
        sample_size = min(len(members), train_size + test_size)
        test_count = min(
            max(1, round(sample_size * test_size / (train_size + test_size))), sample_size - 1
        )
        test_members = members[~np.isin(members, tuning_rows)][:test_count]
        test_parts.append(test_members)
        train_parts.append(members[~np.isin(members, test_members)][: sample_size - test_count])
    train_indices = np.concatenate(train_parts)
    return SampleSplit(train_indices, np.concatenate(test_parts), np.arange(len(train_indices)))


def make_strict_split(
    glyphs: Glyphs, train_size: int, test_size: int, seed: int = 0, tuning_rows: Sequence[int] = ()
) -> SampleSplit:
    """Return a split with up to `train_size` and `test_size` images per class, without leaks.

    No group or duplicate cluster crosses the split, or any fold within the training set. No group
    or duplicate cluster of `tuning_rows` is tested.
    """
    rng = np.random.default_rng(seed)
    blocks = permute_units(get_split_blocks(glyphs.group_codes, glyphs.copies), rng)
    keys = draw_keys(blocks.max() + 1, rng)
    fractions = np.array([train_size, test_size]) / (train_size + test_size)
    tuning_indices = np.array(tuning_rows, int)
    fixed_splits = np.full(len(keys), UNASSIGNED)
    fixed_splits[blocks[tuning_indices]] = 0
    splits = split_groups(glyphs.label_codes, blocks, keys, fractions, fixed_splits=fixed_splits)
    is_test = splits == 1
    order = rng.permutation(len(glyphs))
    classes = select_largest_classes(glyphs)

    def take_per_class(pool: np.ndarray, max_count: int) -> np.ndarray:
        labels = glyphs.label_codes[pool]
        return np.concatenate([pool[labels == label][:max_count] for label in classes])

    # Each cluster is used for training in one block only, so that no inner folds share it.
    is_trainable = ~is_test & (
        blocks == blocks[select_representatives(glyphs.copies, ~is_test, blocks)]
    )
    train_indices = take_per_class(order[is_trainable[order]], train_size)
    seen_clusters = glyphs.copies[np.concatenate([train_indices, tuning_indices])]
    is_unseen = is_test & ~np.isin(glyphs.copies, seen_clusters)
    test_indices = take_per_class(order[is_unseen[order]], test_size)
    units, ranks = np.unique(blocks[train_indices], return_inverse=True)
    if len(units) < 2 or len(test_indices) == 0:
        raise NotPossible("there are too few groups or distinct images to keep them apart")
    return SampleSplit(train_indices, test_indices, ranks)


def make_predefined_split(glyphs: Glyphs, train_size: int | None = None) -> SampleSplit:
    """Return the data set's test part, and up to `train_size` train-part images per class."""
    if glyphs.parts is None or not {"train", "test"} <= set(glyphs.parts):
        raise NotPossible("the SVM on the whole set needs train and test parts")
    order = np.random.default_rng(0).permutation(np.flatnonzero(glyphs.parts == "train"))
    labels = glyphs.label_codes[order]
    train_indices = np.concatenate(
        [order[labels == label][:train_size] for label in np.unique(labels)]
    )
    test_indices = np.flatnonzero(glyphs.parts == "test")
    return SampleSplit(train_indices, test_indices, np.arange(len(train_indices)))


def select_tuning_sample(split: SampleSplit) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the fold order of every second fold unit of `split.train`.

    Cross-validation needs two units, so both are returned if there are only two.
    """
    step = 2 if split.fold_order.max() > 1 else 1
    is_selected = split.fold_order % step == 0
    return split.train[is_selected], split.fold_order[is_selected] // step
