"""Select a ranked, diverse list of images to label, and predict the labels of the others."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from glyphscope.dataset.field import FieldDataset
from glyphscope.errors import NotPossible
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.sections.transfer.transfer import (
    choose_recogniser,
    get_field_predictions,
    select_images_to_label,
    tabulate_field_predictions,
)

if TYPE_CHECKING:  # it imports scikit-learn, which a fully labelled set does not need
    from glyphscope.shift.labelling import LabellingRound

_COLUMNS_BY_TABLE = {
    "label_next": ["rank", "row", "id", "predicted", "confidence"],
    "random_sample": ["row", "id", "label", "labelled"],
    "predictions": ["row", "id", "predicted", "confidence", "accepted", "reason"],
    "prediction_error": ["scope", "basis", "images", "error", "low", "high"],
}


def _get_candidate_mask(field: FieldDataset) -> np.ndarray:
    """Return a mask of the field's query images that are candidates for labelling.

    If every image has a label, labelled images are candidates for confirmation.
    """
    is_new = ~np.isin(field.target.copies[field.query_rows], field.target.copies[field.is_training])
    lacks_label = field.target_labels[field.query_rows] < 0
    is_candidate: np.ndarray = is_new & (lacks_label | ~lacks_label.any())
    return is_candidate


def _tabulate_picks(
    field: FieldDataset, query_indices: np.ndarray, predictions: pd.DataFrame | None
) -> pd.DataFrame:
    """Return the table `label_next`. `predictions` has one row per query image."""
    table = field.target.labelled.patterns.iloc[field.query_rows[query_indices]].assign(
        rank=np.arange(len(query_indices)) + 1, predicted="", confidence=np.nan
    )
    if predictions is not None:
        for column in "predicted", "confidence":
            table[column] = predictions[column].to_numpy()[query_indices]
    return table[_COLUMNS_BY_TABLE["label_next"]]


def _tabulate_sample(field: FieldDataset) -> pd.DataFrame:
    sample = field.target.labelled.patterns.iloc[field.sample][["row", "id", "label"]]
    return sample.assign(labelled=field.target_labels[field.sample] >= 0)


def _analyse_field(inputs: Inputs) -> Result:
    field = inputs.field
    tables = {"random_sample": _tabulate_sample(field)}
    try:
        predictions_by_recogniser = get_field_predictions(inputs)
    except NotPossible:
        recogniser = None
        predictions = None
        suggestions = None
    else:
        recogniser = choose_recogniser(inputs, predictions_by_recogniser)
        predictions = predictions_by_recogniser[recogniser]
        tables["predictions"] = tabulate_field_predictions(inputs)
        suggestions = pd.DataFrame(
            {
                "predicted": field.get_class_names(predictions.classes[:, 0]),
                "confidence": predictions.probabilities[:, 0].astype(float).round(4),
            }
        )
    selected = select_images_to_label(inputs, predictions, _get_candidate_mask(field))
    tables["label_next"] = _tabulate_picks(field, selected, suggestions)
    values = {
        "image_count": len(selected),
        "recogniser": recogniser,
        "has_unlabelled": bool((field.target_labels < 0).any()),
    }
    return Result(tables, [Finding("selection", values)] if len(selected) else [])


def _make_round(inputs: Inputs) -> "LabellingRound":
    from glyphscope.shift.labelling import LabellingRound

    field = inputs.field
    is_junk = np.zeros(len(field.target), bool)
    is_junk[field.query_rows] = inputs.get_artifact(Need.COVERAGE).is_junk
    return LabellingRound(
        inputs.get_artifact(Need.FIELD_SHAPES).features,
        field.target_labels,
        field.target.copies,
        field.target.units,
        is_junk,
        int(field.is_reviewed.sum()),
    )


def _tabulate_predictions(field: FieldDataset, labelling: "LabellingRound") -> pd.DataFrame:
    return field.target.labelled.patterns.iloc[field.query_rows][["row", "id"]].assign(
        predicted=field.get_class_names(labelling.predicted),
        confidence=labelling.confidence.round(4),
        accepted=labelling.is_accepted,
        reason=labelling.rejection_reasons.astype(object),
    )


def _tabulate_errors(field: FieldDataset, labelling: "LabellingRound") -> pd.DataFrame:
    rows = [("all", "calibration", len(labelling.unlabelled), *labelling.estimate_error())]
    if accepted_count := int(labelling.is_accepted.sum()):
        error = labelling.estimate_accepted_error()
        rows.append(("accepted", "calibration", accepted_count, *error))
    if measured := labelling.measure_sample_error(field.sample):
        rows.append(("sample", "random sample", len(field.sample), *measured))
    return pd.DataFrame(rows, columns=_COLUMNS_BY_TABLE["prediction_error"])


def _generate_prediction_findings(
    labelling: "LabellingRound", errors: pd.DataFrame
) -> Iterator[Finding]:
    from glyphscope.shift.labelling import MAX_GAP_FRACTION

    values_by_scope = {
        row.scope: {"image_count": row.images, "error": [row.error, row.low, row.high]}
        for row in errors.itertuples()
    }
    label_count = len(labelling.labelled)
    yield Finding("predictions", values_by_scope["all"] | {"label_count": label_count})
    if "sample" in values_by_scope:
        yield Finding("sample_error", values_by_scope["sample"])
    if labelling.gap_fraction > MAX_GAP_FRACTION:
        yield Finding("label_gaps", {"gap_fraction": labelling.gap_fraction})
    elif "accepted" in values_by_scope:
        yield Finding("accepted_predictions", values_by_scope["accepted"])
    else:
        yield Finding("no_accepted_predictions")


def _analyse_single_set(inputs: Inputs) -> Result:
    field = inputs.field
    labelling = _make_round(inputs)
    tables = {}
    findings: list[Finding] = []
    if labelling.can_predict:
        tables["predictions"] = _tabulate_predictions(field, labelling)
        tables["prediction_error"] = _tabulate_errors(field, labelling)
        tables["random_sample"] = _tabulate_sample(field)
        findings += _generate_prediction_findings(labelling, tables["prediction_error"])
    picks = labelling.select_picks(inputs.settings["field.picks"])
    tables["label_next"] = _tabulate_picks(
        field, np.searchsorted(field.query_rows, picks), tables.get("predictions")
    )
    if len(picks):
        values = {
            "image_count": min(labelling.size, len(picks)),
            "is_representative": labelling.is_exploring,
        }
        findings.append(Finding("round", values))
    return Result(tables, findings)


def run(inputs: Inputs) -> Result:
    result = Result()
    if inputs.reference is not None:
        result = _analyse_field(inputs)
    elif inputs.plan.list_keys(Need.COVERAGE):  # some image has no label
        result = _analyse_single_set(inputs)
    empty_tables = {name: pd.DataFrame(columns=names) for name, names in _COLUMNS_BY_TABLE.items()}
    return Result({**empty_tables, **result.tables}, result.findings)
