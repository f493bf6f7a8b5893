"""Thresholds of preprocessing, each with its unit and origin.

A value is a heuristic, set by hand and not fitted, unless its comment gives another origin.
"Levels" are grey levels on 0..255, and "contrast" is the foreground level minus the background
level. A `_DIVISOR` of n stands for the fraction 1 / n in integer arithmetic.

numba freezes these values at compile time. Its cache is keyed by the sources in the kernel's
directory, so this module must stay beside the kernels.
"""

# Background and foreground levels
MIN_CONTRAST = 10  # levels; an image with less is uniform
MIN_SOLID_LEVEL = 192  # levels; a uniform image at or above this is all foreground
OUTLIER_DIVISOR = 64  # of the pixel count; the highest pixels are skipped as possible noise
OUTLIER_BACKOFF_DIVISOR = 4  # of the skipped pixels, if they would include the whole glyph
FOREGROUND_RANK_DIVISOR = 4  # of the foreground pixels, which lie above the foreground level

# Polarity of one image
FINE_RIDGE_DIVISOR = 16  # of the longer side; radius of the first ridge detector
COARSE_RIDGE_DIVISOR = 8  # of the longer side; radius of the second ridge detector
BORDER_LEVEL_DIVISOR = 4  # of the value range; tolerance around the minimum and the maximum
INNER_MARGIN_DIVISOR = 7  # of each side; excludes fragments of adjacent glyphs
INNER_ENCLOSURE_WEIGHT = 0.5  # relative to the other terms of the polarity score
NEUTRAL_AREA_FRACTION = 0.5  # of the pixels; by symmetry, favours neither polarity
MIN_INVERTED_BORDER_FRACTION = 0.65  # of the border pixels
MIN_CLOSED_BORDER_FRACTION = 0.85  # of the border pixels
MIN_CLOSED_INNER_BORDER_FRACTION = 0.9  # of the inner region's border pixels
MIN_INVERTED_AREA_FRACTION = 0.45  # of the pixels
MAX_INVERTED_ENCLOSURE = -0.5  # enclosure score, on -1..1
MAX_CERTAIN_AREA_FRACTION = 0.97  # of the pixels; above this the image may be a bold glyph
TEMPLATE_SIDE = 12  # pixels
TEMPLATE_PENALTY = 10.0  # L2 penalty, in unit-norm images
TEMPLATE_WEIGHT = 1.5  # relative to the polarity score; chosen on Chars74K

# Illumination
MAX_CLEAN_BORDER_LEVEL = 8  # levels
MAX_CLEAN_BORDER_FRACTION = 0.1  # of the border pixels, which may exceed that level
MIN_STRONG_LEVEL = 64  # levels; an image with a lower maximum is underexposed
MIN_BRIGHT_LEVEL = 240  # levels, exclusive; selects between the next two divisors
BRIGHT_ZERO_COUNT_DIVISOR = 200  # of the pixels; more zeros mean a clipped background
DIM_ZERO_COUNT_DIVISOR = 8  # of the pixels; the same for an image that is not bright
MIN_SATURATED_LEVEL = 250  # levels
MIN_NOISE_SAMPLE_SIZE = 64  # pixels, exclusive; the noise of a smaller image is taken as 0
NOISE_CONTRAST_GAIN = 5  # levels of required contrast per level of noise
NOISE_CONTRAST_OFFSET = 5  # levels
MIN_REQUIRED_CONTRAST = 8  # levels
MAX_REQUIRED_CONTRAST = 80  # levels
CENTRE_MARGIN_DIVISOR = 7  # of each side; the central region excludes it
CENTRE_BACKGROUND_RANK_DIVISOR = 16  # of the central pixels, which lie below the background level
CENTRE_QUARTILE_DIVISOR = 2  # of the contrast; a higher lower quartile may be inside a stroke
CENTRE_FLOOR_DIVISOR = 2  # of the contrast; depth of the clamp below the background level
PEAK_RANK_DIVISOR = 200  # of the pixels, which lie above the peak level

# Shadows
OPENING_WINDOW_FRACTION = 0.7  # of the longer side; must exceed any stroke's width
SHADE_LEVEL_DIVISOR = 4  # of the contrast; a background pixel this far above the level is shaded
STROKE_LEVEL_DIVISOR = 5  # of the contrast; a pixel this far above its background is a stroke
SHARP_GRADIENT_DIVISOR = 6  # of the contrast, per pixel
SHARP_EDGE_DIVISOR = 4  # of the shorter side; fewer sharp pixels mean a soft shadow
LARGE_SHADE_DIVISOR = 5  # of the pixels
MAX_LARGE_SHADE_DEPTH = 0.9  # fraction of the contrast
MAX_SMALL_SHADE_DEPTH = 0.7  # fraction of the contrast
MEAN_SHADE_MARGIN = 0.05  # fraction of the contrast; the mean depth must be lower by this much
MIN_STROKE_AREA_DIVISOR = 100  # of the pixels
MAX_STROKE_TO_SHADE_RATIO = 0.75  # of depths; shade that is deeper than the strokes is no stem
MAX_SCAN_SHADE_FRACTION = 0.05  # of the pixels
FLARE_LEVEL = 16  # levels that even a black surface reflects
MAX_DARK_INK_GAIN = 3.0  # factor
MAX_LIGHT_INK_GAIN = 2.0  # factor

# Connected components. The stroke width is 2 * area / perimeter of the largest component.
MAJOR_AREA_DIVISOR = 5  # of the largest component's area; a larger component is always included
MAJOR_AREA_RATIO = 2.5  # squared stroke widths; so is one above this and MIN_MAJOR_AREA
MIN_MAJOR_AREA = 5  # pixels
MIN_DOT_AREA_RATIO = 0.35  # squared stroke widths
DOT_AREA_OFFSET = 0.5  # pixels, added to that area
SINGLE_PIXEL_RADIUS_DIVISOR = 3  # of the glyph's size; search radius of a one-pixel dot
DOT_HORIZONTAL_GAP_DIVISOR = 2  # of the search radius
MAX_DOT_GAP_TO_RADIUS = 1.5  # ratio
MAX_DOT_GAP_TO_SIZE = 0.7  # ratio
FAINT_DOT_GAP_DIVISOR = 3  # of the glyph's size
MIN_FAINT_DOT_MASS_RATIO = 0.2  # squared stroke widths
MIN_FAINT_DOT_MASS = 1.4  # pixels at the foreground level
MIN_THICK_DOT_AREA_RATIO = 0.7  # squared stroke widths
UPRIGHT_DOT_GAP_DIVISOR = 6  # of the glyph's size

# Box lines and fragments on the border
MAX_BORDER_PASS_COUNT = 3  # passes
LINE_MARGIN_DIVISOR = 7  # of each side; box lines lie within it
LINE_GAP_DIVISOR = 10  # of a row's pixels, which may be missing from a line
SPECK_AREA_DIVISOR = 8  # of the longer side; a smaller area in pixels is noise
TIGHT_TOLERANCE_DIVISOR = 16  # of the longer side; a component this near a side reaches it
INTERIOR_HEIGHT_DIVISOR = 4  # of the height; a taller interior component rules out a tight crop
FRAGMENT_MARGIN_DIVISOR = 4  # of each side; fragments of adjacent glyphs lie within it
MAX_ACCENT_SIDE_RATIO = 2.0  # stroke widths, plus one pixel
ACCENT_GAP_DIVISOR = 3  # of the glyph's size

# Resizing and binarisation
THIN_STROKE_COVERAGE = 0.75  # fraction of a sub-pixel stroke's intensity that the gain assumes
MAX_PADDED_CROP_FRACTION = 0.8  # of the image's area; a smaller crop had background around it
SOLID_GLYPH_SCALE = 0.75  # of the output side, for a glyph that would otherwise fill it
DEFAULT_THRESHOLD_FRACTION = 0.5  # of the contrast; half maximum
FAINT_THRESHOLD_FRACTION = 1 / 3  # of the contrast

# Decisions for a whole dataset
MAX_SAMPLE_SIZE = 400  # images per part
MAX_SAMPLE_PIXEL_COUNT = 2**24  # pixels per part
MAX_NATIVE_PIXEL_COUNT = 48 * 48  # pixels; up to this, `Glyphs.images` is not resampled
FRAME_SIDE = 32  # pixels; of unprocessed frames, and of the trial normalisation
MIN_GLYPH_SIDE = 8  # pixels
MIN_INVERTED_PART_VOTE = 0.3  # mean vote, on -1..1
INVERTED_PART_VOTE_MARGIN = 2  # votes
MIN_MIXED_POLARITY_FRACTION = 0.08  # of the sample, plus one image
MIN_BOLD_BORDER_FRACTION = 0.5  # of the border pixels
MIN_BOLD_IMAGE_FRACTION = 0.05  # of the sample
MAX_PHOTOGRAPH_ZERO_FRACTION = 0.25  # of the sample's pixels
MIN_TIGHT_EXTENT = 0.9  # fraction of either side that the glyph's bounding box spans
MIN_TIGHT_IMAGE_FRACTION = 0.5  # of the sample
MIN_BROKEN_IMAGE_FRACTION = 0.2  # of the sample
BROKEN_IMAGE_MARGIN = 5  # images
MIN_DOT_SAMPLE_SIZE = 300  # images; a smaller sample cannot show that dots are rare
MAX_RARE_DOT_FRACTION = 0.01  # of the sample
MIN_FULL_FRAME_EXTENT = 0.6  # median fraction of a side that the glyph's bounding box spans
