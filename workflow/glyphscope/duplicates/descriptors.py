"""Blurred views of the images, their circular-harmonic descriptors, and binary codes of those."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from PIL import Image

from glyphscope.duplicates import params
from glyphscope.duplicates.kernels import correlate_harmonics, find_ranked_levels, sample_points
from glyphscope.preprocessing.records import PackedImages
from glyphscope.preprocessing.windows import compute_windows, map_to_image

_BLUR_SIGMA = 0.95  # standard deviation in pixels, at which bilinear interpolation is almost exact
_MIN_BLUR_FACTOR = 0.625
_MAX_BLUR_FACTOR = 3
_MAX_SIDE = 32  # pixels; applies unless the set is stored at its native size
VIEW_MARGIN = 2  # pixels of background around a padded view
# Fraction of the peak; fainter pixels, such as JPEG ringing, do not affect moments.
_MOMENT_THRESHOLD = 0.12
_LEVEL_QUANTILES = np.array([0.15, 0.97])  # of the background and the foreground grey levels
_UNKNOWN_PIXEL = -1e4  # pixel value outside the source image


HARMONIC_COUNT = 8  # angular frequencies
RADIAL_PROFILE_COUNT = 6  # radial basis functions
_RING_COUNT = 10
_ANGLE_COUNT = 32
_OUTER_RADIUS = 1.9  # radius of the outermost ring, in spreads
_ROTATIONS = np.radians(np.arange(-27, 28, 3))
# 0.5 would whiten the foreground to first order. A lower value retains some slant and width, and
# gave the best recall of planted duplicates.
_WHITENING = 0.3

_RADII = (np.arange(_RING_COUNT) + 0.5) / _RING_COUNT
_ANGLES = 2 * np.pi * np.arange(_ANGLE_COUNT) / _ANGLE_COUNT
_CIRCLE = np.column_stack([np.sin(_ANGLES), np.cos(_ANGLES)])
_SAMPLE_POINTS = (_OUTER_RADIUS * _RADII[:, None, None] * _CIRCLE).reshape(-1, 2).astype(np.float32)
_ANGULAR_BASIS = np.exp(-1j * np.outer(_ANGLES, np.arange(HARMONIC_COUNT))) * np.sqrt(
    [0.5] + [1] * (HARMONIC_COUNT - 1)
)
_RADIAL_BASIS = (
    np.cos(np.pi * np.outer(_RADII, np.arange(RADIAL_PROFILE_COUNT))) * np.sqrt(_RADII)[:, None]
)
_RADIAL_BASIS[:, 0] *= 0.5**0.5
_BASIS = np.einsum("rp,sw->rswp", _RADIAL_BASIS, _ANGULAR_BASIS).reshape(len(_SAMPLE_POINTS), -1)
_REAL_BASIS = np.ascontiguousarray(_BASIS, np.complex64).view(np.float32)
_PHASES = np.exp(1j * np.outer(np.arange(HARMONIC_COUNT), _ROTATIONS)).astype(np.complex64)


_CODE_BIT_COUNT = 256
_DIRECTION_COUNT = 48
_MAX_STRAIN = 0.1  # the strain of an 11 degree shear


@cache
def _make_blur_matrix(
    input_length: int, output_length: int, sigma: float, is_padded: bool
) -> np.ndarray:
    """Return the matrix that blurs and resamples `input_length` pixels to `output_length`.

    If `is_padded`, pixels outside the image count as background and the output gains a margin.
    Otherwise they are unknown, and each row of weights is renormalised.
    """
    margin = VIEW_MARGIN if is_padded else 0
    offsets = np.arange(-margin, output_length + margin)[:, None] + 0.5
    offsets = offsets - (np.arange(input_length) + 0.5) * output_length / input_length
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) < 4 * sigma)
    sums = weights.sum(axis=1, keepdims=True)
    matrix: np.ndarray = (weights / (sums.max() if is_padded else sums)).astype(np.float32)
    return matrix


def _make_centre_masks(fractions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return antialiased masks of `shape`, each a centred box of relative size `fractions`."""
    vertical, horizontal = (
        (fraction[:, None] * side / 2 + 0.5 - np.abs(np.arange(side) - (side - 1) / 2)).clip(0, 1)
        for fraction, side in zip(fractions.T, shape, strict=True)
    )
    masks: np.ndarray = (
        vertical.astype(np.float32)[:, :, None] * horizontal.astype(np.float32)[:, None]
    )
    return masks


@dataclass(frozen=True)
class BlurredViews:
    """One view of each image, followed by trimmed views that simulate a zoom within the frame."""

    packed: PackedImages
    rows: np.ndarray  # input row of each view
    untrimmed_count: int  # the untrimmed views come first

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def uses_frames(self) -> bool:
        """Whether the views are rendered from `packed.frames` rather than `packed.grey`."""
        return all(self.packed.recipe.frame_shape)

    @property
    def has_raw_background(self) -> bool:
        return self.uses_frames or self.is_native_size

    @property
    def is_native_size(self) -> bool:
        return self.packed.recipe.has_native_size

    @property
    def is_cropped(self) -> bool:
        return not (self.uses_frames or self.is_native_size or self.packed.recipe.fit == "frame")

    @property
    def _source_images(self) -> np.ndarray:
        return self.packed.frames if self.uses_frames else self.packed.grey

    def get_grey_images(self, indices: np.ndarray) -> np.ndarray:
        grey: np.ndarray = self._source_images[self.rows[indices]]
        return grey

    def _get_boxes(self, indices: np.ndarray) -> np.ndarray:
        boxes: np.ndarray = self.packed.boxes[self.rows[indices]]
        return boxes

    def _get_source_shapes(self, indices: np.ndarray) -> np.ndarray:
        """Return the height and width, in input pixels, of the region that each view covers."""
        boxes = self._get_boxes(indices)
        if self.is_cropped:
            return boxes[:, 2:4]
        return compute_windows(boxes, self.packed.recipe)[:, 2:]

    def compute_window_ratios(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the zoom, at least 1, that each pair's windows may add to that of its images.

        A window scales with its glyph only in a large image, so a resize can change the glyph's
        size relative to the window.
        """
        if not self.uses_frames or self.packed.recipe.has_full_frames:
            return np.ones(len(first))
        sides = [self._get_boxes(indices)[:, 4:].max(axis=1) for indices in (first, second)]
        ratios: np.ndarray = np.maximum(*sides) / np.minimum(*sides)
        return ratios

    def is_spanning_frame(self) -> np.ndarray:
        """Return whether each view's foreground spans the height or width of its image."""
        boxes = self.packed.boxes[self.rows]
        mask: np.ndarray = (boxes[:, 2:4] / boxes[:, 4:]).max(axis=1) >= params.MIN_CLIPPED_SPAN
        return mask

    def has_native_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Return whether each view's grey image was stored without resampling."""
        fill = (self._get_source_shapes(indices) / self._source_images.shape[1:]).max(axis=1)
        is_unscaled: np.ndarray = (fill == 1) & self.has_raw_background
        return is_unscaled

    def measure_displacement(
        self, fixed: np.ndarray, moving: np.ndarray, poses: np.ndarray, warps: np.ndarray
    ) -> np.ndarray:
        """Return how far `warps` move the glyph beyond a resize of its image, in spreads."""
        if not self.has_raw_background:
            return np.full(len(fixed), np.inf)
        (fixed_scale, fixed_offset), (scale, offset) = (
            map_to_image(
                self._get_boxes(indices), self.packed.recipe, self._source_images.shape[1:]
            )
            for indices in (fixed, moving)
        )
        centroids = (fixed_scale * (poses[:, :2] + 0.5) + fixed_offset - offset) / scale - 0.5
        strain = warps[:, 2:6].copy()
        strain[:, [0, 3]] -= fixed_scale / scale
        shift = np.linalg.norm(warps[:, :2] - centroids, axis=1) / poses[:, 2]
        displacement: np.ndarray = shift + np.linalg.norm(strain, axis=1)
        return displacement

    def add_trimmed_views(self) -> Self:
        """Return a copy with a trimmed view of each glyph that a zoom would clip.

        Clipping changes the centroid and the spread, so the untrimmed descriptor would not match.
        """
        if self.is_cropped:
            return self
        clipped_masks = []
        for indices in np.array_split(
            np.arange(self.untrimmed_count), self.untrimmed_count // 1024 + 1
        ):
            images = self._get_foreground(indices)
            mask = _make_centre_masks(
                params.TRIM_FRACTION * self._get_visible_fractions(indices), images.shape[1:]
            )
            retained_sums = np.einsum("nyx,nyx->n", images, mask)
            clipped_masks.append(
                retained_sums < (1 - params.MIN_TRIMMED_LOSS) * images.sum(axis=(1, 2))
            )
        return replace(self, rows=np.append(self.rows, self.rows[np.concatenate(clipped_masks)]))

    def has_different_lighting(self, pairs: np.ndarray) -> np.ndarray:
        """Return whether each pair of photographs differs in background or foreground level."""
        if not (self.uses_frames and self.packed.recipe.has_full_frames and len(pairs)):
            return np.zeros(len(pairs), bool)
        levels = np.sort(self.get_grey_images(pairs).reshape(len(pairs), 2, -1), kind="stable")
        quantiles = levels[..., (_LEVEL_QUANTILES * levels.shape[2]).astype(int)].astype(float)
        change = np.ptp(quantiles, axis=1).max(axis=1)
        contrast = np.ptp(quantiles, axis=2).max(axis=1)
        max_change = params.MAX_LIGHTING_CHANGE * contrast + params.LIGHTING_TOLERANCE
        mask: np.ndarray = change > max_change
        return mask

    def _get_visible_fractions(self, indices: np.ndarray) -> np.ndarray:
        """Return the fractions of the frame's height and width that each image fills."""
        if not self.uses_frames or self.is_native_size:
            return np.ones((len(indices), 2))
        sides = self._get_source_shapes(indices) / self._source_images.shape[1:]
        fractions: np.ndarray = sides / sides.max(axis=1, keepdims=True)
        return fractions

    def _get_foreground(self, indices: np.ndarray) -> np.ndarray:
        """Return the images at `indices` as float32, less the background level of frames."""
        grey = self.get_grey_images(indices)
        images = grey.astype(np.float32)
        if self.uses_frames:
            pixels = grey.reshape(len(grey), -1)
            images -= find_ranked_levels(pixels, pixels.shape[1] // 10)[:, None, None]
            np.maximum(images, 0, out=images)
        return images

    def _blur_images(
        self, images: np.ndarray, blur_factors: np.ndarray, is_padded: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the blurred images divided by their peaks, and the peaks."""
        scale = 1 if self.is_native_size else min(1, _MAX_SIDE / max(images.shape[1:]))
        sides = [(length, max(1, round(scale * length))) for length in images.shape[1:]]
        margin = VIEW_MARGIN if is_padded else 0
        shape = [side + 2 * margin for _, side in sides]
        views = np.empty((len(images), *shape), np.float32)
        # Quantised, so that a few cached matrices serve all images.
        blur_factors = np.round(8 * blur_factors.clip(_MIN_BLUR_FACTOR, _MAX_BLUR_FACTOR)) / 8
        for blur_factor in np.unique(blur_factors).tolist():
            vertical_matrix, horizontal_matrix = (
                _make_blur_matrix(*side, _BLUR_SIGMA * blur_factor, is_padded) for side in sides
            )
            horizontal_matrix = np.ascontiguousarray(horizontal_matrix.T)
            mask = blur_factors == blur_factor
            # One product per image, so that its rounding is independent of the other images.
            if mask.all():
                np.matmul(vertical_matrix, images @ horizontal_matrix, out=views)
            else:
                views[mask] = vertical_matrix @ (images[mask] @ horizontal_matrix)
        peaks = np.maximum(views.max(axis=(1, 2)), 1e-3)
        views /= peaks[:, None, None]
        return views, peaks

    def render_padded(
        self, indices: np.ndarray, blur_factors: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the views at `indices` with a background margin, for computing descriptors."""
        images = self._get_foreground(indices)
        visible_fractions = self._get_visible_fractions(indices)
        visible_fractions[indices >= self.untrimmed_count] *= params.TRIM_FRACTION
        if (visible_fractions < 1).any():
            images *= _make_centre_masks(visible_fractions, images.shape[1:])
        factors = np.ones(len(images)) if blur_factors is None else blur_factors
        return self._blur_images(images, factors, is_padded=True)[0]

    def render_pairs(
        self, first: np.ndarray, second: np.ndarray, zoom: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return (2, pair_count) views for alignment, their peaks, and each pair's blur in pixels.

        The blur matches the resolution of the smaller source, and is multiplied by `zoom` for
        `second`. Unknown pixels are negative. Only crops are padded, since their surroundings are
        background.
        """
        blur_factors = np.ones(len(first))
        if not self.is_native_size:
            sides = np.minimum(
                self._get_source_shapes(first).max(axis=1),
                self._get_source_shapes(second).max(axis=1),
            )
            side = min(max(self._source_images.shape[1:]), _MAX_SIDE)
            blur_factors = (side / np.maximum(sides, 1)).clip(1, _MAX_BLUR_FACTOR)
        indices = np.append(first, second)
        views, peaks = self._blur_images(
            self._get_foreground(indices),
            np.append(blur_factors, blur_factors * zoom),
            self.is_cropped,
        )
        if ((visible_fractions := self._get_visible_fractions(indices)) < 1).any():
            views[_make_centre_masks(visible_fractions, views.shape[1:]) < 0.5] = _UNKNOWN_PIXEL
        return (
            views.reshape(2, -1, *views.shape[1:]),
            peaks.reshape(2, -1),
            _BLUR_SIGMA * blur_factors,
        )


def compute_poses(views: np.ndarray) -> np.ndarray:
    """Return the (view_count, 6) moments of `views`.

    The columns are the centroid (y, x), the spread, the energy, and the axial and diagonal
    anisotropy of the covariance, each from -1 to 1.
    """
    flat = views.reshape(len(views), -1)
    y, x = np.indices(views.shape[1:], np.float32).reshape(2, -1)
    basis = np.column_stack([y, x, y * y, x * x, y * x, np.ones_like(y)])
    sums = np.maximum(flat - _MOMENT_THRESHOLD, 0) @ basis
    centroid_y, centroid_x, yy, xx, yx = sums[:, :5].T / np.maximum(sums[:, 5], 1e-6)
    yy = yy - centroid_y**2
    xx = xx - centroid_x**2
    yx = yx - centroid_y * centroid_x
    variance = np.maximum(yy + xx, 0.25)
    anisotropy = (yy - xx) / variance, 2 * yx / variance
    return np.column_stack(
        [centroid_y, centroid_x, np.sqrt(variance), np.vecdot(flat, flat), *anisotropy]
    )


def compute_ring_axes(poses: np.ndarray) -> np.ndarray:
    """Return (view_count, 2, 2) maps from ring coordinates to pixels, which undo most shear."""
    axial, diagonal = _WHITENING * poses[:, 4:].T
    axes = np.column_stack([1 + axial, diagonal, diagonal, 1 - axial]).reshape(-1, 2, 2)
    scaled: np.ndarray = axes * (poses[:, 2] / np.sqrt(1 + axial**2 + diagonal**2))[:, None, None]
    return scaled


def compute_harmonics(views: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Return (view_count, frequency_count, profile_count) coefficients, with norm 1 per view.

    The sampling rings follow the centroid and covariance in `poses`, so the result is invariant
    under shift and zoom, and nearly so under shear. A rotation only shifts the phase of each
    harmonic.
    """
    values = np.empty((len(views), len(_SAMPLE_POINTS)), np.float32)
    sample_points(views, poses, compute_ring_axes(poses), _SAMPLE_POINTS, values)
    harmonics = values @ _REAL_BASIS
    harmonics /= np.sqrt(np.vecdot(harmonics, harmonics))[:, None] + 1e-9
    return harmonics.view(np.complex64).reshape(-1, HARMONIC_COUNT, RADIAL_PROFILE_COUNT)


def compute_rotation_invariants(harmonics: np.ndarray) -> np.ndarray:
    """Return nearly rotation-invariant products of `harmonics`.

    Coefficients are multiplied within each frequency, and between adjacent frequencies.
    """
    norms = np.sqrt(np.vecdot(harmonics, harmonics).real)[..., None]
    scaled = harmonics / np.sqrt(norms + 0.02)
    first, second = np.triu_indices(RADIAL_PROFILE_COUNT)
    same_frequency = scaled[:, 1:, first] * scaled[:, 1:, second].conj()
    adjacent_frequency = scaled[:, 2:] * scaled[:, 1:-1].conj()
    parts = [
        part.reshape(len(harmonics), -1)
        for part in (harmonics[:, :3], same_frequency, adjacent_frequency)
    ]
    return np.ascontiguousarray(np.hstack(parts)).view(np.float32)


def estimate_rotations(
    harmonics: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the angle in radians that best aligns each pair, and the squared distance at it."""
    angle_indices, correlations = correlate_harmonics(
        harmonics, first.astype(np.int64), second.astype(np.int64), _PHASES
    )
    return _ROTATIONS[angle_indices], 2 - 2 * correlations


def _perturb_views(views: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a small random affine warp to each of `views`. Interpolation also blurs them."""
    size = views.shape[:0:-1]
    centre = np.array(size) / 2
    perturbed = []
    for view, (angle, zoom, axial, diagonal, *shift) in zip(
        views, rng.uniform(-1, 1, (len(views), 6)), strict=True
    ):
        cos, sin = np.exp(0.2 * zoom) * np.array([np.cos(0.2 * angle), np.sin(0.2 * angle)])
        strain = _MAX_STRAIN * np.array([[axial, diagonal], [diagonal, -axial]])
        matrix = np.array([[cos, sin], [-sin, cos]]) + strain
        offset = centre * (1 + 0.1 * np.array(shift)) - matrix @ centre
        warp = np.column_stack([matrix, offset]).ravel().tolist()
        warped = Image.fromarray(view).transform(
            size, Image.Transform.AFFINE, warp, Image.Resampling.BILINEAR
        )
        perturbed.append(np.asarray(warped))
    return np.array(perturbed)


def _compute_view_invariants(views: np.ndarray) -> np.ndarray:
    return compute_rotation_invariants(compute_harmonics(views, compute_poses(views)))


@dataclass(frozen=True)
class BinaryEncoder:
    """Random hyperplanes in the subspace with the highest between- to within-glyph variance."""

    mean: np.ndarray
    hyperplanes: np.ndarray

    @classmethod
    def fit(cls, views: np.ndarray) -> Self:
        rng = np.random.default_rng(0)
        features = _compute_view_invariants(views)
        mean = features.mean(axis=0)
        differences = _compute_view_invariants(_perturb_views(views, rng)) - features
        noise_scatter = (differences.T @ differences).astype(float)
        ridge = 0.3 * np.trace(noise_scatter) / len(noise_scatter) + 1e-9
        noise_scatter += ridge * np.eye(len(noise_scatter))
        whitening = np.linalg.inv(np.linalg.cholesky(noise_scatter)).T
        whitened = (features - mean) @ whitening
        variances, axes = np.linalg.eigh(whitened.T @ whitened)
        weights = (np.abs(variances[-_DIRECTION_COUNT:]) + 1e-9) ** -0.25
        directions = whitening @ axes[:, -_DIRECTION_COUNT:] * weights
        mixing = np.linalg.qr(rng.normal(size=(_CODE_BIT_COUNT, _DIRECTION_COUNT)))[0]
        return cls(mean, (directions @ mixing.T).astype(np.float32))

    def encode_harmonics(self, harmonics: np.ndarray) -> np.ndarray:
        return np.packbits(
            (compute_rotation_invariants(harmonics) - self.mean) @ self.hyperplanes > 0, axis=1
        )
