"""Time and memory of duplicate detection on synthetic sets, up to the first paper's size."""

import tracemalloc
from collections.abc import Iterator, Sequence

import numpy as np

import glyphscope
from benchmarks import sets
from benchmarks.copies import make_duplicates
from benchmarks.row import BenchmarkContext, Row, format_duration, time_call


def _measure_detection(description: str, images: np.ndarray, threads: int) -> Row:
    glyphs = glyphscope.load(images, np.zeros(len(images), int), ink="light", threads=threads)
    tracemalloc.start()
    seconds, clusters = time_call(lambda: glyphs.copies)
    gigabytes = (tracemalloc.get_traced_memory()[1] + glyphs.images.nbytes) / 1e9
    tracemalloc.stop()
    return Row(
        f"Copies among {len(images):,} synthetic digits, {description}",
        f"{format_duration(seconds)}, {gigabytes:.2f} GB",
        result=f"{np.mean(clusters != np.arange(len(clusters))):.1%} are copies",
    )


def run(bench: BenchmarkContext, fractions: Sequence[float] = (0.1, 1)) -> Iterator[Row]:
    digits = sets.load_real_dataset(bench.data_directory, "MNIST")[0]
    glyphscope.load(digits[:500], np.zeros(500, int)).find_copies()  # triggers JIT compilation
    for fraction in fractions:
        image_count = round(fraction * sets.PAPER_SIZE)
        images = sets.extend_with_distortions(digits[: image_count // 12 + 1], image_count)[0]
        yield _measure_detection("12 distortions of each", images, bench.threads)
        images[-(image_count // 2) :] = make_duplicates(
            images[: image_count // 2], np.random.default_rng(0)
        )
        yield _measure_detection("half of them planted copies", images, bench.threads)
