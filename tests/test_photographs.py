"""Invariance of a glyph's bits to illumination, colour, cropping and storage format."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import files
from glyphscope import load
from glyphscope.io.presets import PRESETS
from glyphscope.preprocessing.normaliser import NormalisedBatch, Normaliser
from glyphscope.preprocessing.records import NormalisationParams, make_image_batch

LETTERS = "2358AEFHKLRSTZbdgs"
FONT_NAMES = ["DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSerif.ttf", "STIXGeneralItalic.ttf"]
SCAN_PARAMS = NormalisationParams(
    ink="dark", inversion_mode="clear"
)  # the parameters that are fitted to clean scans
GRID_Y, GRID_X = np.mgrid[0:1:72j, 0:1:72j]


@cache
def render_glyph(character, font_name=FONT_NAMES[0], size=48, image_side=72):
    """Return the coverage of `character`, from 0 for background to 1 for foreground."""
    image = Image.new("L", (image_side, image_side))
    font = ImageFont.truetype(PRESETS["fonts"].path / font_name, size)
    ImageDraw.Draw(image).text((image_side // 2, image_side // 2), character, 255, font, "mm")
    return np.asarray(image) / 255


def render_all_glyphs(font_names=FONT_NAMES):
    return [render_glyph(letter, font_name) for font_name in font_names for letter in LETTERS]


def normalise_images(images, recipe=SCAN_PARAMS):
    images = [np.uint8(np.clip(image, 0, 255).round()) for image in images]
    return Normaliser(recipe).transform(make_image_batch(images))


def compute_hamming_distances(first, second):
    return np.bitwise_count(first ^ second).sum(axis=-1)


def assert_bits_match_clean(
    corrupt, recipe=SCAN_PARAMS, max_median_distance=12, font_names=FONT_NAMES
):
    """Assert that glyphs rendered by `corrupt` yield nearly the same bits as clean ones.

    A one-pixel shift of the crop changes up to 150 bits; a segmentation error changes more.
    """
    coverages = render_all_glyphs(font_names)
    corrupted = normalise_images([corrupt(coverage) for coverage in coverages], recipe)
    distances = compute_hamming_distances(
        corrupted.bits, normalise_images([255 - 255 * coverage for coverage in coverages]).bits
    )
    assert np.median(distances) <= max_median_distance and distances.max() <= 150, distances
    return corrupted


def crop_to_foreground(coverage):
    rows, columns = np.nonzero(coverage > 0.5)
    return coverage[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


ILLUMINATIONS = {
    "even": 1,
    "underexposed": 0.2,
    "shadow on the left": np.where(GRID_X < 0.45, 0.5, 1),
    "shadow below": np.where(GRID_Y > 0.6, 0.4, 1),
    "shadow over most": np.where(GRID_Y < 0.7, 0.55, 1),
    "shadow at the edge": np.where(GRID_X > 0.85, 0.5, 1),
    "slanted shadow": np.where(GRID_X + GRID_Y > 1.1, 0.55, 1),
    "shadow of a pen": np.where(abs(GRID_X - 0.45) < 0.15, 0.55, 1),
    "soft shadow": 0.7 + 0.3 * np.tanh(8 * (GRID_X - GRID_Y)),
    "slope": 1 - 0.65 * GRID_Y,
    "vignette": 1 - (GRID_X - 0.5) ** 2 - (GRID_Y - 0.5) ** 2,
}


@pytest.mark.parametrize("inversion_mode", ["clear", "likely"])
@pytest.mark.parametrize(
    ("illumination", "background", "foreground"),
    [
        (illumination, *coverages)
        for illumination in ILLUMINATIONS
        for coverages in [(235, 45), (255, 0), (60, 230)]
        if "pen" not in illumination or coverages[0] > coverages[1]
    ],
)
def test_bits_are_invariant_to_illumination_and_polarity(
    illumination, background, foreground, inversion_mode
):
    noise = np.random.default_rng(0).normal(0, 1, GRID_Y.shape)
    corrupted = assert_bits_match_clean(
        lambda coverage: (
            (background + (foreground - background) * coverage) * ILLUMINATIONS[illumination]
            + noise
        ),
        NormalisationParams(ink="dark", inversion_mode=inversion_mode),
        max_median_distance=25,
    )
    assert (corrupted.is_inverted == (foreground > background)).all()


@pytest.mark.parametrize("illumination", ["slope", "shadow at the edge", "soft shadow"])
def test_shadow_darker_than_foreground_is_removed(illumination):
    assert_bits_match_clean(
        lambda coverage: (230 - 70 * coverage) * ILLUMINATIONS[illumination],
        max_median_distance=40,
        font_names=FONT_NAMES[::2],
    )


@pytest.mark.parametrize(("background", "foreground"), [(255, 225), (215, 250), (12, 35), (30, 8)])
def test_low_contrast_glyphs_are_recovered(background, foreground):
    assert_bits_match_clean(lambda coverage: background + (foreground - background) * coverage)


@pytest.mark.parametrize("side", range(4))
@pytest.mark.parametrize("fragment", [np.s_[28:44, :5], np.s_[10:60, :3], np.s_[:, :6]])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_fragment_of_adjacent_glyph_is_erased(side, fragment, is_inverted):
    fragment_mask = np.zeros(GRID_Y.shape)
    np.rot90(fragment_mask, side)[fragment] = 1
    assert_bits_match_clean(
        lambda coverage: 255 * abs(np.maximum(coverage, fragment_mask) - (not is_inverted))
    )


@pytest.mark.parametrize("inversion_mode", ["clear", "likely"])
@pytest.mark.parametrize("margin", [0, 1])
@pytest.mark.parametrize(("background", "foreground"), [(255, 0), (200, 60)])
def test_tight_crops_match_padded_glyphs(margin, background, foreground, inversion_mode):
    recipe = NormalisationParams(ink="dark", inversion_mode=inversion_mode)
    # With mixed polarities, a bold glyph without a margin may be detected as inverted.
    font_names = [
        font_name
        for font_name in FONT_NAMES
        if "Bold" not in font_name or inversion_mode == "clear" or margin
    ]
    assert_bits_match_clean(
        lambda coverage: (
            background + (foreground - background) * np.pad(crop_to_foreground(coverage), margin)
        ),
        recipe,
        font_names=font_names,
    )


@pytest.mark.parametrize("font_name", ["DejaVuSans.ttf", "DejaVuSans-Bold.ttf"])
@pytest.mark.parametrize("size", [20, 36, 90])
@pytest.mark.parametrize("rotation_count", [0, 1])
def test_bounding_box_includes_dots_on_every_side(font_name, size, rotation_count):
    coverages = [
        np.rot90(render_glyph(letter, font_name, size, 2 * size), rotation_count)
        for letter in "بتثجخذزضظغفقنيżọ"
    ]
    boxes = normalise_images([255 - 255 * coverage for coverage in coverages]).boxes
    np.testing.assert_allclose(
        boxes[:, 2:4], [crop_to_foreground(coverage).shape for coverage in coverages], atol=1
    )


def load_with_digits(coverages, digit_count):
    """Load `coverages` after `digit_count` undotted digits. Return the fitted dot policy, and the
    heights and widths of the bounding boxes of `coverages`.
    """
    digit_images = [
        np.uint8(255 * render_glyph("2358"[index % 4], size=24 + index % 40) * (1 - index / 1000))
        for index in range(digit_count)
    ]
    images = digit_images + [np.uint8(255 * coverage) for coverage in coverages]
    glyphs = load(images, np.arange(len(images)) % 2)
    return glyphs.recipe.dot_policy, glyphs.packed.boxes[digit_count:, 2:4]


@pytest.mark.parametrize("size", [20, 36])
@pytest.mark.parametrize("letter", "بتثجخذزضظغفقنيżọij")
def test_upright_dot_policy_includes_dots_of_letters(letter, size):
    dot_policy, sides = load_with_digits([render_glyph(letter, size=size)], 320)
    assert dot_policy == "upright"
    np.testing.assert_allclose(
        sides[0], crop_to_foreground(render_glyph(letter, size=size)).shape, atol=1
    )


@pytest.mark.parametrize(
    ("digit_count", "marked_count", "is_included"),
    [(350, 1, False), (350, 20, True), (50, 1, True)],
)
def test_lateral_mark_is_excluded_only_if_dots_are_rare(digit_count, marked_count, is_included):
    coverage = render_glyph("E").copy()
    coverage[34:38, 58:62] = 1
    _, sides = load_with_digits(
        [coverage * (1 - index / 100) for index in range(marked_count)], digit_count
    )
    np.testing.assert_allclose(
        sides[0], crop_to_foreground(coverage if is_included else render_glyph("E")).shape, atol=1
    )


@pytest.mark.parametrize("fit", ["aspect", "stretch"])
def test_punctuation_is_neither_blank_nor_solid(fit):
    points = np.zeros((300, 300))
    points[50:250:20, 150] = points[50, 100:200:20] = 1
    marks = [points, *(render_glyph(mark, FONT_NAMES[1]) for mark in ".-|I_")]
    pixels = np.unpackbits(
        normalise_images([255 * coverage for coverage in marks], NormalisationParams(fit=fit)).bits,
        axis=1,
    )
    assert (pixels.any(axis=1) & ~pixels.all(axis=1)).all()


def test_images_with_only_noise_or_shadows_are_blank():
    noise = np.random.default_rng(0).normal(0, 1, GRID_Y.shape)
    images = [200 + 5 * noise, 250 + 2 * noise, 120 + 12 * noise, 220 - 20 * GRID_Y + noise]
    assert not normalise_images(images).bits.any()


@pytest.mark.parametrize(
    ("background", "foreground"),
    [((0, 140, 60), (235, 20, 60)), ((128, 128, 128), (90, 125, 240)), ((250, 250, 0), (0, 0, 90))],
)
@pytest.mark.parametrize("input_format", ["files", "bytes", "fractions"])
def test_colour_images_match_greyscale(tmp_path, background, foreground, input_format):
    coverages = np.array(render_all_glyphs()[:18])[..., None]
    colours = np.uint8(background + coverages * np.subtract(foreground, background))
    labels = list(LETTERS)
    if input_format == "files":
        for index, image in enumerate(colours):
            (tmp_path / f"{index:02}").mkdir()
            Image.fromarray(image).save(tmp_path / f"{index:02}" / "a.png")
    else:
        files.write_npz(
            tmp_path / "a.npz", colours if input_format == "bytes" else colours / 255, labels
        )
    bits = load(tmp_path if input_format == "files" else tmp_path / "a.npz").bits
    distances = compute_hamming_distances(
        bits, normalise_images(255 - 255 * coverages[..., 0]).bits
    )
    assert np.median(distances) < 5 and distances.max() < 150


def test_alpha_is_read_as_foreground_or_as_padding(tmp_path):
    letter = render_glyph("R")
    scan = Image.fromarray(np.uint8(230 - 200 * letter)).convert("RGBA")
    canvas = Image.new("RGBA", (160, 130))
    canvas.paste(scan, (70, 9))
    gradient = np.uint8(255 * np.dstack([GRID_Y, GRID_X, 1 - GRID_Y, letter]))
    for index, image in enumerate([scan, canvas, Image.fromarray(gradient)]):
        (tmp_path / str(index)).mkdir()
        image.save(tmp_path / str(index) / "a.png")
    bits = load(tmp_path).bits
    assert compute_hamming_distances(bits, bits[0]).max() < 12


PIXEL_ENCODINGS = {
    "0..1": lambda images: images / 255,
    "-1..1": lambda images: images / 127.5 - 1,
    "standardised": lambda images: (images / 255 - 0.13) / 0.31,
    "16 bits": lambda images: np.uint16(images) * 257,
    "negative": lambda images: 255 - images,
    "negative, 0..1": lambda images: 1 - images / 255,
}


def load_normalised(path, **options):
    packed_images = load(path, **options).packed
    batch = NormalisedBatch(*(getattr(packed_images, name) for name in NormalisedBatch._fields))
    return batch, packed_images.recipe


@pytest.mark.parametrize("input_format", PIXEL_ENCODINGS)
def test_parts_with_different_pixel_encodings_yield_equal_bits(
    tmp_path, small_dataset, input_format
):
    images, labels = small_dataset
    parts = {
        "x_train": images[:80],
        "y_train": labels[:80],
        "x_test": PIXEL_ENCODINGS[input_format](images[80:]),
        "y_test": labels[80:],
    }
    np.savez(tmp_path / "a.npz", **parts)
    batch, _ = load_normalised(tmp_path / "a.npz")
    np.testing.assert_array_equal(batch.grey, images)
    np.testing.assert_array_equal(batch.bits, normalise_images(images, NormalisationParams()).bits)
    assert batch.is_inverted.sum() == (40 if "negative" in input_format else 0)


def test_inverted_part_of_tight_crops_is_detected(tmp_path):
    crops = [
        Image.fromarray(np.uint8(255 * crop_to_foreground(coverage))).resize((28, 28))
        for coverage in render_all_glyphs()
    ]
    images = np.array(crops)
    labels = np.arange(len(crops)) % 3
    np.savez(
        tmp_path / "a.npz",
        x_train=images,
        y_train=labels,
        x_test=255 - images[::2],
        y_test=labels[::2],
    )
    batch, _ = load_normalised(tmp_path / "a.npz")
    assert batch.is_inverted.tolist() == [False] * 72 + [True] * 36
    np.testing.assert_array_equal(batch.bits[72:], batch.bits[:72:2])


@pytest.mark.parametrize("input_format", PIXEL_ENCODINGS)
def test_like_reuses_output_geometry(tmp_path, small_dataset, input_format):
    like = load(*small_dataset, size=16, fit="stretch")
    recipe = replace(like.recipe, threshold_fraction=1 / 3, dot_policy="upright")
    like = replace(like, packed=replace(like.packed, recipe=recipe))
    glyphs = load(PIXEL_ENCODINGS[input_format](small_dataset[0]), like=like)
    np.testing.assert_array_equal(glyphs.bits, normalise_images(small_dataset[0], recipe).bits)


def test_explicit_ink_disables_per_image_inversion(tmp_path, small_dataset):
    images = small_dataset[0].copy()
    images[5] = 255 - images[5]
    path = files.write_npz(tmp_path / "a.npz", images, small_dataset[1])
    differences = compute_hamming_distances(load(path).bits, load(path, ink="light").bits)
    assert np.flatnonzero(differences).tolist() == [5]


@pytest.mark.slow
def test_output_is_independent_of_row_order_and_batch(tmp_path, mnist_arrays):
    rng = np.random.default_rng(0)
    background, foreground = rng.uniform(0, 255, (2, 900, 1, 1))
    images = np.uint8(
        (background + (foreground - background) * mnist_arrays[0][:900] / 255)
        * np.linspace(0.6, 1, 28)
    )
    order = rng.permutation(900)
    labels = mnist_arrays[1][:900]
    first, recipe = load_normalised(files.write_npz(tmp_path / "a.npz", images, labels))
    second, permuted_recipe = load_normalised(
        files.write_npz(tmp_path / "b.npz", images[order], labels[order])
    )
    assert recipe == permuted_recipe and recipe.inversion_mode == "likely"
    for original, permuted, single in zip(
        first, second, normalise_images(images[7:8], recipe), strict=True
    ):
        np.testing.assert_array_equal(original[order], permuted)
        np.testing.assert_array_equal(original[7:8], single)


def test_transpose_precedes_normalisation_for_mixed_shapes():
    images = [255 * render_glyph(letter)[: 72 - index] for index, letter in enumerate("ij?!")]
    transposed = normalise_images(
        [image.T for image in images], NormalisationParams(transpose=True)
    )
    for actual, expected in zip(
        transposed, normalise_images(images, NormalisationParams()), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("inversion_mode", ["never", "likely"])
def test_degenerate_shapes_stay_in_bounds_and_independent_of_batch(inversion_mode):
    rng = np.random.default_rng(0)
    shapes = [(1, 1), (1, 2), (2, 1), (2, 2), (1, 300), (300, 1), (3, 200), (7, 7), (14, 3)]
    images = [rng.choice([40, 200], shape) for shape in shapes]
    batch = normalise_images(images, NormalisationParams(ink="dark", inversion_mode=inversion_mode))
    assert (batch.boxes[:, :2] + batch.boxes[:, 2:4] <= shapes).all()
    for image, bits in zip(images, batch.bits, strict=True):
        np.testing.assert_array_equal(
            normalise_images(
                [image], NormalisationParams(ink="dark", inversion_mode=inversion_mode)
            ).bits[0],
            bits,
        )


@pytest.mark.parametrize(("top", "is_included"), [(10, True), (24, False)])
def test_border_mark_is_included_only_near_glyph(top, is_included):
    image = np.full((64, 64), 255)
    image[:5, 30:35] = image[top : top + 28, 30:35] = 0
    assert normalise_images([image]).boxes[0, 0] == (0 if is_included else top)


@pytest.mark.parametrize(
    "bezel", [np.s_[:5], np.s_[:, -8:], np.maximum(abs(GRID_Y - 0.5), abs(GRID_X - 0.5)) > 0.45]
)
@pytest.mark.parametrize(
    ("background", "foreground", "bezel_level"), [(42, 10, 230), (215, 250, 20)]
)
def test_bezel_is_excluded_from_background_estimate(bezel, background, foreground, bezel_level):
    def add_bezel(coverage):
        image = background + (foreground - background) * coverage
        image[bezel] = bezel_level
        return image

    assert_bits_match_clean(
        add_bezel,
        NormalisationParams(ink="dark" if foreground < background else "light"),
        max_median_distance=25,
    )


@pytest.mark.slow
def test_dark_displays_are_neither_solid_nor_blank(public_data):
    glyphs = load(public_data / "faults/seven-segment.zip")
    ink_fractions = np.unpackbits(glyphs.bits, axis=1).mean(axis=1)
    assert ink_fractions.max() < 0.8
    assert ink_fractions[glyphs.labels != "11"].min() > 0  # class 11 is the blank display


def test_template_determines_polarity_of_bold_tight_crops():
    rng = np.random.default_rng(0)
    coverages = [np.pad(crop_to_foreground(coverage), 2) for coverage in render_all_glyphs()]
    for letter in "OBDRNS":
        bold = Image.fromarray(np.uint8(255 * render_glyph(letter, FONT_NAMES[1]))).filter(
            ImageFilter.MaxFilter(3)
        )
        coverages.append(np.pad(crop_to_foreground(np.asarray(bold) / 255), 1))
    images = [
        np.uint8(120 + sign * 30 * coverage + rng.normal(0, 2, coverage.shape))
        for sign in (1, -1)
        for coverage in coverages
    ]
    is_dark = np.repeat([False, True], len(coverages))
    glyphs = load(images, False)
    assert (glyphs.packed.is_inverted ^ (glyphs.ink == "dark")).tolist() == is_dark.tolist()
    without_template = normalise_images(images, replace(glyphs.recipe, ink_template=()))
    assert (without_template.is_inverted != glyphs.packed.is_inverted).any()
