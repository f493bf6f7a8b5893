"""Whether each class is Gaussian, and the set's intrinsic dimension."""

from typing import Any

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs, get_split_blocks, permute_units
from glyphscope.errors import NotPossible
from glyphscope.model_selection.subsets import make_dataset_patterns
from glyphscope.papers.pca import fit_principal_axes
from glyphscope.recognisers.novelty import compute_nearest_distances
from glyphscope.search.exact import search_neighbors
from glyphscope.search.results import MISSING
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate, divide_or_nan, resample_mean, summarise_replicates
from glyphscope.utils.partitions import make_dense_codes

# Limits of the Gaussian test (heuristic).
_MAX_TESTED_CLASSES = 20
_MAX_COMPONENT_COUNT = 30
_MIN_CLASS_SIZE = 60  # distinct images
_MAX_HALF_SIZE = 1000  # images
_DIMENSION_NEIGHBOR_COUNT = 10
_DIMENSION_SIZES = (250, 1000, 4000, 16_000, 64_000)


def compare_with_gaussian(
    points: np.ndarray, reference: np.ndarray, units: np.ndarray
) -> dict[str, float]:
    """Fit a Gaussian to `points`, and compare its samples' distances to `reference` with theirs.

    `points` and `reference` have a row per image, and `units` has the sampling unit of each of
    `points`. The ratio of mean nearest-neighbor distances is 1 for a Gaussian class.
    """
    axes = fit_principal_axes(points)
    component_count = min(_MAX_COMPONENT_COUNT, len(axes.variances), max(2, len(points) // 10))
    real_points = axes.transform(points, component_count)
    reference_points = axes.transform(reference, component_count)
    gaussian_points = np.random.default_rng(0).normal(
        0, np.sqrt(axes.variances[:component_count]), real_points.shape
    )
    real_distance, gaussian_distance = (
        compute_nearest_distances(points, reference_points, min_distance=0)
        for points in (real_points, gaussian_points)
    )
    distance_ratio = summarise_replicates(
        divide_or_nan(resample_mean(gaussian_distance, units), resample_mean(real_distance, units))
    )
    return {
        "components": component_count,
        "real_distance": real_distance.mean(),
        "gaussian_distance": gaussian_distance.mean(),
        "ratio": distance_ratio.value,
        "low": distance_ratio.low,
        "high": distance_ratio.high,
        "in_holes": np.mean(gaussian_distance > np.quantile(real_distance, 0.95)),
    }


def tabulate_gaussian_tests(glyphs: Glyphs) -> pd.DataFrame:
    """Test each of the largest classes, split into halves that share no group or duplicate."""
    rng = np.random.default_rng(0)
    half_indices = permute_units(get_split_blocks(glyphs.group_codes, glyphs.copies), rng) % 2
    order = rng.permutation(np.flatnonzero(glyphs.copies == np.arange(len(glyphs))))
    labels = glyphs.label_codes[order]
    rows = []
    for label in np.sort(np.argsort(-np.bincount(labels), kind="stable")[:_MAX_TESTED_CLASSES]):
        members = order[labels == label]
        halves = [
            members[half_indices[members] == half_index][:_MAX_HALF_SIZE] for half_index in (0, 1)
        ]
        if 2 * min(map(len, halves)) >= _MIN_CLASS_SIZE:
            # Thresholding alone makes a class non-Gaussian, so the test takes grey values.
            pixels = [
                glyphs.read_grey_images(indices).reshape(len(indices), -1).astype(np.float32)
                for indices in halves
            ]
            units = make_dense_codes(glyphs.units[halves[0]])
            try:
                rows.append(
                    {
                        "label": glyphs.classes[label],
                        **compare_with_gaussian(pixels[0], pixels[1], units),
                    }
                )
            except NotPossible:
                continue  # zero variance, as in dots and dashes after scaling
    columns = [
        "components",
        "real_distance",
        "gaussian_distance",
        "ratio",
        "low",
        "high",
        "in_holes",
    ]
    return pd.DataFrame(rows, columns=["label", *columns])


def estimate_intrinsic_dimension(distance: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return replicates of Levina and Bickel's dimension estimate from sorted Hamming distances.

    A Hamming distance is a squared Euclidean distance, so its logarithm is halved. Zeros are
    dropped.
    """
    is_usable = (distance[:, :-1] > 0) & (distance[:, -1:] != MISSING)
    logs = np.log(np.maximum(distance, 1)) / 2
    log_ratio_sums = np.where(is_usable, logs[:, -1:] - logs[:, :-1], 0).sum(axis=1)
    return divide_or_nan(
        resample_mean(is_usable.sum(axis=1), bins), resample_mean(log_ratio_sums, bins)
    )


def tabulate_dimensions(glyphs: Glyphs, threads: int) -> pd.DataFrame:
    """Estimate the dimension at fixed sample sizes, since the estimate grows with the size."""
    candidates = glyphs.permute_patterns(0)[: 2 * _DIMENSION_SIZES[-1]]
    row_bytes = (
        np.ascontiguousarray(glyphs.bits[candidates]).view(f"V{glyphs.bits.shape[1]}").ravel()
    )
    distinct = candidates[np.sort(np.unique(row_bytes, return_index=True)[1])]
    patterns = make_dataset_patterns(glyphs, "group")
    rows = []
    for size in (size for size in _DIMENSION_SIZES if size <= len(distinct)):
        sample = patterns[distinct[:size]]
        neighbors = search_neighbors(sample, sample, _DIMENSION_NEIGHBOR_COUNT, threads)
        bins = make_dense_codes(glyphs.units[sample.rows])
        rows.append(
            (size, *summarise_replicates(estimate_intrinsic_dimension(neighbors.distance, bins)))
        )
    return pd.DataFrame(rows, columns=["patterns", "dimension", "low", "high"]).dropna()


def run(inputs: Inputs) -> Result:
    gaussian_table = tabulate_gaussian_tests(inputs.glyphs)
    dimension_table = tabulate_dimensions(inputs.glyphs, inputs.threads)
    by_size = {size: Estimate(*row) for size, *row in dimension_table.itertuples(index=False)}
    findings = []
    if len(gaussian_table):
        values: dict[str, Any] = {
            "rejected_count": int((gaussian_table["low"] > 1).sum()),
            "class_count": len(gaussian_table),
            "median_ratio": float(gaussian_table["ratio"].median()),
        }
        findings.append(Finding("gaussian_test", values))
    if by_size:
        max_size = max(by_size)
        values = {"sample_size": max_size, "dimension": list(by_size[max_size])}
        findings.append(Finding("intrinsic_dimension", values))
    estimates = {
        f"dimension_among_{size}": dimension_estimate
        for size, dimension_estimate in by_size.items()
    }
    return Result({"gaussian": gaussian_table, "dimension": dimension_table}, findings, estimates)
