"""The group-stratified splitter.

Each group starts in the split that its key falls in, as in a hash split. Local search then moves
groups, those with a key nearest to a split's boundary first, until the class counts are within
bounds. The result is therefore stratified, and changes little when groups are added.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from glyphscope.dataset.glyphs import get_split_blocks
from glyphscope.utils.jit import jit_cached

UNASSIGNED = -1
# Chi-square loss of a class absent from a split. It justifies moving a few percent of images.
_ABSENT_CLASS_PENALTY = 10.0
# Both exceed any chi-square loss. A training image for every class has the highest priority.
_EMPTY_SPLIT_PENALTY = 1e8
_UNTRAINED_CLASS_PENALTY = 1e10
# Fraction of all images that may be used to put rare classes in every split; heuristic.
_RARE_CLASS_BUDGET = 0.01
# Swaps cost quadratic time. With more groups than this, single moves balance well enough.
_MAX_SWAP_GROUP_COUNT = 200
_MIN_LOSS_DECREASE = 1e-9  # above rounding error, so that the search terminates


class _Objective(NamedTuple):
    """Arrays of shape (split_count, class_count + 1). The last column counts all classes."""

    lower: np.ndarray
    upper: np.ndarray
    weights: np.ndarray  # of the squared distance from the bounds
    empty_penalties: np.ndarray


def _make_objective(
    class_sizes: np.ndarray, fractions: np.ndarray, tolerance: float, has_training_split: bool
) -> _Objective:
    targets = np.outer(fractions, class_sizes)
    margins = tolerance * class_sizes
    margins[-1] /= 2
    lower = np.minimum(np.floor(targets + 1e-6), np.ceil(targets - margins))
    upper = np.maximum(np.ceil(targets - 1e-6), np.floor(targets + margins))
    is_rare = (targets > 0) & (targets < 1)
    if is_rare.sum() <= max(_RARE_CLASS_BUDGET * class_sizes[-1], len(fractions)):
        lower[is_rare] = 1
    empty_penalties = np.where(lower > 0, _ABSENT_CLASS_PENALTY, 0.0)
    empty_penalties[fractions > 0, -1] = _EMPTY_SPLIT_PENALTY
    if has_training_split:
        empty_penalties[0, :-1] = _UNTRAINED_CLASS_PENALTY
    return _Objective(lower, upper, 1 / np.where(targets > 0, targets, 1), empty_penalties)


@jit_cached
def _move_group(
    group: int,
    target: int,
    splits: np.ndarray,
    counts: np.ndarray,
    members: tuple[np.ndarray, np.ndarray, np.ndarray],
    objective: np.ndarray,
    costs: np.ndarray,
) -> tuple[float, float]:
    """Update `splits` and `counts`. Return the change in the penalties and in the other loss."""
    offsets, columns, sizes = members
    penalty_change = 0.0
    loss_change = costs[group, target] - costs[group, splits[group]]
    for split, sign in (splits[group], -1), (target, 1):
        for index in range(offsets[group], offsets[group + 1]):
            column = columns[index]
            old_count = counts[split, column]
            new_count = old_count + sign * sizes[index]
            counts[split, column] = new_count
            lower = objective[0, split, column]
            upper = objective[1, split, column]
            old_excess = max(lower - old_count, old_count - upper, 0.0)
            new_excess = max(lower - new_count, new_count - upper, 0.0)
            loss_change += objective[2, split, column] * (new_excess**2 - old_excess**2)
            penalty_change += objective[3, split, column] * (
                int(new_count == 0) - int(old_count == 0)
            )
    splits[group] = target
    return penalty_change, loss_change


@jit_cached
def _minimise_loss(
    moves: np.ndarray,
    swappable: np.ndarray,
    splits: np.ndarray,
    counts: np.ndarray,
    members: tuple[np.ndarray, np.ndarray, np.ndarray],
    objective: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Apply `moves` (group * split_count + target), and then swaps, while they lower the loss."""
    has_improved = True
    while has_improved:
        has_improved = False
        for move in moves:
            group = move // len(counts)
            source = splits[group]
            change = _move_group(
                group, move % len(counts), splits, counts, members, objective, costs
            )
            if change[0] + change[1] < -_MIN_LOSS_DECREASE:
                has_improved = True
            else:
                _move_group(group, source, splits, counts, members, objective, costs)
        if has_improved:
            continue
        for index, first in enumerate(swappable):
            for second in swappable[:index]:
                source = splits[first]
                target = splits[second]
                if source == target:
                    continue
                first_change = _move_group(first, target, splits, counts, members, objective, costs)
                second_change = _move_group(
                    second, source, splits, counts, members, objective, costs
                )
                if (first_change[0] + second_change[0]) + (
                    first_change[1] + second_change[1]
                ) < -_MIN_LOSS_DECREASE:
                    has_improved = True
                else:
                    _move_group(second, target, splits, counts, members, objective, costs)
                    _move_group(first, source, splits, counts, members, objective, costs)


def _count_members(labels: np.ndarray, groups: np.ndarray) -> sparse.csr_array:
    """Return (group_count, class_count + 1) image counts. The last column counts all classes."""
    labels = np.unique(labels, return_inverse=True)[1]
    columns = np.concatenate([labels, np.full(len(labels), labels.max() + 1)])
    return sparse.csr_array((np.ones(len(columns), np.int64), (np.tile(groups, 2), columns)))


def draw_keys(group_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return evenly spaced keys in random order, so that the splits start nearly balanced."""
    return (rng.permutation(group_count) + 0.5) / group_count


def split_groups(
    labels: np.ndarray,
    groups: np.ndarray,
    keys: np.ndarray,
    fractions: np.ndarray,
    *,
    tolerance: float = 0.0,
    move_cost: float = 0.0,
    has_training_split: bool = False,
    fixed_splits: np.ndarray | None = None,
) -> np.ndarray:
    """Return each image's index in `fractions`. All images of a group get the same one.

    Args:
        labels: (image_count,) class codes.
        groups: (image_count,) group codes, from 0 without gaps.
        keys: (group_count,) uniform numbers in [0, 1), random or hashed.
        fractions: (split_count,) target sizes, which sum to 1.
        tolerance: Accepted deviation of a class from `fractions`, as a fraction of the class.
            Half of it applies to the sizes of the splits. A larger value moves fewer groups.
        move_cost: Decrease in chi-square that justifies moving all images away from the splits of
            their keys. A group is charged its part of that, and a single image nothing.
        has_training_split: Whether split 0 must hold every class.
        fixed_splits: (group_count,) splits that must not change, or `UNASSIGNED`.
    """
    members = _count_members(labels, groups)
    upper_edges = np.cumsum(fractions)
    distances = np.maximum(upper_edges - fractions - keys[:, None], keys[:, None] - upper_edges)
    distances[:, fractions == 0] = np.inf
    splits = distances.argmin(axis=1)
    if fixed_splits is not None:
        is_fixed = fixed_splits != UNASSIGNED
        splits[is_fixed] = fixed_splits[is_fixed]
        distances[is_fixed] = np.inf
    moves = np.argsort(distances, axis=None)[: np.isfinite(distances).sum()]

    swappable = np.flatnonzero(np.isfinite(distances).any(axis=1))
    sizes = np.bincount(groups)
    swappable = swappable[np.lexsort((keys[swappable], -sizes[swappable]))]
    is_move = splits[:, None] != np.arange(len(fractions))
    costs = is_move * (move_cost * (sizes[:, None] - 1) / len(groups))
    counts = np.array([(splits == split) @ members for split in range(len(fractions))])
    objective = _make_objective(counts.sum(axis=0), fractions, tolerance, has_training_split)
    _minimise_loss(
        moves,
        swappable[:_MAX_SWAP_GROUP_COUNT],
        splits,
        counts,
        (members.indptr.astype(np.int64), members.indices.astype(np.int64), members.data),
        np.array(objective),
        costs,
    )
    image_splits: np.ndarray = splits[groups]
    return image_splits


class Fold(NamedTuple):
    test: np.ndarray  # image indices, ascending
    train: np.ndarray


def make_group_folds(
    groups: np.ndarray, clusters: np.ndarray, labels: np.ndarray, fold_count: int = 5, seed: int = 0
) -> list[Fold]:
    """Return folds that test each image once, and never train on its group or its duplicates.

    Sizes and classes are balanced as far as `groups` allow. There are fewer than `fold_count` folds
    if there are fewer groups. Training images with a duplicate in `test` are excluded, so `train`
    is empty if nothing can be separated, as with a single group.
    """
    blocks = get_split_blocks(groups, clusters)
    keys = draw_keys(blocks.max() + 1, np.random.default_rng(seed))
    folds = split_groups(labels, blocks, keys, np.full(fold_count, 1 / fold_count))
    test_sets = (np.flatnonzero(folds == fold) for fold in np.unique(folds))
    return [Fold(test, np.flatnonzero(~np.isin(clusters, clusters[test]))) for test in test_sets]
