"""The headline error of synthetically augmented sets, by detected family and by true source."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import ndimage

import glyphscope
from benchmarks.row import BenchmarkContext, Row
from benchmarks.suspects import LOAD_OPTIONS, NOISE_INJECTION_DATASETS, UNMODIFIED_DATASETS
from glyphscope.dataset.glyphs import Glyphs

SEED = 8000


def warp_elastic(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    noise = rng.uniform(-1, 1, (2, *image.shape))
    offsets = 20 * ndimage.gaussian_filter(noise, (0, 4, 4))
    return ndimage.map_coordinates(image, np.indices(image.shape) + offsets, order=1)


def warp_projective(
    image: np.ndarray, rng: np.random.Generator, linear: float, perspective: float = 0
) -> np.ndarray:
    """Perturb each matrix entry by up to `linear`; 0.17 is 10 degrees or a 17% zoom."""
    half_sides = (np.array(image.shape)[:, None, None] - 1) / 2
    points = np.indices(image.shape) / half_sides - 1
    matrix = np.eye(2) + rng.uniform(-linear, linear, (2, 2))
    depth = 1 + np.tensordot(rng.uniform(-perspective, perspective, 2), points, 1)
    warped_points = np.tensordot(matrix, points, 1) / depth + rng.uniform(-0.1, 0.1, (2, 1, 1))
    return ndimage.map_coordinates(image, (warped_points + 1) * half_sides, order=1)


# Values: the transform, the source count, and the version count per source
AUGMENTATIONS = {
    "elastic": (warp_elastic, 400, 5),
    "mild affine": (partial(warp_projective, linear=0.1), 150, 20),
    "strong affine": (partial(warp_projective, linear=0.35), 300, 8),
    "perspective": (partial(warp_projective, linear=0.05, perspective=0.3), 300, 8),
}


def _measure_error(glyphs: Glyphs, threads: int) -> float:
    audit = glyphscope.audit(glyphs, analyses=["recognisers"], threads=threads)
    return audit.tables["recognisers"].set_index("recogniser")["error"]["shape"]


def run(bench: BenchmarkContext) -> Iterator[Row]:
    paths = NOISE_INJECTION_DATASETS | UNMODIFIED_DATASETS | {"Baybayin": "faults/baybayin.zip"}
    for name, path in paths.items():
        dataset = glyphscope.load(bench.data_directory / path, **LOAD_OPTIONS.get(name, {}))
        if name != "MNIST":
            verdict = "no families" if dataset.families is None else "called augmented"
            yield Row(f"Families, {name}, as published", verdict)
        if name not in [*NOISE_INJECTION_DATASETS, "Hijja"]:
            continue
        rng = np.random.default_rng(SEED)
        for augmentation, (transform, source_count, version_count) in AUGMENTATIONS.items():
            sources = np.repeat(rng.permutation(len(dataset))[:source_count], version_count)
            originals = np.pad(dataset.read_grey_images(sources), [(0, 0), (3, 3), (3, 3)])
            images = np.array([transform(image, rng) for image in originals])
            labels = dataset.label_codes[sources]
            glyphs = glyphscope.load(images, labels, ink="light")
            error = _measure_error(glyphs, bench.threads)
            oracle_error = _measure_error(
                glyphscope.load(images, labels, sources, ink="light"), bench.threads
            )
            verdict = "no families" if glyphs.families is None else "called augmented"
            yield Row(
                f"Families, {name}, {augmentation}",
                f"{error:.1%}",
                f"by source {oracle_error:.1%}",
                verdict,
            )
