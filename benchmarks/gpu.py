"""Time the search and `cnn` on a GPU against the same calls on the CPU."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from unittest import mock

import numpy as np

import glyphscope
from benchmarks import recognisers, sets
from benchmarks.row import BenchmarkContext, Row, build_comparison_row, format_duration, time_call
from glyphscope.search import exact


def _time_search(bits: np.ndarray, labels: np.ndarray, thread_count: int, on_gpu: bool) -> tuple:
    with mock.patch.object(exact, "should_use_gpu", lambda pair_count, thread_count: on_gpu):
        glyphscope.neighbors(bits[:2000], labels[:2000])  # JIT warm-up
        return time_call(
            partial(glyphscope.neighbors, bits, labels, 20, thread_count), min_seconds=2
        )


def _measure_searches(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels, _ = sets.make_paper_size_dataset(bench.data_directory)
    digits = sets.pack_images(images, labels)
    random_bits = np.random.default_rng(0).integers(256, size=(250_000, 128), dtype=np.uint8)
    cases = {
        "832,612 synthetic digits": digits,
        "MNIST's 70,000": digits[:70_000],
        "250,000 random patterns": random_bits,
    }
    for name, bits in cases.items():
        for thread_count in sorted({2, bench.threads}):
            (gpu_seconds, actual), (cpu_seconds, expected) = (
                _time_search(bits, labels[: len(bits)], thread_count, on_gpu)
                for on_gpu in (True, False)
            )
            np.testing.assert_equal(vars(actual), vars(expected))
            yield build_comparison_row(
                f"Search on the GPU, {name}", gpu_seconds, f"{thread_count} cores", cpu_seconds
            )


def _measure_cnn(bench: BenchmarkContext) -> Row:
    glyphs = glyphscope.load(bench.data_directory / "mnist")
    splits = recognisers.make_splits("MNIST", glyphs)
    measure_error = partial(recognisers.measure_error, "cnn", glyphs, splits, bench.threads)
    gpu_seconds, error = time_call(measure_error)
    with mock.patch("torch.cuda.is_available", lambda: False):
        cpu_seconds, cpu_error = time_call(measure_error)
    peer = f"{bench.threads} cores: {cpu_error:.2%} in {format_duration(cpu_seconds)}"
    workload = "`cnn` on the GPU, MNIST's test part"
    return Row(
        workload,
        f"{error:.2%} in {format_duration(gpu_seconds)}",
        peer,
        f"{cpu_seconds / gpu_seconds:.1f}x",
    )


def run(bench: BenchmarkContext) -> Iterator[Row]:
    if exact.should_use_gpu(np.inf, 1):
        yield from _measure_searches(bench)
        if find_spec("torch"):
            yield _measure_cnn(bench)
