"""Time the sharded neighbor search at the first paper's dataset size and at ten times that."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.sparse import csr_array

from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, format_duration
from benchmarks.running import read_job_costs, time_snakemake
from glyphscope.io.readers.image_files import distort_image

_NEIGHBORS_TARGET = "results/digits/cache/neighbors/row/1.0_seed0.npz"


def _write_synthetic_digits(bench: BenchmarkContext, directory: Path, image_count: int) -> None:
    """Write `image_count` synthetic digits. For speed, one matrix distorts each copy of MNIST."""
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    np.save(directory / "labels.npy", np.resize(labels, image_count))
    output_images = np.lib.format.open_memmap(
        directory / "images.npy", "w+", np.uint8, (image_count, 784)
    )
    pixels = np.ascontiguousarray(images.reshape(-1, 784).T, np.float32)
    basis_images = [
        Image.fromarray(basis) for basis in np.eye(784, dtype=np.float32).reshape(-1, 28, 28)
    ]
    for start in range(0, image_count, len(images)):
        matrix = np.reshape(
            [
                distort_image(basis_image, np.random.default_rng(start))
                for basis_image in basis_images
            ],
            (784, 784),
        )
        distorted_pixels = (csr_array(matrix.T) @ pixels + 0.5).astype(np.uint8)
        output_images[start : start + len(images)] = distorted_pixels.T[: image_count - start]
    output_images.flush()


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for image_count in sets.PAPER_SIZE, 10 * sets.PAPER_SIZE:
        (directory := bench.scratch_directory / str(image_count)).mkdir()
        _write_synthetic_digits(bench, directory, image_count)
        config = {"datasets": [{"name": "digits", "path": "images.npy", "synthetic": True}]}
        seconds = time_snakemake(directory, _NEIGHBORS_TARGET, config=config)
        peak_mb = read_job_costs(directory)["peak_mb"].max()
        cost = f"{format_duration(seconds)}; largest job {peak_mb:,} MB"
        yield Row(
            f"From {image_count:,} synthetic grey digits to all their lists, by Snakemake", cost
        )
