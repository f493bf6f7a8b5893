"""Forecast a recogniser's error from 10% samples, and compare with a pure power law."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row
from glyphscope.stats.forecasting import fit_power_law

_IMAGE_COUNT = 15_000
_SEED = 9000
_SAMPLE_COUNT = 20
_RECOGNISERS = {"shape": {}, "ridge": {"estimator": "sklearn.linear_model.RidgeClassifier"}}
_VARIANTS = ("MNIST", False), ("MNIST", True), ("notMNIST", False)


def _compute_tables(
    images: np.ndarray, labels: np.ndarray, groups: Any, section: str
) -> dict[str, Any]:
    glyphs = glyphscope.load(images / 255, labels, groups)
    return glyphscope.audit(glyphs, analyses=[section], recognisers=_RECOGNISERS, seeds=[0]).tables


def _get_forecasts(tables: dict[str, Any], name: str) -> list[float]:
    forecast = tables["recogniser_forecast"].query("recogniser == @name and factor == 10").iloc[0]
    curve = tables["recogniser_curves"].query("recogniser == @name and kind == 'measured'")
    law = fit_power_law(curve["images"].to_numpy(), curve["error"].to_numpy()[None])
    return [*forecast[["error", "low", "high"]], law(np.array([forecast["images"]])).item()]


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for dataset_name, by_writer in _VARIANTS:
        images, labels = sets.load_real_dataset(bench.data_directory, dataset_name)
        units = (
            sets.load_mnist_writers(bench.data_directory) if by_writer else np.arange(len(labels))
        )

        def sample_rows(
            seed: int, candidate_rows: np.ndarray, row_count: int, units: np.ndarray = units
        ) -> np.ndarray:
            unit_ranks = np.random.default_rng(seed).permutation(units.max() + 1)[
                units[candidate_rows]
            ]
            return candidate_rows[np.argsort(unit_ranks, kind="stable")[:row_count]]

        full_rows = sample_rows(_SEED, np.arange(len(labels)), _IMAGE_COUNT)
        sample_indices = range(1, 1 + _SAMPLE_COUNT)
        samples = [
            full_rows,
            *(
                sample_rows(_SEED + sample_index, full_rows, _IMAGE_COUNT // 10)
                for sample_index in sample_indices
            ),
        ]
        full_tables, *sample_tables = (
            _compute_tables(
                images[rows],
                labels[rows],
                units[rows] if by_writer else None,
                "recogniser_forecast" if sample_index else "recognisers",
            )
            for sample_index, rows in enumerate(samples)
        )
        for name in _RECOGNISERS:
            forecast_tables = [
                tables
                for tables in sample_tables
                if name in set(tables["recogniser_forecast"]["recogniser"])
            ]
            if not forecast_tables:
                yield Row(f"Forecast of {name}, {dataset_name}", "none given")
                continue
            true_error = full_tables["recognisers"].set_index("recogniser")["error"][name]
            error, low, high, power_law_error = np.transpose(
                [_get_forecasts(tables, name) for tables in forecast_tables]
            )
            relative_error, power_law_relative_error = (
                np.median(np.abs(values / true_error - 1)) for values in (error, power_law_error)
            )
            coverage = np.mean((low <= true_error) & (true_error <= high))
            suffix = ", by writer" if by_writer else ""
            yield Row(
                f"Forecast of {name}, {dataset_name}{suffix}",
                f"median miss {relative_error:.0%}",
                f"power law {power_law_relative_error:.0%}",
                f"{coverage:.0%} of {len(forecast_tables)} covered",
            )
