"""Geometric normalisations and pooled gradient and patch features of grey images."""

import numpy as np
from scipy.linalg import qr

from glyphscope.preprocessing.feature_kernels import (
    DIRECTION_COUNT,
    FEATURE_IMAGE_SIDE,
    GRADIENT_MARGIN,
    GRADIENT_SIDE,
    ROW_STRIDE,
    add_shifted_rows,
    fill_resampling_weights,
    pool_gradient_rows,
)
from glyphscope.preprocessing.resize import crop_and_resize

# Pixel centres in [-1, 1].
_GRID = ((np.arange(FEATURE_IMAGE_SIDE) + 0.5) / FEATURE_IMAGE_SIDE * 2 - 1).astype(np.float32)
_MOMENT_RADIUS = 2.1  # foreground standard deviations from the centroid to the edge of the square
_MAX_SLANT = 0.6  # horizontal pixels per vertical pixel; heuristic


_CELL_COUNT = 6  # pooling cells per side
AXIS_COUNT = 189
AXIS_SAMPLE_SIZE = 3000  # images on which the principal axes are fitted
_SIGN_BIT_COUNT = 512
FEATURE_BATCH_SIZE = 256  # images per vectorised pass, whose arrays fit in the CPU cache

_OUTPUT_COORDINATES = np.arange(GRADIENT_SIDE) - GRADIENT_MARGIN
_CELL_PITCH = (FEATURE_IMAGE_SIDE + 2) / _CELL_COUNT
_CELL_CENTRES = (np.arange(_CELL_COUNT) + 0.5) * _CELL_PITCH - 1.5
_POOLING_KERNEL = np.exp(
    -2 * ((_CELL_CENTRES[:, None] - _OUTPUT_COORDINATES) / _CELL_PITCH) ** 2
).astype(np.float32)


# Patch features. The values are heuristic, and variances are relative to that of the image.
_PATCH_SIDE = 5  # pixels
_PATCH_FILTER_COUNT = 32
_PATCH_CELL_COUNT = 8  # pooling cells per side
_PATCH_VARIANCE_OFFSET = 0.3  # keeps contrast normalisation from amplifying noise
_WHITENING_OFFSET = 0.3  # added to each eigenvalue of the patches' covariance
_PATCH_SAMPLE_SIZE = 200  # images on which the filters are fitted
_PATCH_SAMPLE_STRIDE = 5  # coprime with the image side, so that every column is sampled
_KMEANS_ITERATION_COUNT = 8
_PATCH_BATCH_SIZE = 8  # images per vectorised pass, whose arrays fit in the CPU cache
_PATCH_CELL_COORDINATES = (_GRID + 1) / 2 * _PATCH_CELL_COUNT - 0.5
_PATCH_POOLING_KERNEL = np.exp(
    -2 * (np.arange(_PATCH_CELL_COUNT, dtype=np.float32)[:, None] - _PATCH_CELL_COORDINATES) ** 2
).round(7)  # rounding avoids slow subnormals


def _make_resampling_weights(coordinates: np.ndarray, length: int) -> np.ndarray:
    """Return antialiased linear weights that sample a line of `length` pixels at `coordinates`."""
    radii = np.maximum(np.gradient(coordinates, axis=-1), 1)
    weights = np.zeros((*coordinates.shape, length), np.float32)
    fill_resampling_weights(coordinates.ravel(), radii.ravel(), weights.reshape(-1, length))
    return weights


def resize_full_frame(images: np.ndarray) -> np.ndarray:
    """Resize the full frame of `images`. Unlike cropping, this is unaffected by clutter."""
    vertical_weights, horizontal_weights = (
        _make_resampling_weights((_GRID + 1) * length / 2 - 0.5, length)
        for length in images.shape[1:]
    )
    vertical_weights, horizontal_weights = (
        weights / weights.sum(axis=1, keepdims=True)
        for weights in (vertical_weights, horizontal_weights)
    )
    resampled: np.ndarray = vertical_weights @ images.astype(np.float32) @ horizontal_weights.T
    return resampled


def subtract_border_level(images: np.ndarray) -> np.ndarray:
    """Resize `images` and subtract the mean border level, so that the border yields no gradient."""
    frames = resize_full_frame(images)
    border = np.hstack([frames[:, 0], frames[:, -1], frames[:, :, 0], frames[:, :, -1]])
    corrected: np.ndarray = frames - border.mean(axis=1)[:, None, None]
    return corrected


def crop_to_foreground(images: np.ndarray, has_lines: bool) -> np.ndarray:
    """Crop `images` to the foreground bounding box and resize them, preserving the aspect ratio."""
    shapes = np.tile(images.shape[1:], (len(images), 1))
    return crop_and_resize(images.ravel(), shapes, FEATURE_IMAGE_SIDE, "aspect", has_lines)[0]


def _compute_centroid_offsets(profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid of each of `profiles`, and each pixel's offset from it."""
    coordinates = np.arange(profiles.shape[1], dtype=np.float32)
    centres = (profiles @ coordinates)[:, None]
    return centres, coordinates - centres


def _compute_profile_moments(profiles: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the centroid, standard deviation and clipped skewness of each of `profiles`."""
    centres, offsets = _compute_centroid_offsets(profiles)
    spreads = np.sqrt(np.vecdot(profiles, offsets**2) + 0.25)[:, None]
    skews = np.vecdot(profiles * offsets, offsets**2)[:, None] / spreads**3
    return centres, spreads, skews.clip(-1, 1)


def _compute_profiles(images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row sums and the column sums of `images` divided by the mass, and the mass."""
    # Products with ones are several times faster than `sum` over a short axis.
    row_sums = images @ np.ones(images.shape[2], np.float32)
    column_sums = np.ones(images.shape[1], np.float32) @ images
    masses = row_sums.sum(axis=1, keepdims=True) + 1e-6
    return row_sums / masses, column_sums / masses, masses


def remove_slant(images: np.ndarray) -> np.ndarray:
    """Shear `images` horizontally to remove their slant. The output is wider, to avoid clipping."""
    image_count, height, width = images.shape
    images = images.astype(np.float32, order="C")
    row_profiles, column_profiles, masses = _compute_profiles(images)
    _, y_offsets = _compute_centroid_offsets(row_profiles)
    _, x_offsets = _compute_centroid_offsets(column_profiles)
    covariances = np.vecdot(y_offsets, (images @ x_offsets[..., None])[..., 0] / masses)
    slants = covariances / (np.vecdot(row_profiles, y_offsets**2) + 1)
    margin = width // 4
    shifts = np.clip(slants.clip(-_MAX_SLANT, _MAX_SLANT)[:, None] * y_offsets, -margin, margin)
    sheared = np.zeros((image_count * height, width + 2 * margin), np.float32)
    add_shifted_rows(images.reshape(-1, width), margin - shifts.ravel(), sheared)
    return sheared.reshape(image_count, height, -1)


def normalise_moments(images: np.ndarray) -> np.ndarray:
    """Resample `images` by the centroid, spread and skewness of their foreground.

    Unlike a bounding box, moments are insensitive to a long tail or a speck. Narrow glyphs are
    widened most of the way to a square.
    """
    images = np.asarray(images, np.float32)
    axes = [_compute_profile_moments(profiles) for profiles in _compute_profiles(images)[:2]]
    max_spread = np.maximum(*(spread for _, spread, _ in axes))
    vertical_weights, horizontal_weights = (
        _make_resampling_weights(
            centre + _MOMENT_RADIUS * spread**0.7 * max_spread**0.3 * (_GRID + skew / 4 * _GRID**2),
            length,
        )
        for (centre, spread, skew), length in zip(axes, images.shape[1:], strict=True)
    )
    resampled: np.ndarray = vertical_weights @ images @ horizontal_weights.swapaxes(1, 2)
    return resampled


def compute_gradient_features(normalised_images: np.ndarray) -> np.ndarray:
    """Split each gradient between the 2 nearest of 8 directions, and pool them over a grid."""
    images = np.ascontiguousarray(normalised_images, np.float32)
    pooled_rows = np.zeros((len(images), DIRECTION_COUNT, _CELL_COUNT, ROW_STRIDE), np.float32)
    pool_gradient_rows(images, _POOLING_KERNEL, pooled_rows)
    pooled = pooled_rows.reshape(-1, ROW_STRIDE)[:, :GRADIENT_SIDE] @ _POOLING_KERNEL.T
    return normalise_rows(np.sqrt(pooled).reshape(len(images), -1))


def _standardise_frames(images: np.ndarray) -> np.ndarray:
    """Return `images` resized, scaled to about unit variance and padded by half a patch."""
    frames = resize_full_frame(images)
    frames /= frames.std(axis=(1, 2), keepdims=True) + 1
    padding = _PATCH_SIDE // 2
    indices = np.arange(-padding, FEATURE_IMAGE_SIDE + padding).clip(0, FEATURE_IMAGE_SIDE - 1)
    padded: np.ndarray = frames.take(indices, axis=1).take(indices, axis=2)
    return padded


def _extract_patches(frames: np.ndarray) -> np.ndarray:
    """Return the contrast-normalised patches of `frames`, as images x patch pixels x positions."""
    windows = np.lib.stride_tricks.sliding_window_view(frames, (FEATURE_IMAGE_SIDE,) * 2, (1, 2))
    patches: np.ndarray = windows.reshape(len(frames), _PATCH_SIDE**2, -1)
    averaging_weights = np.full((1, _PATCH_SIDE**2), _PATCH_SIDE**-2, np.float32)
    patches -= averaging_weights @ patches
    patches *= 1 / np.sqrt(averaging_weights @ np.square(patches) + _PATCH_VARIANCE_OFFSET)
    return patches


def fit_patch_filters(images: np.ndarray) -> np.ndarray:
    """Return filters x patch pixels, by spherical k-means on whitened patches (Coates and Ng 2012).

    `images` must be in random order, since only the first are used. The filters' responses have
    unit variance.
    """
    patches = _extract_patches(_standardise_frames(images[:_PATCH_SAMPLE_SIZE]))
    patches = patches.swapaxes(1, 2).reshape(-1, _PATCH_SIDE**2)[::_PATCH_SAMPLE_STRIDE]
    variances, eigenvectors = np.linalg.eigh(patches.T @ patches / len(patches))
    whitening = eigenvectors / np.sqrt(variances + _WHITENING_OFFSET) @ eigenvectors.T
    whitened = patches @ whitening
    centroids = normalise_rows(np.random.default_rng(0).choice(whitened, _PATCH_FILTER_COUNT))
    for _ in range(_KMEANS_ITERATION_COUNT):
        responses = whitened @ centroids.T
        is_assigned = np.abs(responses).argmax(axis=1)[:, None] == np.arange(len(centroids))
        centroids = normalise_rows((responses * is_assigned).T @ whitened + centroids)
    filters: np.ndarray = centroids @ whitening / ((whitened @ centroids.T).std() + 1e-6)
    return filters


def compute_patch_features(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Return the responses of `filters` to the full frame of `images`, pooled over a grid.

    Only the magnitude beyond one standard deviation counts, so polarity and faint clutter do not.
    """
    frames = _standardise_frames(images)
    zeros = np.zeros((len(filters), FEATURE_IMAGE_SIDE**2), np.float32)
    pooled = []
    for start in range(0, len(frames), _PATCH_BATCH_SIZE):
        responses = filters @ _extract_patches(frames[start : start + _PATCH_BATCH_SIZE])
        np.abs(responses, out=responses)
        responses -= 1
        np.maximum(responses, zeros, out=responses)
        rows = responses.reshape(-1, FEATURE_IMAGE_SIDE) @ _PATCH_POOLING_KERNEL.T
        cells = _PATCH_POOLING_KERNEL @ rows.reshape(-1, FEATURE_IMAGE_SIDE, _PATCH_CELL_COUNT)
        pooled.append(cells.reshape(len(responses), -1))
    return normalise_rows(np.sqrt(np.vstack(pooled)))


def normalise_rows(vectors: np.ndarray) -> np.ndarray:
    unit_vectors: np.ndarray = vectors / (np.sqrt(np.vecdot(vectors, vectors))[:, None] + 1e-6)
    return unit_vectors


def fit_principal_axes(deviations: np.ndarray, axis_count: int = AXIS_COUNT) -> np.ndarray:
    """Return the leading principal axes of the centred data `deviations`, partially whitened.

    Two rounds of subspace iteration are much faster than a full decomposition.
    """
    basis = np.random.default_rng(0).standard_normal(
        (deviations.shape[1], axis_count + 24), np.float32
    )
    for _ in range(2):
        basis = qr(deviations.T @ (deviations @ basis), mode="economic")[0]
    scores = deviations @ basis
    variances, eigenvectors = (
        factor[..., ::-1][..., :axis_count] for factor in np.linalg.eigh(scores.T @ scores)
    )
    axes: np.ndarray = (
        basis @ eigenvectors * (variances.clip(0) + 1e-3 * variances[0] + 1e-3) ** -0.15
    )
    return axes


def compute_sign_bits(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return random-hyperplane bits of `points - centre`, for angular Hamming search."""
    planes = np.random.default_rng(0).standard_normal(
        (points.shape[1], _SIGN_BIT_COUNT), np.float32
    )
    batches = np.array_split(points, len(points) // 8192 + 1)
    return np.vstack([np.packbits((batch - centre) @ planes > 0, axis=1) for batch in batches])
