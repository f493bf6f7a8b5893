"""Image batches, their value ranges, and the parameters and results of preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

ValueRange = tuple[float, float]

# An image's scale is inferred from its largest magnitude. Each limit is 1.5 or, for 0..16, about
# 1.03 times the nominal maximum, which allows for a resampling filter's overshoot (heuristic).
_SCALE_LIMITS = 1.5, 16.5, 384
DEFAULT_VALUE_RANGES = (0, 1), (0, 16), (0, 255), (0, 65535)
_FOUR_BIT_SCALE, _EIGHT_BIT_SCALE = 1, 2  # indices of the 0..16 and 0..255 scales
_MAX_SPAN_RATIO = 8  # heuristic; spans that differ by a smaller factor share one range


class ImageBatch(NamedTuple):
    """A batch of N greyscale images, which may differ in shape."""

    shapes: np.ndarray  # N x 2
    alpha: np.ndarray  # N: whether the pixels are opacities, whose foreground is always high
    parts: np.ndarray  # N: the name of each image's part
    pixels: np.ndarray  # the flattened images, concatenated

    @property
    def areas(self) -> np.ndarray:
        areas: np.ndarray = self.shapes[:, 0] * self.shapes[:, 1]
        return areas

    @property
    def layout(self) -> np.ndarray:
        """N x 3: each image's offset in `pixels`, height and width."""
        return np.column_stack([self.areas.cumsum() - self.areas, self.shapes])

    @property
    def part_names(self) -> list[str]:
        has_single_part = (self.parts == self.parts[0]).all()
        names: list[str] = (self.parts[:1] if has_single_part else np.unique(self.parts)).tolist()
        return names

    def find_non_finite(self) -> np.ndarray:
        """Return the indices of the images that have a NaN or infinite pixel."""
        if self.pixels.dtype == np.uint8:
            return np.empty(0, int)
        return np.flatnonzero(~np.logical_and.reduceat(np.isfinite(self.pixels), self.layout[:, 0]))

    def split_images(self) -> list[np.ndarray]:
        return [
            self.pixels[offset : offset + height * width].reshape(height, width)
            for offset, height, width in self.layout.tolist()
        ]

    def select_images(self, indices: np.ndarray) -> "ImageBatch":
        flat_images = [
            self.pixels[offset : offset + height * width]
            for offset, height, width in self.layout[indices].tolist()
        ]
        return ImageBatch(
            self.shapes[indices],
            self.alpha[indices],
            self.parts[indices],
            np.concatenate(flat_images),
        )


def _compute_image_extrema(
    pixels: np.ndarray, areas: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's minimum, maximum and scale index."""
    starts = areas.cumsum() - areas
    minima, maxima = (
        reduction.reduceat(pixels, starts).astype(np.float32)
        for reduction in (np.minimum, np.maximum)
    )
    scale = np.searchsorted(_SCALE_LIMITS, np.maximum(-minima, maxima))
    if (is_small := scale == _FOUR_BIT_SCALE).any():  # small integers may be a dark 8-bit image
        scale[is_small & np.logical_and.reduceat(pixels == np.rint(pixels), starts)] = (
            _EIGHT_BIT_SCALE
        )
    return minima, maxima, scale


def compute_scale_extrema(pixels: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum on each scale; (inf, -inf) for a scale without images."""
    minima, maxima, scale = _compute_image_extrema(pixels, areas)
    return np.array(
        [
            (
                minima[scale == scale_index].min(initial=np.inf),
                maxima[scale == scale_index].max(initial=-np.inf),
            )
            for scale_index in range(len(DEFAULT_VALUE_RANGES))
        ]
    )


def estimate_value_ranges(batch_extrema: Sequence[np.ndarray]) -> list[ValueRange]:
    """Return the value range of each scale, given the extrema of every batch."""
    lows, highs = np.min(batch_extrema, axis=0)[:, 0], np.max(batch_extrema, axis=0)[:, 1]
    scale_groups: list[list[int]] = []
    for scale in np.flatnonzero(lows <= highs)[::-1]:
        span = highs[scale] - lows[scale]
        if scale_groups and (
            span == 0 or _MAX_SPAN_RATIO * span > (highs - lows)[scale_groups[-1][0]]
        ):
            scale_groups[-1].append(scale)
        else:
            scale_groups.append([scale])
    value_ranges: list[ValueRange] = list(DEFAULT_VALUE_RANGES)
    for scale_group in scale_groups:
        for scale in scale_group:
            value_ranges[scale] = float(lows[scale_group].min()), float(highs[scale_group].max())
    return value_ranges


def rescale_to_uint8(
    pixels: np.ndarray,
    areas: np.ndarray,
    value_ranges: Sequence[ValueRange],
    should_invert: np.ndarray,
) -> np.ndarray:
    """Rescale `pixels` from `value_ranges` to uint8, inverting the images in `should_invert`."""
    minima, maxima, scale = _compute_image_extrema(pixels, areas)
    low, high = np.array(value_ranges, np.float32)[scale].T
    low, high = np.minimum(low, minima), np.maximum(high, maxima)

    def expand_to_pixels(values: np.ndarray) -> np.ndarray:
        return values[:1] if (values == values[0]).all() else np.repeat(values, areas)

    if pixels.dtype == np.uint8 and not low.any() and (high == 255).all():
        rescaled: np.ndarray = pixels ^ expand_to_pixels(should_invert * np.uint8(255))
        return rescaled
    gain = np.float32(255) / np.where(high > low, high - low, np.float32(1))
    rescaled = np.abs(
        pixels - expand_to_pixels(np.where(should_invert, high, low))
    ) * expand_to_pixels(gain)
    # An offset just above 0.5 makes the same pixels round alike from every scale.
    return (rescaled + np.float32(0.501)).astype(np.uint8)


@dataclass(frozen=True)
class NormalisationParams:
    """JSON-serialisable parameters. The defaults suit padded glyphs with a light foreground."""

    # Output geometry, which two datasets must share to be comparable
    size: int = 32
    fit: str = "aspect"
    threshold_fraction: float = 0.5  # fraction of the contrast above which a pixel is foreground
    dot_policy: str = "all"  # or "upright": which small components belong to a glyph
    grey_shape: tuple[int, ...] = (0, 0)  # of uncropped grey images; (0, 0) if they are crops
    ink_side: int = 0  # median longer side of a glyph in `grey_shape`; 0 for photographs
    # Interpretation of this dataset's pixels
    has_native_size: bool = False  # whether the grey images keep their input size
    transpose: bool = False
    ranges: tuple[ValueRange, ...] = DEFAULT_VALUE_RANGES
    ink: str = "light"  # or "dark"
    inverted_parts: tuple[str, ...] = ()  # parts whose polarity is the opposite of `ink`
    # "never", or the confidence needed to invert an image: "likely", "clear" or "certain".
    inversion_mode: str = "never"
    ink_template: tuple[float, ...] = ()  # polarity regression weights, if polarities are mixed
    erase_borders: bool = True  # whether to erase box lines and fragments in the margins
    # Input of duplicate detection
    frame_shape: tuple[int, ...] = (0, 0)  # of the unprocessed frames; (0, 0) if none are stored
    has_full_frames: bool = False  # whether frames are whole images, not windows around the glyph

    @property
    def geometry(self) -> tuple[object, ...]:
        """The parameters that two datasets must share to be comparable."""
        return (
            self.size,
            self.fit,
            self.threshold_fraction,
            self.dot_policy,
            self.ink_side,
            tuple(self.grey_shape),
        )


@dataclass(frozen=True)
class PackedImages:
    """The results of preprocessing, with one row per input image."""

    bits: np.ndarray
    grey: np.ndarray  # N x height x width, with high foreground
    frames: np.ndarray  # unprocessed, for duplicate detection; empty if `grey` is unprocessed
    boxes: np.ndarray  # top, left, height and width of the glyph; height and width of the image
    fingerprints: np.ndarray  # equal for equal images
    is_inverted: np.ndarray  # whether the image's polarity is the opposite of the dataset's
    preview: dict[str, np.ndarray]  # thumbnails of sampled input images, and their `bits`
    recipe: NormalisationParams


def make_image_batch(
    images: np.ndarray | list[np.ndarray],
    alpha: Sequence[bool] | None = None,
    parts: Sequence[str] | str = "",
) -> ImageBatch:
    """Concatenate `images` into a batch, as uint8 if that is lossless and otherwise float32."""
    if isinstance(images, list):
        shapes = np.array([image.shape for image in images], np.int64)
        pixels = np.concatenate([image.ravel() for image in images])
    else:
        shapes = np.tile(images.shape[1:], (len(images), 1))
        pixels = images.ravel()
    if pixels.dtype != np.uint8:
        with np.errstate(invalid="ignore", over="ignore"):
            uint8_pixels = pixels.astype(np.uint8)
            pixels = uint8_pixels if (uint8_pixels == pixels).all() else pixels.astype(np.float32)
    is_alpha = np.array(alpha) if alpha else np.zeros(len(shapes), bool)
    return ImageBatch(shapes, is_alpha, np.broadcast_to(np.array(parts, str), len(shapes)), pixels)
