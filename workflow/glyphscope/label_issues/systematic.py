"""Detect systematic label errors: row lags, per-group label mappings and class pairs.

Each detected cause becomes part of the transition matrix of the images that it covers.

Class pairs are large cells of the confident joint. If the two classes are separated in feature
space, part of one class has the other's label. If they overlap, they are confusable and neither
label counts as wrong.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc

from glyphscope.label_issues import params
from glyphscope.label_issues.evidence import ClassScores, NeighborGraph
from glyphscope.label_issues.records import Cause, CauseKind
from glyphscope.search.results import MISSING
from glyphscope.utils.partitions import make_dense_codes

# Maps one class per image to that class's held-out probability.
ProbabilityLookup = Callable[[np.ndarray], np.ndarray]


@dataclass
class SystematicNoise:
    """The per-image transition probabilities that are due to the detected causes."""

    labels: np.ndarray
    source: np.ndarray  # the true class that a cause maps to this label, or -1
    rate: np.ndarray  # P(label | true class is `source`)
    retention: np.ndarray  # P(label | true class is the label)
    cause_index: np.ndarray  # into `causes`; -1 also where `source` is a confusable class
    causes: list[Cause] = field(default_factory=list)

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> "SystematicNoise":
        image_count = len(labels)
        return cls(
            labels,
            np.full(image_count, -1),
            np.zeros(image_count),
            np.ones(image_count),
            np.full(image_count, -1),
        )

    @property
    def adjusted_labels(self) -> np.ndarray:
        """The labels, replaced by `source` where `rate` exceeds `retention`."""
        return np.where(self.rate > self.retention, self.source, self.labels)

    def add_cause(
        self, cause: Cause | None, rows: np.ndarray, source: np.ndarray | int, rate: float
    ) -> None:
        """Record that images of class `source` get the labels of `rows` at `rate`."""
        self.source[rows] = source
        self.rate[rows] = rate
        self.cause_index[rows] = -1 if cause is None else len(self.causes)
        if cause is not None:
            self.causes.append(cause)


class CellCounts:
    """A sparse contingency table of two integer arrays."""

    def __init__(self, first: np.ndarray, second: np.ndarray) -> None:
        self._cells = np.sort(self._encode_pairs(first, second))

    @staticmethod
    def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (np.asarray(first, np.int64) << 32) + second

    def get_counts(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        cells = self._encode_pairs(first, second)
        return np.searchsorted(self._cells, cells, "right") - np.searchsorted(self._cells, cells)

    def iterate_cells(self, min_count: int) -> Iterator[tuple[int, int]]:
        """Yield the pairs that occur at least `min_count` times, in descending order of count."""
        cells, counts = np.unique(self._cells, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        for cell in cells[order[counts[order] >= min_count]]:
            yield divmod(int(cell), 1 << 32)


def _get_lagged_labels(labels: np.ndarray, lags: np.ndarray | int) -> np.ndarray:
    """Return `labels[i + lags]` for each row i, or -1 where that index is out of range."""
    padded = np.pad(labels, 2 * params.MAX_LAG, constant_values=-1)
    lagged_labels: np.ndarray = padded[np.arange(len(labels)) + lags + 2 * params.MAX_LAG]
    return lagged_labels


def _compute_agreement(graph: NeighborGraph, labels: np.ndarray) -> float:
    """Return the fraction of nearest neighbors that have the same label as their query."""
    neighbor_indices = graph.indices[:, : params.AGREEMENT_NEIGHBOR_COUNT]
    is_valid = neighbor_indices != MISSING
    return float(
        np.mean(is_valid & (labels[np.where(is_valid, neighbor_indices, 0)] == labels[:, None]))
    )


def _find_best_range(gains: np.ndarray) -> tuple[float, slice]:
    """Return the sum and the slice of the maximum subarray of `gains`."""
    sums = np.append(0, np.cumsum(gains))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: end + 1]))
    return float(sums[end] - sums[start]), slice(start, end)


def _get_chance_rates(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the probability that a label drawn from `labels` equals each of `predicted`."""
    counts: np.ndarray = np.bincount(labels, minlength=predicted.max() + 1)[predicted]
    return (counts + 1) / (len(labels) + 2)


def _segment_rows(labels: np.ndarray, predicted: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return `lags` after greedily assigning row ranges the lag that best matches `predicted`."""
    chance_rates = _get_chance_rates(labels, predicted)
    accuracy = np.clip(
        np.mean(_get_lagged_labels(labels, lags) == predicted), *params.LAG_ACCURACY_BOUNDS
    )
    match_gain = np.maximum(
        np.log(accuracy / (1 - accuracy) * (1 - chance_rates) / chance_rates), 0
    )
    gains = {
        lag: match_gain * (_get_lagged_labels(labels, lag) == predicted)
        for lag in range(-params.MAX_LAG, params.MAX_LAG + 1)
    }
    lags = lags.copy()
    for _ in range(params.MAX_SEGMENT_COUNT):
        current_gains = match_gain * (_get_lagged_labels(labels, lags) == predicted)
        ranges = {
            lag: _find_best_range(gain - current_gains - params.LAG_ROW_PENALTY)
            for lag, gain in gains.items()
        }
        lag = max(ranges, key=lambda lag: ranges[lag][0])
        log_odds, rows = ranges[lag]
        if log_odds < params.MIN_LAG_LOG_ODDS + np.log(len(gains) * len(labels) ** 2):
            break
        lags[rows] = lag
    return lags


def _merge_short_segments(lags: np.ndarray) -> np.ndarray:
    """Merge each segment of at most MAX_LAG rows into an adjacent segment, in place.

    Chance matches produce such segments at both ends of `lags` and between two ranges.
    """
    starts = np.flatnonzero(np.diff(lags, prepend=lags[0] - 1))
    ends = np.append(starts[1:], len(lags))
    for start, end in zip(starts, ends, strict=True):
        if end - start <= params.MAX_LAG and len(starts) > 1:
            lags[start:end] = lags[start - 1 if start else end]
    return lags


def _is_matched(labels: np.ndarray, predicted: np.ndarray, rows: slice) -> bool:
    """Return True if `labels` match `predicted` on `rows` significantly and at a typical rate.

    For arbitrary labels some lag always fits better than lag 0, but fails this test.
    """
    is_match = labels == predicted
    chance_rates = _get_chance_rates(labels[labels >= 0], predicted)[rows]
    z_score = np.sum(is_match[rows] - chance_rates) / np.sqrt(chance_rates @ (1 - chance_rates))
    return bool(
        z_score > params.MIN_LAG_Z_SCORE
        and is_match[rows].mean() > params.MIN_RELATIVE_MATCH * is_match.mean()
    )


def detect_row_lags(graph: NeighborGraph, noise: SystematicNoise) -> None:
    """Add a cause to `noise` for each range of rows whose labels belong to other rows."""
    labels = noise.labels
    agreements = {
        lag: _compute_agreement(graph, _get_lagged_labels(labels, lag))
        for lag in range(-params.MAX_LAG, params.MAX_LAG + 1)
    }
    lags = np.full(len(labels), max(agreements, key=lambda lag: (agreements[lag], lag == 0)))
    for _ in range(2):
        lagged_labels = _get_lagged_labels(labels, lags)
        predicted = graph.predict_classes(np.where(lagged_labels < 0, labels, lagged_labels))
        lags = _segment_rows(labels, predicted, lags)
        if not lags.any():
            return
    lags = _merge_short_segments(lags)
    # Labels that cycle through the classes fit any common lag; then assume lag 0 at the first row.
    agreement = _compute_agreement(graph, _get_lagged_labels(labels, lags))
    rebased_agreement = _compute_agreement(graph, _get_lagged_labels(labels, lags - lags[0]))
    if rebased_agreement > params.MIN_CYCLIC_AGREEMENT * agreement:
        lags -= lags[0]
    elif agreement < _compute_agreement(graph, labels):
        return
    lagged_labels = _get_lagged_labels(labels, lags)
    predicted = graph.predict_classes(np.where(lagged_labels < 0, labels, lagged_labels))
    starts = np.flatnonzero(np.diff(lags, prepend=lags[0] - 1))
    for start, end in zip(starts, [*starts[1:], len(labels)], strict=True):
        if lags[start] and _is_matched(lagged_labels, predicted, slice(start, end)):
            rows = start + np.flatnonzero(
                ((lagged_labels != labels) & (lagged_labels >= 0))[start:end]
            )
            cause = Cause(CauseKind.ROW_LAG, offset=lags[start], first=int(start), last=end - 1)
            noise.add_cause(cause, rows, lagged_labels[rows], params.LAG_RATE)
            noise.retention[rows] = 1 - params.LAG_RATE


class _MappingTest:
    """A likelihood-ratio test of a mapping against the confusion rates of the other groups."""

    def __init__(
        self,
        labels: np.ndarray,
        groups: np.ndarray,
        predicted: np.ndarray,
        get_probability: ProbabilityLookup,
        class_count: int,
    ) -> None:
        self.labels = labels
        self.groups = groups
        self.predicted = predicted
        self.get_probability = get_probability
        self.class_count = class_count
        self.group_count = int(groups.max()) + 1
        self.label_probability = get_probability(labels)
        self.confidence = get_probability(predicted)
        self.confusions = make_dense_codes(predicted.astype(np.int64) * class_count + labels)
        cell_sizes = CellCounts(groups, labels).get_counts(groups, labels)
        self.weights = np.sqrt(np.minimum(1, params.INDEPENDENT_IMAGES_PER_CELL / cell_sizes))
        self.null_likelihood = self.compute_null_likelihood(np.ones(len(labels), bool))

    def compute_null_likelihood(self, is_reference: np.ndarray) -> np.ndarray:
        """Return P(label | image) under the confusion rates of the other reference groups."""

        def count_outside_group(keys: np.ndarray) -> np.ndarray:
            group_counts = CellCounts(self.groups[is_reference], keys[is_reference])
            totals: np.ndarray = np.bincount(keys, is_reference)[keys]
            return totals - group_counts.get_counts(self.groups, keys)

        rates = count_outside_group(self.confusions) / (count_outside_group(self.predicted) + 1)
        confusion_probability = self.confidence * rates * (self.predicted != self.labels)
        likelihood: np.ndarray = self.label_probability + confusion_probability
        return likelihood + params.MIN_NULL_NOISE_RATE / self.class_count

    def get_sources(self, cause: Cause) -> tuple[np.ndarray, np.ndarray]:
        """Return the class that `cause` maps to each label (-1 if none), and a mask.

        The mask is True where `cause` also maps the label's class to a different label.
        """
        labels = self.labels
        if cause.kind == CauseKind.GROUP_SHIFT:
            return (labels - cause.offset) % self.class_count, np.ones(len(labels), bool)
        sources = np.where(labels == cause.label, cause.true_class, -1)
        if cause.kind == CauseKind.GROUP_RELABEL:
            return sources, labels == cause.true_class
        sources[labels == cause.true_class] = cause.label
        return sources, sources >= 0

    def score_groups(self, cause: Cause, null_likelihood: np.ndarray) -> np.ndarray:
        sources, is_remapped = self.get_sources(cause)
        source_probability = np.where(sources >= 0, self.get_probability(sources), 0)
        ratios = params.MAPPING_RATE * source_probability / null_likelihood
        ratios += np.where(is_remapped, 1 - params.MAPPING_RATE, 1)
        return np.bincount(self.groups, self.weights * np.log(ratios), self.group_count)

    def get_threshold(self, cause: Cause) -> float:
        mapping_count = self.class_count ** (1 if cause.kind == CauseKind.GROUP_SHIFT else 2)
        return params.MIN_MAPPING_LOG_ODDS + float(np.log(self.group_count * mapping_count))

    def find_members(self, cause: Cause) -> np.ndarray:
        """Return a mask of the groups that follow `cause`. Members raise the prior of the rest."""
        scores = self.score_groups(cause, self.null_likelihood)
        is_member = scores > self.get_threshold(cause)
        if cause.kind != CauseKind.GROUP_SHIFT:
            # A handwriting style can mimic a relabelling or swap.
            return is_member
        for _ in range(params.MEMBERSHIP_ROUNDS):
            scores = self.score_groups(cause, self.compute_null_likelihood(~is_member[self.groups]))
            prior_log_odds = np.log(is_member.sum() / (np.sum(~is_member) + 1))
            is_member |= scores + min(prior_log_odds, 0) > params.MIN_MEMBER_LOG_ODDS
        return is_member

    def propose_causes(self, is_by_page: bool) -> Iterator[Cause]:
        is_disputed = self.predicted != self.labels
        groups, predicted, labels = (
            values[is_disputed] for values in (self.groups, self.predicted, self.labels)
        )
        _, unique_rows = np.unique(np.column_stack([groups, predicted, labels]), True, axis=0)
        offsets = (labels - predicted) % self.class_count
        cells = CellCounts(groups[unique_rows], offsets[unique_rows]).iterate_cells(
            params.MIN_SHIFTED_CLASS_COUNT
        )
        for offset in list(dict.fromkeys(offset for _, offset in cells))[
            : params.MAX_PROPOSAL_COUNT
        ]:
            signed_offset = offset - self.class_count if 2 * offset > self.class_count else offset
            yield Cause(CauseKind.GROUP_SHIFT, offset=signed_offset, is_by_page=is_by_page)
        pairs = predicted * self.class_count + labels
        cells = CellCounts(groups, pairs).iterate_cells(params.MIN_PROPOSING_IMAGE_COUNT)
        for pair in list(dict.fromkeys(pair for _, pair in cells))[: params.MAX_PROPOSAL_COUNT]:
            true_class, label = divmod(pair, self.class_count)
            yield Cause(CauseKind.GROUP_RELABEL, true_class, label, is_by_page=is_by_page)
            first, second = sorted([true_class, label])
            yield Cause(CauseKind.GROUP_SWAP, first, second, is_by_page=is_by_page)


def detect_group_mappings(
    noise: SystematicNoise,
    groups: np.ndarray,
    is_by_page: bool,
    predicted: np.ndarray,
    get_probability: ProbabilityLookup,
    class_count: int,
) -> None:
    """Add a cause to `noise` for each mapping that some of `groups` follow.

    `groups` is negative for an image without a group.
    """
    if groups.max() < 1:
        return
    labels = noise.adjusted_labels
    test = _MappingTest(
        labels, make_dense_codes(np.maximum(groups, -1)), predicted, get_probability, class_count
    )
    scores = {
        cause: test.score_groups(cause, test.null_likelihood).max() - test.get_threshold(cause)
        for cause in test.propose_causes(is_by_page)
    }
    for cause in sorted(scores, key=lambda cause: -scores[cause]):
        if scores[cause] <= 0:
            break
        sources, is_remapped = test.get_sources(cause)
        is_covered = (sources >= 0) & (groups >= 0)
        is_member = test.find_members(cause)
        is_member[test.groups[is_covered & (noise.source >= 0)]] = False  # covered by another cause
        rows = np.flatnonzero(is_covered & is_member[test.groups])
        if len(rows):
            noise.add_cause(cause, rows, sources[rows], params.MAPPING_RATE)
            noise.retention[rows[is_remapped[rows]]] = 1 - params.MAPPING_RATE


class PairStatistics(NamedTuple):
    """The per-image inputs of `detect_class_pairs`."""

    cleaned_classes: np.ndarray  # the class after self-training
    scores: ClassScores  # ridge scores with `cleaned_classes` as targets
    label_scores: ClassScores  # ridge scores with the labels as targets
    groups: np.ndarray  # negative and unique for an image without a group
    is_first_copy: np.ndarray


def _find_high_margin_images(cleaned_classes: np.ndarray, scores: ClassScores) -> np.ndarray:
    """Return a mask of the images whose margin is above CLASS_MARGIN_QUANTILE of their class."""
    margins = scores.values[:, 0] - scores.values[:, 1].clip(0)
    order = np.lexsort((margins, cleaned_classes))
    class_sizes = np.bincount(cleaned_classes)
    ranks = np.empty(len(order), int)
    ranks[order] = (
        np.arange(len(order)) - (np.cumsum(class_sizes) - class_sizes)[cleaned_classes[order]]
    )
    has_high_margin: np.ndarray = (
        ranks >= params.CLASS_MARGIN_QUANTILE * class_sizes[cleaned_classes]
    )
    return has_high_margin


def _compute_separation(
    scores: ClassScores, rows: np.ndarray, first_class: int, second_class: int
) -> float:
    """Return the median relative margin of `first_class` over `second_class` on `rows`."""
    if len(rows) < params.MIN_CELL_COUNT:
        return 0
    subset = ClassScores(scores.classes[rows], scores.values[rows])
    values = [
        subset.get_values(np.full(len(rows), index)).clip(0)
        for index in (first_class, second_class)
    ]
    relative_margins = (values[0] - values[1]) / (
        values[0] + values[1] + params.SEPARATION_SMOOTHING
    )
    return float(np.median(relative_margins))


def _is_confusable(confusions: CellCounts, first: int, second: int) -> bool:
    pair = np.array([first, second])
    correct_counts = confusions.get_counts(pair, pair)
    confused_counts = confusions.get_counts(pair, pair[::-1])
    accuracy = np.mean(correct_counts / (correct_counts + confused_counts + 1e-9))
    return bool(
        confused_counts.sum() >= params.MIN_CELL_COUNT and accuracy < params.MAX_CONFUSABLE_ACCURACY
    )


def update_transition_rates(noise: SystematicNoise, error_probability: np.ndarray) -> None:
    """Run the maximisation step for the rates of the class pairs in `noise`."""
    for index, cause in enumerate(noise.causes):
        rows = np.flatnonzero(noise.cause_index == index)
        if cause.kind == CauseKind.CLASS_PAIR and len(rows):
            has_true_label = noise.labels == cause.true_class
            wrong_count = error_probability[rows].sum()
            correct_count = np.sum(1 - error_probability[has_true_label])
            rate = min(wrong_count / (wrong_count + correct_count + 1), params.MAX_TRANSITION_RATE)
            noise.retention[has_true_label] *= (1 - rate) / (1 - noise.rate[rows[0]])
            noise.rate[rows] = rate


def find_unsupported_pairs(noise: SystematicNoise, misclassification_rate: float) -> set[Cause]:
    """Return the class pairs whose fitted rate is explained by `misclassification_rate` alone."""
    min_rate = max(
        params.MIN_TRANSITION_RATE, params.MIN_RATE_OVER_MISCLASSIFICATION * misclassification_rate
    )
    return {
        cause
        for index, cause in enumerate(noise.causes)
        if cause.kind == CauseKind.CLASS_PAIR
        and noise.rate[noise.cause_index == index].max(initial=0) < min_rate
    }


def detect_class_pairs(
    noise: SystematicNoise, statistics: PairStatistics, rejected_causes: Collection[Cause] = ()
) -> np.ndarray:
    """Add the significant cells of the confident joint to `noise`, except `rejected_causes`.

    Return the confusable class pairs, with shape (pair_count, 2).
    """
    cleaned_classes = statistics.cleaned_classes
    scores = statistics.scores
    groups = statistics.groups
    labels = np.where(noise.source == cleaned_classes, cleaned_classes, noise.adjusted_labels)
    has_high_margin = _find_high_margin_images(cleaned_classes, scores) & statistics.is_first_copy
    high_margin_error_count = np.sum(has_high_margin & (labels != cleaned_classes))
    confusions = CellCounts(labels, statistics.label_scores.classes[:, 0])
    cells = CellCounts(
        cleaned_classes[labels != cleaned_classes], labels[labels != cleaned_classes]
    )
    class_count = len(np.unique(labels))
    label_scores = statistics.label_scores.get_values(labels)
    confusable_pairs = set()
    # Score of each image's source class.
    source_scores = np.where(noise.source >= 0, np.inf, -np.inf)

    def add_transition(cause: Cause | None, true_class: int, label: int, rate: float) -> None:
        rate = min(rate, params.MAX_TRANSITION_RATE)
        class_scores = scores.get_values(np.full(len(labels), true_class))
        rows = np.flatnonzero((noise.labels == label) & (class_scores > source_scores))
        source_scores[rows] = class_scores[rows]
        noise.add_cause(cause, rows, true_class, rate)
        noise.retention[noise.labels == true_class] *= 1 - rate

    for true_class, label in islice(
        cells.iterate_cells(params.MIN_CELL_COUNT), params.MAX_TESTED_CELL_COUNT
    ):
        in_class = cleaned_classes == true_class
        has_label = labels == label
        in_cell = in_class & has_label
        separation = min(
            _compute_separation(scores, np.flatnonzero(in_cell), true_class, label),
            _compute_separation(
                scores, np.flatnonzero(has_label & (cleaned_classes == label)), label, true_class
            ),
        )
        if separation < params.MIN_SEPARATION:
            is_frequent = in_cell.sum() >= params.MIN_CONFUSED_FRACTION * has_label.sum()
            if is_frequent and _is_confusable(confusions, true_class, label):
                confusable_pairs.add((min(true_class, label), max(true_class, label)))
                add_transition(None, true_class, label, in_cell.sum() / in_class.sum())
            continue
        error_count = np.sum(in_cell & has_high_margin)
        trial_count = np.sum(in_class & has_high_margin)
        # Background errors favour similar classes, so they concentrate in a few cells per class.
        background_rate = (
            (high_margin_error_count - error_count) / has_high_margin.sum() / np.sqrt(class_count)
        )
        label_score = np.median(label_scores[in_cell])
        cause = Cause(CauseKind.CLASS_PAIR, true_class, label)
        if (
            cause not in rejected_causes
            and error_count >= max(params.MIN_TRANSITION_RATE * trial_count, 1)
            and bdtrc(error_count - 1, trial_count, background_rate)
            < params.MAX_P_VALUE / class_count**2
            and label_score < error_count / trial_count + params.MAX_SCORE_OVER_RATE
            and len(np.unique(groups[in_cell & has_high_margin]))
            >= min(params.MIN_PAIR_GROUP_COUNT, len(np.unique(groups[in_class])))
        ):
            add_transition(cause, true_class, label, error_count / trial_count)
    return np.array(sorted(confusable_pairs), int).reshape(-1, 2)
