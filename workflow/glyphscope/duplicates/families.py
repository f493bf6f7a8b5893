"""Detect an augmented set, and cluster the versions of each source image into a family.

A single pair of strongly distorted versions cannot be verified as duplicates, but the full set
reveals them: the distance to the j-th nearest neighbor jumps where j reaches the family size.
No label is used here; `select_families` confirms the families with the labels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from glyphscope.duplicates import params
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.duplicates.stages import CHUNK_SIZE, Arrays, StageInputs
from glyphscope.preprocessing.features import (
    compute_gradient_features,
    compute_sign_bits,
    fit_principal_axes,
    normalise_moments,
    normalise_rows,
    remove_slant,
)
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import Patterns, make_patterns
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.partitions import combine_codes, count_occurrences, find_first_occurrence

_AXIS_COUNT = 96
_AXIS_SAMPLE_SIZE = 11 * CHUNK_SIZE  # images on which the principal axes are fitted
_SAMPLE_SIZE = 1000  # queries that decide whether the set is augmented
_PROBE_COUNT = 4000  # queries whose 1-NN errors confirm the families
_PROBE_CANDIDATE_COUNT = 16  # Hamming neighbors that are reranked for each probe
_BATCH_SIZE = 64  # queries whose neighbors fit in the CPU cache


def _find_reranked_neighbors(
    features: np.ndarray, codes: Patterns, queries: np.ndarray, neighbor_count: int, threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and Euclidean distances of `neighbor_count` neighbors, nearest first."""
    indices = search_neighbors(codes[queries], codes, neighbor_count, threads).index
    distances = np.empty(indices.shape, np.float32)

    def rerank_batch(start: int) -> None:
        rows = slice(start, start + _BATCH_SIZE)
        offsets = features[indices[rows]]
        offsets -= features[queries[rows], None]
        norms = np.sqrt(np.vecdot(offsets, offsets)) + 1e-6
        order = norms.argsort(axis=1, kind="stable")
        indices[rows] = np.take_along_axis(indices[rows], order, 1)
        distances[rows] = np.take_along_axis(norms, order, 1)

    list(map_in_threads(rerank_batch, range(0, len(queries), _BATCH_SIZE), threads))
    return indices, distances


def _compute_jumps(distances: np.ndarray) -> np.ndarray:
    """Return the jump statistic of the sorted neighbor `distances` for each family size from 2."""
    steps = np.median(np.diff(np.log(distances), axis=1), axis=0)
    jumps: np.ndarray = steps * np.arange(1, len(steps) + 1)
    return jumps


def _estimate_family_size(jumps: np.ndarray) -> int:
    """Return the family size at which `jumps` fall back to the baseline."""
    baseline = min(params.MAX_BASELINE_JUMP, params.BASELINE_JUMP_FRACTION * jumps.max())
    return int(np.cumsum((jumps - baseline) / np.arange(1, len(jumps) + 1)).argmax()) + 2


def cluster_by_average_linkage(similarity: csr_array, min_similarity: float) -> np.ndarray:
    """Return each node's cluster under average linkage on a symmetric sparse graph.

    Each round merges all mutually nearest clusters, which gives the sequential result.
    """
    clusters = np.arange(similarity.shape[0], dtype=np.int32)
    sizes = np.ones(len(clusters), np.float32)
    while True:
        nodes = np.arange(len(sizes), dtype=np.int32)
        # A mean is at most its sum. Filtering the sums first bounds the first rounds' memory.
        is_candidate = similarity.data > min_similarity
        rows = np.repeat(nodes, np.diff(similarity.indptr))[is_candidate]
        columns = similarity.indices[is_candidate]
        means = similarity.data[is_candidate] / (sizes[rows] * sizes[columns])
        is_close = (means > min_similarity) & (rows != columns)
        if not is_close.any():
            return clusters
        rows, columns, means = rows[is_close], columns[is_close], means[is_close]
        max_similarities = np.zeros(len(nodes), np.float32)
        np.maximum.at(max_similarities, rows, means)
        # Rounding may differ between an edge's two directions, so either one may be the best.
        is_mutual = means >= np.maximum(max_similarities[rows], max_similarities[columns]) * (
            1 - 1e-6
        )
        targets = nodes.copy()
        endpoints = rows[is_mutual], columns[is_mutual]
        np.minimum.at(targets, np.maximum(*endpoints), np.minimum(*endpoints))
        merged = np.unique(targets[targets], return_inverse=True)[1].astype(np.int32)
        membership = csr_array((np.ones(len(nodes), np.float32), (merged, nodes)))
        similarity = membership @ similarity @ membership.T
        sizes = membership @ sizes
        clusters = merged[clusters]


def _build_similarity_graph(arrays: Arrays) -> tuple[csr_array, float]:
    """Return the symmetric neighbor graph, and the similarity at which linkage stops."""
    order = np.argsort(arrays["graph_queries"], kind="stable")
    indices = arrays["graph_indices"][order]
    distances = arrays["graph_distances"][order]
    scales = np.sqrt(distances[:, -1])
    distances /= scales[:, None]
    distances /= scales[indices]
    family_size = arrays["family_size"][0]
    boundary = np.median(np.sort(distances[:_SAMPLE_SIZE], axis=1)[:, family_size - 1])
    cutoff = min(float(arrays["cutoff_factor"][0] * boundary), params.MAX_CUTOFF_DISTANCE)
    values = np.maximum(params.NON_NEIGHBOR_DISTANCE - distances, 0, out=distances)
    row_starts = np.arange(0, indices.size + 1, indices.shape[1], dtype=np.int32)
    graph = csr_array((values.ravel(), indices.ravel(), row_starts), (len(indices),) * 2)
    return graph.maximum(graph.T), params.NON_NEIGHBOR_DISTANCE - cutoff


def _reassign_duplicates(families: np.ndarray, duplicate_clusters: np.ndarray) -> np.ndarray:
    """Return `families` with each of `duplicate_clusters` moved to its most frequent family.

    Merging all families that a cluster overlaps would chain simple shapes into a few huge families.
    """
    order = np.argsort(
        -count_occurrences(combine_codes(duplicate_clusters, families)), kind="stable"
    )
    reassigned = np.empty_like(families)
    reassigned[order] = families[order][find_first_occurrence(duplicate_clusters[order])]
    return reassigned


def _map_gradient_features(
    function: Callable[[np.ndarray], np.ndarray], inputs: StageInputs, rows: np.ndarray
) -> np.ndarray:
    """Apply `function` to the gradient features of `rows`, in chunks."""

    def describe_chunk(chunk: np.ndarray) -> np.ndarray:
        # A single normalisation, for speed. Deslanting tolerates shear.
        images = normalise_moments(remove_slant(inputs.packed.grey[chunk]))
        return function(compute_gradient_features(images))

    chunks = np.split(rows, range(CHUNK_SIZE, len(rows), CHUNK_SIZE))
    return np.vstack(list(map_in_threads(describe_chunk, chunks, inputs.threads)))


def _project_features(values: np.ndarray, mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return normalise_rows((values - mean) @ axes)


def fit_axes(inputs: StageInputs) -> Arrays:
    """Return the principal axes of the first images' gradients, and those images' features."""
    if len(inputs.rows) < params.MIN_FAMILY_SEARCH_SIZE:
        return {}
    sample = _map_gradient_features(np.asarray, inputs, inputs.rows[:_AXIS_SAMPLE_SIZE])
    mean = sample.mean(axis=0)
    axes = fit_principal_axes(sample - mean, _AXIS_COUNT)
    return {"feature_mean": mean, "axes": axes, "features": _project_features(sample, mean, axes)}


def compute_features(inputs: StageInputs) -> Arrays:
    """Return the features of the images that `fit_axes` did not sample."""
    rows = inputs.select_shard(inputs.rows[_AXIS_SAMPLE_SIZE:])
    if not len(rows):
        return {}
    project_features = partial(
        _project_features, mean=inputs.arrays["feature_mean"], axes=inputs.arrays["axes"]
    )
    return {"features": _map_gradient_features(project_features, inputs, rows)}


def _encode_features(features: np.ndarray, threads: int) -> Patterns:
    """Return binary codes of `features`, each of which excludes itself from its neighbors."""
    bits = compute_sign_bits(features, features.mean(axis=0))
    codes = make_patterns(bits, keys=[np.arange(len(bits))])
    return codes.with_order(codes.get_order(threads))


def find_neighbor_graph(inputs: StageInputs) -> Arrays:
    """Return each image's neighbors and the linkage parameters, if a sample indicates families."""
    if "features" not in inputs.arrays:
        return {}
    features = inputs.arrays["features"]
    # Similar queries share work in the search, so a shard takes a range of the first axis.
    queries = np.sort(inputs.select_shard(np.argsort(features[:, 0], kind="stable")))
    if not len(queries):
        return {}
    codes = _encode_features(features, inputs.threads)
    _, distances = _find_reranked_neighbors(
        features, codes, codes.rows[:_SAMPLE_SIZE], params.MAX_GRAPH_DEGREE, inputs.threads
    )
    jumps = _compute_jumps(distances[:, : params.MAX_FAMILY_SIZE + 1])
    is_sharp = jumps.max() >= params.MIN_SHARP_JUMP
    if not is_sharp:  # class boundaries also raise the later jumps
        jumps = jumps[: params.MAX_SOFT_FAMILY_SIZE]
    if jumps.max() < params.MIN_JUMP:
        return {}
    family_size = _estimate_family_size(jumps)
    cutoff_factor = params.SHARP_CUTOFF_FACTOR if is_sharp else params.SOFT_CUTOFF_FACTOR
    neighbor_count = np.clip(
        params.NEIGHBORS_PER_FAMILY_MEMBER * family_size,
        params.MIN_GRAPH_DEGREE,
        params.MAX_GRAPH_DEGREE,
    )
    indices, distances = _find_reranked_neighbors(
        features, codes, queries, int(neighbor_count), inputs.threads
    )
    return {
        "graph_queries": queries,
        "graph_indices": indices,
        "graph_distances": distances,
        "family_size": np.array([family_size]),  # this and the next are equal in all shards
        "cutoff_factor": np.array([cutoff_factor]),
    }


def _find_probes(features: np.ndarray, clusters: np.ndarray, threads: int) -> np.ndarray:
    """Return sampled indices, with each one's nearest neighbor and nearest in another cluster."""
    codes = _encode_features(features, threads)
    queries = codes.rows[:_PROBE_COUNT]
    columns = [queries]
    for prototypes in codes, replace(codes, keys=clusters[None]):
        indices, _ = _find_reranked_neighbors(
            features, prototypes, queries, _PROBE_CANDIDATE_COUNT, threads
        )
        columns.append(indices[:, 0])
    return np.column_stack(columns)


def add_families(
    duplicates: DuplicateClusters, inputs: StageInputs, subset_rows: np.ndarray | None = None
) -> DuplicateClusters:
    """Return `duplicates` with the candidate families in `subset_rows`, or in all rows.

    `inputs` holds the arrays of `FAMILY_STAGES` for those rows.
    """
    if "graph_indices" not in inputs.arrays:
        return duplicates
    clusters = cluster_by_average_linkage(*_build_similarity_graph(inputs.arrays))
    clusters = _reassign_duplicates(clusters, duplicates.clusters[inputs.rows])
    if len(np.unique(clusters)) < params.MIN_FAMILY_COUNT:
        return duplicates
    probes = inputs.rows[_find_probes(inputs.arrays["features"], clusters, inputs.threads)]
    fingerprints = inputs.packed.fingerprints
    subset_rows = np.arange(len(fingerprints)) if subset_rows is None else subset_rows
    families = len(clusters) + np.arange(len(fingerprints), dtype=np.int32)
    families[subset_rows] = clusters[np.unique(fingerprints[subset_rows], return_inverse=True)[1]]
    return replace(duplicates, families=families, family_probes=probes)
