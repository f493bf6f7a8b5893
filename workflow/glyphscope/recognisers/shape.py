"""The default recogniser: kernel ridge regression on the shape features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from glyphscope.dataset.field import FieldDataset
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.preprocessing.features import (
    AXIS_COUNT,
    AXIS_SAMPLE_SIZE,
    FEATURE_BATCH_SIZE,
    compute_gradient_features,
    compute_patch_features,
    crop_to_foreground,
    fit_patch_filters,
    fit_principal_axes,
    normalise_moments,
    normalise_rows,
    remove_slant,
    resize_full_frame,
    subtract_border_level,
)
from glyphscope.preprocessing.records import NormalisationParams
from glyphscope.recognisers.kernel_ridge import KernelRidgeClassifier, fit_kernel_ridge
from glyphscope.recognisers.task import TrainingTask
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

# Weight of the box geometry, relative to the unit-norm gradient features; heuristic.
_BOX_GEOMETRY_WEIGHT = 0.3
_GEOMETRY_COLUMN_COUNT = 3
# The patch features' fraction of a photograph's squared feature norm. They suit fixed frames with
# uneven light, but not tight crops, so each fit selects one of the candidates; heuristic.
_PATCH_FRACTION = 0.25
_PATCH_FRACTION_CANDIDATES = 0, _PATCH_FRACTION, 0.5, 0.75
_FEATURE_TASK_SIZE = 1024  # images per thread task; large enough for threads to overlap


def _compute_batch_features(
    grey: np.ndarray, frames: np.ndarray, recipe: NormalisationParams, fill_fraction: float
) -> np.ndarray:
    """Return the concatenated gradient features of several normalisations of `grey`.

    The full frame is weighted by `fill_fraction`, the median extent of a glyph in its frame, and
    has the highest weight for photographs.
    """
    has_frame = all(recipe.grey_shape)
    feature_blocks = [
        compute_gradient_features(normalise_moments(grey)),
        1.3 * compute_gradient_features(normalise_moments(remove_slant(grey))),
        0.4
        * compute_gradient_features(crop_to_foreground(grey, recipe.erase_borders and has_frame)),
    ]
    if has_frame:  # otherwise the grey images are already cropped
        feature_blocks.append(
            (2 if recipe.has_full_frames else fill_fraction**2)
            * compute_gradient_features(resize_full_frame(grey))
        )
    if recipe.has_full_frames:
        # The polarity of a photograph is unreliable, so add unsigned gradients.
        edges = compute_gradient_features(subtract_border_level(frames if frames.size else grey))
        unsigned = np.linalg.norm(edges.reshape(len(grey), 4, 2, -1), axis=2)
        feature_blocks.append(0.7 * unsigned.reshape(len(grey), -1))
    return np.hstack(feature_blocks)


def _split_batches(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _compute_raw_features(
    grey: np.ndarray,
    frames: np.ndarray,
    recipe: NormalisationParams,
    fill_fraction: float,
    patch_filters: np.ndarray,
) -> list[np.ndarray]:
    """Return the gradient features and, if there are `patch_filters`, the patch features."""
    batches = [
        slice(start, start + FEATURE_BATCH_SIZE)
        for start in range(0, len(grey), FEATURE_BATCH_SIZE)
    ]
    gradient_features = np.vstack(
        [
            _compute_batch_features(grey[rows], frames[rows], recipe, fill_fraction)
            for rows in batches
        ]
    )
    if not len(patch_filters):
        return [gradient_features]
    return [
        gradient_features,
        compute_patch_features(frames if frames.size else grey, patch_filters),
    ]


def _compute_box_geometry(boxes: np.ndarray) -> np.ndarray:
    """Return each box's log height, log width and vertical position, to separate `c` from `C`."""
    top, _, height, width, frame_height, _ = boxes.T.astype(np.float32)
    sizes = np.log((height + 1) / frame_height), np.log((width + 1) / frame_height)
    return np.column_stack([*sizes, (2 * top + height) / frame_height])


def _compute_median_geometry(glyphs: Glyphs) -> np.ndarray:
    median: np.ndarray = np.median(_compute_box_geometry(glyphs.packed.boxes[glyphs.rows]), axis=0)
    return median


def _read_images(
    glyphs: Glyphs, indices: np.ndarray, recipe: NormalisationParams
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the grey images, frames and boxes of `indices`. Unused frames are left empty."""
    rows = glyphs.rows[indices]
    frames = glyphs.packed.frames[rows if recipe.has_full_frames else rows[:0]]
    return glyphs.read_grey_images(indices), frames, glyphs.packed.boxes[rows]


def _get_block_weights(patch_fraction: float) -> np.ndarray:
    """Return a factor for each of a photograph's gradient and patch components."""
    return np.sqrt(np.array([1 - patch_fraction, patch_fraction], np.float32)).repeat(AXIS_COUNT)


def _list_weight_candidates(recipe: NormalisationParams) -> list[np.ndarray]:
    """Return the column weights that turn `_PATCH_FRACTION` into each candidate fraction."""
    if not recipe.has_full_frames:
        return []
    stored_weights = _get_block_weights(_PATCH_FRACTION)
    geometry_weights = np.ones(_GEOMETRY_COLUMN_COUNT, np.float32)
    return [
        np.append(_get_block_weights(fraction) / stored_weights, geometry_weights)
        for fraction in _PATCH_FRACTION_CANDIDATES
    ]


def _split_axis_sample(glyphs: Glyphs) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices on which the principal axes are fitted, and the remaining ones."""
    order = np.random.default_rng(0).permutation(len(glyphs))
    return order[:AXIS_SAMPLE_SIZE], np.sort(order[AXIS_SAMPLE_SIZE:])


@dataclass(frozen=True, eq=False)
class ShapeFeatureExtractor:
    """A fitted map from preprocessed images to feature rows. No label is used to fit it."""

    fill_fraction: float  # the median extent of a glyph in its frame
    patch_filters: np.ndarray  # empty unless the images are photographs
    means: list[np.ndarray]  # of each block of raw features
    axes: list[np.ndarray]  # of each block: raw features x principal components
    median_geometry: np.ndarray  # of the glyphs' boxes

    @classmethod
    def fit(cls, glyphs: Glyphs, threads: int) -> Self:
        """Fit on a sample of `glyphs`."""
        return cls._fit_sample(glyphs, threads)[0]

    @classmethod
    def fit_transform(cls, glyphs: Glyphs, threads: int) -> tuple[Self, np.ndarray]:
        """Return the extractor of `fit`, and one feature row per image of `glyphs`."""
        extractor, sample_features = cls._fit_sample(glyphs, threads)
        sample, remaining_indices = _split_axis_sample(glyphs)
        features = np.empty((len(glyphs), sample_features.shape[1]), np.float32)
        features[sample] = sample_features
        extractor._write_features(glyphs, remaining_indices, glyphs.recipe, threads, features)
        return extractor, features

    @classmethod
    def _fit_sample(cls, glyphs: Glyphs, threads: int) -> tuple[Self, np.ndarray]:
        """Return the extractor, and the features of the sample on which it was fitted."""
        boxes = glyphs.packed.boxes[glyphs.rows]
        fill_fraction = float(np.median((boxes[:, 2:4] / boxes[:, 4:]).max(axis=1)))
        sample = _split_axis_sample(glyphs)[0]

        patch_filters = np.empty((0, 0), np.float32)

        def describe_batch(indices: np.ndarray) -> list[np.ndarray]:
            grey, frames, _ = _read_images(glyphs, indices, glyphs.recipe)
            return _compute_raw_features(grey, frames, glyphs.recipe, fill_fraction, patch_filters)

        batches = _split_batches(sample, _FEATURE_TASK_SIZE // 2)
        with threadpool_limits(1):
            if glyphs.recipe.has_full_frames:
                grey, frames, _ = _read_images(glyphs, sample, glyphs.recipe)
                patch_filters = fit_patch_filters(frames if frames.size else grey)
            batch_blocks = map_in_threads(describe_batch, batches, threads)
            blocks = [np.vstack(parts) for parts in zip(*batch_blocks, strict=True)]
            means = [block.mean(axis=0) for block in blocks]
            axes = [
                fit_principal_axes(block - mean) for block, mean in zip(blocks, means, strict=True)
            ]
            extractor = cls(
                fill_fraction, patch_filters, means, axes, _compute_median_geometry(glyphs)
            )
            return extractor, extractor._project_features(blocks, boxes[sample])

    def transform(
        self, grey: np.ndarray, frames: np.ndarray, boxes: np.ndarray, recipe: NormalisationParams
    ) -> np.ndarray:
        """Return N float32 feature rows, each of which depends on its own image alone.

        Args:
            grey, frames, boxes: The fields of `PackedImages`, for N >= 1 images.
            recipe: That of the dataset on which the extractor was fitted.
        """
        blocks = _compute_raw_features(grey, frames, recipe, self.fill_fraction, self.patch_filters)
        return self._project_features(blocks, boxes)

    def _project_features(self, blocks: list[np.ndarray], boxes: np.ndarray) -> np.ndarray:
        components = np.hstack(
            [
                normalise_rows((block - mean) @ axes)
                for block, mean, axes in zip(blocks, self.means, self.axes, strict=True)
            ]
        )
        if len(self.patch_filters):
            components *= _get_block_weights(_PATCH_FRACTION)
        geometry = (_compute_box_geometry(boxes) - self.median_geometry).clip(-1, 1)
        return np.hstack([components, _BOX_GEOMETRY_WEIGHT * geometry], dtype=np.float32)

    def _write_features(
        self,
        glyphs: Glyphs,
        indices: np.ndarray,
        recipe: NormalisationParams,
        threads: int,
        features: np.ndarray,
    ) -> None:
        """Write the features of the images `indices` to those rows of `features`."""
        batches = _split_batches(indices, _FEATURE_TASK_SIZE)
        with threadpool_limits(1):
            results = map_in_threads(
                lambda batch: self.transform(*_read_images(glyphs, batch, recipe), recipe),
                batches,
                threads,
            )
            for batch, rows in zip(
                batches, track_progress(results, "describing shapes", len(batches)), strict=True
            ):
                features[batch] = rows

    def transform_glyphs(self, glyphs: Glyphs, reference: Glyphs, threads: int) -> np.ndarray:
        """Return one feature row per image of `glyphs`. The extractor was fitted on `reference`."""
        extractor = self
        if reference.ingest_metadata.shape != glyphs.ingest_metadata.shape:
            # Box sizes are not comparable between frame shapes, so the set uses its own median.
            extractor = replace(self, median_geometry=_compute_median_geometry(glyphs))
        column_count = len(self.axes) * AXIS_COUNT + _GEOMETRY_COLUMN_COUNT
        features = np.empty((len(glyphs), column_count), np.float32)
        indices = np.arange(len(glyphs))
        extractor._write_features(glyphs, indices, reference.recipe, threads, features)
        return features

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the numeric arrays from which `from_arrays` restores the extractor."""
        return {
            "fill_fraction": np.array(self.fill_fraction),
            "patch_filters": self.patch_filters,
            "block_ends": np.cumsum([len(mean) for mean in self.means]),
            "means": np.concatenate(self.means),
            "axes": np.concatenate(self.axes),
            "median_geometry": self.median_geometry,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        block_starts = arrays["block_ends"][:-1]
        return cls(
            float(arrays["fill_fraction"]),
            arrays["patch_filters"],
            np.split(arrays["means"], block_starts),
            np.split(arrays["axes"], block_starts),
            arrays["median_geometry"],
        )


def compute_shape_features(glyphs: Glyphs, threads: int, like: Glyphs | None = None) -> np.ndarray:
    """Return one feature row per image. No label is used, so the rows also serve held-out images.

    If `like` is given, the axes are fitted on it, so that both sets share one feature space.
    """
    if like is None:
        return ShapeFeatureExtractor.fit_transform(glyphs, threads)[1]
    return ShapeFeatureExtractor.fit(like, threads).transform_glyphs(glyphs, like, threads)


def fit_shape_model(
    glyphs: Glyphs | FieldDataset,
    features: np.ndarray,
    train: np.ndarray,
    labels: np.ndarray,
    seed: int,
    is_trusted: np.ndarray | None = None,
) -> KernelRidgeClassifier:
    """Fit `shape`, and return a model that maps feature rows to the classes of `glyphs`.

    Args:
        glyphs: The dataset, of N images.
        features: N feature rows from a `ShapeFeatureExtractor`.
        train: The indices of the training images.
        labels: The class index of each of `train`.
        seed: Seeds the fit.
        is_trusted: A mask over `train` of the labels that the user confirmed.
    """
    reference = glyphs.datasets[0] if isinstance(glyphs, FieldDataset) else glyphs
    weight_candidates = _list_weight_candidates(reference.recipe)
    return fit_kernel_ridge(
        features[train], labels, len(glyphs.classes), seed, is_trusted, weight_candidates
    )


def run(task: TrainingTask) -> np.ndarray:
    features = task.get_features()
    if task.name == "embeddings":  # the user's vectors have no gradient and patch blocks
        class_count = len(task.glyphs.classes)
        model = fit_kernel_ridge(
            features[task.train], task.labels, class_count, task.seed, task.is_trusted
        )
    else:
        model = fit_shape_model(
            task.glyphs, features, task.train, task.labels, task.seed, task.is_trusted
        )
    return model.predict_proba(features[task.test])
