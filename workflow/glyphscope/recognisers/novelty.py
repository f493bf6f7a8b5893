"""Novelty of an image relative to a training set, and drift of a batch.

Both use the feature distance to the nearest training image. An outlier exceeds one limit for all
classes, because foreign images are mostly assigned to the classes that vary most. An atypical image
exceeds a limit of its predicted class, so that a batch of one class does not appear to drift.

The shape features are normalised, which hides noise and blur. So an image is also an outlier if its
texture statistics are far from those of every training image.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import bdtrc

from glyphscope.preprocessing.records import NormalisationParams
from glyphscope.recognisers.kernel_ridge import make_row_blocks

_MAX_REFERENCE_COUNT = 2000  # training images, or 5 per class if that is more; bounds the time
_REFERENCES_PER_CLASS = 5
_CLASS_PRIOR_COUNT = 10  # pseudo-observations that shrink a class's distance to the overall one
_TEXTURE_OFFSETS = 1, 4  # pixels between the two samples of a difference
_TEXTURE_FLOOR = 0.01  # of the image's standard deviation; keeps the logarithms finite
_TEXTURE_VARIANCE_FLOOR = 1e-4  # keeps the whitening finite
_MIN_DISTANCE = 1e-2  # above the float32 rounding error of a distance between equal rows
# Fractions of the correctly predicted held-out images that lie above each limit. 5% is the usual
# operating point of out-of-distribution detection; the others are heuristic.
_OUTLIER_FRACTION = 0.05
_TEXTURE_OUTLIER_FRACTION = 0.01
_ATYPICAL_FRACTION = 0.1
# A batch has drifted if its atypical fraction significantly exceeds the held-out one by this
# margin, which allows for the variation between writers; heuristic.
_DRIFT_MARGIN = 0.15
_DRIFT_SIGNIFICANCE = 0.001


class Drift(NamedTuple):
    """The comparison of a batch with the held-out training images."""

    has_drifted: bool
    atypical_fraction: float  # of the batch
    expected_fraction: float  # of the held-out training images


def compute_texture_features(
    grey: np.ndarray, frames: np.ndarray, recipe: NormalisationParams
) -> np.ndarray:
    """Return N x 6 log mean magnitudes: of the standardised pixels, and of their differences.

    The arguments are fields of `PackedImages`. Photographs use their unprocessed `frames`.
    """
    images = (frames if recipe.has_full_frames else grey).astype(np.float32)
    images -= images.mean(axis=(1, 2), keepdims=True)
    terms = [images, np.diff(np.diff(images, axis=1), axis=2)]
    for offset in _TEXTURE_OFFSETS:
        terms.append(images[:, offset:] - images[:, :-offset])
        terms.append(images[:, :, offset:] - images[:, :, :-offset])
    magnitudes = np.column_stack([np.abs(term).sum(axis=(1, 2)) for term in terms])
    rows = images.reshape(len(images), -1)
    scales = np.sqrt(np.vecdot(rows, rows) * rows.shape[1] + 1)
    features: np.ndarray = np.log(magnitudes / scales[:, None] + _TEXTURE_FLOOR)
    return features


def compute_nearest_distances(
    features: np.ndarray, references: np.ndarray, min_distance: float = _MIN_DISTANCE
) -> np.ndarray:
    """Return the Euclidean distance from each row of `features` to the nearest of `references`."""
    half_norms = np.vecdot(references, references) / 2
    squared_distances = np.vecdot(features, features)
    for block in make_row_blocks(len(features), len(references)):
        products = features[block] @ references.T
        products -= half_norms
        squared_distances[block] -= 2 * products.max(axis=1)
    distances: np.ndarray = np.sqrt(np.maximum(squared_distances, min_distance**2))
    return distances


class References(NamedTuple):
    """A bounded random sample of the training images."""

    features: np.ndarray
    textures: np.ndarray  # centred and whitened
    texture_mean: np.ndarray
    texture_whitening: np.ndarray

    @classmethod
    def select(
        cls, features: np.ndarray, textures: np.ndarray, rows: np.ndarray, class_count: int
    ) -> "References":
        """Sample `rows` of the shape `features` and of the `textures`."""
        sample_size = max(_MAX_REFERENCE_COUNT, _REFERENCES_PER_CLASS * class_count)
        sample = np.random.default_rng(0).permutation(rows)[:sample_size]
        mean = textures[sample].mean(axis=0)
        deviations = textures[sample] - mean
        variances, axes = np.linalg.eigh(deviations.T @ deviations / len(sample))
        whitening = axes / np.sqrt(variances + _TEXTURE_VARIANCE_FLOOR)
        return cls(features[sample], deviations @ whitening, mean, whitening)

    def compute_distances(self, features: np.ndarray, textures: np.ndarray) -> np.ndarray:
        """Return N x 2 distances to the nearest reference: by shape, and by texture."""
        textures = (textures - self.texture_mean) @ self.texture_whitening
        shape_distances = compute_nearest_distances(features, self.features)
        texture_distances = compute_nearest_distances(textures, self.textures)
        return np.column_stack([shape_distances, texture_distances])


@dataclass(frozen=True, eq=False)
class NoveltyModel:
    """Limits on the distance to the nearest of `references`. A blank image's is infinite."""

    references: References
    atypical_distances: np.ndarray  # by predicted class
    outlier_distances: np.ndarray  # by shape, and by texture
    expected_fraction: float  # of atypical images among the held-out ones

    @classmethod
    def fit(
        cls,
        references: References,
        distances: np.ndarray,
        predicted: np.ndarray,
        labels: np.ndarray,
        class_count: int,
    ) -> Self:
        """Calibrate on N held-out images, given their distances, predictions and labels.

        Only correct predictions set the limits, so that junk in the training set does not widen
        them.
        """
        is_valid = (predicted == labels) & np.isfinite(distances[:, 0])
        if not is_valid.any():
            max_distance = float(np.finfo(np.float32).max)
            return cls(
                references, np.full(class_count, max_distance), np.full(2, max_distance), 0.0
            )
        classes = labels[is_valid]
        valid_distances, texture_distances = distances[is_valid].T
        sums = np.bincount(classes, valid_distances, class_count)
        sums += _CLASS_PRIOR_COUNT * valid_distances.mean()
        means = sums / (np.bincount(classes, minlength=class_count) + _CLASS_PRIOR_COUNT)
        limits = means * np.quantile(valid_distances / means[classes], 1 - _ATYPICAL_FRACTION)
        shape_limit = np.quantile(valid_distances, 1 - _OUTLIER_FRACTION)
        texture_limit = np.quantile(texture_distances, 1 - _TEXTURE_OUTLIER_FRACTION)
        expected_fraction = float(np.mean(distances[:, 0] > limits[predicted]))
        return cls(references, limits, np.array([shape_limit, texture_limit]), expected_fraction)

    def flag_images(
        self, distances: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the outliers and of the atypical images, for `predicted` classes."""
        is_outlier = np.logical_or(*(distances > self.outlier_distances).T)
        return is_outlier, distances[:, 0] > self.atypical_distances[predicted]

    def detect_drift(self, is_atypical: np.ndarray) -> Drift:
        """Apply a one-sided binomial test to the number of atypical images in a batch."""
        count = int(is_atypical.sum())
        max_fraction = min(self.expected_fraction + _DRIFT_MARGIN, 1)
        p_value = bdtrc(count - 1, len(is_atypical), max_fraction) if count else 1.0
        fraction = count / max(len(is_atypical), 1)
        return Drift(bool(p_value < _DRIFT_SIGNIFICANCE), fraction, self.expected_fraction)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the numeric arrays from which `from_arrays` restores the model."""
        values = vars(self) | self.references._asdict()
        return {name: np.asarray(value) for name, value in values.items() if name != "references"}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        return cls(
            References(*(arrays[name] for name in References._fields)),
            arrays["atypical_distances"],
            arrays["outlier_distances"],
            float(arrays["expected_fraction"]),
        )
