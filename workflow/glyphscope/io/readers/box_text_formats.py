"""Read Tesseract, Pascal VOC, YOLO and CSV box annotations."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry
from glyphscope.io.label_tables import (
    RequestedColumns,
    TextTable,
    identify_label_columns,
    read_label_tables,
    require_label_column,
)
from glyphscope.io.names import ID_NAMES, LABEL_NAMES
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
from glyphscope.io.splits import parse_splits
from glyphscope.io.text_parsing import (
    IMAGE_NAME_PATTERN,
    find_column,
    is_yolo,
    iter_numbered_lines,
    read_text_head,
)

_TESSERACT_LINE = re.compile(r"(.+?) (-?\d+) (-?\d+) (-?\d+) (-?\d+)(?: (\d+))?\s*")
# Leptonica ignores EXIF.
_TESSERACT_CONVENTION = CoordinateConvention(is_bottom_up=True, applies_exif=False)

_VOC_CORNER_TAGS = ("xmin", "ymin"), ("xmax", "ymax")

YoloRow = tuple[str, str, list[float]]  # location for messages, class id, remaining fields
_YOLO_CONVENTION = CoordinateConvention(is_normalised=True)
_SAMPLE_FILE_COUNT = 50  # enough for a majority, without opening every transcription
_MAX_YOLO_COORDINATE = 2  # fraction of the page; larger values are pixels or percentages

_MAX_COLUMN_COUNT = 24  # a wider table can hold pixels, with names such as x1 and y1
_MAX_NORMALISED_COORDINATE = 1.5  # fraction of the page; heuristic that allows for overhang
_PAGE_NAMES = [name for name in (*ID_NAMES, "page") if name not in ("id", "name")]
_OTHER_LABEL_NAMES = ["class_name", "label_name", "category_name", "text", "transcription"]
_HEADERLESS_COLUMNS = ["path", "xmin", "ymin", "xmax", "ymax", "label"]  # as in keras-retinanet
_HEADERLESS_ROW = re.compile(
    rf"[^,]*{IMAGE_NAME_PATTERN.pattern}(,[\d.]*){{4}},[^,]*$", re.IGNORECASE
)


def _parse_tesseract_boxes(entry: Entry, page: str) -> list[Annotation]:
    annotations = []
    for line_number, line in iter_numbered_lines(entry) if entry.size else ():
        if not (match := _TESSERACT_LINE.fullmatch(line)) or line.startswith("WordStr"):
            raise InputError(
                f"{entry.name}, line {line_number}: expected `GLYPH LEFT BOTTOM RIGHT TOP PAGE`; "
                f"got {line[:40]!r}"
            )
        if match[1].strip():  # spaces and line ends have boxes too
            box = compute_bounds([match.group(2, 3), match.group(4, 5)])
            frame = int(match[6] or 0)
            annotations.append(Annotation(page, box, match[1], _TESSERACT_CONVENTION, frame=frame))
    distinct_count = len({(annotation.box, annotation.frame) for annotation in annotations})
    if 0 < 2 * distinct_count <= len(annotations):
        raise InputError(
            f"{entry.name}: expected one box per glyph; got {distinct_count} distinct boxes for "
            f"{len(annotations)} glyphs, so they are around lines of text"
        )
    return annotations


def read_tesseract(entries: list[Entry], index: PageIndex) -> Iterator[AnnotationFile]:
    files = [entry for entry in entries if entry.suffix == ".box"]
    pairs = index.pair_files(files)
    for entry in files:
        pages = pairs[entry.name]
        annotations = [
            annotation for page in pages for annotation in _parse_tesseract_boxes(entry, page)
        ]
        yield AnnotationFile(entry.name, annotations, [] if pages else [entry.name])


def _parse_xml_root(entry: Entry) -> ElementTree.Element:
    data = entry.read_bytes().lstrip()
    declares_encoding = re.match(rb"<\?xml[^>]*encoding|\xff\xfe|\xfe\xff", data)
    return ElementTree.fromstring(data if declares_encoding else entry.read_text().lstrip())


def _parse_voc_objects(root: ElementTree.Element, page: str) -> Iterator[Annotation]:
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    for element in root.findall("object"):
        corners = [
            [element.findtext(f"bndbox/{tag}", "") for tag in tags] for tags in _VOC_CORNER_TAGS
        ]
        name = element.findtext("name", "")
        convention = CoordinateConvention(is_one_based=True, declared_size=size)
        yield Annotation(page, compute_bounds(corners), name.strip() or name, convention)


def read_voc(entries: list[Entry], index: PageIndex) -> list[AnnotationFile]:
    candidates = [entry for entry in entries if entry.suffix == ".xml"]
    pairs = index.pair_files(candidates)
    files = []
    for entry in candidates:
        if not pairs[entry.name] and b"<bndbox" not in entry.read_bytes():
            continue
        with report_malformed(entry.name, "Pascal VOC"):
            root = _parse_xml_root(entry)
            file_name = root.findtext("filename", "").strip()
            pages = pairs[entry.name] or index.resolve_relative_path(entry.name, file_name)
            annotations = [record for page in pages for record in _parse_voc_objects(root, page)]
        if annotations or root.tag == "annotation":
            files.append(AnnotationFile(entry.name, annotations, [] if pages else [entry.name]))
    # A one-based tool never writes 0, so a 0 identifies a zero-based one.
    if any(0 in record.box[:2] for file in files for record in file.annotations):
        for file in files:
            file.annotations = [
                record._replace(convention=record.convention._replace(is_one_based=False))
                for record in file.annotations
            ]
    return files


class YoloConfig(NamedTuple):
    name: str
    class_names: dict[str, str]  # by class id
    settings: dict[str, Any]  # empty for a list of names


def read_yolo_configs(entries: list[Entry]) -> Iterator[YoloConfig]:
    for entry in entries:
        settings: Any = {}
        names: Any = None
        if entry.suffix in (".yaml", ".yml"):
            try:  # BaseLoader keeps scalars as strings, which preserves the classes `007` and `no`
                settings = yaml.load(entry.read_text(), yaml.BaseLoader)
            except yaml.YAMLError:
                raise InputError(f"{entry.name}: not valid YAML") from None
            if not isinstance(settings, dict):
                continue
            names = settings.get("names")
        elif entry.suffix in (".names", ".labels") or entry.name.split("/")[-1] == "classes.txt":
            names = [line.strip() or line for line in entry.read_text().rstrip("\r\n").splitlines()]
        if names and isinstance(names, list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            yield YoloConfig(entry.name, {str(key): str(name) for key, name in pairs}, settings)
        elif "nc" in settings:
            yield YoloConfig(entry.name, {}, settings)


def select_yolo_configs(configs: list[YoloConfig], label_file: str, page: str) -> list[YoloConfig]:
    """Return the `configs` that apply to `label_file`; they must agree on each class that it uses.

    These are the YAML file in the nearest ancestor directory of `label_file` or `page`, and any
    nearer list of names.
    """

    def get_depth(config: YoloConfig) -> int:
        prefix = posixpath.join(posixpath.dirname(config.name), "")
        is_ancestor = label_file.startswith(prefix) or page.startswith(prefix)
        return prefix.count("/") if is_ancestor else -1

    def select_nearest(candidates: list[YoloConfig]) -> list[YoloConfig]:
        depth = max(map(get_depth, candidates), default=0)
        return [config for config in candidates if get_depth(config) == depth]

    yaml_files = select_nearest([config for config in configs if config.settings])
    yaml_files = [
        config for config in yaml_files if config.name.split("/")[-1] == "data.yaml"
    ] or yaml_files
    name_lists = select_nearest([config for config in configs if not config.settings])
    if not name_lists or not any(config.class_names for config in yaml_files):
        return yaml_files + name_lists
    if get_depth(name_lists[0]) <= get_depth(yaml_files[0]):
        return yaml_files
    return name_lists if get_depth(yaml_files[0]) < 0 else yaml_files + name_lists


def get_class_name(configs: list[YoloConfig], class_id: str, location: str) -> str:
    names = {
        config.class_names.get(class_id): config.name for config in configs if config.class_names
    }
    if len(names) > 1:
        conflict = " and ".join(f"{name!r} in {file}" for name, file in list(names.items())[:2])
        raise InputError(f"{location}: class {class_id} is {conflict}; remove or correct one")
    if None in names:
        raise InputError(f"{location}: class {class_id} has no name in {names[None]}")
    return next(iter(names), None) or class_id


def _parse_yolo_rows(entry: Entry) -> Iterator[YoloRow]:
    for line_number, line in iter_numbered_lines(entry) if entry.size else ():
        location = f"{entry.name}, line {line_number}"
        with report_malformed(location, "YOLO"):
            class_id, *values = map(float, line.split())
            if len(values) < 4 or not class_id.is_integer() or class_id < 0:
                raise ValueError("expected `CLASS X Y WIDTH HEIGHT` with an integer CLASS >= 0")
        yield location, str(int(class_id)), values


def _has_visibility_flags(values: list[float]) -> bool:
    """Return True if `values` are a box followed by (x, y, visibility) triples."""
    return len(values) >= 7 and len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2}


def _parse_yolo_box(values: list[float], has_keypoints: bool, location: str) -> Box:
    if values[-1] >= _MAX_YOLO_COORDINATE and values[-1].is_integer() and len(values) > 4:
        values = values[:-1]  # a track id
    is_polygon = len(values) >= 6 and not has_keypoints
    # An unpaired value after a polygon or an oriented box is a confidence.
    coordinates = values[: len(values) // 2 * 2] if is_polygon else values[:4]
    if not all(abs(value) < _MAX_YOLO_COORDINATE for value in coordinates):
        raise InputError(
            f"{location}: YOLO coordinates are fractions of the page's size, from 0 to 1; "
            f"got {max(coordinates, key=abs):g}"
        )
    if is_polygon:
        return compute_bounds(zip(coordinates[0::2], coordinates[1::2], strict=True))
    return convert_centre_box(*coordinates)


def _convert_yolo_rows(
    rows: list[YoloRow], page: str, configs: list[YoloConfig], has_keypoints: bool
) -> Iterator[Annotation]:
    has_keypoints = has_keypoints or any("kpt_shape" in config.settings for config in configs)
    seen_boxes = set()
    for location, class_id, values in rows:
        box = _parse_yolo_box(values, has_keypoints, location)
        label = get_class_name(configs, class_id, location)
        reason = "repeats an earlier line" if (class_id, box) in seen_boxes else ""
        seen_boxes.add((class_id, box))
        yield Annotation(page, box, label, _YOLO_CONVENTION, skip_reason=reason)


def _is_mostly_yolo(files: list[Entry]) -> bool:
    files = [file for file in files if file.size]
    sample = list(filter(read_text_head, files[:: len(files) // _SAMPLE_FILE_COUNT + 1]))
    return 0 < len(sample) <= 2 * sum(map(is_yolo, sample))


def read_yolo(
    entries: list[Entry], index: PageIndex
) -> tuple[list[AnnotationFile], list[YoloConfig]]:
    text_entries = [entry for entry in entries if entry.suffix == ".txt"]
    pairs = index.pair_files(text_entries)
    paired_entries = [entry for entry in text_entries if pairs[entry.name]]
    if not _is_mostly_yolo(
        paired_entries or [entry for entry in text_entries if "labels" in entry.name.split("/")]
    ):
        return [], []
    configs = list(read_yolo_configs(entries))
    rows = {entry.name: list(_parse_yolo_rows(entry)) for entry in paired_entries}
    has_keypoints = all(_has_visibility_flags(row[2]) for file in rows.values() for row in file)
    files = []
    for name, file_rows in rows.items():
        file = AnnotationFile(name, background_pages=[] if file_rows else pairs[name])
        for page in pairs[name]:
            selected_configs = select_yolo_configs(configs, name, page)
            file.annotations += _convert_yolo_rows(file_rows, page, selected_configs, has_keypoints)
        files.append(file)
    unpaired_names = [
        entry.name for entry in text_entries if not pairs[entry.name] and is_yolo(entry)
    ]
    return files + [AnnotationFile(name, missing_pages=[name]) for name in unpaired_names], configs


class _BoxLayout(NamedTuple):
    names: list[str]
    convert: Callable[..., Box]


def _convert_corners(*values: float) -> Box:
    return compute_bounds([values[:2], values[2:]])


_BOX_LAYOUTS = [
    *(
        _BoxLayout(names.split(), _convert_corners)
        for names in ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom")
    ),
    *(
        _BoxLayout([*position.split(), *size.split()], convert)
        for convert, positions in (
            (convert_centre_box, ("xcenter ycenter", "centerx centery", "cx cy")),
            (convert_corner_box, ("x y", "left top", "xmin ymin")),
        )
        for position in positions
        for size in ("w h", "width height")
    ),
]


def _normalise_box_header(header: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\W_]", "", name.casefold()) for name in header]
    if any(re.fullmatch("b?box(w|width)", name) for name in names):  # `width` is the page width
        names = [f"image{name}" if name in ("width", "height") else name for name in names]
    return [re.sub("^b?box", "", name) for name in names]


def _find_box_layout(header: Sequence[str]) -> _BoxLayout | None:
    names = set(_normalise_box_header(header))
    return next((layout for layout in _BOX_LAYOUTS if names.issuperset(layout.names)), None)


def is_box_table(entry: Entry) -> bool:
    if entry.suffix not in (".csv", ".tsv"):
        return False
    line = read_text_head(entry).partition("\n")[0].strip()
    header = re.split("[,;\t|]", line)
    has_layout = len(header) <= _MAX_COLUMN_COUNT and _find_box_layout(header)
    return bool(has_layout or _HEADERLESS_ROW.match(line))


def _find_page_column(table: TextTable) -> int | None:
    columns = [
        column_index
        for column_index, cells in enumerate(table.columns)
        if IMAGE_NAME_PATTERN.search(cells[0])
    ]
    if len(columns) == 1:
        return columns[0]
    named_column = find_column(table.header, None, _PAGE_NAMES, table.name)
    return columns[0] if columns and named_column not in columns else named_column


def _read_text_columns(
    table: TextTable, excluded_columns: set[int], requested_columns: RequestedColumns
) -> dict[str, list[str]]:
    """Return the "label", "group" and "part" columns of `table` outside `excluded_columns`."""
    retained_columns = [
        column_index
        for column_index in range(len(table.header))
        if column_index not in excluded_columns
    ]
    table = table._replace(
        header=[table.header[column_index] for column_index in retained_columns],
        columns=[table.columns[column_index] for column_index in retained_columns],
    )
    column = find_column(
        table.header, requested_columns.label, LABEL_NAMES + _OTHER_LABEL_NAMES, table.name
    )
    if column is not None:
        requested_columns = requested_columns._replace(label=table.header[column])
    columns = identify_label_columns(table, None, requested_columns)
    return require_label_column(table, columns, "") if columns.candidates else columns.identified


def _is_crop_table(annotations: list[Annotation], index: PageIndex) -> bool:
    """Return True if each row names an already cropped glyph, with its box on the original page."""
    if len({record.page for record in annotations}) < len(annotations):
        return False
    outside_count = 0
    for record in annotations:
        if size := index.read_size(record.page):
            width, height = record.convention.declared_size or size.oriented
            outside_count += record.box[2] > width + 1 or record.box[3] > height + 1
    return 2 * outside_count >= len(annotations)


def read_box_table(
    entry: Entry, index: PageIndex, requested_columns: RequestedColumns | None
) -> list[AnnotationFile]:
    """Return the annotations in `entry`, or [] if it does not describe boxes on the indexed pages.

    If `requested_columns` is None, read only the pages and boxes.
    """
    if not (tables := read_label_tables(entry)):
        return []
    table = tables[0]
    if not table.has_header and len(table.header) == len(_HEADERLESS_COLUMNS):
        table = table._replace(header=_HEADERLESS_COLUMNS, has_header=True)
    layout = _find_box_layout(table.header)
    if layout is None or (page_column := _find_page_column(table)) is None:
        return []
    paths = table.columns[page_column]
    if not (pages := index.resolve_names(entry.name, paths)):
        return []
    names = _normalise_box_header(table.header)
    box_columns = [names.index(name) for name in layout.names]
    size_columns = [
        names.index(name)
        for side in ("width", "height")
        for name in (f"image{side}", f"img{side}", side)
        if name in names and name not in layout.names
    ]
    boxes = {}
    for row, path in enumerate(paths):
        cells = [table.columns[column][row] for column in box_columns]
        if path in pages and any(cells):  # a row without coordinates lists a page without boxes
            with report_malformed(f"{entry.name}, data row {row + 1}", "as a box"):
                boxes[row] = layout.convert(*(float(cell.replace(",", ".")) for cell in cells))
    is_normalised = all(max(box) <= _MAX_NORMALISED_COORDINATE for box in boxes.values())
    annotations = []
    for row, box in boxes.items():
        sides = [table.columns[column][row] for column in size_columns]
        size = parse_size(*sides) if len(sides) == 2 else None
        convention = CoordinateConvention(is_normalised=is_normalised, declared_size=size)
        annotations.append(Annotation(pages[paths[row]], box, "", convention))
    if _is_crop_table(annotations, index):
        return []
    excluded_columns = {page_column, *box_columns, *size_columns}
    text_columns = (
        {}
        if requested_columns is None
        else _read_text_columns(table, excluded_columns, requested_columns)
    )
    labels, splits, groups = (
        text_columns.get(key, [""] * table.row_count) for key in ("label", "part", "group")
    )
    warnings: list[str] = []
    splits = parse_splits(splits, entry.name, warnings)
    annotations = [
        record._replace(label=labels[row], split=splits[row], group=groups[row])
        for row, record in zip(boxes, annotations, strict=True)
    ]
    missing_pages = [path for path in paths if path not in pages]
    return [AnnotationFile(entry.name, annotations, missing_pages, warnings=warnings)]
