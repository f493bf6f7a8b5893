"""Small labelled field datasets: real images with a synthetic distortion or a held-out class."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import glyphscope
from benchmarks import sets
from glyphscope import Glyphs

REFERENCE_SIZE = 2000  # images
FIELD_SIZE = 400  # images
NEW_CLASS_SIZE = 40  # field images of the class that the reference lacks

TUNING_SOURCES = "MNIST", "KMNIST"  # used to tune the constants of the label-free error range
HELD_OUT_SOURCES = "USPS", "Hijja"

_PATHS = {
    "USPS": "more/usps-zip.train.gz",
    "KMNIST": "more/kmnist",
    "Hijja": "more/hijja-12000.npz",
}


class Shift(NamedTuple):
    source: str
    name: str
    reference: Glyphs
    field: Glyphs  # with its true labels


def _draw_lines(images: np.ndarray, rows: list[float], columns: list[float]) -> np.ndarray:
    """Return `images` with lines at `rows` and `columns`, given as fractions of the image size."""
    lined = images.copy()
    lined[:, (np.array(rows) * images.shape[1]).astype(int)] = 255
    lined[:, :, (np.array(columns) * images.shape[2]).astype(int)] = 255
    return lined


def _add_noise(images: np.ndarray) -> np.ndarray:
    noisy = images + np.random.default_rng(0).normal(0, 60, images.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def _erase_bottom(images: np.ndarray) -> np.ndarray:
    erased = images.copy()
    erased[:, 2 * images.shape[1] // 3 :] = 0
    return erased


def _add_neighbor_fragment(images: np.ndarray) -> np.ndarray:
    """Simulate a segmentation error: overlay another glyph's middle third on the left third."""
    strip_width = images.shape[2] // 3
    overlaid = images.copy()
    fragments = np.roll(images, 1, axis=0)[:, :, strip_width : 2 * strip_width]
    overlaid[:, :, :strip_width] = np.maximum(images[:, :, :strip_width], fragments)
    return overlaid


def _draw_diagonal_line(images: np.ndarray) -> np.ndarray:
    return np.maximum(images, 255 * np.eye(*images.shape[1:], dtype=np.uint8))


DISTORTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": np.copy,
    "box": partial(_draw_lines, rows=[0.04, 0.95], columns=[0.04, 0.95]),
    "line above": partial(_draw_lines, rows=[0.04], columns=[]),
    "line through": partial(_draw_lines, rows=[0.75], columns=[]),
    "line beside": partial(_draw_lines, rows=[], columns=[0.1]),
    "thicker": partial(ndimage.grey_dilation, size=(1, 2, 2)),
    "rotated": partial(ndimage.rotate, angle=25, axes=(1, 2), reshape=False, order=1),
    "blurred": partial(ndimage.gaussian_filter, sigma=(0, 1.5, 1.5)),
    "noisy": _add_noise,
    "bottom erased": _erase_bottom,
    "mirrored": partial(np.flip, axis=2),
    # These were added after the constants were chosen.
    "neighbour": _add_neighbor_fragment,
    "struck out": _draw_diagonal_line,
    "thinner": partial(ndimage.grey_erosion, size=(1, 2, 2)),
    "upside down": partial(np.rot90, k=2, axes=(1, 2)),
}


@cache
def load_shuffled_dataset(data_directory: Path, source: str) -> tuple[np.ndarray, np.ndarray]:
    if source in _PATHS:
        glyphs = glyphscope.load(data_directory / _PATHS[source])
        images, labels = np.array(glyphs.images), glyphs.label_codes
    else:
        images, labels = sets.load_real_dataset(data_directory, source)
    order = np.random.default_rng(0).permutation(len(labels))
    return images[order], labels[order]


def generate_shifts(data_directory: Path, source: str) -> Iterator[Shift]:
    """Yield each distortion of `source`, and then each of its first ten classes as a new class."""
    images, labels = load_shuffled_dataset(data_directory, source)
    train_rows = np.arange(REFERENCE_SIZE)
    held_out_rows = np.arange(REFERENCE_SIZE, len(labels))
    reference = glyphscope.load(images[train_rows], labels[train_rows])
    rows = held_out_rows[:FIELD_SIZE]
    for distortion_name, distort in DISTORTIONS.items():
        field = glyphscope.load(distort(images[rows]), labels[rows], like=reference)
        yield Shift(source, distortion_name, reference, field)
    for label in range(10):
        is_new = labels == label
        reference_rows = train_rows[~is_new[train_rows]]
        reference = glyphscope.load(images[reference_rows], labels[reference_rows])
        rows = np.append(
            held_out_rows[is_new[held_out_rows]][:NEW_CLASS_SIZE],
            held_out_rows[~is_new[held_out_rows]][: FIELD_SIZE - NEW_CLASS_SIZE],
        )
        field = glyphscope.load(images[rows], labels[rows], like=reference)
        yield Shift(source, f"new class {label}", reference, field)
