"""Read COCO, LabelMe, Label Studio and PaddleOCR annotations."""

import cmath
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry
from glyphscope.io.label_tables import parse_json
from glyphscope.io.readers.box_annotations import (
    Annotation,
    AnnotationFile,
    Box,
    CoordinateConvention,
    PageIndex,
    compute_bounds,
    convert_centre_box,
    convert_corner_box,
    parse_size,
    report_malformed,
)
from glyphscope.io.text_parsing import IMAGE_NAME_PATTERN, iter_numbered_lines

_OPEN_SHAPES = ("point", "points", "line", "linestrip")

JsonObject = dict[str, Any]
# In the OCR template, `text` is the transcription and `labels` is only the region type.
_LABEL_KEYS = "text", "rectanglelabels", "polygonlabels", "ellipselabels", "labels", "choices"
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")

_ILLEGIBLE_MARKER = "###"


def _parse_coco_box(record: dict[str, Any]) -> Box:
    if record.get("bbox") or not isinstance(record.get("segmentation"), list):
        x, y, width, height = map(float, record["bbox"])
        return convert_corner_box(x, y, width, height)
    values = [value for polygon in record["segmentation"] for value in polygon]
    return compute_bounds(zip(values[0::2], values[1::2], strict=True))


def _index_by_id(entry: Entry, data: Any, section: str, key: str) -> dict[str, dict[str, Any]]:
    records: dict[str, dict[str, Any]] = {}
    for record in data[section]:
        if records.setdefault(str(record["id"]), record)[key] != record[key]:
            raise InputError(
                f"{entry.name}: ids in `{section}` must be unique; got {record['id']} twice"
            )
    return records


def read_coco(entry: Entry, index: PageIndex) -> AnnotationFile:
    data = parse_json(entry.read_text(), entry.name)
    file = AnnotationFile(entry.name)
    with report_malformed(entry.name, "COCO"):
        categories = _index_by_id(entry, data, "categories", "name")
        images = _index_by_id(entry, data, "images", "file_name")
        names = [str(image["file_name"]) for image in images.values()]
        pages = index.resolve_names(entry.name, names)
        file.missing_pages = [name for name in names if name not in pages]
        for record in data["annotations"]:
            if (image := images.get(str(record["image_id"]))) is None:
                file.missing_pages.append(f"{entry.name}, image_id {record['image_id']}")
            elif (page := pages.get(str(image["file_name"]))) and not record.get("iscrowd"):
                if (category := categories.get(str(record["category_id"]))) is None:
                    raise ValueError(f"category_id {record['category_id']} is not in `categories`")
                size = parse_size(image.get("width"), image.get("height"))
                convention = CoordinateConvention(declared_size=size)
                label = str(category["name"])
                file.annotations.append(
                    Annotation(page, _parse_coco_box(record), label, convention)
                )
    return file


def _parse_shape(shape: dict[str, Any], page: str, convention: CoordinateConvention) -> Annotation:
    shape_type = shape.get("shape_type")
    box = compute_bounds(shape["points"])
    if shape_type == "circle":
        (x, y), perimeter_point = shape["points"]
        diameter = 2 * math.dist((x, y), perimeter_point)
        box = convert_centre_box(x, y, diameter, diameter)
    elif shape_type == "mask":  # its corners are inclusive pixel indices
        box = box[0], box[1], box[2] + 1, box[3] + 1
    reason = f"a {shape_type} encloses no area" if shape_type in _OPEN_SHAPES else ""
    return Annotation(page, box, str(shape["label"]), convention, skip_reason=reason)


def _parse_shapes(data: dict[str, Any], page: str) -> list[Annotation]:
    """Return one annotation per instance, merging shapes with equal `label` and `group_id`."""
    convention = CoordinateConvention(
        declared_size=parse_size(data.get("imageWidth"), data.get("imageHeight"))
    )
    instances: dict[object, Annotation] = {}
    for shape_index, shape in enumerate(data["shapes"]):
        record = _parse_shape(shape, page, convention)
        is_grouped = shape.get("group_id") is not None and shape.get("shape_type") != "rectangle"
        key = (record.label, shape["group_id"], record.skip_reason) if is_grouped else shape_index
        other_box = instances.get(key, record).box
        corners = [record.box[:2], record.box[2:], other_box[:2], other_box[2:]]
        instances[key] = record._replace(box=compute_bounds(corners))
    return list(instances.values())


def read_labelme(entries: list[Entry], index: PageIndex) -> Iterator[AnnotationFile]:
    pairs = index.pair_files(entries)
    for entry in entries:
        data = parse_json(entry.read_text(), entry.name)
        with report_malformed(entry.name, "LabelMe"):
            # `imagePath` is stale if the page and its annotation file were renamed together.
            path = data.get("imagePath") or ""
            pages = pairs[entry.name] or index.resolve_relative_path(entry.name, path)
            annotations = [record for page in pages for record in _parse_shapes(data, page)]
        yield AnnotationFile(entry.name, annotations, [] if pages else [entry.name])


def _get_image_path(task: JsonObject, base_names: set[str]) -> str:
    values = [value for value in task.get("data", task).values() if isinstance(value, str)]
    if (image_url := next(filter(IMAGE_NAME_PATTERN.search, values), None)) is None:
        raise ValueError(f"task {task.get('id')} names no image file")
    url = urlsplit(image_url)
    path = parse_qs(url.query).get("d", [unquote(url.path)])[0]  # `d` is a local storage path
    if "/upload/" not in path:
        return path
    base_name = posixpath.basename(path)
    return base_name if base_name in base_names else _UPLOAD_PREFIX.sub("", base_name)


def _get_submissions(task: JsonObject) -> list[JsonObject]:
    """Return the annotations that were not cancelled, with the preferred one last."""
    submissions = task.get("annotations") or task.get("completions") or []
    return sorted(
        (submission for submission in submissions if not submission.get("was_cancelled")),
        key=lambda item: (bool(item.get("ground_truth")), item.get("updated_at") or ""),
    )


def _get_regions(task: JsonObject) -> list[JsonObject]:
    """Merge the results that describe one region, such as its rectangle and its text."""
    regions: dict[object, JsonObject] = defaultdict(dict)
    if "data" in task:
        for submission in _get_submissions(task)[-1:]:
            for result_index, result in enumerate(submission["result"]):
                regions[result.get("id", result_index)] |= result | result.get("value", {})
    else:  # JSON-MIN has a list for each control, in the order of the regions
        for key, values in task.items():
            for result_index, value in enumerate(values if isinstance(values, list) else [values]):
                if isinstance(value, dict):
                    regions[result_index] |= value
                elif key == "transcription":
                    regions[result_index]["text"] = value if isinstance(value, list) else [value]
    return [region for region in regions.values() if "x" in region or "points" in region]


def _parse_region_box(region: JsonObject) -> Box:
    """Return the bounds of `region` as page fractions.

    Its rotation is clockwise about (x, y), in pixel coordinates.
    """
    if "points" in region:
        return compute_bounds((x / 100, y / 100) for x, y in region["points"])
    x = region["x"] / 100
    y = region["y"] / 100
    angle = math.radians(region.get("rotation") or 0)
    aspect = region["original_width"] / region["original_height"] if angle else 1
    if "radiusX" in region:
        radius_x = region["radiusX"] / 100 * aspect
        radius_y = region["radiusY"] / 100
        half_width = math.hypot(radius_x * math.cos(angle), radius_y * math.sin(angle)) / aspect
        half_height = math.hypot(radius_x * math.sin(angle), radius_y * math.cos(angle))
        return convert_centre_box(x, y, 2 * half_width, 2 * half_height)
    width = region["width"] / 100 * aspect
    height = region.get("height", 0) / 100
    rotation = cmath.rect(1, angle)
    offsets = [complex(dx, dy) * rotation for dx in (0, width) for dy in (0, height)]
    return compute_bounds((x + offset.real / aspect, y + offset.imag) for offset in offsets)


def _parse_region(region: JsonObject, page: str) -> Annotation:
    labels = next(filter(None, map(region.get, _LABEL_KEYS)), [""])
    size = parse_size(region.get("original_width"), region.get("original_height"))
    convention = CoordinateConvention(is_normalised=True, declared_size=size)
    reason = f"the region has {len(labels)} labels" if len(labels) > 1 else ""
    return Annotation(
        page, _parse_region_box(region), str(labels[0]), convention, skip_reason=reason
    )


def read_label_studio(entry: Entry, index: PageIndex) -> list[AnnotationFile]:
    """Return one AnnotationFile per task, so that two tasks on the same page are compared."""
    data = parse_json(entry.read_text(), entry.name)
    base_names = set(map(posixpath.basename, index.entries))
    files = []
    with report_malformed(entry.name, "Label Studio"):
        tasks = list(filter(_get_regions, data if isinstance(data, list) else [data]))
        paths = [_get_image_path(task, base_names) for task in tasks]
        pages = index.resolve_names(entry.name, paths)
        for task, path in zip(tasks, paths, strict=True):
            regions = _get_regions(task)
            file = AnnotationFile(entry.name, has_transcriptions="text" in regions[0])
            if path in pages:
                file.annotations = [_parse_region(region, pages[path]) for region in regions]
            else:
                file.missing_pages.append(path)
            if len(_get_submissions(task)) > 1:
                file.warnings.append(
                    f"{entry.name}: where a task has several annotations, only the ground truth, "
                    "or else the latest, was read."
                )
            files.append(file)
    return files


def read_paddleocr(entry: Entry, index: PageIndex) -> AnnotationFile:
    rows = [
        (line_number, *line.partition("\t")[::2])
        for line_number, line in iter_numbered_lines(entry)
    ]
    pages = index.resolve_names(entry.name, (name.strip() for _, name, _ in rows))
    file = AnnotationFile(entry.name, has_transcriptions=True)
    for line_number, name, regions in rows:
        if not (page := pages.get(name.strip())):
            file.missing_pages.append(name)
            continue
        location = f"{entry.name}, line {line_number}"
        with report_malformed(location, "PaddleOCR"):
            for region in parse_json(regions, location):
                label = str(region["transcription"])
                reason = f"marked as illegible ({label})" if label == _ILLEGIBLE_MARKER else ""
                box = compute_bounds(region["points"])
                file.annotations.append(Annotation(page, box, label, skip_reason=reason))
    return file
