"""Estimate which labels are wrong, their count and their causes, by expectation maximisation.

Cleaning the neighbors' labels prevents correlated errors from reinforcing each other.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, softmax
from threadpoolctl import threadpool_limits

from glyphscope.artifacts import ALL, ArtifactKey
from glyphscope.dataset.glyphs import Glyphs, get_page_codes, select_rows
from glyphscope.errors import NotPossible
from glyphscope.label_issues import noise_model, params
from glyphscope.label_issues.evidence import (
    Evidence,
    NeighborGraph,
    build_neighbor_graph,
    collect_evidence,
    is_trained_on_test_labels,
)
from glyphscope.label_issues.junk import detect_junk
from glyphscope.label_issues.noise_model import compute_logit_margins
from glyphscope.label_issues.records import STORED_NEIGHBOR_COUNT, Cause, CauseKind, LabelIssues
from glyphscope.label_issues.systematic import (
    CellCounts,
    PairStatistics,
    SystematicNoise,
    detect_class_pairs,
    detect_group_mappings,
    detect_row_lags,
    find_unsupported_pairs,
    update_transition_rates,
)
from glyphscope.model_selection.stratify import Fold, make_group_folds
from glyphscope.recognisers.shape import compute_shape_features, fit_shape_model
from glyphscope.recognisers.task import (
    Predictions,
    PredictionsByTrainingSet,
    concat_folds,
    group_by_recogniser,
)
from glyphscope.search.results import MISSING
from glyphscope.utils.memo import Memoizer, compute_uncached
from glyphscope.utils.parallel import map_in_threads

_MAX_PARALLEL_FITS = 2  # each may allocate 1 GB


@dataclass(frozen=True)
class LabelData:
    """The inputs of `LabelScorer`. Each array has one value per image, in input order."""

    labels: np.ndarray  # the source's labels, before any review
    confirmed_classes: np.ndarray  # confirmed by the user, or -1; a target for other images
    groups: np.ndarray  # negative and unique for an image without a group; likewise `pages`
    pages: np.ndarray  # the versions of one page have the same code
    copies: np.ndarray
    sample_weights: np.ndarray
    class_count: int


class LabelScores(NamedTuple):
    """A fitted noise model and its per-image posteriors."""

    evidence: Evidence
    model: noise_model.NoiseModel
    logits: np.ndarray
    transitions: noise_model.Transitions
    is_error: np.ndarray  # images x candidates: whether the label is wrong if that is the class
    probability: np.ndarray  # that the label is wrong
    alternative: np.ndarray  # the most probable other class; the label if there is no candidate
    log_odds: np.ndarray  # of `probability`

    @property
    def predicted(self) -> np.ndarray:
        classes = self.evidence.classes
        best_columns = np.where(classes < 0, -np.inf, self.logits).argmax(axis=1)
        predicted: np.ndarray = classes[np.arange(len(classes)), best_columns]
        return predicted

    def make_probability_lookup(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps one class per image to P(class | image)."""
        probabilities = softmax(self.logits, axis=1)
        non_candidate_probability = probabilities[:, -1] * np.exp(
            -self.evidence.offsets[:, -1].clip(0)
        )

        def get_probability(classes: np.ndarray) -> np.ndarray:
            is_match = self.evidence.classes[:, :-1] == classes[:, None]
            return np.where(
                is_match.any(axis=1),
                np.vecdot(probabilities[:, :-1], is_match),
                non_candidate_probability,
            )

        return get_probability


class LabelScorer:
    """Fits the noise model. `clean_labels` sets the attributes `noise` and `confusable_pairs`."""

    def __init__(self, data: LabelData, graph: NeighborGraph) -> None:
        self.data = data
        self.graph = graph
        self.noise = SystematicNoise.from_labels(data.labels)
        self.confusable_pairs = np.empty((0, 2), int)
        detect_row_lags(graph, self.noise)
        self._cleaned_classes = self._run_self_training()
        if max(data.pages.max(), data.groups.max()) > 0:
            self._detect_group_mappings()

    def _detect_group_mappings(self) -> None:
        data = self.data
        cause_count = len(self.noise.causes)
        scores = self.score_labels(self._make_targets(self._cleaned_classes))
        get_probability = scores.make_probability_lookup()
        for groups, is_by_page in (data.pages, True), (data.groups, False):
            detect_group_mappings(
                self.noise, groups, is_by_page, scores.predicted, get_probability, data.class_count
            )
        if len(self.noise.causes) > cause_count:
            self._cleaned_classes = self._run_self_training()

    def clean_labels(self) -> tuple[csr_array, LabelScores]:
        """Detect the class pairs and fit the model. Return the cleaned targets and the scores."""
        statistics = PairStatistics(
            self._cleaned_classes,
            self.graph.predict(self._make_targets(self._cleaned_classes)),
            self.graph.predict(self._make_targets(self.noise.adjusted_labels)),
            self.data.groups,
            self.data.copies == np.arange(len(self._cleaned_classes)),
        )
        noise_without_pairs = self.noise
        rejected_causes: set[Cause] = set()
        while True:
            self.noise = deepcopy(noise_without_pairs)
            self.confusable_pairs = detect_class_pairs(self.noise, statistics, rejected_causes)
            scores = self._maximise_likelihood()
            misclassification_rate = np.mean(
                self.find_disputed_labels(scores) * (1 - scores.probability)
            )
            if not (
                unsupported_causes := find_unsupported_pairs(
                    self.noise, float(misclassification_rate)
                )
            ):
                return self._make_targets(scores.alternative, scores.probability), scores
            rejected_causes |= unsupported_causes

    def _run_self_training(self) -> np.ndarray:
        """Return the classes after repeatedly replacing each label by its held-out prediction."""
        confirmed_classes = self.data.confirmed_classes
        classes = self.noise.adjusted_labels
        for _ in range(params.SELF_TRAINING_ROUNDS):
            classes = self.graph.predict_classes(
                np.where(confirmed_classes < 0, classes, confirmed_classes)
            )
        return np.where(confirmed_classes < 0, classes, confirmed_classes)

    def _make_targets(self, classes: np.ndarray, weights: np.ndarray | float = 1) -> csr_array:
        """Return images x classes targets: `weights` on `classes` and the rest on the label."""
        image_count = len(classes)
        is_known = self.data.confirmed_classes >= 0
        classes = np.where(is_known, self.data.confirmed_classes, classes)
        values = np.empty((image_count, 2), np.float32)
        values[:, 0] = np.where(is_known, 1, weights)
        values[:, 1] = 1 - values[:, 0]
        columns = np.column_stack([classes, self.data.labels]).astype(np.int32)
        row_starts = np.arange(0, 2 * image_count + 1, 2, dtype=np.int32)
        return csr_array(
            (values.ravel(), columns.ravel(), row_starts), (image_count, self.data.class_count)
        )

    def _is_confusable(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        pairs = self.confusable_pairs
        return CellCounts(pairs.ravel(), pairs[:, ::-1].ravel()).get_counts(first, second) > 0

    def score_labels(
        self,
        targets: csr_array,
        predictions: Sequence[Predictions] = (),
        initial_model: noise_model.NoiseModel | None = None,
    ) -> LabelScores:
        """Fit the noise model to the evidence from `targets` and `predictions`."""
        data = self.data
        required_classes = data.labels, self.noise.source
        evidence = collect_evidence(self.graph, targets, required_classes, predictions)
        return self._fit_model(
            evidence, initial_model or noise_model.make_initial_model(evidence, data.class_count)
        )

    def _fit_model(
        self, evidence: Evidence, initial_model: noise_model.NoiseModel, anchor_scale: float = 1
    ) -> LabelScores:
        data = self.data
        classes = evidence.classes
        transitions = noise_model.compute_transitions(
            classes, initial_model.compute_logits(evidence), self.noise
        )
        model = noise_model.fit_noise_model(
            evidence, transitions, data.sample_weights, initial_model, anchor_scale
        )
        logits = model.compute_logits(evidence)
        transitions = noise_model.compute_transitions(classes, logits, self.noise)
        with np.errstate(divide="ignore"):
            log_joint = logits + np.log(transitions.compute_probabilities(model.noise_rate).clip(0))
        is_error = (classes != classes[:, :1]) & ~self._is_confusable(classes[:, :1], classes)
        log_wrong = np.where(is_error, log_joint, -np.inf)
        log_correct = np.where(is_error, -np.inf, log_joint)
        log_odds = np.logaddexp.reduce(log_wrong, axis=1) - np.logaddexp.reduce(log_correct, axis=1)
        log_odds = np.nan_to_num(log_odds).clip(-100, 100)
        best_columns = np.where(classes < 0, -np.inf, log_wrong).argmax(axis=1)
        alternative = classes[np.arange(len(classes)), best_columns]
        return LabelScores(
            evidence, model, logits, transitions, is_error, expit(log_odds), alternative, log_odds
        )

    def _maximise_likelihood(self) -> LabelScores:
        """Run expectation maximisation, starting from the labels with detected causes reversed.

        The self-trained classes are a worse start, because they lose rare classes and styles.
        """
        noise = self.noise
        is_explained = (self._cleaned_classes == noise.source) & (noise.cause_index >= 0)
        initial_classes = np.where(is_explained, self._cleaned_classes, noise.adjusted_labels)
        scores = self.score_labels(self._make_targets(initial_classes))
        for _ in range(params.MAX_CLEANING_ROUNDS):
            previous_probability = scores.probability
            update_transition_rates(
                self.noise, previous_probability * (scores.alternative == self.noise.source)
            )
            targets = self._make_targets(scores.alternative, previous_probability)
            scores = self.score_labels(targets, initial_model=scores.model)
            change = np.abs(scores.probability - previous_probability).sum()
            if change < max(params.CLEANING_TOLERANCE * previous_probability.sum(), 1):
                break
        return scores

    def find_disputed_labels(self, scores: LabelScores) -> np.ndarray:
        predicted = scores.predicted
        labels = self.data.labels
        is_disputed: np.ndarray = (predicted != labels) & ~self._is_confusable(labels, predicted)
        return is_disputed

    def is_countable(self, scores: LabelScores) -> bool:
        """Return False if too many of the high-margin predictions contradict their labels."""
        margins = noise_model.compute_logit_margins(scores.logits)
        predicted = scores.predicted
        is_disputed = predicted != self.data.labels
        is_disputed &= (predicted != self.noise.source) | (self.noise.cause_index < 0)
        is_disputed |= margins < params.MIN_UNTIED_MARGIN
        has_high_margin = margins >= np.quantile(margins, params.HIGH_MARGIN_QUANTILE)
        return bool(is_disputed[has_high_margin].mean() < params.MAX_DISPUTED_FRACTION)

    def count_wrong_labels(self, scores: LabelScores, is_counted: np.ndarray) -> np.ndarray:
        """Return the expected wrong-label count among `is_counted`, and its 95% interval bounds."""
        estimate = float(scores.probability[is_counted].sum())
        bounds = [estimate]
        for anchor_scale in params.INTERVAL_ANCHOR_SCALES:
            fit = self._fit_model(scores.evidence, scores.model, anchor_scale)
            bounds += noise_model.compute_count_interval(
                fit.logits,
                fit.transitions,
                fit.model.noise_rate,
                fit.is_error & is_counted[:, None],
                self.data.sample_weights,
            )
        return np.minimum([estimate, min(bounds), max(bounds)], is_counted.sum())


def collect_predictions(
    trials: Iterable[tuple[ArtifactKey, PredictionsByTrainingSet]],
) -> dict[str, Predictions]:
    """Return each recogniser's out-of-fold predictions, or {} if no fold can be held out."""
    try:
        return {
            name: predictions_by_seed[0][ALL]
            for name, predictions_by_seed in group_by_recogniser(trials).items()
        }
    except NotPossible:
        return {}


def _restore_dropped_images(
    glyphs: Glyphs, features: np.ndarray, threads: int
) -> tuple[Glyphs, np.ndarray]:
    """Return `glyphs` and `features` with the images that a review dropped added back.

    A review drops the clearest errors first, so omitting them biases the noise rate downwards.
    """
    if "corrections" not in glyphs.summary.digests:  # the table is slow to open
        return glyphs, features
    records = glyphs.labelled.decided
    is_dropped = (records["correction"] == "drop") & records["source_label"].isin(glyphs.classes)
    if not is_dropped.any():
        return glyphs, features
    records = records.assign(label=records["label"].mask(is_dropped, records["source_label"]))
    dropped_glyphs = select_rows(glyphs, records, is_dropped.to_numpy())
    restored_glyphs = select_rows(
        glyphs, records, records.index.isin([*glyphs.rows, *dropped_glyphs.rows])
    )
    all_features = np.vstack(
        [features, compute_shape_features(dropped_glyphs, threads, like=glyphs)]
    )
    return restored_glyphs, all_features[np.argsort(np.append(glyphs.rows, dropped_glyphs.rows))]


def _merge_page_versions(pages: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `pages` with one code for the pages of a group that have identical labels.

    Such pages were annotated once, so they have the same errors.
    """
    has_page = pages >= 0
    if not has_page.any():
        return pages
    label_hashes = np.random.default_rng(0).integers(2**31, size=labels.max() + 1)
    page_hashes = np.bincount(pages[has_page], label_hashes[labels[has_page]])[pages[has_page]]
    keys = np.column_stack([groups[has_page], page_hashes])
    merged_pages = pages.copy()
    merged_pages[has_page] = np.unique(keys, return_inverse=True, axis=0)[1]
    return merged_pages


def _collect_label_data(glyphs: Glyphs) -> LabelData:
    """Return `LabelData` with pre-review labels, since a review removes the clearest errors."""
    labels = glyphs.label_codes
    confirmed_classes = np.full(len(glyphs), -1)
    sample_weights = 1 / np.bincount(glyphs.copies)[glyphs.copies]
    if "corrections" in glyphs.summary.digests:
        records = glyphs.labelled.decided.iloc[glyphs.rows]
        confirmed_classes = np.where(records["correction"].isin(["", "drop"]), -1, labels)
        codes = {name: code for code, name in enumerate(glyphs.classes)}
        source_labels = records["source_label"].map(codes).fillna(-1).to_numpy(labels.dtype)
        # A label or class that is missing from the source carries no information on its noise.
        is_comparable = (source_labels >= 0) & np.isin(labels, source_labels)
        sample_weights[~is_comparable] = 0
        labels = np.where(is_comparable, source_labels, labels)
    groups = glyphs.group_codes
    pages = _merge_page_versions(get_page_codes(glyphs.labelled), groups, labels)
    return LabelData(
        labels, confirmed_classes, groups, pages, glyphs.copies, sample_weights, len(glyphs.classes)
    )


def _has_learnt_errors(predictions: Predictions, scores: LabelScores) -> bool:
    """Return True if `predictions` reproduce enough of the labels that `scores` suspects."""
    is_suspected = scores.probability[predictions.images] > params.CORRECTION_PROBABILITY
    learnt_count = np.sum(
        predictions.label_probability[is_suspected] > params.MIN_LEARNT_PROBABILITY
    )
    return bool(
        learnt_count
        >= max(params.MIN_LEARNT_FRACTION * is_suspected.sum(), params.MIN_LEARNT_COUNT)
    )


def _retrain_shape_recogniser(
    glyphs: Glyphs, features: np.ndarray, data: LabelData, labels: np.ndarray, threads: int
) -> list[Predictions]:
    """Return out-of-fold predictions trained on `labels`, or [] if no fold can be held out."""
    folds = make_group_folds(data.groups, data.copies, labels)
    if not all(len(fold.train) for fold in folds):
        return []

    def predict_fold(fold: Fold) -> Predictions:
        model = fit_shape_model(glyphs, features, fold.train, labels[fold.train], 0)
        probabilities = model.predict_proba(features[fold.test])
        return Predictions.from_probabilities(glyphs, fold.test, probabilities)

    return [concat_folds(map_in_threads(predict_fold, folds, min(threads, _MAX_PARALLEL_FITS)))]


def _map_cause_rows(cause: Cause, rows: np.ndarray) -> Cause:
    """Return `cause` with its row range mapped through `rows` to input rows."""
    if cause.kind != CauseKind.ROW_LAG:
        return cause
    return cause._replace(first=rows[cause.first], last=rows[cause.last])


@threadpool_limits.wrap(limits=1)  # makes the result independent of the thread count
def estimate_label_issues(
    glyphs: Glyphs,
    features: np.ndarray,
    predictions: Mapping[str, Predictions],
    threads: int,
    memoize: Memoizer = compute_uncached,
) -> LabelIssues:
    """Estimate the probability that each label is wrong, and detect systematic errors.

    Args:
        glyphs: The labelled dataset.
        features: Shape features, images x dimensions.
        predictions: Out-of-fold predictions by recogniser name; may be empty.
        threads: The number of worker threads.
        memoize: Caches the label-independent parts of the neighbor graph.

    Raises:
        NotPossible: If `glyphs` has fewer than 2 classes.
    """
    if len(glyphs.classes) < 2:
        raise NotPossible("there is only one class")
    restored_glyphs, features = _restore_dropped_images(glyphs, features, threads)
    retained_rows = np.searchsorted(restored_glyphs.rows, glyphs.rows)
    predictions = {
        name: replace(out_of_fold, images=retained_rows[out_of_fold.images])
        for name, out_of_fold in predictions.items()
    }
    data = _collect_label_data(restored_glyphs)
    graph = build_neighbor_graph(features, data.labels, data.groups, data.copies, threads, memoize)
    scorer = LabelScorer(data, graph)
    targets, scores = scorer.clean_labels()

    shape_predictions = predictions.get("shape")
    ignored_names = [
        name
        for name, predicted in predictions.items()
        if shape_predictions
        and is_trained_on_test_labels(
            predicted, shape_predictions, restored_glyphs.label_codes, graph
        )
    ]
    used_predictions = [
        predictions[name] for name in predictions if name not in [*ignored_names, "shape"]
    ]
    if shape_predictions and (
        restored_glyphs is not glyphs or _has_learnt_errors(shape_predictions, scores)
    ):
        cleaned_labels = np.where(
            scores.probability > params.CORRECTION_PROBABILITY, scores.alternative, data.labels
        )
        used_predictions += _retrain_shape_recogniser(
            restored_glyphs, features, data, cleaned_labels, threads
        )
    elif shape_predictions:
        used_predictions.append(shape_predictions)
    if used_predictions:
        scores = scorer.score_labels(targets, used_predictions)

    is_junk = detect_junk(restored_glyphs, compute_logit_margins(scores.logits))
    is_reviewed = data.confirmed_classes >= 0
    is_counted = ~is_junk & ~is_reviewed & np.isin(np.arange(len(restored_glyphs)), retained_rows)
    wrong_labels = np.array([np.nan, 0, is_counted.sum()])
    causes = []
    if scorer.is_countable(scores):
        wrong_labels = scorer.count_wrong_labels(scores, is_counted)
        causes = [_map_cause_rows(cause, restored_glyphs.rows) for cause in scorer.noise.causes]
    else:
        is_counted[:] = False
    probability = np.where(is_counted, scores.probability, 0).astype(float)
    is_explained = is_counted & (scores.alternative == scorer.noise.source)
    retained_index = np.full(len(restored_glyphs) + 1, MISSING)
    retained_index[retained_rows] = np.arange(len(retained_rows))
    neighbor_indices = graph.indices[retained_rows, :STORED_NEIGHBOR_COUNT]
    is_corrected = probability > params.CORRECTION_PROBABILITY
    return LabelIssues(
        probability=probability[retained_rows],
        corrected=np.where(is_corrected, scores.alternative, restored_glyphs.label_codes)[
            retained_rows
        ],
        alternative=scores.alternative[retained_rows],
        margin=scores.log_odds[retained_rows] - np.log(scores.model.noise_rate),
        is_disputed=scorer.find_disputed_labels(scores)[retained_rows],
        cause_index=np.where(is_explained, scorer.noise.cause_index, -1)[retained_rows],
        is_junk=is_junk[retained_rows],
        is_decided=is_reviewed[retained_rows],
        neighbors=retained_index[np.where(neighbor_indices == MISSING, -1, neighbor_indices)],
        wrong_labels=wrong_labels,
        causes=np.array(causes, int).reshape(-1, len(Cause._fields)),
        confusable_pairs=scorer.confusable_pairs,
        ignored=np.array(ignored_names, str),
    )
