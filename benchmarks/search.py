"""Time `glyphscope.neighbors` against other exact search libraries."""

from collections.abc import Iterator

import numpy as np
from matplotlib import style

import glyphscope
from benchmarks import sets
from benchmarks.peers import measure_peer_seconds
from benchmarks.row import BenchmarkContext, Row, build_comparison_row, time_call
from glyphscope.report.plots import canvas

_SIZES = (5000, 20_000, 70_000, 250_000, sets.PAPER_SIZE)


def _time_against_faiss(
    bench: BenchmarkContext, bits: np.ndarray, labels: np.ndarray, k: int = 20
) -> tuple[float, float]:
    glyphscope.neighbors(bits[:2000], labels[:2000])  # JIT warm-up
    seconds, result = time_call(
        lambda: glyphscope.neighbors(bits, labels, k, bench.threads), min_seconds=2
    )
    return seconds, measure_peer_seconds("FAISS", bits, k, bench.threads, result.distance)


def _generate_held_out_cases(
    bench: BenchmarkContext,
) -> Iterator[tuple[str, np.ndarray, np.ndarray, int]]:
    """Yield the name, bits, labels and k of each input that the search was not tuned on."""
    rng = np.random.default_rng(0)
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    bits = sets.pack_images(images, labels)
    for name in "Fashion-MNIST", "notMNIST":
        other_images, other_labels = sets.load_real_dataset(bench.data_directory, name)
        yield name, sets.pack_images(other_images, other_labels), other_labels, 20
    yield "MNIST in 3,000 classes", bits, 300 * labels + rng.integers(300, size=len(bits)), 20
    rows = np.where(rng.random(len(bits)) < 0.5, 0, np.arange(len(bits)))
    yield "MNIST, half of it one pattern", bits[rows], labels[rows], 20
    rows = np.arange(len(bits)) // 2
    yield "half of MNIST, twice", bits[rows], labels[rows], 20
    yield (
        "70,000 random patterns",
        rng.integers(256, size=bits.shape, dtype=np.uint8),
        labels,
        20,
    )
    for size in 16, 64:
        yield f"MNIST at {size**2:,} bits", sets.pack_images(images, labels, size), labels, 20
    for k in 1, 100:
        yield f"MNIST, k = {k}", bits, labels, k


def _plot_times(bench: BenchmarkContext, times: list[tuple[float, float]]) -> None:
    style.use(canvas.STYLE_PATH)
    figure, axes = canvas.panels()
    seconds, reference_seconds = np.transpose(times)
    axes.plot(_SIZES, seconds, "o-", label="glyphscope")
    axes.plot(_SIZES, reference_seconds, "s--", label="FAISS IndexBinaryFlat")
    canvas.set_log_scale(axes.xaxis, _SIZES)
    canvas.set_log_scale(axes.yaxis, times)
    axes.set(xlabel="patterns (MNIST, then synthetic copies of it)", ylabel="seconds")
    axes.set_title(f"The 20 nearest of every pattern, on {bench.threads} threads")
    axes.legend()
    figure.savefig(bench.output_directory / "time_against_size.png", dpi=130)


def run(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels, _ = sets.make_paper_size_dataset(bench.data_directory)
    bits = sets.pack_images(images, labels)
    times = [_time_against_faiss(bench, bits[:size], labels[:size]) for size in _SIZES]
    _plot_times(bench, times)
    for size_index, name in (4, "832,612 synthetic digits"), (2, "MNIST's 70,000"):
        seconds, reference_seconds = times[size_index]
        yield build_comparison_row(f"Search, {name}", seconds, "FAISS", reference_seconds)
        for peer in "NumKong", "USearch":
            reference_seconds = measure_peer_seconds(
                peer, bits[: _SIZES[size_index]], 20, bench.threads
            )
            yield build_comparison_row(f"Search, {name}", seconds, peer, reference_seconds)
    seconds = time_call(lambda: glyphscope.neighbors(bits, None, 20, bench.threads))[0]
    yield build_comparison_row(
        "Search, 832,612 synthetic digits without labels", seconds, "FAISS", times[4][1]
    )
    small_input_results = []
    for name, bits, labels, k in _generate_held_out_cases(bench):
        seconds, reference_seconds = _time_against_faiss(bench, bits, labels, k)
        yield build_comparison_row(f"Search, {name}", seconds, "FAISS", reference_seconds)
        seconds, reference_seconds = _time_against_faiss(bench, bits[:5000], labels[:5000], k)
        small_input_results.append((reference_seconds / seconds, name, seconds, reference_seconds))
    yield build_comparison_row("Search, 5,000 of MNIST", times[0][0], "FAISS", times[0][1])
    _, name, seconds, reference_seconds = min(small_input_results)
    yield build_comparison_row(
        f"Search, 5,000 of the worst case above ({name})", seconds, "FAISS", reference_seconds
    )
