"""Affine alignment of image pairs, and the measurements that identify duplicates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glyphscope.duplicates import params
from glyphscope.duplicates.descriptors import (
    VIEW_MARGIN,
    BinaryEncoder,
    BlurredViews,
    compute_harmonics,
    compute_poses,
    compute_ring_axes,
    estimate_rotations,
)
from glyphscope.duplicates.kernels import (
    RESIDUAL,
    TERM_COUNT,
    TERM_PADDING,
    align_pairs,
    count_shared_midtones,
    warp_images,
)
from glyphscope.duplicates.stages import CHUNK_SIZE
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

# A low quantile of |Laplacian| ignores JPEG ringing, which leaves background-only blocks flat.
_NOISE_QUANTILE = 1 / 3
_UNIT_NOISE_QUANTILE = 0.16  # that quantile for white noise of deviation 1, at the views' blur

_SPREAD_TO_BLUR = 6.0  # blur is proportional to the spread, so descriptors are scale-invariant
_ENCODER_SAMPLE_SIZE = 600


def _erode_mask(mask: np.ndarray) -> np.ndarray:
    """Erode each `mask` with a 3 x 3 square. The result is 1 pixel smaller at each border."""
    mask = mask[:, :-2] & mask[:, 1:-1] & mask[:, 2:]
    eroded: np.ndarray = mask[:, :, :-2] & mask[:, :, 1:-1] & mask[:, :, 2:]
    return eroded


def _compute_laplacian(images: np.ndarray) -> np.ndarray:
    vertical = images[:, :-2, 1:-1] + images[:, 2:, 1:-1]
    horizontal = images[:, 1:-1, :-2] + images[:, 1:-1, 2:]
    laplacian: np.ndarray = vertical + horizontal - 4 * images[:, 1:-1, 1:-1]
    return laplacian


def compare_backgrounds(views: np.ndarray, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the noise in each pair's cleaner image, in grey levels, and the noise correlation.

    The correlation is estimated from the signs of the Laplacians, so that a few strong edges cannot
    dominate it. The noise is 0 for a pair with too few background pixels.

    Args:
        views: (2, pair_count, height, width) aligned images with peak 1, negative where unknown.
        peaks: (2, pair_count) grey levels by which `views` were divided.
    """
    is_known = _erode_mask(views.min(axis=0) >= 0)
    is_blank = views.mean(axis=0) < params.MAX_BACKGROUND_LEVEL
    is_blank = np.pad(is_blank, [(0, 0), (1, 1), (1, 1)], "edge")
    is_background = (is_known & _erode_mask(_erode_mask(is_blank))).reshape(len(is_known), -1)
    pixel_counts = is_background.sum(axis=1)
    is_measurable = pixel_counts >= params.MIN_BACKGROUND_PIXEL_COUNT
    if not is_measurable.any():
        return np.zeros(len(pixel_counts)), np.ones(len(pixel_counts))
    laplacians = np.array([_compute_laplacian(images).reshape(len(images), -1) for images in views])
    magnitudes = np.sort(np.where(is_background, np.abs(laplacians), np.inf))
    ranks = (_NOISE_QUANTILE * pixel_counts).astype(int)
    quantiles = magnitudes[:, np.arange(len(ranks)), ranks]
    noise = (quantiles * peaks).min(axis=0) / _UNIT_NOISE_QUANTILE
    sign_products = np.sign(laplacians.prod(axis=0)) * is_background
    agreement = sign_products.sum(axis=1) / pixel_counts.clip(1)
    return np.where(is_measurable, noise, 0), np.sin(np.pi / 2 * agreement)


def _invert_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return the inverses of (count, 2, 2) `matrices`, without a LAPACK call for each."""
    a, b, c, d = matrices.reshape(-1, 4).T
    inverses: np.ndarray = np.column_stack([d, -b, -c, a]) / (a * d - b * c)[:, None]
    return inverses.reshape(-1, 2, 2)


def _is_resampled_from(
    targets: np.ndarray,
    sources: np.ndarray,
    target_centroids: np.ndarray,
    source_centroids: np.ndarray,
    matrices: np.ndarray,
) -> np.ndarray:
    """Return whether each of `targets` has the grey values of its source at corresponding pixels.

    Target pixel p corresponds to `source_centroids + matrices @ (p - target_centroids)`.
    """
    pixel_counts, equal_counts, value_counts, shared_counts = count_shared_midtones(
        targets, sources, target_centroids, source_centroids, matrices
    ).T
    mask: np.ndarray = shared_counts >= params.MIN_SHARED_GREY_COUNT
    mask &= shared_counts > params.MIN_SHARED_GREY_FRACTION * value_counts
    mask &= equal_counts > params.MIN_EQUAL_PIXEL_FRACTION * pixel_counts
    return mask


def is_nearest_neighbor_warp(
    fixed: np.ndarray, moving: np.ndarray, poses: np.ndarray, warps: np.ndarray
) -> np.ndarray:
    """Return whether either image of each aligned pair is a nearest-neighbor warp of the other."""
    fixed_centroids = poses[:, :2].copy()  # contiguous, so that the kernel is compiled once
    moving_centroids = warps[:, :2].astype(np.float32)
    matrices = warps[:, 2:6].reshape(-1, 2, 2).astype(np.float32)
    mask = _is_resampled_from(fixed, moving, fixed_centroids, moving_centroids, matrices)
    mask |= _is_resampled_from(
        moving, fixed, moving_centroids, fixed_centroids, _invert_matrices(matrices)
    )
    return mask


def _map_chunks(
    function: Callable[[np.ndarray], tuple[np.ndarray, ...]],
    items: np.ndarray,
    threads: int,
    description: str,
) -> list[np.ndarray]:
    """Apply `function` to chunks of `items`, and concatenate each of its outputs."""
    chunks = np.split(items, range(CHUNK_SIZE, len(items), CHUNK_SIZE))
    results = track_progress(map_in_threads(function, chunks, threads), description, len(chunks))
    outputs: list[np.ndarray] = []
    for chunk_index, chunk_outputs in enumerate(results):
        outputs = outputs or [
            np.empty((len(items), *chunk_output.shape[1:]), chunk_output.dtype)
            for chunk_output in chunk_outputs
        ]
        for output, chunk_output in zip(outputs, chunk_outputs, strict=True):
            output[chunk_index * CHUNK_SIZE : (chunk_index + 1) * CHUNK_SIZE] = chunk_output
    return outputs


class Alignment(NamedTuple):
    """Measurements with one value per pair, over the pixels that are valid in both images."""

    residual: np.ndarray  # squared difference over energy; 1 if the warp is out of range
    detail: np.ndarray  # relative energy of the Laplacian, which resampling errors scale with
    isotropy: np.ndarray  # of the gradients: 0 for parallel edges, up to 1
    axis_ratio: np.ndarray  # of the warp's singular values
    displacement: np.ndarray  # of the foreground relative to its image, in spreads
    contrast_change: np.ndarray  # absolute log ratio
    noise: np.ndarray  # of the background in the cleaner image, in grey levels
    noise_correlation: np.ndarray
    is_aliased: np.ndarray  # whether either image is a nearest-neighbor resampling of the other

    def select_pairs(self, mask: np.ndarray) -> "Alignment":
        return Alignment._make(values[mask] for values in self)


def _decompose_warps(warps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the zoom, the axis ratio and the rotation in degrees of each of `warps`."""
    a, b, c, d = warps[:, 2:6].T
    conformal = np.hypot(a + d, b - c) / 2
    anticonformal = np.hypot(a - d, b + c) / 2
    major = conformal + anticonformal
    minor = np.maximum(conformal - anticonformal, 1e-6)
    return np.sqrt(major * minor), major / minor, np.degrees(np.arctan2(b - c, a + d))


def compute_errors(residual: np.ndarray, detail: np.ndarray) -> np.ndarray:
    errors: np.ndarray = (residual + params.RESIDUAL_FLOOR) / (detail + 1e-9)
    return errors


def fit_encoder(views: BlurredViews) -> BinaryEncoder:
    sample = np.random.default_rng(0).permutation(views.untrimmed_count)[:_ENCODER_SAMPLE_SIZE]
    return BinaryEncoder.fit(views.render_padded(np.sort(sample)))


def describe_views(
    views: BlurredViews, indices: np.ndarray, encoder: BinaryEncoder, threads: int
) -> list[np.ndarray]:
    """Return the poses, harmonics and binary codes of the views at `indices`."""

    def describe_chunk(chunk: np.ndarray) -> tuple[np.ndarray, ...]:
        poses = compute_poses(views.render_padded(chunk))
        blurred = views.render_padded(chunk, blur_factors=poses[:, 2] / _SPREAD_TO_BLUR)
        harmonics = compute_harmonics(blurred, compute_poses(blurred))
        return poses, harmonics, encoder.encode_harmonics(harmonics)

    return _map_chunks(describe_chunk, indices, threads, "describing shapes")


@dataclass(frozen=True)
class PairAligner:
    """Compares pairs of `views`. A pair's result is independent of the other pairs in its call."""

    views: BlurredViews
    threads: int
    poses: np.ndarray
    harmonics: np.ndarray

    def compute_coarse_distances(self, queries: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        """Return the harmonic distance from each of `queries` to its row of `neighbors`."""

        def compare_chunk(rows: np.ndarray) -> tuple[np.ndarray, ...]:
            first = queries[rows].repeat(neighbors.shape[1])
            _, distances = estimate_rotations(self.harmonics, first, neighbors[rows].ravel())
            return (distances.reshape(len(rows), -1),)

        rows = np.arange(len(queries))
        return _map_chunks(compare_chunk, rows, self.threads, "filtering candidates")[0]

    def align_views(self, pairs: np.ndarray) -> Alignment:
        """Align `pairs` of views. Above `MAX_RESIDUAL`, only `residual` is meaningful."""
        return Alignment(*_map_chunks(self._align_chunk, pairs, self.threads, "aligning"))

    def measure_residuals(self, pairs: np.ndarray, max_residual: float) -> np.ndarray:
        """Return the residual of each of `pairs` under any affine warp, in range or not."""

        def measure_chunk(chunk: np.ndarray) -> tuple[np.ndarray, ...]:
            fixed, moving = self._order_by_size(chunk)
            return (self._fit_warps(fixed, moving, max_residual)[-1][:, RESIDUAL],)

        if not len(pairs):
            return np.empty(0, np.float32)
        return _map_chunks(measure_chunk, pairs, self.threads, "aligning")[0]

    def _order_by_size(self, pairs: np.ndarray) -> np.ndarray:
        """Return `pairs` as a (2, pair_count) array, with the smaller spread in row 0."""
        is_larger = self.poses[pairs[:, 0], 2] > self.poses[pairs[:, 1], 2]
        return np.where(is_larger, pairs.T[::-1], pairs.T)

    def _estimate_warps(self, fixed: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the poses of `fixed`, and the warps that match the pairs' moments."""
        fixed_poses = self.poses[fixed]
        moving_poses = self.poses[moving]
        if not self.views.is_cropped:  # `render_pairs` pads only crops
            fixed_poses[:, :2] -= VIEW_MARGIN
            moving_poses[:, :2] -= VIEW_MARGIN
        angles = estimate_rotations(self.harmonics, fixed, moving)[0]
        cos = np.cos(angles)
        sin = np.sin(angles)
        rotations = np.column_stack([cos, sin, -sin, cos]).reshape(-1, 2, 2)
        matrices = (
            compute_ring_axes(moving_poses)
            @ rotations
            @ _invert_matrices(compute_ring_axes(fixed_poses))
        )
        energy_ratios = (fixed_poses[:, 3] + 1e-6) / (moving_poses[:, 3] + 1e-6)
        gains = moving_poses[:, 2] / fixed_poses[:, 2] * np.sqrt(energy_ratios)
        return fixed_poses, np.column_stack([moving_poses[:, :2], matrices.reshape(-1, 4), gains])

    def _fit_warps(
        self, fixed: np.ndarray, moving: np.ndarray, max_residual: float
    ) -> tuple[np.ndarray, ...]:
        """Return the rendered pairs, their peaks, the poses of `fixed`, warps and measures."""
        poses, warps = self._estimate_warps(fixed, moving)
        zoom = self.poses[moving, 2] / poses[:, 2]
        window_zoom = np.minimum(zoom, self.views.compute_window_ratios(fixed, moving))
        images, peaks, blurs = self.views.render_pairs(fixed, moving, window_zoom)
        measures = np.empty((len(fixed), 3), np.float32)
        buffers = (
            np.empty(images.shape[2:], np.float32),
            np.empty((TERM_COUNT + 1, images[0, 0].size + TERM_PADDING), np.float32),
            np.empty((TERM_COUNT + 1, TERM_COUNT + 1)),
            np.empty(TERM_COUNT),
        )
        align_pairs(images[0], images[1], poses, warps, blurs**2, max_residual, buffers, measures)
        warps = np.nan_to_num(warps).clip(-1e6, 1e6)
        return images, peaks, poses, warps, np.nan_to_num(measures, nan=1)

    def _align_chunk(self, pairs: np.ndarray) -> Alignment:
        fixed, moving = self._order_by_size(pairs)
        images, peaks, poses, warps, measures = self._fit_warps(fixed, moving, params.MAX_RESIDUAL)
        residual, detail, isotropy = measures.T
        zoom, axis_ratio, rotation = _decompose_warps(warps)
        max_zoom = params.MAX_ZOOM * self.views.compute_window_ratios(fixed, moving)
        is_in_range = np.maximum(zoom, 1 / zoom.clip(1e-6)) <= max_zoom
        is_in_range &= axis_ratio <= params.MAX_AXIS_RATIO
        is_in_range &= np.abs(rotation) <= params.MAX_ROTATION_DEGREES
        residual[~is_in_range] = 1
        is_close = residual < params.MAX_RESIDUAL

        # Noise and displacement only reject pairs, so those with too high an error need neither.
        noise, correlation, displacement = np.zeros((3, len(pairs)), np.float32)
        has_low_error = compute_errors(residual, detail) < params.MAX_ERROR * isotropy
        if len(indices := np.flatnonzero(is_close & has_low_error)):
            displacement[indices] = self.views.measure_displacement(
                fixed[indices], moving[indices], poses[indices], warps[indices]
            )
            blank_fractions = (images[:, indices] == 0).mean(axis=(2, 3)).max(axis=0)
            indices = indices[blank_fractions < params.MAX_NOISY_BLANK_FRACTION]
        if self.views.has_raw_background and len(indices):
            aligned = images[:, indices].copy()
            warp_images(images[1, indices], poses[indices], warps[indices], aligned[1])
            noise[indices], correlation[indices] = compare_backgrounds(aligned, peaks[:, indices])

        is_aliased = is_close & (residual > params.MIN_ALIASED_ERROR * detail)
        is_aliased &= axis_ratio < params.MAX_ALIASED_AXIS_RATIO
        is_aliased &= self.views.has_native_pixels(fixed) & self.views.has_native_pixels(moving)
        if len(indices := np.flatnonzero(is_aliased)):
            grey_images = (
                self.views.get_grey_images(fixed[indices]),
                self.views.get_grey_images(moving[indices]),
            )
            is_aliased[indices] = is_nearest_neighbor_warp(
                *grey_images, poses[indices], warps[indices]
            )

        contrast_change = np.abs(np.log(warps[:, 6].clip(1e-6) * peaks[0] / peaks[1]))
        values = axis_ratio, displacement, contrast_change, noise, correlation
        return Alignment._make(
            [residual, detail, isotropy, *np.array(values, np.float32), is_aliased]
        )
