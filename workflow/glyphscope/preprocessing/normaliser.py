"""The preprocessing pipeline, which is fitted to a sample and then applied to each image."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numba import uint64

from glyphscope.preprocessing import params
from glyphscope.preprocessing.photometry import (
    compute_polarity_features,
    correct_illumination,
    detect_inverted,
    fit_ink_template,
    is_clean,
    score_polarity,
)
from glyphscope.preprocessing.records import (
    ImageBatch,
    NormalisationParams,
    ValueRange,
    make_image_batch,
    rescale_to_uint8,
)
from glyphscope.preprocessing.resize import crop_and_resize
from glyphscope.preprocessing.windows import extract_frames, resize_to_frames
from glyphscope.utils.jit import jit_cached
from glyphscope.utils.parallel import map_in_threads

_HASH_FACTORS = np.frombuffer(hashlib.shake_128(b"glyphscope").digest(8 * 1024), "<u8") | np.uint64(
    1
)


@jit_cached
def _hash_images(
    pixels: np.ndarray, shapes: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    start = 0
    for index in range(len(shapes)):
        end = start + shapes[index, 0] * shapes[index, 1]
        hash_value = uint64(shapes[index, 0] << 32 | shapes[index, 1])
        for chunk_start in range(start, end, len(factors)):
            hash_value = (hash_value ^ hash_value >> uint64(29)) * factors[0]
            chunk = pixels[chunk_start : min(end, chunk_start + len(factors))]
            for i in range(len(chunk)):
                hash_value += chunk[i] * factors[i]
        out[index] = hash_value
        start = end


def compute_fingerprints(pixels: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each image in the concatenated uint8 `pixels`."""
    out = np.empty(len(shapes), np.uint64)
    pixels = np.ascontiguousarray(pixels).view()
    pixels.flags.writeable = False  # a single type signature avoids recompilation
    _hash_images(pixels, shapes.astype(np.int64), _HASH_FACTORS, out)
    return out


def _truncate_sample(
    sample: dict[int, tuple[np.ndarray, bool]],
) -> dict[int, tuple[np.ndarray, bool]]:
    """Return the entries of `sample` with the lowest keys, up to the image and pixel limits."""
    keys = sorted(sample)[: params.MAX_SAMPLE_SIZE]
    areas = np.array([sample[key][0].size for key in keys])
    image_count = np.searchsorted(areas.cumsum(), params.MAX_SAMPLE_PIXEL_COUNT) + 1
    return {key: sample[key] for key in keys[:image_count]}


def _hash_batch(batch: ImageBatch) -> tuple[ImageBatch, np.ndarray]:
    byte_shapes = batch.shapes * (1, batch.pixels.itemsize)
    return batch, compute_fingerprints(batch.pixels.view(np.uint8), byte_shapes)


def sample_images(batches: Iterable[ImageBatch], threads: int) -> ImageBatch:
    """Return each part's images with the lowest hashes, a sample independent of row order."""
    samples_by_part: dict[str, dict[int, tuple[np.ndarray, bool]]] = {}
    for batch, keys in map_in_threads(_hash_batch, batches, threads):
        layout = batch.layout
        for part in batch.part_names:
            part_sample = samples_by_part.setdefault(part, {})
            max_key = np.uint64(
                max(part_sample) if len(part_sample) == params.MAX_SAMPLE_SIZE else 2**64 - 1
            )
            indices = np.flatnonzero((batch.parts == part) & (keys <= max_key))
            unique_indices = indices[np.unique(keys[indices], return_index=True)[1]]
            for index in unique_indices[: params.MAX_SAMPLE_SIZE]:
                start, height, width = layout[index].tolist()
                image = batch.pixels[start : start + height * width].reshape(height, width)
                part_sample[int(keys[index])] = image.copy(), bool(batch.alpha[index])
            samples_by_part[part] = _truncate_sample(part_sample)
    rows = [
        (*entry, part)
        for part in sorted(samples_by_part)
        for entry in samples_by_part[part].values()
    ]
    images, alpha, parts = zip(*rows, strict=True)
    return make_image_batch(list(images), alpha, parts)


class NormalisedBatch(NamedTuple):
    """The arrays of the packed dataset, for one batch."""

    bits: np.ndarray
    boxes: np.ndarray  # top, left, height and width of the glyph; height and width of the image
    fingerprints: np.ndarray  # equal for equal images
    is_inverted: np.ndarray  # whether the image's polarity is the opposite of the dataset's
    grey: np.ndarray  # N x height x width with high foreground, for classifiers
    frames: np.ndarray


def transpose_images(images: ImageBatch) -> ImageBatch:
    if (images.shapes == images.shapes[0]).all():
        pixels = images.pixels.reshape(-1, *images.shapes[0]).swapaxes(1, 2).ravel()
    else:
        pixels = np.concatenate([image.T.ravel() for image in images.split_images()])
    return images._replace(shapes=images.shapes[:, ::-1].copy(), pixels=pixels)


def _rescale_images(
    images: ImageBatch, recipe: NormalisationParams
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 pixels with each part's foreground high, and a mask of the inverted images."""
    has_dark_ink = (
        np.isin(images.parts, recipe.inverted_parts) ^ (recipe.ink == "dark")
    ) & ~images.alpha
    return rescale_to_uint8(images.pixels, images.areas, recipe.ranges, has_dark_ink), has_dark_ink


def _correct_photometry(
    pixels: np.ndarray, images: ImageBatch, has_dark_ink: np.ndarray, recipe: NormalisationParams
) -> np.ndarray:
    """Correct polarity and illumination in place, and return the updated `has_dark_ink`."""
    layout = images.layout
    is_inverted = np.zeros(len(has_dark_ink), bool)
    needs_correction = ~is_clean(pixels, layout)
    if recipe.inversion_mode != "never":
        is_candidate = needs_correction & ~images.alpha
        is_inverted[is_candidate] = detect_inverted(
            pixels, layout[is_candidate], recipe.inversion_mode, recipe.ink_template
        )
    if is_inverted.any():
        pixels ^= np.repeat(is_inverted * np.uint8(255), images.areas)
        needs_correction = ~is_clean(pixels, layout)
    has_dark_ink = has_dark_ink ^ is_inverted
    correct_illumination(pixels, layout[needs_correction], has_dark_ink[needs_correction])
    return has_dark_ink


def _compute_polarity_votes(sample: ImageBatch, recipe: NormalisationParams) -> np.ndarray:
    """Return a vote per image, from -1 for a light foreground to 1 for a dark one."""
    pixels, _ = _rescale_images(sample, recipe)
    layout = sample.layout
    starts = layout[:, 0]
    has_contrast = np.minimum.reduceat(pixels, starts) < np.maximum.reduceat(pixels, starts)
    votes = is_clean(~pixels, layout).astype(float) - is_clean(pixels, layout)
    has_vote = ~sample.alpha & has_contrast
    needs_score = has_vote & (votes == 0)
    votes[needs_score] = -score_polarity(
        compute_polarity_features(pixels, layout[needs_score])
    ).clip(-1, 1)
    return np.where(has_vote, votes, 0)


def _fit_polarity(recipe: NormalisationParams, sample: ImageBatch) -> NormalisationParams:
    """Return `recipe` with the majority polarity of `sample`, and the parts that oppose it.

    If inverted images are common, each image's polarity is detected separately. If bold glyphs
    reach the border, inverting an image requires the highest confidence.
    """
    votes = _compute_polarity_votes(sample, recipe)
    part_names, part_codes = np.unique(sample.parts, return_inverse=True)
    vote_sums = np.bincount(part_codes, votes)
    is_dark = vote_sums.sum() > 0
    min_votes = params.MIN_INVERTED_PART_VOTE * np.bincount(part_codes)
    min_votes += params.INVERTED_PART_VOTE_MARGIN
    inverted_parts = part_names[(-vote_sums if is_dark else vote_sums) > min_votes]
    recipe = replace(
        recipe, ink="dark" if is_dark else "light", inverted_parts=tuple(inverted_parts.tolist())
    )
    pixels, _ = _rescale_images(sample, recipe)
    layout = sample.layout[~sample.alpha & ~is_clean(pixels, sample.layout)]
    is_inverted = detect_inverted(pixels, layout, "clear")
    if is_inverted.sum() > params.MIN_MIXED_POLARITY_FRACTION * len(votes) + 1:
        return replace(
            recipe, inversion_mode="likely", ink_template=fit_ink_template(pixels, layout)
        )
    is_bold = (
        compute_polarity_features(pixels, layout).border_fraction > params.MIN_BOLD_BORDER_FRACTION
    ) & ~is_inverted
    has_bold_glyphs = is_bold.sum() > params.MIN_BOLD_IMAGE_FRACTION * len(votes)
    return replace(recipe, inversion_mode="certain" if has_bold_glyphs else "clear")


def _compute_euler_numbers(masks: np.ndarray) -> np.ndarray:
    """Return each mask's Euler number: pixels, minus adjacent pairs, plus 2 x 2 blocks."""
    horizontal_pairs = masks[:, :, 1:] & masks[:, :, :-1]
    vertical_pairs = masks[:, 1:] & masks[:, :-1]
    blocks = horizontal_pairs[:, 1:] & horizontal_pairs[:, :-1]
    terms = (1, masks), (-1, horizontal_pairs), (-1, vertical_pairs), (1, blocks)
    euler_numbers: np.ndarray = np.sum(
        [sign * cells.sum(axis=(1, 2)) for sign, cells in terms], axis=0
    )
    return euler_numbers


def is_photographic(sample: ImageBatch, recipe: NormalisationParams) -> bool:
    """Return True if the background of `sample` is not clipped to one end of the value range."""
    pixels, _ = _rescale_images(sample, recipe)
    return bool((pixels == 0).mean() < params.MAX_PHOTOGRAPH_ZERO_FRACTION)


def _fit_margins_and_threshold(
    recipe: NormalisationParams, sample: ImageBatch
) -> NormalisationParams:
    """Return `recipe` with border erasure and the binarisation threshold fitted to `sample`.

    Photographs keep the defaults, since their borders and faint strokes are unreliable.
    """
    if is_photographic(sample, recipe):
        return recipe
    trial_recipe = replace(recipe, size=params.FRAME_SIDE, fit="aspect", has_native_size=False)
    trial = _normalise_images(sample, trial_recipe)
    is_tight = (trial.boxes[:, 2:4] >= params.MIN_TIGHT_EXTENT * trial.boxes[:, 4:]).any(axis=1)
    has_margins = bool(is_tight.mean() < params.MIN_TIGHT_IMAGE_FRACTION)
    default_euler = _compute_euler_numbers(trial.grey > 255 * params.DEFAULT_THRESHOLD_FRACTION)
    faint_euler = _compute_euler_numbers(trial.grey > 255 * params.FAINT_THRESHOLD_FRACTION)
    is_broken = default_euler > faint_euler  # the default threshold splits strokes
    max_broken_count = params.MIN_BROKEN_IMAGE_FRACTION * len(is_broken)
    if is_broken.sum() > max_broken_count + params.BROKEN_IMAGE_MARGIN:
        recipe = replace(recipe, threshold_fraction=params.FAINT_THRESHOLD_FRACTION)
    return replace(recipe, erase_borders=has_margins)


def _fit_dot_policy(recipe: NormalisationParams, sample: ImageBatch) -> NormalisationParams:
    """Return `recipe` with the "upright" dot policy if dots are rare in `sample`.

    In a script without dots, such as digits, a small component beside the glyph is noise.
    """
    if len(sample.shapes) < params.MIN_DOT_SAMPLE_SIZE:
        return recipe
    boxes_with_dots = _normalise_images(sample, replace(recipe, dot_policy="all")).boxes
    boxes_without_dots = _normalise_images(sample, replace(recipe, dot_policy="none")).boxes
    has_dots = (boxes_with_dots != boxes_without_dots).any(axis=1)
    is_rare = has_dots.mean() <= params.MAX_RARE_DOT_FRACTION
    return replace(recipe, dot_policy="upright") if is_rare else recipe


def _fit_frame_shape(
    recipe: NormalisationParams, sample: ImageBatch, shape: Sequence[int] | None
) -> NormalisationParams:
    """Return `recipe` with the shape of the unprocessed frames for duplicate detection.

    Illumination correction and cropping alter each duplicate differently, so frames are stored
    if either applies to the grey images. `shape` is the common input shape after transposition.
    """
    square_shape = (params.FRAME_SIDE, params.FRAME_SIDE)
    if not is_photographic(sample, recipe):
        return recipe if recipe.has_native_size else replace(recipe, frame_shape=square_shape)
    sides = np.array(shape or square_shape)
    if not recipe.has_native_size:
        boxes = _normalise_images(sample, recipe).boxes
        if np.median((boxes[:, 2:4] / boxes[:, 4:]).max(axis=1)) <= params.MIN_FULL_FRAME_EXTENT:
            return replace(recipe, frame_shape=square_shape)
        sides = np.maximum(np.rint(sides * params.FRAME_SIDE / sides.max()), 1).astype(int)
    return replace(recipe, frame_shape=tuple(sides.tolist()), has_full_frames=True)


def _fit_grey_shape(recipe: NormalisationParams, sample: ImageBatch) -> NormalisationParams:
    """Return `recipe` with the image shape and median glyph size of a native-size `sample`."""
    if not recipe.has_native_size:
        return recipe
    normalised = _normalise_images(sample, recipe)
    side = 0
    if not recipe.has_full_frames and recipe.fit != "frame":
        side = max(int(np.median(normalised.boxes[:, 2:4].max(axis=1))), params.MIN_GLYPH_SIDE)
    return replace(recipe, grey_shape=normalised.grey.shape[1:], ink_side=side)


def _render_in_reference_frame(
    pixels: np.ndarray, images: ImageBatch, recipe: NormalisationParams
) -> np.ndarray:
    """Return the glyphs centred in `recipe.grey_shape`, at the reference dataset's glyph size."""
    if not (side := recipe.ink_side):
        return resize_to_frames(pixels, images.layout, recipe.grey_shape)
    height, width = recipe.grey_shape
    crops, _ = crop_and_resize(
        pixels,
        images.shapes,
        side,
        "aspect",
        recipe.erase_borders,
        recipe.threshold_fraction,
        recipe.dot_policy,
    )
    padded = np.pad(crops, [(0, 0), (height, height), (width, width)])
    top, left = (side + height) // 2, (side + width) // 2
    return padded[:, top : top + height, left : left + width]


def _normalise_images(images: ImageBatch, recipe: NormalisationParams) -> NormalisedBatch:
    images = transpose_images(images) if recipe.transpose else images
    shapes = images.shapes
    pixels, had_dark_ink = _rescale_images(images, recipe)
    hashes = compute_fingerprints(pixels, shapes)
    uncorrected = pixels.copy() if all(recipe.frame_shape) else None
    has_dark_ink = _correct_photometry(pixels, images, had_dark_ink, recipe)
    resized, boxes = crop_and_resize(
        pixels,
        shapes,
        recipe.size,
        recipe.fit,
        recipe.erase_borders,
        recipe.threshold_fraction,
        recipe.dot_policy,
    )
    boxes = np.column_stack([boxes, shapes]).astype(np.int32)
    frames = np.empty((len(shapes), 0, 0), np.uint8)
    if uncorrected is not None:
        frames = extract_frames(uncorrected, images.layout[:, 0], boxes, recipe)
        frames[has_dark_ink != had_dark_ink] ^= 255
    grey = resized
    if recipe.has_native_size:
        grey = pixels.reshape(len(shapes), *shapes[0])
    elif all(recipe.grey_shape):
        grey = _render_in_reference_frame(pixels, images, recipe)
    return NormalisedBatch(
        bits=np.packbits(
            (resized > int(255 * recipe.threshold_fraction)).reshape(len(shapes), -1), axis=1
        ),
        boxes=boxes,
        fingerprints=hashes,
        is_inverted=(has_dark_ink != (recipe.ink == "dark")) & ~images.alpha,
        grey=grey,
        frames=frames,
    )


@dataclass(frozen=True)
class Normaliser:
    """A transformer that is fitted to a sample and then applied to each image independently."""

    recipe: NormalisationParams

    @classmethod
    def fit(
        cls,
        sample: ImageBatch,
        shape: Sequence[int] | None,
        value_ranges: Sequence[ValueRange],
        settings: Mapping[str, Any],
        like: NormalisationParams | None = None,
    ) -> Self:
        """Fit the parameters to `sample`.

        Args:
            sample: Images drawn from the dataset.
            shape: The height and width of all images of the dataset, or None if they differ.
            value_ranges: The dataset's range on each scale of pixel values.
            settings: The dataset's `size`, `fit`, `ink` and `transpose`.
            like: Parameters whose output geometry is reused instead of fitted.
        """
        if shape is not None and settings["transpose"]:
            shape = shape[::-1]
        recipe = NormalisationParams(
            size=settings["size"],
            fit=settings["fit"] or "aspect",
            threshold_fraction=params.DEFAULT_THRESHOLD_FRACTION,
            has_native_size=shape is not None
            and shape[0] * shape[1] <= params.MAX_NATIVE_PIXEL_COUNT,
            transpose=settings["transpose"],
            ranges=tuple((low, high) for low, high in value_ranges),
            ink="dark" if settings["ink"] == "dark" else "light",
        )
        if settings["ink"] == "auto":
            recipe = _fit_polarity(recipe, sample)
        recipe = _fit_margins_and_threshold(recipe, sample)
        if recipe.erase_borders and recipe.inversion_mode == "certain":
            # Glyphs with margins do not reach the border, so shadows caused the high values there.
            recipe = replace(recipe, inversion_mode="clear")
        if like is None:
            recipe = _fit_frame_shape(_fit_dot_policy(recipe, sample), sample, shape)
            return cls(_fit_grey_shape(recipe, sample))
        recipe = replace(
            recipe,
            size=like.size,
            fit=like.fit,
            threshold_fraction=like.threshold_fraction,
            dot_policy=like.dot_policy,
            grey_shape=tuple(like.grey_shape),
            ink_side=like.ink_side,
            has_native_size=list(shape or []) == list(like.grey_shape),
        )
        return cls(_fit_frame_shape(recipe, sample, shape))

    def transform(self, images: ImageBatch) -> NormalisedBatch:
        return _normalise_images(images, self.recipe)

    def rescale_images(self, images: ImageBatch) -> ImageBatch:
        """Return `images` transposed if required and rescaled to uint8, with no other change."""
        images = transpose_images(images) if self.recipe.transpose else images
        should_invert = np.zeros(len(images.shapes), bool)
        pixels = rescale_to_uint8(images.pixels, images.areas, self.recipe.ranges, should_invert)
        return images._replace(pixels=pixels)
