"""Cropping of glyphs from a page by annotated bounding boxes."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from glyphscope.io.readers.decoding import Crop, EncodedImage, decode_files
from glyphscope.io.source import Source

PAGE = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)


def decode_crops(data, crops):
    source = Source(Path("pages"))
    (batch,) = decode_files([EncodedImage("page", data, "", "writer", "test", crops)], 1, source)
    return batch, dict(source.skipped)


def encode_page(image_format, **options):
    Image.fromarray(PAGE).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def test_boxes_are_clipped_to_page_bounds():
    crops = [
        Crop("second", "b", (25, -3, 39, 4), frame=1),
        Crop("first", "a", (1, 2, 6, 9)),
        Crop("outside", "c", (30, 0, 35, 20)),
        Crop("third", "d", (1, 2, 6, 9), frame=2),
    ]
    data = encode_page("TIFF", save_all=True, append_images=[Image.fromarray(~PAGE)])
    batch, skipped = decode_crops(data, crops)
    assert (batch.ids, batch.labels) == (("second", "first"), ("b", "a"))
    assert set(batch.groups) == {"writer"} and set(batch.parts) == {"test"}
    np.testing.assert_array_equal(batch.images[0], ~PAGE[:4, 25:])
    np.testing.assert_array_equal(batch.images[1], PAGE[2:9, 1:6])
    assert list(skipped) == ["outside", "third"]


def test_box_coordinates_follow_exif_orientation():
    exif = Image.Exif()
    exif[274] = 6  # Orientation: rotate 90 degrees clockwise
    crops = [Crop("upright", "a", (0, 0, 20, 30)), Crop("stored", "a", (0, 0, 30, 20), 0, False)]
    batch, _ = decode_crops(encode_page("PNG", exif=exif), crops)
    np.testing.assert_array_equal(batch.images[0], np.rot90(PAGE, -1))
    np.testing.assert_array_equal(batch.images[1], PAGE)


def test_each_box_of_a_corrupt_page_is_reported_as_skipped():
    crops = [Crop(name, "a", (0, 0, 5, 5)) for name in "xy"]
    batch, skipped = decode_crops(encode_page("PNG")[:200], crops)
    assert not batch.ids and list(skipped) == ["x", "y"] and "damaged" in skipped["x"]
