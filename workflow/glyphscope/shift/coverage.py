"""Find the field images that are far from all training images, or duplicates of one."""

from dataclasses import replace

import numpy as np

from glyphscope.artifacts import SHAPE_CANDIDATES
from glyphscope.dataset.field import FieldDataset
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.duplicates.detect import find_duplicates
from glyphscope.label_issues.junk import detect_junk_against_reference, find_blob_classes
from glyphscope.preprocessing.records import PackedImages
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.search.results import MISSING, Neighbors
from glyphscope.shift import REFERENCE_UNCOVERED_FRACTION, Coverage
from glyphscope.utils.memo import Memoizer

_HELD_OUT_SAMPLE_SIZE = 5000  # reference images
_DISTANCE_BATCH_SIZE = 4096  # images
_DENSITY_BATCH_SIZE = 1024  # images
_BASELINE_SAMPLE_SIZE = 3000  # reference images that give duplicate detection its baseline
_DENSITY_SAMPLE_SIZE = 4000  # field images
_MIN_NEARER_COUNT = 15  # field images nearer than the nearest training image; heuristic
_DUPLICATE_DISTANCE_QUANTILE = 0.25  # of held-out distances; nearer pairs are aligned; heuristic


def _select_nearest(
    features: np.ndarray, queries: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the nearest of each query's `candidates` by `features`, and its Euclidean distance."""
    distances = np.empty(candidates.shape, np.float32)
    for batch in np.array_split(
        np.arange(len(candidates)), len(candidates) // _DISTANCE_BATCH_SIZE + 1
    ):
        is_missing = candidates[batch] == MISSING
        differences = (
            features[np.where(is_missing, 0, candidates[batch])] - features[queries[batch], None]
        )
        distances[batch] = np.where(
            is_missing, np.inf, np.sqrt(np.vecdot(differences, differences))
        )
    best_cells = np.arange(len(candidates)), distances.argmin(axis=1)
    return candidates[best_cells], distances[best_cells]


def _compute_held_out_distances(
    reference: Glyphs, features: np.ndarray, codes: np.ndarray, threads: int
) -> np.ndarray:
    """Return 1-NN distances in a sample of `reference`, excluding duplicates and groups."""
    all_patterns = make_patterns(
        codes[: len(reference)], None, reference.get_exclusion_keys("group")
    )
    sample_rows = np.sort(reference.permute_patterns(0)[:_HELD_OUT_SAMPLE_SIZE])
    neighbors = search_neighbors(all_patterns[sample_rows], all_patterns, SHAPE_CANDIDATES, threads)
    distances = _select_nearest(features, sample_rows, neighbors.index)[1]
    return distances[np.isfinite(distances)]


def _is_in_novel_cluster(
    field: FieldDataset, field_features: np.ndarray, nearest: np.ndarray, distance: np.ndarray
) -> np.ndarray:
    """Return a mask of the images that have many field images nearer than any training image.

    This detects a class that is missing from the reference but resembles one of its classes.
    """
    glyphs = field.target
    classes = field.label_codes[nearest]
    order = glyphs.permute_patterns(0)
    sample_rows = order[glyphs.copies[order] == order][:_DENSITY_SAMPLE_SIZE]
    class_sizes = np.bincount(field.label_codes[field.train], minlength=len(field.classes))
    density_ratios = (
        np.bincount(classes[sample_rows], minlength=len(class_sizes))[classes]
        / class_sizes[classes]
    )
    squared_norms = np.vecdot(field_features, field_features)
    nearer_counts = np.empty(len(field_features))
    for batch in np.array_split(
        np.arange(len(field_features)), len(field_features) // _DENSITY_BATCH_SIZE + 1
    ):
        is_nearer = (
            2 * field_features[batch] @ field_features[sample_rows].T - squared_norms[sample_rows]
            > (squared_norms - distance**2)[batch, None]
        )
        nearer_counts[batch] = (
            is_nearer & (glyphs.units[batch, None] != glyphs.units[sample_rows])
        ).sum(axis=1)
    is_clustered: np.ndarray = nearer_counts >= _MIN_NEARER_COUNT * np.maximum(density_ratios, 1)
    return is_clustered


def _merge_packed_images(field: FieldDataset, rows: np.ndarray) -> PackedImages:
    """Return `rows` of the reference and the field as one dataset, for duplicate detection."""
    merged_params = field.datasets[0].recipe
    field_params = field.target.recipe
    has_frames = tuple(merged_params.frame_shape) == tuple(field_params.frame_shape)
    has_frames &= merged_params.has_full_frames == field_params.has_full_frames
    merged_params = replace(
        merged_params,
        has_native_size=merged_params.has_native_size and field_params.has_native_size,
    )
    if not has_frames:
        merged_params = replace(merged_params, frame_shape=(0, 0), has_full_frames=False)
    arrays = {name: field.get_packed_rows(name, rows) for name in ("grey", "boxes", "fingerprints")}
    frames = field.get_packed_rows("frames", rows) if has_frames else np.empty(0)
    empty_array = np.empty(0)
    return PackedImages(
        empty_array,
        frames=frames,
        is_inverted=empty_array,
        preview={},
        recipe=merged_params,
        **arrays,
    )


def _find_reference_duplicates(
    field: FieldDataset, nearest: np.ndarray, is_near: np.ndarray, threads: int, memoize: Memoizer
) -> np.ndarray:
    """Return, for each field image, the index of a duplicate in the reference, or -1.

    Identical images are always found. Other pairs are aligned only where `is_near` is True.
    """
    reference = field.datasets[0]
    candidate_rows = np.flatnonzero(is_near & (nearest < field.target_offset))
    reference_rows = np.union1d(
        nearest[candidate_rows], reference.permute_patterns(0)[:_BASELINE_SAMPLE_SIZE]
    )
    rows = np.append(reference_rows, field.target_offset + candidate_rows)
    [clusters] = memoize(
        "reference_duplicates",
        [rows, *(glyphs.rows for glyphs in field.datasets)],
        lambda: [find_duplicates(_merge_packed_images(field, rows), threads).clusters],
    )
    representatives = rows[clusters[len(reference_rows) :]]
    duplicate_indices = np.full(len(field.target), -1)
    duplicate_indices[candidate_rows] = np.where(
        representatives < field.target_offset, representatives, -1
    )
    reference_fingerprints, field_fingerprints = (
        glyphs.packed.fingerprints[glyphs.rows] for glyphs in field.datasets
    )
    sort_order = np.argsort(reference_fingerprints, kind="stable")
    match_indices = sort_order[
        np.searchsorted(reference_fingerprints, field_fingerprints, sorter=sort_order).clip(
            max=len(reference_fingerprints) - 1
        )
    ]
    return np.where(
        reference_fingerprints[match_indices] == field_fingerprints,
        match_indices,
        duplicate_indices,
    )


def compute_coverage(
    field: FieldDataset,
    features: np.ndarray,
    codes: np.ndarray,
    neighbors: Neighbors,
    threads: int,
    memoize: Memoizer,
) -> Coverage:
    """Return the coverage of `field.test`. `neighbors` has its candidate neighbors by `codes`."""
    nearest, distance = _select_nearest(features, field.test, neighbors.index)
    reference = field.reference
    if reference is None:
        is_unrecognised = np.ones(len(field.target), bool)
        is_junk = detect_junk_against_reference(field.target, is_unrecognised, False, field.target)[
            field.query_rows
        ]
        no_duplicates = np.full(len(nearest), -1)
        return Coverage(
            nearest, distance, np.isfinite(distance), is_junk, no_duplicates, np.array(0)
        )
    held_out_distances = _compute_held_out_distances(reference, features, codes, threads)
    quantiles = _DUPLICATE_DISTANCE_QUANTILE, 0.5, 1 - REFERENCE_UNCOVERED_FRACTION
    duplicate_threshold, median_distance, coverage_threshold = np.quantile(
        held_out_distances if len(held_out_distances) else [np.inf], quantiles, method="higher"
    )
    is_clustered = _is_in_novel_cluster(field, features[field.target_offset :], nearest, distance)
    is_covered = (
        distance <= np.where(is_clustered, median_distance, coverage_threshold)
    ) | field.is_training
    has_blob_class = bool(find_blob_classes(reference).any())
    is_junk = (
        detect_junk_against_reference(field.target, ~is_covered, has_blob_class, reference)
        & ~field.is_training
    )
    duplicate_indices = np.where(
        is_junk,
        -1,
        _find_reference_duplicates(
            field, nearest, distance <= duplicate_threshold, threads, memoize
        ),
    )
    is_covered = (is_covered | (duplicate_indices >= 0)) & ~is_junk
    return Coverage(
        nearest, distance, is_covered, is_junk, duplicate_indices, np.array(len(held_out_distances))
    )
