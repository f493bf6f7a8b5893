"""One round of labelling a set: predictions for its unlabelled images, and their expected error.

Labels from active learning are not a random sample, so their cross-validated error says little
about the other images. It is used only to calibrate the error as a function of the margin, and
that function is then averaged over the margins of the unlabelled images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.utils import gen_batches

from glyphscope.recognisers.kernel_ridge import predict_kernel_ridge
from glyphscope.shift.selection import select_representative_samples, select_uncertain_samples
from glyphscope.shift.self_training import SelfTrainer, compute_margins, smooth_features
from glyphscope.stats.intervals import TAIL_PROBABILITY, Estimate, estimate_proportion
from glyphscope.utils.partitions import has_mixed_values, make_dense_codes

# The constants were tuned on KMNIST and Hijja; see benchmarks/labelling.py.
FIRST_ROUND_SIZE = 100  # labels
_MIN_ROUND_SIZE = 50  # labels
_ROUND_GROWTH = 0.2  # size of a round, as a fraction of the existing labels
_POOL_SIZE = 8000  # unlabelled images that serve as neighbors and get pseudo-labels
_MAX_SELF_TRAINING_LABELS = 2000  # with more, `shape` alone is as accurate
_BATCH_SIZE = 1024  # images
_TYPICAL_LOGIT_MARGIN = 10  # of `shape` on an easy image
_FOLD_COUNT = 10
_MAX_HELD_OUT_COUNT = 2000  # labels; no further fold is fitted once this many are held out

MAX_ERROR_PROBABILITY = 0.02  # of each accepted prediction
MIN_EVIDENCE_COUNT = 30  # held-out labelled images whose margin would be accepted
MIN_CLASS_LABEL_COUNT = 3  # labels of a class whose predictions may be accepted
_OUTLIER_QUANTILE = 0.05  # of the labelled images' similarity to their nearest labelled image
_MAX_EXPECTED_LABEL_COUNT = 4.6  # in a neighborhood without labels; exp(-4.6) is 1%
_MAX_COUNTED_PICKS = 300  # later picks lie at class boundaries, so they do not shrink the gaps
_GAP_RECALL = 0.5  # fraction of a class without labels that is found to lie in gaps
MAX_GAP_FRACTION = 0.03  # of the unlabelled images; above it, a class probably has no label
_POSTERIOR_DRAW_COUNT = 400
_MAX_OVERESTIMATION = 2  # factor; labels chosen for their difficulty inflate the estimate
# A weak normal prior keeps the calibration finite if no held-out prediction is wrong.
_PRIOR_MEAN = 0, -6  # intercept and slope, in log odds of an error
_PRIOR_DEVIATION = 1.5, 4
_POSTERIOR_GRID = np.linspace(-3, 3, 61)  # in prior standard deviations


class ErrorCalibration(NamedTuple):
    """A Bayesian logistic regression of the error on the margin."""

    coefficients: np.ndarray  # posterior draws x (intercept, slope)

    @classmethod
    def fit(cls, margins: np.ndarray, is_error: np.ndarray) -> "ErrorCalibration":
        """Sample the posterior on a grid: a normal approximation fails if errors are few."""
        z_scores = np.stack(np.meshgrid(_POSTERIOR_GRID, _POSTERIOR_GRID), axis=-1).reshape(-1, 2)
        grid = _PRIOR_MEAN + z_scores * _PRIOR_DEVIATION
        logits = grid[:, :1] + grid[:, 1:] * margins
        log_likelihood = log_expit(np.where(is_error, logits, -logits)).sum(axis=1)
        posterior = softmax(log_likelihood - np.vecdot(z_scores, z_scores) / 2)
        return cls(np.random.default_rng(0).choice(grid, _POSTERIOR_DRAW_COUNT, p=posterior))

    def predict_error(self, margins: np.ndarray) -> np.ndarray:
        """Return the posterior mean of the error probability at each of `margins`."""
        total = sum(expit(intercept + slope * margins) for intercept, slope in self.coefficients)
        return np.asarray(total / len(self.coefficients))

    def estimate_error(self, margins: np.ndarray, unknown_fraction: float) -> Estimate:
        """Return the mean error at `margins`. The upper limit adds `unknown_fraction` as errors."""
        rates = [
            expit(intercept + slope * margins).mean() for intercept, slope in self.coefficients
        ]
        counts = np.random.default_rng(0).binomial(len(margins), rates)
        low, high = np.quantile(counts, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]) / len(margins)
        value = float(np.mean(rates))
        low = min(low / _MAX_OVERESTIMATION, value)
        return Estimate(value, float(low), float(np.clip(high + unknown_fraction, value, 1)))


class _Scored(NamedTuple):
    rows: np.ndarray
    classes: np.ndarray
    margins: np.ndarray


class _Support(NamedTuple):
    """Masks over the unlabelled images."""

    is_outlier: np.ndarray  # far from every labelled image
    is_in_gap: np.ndarray  # in a populous region without labels, such as an unlabelled class


@dataclass(frozen=True, eq=False)
class LabellingRound:
    """The predictions and picks that follow from the labels so far. Arrays have N rows.

    Per-image results have one value for each of `unlabelled`.
    """

    features: np.ndarray  # shape features
    labels: np.ndarray  # class indices, or -1
    clusters: np.ndarray  # codes of the duplicate clusters
    units: np.ndarray  # codes of the sampling units, which cross-validation holds out whole
    is_junk: np.ndarray
    pick_count: int = 0  # the number of labels that were given in earlier rounds

    @cached_property
    def labelled(self) -> np.ndarray:
        return np.flatnonzero(self.labels >= 0)

    @cached_property
    def unlabelled(self) -> np.ndarray:
        return np.flatnonzero(self.labels < 0)

    @property
    def can_predict(self) -> bool:
        """Whether two classes have labels, on at least two distinct images."""
        return all(len(set(codes[self.labelled])) > 1 for codes in (self.labels, self.clusters))

    @property
    def size(self) -> int:
        """The number of labels to give before the next round."""
        label_count = len(self.labelled)
        return max(
            FIRST_ROUND_SIZE - label_count, _MIN_ROUND_SIZE, int(_ROUND_GROWTH * label_count)
        )

    @cached_property
    def _candidates(self) -> np.ndarray:
        """One image of each duplicate cluster without a label, in random order, and no junk."""
        is_new = ~np.isin(self.clusters, self.clusters[self.labelled])
        rows = np.flatnonzero(is_new & ~self.is_junk)
        rows = np.sort(rows[np.unique(self.clusters[rows], return_index=True)[1]])
        return np.random.default_rng(0).permutation(rows)

    @property
    def _is_self_trained(self) -> bool:
        return len(self.labelled) <= _MAX_SELF_TRAINING_LABELS

    @cached_property
    def _pool(self) -> np.ndarray:
        rows = np.append(self.labelled, self._candidates[:_POOL_SIZE])
        return np.random.default_rng(0).permutation(rows)

    @cached_property
    def _points(self) -> np.ndarray:
        neighbor_pool = self._pool if self._is_self_trained else self._pool[:0]
        return smooth_features(self.features, neighbor_pool, self.clusters)

    @cached_property
    def _compute_scores(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """A function from training and test rows to the test rows' class scores."""
        labels = self.labels
        class_count = int(labels.max()) + 1
        if self._is_self_trained:
            trainer = SelfTrainer(self._points, self._pool)
            return lambda train, test: trainer.compute_scores(
                train, labels[train], test, class_count
            )
        return lambda train, test: _compute_supervised_scores(
            self.features[train], labels[train], self.features[test], class_count
        )

    def _score_rows(self, train: np.ndarray, test: np.ndarray) -> _Scored:
        scores = self._compute_scores(train, test)
        return _Scored(test, scores.argmax(axis=1), compute_margins(scores))

    @cached_property
    def _predictions(self) -> _Scored:
        return self._score_rows(self.labelled, self.unlabelled)

    @cached_property
    def _held_out(self) -> _Scored:
        """Cross-validated predictions. Each fold repeats self-training without its labels."""
        rows = self.labelled
        units = make_dense_codes(self.units[rows])
        if not units.any():
            units = make_dense_codes(self.clusters[rows])
        folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLD_COUNT
        results: list[_Scored] = []
        for fold in np.unique(folds):
            if np.count_nonzero(folds < fold) < _MAX_HELD_OUT_COUNT:
                results.append(self._score_rows(rows[folds != fold], rows[folds == fold]))
        return _Scored(*map(np.concatenate, zip(*results, strict=True)))

    @cached_property
    def _is_held_out_error(self) -> np.ndarray:
        return np.asarray(self._held_out.classes != self.labels[self._held_out.rows])

    @cached_property
    def _calibration(self) -> ErrorCalibration:
        return ErrorCalibration.fit(self._held_out.margins, self._is_held_out_error)

    def _compute_nearest_similarity(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's similarity to the nearest labelled image other than its duplicates."""
        labelled_points = self._points[self.labelled]
        labelled_clusters = self.clusters[self.labelled]
        nearest = np.empty(len(rows), np.float32)
        for batch in gen_batches(len(rows), _BATCH_SIZE):
            similarity = self._points[rows[batch]] @ labelled_points.T
            similarity[self.clusters[rows[batch], None] == labelled_clusters] = -1
            nearest[batch] = similarity.max(axis=1)
        return nearest

    @cached_property
    def _support(self) -> _Support:
        nearest = self._compute_nearest_similarity(self.unlabelled)
        reference = self._compute_nearest_similarity(self._held_out.rows)
        # Under random labelling, the number of images nearer than any labelled one is geometric,
        # whatever the local density.
        pool_points = self._points[self._candidates[:_POOL_SIZE]]
        nearer_counts = np.empty(len(nearest))
        for batch in gen_batches(len(nearest), _BATCH_SIZE):
            similarity = self._points[self.unlabelled[batch]] @ pool_points.T
            nearer_counts[batch] = np.count_nonzero(similarity > nearest[batch, None], axis=1)
        uncounted = max(self.pick_count - _MAX_COUNTED_PICKS, 0)
        odds = (len(self.labelled) - uncounted) / max(len(pool_points) + uncounted, 1)
        expected_counts = (nearer_counts - 1) * np.log1p(odds)  # the count may include the image
        return _Support(
            nearest < np.quantile(reference, _OUTLIER_QUANTILE),
            expected_counts > _MAX_EXPECTED_LABEL_COUNT,
        )

    @property
    def gap_fraction(self) -> float:
        """The fraction of the unlabelled images, junk aside, in populous regions without labels."""
        return float(np.mean(self._support.is_in_gap & ~self.is_junk[self.unlabelled]))

    @property
    def predicted(self) -> np.ndarray:
        return self._predictions.classes

    @cached_property
    def confidence(self) -> np.ndarray:
        """The calibrated probability that the prediction is right, if its class has labels."""
        return 1 - self._calibration.predict_error(self._predictions.margins)

    @cached_property
    def _is_evidence(self) -> np.ndarray:
        """Per held-out image, whether its margin would be accepted."""
        return self._calibration.predict_error(self._held_out.margins) <= MAX_ERROR_PROBABILITY

    def _measure_held_out_error(self, is_counted: np.ndarray) -> Estimate:
        units = make_dense_codes(self.clusters[self._held_out.rows[is_counted]])
        return estimate_proportion(self._is_held_out_error[is_counted].astype(float), units)

    @cached_property
    def rejection_reasons(self) -> np.ndarray:
        """Why each prediction is not accepted; "" if it is."""
        classes = self.labels.copy()
        classes[self.unlabelled] = self.predicted
        class_sizes = np.bincount(self.labels[self.labelled])
        is_verified = (
            self.gap_fraction <= MAX_GAP_FRACTION
            and self._is_evidence.sum() >= MIN_EVIDENCE_COUNT
            and self._measure_held_out_error(self._is_evidence).low <= MAX_ERROR_PROBABILITY
        )
        masks_by_reason = {
            "junk": self.is_junk[self.unlabelled],
            "duplicates disagree": has_mixed_values(self.clusters, classes)[self.unlabelled],
            "outlier": self._support.is_outlier,
            "no label nearby": self._support.is_in_gap,
            "low confidence": 1 - self.confidence > MAX_ERROR_PROBABILITY,
            "too few labels": (class_sizes[self.predicted] < MIN_CLASS_LABEL_COUNT)
            | (not is_verified),
        }
        return np.select(list(masks_by_reason.values()), list(masks_by_reason), "")

    @property
    def is_accepted(self) -> np.ndarray:
        return np.asarray(self.rejection_reasons == "")

    def estimate_error(self) -> Estimate:
        """Return the error of all predictions. The range allows for classes without a label."""
        unknown_fraction = self.gap_fraction / _GAP_RECALL + self.is_junk[self.unlabelled].mean()
        return self._calibration.estimate_error(self._predictions.margins, unknown_fraction)

    def estimate_accepted_error(self) -> Estimate:
        """Return the error of the accepted predictions, of which there must be some.

        The upper limit is measured on the held-out labelled images of acceptable margin, since the
        calibration is extrapolated there.
        """
        value = float(1 - self.confidence[self.is_accepted].mean())
        return Estimate(value, 0, max(self._measure_held_out_error(self._is_evidence).high, value))

    def measure_sample_error(self, sample: np.ndarray) -> Estimate | None:
        """Return the held-out error on the random rows `sample`; None unless all are held out."""
        is_sampled = np.isin(self._held_out.rows, sample)
        is_complete = 0 < is_sampled.sum() == len(sample)
        return self._measure_held_out_error(is_sampled) if is_complete else None

    @property
    def is_exploring(self) -> bool:
        """Whether the picks are only representative, since too few labels exist for a margin."""
        return len(self.labelled) < FIRST_ROUND_SIZE or not self.can_predict

    def select_picks(self, max_count: int) -> np.ndarray:
        """Return up to `max_count` rows to label, in descending order of priority."""
        candidates = self._candidates
        if not len(candidates):  # only junk and duplicates of labelled images are left
            return self.unlabelled[:max_count]
        points = self._points
        if self.is_exploring:
            covered = self.labelled[:_MAX_SELF_TRAINING_LABELS]
            return candidates[
                select_representative_samples(points[candidates], max_count, points[covered])
            ]
        indices = np.searchsorted(self.unlabelled, candidates)
        is_in_gap = self._support.is_in_gap[indices]
        # Gaps get labels at the density of the first round.
        gap_count = min(int(FIRST_ROUND_SIZE * is_in_gap.mean()), max_count)
        gap_rows = candidates[is_in_gap]
        picks = gap_rows[select_representative_samples(points[gap_rows], gap_count)]
        is_left = ~np.isin(candidates, picks)
        rows = candidates[is_left][np.argsort(self._predictions.margins[indices[is_left]])]
        uncertain = select_uncertain_samples(points[rows], max_count - len(picks), self.size)
        return np.append(picks, rows[uncertain])


def _compute_supervised_scores(
    points: np.ndarray, labels: np.ndarray, test_points: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the log-probabilities of `shape`, scaled to margins of about 0 to 1."""
    probabilities = predict_kernel_ridge(points, labels, test_points, class_count, 0)
    return np.asarray(np.log(probabilities) / _TYPICAL_LOGIT_MARGIN)
