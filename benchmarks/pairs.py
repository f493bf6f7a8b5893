"""Real pairs of a reference dataset and a field dataset."""

from functools import cache
from pathlib import Path

import numpy as np

import glyphscope
from benchmarks import sets
from glyphscope import Glyphs
from glyphscope.io.presets import LETTER_FONTS, PRESETS
from glyphscope.io.readers import read_batches
from glyphscope.io.source import Source

PAIR_NAMES = (
    "USPS to MNIST",
    "MNIST to USPS",
    "Rendered letters to notMNIST",
    "Rendered digits to meter photographs",
    "Half of MNIST's writers to the other",
)
_MAX_IMAGE_COUNT = 20_000  # images per dataset


def _render_characters(characters: str) -> Glyphs:
    """Return synthetic images of `characters`, rendered in matplotlib's bundled fonts."""
    source = Source(PRESETS["fonts"].path, characters=characters, fonts=LETTER_FONTS)
    batches = list(read_batches(source))
    columns = (
        np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("images", "labels", "groups")
    )
    return glyphscope.load(*columns)


def _load_mnist_half(data_directory: Path, half_index: int, like: Glyphs | None = None) -> Glyphs:
    images, labels = sets.load_real_dataset(data_directory, "MNIST")
    writers = sets.load_mnist_writers(data_directory)
    in_half = np.random.default_rng(0).permutation(writers.max() + 1)[writers] % 2 == half_index
    rows = np.flatnonzero(in_half)[:_MAX_IMAGE_COUNT]
    return glyphscope.load(images[rows], labels[rows], writers[rows], like=like)


@cache
def load_pair(data_directory: Path, name: str) -> tuple[Glyphs, Glyphs]:
    """Return the reference dataset of pair `name`, and the field dataset with its true labels."""
    usps_path = data_directory / "more/usps-zip.train.gz"
    pair_index = PAIR_NAMES.index(name)
    if pair_index == 0:
        reference = glyphscope.load(usps_path)
        return reference, _load_mnist_half(data_directory, 1, reference)
    if pair_index in (1, 4):
        reference = _load_mnist_half(data_directory, 0)
        field = (
            glyphscope.load(usps_path, like=reference)
            if pair_index == 1
            else _load_mnist_half(data_directory, 1, reference)
        )
        return reference, field
    reference = _render_characters("ABCDEFGHIJ" if pair_index == 2 else "0123456789")
    path = data_directory / (
        sets.DATASET_PATHS["notMNIST"] if pair_index == 2 else "more/meter-digits.zip"
    )
    return reference, glyphscope.load(path, like=reference)
