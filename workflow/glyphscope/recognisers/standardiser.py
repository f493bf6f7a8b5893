"""Map an image of any value range, polarity and size to the format of a training set.

`Normaliser` assumes the value range, polarity and framing of the dataset that it was fitted on.
`Standardiser` infers them from each image alone, so it precedes the normaliser in a saved model.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from PIL import Image

from glyphscope.io.source import Batch, Source
from glyphscope.preprocessing.normaliser import (
    Normaliser,
    is_photographic,
    sample_images,
    transpose_images,
)
from glyphscope.preprocessing.params import TEMPLATE_SIDE
from glyphscope.preprocessing.photometry import (
    compute_polarity_features,
    is_clean,
    sample_thumbnails,
    score_polarity,
)
from glyphscope.preprocessing.records import (
    DEFAULT_VALUE_RANGES,
    ImageBatch,
    NormalisationParams,
    make_image_batch,
    rescale_to_uint8,
)

if TYPE_CHECKING:
    from glyphscope.dataset.glyphs import Glyphs

_EMPTY_RANGES = [(np.inf, -np.inf)] * len(DEFAULT_VALUE_RANGES)  # each image extends its own
_SAMPLE_SIZE = 1000  # images on which the polarity and the framing are fitted

# Kernel ridge regression of the polarity on thumbnails; chosen on notMNIST and the meter digits.
_POLARITY_GAMMA = 2.0  # for unit-norm thumbnails
_POLARITY_PENALTY = 0.1
_POLARITY_PRIOR_WEIGHT = 0.25  # of the difference between the two polarities' heuristic scores

# An image keeps its frame if its zoom and aspect ratio are usual in the training set; heuristic.
_USUAL_FRAMING_QUANTILE = 0.99
_FRAMING_TOLERANCE = 0.05  # natural logarithm of a length ratio; about one pixel in a small glyph


def _stretch_contrast(images: ImageBatch, should_invert: np.ndarray) -> np.ndarray:
    """Return uint8 pixels in which each image spans 0..255, or is 0 if it is uniform."""
    return rescale_to_uint8(images.pixels, images.areas, _EMPTY_RANGES, should_invert)


def _trim_padding(image: np.ndarray) -> np.ndarray:
    """Return `image` without its constant outer rows and columns, unless none would remain."""
    while True:
        shape = image.shape
        for _ in range(2):
            if len(rows := np.flatnonzero((image != image[:, :1]).any(axis=1))):
                image = image[rows[0] : rows[-1] + 1]
            image = image.T
        if image.shape == shape:
            return image


def _trim_batch(images: ImageBatch) -> ImageBatch:
    return make_image_batch([_trim_padding(image) for image in images.split_images()])


def _describe_polarity(images: ImageBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return scores that are positive for light ink, the ambiguous indices, and their thumbnails.

    A clean border decides the polarity. Inverting an image negates its score and its thumbnail.
    """
    pixels = _stretch_contrast(images, np.zeros(len(images.shapes), bool))
    layout = images.layout
    scores = is_clean(pixels, layout).astype(float) - is_clean(~pixels, layout)
    ambiguous = np.flatnonzero(scores == 0)
    if not len(ambiguous):  # saves the overhead of the calls below on a single image
        return scores, ambiguous, np.empty((0, TEMPLATE_SIDE**2), np.float32)
    light_scores, dark_scores = (
        score_polarity(compute_polarity_features(values, layout[ambiguous]))
        for values in (pixels, ~pixels)
    )
    scores[ambiguous] = _POLARITY_PRIOR_WEIGHT * (light_scores - dark_scores).clip(-2, 2)
    return scores, ambiguous, sample_thumbnails(pixels, layout[ambiguous])


def _compute_odd_kernel(thumbnails: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the Gaussian kernel at each of `centres`, minus that at its negative."""
    values: np.ndarray = np.sinh(_POLARITY_GAMMA * thumbnails @ centres.T)
    values *= np.float32(2 * np.exp(-_POLARITY_GAMMA))
    return values


def _measure_glyphs(images: ImageBatch, erase_borders: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes of light-ink `images`, and the log side and stroke width of each glyph.

    Both lengths are relative to the frame's longer side.
    """
    normalised = Normaliser(NormalisationParams(erase_borders=erase_borders)).transform(images)
    boxes = normalised.boxes
    crops = np.pad(normalised.grey, [(0, 0), (1, 1), (1, 1)]).astype(np.int16)
    perimeters = sum(np.abs(np.diff(crops, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2))
    stroke_fractions = 2 * (crops.sum(axis=(1, 2)) + 1) / (perimeters + 1) / crops.shape[1]
    sides = np.maximum(boxes[:, 2:4].max(axis=1), 1) / boxes[:, 4:].max(axis=1)
    return boxes, np.log(np.column_stack([sides, sides * stroke_fractions]))


class Framing(NamedTuple):
    """The size and position of the training set's glyphs in their frames."""

    median_lengths: np.ndarray  # of the lengths of `_measure_glyphs`
    length_weights: np.ndarray  # their inverse variances, which sum to 1
    max_zoom: float  # the largest usual magnitude of `estimate_zoom`
    log_aspect_ratio: float  # the median of the frames
    max_aspect_deviation: float
    glyph_centre: np.ndarray  # the median, as fractions of the frame's sides

    @classmethod
    def fit(cls, boxes: np.ndarray, lengths: np.ndarray) -> "Framing":
        """Fit on the results of `_measure_glyphs`."""
        if (has_glyph := boxes[:, 2] > 0).any():
            boxes = boxes[has_glyph]
            lengths = lengths[has_glyph]

        def compute_max_deviation(deviations: np.ndarray) -> Any:
            return (
                np.quantile(abs(deviations), _USUAL_FRAMING_QUANTILE, axis=0) + _FRAMING_TOLERANCE
            )

        median_lengths = np.median(lengths, axis=0)
        weights = compute_max_deviation(lengths - median_lengths) ** -2
        weights /= weights.sum()
        log_ratios = np.log(boxes[:, 4] / boxes[:, 5])
        return cls(
            median_lengths,
            weights,
            compute_max_deviation((lengths - median_lengths) @ weights),
            np.median(log_ratios),
            compute_max_deviation(log_ratios - np.median(log_ratios)),
            np.median((boxes[:, :2] + boxes[:, 2:4] / 2) / boxes[:, 4:], axis=0),
        )

    def estimate_zoom(self, lengths: np.ndarray) -> np.ndarray:
        """Return each glyph's log scale in its frame: about 0 as in training, negative if padded.

        The stroke width distinguishes a padded glyph from a small one, such as `c` beside `C`.
        """
        zooms: np.ndarray = (lengths - self.median_lengths) @ self.length_weights
        return zooms

    def find_window(
        self, box: np.ndarray, zoom: float, training_shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the corner and shape of a usual frame around `box`, or None if its own is one."""
        frame_side = box[4:].max()
        # The zoom's deviation if only the margins differ, and not the resolution.
        padding_deviation = np.inf
        if training_shape:
            padding_deviation = abs(zoom - math.log(max(training_shape) / frame_side))
        aspect_deviation = abs(math.log(box[4] / box[5]) - self.log_aspect_ratio)
        if aspect_deviation <= self.max_aspect_deviation and (
            abs(zoom) <= min(self.max_zoom, padding_deviation)
        ):
            return None
        if padding_deviation <= self.max_zoom:
            shape = np.array(training_shape)
        else:
            log_sides = np.minimum([self.log_aspect_ratio, -self.log_aspect_ratio], 0) + zoom
            shape = np.rint(frame_side * np.exp(log_sides)).astype(int)
        shape = np.maximum(shape, box[2:4])
        corner = np.rint(box[:2] + box[2:4] / 2 - self.glyph_centre * shape).astype(int)
        return corner.clip(box[:2] + box[2:4] - shape, box[:2]), shape


def _crop_window(image: np.ndarray, corner: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return the window of `image` at `corner`, with the median border level outside `image`."""
    border = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    window = np.full(shape, np.sort(border)[len(border) // 2])
    start = np.maximum(corner, 0)
    end = np.minimum(corner + shape, image.shape)
    window[*map(slice, start - corner, end - corner)] = image[*map(slice, start, end)]
    return window


@dataclass(frozen=True, eq=False)
class Standardiser:
    """The format of a training set's images. No label is used to fit it."""

    shape: tuple[int, ...]  # height and width of all training images; empty if they differ
    has_native_size: bool  # whether images are resized to `shape`
    has_dark_ink: bool  # the polarity of the output
    is_photographic: bool  # if so, a constant border is padding and not background
    has_full_frames: bool  # if so, glyph boxes are unreliable, and no image is reframed
    erase_borders: bool
    framing: Framing
    polarity_centres: np.ndarray  # thumbnails of training images without a clean border
    polarity_weights: np.ndarray

    @classmethod
    def fit_transform(cls, glyphs: "Glyphs", threads: int) -> tuple[Self, "Glyphs"]:
        """Fit on `glyphs`, and return it packed again from standardised images.

        The images that fit the polarity get their leave-one-out polarity, so that
        cross-validation includes the polarity errors that new images will have.
        """
        recipe = glyphs.recipe
        has_grey_background = is_photographic(sample_images(glyphs.store.iter_batches(), 1), recipe)
        rows = np.sort(np.random.default_rng(0).permutation(glyphs.rows)[:_SAMPLE_SIZE])
        # The polarities that `load` found with the whole dataset's majority are the targets.
        is_dark = glyphs.packed.is_inverted[rows] != (recipe.ink == "dark")
        batch_results = []
        start = 0
        for images in glyphs.store.read_rows(rows):
            batch_is_dark = is_dark[start : start + len(images.alpha)] & ~images.alpha
            start += len(images.alpha)
            images = transpose_images(images) if recipe.transpose else images
            images = _trim_batch(images) if has_grey_background else images
            scores, ambiguous, thumbnails = _describe_polarity(images)
            is_ambiguous = np.isin(np.arange(len(scores)), ambiguous)
            targets = np.where(batch_is_dark, -1.0, 1.0)
            images = images._replace(pixels=_stretch_contrast(images, batch_is_dark))
            measurements = _measure_glyphs(images, recipe.erase_borders)
            batch_results.append(
                (is_ambiguous, scores[ambiguous], targets[ambiguous], thumbnails, *measurements)
            )
        is_ambiguous, scores, targets, centres, boxes, lengths = map(
            np.concatenate, zip(*batch_results, strict=True)
        )
        gram = _compute_odd_kernel(centres, centres) + _POLARITY_PENALTY * np.eye(len(centres))
        inverse = np.linalg.inv(gram)
        weights = inverse @ (targets - scores)
        held_out_scores = np.full(glyphs.ingest_metadata.image_count, np.nan)
        held_out_scores[rows[is_ambiguous]] = targets - weights / inverse.diagonal()
        shape = tuple(glyphs.ingest_metadata.shape or ())
        standardiser = cls(
            shape=shape[::-1] if recipe.transpose else shape,
            has_native_size=recipe.has_native_size,
            has_dark_ink=recipe.ink == "dark",
            is_photographic=has_grey_background,
            has_full_frames=recipe.has_full_frames,
            erase_borders=recipe.erase_borders,
            framing=Framing.fit(boxes, lengths),
            polarity_centres=centres,
            polarity_weights=weights.astype(np.float32),
        )
        return standardiser, standardiser._repack_glyphs(glyphs, held_out_scores, threads)

    def _repack_glyphs(self, glyphs: "Glyphs", scores: np.ndarray, threads: int) -> "Glyphs":
        """Return `glyphs` with standardised pixels, and the same rows, labels and duplicates."""
        from glyphscope.dataset.pack import pack_images
        from glyphscope.dataset.store import ImageStore, ingest_batches

        def iter_batches() -> Iterator[Batch]:
            start = 0
            for images in glyphs.store.iter_batches():
                images = transpose_images(images) if glyphs.recipe.transpose else images
                end = start + len(images.shapes)
                standardised = self.transform(images, scores[start:end])
                yield Batch(standardised.split_images(), [""] * (end - start))
                start = end

        recipe = glyphs.recipe
        settings = {"size": recipe.size, "fit": recipe.fit, "ink": recipe.ink, "transpose": False}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
            path = Path(temporary_directory) / "images.arrow"
            memory_batches: list[ImageBatch] = []
            ingested = ingest_batches(iter_batches(), Source(path), path, memory_batches)
            store = ImageStore(path, memory_batches).map_file()
        metadata = replace(
            ingested.ingest_metadata,
            shape=list(self.shape) or None,
            ranges=[(0.0, 255.0)] * len(DEFAULT_VALUE_RANGES),
        )
        packed = pack_images(store, metadata, settings, threads)
        packed = replace(packed, fingerprints=glyphs.packed.fingerprints)
        return replace(glyphs, ingest_metadata=metadata, packed=packed, store=store)

    def transform(
        self, images: ImageBatch, polarity_scores: np.ndarray | None = None
    ) -> ImageBatch:
        """Return uint8 images in the training set's format, each a function of its input alone.

        Args:
            images: N images of any value range, polarity and size.
            polarity_scores: N scores that replace the model's, except where they are NaN.
        """
        images = _trim_batch(images) if self.is_photographic else images
        scores, ambiguous, thumbnails = _describe_polarity(images)
        kernel = _compute_odd_kernel(thumbnails, self.polarity_centres)
        scores[ambiguous] += kernel @ self.polarity_weights
        if polarity_scores is not None:
            scores = np.where(np.isnan(polarity_scores), scores, polarity_scores)
        pixels = _stretch_contrast(images, scores < 0)
        is_alpha = np.zeros(len(scores), bool)
        images = self._match_frames(images._replace(pixels=pixels, alpha=is_alpha))
        return images._replace(pixels=~images.pixels) if self.has_dark_ink else images

    def _match_frames(self, images: ImageBatch) -> ImageBatch:
        """Return `images`, which have light ink, with the training set's margins and size."""
        indices = np.flatnonzero((images.shapes != (self.shape or 0)).any(axis=1))
        if not len(indices):
            return images
        arrays = images.split_images()
        if not self.has_full_frames:
            boxes, lengths = _measure_glyphs(images.select_images(indices), self.erase_borders)
            zooms = self.framing.estimate_zoom(lengths)
            for index, box, zoom in zip(indices, boxes, zooms, strict=True):
                if box[2] and (window := self.framing.find_window(box, zoom, self.shape)):
                    arrays[index] = _crop_window(arrays[index], *window)
        if self.has_native_size:
            for index in indices:
                if arrays[index].shape != self.shape:
                    image = Image.fromarray(arrays[index])
                    size = self.shape[1], self.shape[0]
                    arrays[index] = np.asarray(image.resize(size, Image.Resampling.LANCZOS))
        images = make_image_batch(arrays)
        return images._replace(pixels=_stretch_contrast(images, np.zeros(len(arrays), bool)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the numeric arrays from which `from_arrays` restores the standardiser."""
        values = vars(self) | self.framing._asdict()
        return {name: np.asarray(value) for name, value in values.items() if name != "framing"}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        values: dict[str, Any] = {
            name: array if array.ndim else array.item() for name, array in arrays.items()
        }
        values["framing"] = Framing(*(values.pop(name) for name in Framing._fields))
        values["shape"] = tuple(arrays["shape"].tolist())
        return cls(**values)
