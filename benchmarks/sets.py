"""The real and synthetic datasets of the benchmarks."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import glyphscope
from glyphscope.io.readers.image_files import distort_image

PAPER_SIZE = 832_612
DATASET_PATHS = {
    "MNIST": "mnist",
    "notMNIST": "notmnist/notMNIST_small-repacked.tar.gz",
    "Fashion-MNIST": "fashion-mnist",
}


@cache
def load_real_dataset(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the 28 x 28 grey images and label codes of dataset `name`."""
    path = data_directory / DATASET_PATHS[name]
    if not path.exists():  # fall back to the published name, then to Debian's install path
        path = next(path.parent.glob("notMNIST_small*"), Path("/usr/share/datasets") / path.name)
    glyphs = glyphscope.load(path, ink="light")
    return np.array(glyphs.images), glyphs.label_codes


def extend_with_distortions(
    images: np.ndarray, image_count: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` extended to `image_count` by random distortions, and their source rows."""
    rng = np.random.default_rng(seed)
    sources = np.arange(image_count) % len(images)
    result = images[sources]
    for row in range(len(images), image_count):
        result[row] = distort_image(Image.fromarray(result[row]), rng)
    return result, sources


def pack_images(images: np.ndarray, labels: np.ndarray, size: int = 32) -> np.ndarray:
    return glyphscope.load(images, labels, size=size, fit="aspect", ink="light").bits


@cache
def load_mnist_writers(data_directory: Path) -> np.ndarray:
    """Return the writer code of each MNIST digit, from 0."""
    groups = glyphscope.load(
        data_directory / "mnist", groups=data_directory / "qmnist-labels"
    ).groups
    return np.unique(groups, return_inverse=True)[1]


def write_scans(data_directory: Path, output_directory: Path, digit_count: int) -> Path:
    """Write a synthetic 80-class dataset: MNIST digits under all 8 rotations and reflections."""
    images, labels = load_real_dataset(data_directory, "MNIST")
    for orientation in range(8):
        for label in range(10):
            (output_directory / f"{label}-{orientation}").mkdir(parents=True)
    for row, writer in enumerate(load_mnist_writers(data_directory)[:digit_count]):
        upright = Image.fromarray(255 - images[row]).resize((56, 56), Image.Resampling.BICUBIC)
        for orientation, image in enumerate([upright, *map(upright.transpose, Image.Transpose)]):
            image.save(
                output_directory / f"{labels[row]}-{orientation}/w{writer}_{row}.png",
                compress_level=1,
            )
    return output_directory


@cache
def make_paper_size_dataset(data_directory: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return PAPER_SIZE synthetic images, their labels and their source rows."""
    images, labels = load_real_dataset(data_directory, "MNIST")
    result, sources = extend_with_distortions(images, PAPER_SIZE)
    return result, labels[sources], sources
