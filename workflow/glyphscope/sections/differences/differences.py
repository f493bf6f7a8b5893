"""Find the differences that are both statistically significant and large in effect size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from glyphscope.dataset.field import FieldDataset
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.sections.transfer.transfer import get_field_predictions
from glyphscope.shift import REFERENCE_UNCOVERED_FRACTION, Coverage
from glyphscope.shift.metrics import measure_glyphs

_MAX_SAMPLE_SIZE = 3000  # images measured in each dataset
_MAX_EXAMPLE_CLASSES = 15
_EXAMPLE_QUANTILE = 0.6  # slightly past the median, in the direction of the difference
_MIN_EFFECT_SIZE = 0.3  # within-class standard deviations (heuristic)
_MIN_Z_SCORE = 3.3  # gives about 1% false positives over a dozen measures of equal datasets
# Fractions of the images that correspond to an effect size of 1 (heuristic).
_NOVEL_FRACTION_SCALE = 0.05
_CLASS_SHIFT_SCALE = 0.2
# A measured difference with effect size 1 also reduces coverage, and must rank above it.
_MAX_COVERAGE_EFFECT_SIZE = 0.9


class Difference(NamedTuple):
    """A row of the table `differences`, before the significance test."""

    measure: str
    reference: float
    field: float
    effect: float  # in within-class standard deviations
    z_score: float
    classes: tuple[str, ...] = ()  # the new classes, or the class whose frequency changed most
    undone: bool = False  # True if normalisation removes the difference before recognition


class _Measure(NamedTuple):
    min_std: float  # avoids inflated effect sizes in datasets with almost no variance (heuristic)
    is_logarithm: bool = False
    max_std: float = np.inf


_MEASURES = {
    "size": _Measure(0.12, is_logarithm=True),
    "resolution": _Measure(0.3, is_logarithm=True),
    "aspect": _Measure(0.15, is_logarithm=True),
    "stroke width": _Measure(0.15, is_logarithm=True),
    "slant": _Measure(0.12),
    "contrast": _Measure(0.15),
    "polarity": _Measure(0.2),
    # Box lines cause many errors, so a fixed deviation reports them from 3% of the field images.
    "box lines": _Measure(0.1, max_std=0.1),
    "clutter": _Measure(0.25),
}


def _compare_measurements(
    reference: pd.DataFrame, field: pd.DataFrame, normalised_measures: set[str]
) -> Iterator[Difference]:
    """Compare each measure within classes, so that class frequencies have no effect.

    `reference` and `field` have a row for each image, indexed by class code.
    """
    class_means = reference.groupby(level=0).mean()
    field = field[field.index.isin(class_means.index)]
    if min(len(reference), len(field)) < 2:
        return
    for name, measure in _MEASURES.items():
        expected = class_means[name][field.index].to_numpy()
        reference_residuals = reference[name].to_numpy() - class_means[name][reference.index]
        field_residuals = field[name] - expected
        reference_variance = reference_residuals.var()
        field_variance = field_residuals.var()
        pooled_std = np.sqrt((reference_variance + field_variance) / 2)
        std = np.clip(pooled_std, measure.min_std, measure.max_std)
        standard_error = np.sqrt(
            reference_variance / len(reference) + field_variance / len(field) + 1e-12
        )
        shift = abs(field_residuals.mean())
        means = expected.mean(), field[name].mean()
        reference_mean, field_mean = np.exp(means) if measure.is_logarithm else means
        yield Difference(
            name,
            reference_mean,
            field_mean,
            shift / std,
            shift / standard_error,
            undone=name in normalised_measures,
        )


def _sample_images(glyphs: Glyphs, is_usable: np.ndarray | bool = True) -> np.ndarray:
    """Return the sorted indices of a seeded sample without duplicates."""
    order = glyphs.permute_patterns(0)
    is_eligible = (glyphs.copies == np.arange(len(glyphs))) & is_usable
    return np.sort(order[is_eligible[order]][:_MAX_SAMPLE_SIZE])


def _find_new_classes(field: FieldDataset, classes: np.ndarray) -> Iterator[Difference]:
    """Find classes absent from the reference. After retraining, predicted classes count too."""
    labels = classes[(field.target_labels >= 0) | field.is_training.any()]
    if len(new_labels := labels[labels >= len(field.datasets[0].classes)]):
        fraction = len(new_labels) / len(labels)
        effect_size = 1 + fraction / _NOVEL_FRACTION_SCALE
        names = tuple(field.get_class_names(np.unique(new_labels)).tolist())
        yield Difference("new class", 0, fraction, effect_size, np.inf, names)


def _compare_coverage(
    field: FieldDataset, coverage: Coverage, classes: np.ndarray
) -> Iterator[Difference]:
    is_counted = ~coverage.is_junk & (classes < len(field.datasets[0].classes))
    if not is_counted.any() or not coverage.held_out_count:
        return
    fraction = float(np.mean(~coverage.is_covered[is_counted]))
    excess = max(fraction - REFERENCE_UNCOVERED_FRACTION, 0)
    # The square root stabilises the variance of small counts.
    standard_error = np.sqrt(1 / is_counted.sum() + 1 / coverage.held_out_count) / 2
    z_score = (np.sqrt(fraction) - np.sqrt(REFERENCE_UNCOVERED_FRACTION)) / standard_error
    effect_size = min(excess / _NOVEL_FRACTION_SCALE, _MAX_COVERAGE_EFFECT_SIZE)
    yield Difference(
        "unfamiliar shapes", REFERENCE_UNCOVERED_FRACTION, fraction, effect_size, z_score
    )


def _compare_class_frequencies(
    field: FieldDataset, coverage: Coverage, classes: np.ndarray
) -> Iterator[Difference]:
    """Compare class frequencies, discounting uncovered images, which are often misclassified."""
    reference_counts = np.bincount(field.datasets[0].label_codes)
    class_count = len(reference_counts)
    field_counts = np.bincount(classes[~coverage.is_junk], minlength=class_count)[:class_count]
    if not field_counts.any() or class_count < 2:
        return
    reference_fractions = reference_counts / reference_counts.sum()
    field_fractions = field_counts / field_counts.sum()
    pooled_counts = reference_counts + field_counts
    pooled_fractions = pooled_counts / pooled_counts.sum()
    shifts = field_fractions - reference_fractions
    variances = pooled_fractions * (1 / reference_counts.sum() + 1 / field_counts.sum())
    error_allowance = np.mean(~coverage.is_covered & (field.target_labels < 0)) / 2
    # Total variation distance, less its expectation under sampling noise: E|Z| / 2 is about 0.4.
    distance = np.abs(shifts).sum() / 2 - 0.4 * np.sqrt(variances).sum() - error_allowance
    # Wilson-Hilferty: the cube root of a chi-square variable is approximately normal.
    degrees_of_freedom = class_count - 1
    root_variance = 2 / (9 * degrees_of_freedom)
    cube_root = np.cbrt(np.sum(shifts**2 / variances) / degrees_of_freedom)
    z_score = (cube_root - 1 + root_variance) / np.sqrt(root_variance)
    top_class = int(np.abs(shifts).argmax())
    yield Difference(
        "mix of classes",
        reference_fractions[top_class],
        field_fractions[top_class],
        max(distance, 0) / _CLASS_SHIFT_SCALE,
        z_score,
        (field.classes[top_class],),
    )


def _select_example_pairs(reference: pd.DataFrame, field: pd.DataFrame, measure: str) -> np.ndarray:
    """Return alternating reference and field rows: a pair per class, typical in `measure`."""
    rows = []
    shared_labels = field.index[field.index.isin(reference.index)]
    for label in shared_labels.value_counts().index[:_MAX_EXAMPLE_CLASSES]:
        reference_images = reference.loc[[label]]
        field_images = field.loc[[label]]
        shift = field_images[measure].mean() - reference_images[measure].mean()
        for images, direction in (reference_images, -shift), (field_images, shift):
            order = np.argsort(np.sign(direction) * images[measure].to_numpy(), kind="stable")
            rows.append(images["row"].iloc[order[int(_EXAMPLE_QUANTILE * len(order))]])
    return np.array(rows, int)


def _make_finding(row: Any) -> Finding:
    values = {
        "measure": row.measure,
        "reference": row.reference,
        "field": row.field,
        "classes": list(row.classes),
        "is_normalised": row.undone,
    }
    return Finding("difference", values)


def run(inputs: Inputs) -> Result:
    field = inputs.field
    coverage: Coverage = inputs.get_artifact(Need.COVERAGE)
    reference = field.datasets[0]
    predicted = get_field_predictions(inputs)["shape"].classes[:, 0]
    classes = np.where(field.target_labels >= 0, field.target_labels, predicted)
    differences = [
        *_find_new_classes(field, classes),
        *_compare_coverage(field, coverage, classes),
        *_compare_class_frequencies(field, coverage, classes),
    ]
    is_uncovered = ~coverage.is_covered & ~coverage.is_junk
    is_new = classes >= len(reference.classes)
    example_masks = {"new class": is_new, "unfamiliar shapes": is_uncovered & ~is_new}
    order = field.target.permute_patterns(0)
    arrays = {
        f"{name} rows": field.target.rows[order[mask[order]]]
        for name, mask in example_masks.items()
    }
    reference_sample = _sample_images(reference)
    field_sample = _sample_images(field.target, ~coverage.is_junk)
    if len(field_sample):
        reference_table = measure_glyphs(reference, reference_sample)
        reference_table["row"] = -1 - reference.rows[reference_sample]
        reference_table.index = reference.label_codes[reference_sample]
        field_table = measure_glyphs(field.target, field_sample)
        field_table["row"] = field.target.rows[field_sample]
        field_table.index = classes[field_sample]
        normalised_measures = {"polarity", "resolution"}
        if not field.target.recipe.has_native_size:
            normalised_measures.add("size")
        for difference in _compare_measurements(reference_table, field_table, normalised_measures):
            differences.append(difference)
            if difference.effect >= _MIN_EFFECT_SIZE:
                arrays[f"{difference.measure} rows"] = _select_example_pairs(
                    reference_table, field_table, difference.measure
                )
    table = pd.DataFrame(differences, columns=Difference._fields)
    table["found"] = (table["effect"] >= _MIN_EFFECT_SIZE) & (table.pop("z_score") >= _MIN_Z_SCORE)
    table = table.sort_values(["found", "undone", "effect"], ascending=[False, True, False])
    findings = list(map(_make_finding, table[table["found"]].itertuples()))
    return Result(
        {"differences": table.drop(columns="classes")},
        findings or [Finding("no_difference")],
        arrays=arrays,
    )
