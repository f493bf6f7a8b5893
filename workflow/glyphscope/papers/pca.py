"""Principal component analysis, and the projection of a dataset sample."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glyphscope.errors import NotPossible

LEADING_COMPONENT_COUNT = 3
_MIN_RELATIVE_VARIANCE = 1e-6  # of the largest variance; smaller ones are float32 rounding error


class PrincipalAxes(NamedTuple):
    mean: np.ndarray
    directions: np.ndarray  # (feature_count, component_count), by descending variance
    variances: np.ndarray

    def transform(self, inputs: np.ndarray, component_count: int) -> np.ndarray:
        """Return the coordinates of `inputs` on the first `component_count` components."""
        scores: np.ndarray = (inputs - self.mean) @ self.directions[:, :component_count]
        return scores


def fit_principal_axes(inputs: np.ndarray) -> PrincipalAxes:
    """Return the components of `inputs` with nonzero variance.

    Each is signed so that its largest entry is positive.
    """
    mean = inputs.mean(axis=0, dtype=np.float32)
    centred = inputs - mean
    if len(inputs) < inputs.shape[1]:  # the Gram matrix is then smaller than the covariance matrix
        variances, gram_eigenvectors = np.linalg.eigh(centred @ centred.T)
        directions = centred.T @ gram_eigenvectors / np.sqrt(np.maximum(variances, 1e-9))
    else:
        variances, directions = np.linalg.eigh(centred.T @ centred)
    retained_components = np.flatnonzero(
        variances > max(variances[-1], 0) * _MIN_RELATIVE_VARIANCE
    )[::-1]
    if len(retained_components) < 2:
        raise NotPossible("the images vary in fewer than two directions")
    directions = directions[:, retained_components]
    signs = np.sign(
        directions[np.abs(directions).argmax(axis=0), np.arange(len(retained_components))]
    )
    return PrincipalAxes(
        mean, directions * signs, variances[retained_components] / (len(inputs) - 1)
    )


@dataclass(frozen=True)
class PcaProjection:
    """The PCA of one training sample, shared by the projection figure and every sweep."""

    train_rows: np.ndarray  # the dataset rows of the training sample
    train: np.ndarray  # (image_count, component_count)
    train_labels: np.ndarray
    test_rows: np.ndarray
    test: np.ndarray
    test_labels: np.ndarray
    variances: np.ndarray
    # Of each centred training image: on the first LEADING_COMPONENT_COUNT components, and on all.
    leading_squared_norms: np.ndarray
    total_squared_norms: np.ndarray
