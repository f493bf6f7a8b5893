"""Glyphs cropped from annotated pages equal the same glyphs loaded individually."""

import json

import numpy as np
import pytest
from PIL import Image

import files
from glyphscope import InputError, load

PAGE_WIDTH = 28 * 20
PAGE_HEIGHT = 28 * 3 + 9


@pytest.fixture
def pages(small_dataset):
    """Two page images of 60 digits each, and (page index, label, left, top) of each digit."""
    page_images = np.zeros((2, PAGE_HEIGHT, PAGE_WIDTH), np.uint8)
    boxes = []
    for row, (image, label) in enumerate(zip(*small_dataset, strict=True)):
        page = row // 60
        top = row % 60 // 20 * 28
        left = row % 20 * 28
        page_images[page, top : top + 28, left : left + 28] = image
        boxes.append((page, label, left, top))
    return 255 - page_images, boxes


@pytest.mark.slow
def test_tesseract_boxes_crop_multi_page_tiff(tmp_path, pages, assert_loads_small_dataset):
    first, second = map(Image.fromarray, pages[0])
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    lines = [
        f"{label} {left} {PAGE_HEIGHT - top - 28} {left + 28} {PAGE_HEIGHT - top} {box_page}"
        for box_page, label, left, top in pages[1]
    ]
    files.write_lines(tmp_path / "a.box", ["\t 0 0 1 1 0", *lines])
    for source in tmp_path, tmp_path / "a.tif", tmp_path / "a.box":
        assert assert_loads_small_dataset(source).skipped == []
    files.write_lines(tmp_path / "a.box", [f"{label} 0 0 99 28 0" for label in range(9)])
    with pytest.raises(InputError, match="around lines of text"):
        load(tmp_path)


def test_yolo_crops_equal_source_glyphs(tmp_path, pages, assert_loads_small_dataset):
    files.write_images(tmp_path, pages[0], ["images/train/0.png", "images/train/1.png"])
    (tmp_path / "labels/train").mkdir(parents=True)
    for page in 0, 1:
        lines = [
            f"{9 - label} {(left + 14) / PAGE_WIDTH:.6f} {(top + 14) / PAGE_HEIGHT:.6f} "
            f"{28 / PAGE_WIDTH} {28 / PAGE_HEIGHT}"
            for box_page, label, left, top in pages[1]
            if box_page == page
        ]
        files.write_lines(tmp_path / f"labels/train/{page}.txt", lines)
    (tmp_path / "data.yaml").write_text("names: [9, 8, 7, 6, 5, 4, 3, 2, 1, 0]")
    assert assert_loads_small_dataset(tmp_path).skipped == []


def test_coco_crops_equal_source_glyphs(tmp_path, pages, assert_loads_small_dataset):
    files.write_images(tmp_path, [*pages[0], pages[0][0]], [f"pages/{n}.png" for n in range(3)])
    coco = {
        "images": [{"id": 50 + page, "file_name": f"{page}.png"} for page in range(3)],
        "categories": [{"id": digit + 1, "name": str(digit)} for digit in range(10)],
        "annotations": [
            {"image_id": 50 + page, "category_id": int(label) + 1, "bbox": [left, top, 28.0, 28.0]}
            for page, label, left, top in pages[1]
        ],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    with pytest.warns(UserWarning, match="pages/2.png .a page with no boxes"):
        assert_loads_small_dataset(tmp_path)
    with pytest.raises(InputError, match="specify the directory that contains both"):
        load(tmp_path / "pages", tmp_path / "boxes.json")


def test_pascal_voc_crops_equal_source_glyphs(tmp_path, pages, assert_loads_small_dataset):
    files.write_images(tmp_path, pages[0], ["0.png", "1.png"])
    for page in 0, 1:
        objects = [
            f"<object><name>{label}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
            f"<xmax>{left + 28}</xmax><ymax>{top + 28}</ymax></bndbox></object>"
            for box_page, label, left, top in pages[1]
            if box_page == page
        ]
        files.write_lines(tmp_path / f"{page}.xml", ["<annotation>", *objects, "</annotation>"])
    assert_loads_small_dataset(tmp_path)
