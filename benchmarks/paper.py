"""Time the first paper's figures with Snakemake, on as many synthetic images as it had."""

import shutil
from collections.abc import Iterator

import numpy as np

from benchmarks import sets
from benchmarks.peers import measure_peer_seconds
from benchmarks.row import BenchmarkContext, Row, build_comparison_row
from benchmarks.running import read_job_costs, time_snakemake

_DATASET_NAME = "synthetic-832612"


def run(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels, sources = sets.make_paper_size_dataset(bench.data_directory)
    np.savez(bench.scratch_directory / "digits.npz", images=images, labels=labels, groups=sources)
    config = {"datasets": [{"name": _DATASET_NAME, "path": "digits.npz", "synthetic": True}]}
    seconds = time_snakemake(bench.scratch_directory, "first_paper", config=config)
    results_directory = bench.scratch_directory / "results"
    faiss_seconds = measure_peer_seconds(
        "FAISS", np.load(results_directory / _DATASET_NAME / "cache/bits.npy"), 20, bench.threads
    )
    yield build_comparison_row(
        "The first paper's results, 832,612 digits", seconds, "one FAISS pass", faiss_seconds
    )
    costs = read_job_costs(bench.scratch_directory)
    yield Row("The same, largest job", f"{costs['peak_mb'].max():,} MB")
    cpu_share = costs["cpu_seconds"].max() / costs["cpu_seconds"].sum()
    yield Row("The same, longest job", f"{cpu_share:.0%} of the CPU time")

    # Distortions of one source image lower the plain error, so the strict curve is saved too.
    time_snakemake(bench.scratch_directory, "error_law", "leakage", config=config)
    (output_directory := bench.output_directory / _DATASET_NAME).mkdir(exist_ok=True)
    shutil.copy(results_directory / "provenance" / "costs.csv", output_directory)
    for relative_path in "tables/error_curve.csv", "figures/error_curve.png", "figures/leakage.png":
        shutil.copy(results_directory / _DATASET_NAME / relative_path, output_directory)
