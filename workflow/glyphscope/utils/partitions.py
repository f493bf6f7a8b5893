"""Operations on partitions of a set, each represented by one integer code per image."""

import numpy as np


def select_representatives(codes: np.ndarray, *priorities: np.ndarray) -> np.ndarray:
    """Return, for each image, the index of the highest-priority image with the same code.

    Earlier `priorities` take precedence, and the lowest index wins a tie.
    """
    order = np.lexsort((-np.arange(len(codes)), *priorities[::-1]))[::-1]
    first_positions = np.unique(codes[order], return_index=True)[1]
    representatives: np.ndarray = order[first_positions][make_dense_codes(codes)]
    return representatives


def combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return codes from 0 that are equal where both `first` and `second` are."""
    return make_dense_codes(
        make_dense_codes(first).astype(np.int64) * len(second) + make_dense_codes(second)
    )


def count_occurrences(codes: np.ndarray) -> np.ndarray:
    """Return, for each image, the number of images with its code."""
    codes = make_dense_codes(codes)
    counts: np.ndarray = np.bincount(codes)[codes]
    return counts


def has_mixed_values(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each image, whether the images with its code differ in `values`."""
    is_mixed: np.ndarray = count_occurrences(combine_codes(codes, values)) < count_occurrences(
        codes
    )
    return is_mixed


def merge_partitions(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return dense codes of the finest partition that both `first` and `second` refine."""
    image_count = len(first)
    pairs = np.column_stack(
        [
            np.tile(np.arange(image_count), 2),
            np.append(find_first_occurrence(first), find_first_occurrence(second)),
        ]
    )
    return make_dense_codes(find_components(image_count, pairs))


def make_dense_codes(values: np.ndarray) -> np.ndarray:
    """Return codes from 0, without gaps, that define the same partition as `values`."""
    codes: np.ndarray = np.unique(values, return_inverse=True)[1]
    return codes


def find_first_occurrence(values: np.ndarray) -> np.ndarray:
    """Return, for each of `values`, the index of its first occurrence."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices.astype(np.int32)[inverse]


def find_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return, for each of `node_count` nodes, the lowest node that `pairs` connect it to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(node_count, node_count))
    return find_first_occurrence(connected_components(graph, directed=False)[1])
