"""Brute-force reference implementations, as test oracles for the search."""

import numpy as np

from glyphscope import MISSING, Neighbors


def compute_distances(queries, prototypes):
    return np.array([np.bitwise_count(prototypes ^ query).sum(axis=1) for query in queries], int)


def search_neighbors(queries, prototypes, k):
    neighbors = Neighbors.empty(len(queries), k)
    for query_index, query_distances in enumerate(compute_distances(queries.bits, prototypes.bits)):
        is_eligible = (prototypes.keys != queries.keys[:, [query_index]]).all(axis=0)
        ranking = np.lexsort([prototypes.rows, query_distances])
        ranking = ranking[is_eligible[ranking]]
        padding = [MISSING] * (k - len(ranking))
        neighbors.index[query_index] = [*prototypes.rows[ranking[:k]], *padding]
        neighbors.distance[query_index] = [*query_distances[ranking[:k]], *padding]
        neighbors.unlisted_ties[query_index] = np.sum(
            query_distances[ranking[k:]] == neighbors.distance[query_index, -1]
        )
        is_same_class = prototypes.labels[ranking] == queries.labels[query_index]
        for side, members in (
            ("correct", ranking[is_same_class]),
            ("incorrect", ranking[~is_same_class]),
        ):
            min_distance = [*query_distances[members], MISSING][0]
            getattr(neighbors, f"{side}_index")[query_index] = [*prototypes.rows[members], MISSING][
                0
            ]
            getattr(neighbors, f"{side}_distance")[query_index] = min_distance
            getattr(neighbors, f"{side}_ties")[query_index] = np.sum(
                query_distances[members] == min_distance
            )
    return neighbors


def assert_neighbors_equal(actual, expected):
    for name, values in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), values, err_msg=name)
