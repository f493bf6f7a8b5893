"""Convert numeric arrays of any layout to greyscale images."""

import math
from collections.abc import Sequence

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import check_limit

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601
# Heuristics for images with an alpha channel.
_MAX_CROSSINGS_PER_LINE = 2.1  # mean; a convex mask has exactly 2
_MIN_OPAQUE_ALPHA = 0.95  # fraction of the highest alpha
_MIN_BACKGROUND_COVERAGE = 0.5  # mean opacity from which the opaque region includes background


def infer_image_shape(
    pixel_count: int, declared_shape: Sequence[int] | None
) -> tuple[int, int] | None:
    """Return `declared_shape`, or else a square, if its area is `pixel_count` and at least 4."""
    height, width = declared_shape or (math.isqrt(max(pixel_count, 0)),) * 2
    return (height, width) if height * width == pixel_count and pixel_count >= 4 else None


def _project_on_principal_axis(colours: np.ndarray) -> np.ndarray:
    """Project `colours`, of shape (..., 3, pixel_count), on each image's principal axis."""
    mean = colours.mean(axis=-1, keepdims=True)
    centred = colours - mean
    axis = np.linalg.eigh(centred @ centred.swapaxes(-1, -2)).eigenvectors[..., None, :, -1]
    # Choose the sign so that lighter colours get higher values.
    axis *= np.where(axis @ _LUMA_WEIGHTS < 0, -1, 1)[..., None] / math.sqrt(3)
    grey: np.ndarray = (axis @ centred)[..., 0, :] + _LUMA_WEIGHTS @ mean
    return grey


def convert_colour_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Reduce a last axis of 1 or 3 channels to greyscale, for one image or a stack.

    Luma alone loses red strokes on a green background, so each image gets its own projection.
    """
    if (pixels[..., 1:] == pixels[..., :-1]).all():
        return pixels[..., 0]
    if not np.isfinite(pixels).all():  # rejected later, where the image id is known
        return pixels @ _LUMA_WEIGHTS
    colours = np.moveaxis(pixels, -1, -3).astype(np.float64, order="C")
    grey = _project_on_principal_axis(colours.reshape(*colours.shape[:-2], -1)).reshape(
        pixels.shape[:-1]
    )
    # Shift the projection into the image's channel range, which is never narrower than its own.
    low, high = (
        reduction(colours, axis=(-3, -2, -1))[..., None, None] for reduction in (np.min, np.max)
    )
    grey += np.maximum(low - grey.min(axis=(-2, -1), keepdims=True), 0)
    grey -= np.maximum(grey.max(axis=(-2, -1), keepdims=True) - high, 0)
    return np.rint(grey).astype(np.uint8) if pixels.dtype == np.uint8 else grey.astype(np.float32)


def _is_convex(mask: np.ndarray) -> bool:
    """Return True if almost every row and column intersects `mask` in at most one run."""
    return all(
        np.count_nonzero(np.diff(lines, prepend=False, append=False))
        <= _MAX_CROSSINGS_PER_LINE * lines.any(1).sum()
        for lines in (mask, mask.T)
    )


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Return the pixels of `mask` that have a 4-connected neighbor outside it."""
    padded = np.pad(mask, 1)
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    boundary: np.ndarray = mask & ~interior
    return boundary


def convert_alpha_to_grey(pixels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Convert one image with an alpha channel to greyscale.

    Also return whether the result is the alpha channel, which is so if the opaque region is the
    glyph itself. If that region includes background, composite the image on the background colour.
    """
    colours = pixels[..., :-1]
    alpha = pixels[..., -1]
    if alpha.min() == alpha.max() or not np.isfinite(pixels).all():
        return convert_colour_to_grey(colours), False
    opacity = alpha / alpha.max()
    is_opaque = opacity > _MIN_OPAQUE_ALPHA
    if not np.ptp(colours[is_opaque], axis=0).any():
        return alpha, True
    background = np.median(colours[_find_boundary(is_opaque)], axis=0)
    background_distance = np.abs(colours - background).max(axis=-1)
    is_foreground = is_opaque & (background_distance > background_distance[is_opaque].max() / 2)
    has_margin = is_foreground[_find_boundary(is_opaque)].mean() < is_foreground[is_opaque].mean()
    if opacity.mean() < _MIN_BACKGROUND_COVERAGE and not (has_margin and _is_convex(is_opaque)):
        return alpha, True
    composited = background + opacity[..., None] * (colours - background)
    return convert_colour_to_grey(composited).astype(np.float32), False


def reshape_images(array: np.ndarray, location: str, shape: Sequence[int] | None) -> np.ndarray:
    """Return `array` as (N, height, width[, channels]), from flat rows or any channel order."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{location}: pixels must be numbers, not {array.dtype}")
    check_limit(location, math.prod(array.shape[1:]), "pixels in one image")
    if array.ndim == 2:
        if not (image_shape := infer_image_shape(array.shape[1], shape)):
            raise InputError(
                f"{location}: a row has {array.shape[1]:,} pixels, which is "
                f"{f'not {shape[0]} x {shape[1]}' if shape else 'not a square number'}; "
                "set `shape: [height, width]`"
            )
        return array.reshape(len(array), *image_shape)
    if array.ndim == 4 and array.shape[3] > 4:
        array = np.moveaxis(array, 1, 3)
    if array.ndim == 4 and 1 <= array.shape[3] <= 4:
        return array
    if array.ndim != 3 or 0 in array.shape[1:]:
        raise InputError(
            f"{location}: expected images of shape (height, width), with up to 4 channels first or "
            f"last; got shape {array.shape[1:]}"
        )
    return array


def convert_to_grey_images(
    array: np.ndarray, location: str, shape: Sequence[int] | None
) -> np.ndarray:
    """Return `array`, in any supported layout, as greyscale of shape (N, height, width)."""
    images = reshape_images(array, location, shape)
    if images.ndim == 3:
        return images
    if images.shape[3] in (1, 3):
        return convert_colour_to_grey(images)
    return np.stack([convert_alpha_to_grey(image)[0] for image in images])
