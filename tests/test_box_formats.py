"""Each box format gives the exact pixels, labels and splits that its specification defines."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from glyphscope import InputError, load
from glyphscope.io.hashing import iterate_source_files
from glyphscope.io.readers import read_batches
from glyphscope.io.source import MISSING_PAGE, NO_BOXES, Source
from glyphscope.sections.overview.page import generate_skipped_problems as list_skipped_problems

PAGE = np.random.default_rng(0).integers(0, 256, (50, 100), np.uint8)
CROP = PAGE[10:30, 20:30]  # the box that every annotation below describes
CORNERS = [[20, 10], [30, 10], [30, 30], [20, 30]]
YOLO_LINE = "0 0.25 0.4 0.1 0.4"
YOLO_POLYGON = "0 0.2 0.2 0.3 0.2 0.3 0.6 0.2 0.6"
CLASS_NAME_FILES = {"classes.txt": "A\nB"}


def make_coco(*names, width=100, height=50, bbox=(20, 10, 10, 20), **fields):
    return {
        "categories": [{"id": 7, "name": "A"}],
        "images": [{"id": n, "file_name": n, "width": width, "height": height} for n in names],
        "annotations": [{"image_id": n, "category_id": 7, "bbox": bbox, **fields} for n in names],
    }


def make_voc(box=(21, 11, 30, 30), label="A", size=""):
    tags = ("xmin", "ymin", "xmax", "ymax")
    edges = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    element = f"<object><name>{label}</name><bndbox>{edges}</bndbox></object>"
    return f"<annotation>{size}{element}</annotation>"


def make_labelme(shape_type, *outlines, **fields):
    shapes = [
        {"label": "A", "shape_type": shape_type, "points": points, **fields} for points in outlines
    ]
    return {"imagePath": "..\\p.png", "imageWidth": 100, "imageHeight": 50, "shapes": shapes}


def make_paddleocr(*labels, name="p.png", points=CORNERS):
    return f"{name}\t{json.dumps([{'transcription': label, 'points': points} for label in labels])}"


def make_label_studio(*values, image="/data/upload/3/12345678-p.png"):
    size = {"original_width": 100, "original_height": 50}
    results = [{"id": "r", "value": value, **size} for value in values]
    cancelled = {"was_cancelled": True, "result": []}
    return [{"data": {"image": image}, "annotations": [{"result": results}, cancelled]}]


def write_files(directory, contents, is_windows=False):
    for name, content in contents.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
            continue
        text = content if isinstance(content, str) else json.dumps(content)
        if is_windows:
            text = "\ufeff" + f"{text}\n\n".replace("\n", " \r\n")
        path.write_bytes(text.encode())
    return directory


def read_crops(path):
    """Return (label, split, pixels) by id, and the source with its messages."""
    source = Source(path)
    crops = {
        crop_id: (label, split, pixels)
        for batch in read_batches(source)
        for crop_id, label, split, pixels in zip(
            batch.ids, batch.labels, batch.parts, batch.images, strict=True
        )
    }
    return crops, source


def assert_single_crop(path, expected=CROP, page="p.png"):
    crops, source = read_crops(path)
    assert {crop_id: crop[0] for crop_id, crop in crops.items()} == {f"{page}:0": "A"}
    np.testing.assert_array_equal(crops[f"{page}:0"][2], expected)
    return source


RECTANGLE = {"x": 20, "y": 20, "width": 10, "height": 40}
ROTATED = {"x": 30, "y": 20, "width": 20, "height": 20, "rotation": 90}
ELLIPSE = {"x": 25, "y": 40, "radiusX": 10, "radiusY": 10, "rotation": 90}
STUDIO_MIN = RECTANGLE | {"original_width": 100, "original_height": 50}
HALF_SIZE = "<size><width>50</width><height>25</height></size>"
ANNOTATIONS = {
    "yolo": CLASS_NAME_FILES | {"p.txt": YOLO_LINE},
    "yolo_floats": CLASS_NAME_FILES | {"p.txt": "0.0e+00 2.5e-01 4.0e-01 1.0e-01 4.0E-01"},
    "yolo_confidence": CLASS_NAME_FILES | {"p.txt": f"{YOLO_LINE} 0.9"},
    "yolo_track": CLASS_NAME_FILES | {"p.txt": f"{YOLO_LINE} 0.9 12"},
    "yolo_triangle": CLASS_NAME_FILES | {"p.txt": "0 0.2 0.2 0.3 0.2 0.25 0.6"},
    "yolo_oriented": CLASS_NAME_FILES | {"p.txt": YOLO_POLYGON},
    "yolo_oriented_confidence": CLASS_NAME_FILES | {"p.txt": f"{YOLO_POLYGON} 0.9"},
    "yolo_visibility": CLASS_NAME_FILES | {"p.txt": f"{YOLO_LINE} 0.2 0.3 2 0 0 0"},
    "yolo_keypoints": {
        "data.yaml": "names: {0: A}\nkpt_shape: [2, 2]",
        "labels/p.txt": f"{YOLO_LINE} 0.2 0.3 0.2 0.4",
    },
    "coco": {"c.json": make_coco("p.png")},
    "coco_resized": {"c.json": make_coco("p.png", width=200, height=25, bbox=(40, 5, 20, 10))},
    "coco_wrong_size": {"c.json": make_coco("p.png", width=10, height=10)},
    "coco_polygon": {
        "c.json": make_coco("p.png", bbox=[], segmentation=[[20, 10, 30, 30, 22, 15]])
    },
    "voc": {"p.xml": make_voc()},
    "voc_resized": {"xml/p.xml": make_voc((11, 6, 15, 15), size=HALF_SIZE)},
    "tesseract": {"p.box": "A 20 20 30 40 0"},
    "labelme_reversed": {"p.json": make_labelme("rectangle", [[30, 30], [20, 10]])},
    "labelme_pieces": {"j/x.json": make_labelme("polygon", CORNERS[:2], CORNERS[2:], group_id=1)},
    "paddleocr": {"Label.txt": make_paddleocr("A", name="parent/p.png")},
    "studio": {"s.json": make_label_studio(RECTANGLE | {"rectanglelabels": ["A"]})},
    "studio_rotated": {"s.json": make_label_studio(ROTATED | {"rectanglelabels": ["A"]})},
    "studio_ellipse": {"s.json": make_label_studio(ELLIPSE | {"ellipselabels": ["A"]})},
    "studio_ocr": {
        "s.json": make_label_studio(
            RECTANGLE, {"labels": ["Text"]}, {"text": ["A"]}, image="/data/local-files/?d=x%2Fp.png"
        )
    },
    "studio_min": {"s.json": [{"ocr": "p.png", "bbox": [STUDIO_MIN], "transcription": "A"}]},
    "csv": {"b.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\np.png,50,25,A,10,5,15,15"},
    "csv_corner": {"b.csv": "image;x;y;width;height;label\np.png;20,0;10;10;20;A"},
    "csv_center": {"b.csv": "file,class,x_center,y_center,w,h\np.png,A,0.25,0.4,0.1,0.4"},
    "csv_headerless": {"b.csv": "p.png,20,10,30,30,A"},
    "agreeing": CLASS_NAME_FILES | {"p.txt": YOLO_LINE, "p.xml": make_voc((20, 10, 30, 30))},
}


@pytest.mark.parametrize("is_windows", [False, True])
@pytest.mark.parametrize("case_name", ANNOTATIONS)
def test_format_gives_exact_crop(tmp_path, case_name, is_windows):
    write_files(tmp_path, {"p.png": PAGE} | ANNOTATIONS[case_name], is_windows)
    source = assert_single_crop(tmp_path)
    assert (source.skipped, source.ignored) == ([], [])


@pytest.mark.parametrize("case_name", ["coco", "paddleocr", "studio", "csv"])
def test_annotation_file_as_path_resolves_its_pages(tmp_path, case_name):
    ((name, content),) = ANNOTATIONS[case_name].items()
    write_files(tmp_path, {"img/p.png": PAGE, "img/q.png": PAGE, f"annotations/{name}": content})
    path = tmp_path / "annotations" / name
    assert assert_single_crop(path, page="img/p.png").skipped == []
    tracked = {Path(file) for _, file in iterate_source_files(path, "utf-8")}
    assert tracked == {path, tmp_path / "img/p.png"}


def test_data_yaml_as_path_is_rejected(tmp_path):
    write_files(tmp_path, {"p.png": PAGE} | ANNOTATIONS["yolo_keypoints"])
    with pytest.raises(InputError, match="data.yaml: give the directory"):
        load(tmp_path / "data.yaml")


def test_box_table_gives_punctuation_splits_and_groups(tmp_path):
    rows = ['p.png,20,10,30,30,",",val,w1', 'p.png,40,10,50,30,"""",other,w2']
    table = "\n".join(["file,x1,y1,x2,y2,class,split,writer", *rows])
    source = Source(write_files(tmp_path, {"p.png": PAGE, "b.csv": table}))
    (batch,) = read_batches(source)
    assert batch.labels == (",", '"')
    assert batch.parts == ("validation", "")
    assert batch.groups == ("w1", "w2")
    assert "'other'" in source.warnings[0]


def test_labelme_circle_is_cropped_to_its_bounds(tmp_path):
    write_files(tmp_path, {"p.png": PAGE, "p.json": make_labelme("circle", [[25, 20], [28, 24]])})
    assert_single_crop(tmp_path, PAGE[15:25, 20:30])


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (ANNOTATIONS["tesseract"], CROP),
        (ANNOTATIONS["coco"], CROP),
        ({"c.json": make_coco("p.png", width=50, height=100)}, np.rot90(PAGE, -1)[10:30, 20:30]),
        (ANNOTATIONS["yolo"], np.rot90(PAGE, -1)[20:60, 10:15]),
    ],
)
def test_exif_orientation_follows_format_convention(tmp_path, contents, expected):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PAGE).save(tmp_path / "p.png", exif=exif)
    assert_single_crop(write_files(tmp_path, contents), expected)


def test_yolo_class_names_are_resolved_per_directory(tmp_path):
    contents = {"a/classes.txt": "A\nB", "b/classes.txt": "B\nA"}
    for directory in "ab":
        contents |= {f"{directory}/p.png": PAGE, f"{directory}/p.txt": YOLO_LINE}
    crops, _ = read_crops(write_files(tmp_path, contents))
    assert [label for label, *_ in crops.values()] == ["A", "B"]
    with pytest.raises(InputError, match="class 0 is 'A' in data.yaml and 'B' in b/classes.txt"):
        read_crops(write_files(tmp_path, {"data.yaml": "names: [A, B]"}))


YOLO_PAIR = {"labels/a/p.txt": YOLO_LINE, "labels/b/q.txt": YOLO_LINE}
SPLIT_ROWS = "p.png,20,10,30,30,A,Training\nq.png,20,10,30,30,A,TEST"
SPLIT_DECLARATIONS = {
    "yaml_directories": YOLO_PAIR
    | {"data.yaml": "path: /content/set\ntrain: [images/a]\nval:\ntest: ../images/b/\nnames: [A]"},
    "yaml_lists": YOLO_PAIR
    | {"data.yaml": "train: 1.txt\ntest: 2.txt\nnames: [A]"}
    | {"1.txt": "./images/a/p.png", "2.txt": "C:\\set\\images\\b\\q.png"},
    "voc_image_sets": {"Annotations/p.xml": make_voc(), "Annotations/q.xml": make_voc()}
    | {"ImageSets/Main/train.txt": "p", "ImageSets/Main/test.txt": "q"},
    "coco_files": {"i_train2017.json": make_coco("p.png"), "i_test2017.json": make_coco("q.png")},
    "paddleocr_files": {
        "train.txt": make_paddleocr("A"),
        "test.txt": make_paddleocr("A", name="q.png"),
    },
    "column": {"b.csv": f"path,x1,y1,x2,y2,label,split\n{SPLIT_ROWS}"},
}


@pytest.mark.parametrize("case_name", SPLIT_DECLARATIONS)
def test_declared_splits_are_read(tmp_path, case_name):
    pages = {"images/a/p.png": PAGE, "images/b/q.png": PAGE}
    crops, source = read_crops(write_files(tmp_path, pages | SPLIT_DECLARATIONS[case_name]))
    assert [split for _, split, _ in crops.values()] == ["train", "test"]
    assert (source.skipped, source.ignored, source.warnings) == ([], [], [])


def test_page_in_two_splits_is_train_unless_boxes_are_disjoint(tmp_path):
    contents = {"p.png": PAGE, "train.json": make_coco("p.png"), "test.json": make_coco("p.png")}
    crops, source = read_crops(write_files(tmp_path, contents))
    assert [split for _, split, _ in crops.values()] == ["train"]
    assert "several splits" in source.warnings[0]
    write_files(tmp_path, {"test.json": make_coco("p.png", bbox=(60, 10, 10, 20))})
    assert [split for _, split, _ in read_crops(tmp_path)[0].values()] == ["test", "train"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            CLASS_NAME_FILES | {"p.txt": YOLO_LINE, "p.xml": make_voc(label="B")},
            "disagree.*'A' and 'B'",
        ),
        (
            CLASS_NAME_FILES | {"p.txt": YOLO_LINE, "p.xml": make_voc((41, 11, 50, 30))},
            "disagree on p.png",
        ),
        ({"p.txt": "0 25 20 10 20"}, "line 1: YOLO coordinates are fractions"),
        (CLASS_NAME_FILES | {"p.txt": "2 0.25 0.4 0.1 0.4"}, "class 2 has no name in classes.txt"),
        ({"p.xml": make_voc((200, 11, 230, 30))}, "1 of 1 boxes lie outside"),
        ({"p.png": np.full_like(PAGE, 250), "p.xml": make_voc()}, "1 of 1 boxes hold no ink"),
        ({"c.json": make_coco("p.png", width=50, height=100)}, "width and height are swapped"),
        ({"c.json": make_coco("p.png", bbox=["nan", 1, 2, 3])}, "not valid COCO"),
        ({"p.xml": make_voc((21, 11, 1e308, 30))}, "not valid Pascal VOC"),
        ({"gt.txt": make_paddleocr("word", points=[[0, 0], [80, 20]])}, "several characters"),
    ],
)
def test_inconsistent_annotations_are_rejected(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        load(write_files(tmp_path, {"p.png": PAGE} | contents))


def test_only_blank_box_warns_and_solid_box_does_not(tmp_path):
    page = np.full_like(PAGE, 255)
    page[10:30, 20:30] = 0
    write_files(tmp_path, {"p.png": page, "p.txt": f"{YOLO_LINE}\n1 0.75 0.4 0.1 0.4"})
    crops, source = read_crops(tmp_path)
    assert len(crops) == 2
    assert source.warnings[0].startswith("1 of 2 boxes hold no ink, such as p.png:1")


@pytest.mark.parametrize(
    "contents",
    [
        {"p.txt": f"{YOLO_LINE}\n{YOLO_LINE}\n1 0.75 0.4 0.1 0.4"},
        {"gt.txt": make_paddleocr("A", "###", "B")},
    ],
)
def test_skipped_box_keeps_its_index(tmp_path, contents):
    crops, source = read_crops(write_files(tmp_path, {"p.png": PAGE} | contents))
    assert list(crops) == ["p.png:0", "p.png:2"]
    assert [crop_id for crop_id, _ in source.skipped] == ["p.png:1"]


def test_missing_and_unannotated_pages_are_findings(tmp_path):
    contents = {f"images/{stem}.png": PAGE for stem in ("p", "background", "raw")}
    contents["labels/p.txt"] = "\n".join(f"{n % 2} 0.{n} 0.4 0.1 0.4" for n in range(1, 5))
    contents |= {"labels/background.txt": "", "labels/absent.txt": YOLO_LINE}
    with pytest.warns(UserWarning, match="skipped 2"):
        glyphs = load(write_files(tmp_path, contents))
    assert len(glyphs) == 4
    assert glyphs.skipped[:2] == [("labels/absent.txt", MISSING_PAGE), ("images/raw.png", NO_BOXES)]
    counts = {problem.id: problem.values["count"] for problem in list_skipped_problems(glyphs)}
    assert counts == {"missing_pages": 1, "unannotated_pages": 1}


def test_many_unannotated_images_are_glyphs_only_at_glyph_size(tmp_path):
    write_files(tmp_path, {"p.png": PAGE, "p.xml": make_voc(), "B/1.png": PAGE, "B/2.png": PAGE})
    assert "were not read: 2" in assert_single_crop(tmp_path).warnings[0]
    crops, _ = read_crops(write_files(tmp_path, {"B/1.png": CROP, "B/2.png": CROP}))
    assert set(crops) == {"p.png:0", "B/1.png", "B/2.png"}


def test_table_of_crop_origins_is_not_a_table_of_boxes(tmp_path):
    table = "file,label,x,y,w,h\n1.png,A,20,10,10,20\n2.png,B,60,10,10,20"
    write_files(tmp_path, {"1.png": CROP, "2.png": ~CROP, "labels.csv": table})
    for path in tmp_path, tmp_path / "labels.csv":
        glyphs = load(path)
        assert (list(glyphs.ids), list(glyphs.labels)) == (["1.png", "2.png"], ["A", "B"])
