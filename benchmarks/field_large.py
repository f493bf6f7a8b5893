"""Time `glyphscope compare` at the first paper's dataset size."""

from collections.abc import Iterator

import numpy as np

from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, format_duration
from benchmarks.running import read_job_costs, time_cli

_FIELD_SIZE = 100_000
_MNIST_TRAIN_SIZE = 60_000


def run(bench: BenchmarkContext) -> Iterator[Row]:
    """Compare synthetic distortions of MNIST's training digits with those of its test digits."""
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    reference, sources = sets.extend_with_distortions(images[:_MNIST_TRAIN_SIZE], sets.PAPER_SIZE)
    np.savez(bench.scratch_directory / "reference.npz", images=reference, labels=labels[sources])
    np.save(
        bench.scratch_directory / "field.npy",
        sets.extend_with_distortions(images[_MNIST_TRAIN_SIZE:], _FIELD_SIZE)[0],
    )
    seconds = time_cli(
        bench.scratch_directory, "compare", "reference.npz", "field.npy", "-o", "study"
    )
    job_costs = read_job_costs(bench.scratch_directory / "study")
    job_costs.to_csv(bench.output_directory / "field_costs.csv", index=False)
    workload = f"`glyphscope compare`, {_FIELD_SIZE:,} against {sets.PAPER_SIZE:,} synthetic digits"
    yield Row(
        workload, f"{format_duration(seconds)}; largest job {job_costs['peak_mb'].max():,} MB"
    )
