"""The shape features of a field and its reference, and the search for nearest training images."""

from collections.abc import Callable

import numpy as np

from glyphscope.dataset.field import FieldDataset
from glyphscope.preprocessing.features import compute_sign_bits
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.search.results import Neighbors
from glyphscope.shift import FieldFeatures
from glyphscope.utils.memo import Memoizer


def compute_field_features(
    field: FieldDataset,
    get_reference_features: Callable[[], np.ndarray],
    threads: int,
    memoize: Memoizer,
) -> FieldFeatures:
    """Return the field's shape features, and the binary codes of the reference and the field."""
    [field_features] = memoize(
        "field_features",
        [glyphs.rows for glyphs in field.datasets],
        lambda: [compute_shape_features(field.target, threads, field.reference)],
    )
    feature_arrays = (
        [field_features] if field.reference is None else [get_reference_features(), field_features]
    )
    centre = feature_arrays[0].mean(axis=0)
    return FieldFeatures(
        field_features, np.vstack([compute_sign_bits(points, centre) for points in feature_arrays])
    )


def stack_field_features(
    field: FieldDataset,
    field_features: np.ndarray,
    get_reference_features: Callable[[], np.ndarray],
) -> np.ndarray:
    """Return the reference's features, if there is a reference, followed by `field_features`."""
    return (
        field_features
        if field.reference is None
        else np.vstack([get_reference_features(), field_features])
    )


def search_field(
    field: FieldDataset, bits: np.ndarray, queries: np.ndarray, k: int, threads: int
) -> Neighbors:
    """Return the `k` nearest images of `field.train` to each of `queries`, excluding the query.

    `bits` has one row per image of the reference and the field.
    """
    all_patterns = make_patterns(bits, field.label_codes, [np.arange(len(bits))])
    return search_neighbors(all_patterns[queries], all_patterns[field.train], k, threads)
