"""Cluster images by shape, and select diverse low-confidence images to label."""

import heapq

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

UNCLUSTERED = -1  # the cluster index of an image that belongs to no cluster
_LINKAGE_SAMPLE_SIZE = 2000  # images; the others are assigned to the nearest centroid
_MAX_CLUSTER_COUNT = 24
_MIN_CLUSTER_SIZE = 4  # images
_MAX_LINKAGE_DISTANCE = 0.72  # mean cosine distance between merged clusters; heuristic
_MIN_CENTROID_SIMILARITY = 0.35  # cosine similarity of a cluster member; heuristic


# The pool is large because the least confident images are outliers, which help training little.
_CANDIDATE_FRACTION = 0.25  # fraction of the images; heuristic
_MAX_CANDIDATE_COUNT = 2500  # images
_CANDIDATES_PER_PICK = 5  # in a round of a single set; heuristic
_SIMILARITY_GAMMA = 2  # per squared feature distance; heuristic


def _normalise_rows(points: np.ndarray) -> np.ndarray:
    normalised: np.ndarray = points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-9)
    return normalised


def cluster_features(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's cluster index and its cosine similarity to the nearest centroid.

    Clusters are numbered in descending order of size.
    """
    cluster_indices = np.full(len(features), UNCLUSTERED)
    similarity = np.zeros(len(features), np.float32)
    if len(features) < _MIN_CLUSTER_SIZE:
        return cluster_indices, similarity
    points = _normalise_rows(features)
    sample = points[np.random.default_rng(0).permutation(len(points))[:_LINKAGE_SAMPLE_SIZE]]
    pairwise_distances = (1 - sample @ sample.T).clip(0)[np.triu_indices(len(sample), 1)]
    sample_clusters = fcluster(
        linkage(pairwise_distances, "average"), _MAX_LINKAGE_DISTANCE, "distance"
    )
    cluster_sizes = np.bincount(sample_clusters)
    largest_clusters = np.argsort(-cluster_sizes, kind="stable")[:_MAX_CLUSTER_COUNT]
    if not len(
        retained_clusters := largest_clusters[cluster_sizes[largest_clusters] >= _MIN_CLUSTER_SIZE]
    ):
        return cluster_indices, similarity
    centroids = _normalise_rows(
        np.array([sample[sample_clusters == cluster].mean(axis=0) for cluster in retained_clusters])
    )
    centroid_similarities = points @ centroids.T
    nearest_clusters = centroid_similarities.argmax(axis=1)
    similarity = centroid_similarities.max(axis=1)
    is_member = similarity >= _MIN_CENTROID_SIMILARITY
    size_order = np.argsort(
        -np.bincount(nearest_clusters[is_member], minlength=len(retained_clusters)), kind="stable"
    )
    return np.where(is_member, np.argsort(size_order)[nearest_clusters], UNCLUSTERED), similarity


def maximise_facility_location(similarity: np.ndarray, sample_count: int) -> list[int]:
    """Return up to `sample_count` rows of `similarity`, by the lazy greedy algorithm.

    The facility-location objective is submodular, so a stale gain is an upper bound.
    """
    max_similarity = np.zeros(len(similarity), np.float32)
    selected_rows: list[int] = []
    queue = [(-gain, row) for row, gain in enumerate(similarity.sum(axis=1).tolist())]
    heapq.heapify(queue)
    while queue and len(selected_rows) < sample_count:
        _, row = heapq.heappop(queue)
        gain = float(np.maximum(similarity[row] - max_similarity, 0).sum())
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, row))
        else:
            selected_rows.append(row)
            max_similarity = np.maximum(max_similarity, similarity[row])
    return selected_rows


def _compute_similarity(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    exponents = 2 * rows @ columns.T - np.vecdot(columns, columns) - np.vecdot(rows, rows)[:, None]
    similarity: np.ndarray = np.exp(_SIMILARITY_GAMMA * exponents)
    return similarity


def select_representative_samples(
    points: np.ndarray, sample_count: int, covered_points: np.ndarray | None = None
) -> np.ndarray:
    """Return up to `sample_count` row indices of `points`, in descending order of gain.

    Only the leading rows are candidates. A row that resembles `covered_points` gains little.
    """
    points = points[: max(_MAX_CANDIDATE_COUNT, sample_count)]
    similarity = _compute_similarity(points, points)
    if covered_points is not None:
        similarity -= _compute_similarity(points, covered_points).max(axis=1, initial=0)
        similarity.clip(0, out=similarity)
    return np.array(maximise_facility_location(similarity, sample_count), int)


def select_uncertain_samples(points: np.ndarray, sample_count: int, round_size: int) -> np.ndarray:
    """Return up to `sample_count` row indices of `points`, which is sorted by ascending margin.

    Each `round_size` indices represent the least confident of the rows not yet selected.
    """
    remaining = np.arange(len(points))
    selected = remaining[:0]
    while len(remaining) and len(selected) < sample_count:
        candidates = remaining[: _CANDIDATES_PER_PICK * round_size]
        count = min(round_size, sample_count - len(selected))
        indices = select_representative_samples(points[candidates], count)
        selected = np.append(selected, remaining[indices])
        remaining = np.delete(remaining, indices)
    return selected


def select_diverse_samples(
    features: np.ndarray, confidence: np.ndarray | None, sample_count: int
) -> np.ndarray:
    """Return up to `sample_count` row indices of `features`, in descending order of gain.

    If `confidence` is None, the candidates are a random sample.
    """
    if confidence is None:
        order = np.random.default_rng(0).permutation(len(features))
        candidate_count = _MAX_CANDIDATE_COUNT
    else:
        order = np.argsort(confidence, kind="stable")
        candidate_count = min(round(_CANDIDATE_FRACTION * len(features)), _MAX_CANDIDATE_COUNT)
    candidates = order[: max(candidate_count, sample_count)]
    selected_rows: np.ndarray = candidates[
        select_representative_samples(features[candidates], sample_count)
    ]
    return selected_rows
