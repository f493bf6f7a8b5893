"""Measure leakage in leave-one-out errors, and in predefined test and validation parts."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.recognisers.shape import fit_shape_model
from glyphscope.report.formatting import format_percent
from glyphscope.search.exact import search_prefixes
from glyphscope.search.patterns import make_patterns
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import estimate_proportion
from glyphscope.stats.learning_curve import LearningCurve, tabulate_measured_errors
from glyphscope.utils.partitions import make_dense_codes

_MEASURES = ("error", "error_without_copies", "error_strict")
_COLUMNS = ["part", "images", "with_copy", "with_group"]
_COLUMNS += [f"{name}{end}" for name in _MEASURES for end in ("", "_low", "_high")]


def _compute_errors(
    glyphs: Glyphs,
    test_indices: np.ndarray,
    train_indices: np.ndarray,
    keys: list[np.ndarray],
    threads: int,
) -> np.ndarray:
    """Return each test image's 1-NN error, excluding prototypes that share any of its `keys`."""
    all_images = make_patterns(glyphs.bits, glyphs.label_codes, keys)
    errors, _ = search_prefixes(all_images[test_indices], [all_images[train_indices]], threads)
    return errors[:, 0]


def tabulate_part_errors(glyphs: Glyphs, threads: int) -> pd.DataFrame:
    """Return the 1-NN error of each held-out part against the training part.

    It is measured with all prototypes, without each image's duplicates, and without its group too.
    """
    parts = glyphs.labelled.patterns["part"]
    rows = []
    train_indices = np.flatnonzero(parts == "train")
    for part in ("test", "validation") if len(train_indices) else ():
        members = np.flatnonzero(parts == part)
        if not len(test_indices := np.intersect1d(members, glyphs.queries)):
            continue
        keys = glyphs.copies, glyphs.group_codes
        leaks = [np.isin(key, key[train_indices]) for key in keys]
        errors = [
            _compute_errors(glyphs, test_indices, train_indices, [np.arange(len(glyphs))], threads)
        ]
        for key_count, is_leaked in enumerate(leaks, 1):  # only leaked images need another search
            errors.append(errors[-1].copy())
            needs_search = is_leaked[test_indices]
            errors[-1][needs_search] = _compute_errors(
                glyphs, test_indices[needs_search], train_indices, list(keys[:key_count]), threads
            )
        units = make_dense_codes(glyphs.units[test_indices])
        estimates = [
            value for image_errors in errors for value in estimate_proportion(image_errors, units)
        ]
        rows.append([part, len(members), *(leak[members].sum() for leak in leaks), *estimates])
    return pd.DataFrame(rows, columns=_COLUMNS)


def _measure_shape_error(inputs: Inputs, train: np.ndarray, test: np.ndarray) -> float | None:
    """Return the error of `shape` on `test`, or None if `train` has fewer than 2 classes."""
    labels = inputs.glyphs.label_codes
    if len(np.unique(labels[train])) < 2:
        return None
    features = inputs.get_artifact(Need.SHAPES)
    model = fit_shape_model(inputs.glyphs, features, train, labels[train], 0)
    return float(np.mean(model.predict_proba(features[test]).argmax(axis=1) != labels[test]))


def _generate_shape_findings(inputs: Inputs, table: pd.DataFrame) -> Iterator[Finding]:
    """Yield the error of `shape` on each part of `table` that leaks, trained on the given split."""
    glyphs = inputs.glyphs
    parts = glyphs.labelled.patterns["part"]
    train = np.flatnonzero(parts == "train")
    for row in table[table["with_copy"] + table["with_group"] > 0].itertuples():
        test = np.flatnonzero(parts == row.part)
        if (error := _measure_shape_error(inputs, train, test)) is None:
            continue
        values = {"part": row.part, "error": error, "deduplicated_error": None}
        if row.with_copy:
            deduplicated_train = train[~np.isin(glyphs.copies[train], glyphs.copies[test])]
            values["deduplicated_error"] = _measure_shape_error(inputs, deduplicated_train, test)
        yield Finding("shape_error", values)


def _generate_part_findings(table: pd.DataFrame) -> Iterator[Finding]:
    for row in table.itertuples():
        values = {
            "part": row.part,
            "image_count": row.images,
            "error": [row.error, row.error_low, row.error_high],
            "duplicate_leak_count": row.with_copy,
            "deduplicated_error": row.error_without_copies,
            "group_leak_count": row.with_group,
            "strict_error": row.error_strict,
        }
        yield Finding("part_error", values)


def tabulate_leakage_curves(plain: LearningCurve, strict: LearningCurve) -> pd.DataFrame:
    """Return the `plain` and `strict` errors at each prototype count."""
    sizes = pd.DataFrame({"prototypes": plain.sizes})
    curves = tabulate_measured_errors(plain), tabulate_measured_errors(strict, "error_strict")
    return pd.concat([sizes, *curves], axis=1)


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    curves = tabulate_leakage_curves(inputs.get_curve(), inputs.get_curve(strict=True))
    parts = tabulate_part_errors(glyphs, inputs.threads)
    findings = [*_generate_shape_findings(inputs, parts), *_generate_part_findings(parts)]
    plain_error, strict_error = map(float, curves.iloc[-1][["error", "error_strict"]])
    # The bias is reported only if the errors differ at the displayed precision.
    if format_percent(plain_error) != format_percent(strict_error):
        values = {
            "plain_error": plain_error,
            "strict_error": strict_error,
            "has_groups": bool(glyphs.summary.groups),
        }
        findings.append(Finding("leakage_bias", values))
    return Result({"leakage": curves, "part_errors": parts}, findings)
