"""Time loading and packing against a per-image Pillow loop."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, build_comparison_row, time_call


def _pack_with_pillow(path: Path) -> np.ndarray:
    packed = []
    for pixels in np.load(path)["images"]:
        image = Image.fromarray(pixels)
        crop = image.crop(Image.fromarray(pixels >= 128).getbbox())
        width, height = (max(1, round(32 * side / max(crop.size))) for side in crop.size)
        square = Image.new("L", (32, 32))
        scaled = crop.resize((width, height), Image.Resampling.BILINEAR)
        square.paste(scaled, ((32 - width) // 2, (32 - height) // 2))
        packed.append(np.packbits(np.asarray(square) >= 128))
    return np.array(packed)


def run(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    path = bench.scratch_directory / "mnist.npz"
    np.savez(path, images=images, labels=labels)
    seconds, glyphs = time_call(lambda: glyphscope.load(path), min_seconds=15)
    pillow_seconds, bits = time_call(lambda: _pack_with_pillow(path), min_seconds=5)
    assert np.bitwise_count(bits ^ glyphs.bits).sum(axis=1).mean() < 20
    yield build_comparison_row(
        "Load and pack MNIST from .npz", seconds, "Pillow loop", pillow_seconds
    )

    scan_directory = sets.write_scans(
        bench.data_directory, bench.scratch_directory / "scans", 10_000
    )
    single_thread_seconds, _ = time_call(lambda: glyphscope.load(scan_directory, threads=1))
    seconds, _ = time_call(lambda: glyphscope.load(scan_directory))
    yield build_comparison_row(
        f"Load and pack 80,000 PNG files, {bench.threads} cores",
        seconds,
        "one core",
        single_thread_seconds,
    )
