"""Frames: a window of each image, resized to one small shape with its illumination unchanged."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from glyphscope.preprocessing.records import NormalisationParams
from glyphscope.utils.jit import jit_cached, jit_inline

# Ratio of sides; about that of MNIST, whose margin suffices for alignment.
_WINDOW_TO_GLYPH_RATIO = 1.5


@jit_inline
def _resample_rows(source: np.ndarray, target: np.ndarray) -> None:
    """Resample the rows of `source` into `target` with an antialiased triangle filter."""
    pitch = len(source) / len(target)
    radius = max(pitch, 1.0)
    for row in range(len(target)):
        centre = (row + 0.5) * pitch - 0.5
        weight_sum = 0.0
        target_row = target[row]
        for x in range(len(target_row)):
            target_row[x] = 0
        for y in range(
            max(0, int(centre - radius + 1)), min(len(source), int(centre + radius + 1))
        ):
            weight = np.float32(max(1 - abs(y - centre) / radius, 1e-6))
            source_row = source[y]
            weight_sum += float(weight)
            for x in range(len(target_row)):
                target_row[x] += weight * source_row[x]
        for x in range(len(target_row)):
            target_row[x] *= np.float32(1 / weight_sum)


@jit_cached
def _resize_frames_into(
    pixels: np.ndarray, layouts: np.ndarray, workspace: np.ndarray, frames: np.ndarray
) -> None:
    for index in range(len(layouts)):
        start, height, width, stride = (
            layouts[index, 0],
            layouts[index, 1],
            layouts[index, 2],
            layouts[index, -1],
        )
        scale = min(frames.shape[1] / height, frames.shape[2] / width)
        row_count = max(1, round(scale * height))
        column_count = max(1, round(scale * width))
        intermediate = workspace[0][: row_count * width].reshape(row_count, width)
        transposed = workspace[1][: row_count * column_count].reshape(column_count, row_count)
        item_size = pixels.itemsize
        _resample_rows(
            as_strided(pixels[start:], (height, width), (stride * item_size, item_size)),
            intermediate,
        )
        _resample_rows(intermediate.T, transposed)
        top = (frames.shape[1] - row_count) // 2
        left = (frames.shape[2] - column_count) // 2
        for y in range(frames.shape[1]):
            for x in range(frames.shape[2]):  # edge pixels are replicated to fill the frame
                value = transposed[
                    min(max(x - left, 0), column_count - 1), min(max(y - top, 0), row_count - 1)
                ]
                frames[index, y, x] = value + 0.5


def resize_to_frames(pixels: np.ndarray, layouts: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the images in `pixels` resized to fit `shape`, with their aspect ratios preserved.

    Each row of `layouts` holds an image's offset, height, width and, for a window, its row stride.
    """
    if (layouts[:, 1:3] == shape).all() and len(pixels) == len(layouts) * np.prod(shape):
        return pixels.reshape(-1, *shape).copy()
    frames = np.empty((len(layouts), *shape), np.uint8)
    workspace = np.empty((2, shape[0] * max(layouts[:, 2].max(), shape[1])), np.float32)
    _resize_frames_into(
        np.require(pixels, None, ["C", "W"]), layouts.astype(np.int64), workspace, frames
    )
    return frames


def compute_windows(boxes: np.ndarray, recipe: NormalisationParams) -> np.ndarray:
    """Return the top, left, height and width of a window for each row of `boxes`.

    A window stays inside its image. It is at least `recipe.frame_shape` where the image allows, so
    that a small glyph is not resampled.
    """
    shapes = boxes[:, 4:].astype(np.int64)
    if recipe.has_full_frames or not all(recipe.frame_shape):
        return np.hstack([np.zeros_like(shapes), shapes])
    ink_sides = boxes[:, 2:4].max(axis=1, keepdims=True)
    sides = np.maximum(
        np.ceil(_WINDOW_TO_GLYPH_RATIO * ink_sides).astype(int), max(recipe.frame_shape)
    )
    sides = np.minimum(sides, shapes)
    corners = boxes[:, :2] + (boxes[:, 2:4] - sides) // 2
    return np.hstack([corners.clip(0, shapes - sides), sides])


def extract_frames(
    pixels: np.ndarray, starts: np.ndarray, boxes: np.ndarray, recipe: NormalisationParams
) -> np.ndarray:
    """Resample each image's window to `recipe.frame_shape`. `starts` are offsets in `pixels`."""
    windows = compute_windows(boxes, recipe)
    widths = boxes[:, 5]
    offsets = starts + windows[:, 0] * widths + windows[:, 1]
    return resize_to_frames(
        pixels, np.column_stack([offsets, windows[:, 2:], widths]), recipe.frame_shape
    )


def map_to_image(
    boxes: np.ndarray, recipe: NormalisationParams, frame_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and offset, per axis, from frame pixel edges to fractions of the image."""
    windows = compute_windows(boxes, recipe)
    corners, sides = np.hsplit(windows, 2)
    resized_shapes = np.rint(sides * (frame_shape / sides).min(axis=1, keepdims=True)).clip(1)
    scales = sides / resized_shapes
    offsets = corners - (frame_shape - resized_shapes) // 2 * scales
    return scales / boxes[:, 4:], offsets / boxes[:, 4:]
