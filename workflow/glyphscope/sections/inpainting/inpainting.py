"""In-paint a square hole in a sample of the images, and score the results."""

from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.errors import NotPossible
from glyphscope.model_selection.subsets import sample_prototype_rows
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.search.results import MISSING
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import resample_mean, summarise_replicates
from glyphscope.stats.seed_averaging import average_seed_replicates

_NEIGHBOR_COUNT = 10  # neighbors whose mean fills the hole
_MEAN_FILL = f"mean of {_NEIGHBOR_COUNT}"
_EXAMPLE_COUNT = 6
_MEAN_IMAGE_SAMPLE_SIZE = 5000


def _make_hole_mask(size: int, fraction: float) -> np.ndarray:
    """Return a mask of a centred square whose side is `fraction` of `size`."""
    side = max(1, round(fraction * size))
    start = (size - side) // 2
    hole = np.zeros((size, size), bool)
    hole[start : start + side, start : start + side] = True
    return hole


def _compute_pixel_errors(fills: np.ndarray, truth: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Return the fraction of wrong pixels in `hole` after thresholding; 0.5 counts half."""
    thresholded = (np.sign(fills - 0.5) + 1) / 2
    fractions: np.ndarray = np.abs(thresholded - truth)[:, hole].mean(axis=1)
    return fractions


def _compute_neighbor_fills(glyphs: Glyphs, neighbor_rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return each query's nearest image, and the mean image of its `neighbor_rows`."""
    has_neighbor = neighbor_rows != MISSING
    if not has_neighbor.any():
        raise NotPossible("all the images are copies of one")
    images = glyphs.unpack_bitmaps(np.where(has_neighbor, neighbor_rows, 0).ravel())
    images = images.reshape(*neighbor_rows.shape, *images.shape[1:]) * has_neighbor[..., None, None]
    mean = images.sum(axis=1) / np.maximum(has_neighbor.sum(axis=1), 1)[:, None, None]
    return {"nearest": images[:, 0], _MEAN_FILL: mean}


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    settings = inputs.settings
    fractions = inputs.plan.fractions
    seeds = settings["seeds"]
    hole = _make_hole_mask(glyphs.size, settings["inpainting.hole"])
    masked_patterns = make_patterns(
        glyphs.bits & np.packbits(~hole), glyphs.label_codes, [glyphs.copies]
    )
    order = np.random.default_rng(0).permutation(len(glyphs))
    sample = order[: settings["inpainting.samples"]]
    truth = glyphs.unpack_bitmaps(sample)
    bins = np.unique(glyphs.units[sample], return_inverse=True)[1]

    baseline_fills = {
        "blank": np.zeros(hole.shape),
        "mean image": glyphs.unpack_bitmaps(order[:_MEAN_IMAGE_SAMPLE_SIZE]).mean(axis=0),
    }

    seed_scores = defaultdict(list)
    example_fills = []
    for fraction, seed in [*product(fractions[:-1], seeds), (1.0, seeds[0])]:
        prototypes = (
            masked_patterns
            if fraction == 1
            else masked_patterns[sample_prototype_rows(glyphs, fraction, seed)]
        )
        neighbors = search_neighbors(
            masked_patterns[sample], prototypes, _NEIGHBOR_COUNT, inputs.threads
        )
        fills = _compute_neighbor_fills(glyphs, neighbors.index)
        if seed == seeds[0]:
            example_fills.append(
                [np.where(hole, fill, truth)[:_EXAMPLE_COUNT] for fill in fills.values()]
            )
        for method, fill in (fills | baseline_fills).items():
            pixel_errors = _compute_pixel_errors(fill, truth, hole)
            seed_scores[fraction, method].append(resample_mean(pixel_errors, bins))
    scores = {key: average_seed_replicates(items).clip(0, 1) for key, items in seed_scores.items()}

    table = pd.DataFrame(
        [(*key, *summarise_replicates(replicates)) for key, replicates in scores.items()],
        columns=["fraction", "fill", "wrong_pixels", "low", "high"],
    )
    estimates = {
        method: summarise_replicates(scores[1, method]) for method in fills | baseline_fills
    }
    if len(fractions) > 1:
        estimates["gain"] = summarise_replicates(
            scores[fractions[0], "nearest"] - scores[1, "nearest"]
        )
    values = {
        "pixel_error": float(estimates[_MEAN_FILL].value),
        "nearest_error": float(estimates["nearest"].value),
        "baseline_error": float(estimates["mean image"].value),
    }
    examples = {"patterns": sample[:_EXAMPLE_COUNT], "hole": hole, "fills": np.array(example_fills)}
    return Result({"inpainting": table}, [Finding("pixel_error", values)], estimates, examples)
