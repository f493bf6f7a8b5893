"""Candidate search and verification of duplicate pairs."""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from glyphscope.duplicates import families, params
from glyphscope.duplicates.alignment import (
    Alignment,
    PairAligner,
    compute_errors,
    describe_views,
    fit_encoder,
)
from glyphscope.duplicates.descriptors import BinaryEncoder, BlurredViews
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.duplicates.stages import (
    FAMILY_STAGES,
    PAIR_STAGES,
    Arrays,
    StageInputs,
    run_stages,
)
from glyphscope.preprocessing.records import PackedImages
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.utils.partitions import find_components, find_first_occurrence

_MIN_IMAGE_COUNT = 3  # a pair and a reference
_MIN_BASELINE = 1e-9  # residual; avoids division by 0


def _has_independent_noise(alignment: Alignment, min_correlation: float) -> np.ndarray:
    mask: np.ndarray = alignment.noise > params.MIN_NOISE
    mask &= alignment.noise_correlation < min_correlation
    return mask


def compute_pair_errors(
    aligner: PairAligner, pairs: np.ndarray, alignment: Alignment
) -> np.ndarray:
    """Return each pair's residual over its detail, or infinity if it cannot be a duplicate."""
    errors = compute_errors(alignment.residual, alignment.detail)
    errors[aligner.views.has_different_lighting(pairs)] *= params.LIGHTING_ERROR_FACTOR
    errors[errors >= params.MAX_ERROR * alignment.isotropy] = np.inf
    errors[_has_independent_noise(alignment, params.MIN_NOISE_CORRELATION)] = np.inf
    return errors


def is_distinctive(
    poses: np.ndarray,
    pairs: np.ndarray,
    alignment: Alignment,
    errors: np.ndarray,
    baseline: np.ndarray,
) -> np.ndarray:
    """Return whether each pair's residual is far below the `baseline` residuals of its views."""
    residuals = alignment.residual + params.RESIDUAL_FLOOR
    relative_residuals = residuals / np.sqrt(baseline[pairs].prod(axis=1))
    size_factors = np.minimum(poses[pairs, 3].max(axis=1) / params.MIN_INK_ENERGY, 1)
    penalties = 1 + (alignment.contrast_change / params.CONTRAST_TOLERANCE) ** 2
    penalties = np.minimum(penalties, params.MAX_CONTRAST_PENALTY)
    mask: np.ndarray = relative_residuals < params.MAX_RELATIVE_RESIDUAL
    mask &= relative_residuals * errors * penalties < params.MAX_ERROR_PRODUCT * size_factors
    return mask


def is_within_interpolation(alignment: Alignment, errors: np.ndarray) -> np.ndarray:
    """Return whether interpolation explains `errors`. The limit is lower at low isotropy."""
    factor = (alignment.isotropy / params.FULL_ISOTROPY).clip(params.MIN_ISOTROPY_FACTOR, 1)
    mask: np.ndarray = errors < params.MAX_INTERPOLATION_ERROR * factor
    return mask


def is_sheared_in_dense_cluster(
    rows: np.ndarray, alignment: Alignment, is_match: np.ndarray
) -> np.ndarray:
    """Return whether each pair of `rows` needs a shear and has an endpoint with many matches.

    Many duplicates of one image stay connected without such pairs; distinct simple shapes do not.
    """
    unique_pairs = np.unique(np.sort(rows[is_match]), axis=0)
    degrees = np.bincount(unique_pairs.ravel(), minlength=rows.max(initial=0) + 1)
    mask: np.ndarray = degrees[rows].max(axis=1) >= params.MIN_DENSE_DEGREE
    mask &= alignment.axis_ratio > params.MAX_DENSE_AXIS_RATIO
    return mask


def _has_same_blank_pixels(images: np.ndarray) -> bool:
    """Return whether both `images` are 0 at nearly the same pixels.

    JPEG and interpolation spread the foreground into a blank background; a second rendering does
    not.
    """
    first_blank, second_blank = images == 0
    halo_count = np.count_nonzero(first_blank != second_blank)
    foreground_count = np.count_nonzero(~(first_blank | second_blank))
    is_noise_free = first_blank.mean() > params.MIN_BLANK_FRACTION
    return bool(is_noise_free and halo_count < params.MIN_HALO_FRACTION * foreground_count)


def is_resaved(
    aligner: PairAligner, pairs: np.ndarray, alignment: Alignment, errors: np.ndarray
) -> np.ndarray:
    """Return whether each of `pairs` differs only by re-encoding or a uniform resize."""
    views = aligner.views
    first_shapes, second_shapes = views.packed.boxes[views.rows[pairs.T], 4:].astype(float)
    factor = first_shapes.sum(axis=1) / second_shapes.sum(axis=1)
    aspect_error = np.abs(first_shapes - factor[:, None] * second_shapes).max(axis=1) / np.maximum(
        factor, 1
    )
    is_resized = (aspect_error < 1) & (np.maximum(factor, 1 / factor) >= params.MIN_RESIZE_FACTOR)
    is_same_size = (first_shapes == second_shapes).all(axis=1)
    displacement_pixels = alignment.displacement * aligner.poses[pairs, 2].min(axis=1)
    score = (
        displacement_pixels**2
        * np.sqrt(alignment.detail)
        / (alignment.residual + params.RESIDUAL_FLOOR)
    )
    mask: np.ndarray = (is_same_size | is_resized) & (score < params.MAX_DISPLACEMENT_SCORE)
    mask &= alignment.displacement < params.MAX_RESAVED_DISPLACEMENT
    mask &= alignment.contrast_change < params.CONTRAST_TOLERANCE
    mask &= errors < params.MAX_RESAVED_ERROR
    mask &= ~_has_independent_noise(alignment, params.MIN_RESAVED_NOISE_CORRELATION)
    for index in np.flatnonzero(mask & is_same_size):
        mask[index] = not _has_same_blank_pixels(views.get_grey_images(pairs[index]))
    return mask


def _fit_encoder(inputs: StageInputs) -> Arrays:
    """Return the input row of each view, and the parameters of their `BinaryEncoder`."""
    if len(inputs.rows) < _MIN_IMAGE_COUNT:
        return {}
    views = BlurredViews(inputs.packed, inputs.rows, len(inputs.rows)).add_trimmed_views()
    encoder = fit_encoder(views)
    return {"rows": views.rows, "encoder_mean": encoder.mean, "hyperplanes": encoder.hyperplanes}


def _load_views(inputs: StageInputs) -> BlurredViews:
    return BlurredViews(inputs.packed, inputs.arrays["rows"], len(inputs.rows))


def _compute_descriptors(inputs: StageInputs) -> Arrays:
    """Return the pose, harmonics and binary code of each view."""
    indices = inputs.select_shard(np.arange(len(inputs.arrays.get("rows", ()))))
    if not len(indices):
        return {}
    encoder = BinaryEncoder(inputs.arrays["encoder_mean"], inputs.arrays["hyperplanes"])
    poses, harmonics, codes = describe_views(_load_views(inputs), indices, encoder, inputs.threads)
    return {"poses": poses, "harmonics": harmonics, "codes": codes}


def _load_aligner(inputs: StageInputs) -> PairAligner:
    arrays = inputs.arrays
    return PairAligner(_load_views(inputs), inputs.threads, arrays["poses"], arrays["harmonics"])


def _find_references(aligner: PairAligner, queries: np.ndarray, neighbors: np.ndarray) -> Arrays:
    """Return the near and far references and their coarse distances, each (query_count, 2)."""
    rows = np.arange(len(queries))
    references = np.empty((len(queries), 2), np.int32)
    reference_distances = np.empty((len(queries), 2), np.float32)
    for column, indices in enumerate(
        [neighbors[:, : params.NEAR_REFERENCE_COUNT], neighbors[:, -3:]]
    ):
        distances = aligner.compute_coarse_distances(queries, indices)
        median_ranks = np.argsort(distances, axis=1, kind="stable")[:, indices.shape[1] // 2]
        references[:, column] = indices[rows, median_ranks]
        reference_distances[:, column] = distances[rows, median_ranks]
    return {"references": references, "reference_distances": reference_distances}


def _combine_references(values: np.ndarray) -> np.ndarray:
    """Return the near reference's value, or more if the far one shows it to be a duplicate."""
    combined: np.ndarray = np.maximum(values[:, 0], values[:, 1] / params.MAX_REFERENCE_GAP)
    return combined


def _find_candidates(inputs: StageInputs) -> Arrays:
    """Return each view's references, and keys of the pairs that are near relative to those."""
    if "codes" not in inputs.arrays:
        return {}
    codes = inputs.arrays["codes"]
    # Similar queries share work in the search, so a shard takes a range of codes.
    queries = np.sort(inputs.select_shard(np.argsort(codes[:, 0], kind="stable")))
    if not len(queries):
        return {}
    aligner = _load_aligner(inputs)
    views = aligner.views
    patterns = make_patterns(codes, keys=[views.rows])
    query_patterns = patterns[queries]
    query_patterns = query_patterns.with_order(query_patterns.get_order(inputs.threads))

    def find_neighbors(prototype_count: int, k: int) -> np.ndarray:
        prototypes = patterns[np.arange(min(prototype_count, views.untrimmed_count))]
        k = min(k, len(prototypes) - 1)
        return search_neighbors(query_patterns, prototypes, k, inputs.threads).index

    sample_size = max(
        views.untrimmed_count // params.REFERENCE_SAMPLING_INTERVAL,
        params.MIN_REFERENCE_SAMPLE_SIZE,
    )
    references = _find_references(
        aligner, queries, find_neighbors(sample_size, params.FAR_REFERENCE_COUNT)
    )
    neighbors = find_neighbors(views.untrimmed_count, params.CANDIDATE_COUNT)
    distances = aligner.compute_coarse_distances(queries, neighbors)
    may_be_clipped = (queries >= views.untrimmed_count) & views.is_spanning_frame()[queries]
    has_wide_limit = (distances == distances.min(axis=1, keepdims=True)) | may_be_clipped[:, None]
    limits = np.where(has_wide_limit, params.MAX_WIDE_COARSE_RATIO, params.MAX_COARSE_RATIO)
    limits *= _combine_references(references["reference_distances"])[:, None]
    query_indices, ranks = np.nonzero(distances < limits)
    endpoints = queries[query_indices], neighbors[query_indices, ranks]
    keys = np.maximum(*endpoints) * len(views) + np.minimum(*endpoints)
    return {"queries": queries, "pair_keys": keys, **references}


def _load_by_view(arrays: Arrays, name: str) -> np.ndarray:
    """Return the array `name` of `_find_candidates` in the order of the views."""
    values: np.ndarray = arrays[name][np.argsort(arrays["queries"], kind="stable")]
    return values


def _load_residual_bounds(arrays: Arrays) -> np.ndarray:
    """Return (view_count, 2) upper bounds of the references' residuals: their coarse distances."""
    return _load_by_view(arrays, "reference_distances").clip(
        _MIN_BASELINE, params.MAX_REFERENCE_RESIDUAL
    )


def _align_candidates(inputs: StageInputs) -> Arrays:
    """Return the candidate pairs that some baseline could confirm, with their measurements."""
    if "pair_keys" not in inputs.arrays:
        return {}
    keys = np.sort(inputs.arrays["pair_keys"])
    keys = inputs.select_shard(keys[np.diff(keys, prepend=-1) > 0])
    if not len(keys):
        return {}
    aligner = _load_aligner(inputs)
    pairs = np.column_stack(np.divmod(keys, len(aligner.views)))
    alignment = aligner.align_views(pairs)
    is_close = alignment.residual < params.MAX_RESIDUAL
    pairs = pairs[is_close]
    alignment = alignment.select_pairs(is_close)
    errors = compute_pair_errors(aligner, pairs, alignment)
    max_baseline = _combine_references(_load_residual_bounds(inputs.arrays))
    is_plausible = is_distinctive(aligner.poses, pairs, alignment, errors, max_baseline)
    is_retained = is_plausible | alignment.is_aliased
    pairs = pairs[is_retained]
    errors = errors[is_retained]
    alignment = alignment.select_pairs(is_retained)
    return {
        "pairs": pairs,
        "errors": errors,
        "is_plausible": is_plausible[is_retained],
        "is_resaved": is_resaved(aligner, pairs, alignment, errors),
        **alignment._asdict(),
    }


def _load_alignment(arrays: Arrays) -> Alignment:
    return Alignment._make(arrays[name] for name in Alignment._fields)


def _measure_baselines(inputs: StageInputs) -> Arrays:
    """Return the views of the plausible pairs, and their residuals against both references."""
    arrays = inputs.arrays
    if "pairs" not in arrays:
        return {}
    pairs = arrays["pairs"]
    indices = inputs.select_shard(np.unique(pairs[arrays["is_plausible"]]))
    if not len(indices):
        return {}
    aligner = _load_aligner(inputs)
    references = _load_by_view(arrays, "references")[indices]
    bounds = _load_residual_bounds(arrays)[indices]
    residuals = np.zeros_like(bounds)

    def measure_references(mask: np.ndarray, column: int) -> None:
        reference_pairs = np.column_stack([indices[mask], references[mask, column]])
        measured = aligner.measure_residuals(reference_pairs, params.MAX_REFERENCE_RESIDUAL)
        # The bound applies where alignment has diverged.
        residuals[mask, column] = measured.clip(_MIN_BASELINE, bounds[mask, column])

    measure_references(np.ones(len(indices), bool), column=0)
    # The far reference matters only for a pair that the near ones do not confirm. A view of
    # another shard gets the lowest baseline, so that its pairs count as unconfirmed.
    baseline = np.full(len(aligner.views), _MIN_BASELINE, np.float32)
    baseline[indices] = residuals[:, 0]
    alignment = _load_alignment(arrays)
    errors = arrays["errors"]
    may_be_retried = is_within_interpolation(alignment, errors)
    may_be_retried &= ~is_distinctive(aligner.poses, pairs, alignment, errors, baseline)
    needs_far = np.isin(indices, pairs[may_be_retried]) & (residuals[:, 0] < params.MAX_RESIDUAL)
    measure_references(needs_far, column=1)
    return {"measured_views": indices, "reference_residuals": residuals}


def _verify_pairs(arrays: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the duplicate pairs of input rows, their residuals, and whether each is resaved."""
    pairs, errors, poses = (arrays[name] for name in ("pairs", "errors", "poses"))
    alignment = _load_alignment(arrays)
    residuals = _load_residual_bounds(arrays)
    if "measured_views" in arrays:
        residuals[arrays["measured_views"]] = arrays["reference_residuals"]
    is_duplicate = is_distinctive(poses, pairs, alignment, errors, residuals[:, 0])
    resaved_mask = is_duplicate & arrays["is_resaved"]
    is_duplicate |= is_within_interpolation(alignment, errors) & is_distinctive(
        poses, pairs, alignment, errors, _combine_references(residuals)
    )
    rows = np.sort(arrays["rows"][pairs])
    is_duplicate &= ~is_sheared_in_dense_cluster(rows, alignment, is_duplicate)
    is_duplicate |= resaved_mask | alignment.is_aliased
    return rows[is_duplicate], alignment.residual[is_duplicate], resaved_mask[is_duplicate]


def _cluster_pairs(inputs: StageInputs) -> DuplicateClusters:
    """Return the clusters that the arrays of `PAIR_STAGES` imply."""
    identical = find_first_occurrence(inputs.packed.fingerprints)
    if "pairs" not in inputs.arrays:
        return DuplicateClusters(
            identical, np.empty((0, 2), np.int32), np.empty(0, np.float32), identical
        )
    pairs, residuals, resaved_mask = _verify_pairs(inputs.arrays)
    resaved = find_components(len(identical), pairs[resaved_mask])[identical]
    unique_indices = np.unique(pairs @ [len(identical), 1], return_index=True)[1]
    pairs = pairs[unique_indices].astype(np.int32)
    clusters = find_components(len(identical), pairs)[identical]
    return DuplicateClusters(clusters, pairs, 1 - residuals[unique_indices], resaved)


_STAGE_FUNCTIONS = {
    "encoder": _fit_encoder,
    "descriptors": _compute_descriptors,
    "candidates": _find_candidates,
    "alignments": _align_candidates,
    "baselines": _measure_baselines,
    "axes": families.fit_axes,
    "features": families.compute_features,
    "graph": families.find_neighbor_graph,
}


def make_stage_inputs(
    packed: PackedImages, threads: int, subset_rows: np.ndarray | None = None
) -> StageInputs:
    """Return the first stage's inputs. Sorting by hash makes results independent of row order."""
    rows = np.arange(len(packed.fingerprints)) if subset_rows is None else subset_rows
    first_indices = np.unique(packed.fingerprints[rows], return_index=True)[1]
    return StageInputs(packed, rows[first_indices], threads)


@threadpool_limits.wrap(limits=1)  # so that results are independent of the thread count
def compute_shard(stage: str, inputs: StageInputs) -> Arrays:
    return _STAGE_FUNCTIONS[stage](inputs)


@threadpool_limits.wrap(limits=1)
def merge_shards(inputs: StageInputs) -> DuplicateClusters:
    """Return the result of `detect_duplicates` from the arrays of all stages."""
    return families.add_families(_cluster_pairs(inputs), inputs)


@threadpool_limits.wrap(limits=1)
def find_duplicates(
    packed: PackedImages, threads: int, subset_rows: np.ndarray | None = None
) -> DuplicateClusters:
    """Find the duplicates in `packed`. The result is independent of the row order and `threads`.

    1. Each glyph gets a binary code that tolerates affine warps, and the Hamming search returns its
       nearest neighbors.
    2. A coarse distance filters these candidates.
    3. The remaining pairs are aligned, and their residuals are tested against `params`.

    Args:
        subset_rows: Input rows to search, or None for all.
    """
    inputs = make_stage_inputs(packed, threads, subset_rows)
    inputs = replace(inputs, rows=find_first_occurrence(packed.fingerprints)[inputs.rows])
    return _cluster_pairs(run_stages((_STAGE_FUNCTIONS[name] for name in PAIR_STAGES), inputs))


@threadpool_limits.wrap(limits=1)
def detect_duplicates(
    packed: PackedImages, threads: int, subset_rows: np.ndarray | None = None
) -> DuplicateClusters:
    """Return the duplicates and candidate families in `subset_rows` of `packed`, or in all rows."""
    duplicates = find_duplicates(packed, threads, subset_rows)
    inputs = make_stage_inputs(packed, threads, subset_rows)
    inputs = run_stages((_STAGE_FUNCTIONS[name] for name in FAMILY_STAGES), inputs)
    return families.add_families(duplicates, inputs, subset_rows)
