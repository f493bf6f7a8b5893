"""Cropping, resizing and border cleanup of scanned glyphs."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import files
from glyphscope import load, neighbors
from glyphscope.dataset import store
from glyphscope.io.presets import PRESETS
from glyphscope.preprocessing.resize import crop_and_resize


def binarise_image(image, fit="aspect", erase_borders=True):
    grey, boxes = crop_and_resize(image.ravel(), np.array([image.shape]), 32, fit, erase_borders)
    return grey[0] >= 128, boxes[0].tolist()


def get_foreground_box(image):
    left, top, right, bottom = Image.fromarray(image > 127).getbbox()
    return [top, left, bottom - top, right - left]


def test_stretch_matches_pillow(small_dataset):
    differences = []
    for image in small_dataset[0]:
        bits, (top, left, height, width) = binarise_image(image, "stretch")
        crop = Image.fromarray(image[top : top + height, left : left + width])
        differences.append(np.sum(bits != (np.array(crop.resize((32, 32), Image.BILINEAR)) >= 128)))
    assert np.mean(differences) < 4


@pytest.mark.parametrize("size", [8, 20, 32, 48, 64])
def test_resize_matches_pillow_across_widths_and_sizes(size):
    rng = np.random.default_rng(0)
    shapes = [(40, width) for width in (5, 63, 64, 65, 127, 128, 129, 200)] * 2
    images = [np.uint8(255 * (rng.random(shape) < 0.45)) for shape in shapes]
    pixels = np.concatenate([image.ravel() for image in images])
    grey, boxes = crop_and_resize(pixels, np.array(shapes), size, "stretch", False)
    for image, actual, box in zip(images, grey, boxes, strict=True):
        single_result = crop_and_resize(
            image.ravel(), np.array([image.shape]), size, "stretch", False
        )
        np.testing.assert_array_equal(actual, single_result[0][0])
        top, left, height, width = box
        crop = Image.fromarray(image[top : top + height, left : left + width])
        if max(height, width) <= size:  # downscaling applies a gain to thin strokes
            np.testing.assert_allclose(actual, crop.resize((size, size), Image.BILINEAR), atol=2)


@pytest.mark.parametrize("width", [1, 63, 64, 65, 128, 130])
def test_runs_span_vector_boundaries(width):
    image = np.zeros((9, width), np.uint8)
    image[4:6, width // 3 :] = 255
    assert binarise_image(image, erase_borders=False)[1] == get_foreground_box(image)


@pytest.mark.parametrize("max_in_memory_bytes", [0, 40_000])
def test_stored_and_in_memory_batches_yield_equal_bits(
    tmp_path, monkeypatch, small_dataset, max_in_memory_bytes
):
    images, labels = small_dataset
    np.savez(
        tmp_path / "a.npz",
        x_train=images[:50],
        y_train=labels[:50],
        x_test=images[50:],
        y_test=labels[50:],
    )
    expected = load(tmp_path / "a.npz").bits
    monkeypatch.setattr(store, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    np.testing.assert_array_equal(load(tmp_path / "a.npz").bits, expected)


def reduce_contrast(images, rng):
    return images * rng.uniform(0.15, 1, (len(images), 1, 1))


def add_impulse_noise(images, rng):
    images = images.copy()
    images[np.arange(len(images)), *rng.integers(images.shape[1], size=(2, len(images)))] = 255
    return images


def add_box_lines(images, rng):
    images = images.copy()
    for image in images[rng.integers(2) :: 2]:
        rotated = np.rot90(image, rng.integers(4))
        start = rng.integers(2)
        rotated[start : start + rng.integers(1, 3), rng.choice([0, 0, 10]) :] = 255
    return images


@pytest.mark.slow
@pytest.mark.parametrize(
    "corruptions",
    [
        [reduce_contrast],
        [add_impulse_noise],
        [add_box_lines],
        [reduce_contrast, add_impulse_noise, add_box_lines],
    ],
)
def test_scan_corruptions_change_error_by_under_ten_percent(
    tmp_path, mnist_arrays, mnist_glyphs, corruptions
):
    images = np.pad(mnist_arrays[0], ((0, 0), (2, 2), (2, 2)))
    rng = np.random.default_rng(0)
    for corrupt in corruptions:
        images = corrupt(images, rng)
    scans = load(files.write_npz(tmp_path / "scans.npz", np.uint8(255 - images), mnist_arrays[1]))
    clean_error = neighbors(mnist_glyphs.bits, mnist_glyphs.labels, 1).error.mean()
    assert neighbors(scans.bits, scans.labels, 1).error.mean() == pytest.approx(
        clean_error, rel=0.1
    )
    assert scans.bits.any(axis=1).all()


@pytest.mark.parametrize(
    "font", ["DejaVuSans.ttf", "DejaVuSerif-Bold.ttf", "STIXGeneralItalic.ttf"]
)
@pytest.mark.parametrize("size", [24, 90])
def test_bounding_box_includes_dots_and_isolated_strokes(font, size):
    for character in "ij:;!?.-|=ä÷%":
        image = Image.new("L", (2 * size, 2 * size))
        typeface = ImageFont.truetype(PRESETS["fonts"].path / font, size)
        ImageDraw.Draw(image).text((size // 2, size // 3), character, 255, typeface)
        np.testing.assert_allclose(
            binarise_image(np.array(image))[1],
            get_foreground_box(np.array(image)),
            atol=2,
            err_msg=character,
        )


def test_one_pixel_stroke_is_preserved_by_downscaling():
    image = Image.new("L", (400, 400))
    ImageDraw.Draw(image).ellipse((60, 60, 340, 340), outline=255)
    bits, _ = binarise_image(np.array(image))
    assert bits.any(axis=0).all() and bits.any(axis=1).all() and bits.mean() < 0.25


def test_fit_modes_preserve_dash_orientation_and_background():
    dash = np.zeros((40, 40), np.uint8)
    dash[18:22, 10:30] = 255
    assert (binarise_image(dash)[0] != binarise_image(dash.T.copy())[0]).any()
    assert 0.1 < binarise_image(dash, "stretch")[0].mean() < 0.2  # not a filled square
    assert binarise_image(dash, "frame")[0].mean() == pytest.approx(dash.mean() / 255, abs=0.02)


def test_blank_solid_and_border_line_images_are_preserved():
    assert not binarise_image(np.full((30, 30), 60, np.uint8))[0].any()
    assert binarise_image(np.full((30, 30), 255, np.uint8))[0].all()
    underline = np.zeros((30, 30), np.uint8)
    underline[28:] = 255
    assert binarise_image(underline)[1] == [28, 0, 2, 30]


def test_tight_crops_preserve_stems_and_polarity(tmp_path):
    images = np.zeros((30, 28, 28), np.uint8)
    images[:, :, :2] = images[:, :2] = images[:, 13:15] = 255  # an F
    images[0] = 255
    images[0, 5:7, 5:7] = 0  # so bold that per-image polarity detection would invert it
    pixels = np.unpackbits(
        load(files.write_npz(tmp_path / "f.npz", images, np.arange(30) % 2)).bits
    )
    pixels = pixels.reshape(30, 32, 32)
    assert pixels[1, :, 0].all() and pixels[0].mean() > 0.9


def test_binary_images_at_output_size_are_unchanged_only_with_frame_fit(tmp_path, small_dataset):
    pixels = np.pad(small_dataset[0], ((0, 0), (2, 2), (2, 2))) > 127
    pixels[::7, 0] = pixels[::5, 12:18, -2:] = True  # resembles box lines and border fragments
    path = files.write_npz(tmp_path / "a.npz", pixels, small_dataset[1])
    bits = np.packbits(pixels.reshape(120, -1), axis=1)
    np.testing.assert_array_equal(load(path, fit="frame").bits, bits)
    np.testing.assert_array_equal(load(path, fit="frame", ink="dark").bits, ~bits)
    assert (load(path).bits != bits).any(axis=1).all()
