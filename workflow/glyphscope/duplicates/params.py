"""Thresholds of duplicate and family detection, each with its unit and origin.

An origin is a measurement, `tuned` or `heuristic`. Tuned duplicate thresholds were chosen on
planted duplicates in MNIST, Hijja, USPS and the meter digits (benchmarks/copies.py).

Terms:
    residual: Squared difference of two aligned images, divided by their energy.
    error: A pair's residual divided by its detail, the relative energy of the Laplacian.
    reference: A similar image that is assumed not to be a duplicate. Its residual is the baseline.
    spread: Root mean square distance of the foreground from its centroid, in pixels.
    jump: j * log(d[j + 1] / d[j]) for the j-th neighbor distance d[j], as a median over images.
"""

# Candidate search

CANDIDATE_COUNT = 12  # Hamming neighbors per view; heuristic
# References are neighbors within a sample of the set, so that few of them are duplicates. The near
# reference is about the 36th neighbor in the full set, and the far one about the 170th.
REFERENCE_SAMPLING_INTERVAL = 12  # images per sampled image; heuristic
MIN_REFERENCE_SAMPLE_SIZE = 40  # images; heuristic
NEAR_REFERENCE_COUNT = 5  # neighbors, of which the median is the near reference; heuristic
FAR_REFERENCE_COUNT = 16  # neighbors; the far reference is the median of the last 3; heuristic
# Far distance over near distance. Distinct glyphs rarely exceed it, so a larger ratio means that
# the near reference is a duplicate.
MAX_REFERENCE_GAP = 6
MAX_REFERENCE_RESIDUAL = 0.25  # residual; heuristic
# Coarse distance of a candidate over that of the reference; heuristic. The wide limit applies to
# the nearest candidate, and to glyphs that may be clipped at the image border.
MAX_COARSE_RATIO = 0.4
MAX_WIDE_COARSE_RATIO = 1.2
MIN_CLIPPED_SPAN = 0.9  # fraction of an image side above which a shift clips the glyph; heuristic
TRIM_FRACTION = 1 / 1.2  # fraction of each side in a trimmed view; what a zoom of 1.2 retains
MIN_TRIMMED_LOSS = 0.02  # fraction of the foreground outside the trimmed view; heuristic

# Accepted warps: the range of common augmentation settings

MAX_ZOOM = 1.5  # scale factor
MAX_AXIS_RATIO = 1.6  # ratio of singular values; a shear of 23 degrees gives 1.5
MAX_ROTATION_DEGREES = 30

# Verification of aligned pairs

MAX_RESIDUAL = 0.025  # residual; tuned
RESIDUAL_FLOOR = 5e-5  # residual of rounding to 8 bits; a closer match is no stronger evidence
MAX_ERROR = 0.06  # error, at isotropy 1; tuned
MAX_RELATIVE_RESIDUAL = 0.1  # residual over the baseline; tuned
MAX_ERROR_PRODUCT = 0.0007  # relative residual times error; tuned
MIN_INK_ENERGY = 20  # about the foreground area in pixels; smaller glyphs match by chance; tuned
CONTRAST_TOLERANCE = 0.1  # log gain; duplicates rarely need more, but thicker strokes do; tuned
MAX_CONTRAST_PENALTY = 8  # factor; lets a brightened duplicate of a complex shape pass; tuned
MAX_INTERPOLATION_ERROR = 0.004  # error left by bilinear resampling of both images
# That limit is multiplied by isotropy / FULL_ISOTROPY, clipped to [MIN_ISOTROPY_FACTOR, 1].
FULL_ISOTROPY = 0.4  # isotropy; a straight stroke has about 0.15; tuned
MIN_ISOTROPY_FACTOR = 0.3  # factor; tuned
MIN_DENSE_DEGREE = 8  # matches per image; affine maps give a plain H or a stroke as many; tuned
MAX_DENSE_AXIS_RATIO = 1.1  # ratio of singular values, for images with that many matches; tuned

# Lighting: two photographs of one printed glyph rarely have the same illumination

MAX_LIGHTING_CHANGE = 0.15  # fraction of the contrast; heuristic
LIGHTING_TOLERANCE = 2  # grey levels, added to that limit; heuristic
LIGHTING_ERROR_FACTOR = 10  # factor on the error of a pair that exceeds it; tuned

# Background noise: duplicates share it, and independent captures do not

MAX_NOISY_BLANK_FRACTION = 0.2  # fraction of pixels that are 0; noise leaves none; heuristic
MAX_BACKGROUND_LEVEL = 0.3  # fraction of the peak intensity, in the mean of a pair; heuristic
MIN_BACKGROUND_PIXEL_COUNT = 30  # with fewer, the correlation is mostly chance; heuristic
MIN_NOISE = 1.0  # standard deviation in grey levels; rounding alone gives 0.3
MIN_NOISE_CORRELATION = 0.45  # correlation coefficient; tuned

# Nearest-neighbor resampling, which raises the residual but preserves grey values

MIN_ALIASED_ERROR = 0.005  # error; smooth interpolation leaves less
MAX_ALIASED_AXIS_RATIO = 1.2  # ratio of singular values; skips most distinct glyphs; heuristic
MIN_SHARED_GREY_COUNT = 12  # distinct grey values at corresponding pixels; heuristic
MIN_SHARED_GREY_FRACTION = 0.6  # fraction of the image's distinct grey values; heuristic
MIN_EQUAL_PIXEL_FRACTION = 0.3  # of grey pixels; faint photographs share fewer by chance; heuristic

# Resaved images: duplicates that differ only by re-encoding or a uniform resize

MAX_RESAVED_ERROR = 0.006  # error; JPEG leaves about 0.001, and successive video frames 0.007
MAX_RESAVED_DISPLACEMENT = 0.018  # spreads; JPEG gives under 0.013 in 90% of pairs
# Squared displacement in pixels, over the estimation variance that the residual explains.
# JPEG gives about 2, and the next size of a hinted font about 20.
MAX_DISPLACEMENT_SCORE = 11
MIN_RESAVED_NOISE_CORRELATION = 0.7  # correlation coefficient; tuned
MIN_RESIZE_FACTOR = 1.1  # ratio of sides; a smaller one indicates a different crop; tuned
MIN_BLANK_FRACTION = 0.25  # fraction of pixels that are 0 in a noise-free background; tuned
MIN_HALO_FRACTION = 0.1  # blank pixels changed by lossy encoding, per foreground pixel; tuned

# Labels and pages

MAX_CLUSTER_CLASS_FRACTION = 0.5  # fraction of a class's distinct images in one cluster; heuristic
MIN_DOMINANT_CLUSTER_SIZE = 4  # distinct images; fewer are no evidence of a typeface; heuristic
# Linked boxes on the smaller of two pages; heuristic. One typeface gives 1 or 2 links by chance.
MIN_LINKED_BOX_FRACTION = 1 / 3
MIN_LINKED_BOX_COUNT = 3

# Candidate families

MIN_FAMILY_SEARCH_SIZE = 200  # distinct images; heuristic
MIN_FAMILY_COUNT = 20  # clusters; heuristic
MAX_FAMILY_SIZE = 64  # images; a larger family is found in parts; heuristic
MAX_SOFT_FAMILY_SIZE = 16  # images, if no jump reaches MIN_SHARP_JUMP; heuristic
# Without families, the jump is the inverse of the intrinsic dimension at every j. It was measured
# as 0.06 to 0.11 on six handwritten and printed sets.
MIN_JUMP = 0.085
MAX_BASELINE_JUMP = 0.13
BASELINE_JUMP_FRACTION = 0.8  # fraction of the largest jump; heuristic
MIN_SHARP_JUMP = 0.3  # jump from which families have a sharp boundary; heuristic
NEIGHBORS_PER_FAMILY_MEMBER = 3  # graph degree over family size; heuristic
MIN_GRAPH_DEGREE = 48  # neighbors; heuristic
MAX_GRAPH_DEGREE = 128  # neighbors; heuristic
# Linkage cutoff over the distance to the first image outside a family; heuristic. Families without
# a sharp boundary overlap others, and need the larger factor.
SHARP_CUTOFF_FACTOR = 0.95
SOFT_CUTOFF_FACTOR = 1.25
# Distances relative to that of each image's last graph neighbor; heuristic.
MAX_CUTOFF_DISTANCE = 0.88
NON_NEIGHBOR_DISTANCE = 1.05

# Confirmation of families by labels

# 1-NN errors with each image's family excluded, over those with it included. In unaugmented sets
# this ratio grows about as the square root of the cluster size, and with the cluster's fraction of
# its class. The coefficients are heuristic.
MIN_ERROR_RATIO = 4
ERROR_RATIO_PER_ROOT_SIZE = 1.7
ERROR_RATIO_PER_CLASS_FRACTION = 70
ERROR_PRIOR_COUNT = 2  # errors added to the denominator, to regularise small counts; heuristic
# Fraction of its class in the median image's family; heuristic. A set of few typefaces exceeds it.
MAX_FAMILY_CLASS_FRACTION = 0.22
