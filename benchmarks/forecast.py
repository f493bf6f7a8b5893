"""Forecast each dataset's error from repeated 10% samples."""

from collections.abc import Iterator

import numpy as np

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row

_SAMPLE_COUNT = 30
_VARIANTS = (
    ("MNIST", "aspect", False),
    ("MNIST", "stretch", False),
    ("MNIST", "stretch", True),
    ("notMNIST", "aspect", False),
    ("notMNIST", "stretch", False),
    ("Fashion-MNIST", "frame", False),
)


def _forecast_error(glyphs: glyphscope.Glyphs, factor: int, thread_count: int) -> np.ndarray:
    """Return the error and its interval at `factor` times the data; factor 1 is measured."""
    table = glyphscope.audit(glyphs, analyses=["forecast"], threads=thread_count).tables["forecast"]
    return table.set_index("factor").loc[factor, ["error", "low", "high"]].to_numpy(float)


def _build_row(workload: str, relative_errors: np.ndarray, is_covered: np.ndarray) -> Row:
    return Row(
        workload,
        f"median miss {np.median(relative_errors):.1%}",
        result=f"{is_covered.mean():.0%} covered",
    )


def run(bench: BenchmarkContext) -> Iterator[Row]:
    scores = []
    for name, fit, by_writer in _VARIANTS:
        images, labels = sets.load_real_dataset(bench.data_directory, name)
        columns = [
            images,
            labels,
            *([sets.load_mnist_writers(bench.data_directory)] if by_writer else []),
        ]
        full_glyphs = glyphscope.load(*columns, fit=fit, ink="light")
        true_error = _forecast_error(full_glyphs, 1, bench.threads)[0]
        forecasts = []
        for sample_index in range(_SAMPLE_COUNT):
            rows = np.sort(
                full_glyphs.permute_patterns(5000 + sample_index, "group")[: len(full_glyphs) // 10]
            )
            sample = glyphscope.load(
                *(column[rows] for column in columns), like=full_glyphs, ink="light"
            )
            forecasts.append(_forecast_error(sample, 10, bench.threads))
        error, low, high = np.transpose(forecasts)
        scores.append((np.abs(error / true_error - 1), (low <= true_error) & (true_error <= high)))
        suffix = ", by writer" if by_writer else ""
        yield _build_row(f"Forecast, {name}, {fit}{suffix}", *scores[-1])
    relative_errors, is_covered = np.hstack(scores)
    yield _build_row(f"Forecast, all {len(relative_errors)} draws", relative_errors, is_covered)
