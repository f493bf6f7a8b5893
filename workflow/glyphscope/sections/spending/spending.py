"""The error reduction from each way to improve the data, scored on the same held-out images."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.artifacts import ALL, CLEANED, HALF, THINNED
from glyphscope.errors import NotPossible
from glyphscope.label_issues.records import LabelIssues
from glyphscope.recognisers.task import PredictionsByTrainingSet
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.recognisers.recognisers import list_user_recognisers
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate, estimate_paired_difference
from glyphscope.utils.partitions import make_dense_codes

CORRECT_LABELS_OPTION = "correcting the doubtful labels"
MORE_IMAGES_OPTION = "doubling the images"
NEW_GROUPS_OPTION = "doubling the writers"
SAME_GROUPS_OPTION = "doubling the images of the same writers"


def _compute_image_gains(
    errors: np.ndarray,
    cleaned_errors: np.ndarray,
    seeds: list[PredictionsByTrainingSet],
    is_scored: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return each option's error reduction per image, by descending mean.

    The gain from correcting labels is measured. The gain from doubling is extrapolated: it is
    assumed to remove the same fraction of the error as the previous doubling.
    """
    half_trainings = {MORE_IMAGES_OPTION: HALF}
    if THINNED in seeds[0]:
        half_trainings = {NEW_GROUPS_OPTION: HALF, SAME_GROUPS_OPTION: THINNED}
    gains = {CORRECT_LABELS_OPTION: errors - cleaned_errors}
    for option, training in half_trainings.items():
        half_errors = np.mean([seed[training].error[is_scored] for seed in seeds], axis=0)
        scale = errors.mean() / half_errors.mean() if half_errors.any() else 1
        gains[option] = (half_errors - errors) * scale
    return dict(sorted(gains.items(), key=lambda item: -item[1].mean()))


def _generate_findings(
    recogniser: str, error: float, gains: dict[str, Estimate], tied_options: list[str]
) -> Iterator[Finding]:
    """Yield the findings of `recogniser`. `gains` is in descending order."""
    best, *other_options = gains
    gain_values = {option: list(map(float, gain)) for option, gain in gains.items()}
    values = {
        "recogniser": recogniser,
        "error": error,
        "gains": gain_values,
        "best_options": [] if gains[best].low <= 0 else [best, *tied_options],
    }
    yield Finding("recommendation", values)
    if gains[best].low > 0:
        for option in other_options:
            if option not in tied_options:
                values = {"recogniser": recogniser, "option": option, "gain": gain_values[option]}
                yield Finding("alternative", values)


def run(inputs: Inputs) -> Result:
    full = inputs.get_predictions(Need.PREDICTIONS)
    cleaned = inputs.get_predictions(Need.CLEANED)
    if not (subsampled := inputs.get_predictions(Need.SMALLER)):
        raise NotPossible(
            "no recogniser was trained on half of the set, which is too small for that"
        )
    # Probably wrong labels are not scored, since agreeing with one is not a gain.
    issues: LabelIssues = inputs.get_artifact(Need.DOUBTS)
    is_trusted = issues.probability < 0.5
    rows = []
    findings: list[Finding] = []
    user_names = list_user_recognisers(inputs)
    if user_names and subsampled.keys().isdisjoint(user_names):
        findings.append(Finding("no_learning_curve", {"recogniser": user_names[0]}))
    for name in sorted(
        subsampled, key=lambda name: (name not in user_names, full[name][0][ALL].error.mean())
    ):
        test_images = subsampled[name][0][HALF].images
        is_scored = is_trusted[test_images]
        test_errors = full[name][0][ALL].error[test_images]
        cleaned_errors = cleaned[name][0][CLEANED].error if cleaned[name][0] else test_errors
        errors = test_errors[is_scored]
        units = make_dense_codes(inputs.glyphs.units[test_images[is_scored]])
        image_gains = _compute_image_gains(
            errors, cleaned_errors[is_scored], subsampled[name], is_scored
        )
        gains = {
            option: estimate_paired_difference(values, np.zeros(len(errors)), units)[0]
            for option, values in image_gains.items()
        }
        best, *other_options = gains
        tied_options = [
            option
            for option in other_options
            if estimate_paired_difference(image_gains[best], image_gains[option], units)[0].low <= 0
        ]
        is_significant = gains[best].low > 0 and not tied_options
        rows += [
            (name, option, *gain, errors.mean(), is_significant and option == best)
            for option, gain in gains.items()
        ]
        findings += _generate_findings(name, float(errors.mean()), gains, tied_options)
    columns = ["recogniser", "option", "gain", "low", "high", "error", "best"]
    return Result({"spending": pd.DataFrame(rows, columns=columns)}, findings)
