"""The error on a field dataset: measured from its labels, or estimated without them.

Only a complete or randomly sampled set of labels measures the error.
"""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from glyphscope.artifacts import ALL, REFERENCE_ONLY
from glyphscope.dataset.field import MIN_SAMPLE_COMPLETION, SAMPLE_SIZE, FieldDataset
from glyphscope.errors import InputError, NotPossible
from glyphscope.recognisers.task import (
    Predictions,
    compute_confidence,
    group_by_recogniser,
    predict_from_neighbors,
)
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.recognisers.recognisers import (
    concat_recogniser_tables,
    find_top_confusion,
    tabulate_class_errors,
    tabulate_confusions,
)
from glyphscope.sections.result import Finding, Result
from glyphscope.shift import Coverage
from glyphscope.shift.metrics import (
    bound_shifted_fraction,
    compute_prediction_margins,
    estimate_error_by_disagreement,
    estimate_field_error,
    is_low_confidence,
)
from glyphscope.shift.predict import predict_field_from_neighbors
from glyphscope.shift.selection import select_diverse_samples
from glyphscope.stats.intervals import Estimate, estimate_proportion
from glyphscope.utils.partitions import make_dense_codes

# Fraction of the images. The unlabelled remainder cannot change the error much, even if biased.
_COMPLETE_FRACTION = 0.98
_SIGNIFICANCE_LEVEL = 0.002  # of each of three tests, so under 1% of random samples are rejected
_MIN_EXPECTED_COUNT = 5  # images in a cell, the conventional limit for a chi-square test
_MISSING_ESTIMATE = Estimate(np.nan, np.nan, np.nan)
_MEASURED_COLUMNS = "error", "low", "high"
_ESTIMATED_COLUMNS = "estimated_error", "estimated_low", "estimated_high"
_LEARNT_COLUMNS = "learnt_error", "learnt_low", "learnt_high"


def get_field_predictions(inputs: Inputs, training: str = ALL) -> dict[str, Predictions]:
    """Return the field predictions of each recogniser for the training set `training`."""
    return {
        key.recogniser: predictions
        for key, predictions in inputs.iter_artifacts(Need.TRANSFERS)
        if key.training == training
    }


def get_primary_recogniser(inputs: Inputs, names: list[str]) -> str:
    """Return `field.recogniser` if set; otherwise prefer an external one, then cnn, then shape."""
    requested = inputs.settings["field.recogniser"]
    if requested and requested not in names:
        raise InputError(f"field.recogniser: expected one of {', '.join(names)}; got `{requested}`")
    return str(requested or min(names, key=lambda name: (name == "shape", name == "cnn")))


def predict_class_names(inputs: Inputs) -> np.ndarray:
    """Return the class names that `shape` predicts, or "" if there are too few labels to train."""
    try:
        return inputs.field.get_class_names(get_field_predictions(inputs)["shape"].classes[:, 0])
    except NotPossible:
        return np.full(len(inputs.field.query_rows), "", object)


def choose_recogniser(inputs: Inputs, predictions: Mapping[str, Predictions]) -> str:
    """Return the primary recogniser's name, or `shape` if its confidence is constant."""
    name = get_primary_recogniser(inputs, list(predictions))
    return name if np.ptp(compute_confidence(predictions[name])) else "shape"


def select_images_to_label(
    inputs: Inputs, predictions: Predictions | None, is_candidate: np.ndarray
) -> np.ndarray:
    """Return the images to label, as indices of the field's queries, the most informative first.

    At most one image is selected from each duplicate cluster. Junk, duplicates of reference images
    and the random sample are never selected.
    """
    field = inputs.field
    coverage: Coverage = inputs.get_artifact(Need.COVERAGE)
    clusters = field.target.copies[field.query_rows]
    is_eligible = ~coverage.is_junk & (coverage.duplicate_index < 0)
    is_eligible &= ~np.isin(clusters, field.target.copies[field.sample])
    indices = np.flatnonzero(is_candidate & is_eligible)
    indices = np.sort(indices[np.unique(clusters[indices], return_index=True)[1]])
    features = inputs.get_artifact(Need.FIELD_SHAPES).features[field.query_rows[indices]]
    confidence = compute_confidence(predictions)[indices] if predictions else None
    selected: np.ndarray = indices[
        select_diverse_samples(features, confidence, inputs.settings["field.picks"])
    ]
    return selected


class Basis(StrEnum):
    """The evidence from which the reported error is computed."""

    ALL_LABELS = "all labels"
    RANDOM_SAMPLE = "random sample"  # the images of `random_sample.csv`
    PARTIAL_LABELS = "partial labels"  # the user's selection, with no detectable bias
    ESTIMATE = "estimate"


def _is_representative(
    predictions: Predictions, is_selected: np.ndarray, is_remaining: np.ndarray
) -> bool:
    """Return True if both subsets agree in confidence and in predicted class frequencies."""
    from scipy.stats import chi2_contingency, ks_2samp

    confidence = compute_confidence(predictions)
    confidence_test = ks_2samp(confidence[is_selected], confidence[is_remaining], method="asymp")
    classes = predictions.classes[:, 0]
    counts = np.array(
        [
            np.bincount(classes[rows], minlength=classes.max() + 1)
            for rows in (is_selected, is_remaining)
        ]
    )
    # Adjacent classes are pooled until the smaller set expects enough images in each cell.
    expected = counts.sum(axis=0) * counts.sum(axis=1).min() / counts.sum()
    cells = (expected.cumsum() - expected) // _MIN_EXPECTED_COUNT
    pooled = np.array([np.bincount(cells.astype(int), row) for row in counts])
    class_test = chi2_contingency(pooled[:, pooled.any(axis=0)])
    return bool(min(confidence_test.pvalue, class_test.pvalue) >= _SIGNIFICANCE_LEVEL)


def _is_biased_to_informative(
    inputs: Inputs, predictions: dict[str, Predictions], is_selected: np.ndarray, pool_size: int
) -> bool:
    """Return True if `is_selected` marks significantly many of the top active-learning samples."""
    from scipy.stats import hypergeom

    selected_count = int(is_selected.sum())
    primary = predictions[choose_recogniser(inputs, predictions)]
    selected = select_images_to_label(inputs, primary, np.ones_like(is_selected))[:selected_count]
    p_value = hypergeom.sf(
        is_selected[selected].sum() - 1, pool_size, selected_count, len(selected)
    )
    return bool(p_value < _SIGNIFICANCE_LEVEL)


def is_plausibly_random(inputs: Inputs, is_selected: np.ndarray, is_remaining: np.ndarray) -> bool:
    """Return True if `is_selected` marks enough images, and no test detects selection bias."""
    pool_size = int((is_selected | is_remaining).sum())
    required_count = min(MIN_SAMPLE_COMPLETION * SAMPLE_SIZE, pool_size / 2)
    if not is_remaining.any() or is_selected.sum() < required_count:
        return False
    # The user's selection can depend only on predictions from before training on field images.
    predictions = get_field_predictions(inputs) | get_field_predictions(inputs, REFERENCE_ONLY)
    if not _is_representative(predictions["shape"], is_selected, is_remaining):
        return False
    return not _is_biased_to_informative(inputs, predictions, is_selected, pool_size)


def select_scored_images(inputs: Inputs, is_unseen: np.ndarray) -> tuple[Basis, np.ndarray]:
    """Return the basis of the error, and for each field image whether its label is scored."""
    field = inputs.field
    is_labelled = is_unseen & (field.target_labels >= 0)
    is_sampled = is_labelled & field.is_sampled
    if not is_labelled.any():
        return Basis.ESTIMATE, is_labelled
    if is_labelled.sum() >= _COMPLETE_FRACTION * is_unseen.sum():
        return Basis.ALL_LABELS, is_labelled
    if (is_sampled & field.is_held_out).any():
        return Basis.RANDOM_SAMPLE, is_sampled
    if is_plausibly_random(inputs, is_labelled, is_unseen & ~is_labelled):
        return Basis.PARTIAL_LABELS, is_labelled
    if field.has_complete_sample and is_sampled.any():
        return Basis.RANDOM_SAMPLE, is_sampled
    return Basis.ESTIMATE, is_labelled


def _get_reference_predictions(inputs: Inputs) -> dict[str, Predictions]:
    """Return each recogniser's held-out predictions for the reference."""
    keyed_predictions = (
        (key.key, predictions)
        for key, predictions in inputs.iter_artifacts(Need.REFERENCE_PREDICTIONS)
    )
    reference = {
        name: seeds[0][ALL] for name, seeds in group_by_recogniser(keyed_predictions).items()
    }
    return reference | {
        "nearest": predict_from_neighbors(
            inputs.field.datasets[0], inputs.get_artifact(Need.REFERENCE_LISTS)
        )
    }


def _get_unseen_mask(field: FieldDataset, coverage: Coverage) -> np.ndarray:
    """Return a mask of the field images that are neither training images nor their duplicates."""
    clusters = field.target.copies
    return ~np.isin(clusters, clusters[field.is_training | (coverage.duplicate_index >= 0)])


class _Scorer:
    """Measures and estimates the field error of each recogniser."""

    def __init__(self, inputs: Inputs) -> None:
        field = inputs.field
        self.field = field
        coverage: Coverage = inputs.get_artifact(Need.COVERAGE)
        self.reference_predictions = _get_reference_predictions(inputs)
        self.is_unseen = _get_unseen_mask(field, coverage)
        self.unseen_units = make_dense_codes(field.target.units[self.is_unseen])
        self.basis, self.is_scored = select_scored_images(inputs, self.is_unseen)
        self.is_learnt = field.is_training & (coverage.duplicate_index < 0)
        self.is_learnt_sample = self.basis is Basis.ESTIMATE and is_plausibly_random(
            inputs, self.is_learnt, self.is_unseen
        )

    def _compute_proportion(self, errors: np.ndarray, is_counted: np.ndarray) -> Estimate:
        units = make_dense_codes(self.field.target.units[is_counted])
        return estimate_proportion(errors[is_counted], units) if len(units) else _MISSING_ESTIMATE

    def measure_error(self, predictions: Predictions) -> Estimate:
        measured = self._compute_proportion(predictions.error, self.is_scored)
        if self.basis is not Basis.RANDOM_SAMPLE:
            return measured
        # Skipped images are not missing at random, so the interval allows for either outcome.
        is_sampled = self.field.is_sampled & self.is_unseen
        best_case, worst_case = (
            self._compute_proportion(np.where(self.is_scored, predictions.error, error), is_sampled)
            for error in (0, 1)
        )
        return Estimate(
            measured.value, min(measured.low, best_case.low), max(measured.high, worst_case.high)
        )

    def measure_error_on_learnt(self, name: str, previous: dict[str, Predictions]) -> Estimate:
        """Return the error of `previous` on the field's training images, or NaN if not random."""
        if not self.is_learnt_sample or name not in previous:
            return _MISSING_ESTIMATE
        return self._compute_proportion(previous[name].error, self.is_learnt)

    def bound_shifted_fraction(self, shape: Predictions) -> float:
        if not self.is_unseen.any():
            return np.nan
        reference = self.reference_predictions["shape"]
        margins = compute_prediction_margins(shape)[self.is_unseen]
        return bound_shifted_fraction(
            compute_prediction_margins(reference),
            reference.error.mean(),
            margins,
            self.unseen_units,
        )

    def estimate_error(
        self, name: str, predictions_by_recogniser: dict[str, Predictions]
    ) -> Estimate:
        if not self.is_unseen.any():
            return _MISSING_ESTIMATE
        shape = self.reference_predictions["shape"]
        bias = 0.0
        if name == "shape":
            error_probabilities = is_low_confidence(shape, predictions_by_recogniser[name]).astype(
                float
            )
        else:
            error_probabilities = estimate_error_by_disagreement(
                predictions_by_recogniser[name], predictions_by_recogniser["shape"], shape
            )
            if reference := self.reference_predictions.get(name):
                bias = (
                    estimate_error_by_disagreement(reference, shape, shape).mean()
                    - reference.error.mean()
                )
        shifted_fraction = self.bound_shifted_fraction(predictions_by_recogniser["shape"])
        return estimate_field_error(
            error_probabilities[self.is_unseen], bias, self.unseen_units, shifted_fraction
        )

    def make_row(
        self, name: str, current: dict[str, Predictions], previous: dict[str, Predictions]
    ) -> dict[str, Any]:
        was_retrained = name in previous and self.field.is_training.any()
        reference = self.reference_predictions.get(name)
        return {
            "recogniser": name,
            **dict(zip(_MEASURED_COLUMNS, self.measure_error(current[name]), strict=True)),
            **dict(zip(_ESTIMATED_COLUMNS, self.estimate_error(name, current), strict=True)),
            "home_error": np.nan if reference is None else reference.error.mean(),
            "images": self.is_unseen.sum(),
            "labelled": self.is_scored.sum(),
            "learnt": self.field.is_training.sum(),
            "error_before": self.measure_error(previous[name]).value if was_retrained else np.nan,
            "estimated_before": self.estimate_error(name, previous).value
            if was_retrained
            else np.nan,
            "basis": self.basis.value,
            "shifted_high": self.bound_shifted_fraction(current["shape"]),
            **dict(zip(_LEARNT_COLUMNS, self.measure_error_on_learnt(name, previous), strict=True)),
        }


def _generate_prediction_columns(
    field: FieldDataset, predictions_by_recogniser: dict[str, Predictions]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (column name, values) pairs. The first recogniser's column names have no suffix."""
    for index, (name, predictions) in enumerate(predictions_by_recogniser.items()):
        suffix = f"_{name}" if index else ""
        yield f"predicted{suffix}", field.get_class_names(predictions.classes[:, 0])
        if name != "nearest":
            yield f"confidence{suffix}", predictions.probabilities[:, 0].astype(float).round(4)


def _tabulate_errors(
    field: FieldDataset, predictions: Predictions, is_scored: np.ndarray
) -> dict[str, pd.DataFrame]:
    labels = field.target_labels[is_scored]
    predicted = predictions.classes[is_scored, 0]
    class_errors = tabulate_class_errors(
        field.classes, labels, predictions.error[is_scored], field.target.units[is_scored]
    )
    pairs = pd.DataFrame(
        {"label": field.get_class_names(labels), "predicted": field.get_class_names(predicted)}
    )
    confusions = tabulate_confusions(pairs[labels != predicted], class_errors)
    return {"transfer_classes": class_errors, "transfer_confusions": confusions}


def is_measured(row: Any) -> bool:
    """Return True if the error in `row`, of the table `transfer`, is measured from labels."""
    return bool(row.basis != Basis.ESTIMATE)


def get_field_error(row: Any) -> Estimate:
    """Return the measured error of `row` if it has one, and otherwise the estimated error."""
    if is_measured(row):
        return Estimate(row.error, row.low, row.high)
    return Estimate(row.estimated_error, row.estimated_low, row.estimated_high)


def _make_error_finding(row: Any) -> Finding:
    values = {
        "recogniser": row.recogniser,
        "error": list(get_field_error(row)),
        "reference_error": None if pd.isna(row.home_error) else row.home_error,
    }
    if is_measured(row):
        return Finding("measured_error", values | {"labelled_count": row.labelled})
    return Finding("estimated_error", values)


def _generate_remarks(field: FieldDataset, row: Any) -> Iterator[Finding]:
    """Yield the findings that the report's summary repeats. `row` is the primary recogniser's."""
    if not row.images:
        yield Finding("no_unseen_images")
    if pd.notna(row.estimated_before):
        values = {
            "learnt_count": row.learnt,
            "is_estimate": not is_measured(row),
            "error_before": row.error_before if is_measured(row) else row.estimated_before,
            "error_after": get_field_error(row).value,
        }
        yield Finding("retraining_gain", values)
    if pd.notna(row.learnt_error):
        error = [row.learnt_error, row.learnt_low, row.learnt_high]
        yield Finding("error_before_retraining", {"recogniser": row.recogniser, "error": error})
    if field.has_unknown_labels:
        reference_classes, field_classes = (list(glyphs.classes) for glyphs in field.datasets)
        values = {"field_classes": field_classes, "reference_classes": reference_classes}
        yield Finding("unmatched_labels", values)
    if row.labelled and not is_measured(row):
        values = {"labelled_count": row.labelled, "error": row.error}
        yield Finding("unrepresentative_labels", values)


def _generate_findings(
    field: FieldDataset, tables: Mapping[str, pd.DataFrame]
) -> Iterator[Finding]:
    primary, *other_rows = tables["transfer"].itertuples()
    if not primary.images:
        yield from _generate_remarks(field, primary)
        return
    yield _make_error_finding(primary)
    yield from _generate_remarks(field, primary)
    if not is_measured(primary):
        values = {"recogniser": primary.recogniser, "max_shifted_fraction": primary.shifted_high}
        yield Finding("estimation_method", values)
    elif primary.labelled < primary.images:
        values = {"image_count": primary.images, "error": primary.estimated_error}
        yield Finding("overall_estimate", values)
    confusions = tables["transfer_confusions"]
    yield from find_top_confusion(confusions[confusions["recogniser"] == primary.recogniser])
    yield from map(_make_error_finding, other_rows)
    if duplicate_count := len(field.target) - primary.images - primary.learnt:
        yield Finding("excluded_duplicates", {"duplicate_count": duplicate_count})


def _get_current_predictions(inputs: Inputs) -> dict[str, Predictions]:
    """Return the predictions of every recogniser, with the primary one first."""
    current = get_field_predictions(inputs)
    primary = get_primary_recogniser(inputs, list(current))
    nearest = predict_field_from_neighbors(inputs.field, inputs.get_artifact(Need.FIELD_LISTS))
    return {primary: current[primary]} | current | {"nearest": nearest}


def tabulate_field_predictions(inputs: Inputs) -> pd.DataFrame:
    """Return the table `predictions` of a field set."""
    field = inputs.field
    coverage: Coverage = inputs.get_artifact(Need.COVERAGE)
    return field.target.labelled.patterns[["row", "id", "label"]].assign(
        **dict(_generate_prediction_columns(field, _get_current_predictions(inputs))),
        covered=coverage.is_covered,
        scored=select_scored_images(inputs, _get_unseen_mask(field, coverage))[1],
    )


def run(inputs: Inputs) -> Result:
    field = inputs.field
    current = _get_current_predictions(inputs)
    previous = get_field_predictions(inputs, REFERENCE_ONLY)
    scorer = _Scorer(inputs)
    tables = concat_recogniser_tables(
        {
            name: _tabulate_errors(field, predictions, scorer.is_scored)
            for name, predictions in current.items()
        }
    )
    tables["transfer"] = pd.DataFrame(
        [scorer.make_row(name, current, previous) for name in current]
    )
    primary = next(iter(current.values()))
    arrays = {  # the columns of the table `predictions` that the page shows
        "row": field.target.rows,
        "label": field.target.names(np.arange(len(field.target))).astype(str),
        "predicted": field.get_class_names(primary.classes[:, 0]).astype(str),
        "confidence": primary.probabilities[:, 0].astype(float).round(4),
        "scored": scorer.is_scored,
    }
    return Result(tables, list(_generate_findings(field, tables)), arrays=arrays)
