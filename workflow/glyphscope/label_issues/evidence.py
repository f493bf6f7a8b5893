"""Evidence for each image's class that is independent of its label, from neighbors and recognisers.

Each image is predicted by kernel ridge regression on its nearest neighbors (a nearest-neighbor
Gaussian process). The weights depend on the features and not on the labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from glyphscope.label_issues import params
from glyphscope.preprocessing.features import compute_sign_bits
from glyphscope.recognisers.kernel_ridge import encode_one_hot
from glyphscope.recognisers.task import Predictions
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.search.results import MISSING
from glyphscope.utils.memo import Arrays, Memoizer, compute_uncached
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

_GRAPH_BATCH_SIZE = 32  # images; their neighbors' features fit in the CPU cache
_VARIANCE_SAMPLE_SIZE = 10_000  # images


class ClassScores(NamedTuple):
    """The nonzero class scores of each image, in descending order. Both arrays have one shape."""

    classes: np.ndarray  # -1 in unused columns
    values: np.ndarray

    def get_values(self, classes: np.ndarray) -> np.ndarray:
        """Return the score of `classes[i]` for each image i."""
        values: np.ndarray = np.sum(self.values, axis=1, where=self.classes == classes[:, None])
        return values


class NeighborGraph(NamedTuple):
    indices: np.ndarray  # images x NEIGHBOR_COUNT, nearest first; MISSING where there are fewer
    ridge_weights: csr_array  # images x images
    vote_weights: csr_array  # images x images; each row sums to 1
    variance: np.ndarray  # predictive variance per image; near 1 for an isolated image

    def predict(self, targets: csr_array) -> ClassScores:
        """Return the ridge scores for `targets`, which is images x classes."""
        return sort_class_scores(self.ridge_weights @ targets)

    def predict_classes(self, labels: np.ndarray) -> np.ndarray:
        """Return each image's top-scoring class, or its label if it has no neighbor."""
        top_classes = self.predict(encode_one_hot(labels, labels.max() + 1)).classes[:, 0]
        return np.where(top_classes < 0, labels, top_classes)


def sort_class_scores(matrix: csr_array) -> ClassScores:
    counts = np.diff(matrix.indptr)
    is_used = np.arange(max(2, counts.max())) < counts[:, None]
    classes = np.full(is_used.shape, -1, np.int32)
    values = np.zeros(is_used.shape, np.float32)
    classes[is_used] = matrix.indices
    values[is_used] = matrix.data
    order = np.argsort(np.where(is_used, -values, np.inf), axis=1, kind="stable")
    return ClassScores(np.take_along_axis(classes, order, 1), np.take_along_axis(values, order, 1))


def _get_exclusion_key(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `groups`, with a unique key for each image whose group dominates its class.

    Excluding a dominant group would make the whole class appear mislabelled.
    """
    cells = groups.astype(np.int64) * (labels.max() + 1) + labels
    _, cell_index, counts = np.unique(cells, return_inverse=True, return_counts=True)
    is_dominant = counts[cell_index] > params.MAX_CLASS_FRACTION * np.bincount(labels)[labels]
    return np.where(is_dominant, -1 - np.arange(len(labels)), groups)


def _find_run_neighbors(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the `indices` that lie in the query's run of equally labelled rows.

    The mask is all False unless such rows are nearest neighbors more often than by chance.
    """
    runs = np.cumsum(np.diff(labels, prepend=-1) != 0)
    rows = np.arange(len(labels))[:, None]
    is_in_run = np.abs(indices - rows) <= params.MAX_RUN_GAP
    is_in_run[is_in_run] = runs[indices[is_in_run]] == runs[np.nonzero(is_in_run)[0]]
    chance_rate = np.mean(2 * params.MAX_RUN_GAP / np.bincount(labels)[labels])
    is_enriched = is_in_run[:, 0].mean() > params.MIN_RUN_ENRICHMENT * chance_rate
    return is_in_run & is_enriched


def _compute_vote_weights(
    squared_distances: np.ndarray, neighbor_labels: np.ndarray, class_sizes: np.ndarray
) -> np.ndarray:
    """Return row-normalised vote weights that decay with distance and upweight small classes.

    Each row of `squared_distances` is in ascending order.
    """
    rank = int(np.clip(np.median(class_sizes) // 2, 1, params.MAX_VOTE_SCALE_RANK)) - 1
    scale = squared_distances[:, [rank]]
    weights = np.exp(
        -params.VOTE_DECAY * squared_distances / np.where(np.isfinite(scale), scale + 1e-3, 1)
    )
    clipped_sizes = np.clip(class_sizes, 1, params.MAX_UPWEIGHTED_CLASS_SIZE, dtype=np.float32)
    weights /= np.sqrt(clipped_sizes)[neighbor_labels]
    normalised: np.ndarray = weights / (weights.sum(axis=1, keepdims=True) + 1e-30)
    return normalised


def _search_features(features: np.ndarray, keys: list[np.ndarray], threads: int) -> np.ndarray:
    """Return each row's nearest rows by sign bits, except those that share any of its `keys`."""
    codes = make_patterns(compute_sign_bits(features, features.mean(axis=0)), keys=keys)
    return search_neighbors(codes, codes, params.NEIGHBOR_COUNT, threads).index


def _fit_ridge_weights(features: np.ndarray, neighbor_indices: np.ndarray, threads: int) -> Arrays:
    """Return `neighbor_indices` sorted by distance, the squared distances, weights and variances.

    A `MISSING` neighbor has an infinite distance and a weight of 0.
    """
    sample = features[:: len(features) // _VARIANCE_SAMPLE_SIZE + 1]
    gamma = np.float32(params.KERNEL_GAMMA / (sample.var(axis=0).sum() + 1e-9))
    is_valid = neighbor_indices != MISSING
    indices = np.where(is_valid, neighbor_indices, 0)
    distances = np.empty(indices.shape, np.float32)
    weights = np.empty(indices.shape, np.float32)
    variance = np.empty(len(indices), np.float32)
    diagonal = np.arange(params.NEIGHBOR_COUNT)

    def fit_batch(start: int) -> None:
        rows = slice(start, start + _GRAPH_BATCH_SIZE)
        offsets = features[indices[rows]]
        offsets -= features[rows, None]
        kernel = offsets @ offsets.swapaxes(1, 2)
        distances[rows] = np.where(is_valid[rows], kernel[:, diagonal, diagonal], np.inf)
        similarity = np.exp(-gamma * distances[rows])
        # exp(-gamma |a - b|^2), from the inner products of the offsets from the query
        kernel *= 2 * gamma
        np.exp(np.minimum(kernel, 60, out=kernel), out=kernel)
        kernel *= similarity[:, :, None]
        kernel *= similarity[:, None, :]
        kernel[:, diagonal, diagonal] = 1 + params.RIDGE_PENALTY
        weights[rows] = np.linalg.solve(kernel, similarity[..., None])[..., 0]
        variance[rows] = 1 - np.vecdot(weights[rows], similarity)

    starts = range(0, len(indices), _GRAPH_BATCH_SIZE)
    list(track_progress(map_in_threads(fit_batch, starts, threads), "weighing labels", len(starts)))
    order = distances.argsort(axis=1, kind="stable")
    columns = neighbor_indices, distances, weights
    return [*(np.take_along_axis(values, order, 1) for values in columns), variance]


def build_neighbor_graph(
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    copies: np.ndarray,
    threads: int,
    memoize: Memoizer = compute_uncached,
) -> NeighborGraph:
    """Return the ridge and vote weights of each image's nearest neighbors by `features`.

    An image's duplicates (`copies`), group and run are excluded, because their label errors are
    correlated with its own. `groups` is negative for an image without a group. `labels` affect the
    search and the ridge weights only through these exclusions, so both are memoised.
    """
    keys = [copies]
    if groups.max() + 1 >= params.MIN_EXCLUDED_GROUP_COUNT:
        keys = [_get_exclusion_key(groups, labels), copies]
    [candidates] = memoize(
        "shape_neighbors", [features, *keys], lambda: [_search_features(features, keys, threads)]
    )
    is_in_run = _find_run_neighbors(np.where(candidates == MISSING, 0, candidates), labels)
    candidates[is_in_run] = MISSING
    neighbor_indices, distances, ridge_weights, variance = memoize(
        "ridge_weights",
        [features, candidates],
        lambda: _fit_ridge_weights(features, candidates, threads),
    )
    indices = np.where(neighbor_indices == MISSING, 0, neighbor_indices).astype(np.int32)
    vote_weights = _compute_vote_weights(distances, labels[indices], np.bincount(labels))

    def build_sparse_matrix(weights: np.ndarray) -> csr_array:
        row_starts = np.arange(0, indices.size + 1, params.NEIGHBOR_COUNT, dtype=np.int32)
        return csr_array((weights.ravel(), indices.ravel(), row_starts), (len(indices),) * 2)

    return NeighborGraph(
        neighbor_indices,
        build_sparse_matrix(ridge_weights),
        build_sparse_matrix(vote_weights),
        variance,
    )


class Evidence(NamedTuple):
    """The candidate classes of each image, and their scores.

    Column 0 is the label. The last column aggregates all classes that are not candidates.
    """

    classes: np.ndarray  # images x candidates; -1 in the last column and in unused columns
    features: np.ndarray  # images x candidates x predictors
    offsets: np.ndarray  # images x candidates: the log of the number of classes in the column

    def select_rows(self, rows: np.ndarray) -> "Evidence":
        return Evidence(*(values[rows] for values in self))


def _get_log_probabilities(predictions: Predictions, classes: np.ndarray) -> np.ndarray:
    """Return the log-probability of each of `classes`, which is images x candidates.

    A class that `predictions` does not store gets the lowest stored probability, even the label.
    """
    candidates = classes[predictions.images]
    values = np.repeat(predictions.probabilities[:, -1:], classes.shape[1], axis=1)
    for stored_classes, probability in zip(
        predictions.classes.T, predictions.probabilities.T, strict=True
    ):
        values = np.where(candidates == stored_classes[:, None], probability[:, None], values)
    log_probabilities = np.zeros(classes.shape, np.float32)
    log_probabilities[predictions.images] = np.log(values + params.PROBABILITY_FLOOR)
    return log_probabilities


def _compact_candidates(classes: np.ndarray) -> np.ndarray:
    """Deduplicate each row of `classes`, and append the column for all other classes."""
    for column in range(1, classes.shape[1]):
        classes[(classes[:, :column] == classes[:, [column]]).any(axis=1), column] = -1
    classes = np.take_along_axis(classes, np.argsort(classes < 0, axis=1, kind="stable"), 1)
    column_count = (classes >= 0).any(axis=0).sum()
    return np.pad(classes[:, :column_count], [(0, 0), (0, 1)], constant_values=-1)


def collect_evidence(
    graph: NeighborGraph,
    targets: csr_array,
    required_classes: Sequence[np.ndarray],
    predictions: Sequence[Predictions] = (),
) -> Evidence:
    """Score each image's candidate classes by its neighbors' `targets` and by `predictions`.

    `targets` is images x classes. Each of `required_classes` has one class per image that must be a
    candidate; the first array holds the labels.
    """
    image_count, class_count = targets.shape
    scores = graph.predict(targets)
    votes = sort_class_scores(graph.vote_weights @ targets)
    columns = [
        *required_classes,
        scores.classes[:, : params.PROPOSED_CLASS_COUNT],
        votes.classes[:, : params.VOTED_CLASS_COUNT],
    ]
    for recogniser_predictions in predictions:
        proposed_classes = recogniser_predictions.classes[:, : params.PROPOSED_CLASS_COUNT]
        columns.append(np.full((image_count, proposed_classes.shape[1]), -1))
        columns[-1][recogniser_predictions.images] = proposed_classes
    classes = _compact_candidates(np.column_stack(columns).astype(np.int32))

    features = np.empty((*classes.shape, 3 + len(predictions)), np.float32)
    for column, candidates in enumerate(classes.T):
        features[:, column, 0] = scores.get_values(candidates)
        features[:, column, 1] = np.log(votes.get_values(candidates) + params.VOTE_SMOOTHING)
    # Scale by the predictive variance: the scores of an isolated image are less reliable.
    features[..., 2] = features[..., 0] * (1 - graph.variance[:, None]) ** 2
    for index, recogniser_predictions in enumerate(predictions, 3):
        features[..., index] = _get_log_probabilities(recogniser_predictions, classes)
    features -= features[:, -1:].copy()

    offsets = np.where(classes < 0, -np.inf, 0).astype(np.float32)
    with np.errstate(divide="ignore"):
        offsets[:, -1] = np.log(class_count - (classes >= 0).sum(axis=1))
    return Evidence(classes, features, offsets)


def is_trained_on_test_labels(
    predictions: Predictions, baseline: Predictions, labels: np.ndarray, graph: NeighborGraph
) -> bool:
    """Return True if `predictions` appear to be in-sample, which would hide wrong labels.

    In-sample predictions have a far lower error rate than `baseline`, and reproduce most of the
    `labels` that both `baseline` and the neighbor vote contradict.
    """
    predicted = labels.copy()
    predicted[baseline.images] = baseline.classes[:, 0]
    rows = np.flatnonzero(predicted != labels)
    votes = graph.vote_weights[rows]
    votes.data *= labels[votes.indices] == np.repeat(predicted[rows], np.diff(votes.indptr))
    rejected_rows = rows[votes.sum(axis=1) > params.MIN_OPPOSING_VOTE]
    errors = predictions.error[np.isin(predictions.images, rejected_rows)]
    max_error = baseline.error.mean() / params.MIN_IN_SAMPLE_ERROR_REDUCTION
    return bool(
        predictions.error.mean() < max_error
        and len(errors) >= params.MIN_REJECTED_LABEL_COUNT
        and errors.mean() < params.MAX_IN_SAMPLE_REJECTED_ERROR
    )
