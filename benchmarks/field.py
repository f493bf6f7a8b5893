"""Evaluate label-free error estimates and active learning on real pairs of datasets."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import glyphscope
from benchmarks import pairs, shifts
from benchmarks.row import BenchmarkContext, Row
from glyphscope import Glyphs
from glyphscope.recognisers.kernel_ridge import predict_kernel_ridge
from glyphscope.recognisers.shape import compute_shape_features

_LOGISTIC = {"estimator": "sklearn.linear_model.LogisticRegression", "tol": 0.01, "folds": 3}
_SELECTION_SIZE = 200
_SEEDS = range(100, 105)
_REFERENCE_SIZE = 2000
_POOL_SIZE = 10_000
_SAMPLE_SEEDS = range(40)


def _measure_error_estimates(name: str, reference: Glyphs, field: Glyphs) -> Iterator[Row]:
    result = glyphscope.audit(
        field, reference=reference, analyses=["transfer"], recognisers={"logistic": _LOGISTIC}
    )
    for row in result.tables["transfer"].sort_values("recogniser", ascending=False).itertuples():
        range_text = f"{row.estimated_low:.1%} to {row.estimated_high:.1%}"
        estimate = f"estimated {row.estimated_error:.1%} ({range_text})"
        yield Row(f"{name}, {row.recogniser}", estimate, f"true {row.error:.1%}")


def _measure_range_coverage(data_directory: Path, source: str) -> Iterator[Row]:
    """Yield the coverage of the label-free error range over the shifts of `source`."""
    uncovered_shifts = []
    field_count = 0
    for shift in shifts.generate_shifts(data_directory, source):
        result = glyphscope.audit(shift.field, reference=shift.reference, analyses=["transfer"])
        row = result.tables["transfer"].iloc[0]
        range_text = f"{row.estimated_low:.1%} to {row.estimated_high:.1%}"
        field_count += 1
        if not row.estimated_low <= row.error <= row.estimated_high:
            uncovered_shifts.append(f"{shift.name}: {range_text} for {row.error:.1%}")
        if shift.name in ("none", "box"):
            yield Row(
                f"{source}, synthetic shift: {shift.name}", range_text, f"true {row.error:.1%}"
            )
    coverage_text = f"{field_count - len(uncovered_shifts)} of {field_count}"
    yield Row(f"{source}, ranges that hold the error", coverage_text, "; ".join(uncovered_shifts))


def _measure_sample_coverage(data_directory: Path, distortion: str, corrections: Path) -> Row:
    """Return the interval coverage over resampled fields, with their random sample labelled."""
    images, labels = shifts.load_shuffled_dataset(data_directory, "KMNIST")
    reference = glyphscope.load(images[:500], labels[:500])
    covered_count = 0
    widths = []
    for seed in _SAMPLE_SEEDS:
        rows = 500 + np.random.default_rng(seed).permutation(len(labels) - 500)[:1000]
        field_images = shifts.DISTORTIONS[distortion](images[rows])
        field = glyphscope.load(field_images, like=reference)
        tables = glyphscope.audit(field, reference=reference, analyses=["label_next"]).tables
        sample = tables["random_sample"]
        decisions = sample.assign(action="relabel", new_label=labels[rows][sample["row"]])
        decisions[["id", "label", "action", "new_label"]].to_csv(corrections, index=False)
        field = glyphscope.load(field_images, like=reference, corrections=corrections)
        tables = glyphscope.audit(field, reference=reference, analyses=["transfer"]).tables
        error_rate = np.mean(tables["predictions"]["predicted"] != labels[rows].astype(str))
        row = tables["transfer"].iloc[0]
        covered_count += row.low <= error_rate <= row.high
        widths.append(row.high - row.low)
    coverage_text = f"{covered_count} of {len(_SAMPLE_SEEDS)} intervals hold the error"
    width = f"mean width {np.mean(widths):.1%}"
    return Row(f"50 random labels, KMNIST, synthetic shift: {distortion}", coverage_text, width)


def _load_subset(glyphs: Glyphs, rows: np.ndarray, like: Glyphs | None = None) -> Glyphs:
    return glyphscope.load(glyphs.images[rows], glyphs.labels[rows], like=like, ink="light")


def _measure_errors_after_labelling(source_glyphs: Glyphs, field: Glyphs, seed: int) -> list[float]:
    """Return the test errors after labelling no images, the selection, and random samples.

    The random samples are 2 and 5 times the size of the selection.
    """
    rng = np.random.default_rng(seed)
    reference = _load_subset(source_glyphs, rng.permutation(len(source_glyphs))[:_REFERENCE_SIZE])
    order = rng.permutation(len(field))
    pool, test = (_load_subset(field, rows, reference) for rows in np.split(order, [_POOL_SIZE]))
    selection = glyphscope.audit(pool, reference=reference, analyses=["label_next"]).tables[
        "label_next"
    ]
    reference_features, pool_features, test_features = (
        compute_shape_features(glyphs, 1, reference) for glyphs in (reference, pool, test)
    )

    def compute_error(rows: np.ndarray) -> float:
        points = np.vstack([reference_features, pool_features[rows]])
        labels = np.append(reference.label_codes, pool.label_codes[rows])
        is_trusted = np.arange(len(points)) >= len(reference_features)
        probabilities = predict_kernel_ridge(
            points, labels, test_features, len(test.classes), 0, is_trusted
        )
        return float(np.mean(probabilities.argmax(axis=1) != test.label_codes))

    random_selections = (np.arange(factor * _SELECTION_SIZE) for factor in (2, 5))
    return list(
        map(
            compute_error,
            [np.arange(0), selection["row"].to_numpy()[:_SELECTION_SIZE], *random_selections],
        )
    )


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for name in pairs.PAIR_NAMES:
        yield from _measure_error_estimates(name, *pairs.load_pair(bench.data_directory, name))
    for source in (*shifts.TUNING_SOURCES, *shifts.HELD_OUT_SOURCES):
        yield from _measure_range_coverage(bench.data_directory, source)
    with TemporaryDirectory() as directory:
        yield _measure_sample_coverage(
            bench.data_directory, "box", Path(directory) / "corrections.csv"
        )
    for name in pairs.PAIR_NAMES[::2]:
        errors_by_seed = [
            _measure_errors_after_labelling(*pairs.load_pair(bench.data_directory, name), seed)
            for seed in _SEEDS
        ]
        baseline_error, selected_error, random_2x_error, random_5x_error = np.mean(
            errors_by_seed, axis=0
        )
        random_summary = (
            f"400 at random {random_2x_error:.2%}; 1,000 at random {random_5x_error:.2%}"
        )
        yield Row(
            f"200 picks, {name}",
            f"from {baseline_error:.2%} to {selected_error:.2%}",
            random_summary,
        )
