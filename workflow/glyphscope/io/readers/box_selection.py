"""Find, merge and validate the box annotations of a source, and select its pages."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, make_file_entry, walk_directory
from glyphscope.io.label_joining import normalise_path
from glyphscope.io.label_tables import RequestedColumns
from glyphscope.io.names import (
    ANNOTATION_FILE_SUFFIXES,
    SPLITS_BY_KEYWORD,
    infer_format,
    infer_split_from_id,
    parse_split_name,
)
from glyphscope.io.readers.box_annotations import (
    Annotation,
    AnnotationFile,
    PageIndex,
    Size,
    compute_crops,
    get_declared_size,
    get_page_stem,
)
from glyphscope.io.readers.box_json_formats import (
    read_coco,
    read_label_studio,
    read_labelme,
    read_paddleocr,
)
from glyphscope.io.readers.box_text_formats import (
    YoloConfig,
    is_box_table,
    read_box_table,
    read_tesseract,
    read_voc,
    read_yolo,
    read_yolo_configs,
)
from glyphscope.io.readers.decoding import Crop
from glyphscope.io.source import MISSING_PAGE, NO_BOXES, Batch, Source
from glyphscope.io.text_parsing import detect_json_format, is_paddleocr

_SPLIT_ORDER = "train", "validation", "test"

AnnotationVersion = tuple[str, list[Annotation]]  # a file's name, and its annotations of one page
# Heuristic tolerances: converters round coordinates, and may be zero-based or one-based.
_EDGE_TOLERANCE_PIXELS = 2
_EDGE_TOLERANCE_FRACTION = 0.1  # of the box's longer side

# Fraction of all boxes. If most are invalid, the coordinate system is wrong, not individual boxes.
_MAX_INVALID_FRACTION = 0.5
_MIN_WORD_ASPECT = 1.5  # width / height; ligatures and conjuncts are usually narrower
_COORDINATE_HINT = "the coordinates may refer to another size, orientation or convention"
_OUTSIDE_PAGE_REASON = "its box lies outside the page"

_SIZE_SAMPLE_COUNT = 25  # images; enough for a median

_ANNOTATION_DIRECTORY = re.compile(r"ann(o|ot|otation)?s?|labels?", re.IGNORECASE)


@dataclass
class SplitLists:
    by_page: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    used_files: set[str] = field(default_factory=set)
    unresolved: list[str] = field(default_factory=list)  # `data.yaml` entries that match nothing

    def add_pages(self, pages: list[str], split: str) -> None:
        for page in pages:
            self.by_page[page].add(split)


def get_file_split(name: str) -> str:
    """Return the split in a file's base name, as in `instances_val2017.json`."""
    return parse_split_name(posixpath.basename(name))


def choose_split(splits: set[str], page: str) -> str:
    """Return one of the `splits` declared for `page`, preferring "train" to prevent leakage."""
    if "train" not in splits and infer_split_from_id(page) in splits:
        return infer_split_from_id(page)
    return next((split for split in _SPLIT_ORDER if split in splits), min(splits, default=""))


def _read_page_list(entry: Entry, index: PageIndex) -> list[str]:
    names = [line.strip() for line in entry.read_text().splitlines()]
    return list(index.resolve_names(entry.name, names).values())


def _list_candidate_paths(config: YoloConfig, value: str) -> Iterator[str]:
    """Yield `value` with successive leading directories removed: they may not exist here."""
    root = normalise_path(str(config.settings.get("path", "")))
    components = posixpath.join(root, normalise_path(value)).rstrip("/").split("/")
    for start, component in enumerate(components):
        for directory in posixpath.dirname(config.name), "":
            yield posixpath.normpath(posixpath.join(directory, *components[start:]))
        # Removing a split's directory could match a directory of another split.
        if component.lower() in SPLITS_BY_KEYWORD:
            return


def _add_yaml_entry(
    split_lists: SplitLists,
    paths: Iterator[str],
    split: str,
    text_entries: dict[str, Entry],
    index: PageIndex,
) -> bool:
    """Add the pages of the first of `paths` that has any to `split`, and return whether one did."""
    for path in paths:
        if path in text_entries:
            split_lists.used_files.add(path)
            pages = _read_page_list(text_entries[path], index)
        else:
            pages = [page for page in index.entries if path == "." or page.startswith(f"{path}/")]
        if pages:
            split_lists.add_pages(pages, split)
            return True
    return False


def read_split_lists(
    entries: list[Entry], configs: list[YoloConfig], index: PageIndex
) -> SplitLists:
    """Return the splits declared in `configs`, or else in the page lists among `entries`."""
    split_lists = SplitLists()
    text_entries = {entry.name: entry for entry in entries if entry.suffix == ".txt"}
    main_directories = {config.name.removesuffix("data.yaml") for config in configs}
    for config in configs:
        directory = posixpath.join(posixpath.dirname(config.name), "")
        if directory in main_directories and config.name != f"{directory}data.yaml":
            continue
        for key in filter(SPLITS_BY_KEYWORD.__contains__, config.settings):
            values = config.settings[key]
            for value in map(str, values if isinstance(values, list) else [values]):
                if value in ("", "null", "~"):
                    continue
                paths = _list_candidate_paths(config, value)
                if not _add_yaml_entry(
                    split_lists, paths, SPLITS_BY_KEYWORD[key], text_entries, index
                ):
                    split_lists.unresolved.append(f"`{key}: {value}` in {config.name}")
    if not split_lists.by_page:  # Darknet's train.txt, or VOC's ImageSets
        main_lists = [name for name in text_entries if "ImageSets/Main/" in name]
        for name in main_lists or text_entries:
            if (split := get_file_split(name)) and (
                pages := _read_page_list(text_entries[name], index)
            ):
                split_lists.add_pages(pages, split)
                split_lists.used_files.add(name)
    return split_lists


def _is_same_box(first: Crop, second: Crop) -> bool:
    left, top, right, bottom = first.box
    side = max(right - left, bottom - top)
    tolerance = max(_EDGE_TOLERANCE_PIXELS, _EDGE_TOLERANCE_FRACTION * side)
    is_close = all(
        abs(first_value - second_value) <= tolerance
        for first_value, second_value in zip(first.box, second.box, strict=True)
    )
    return is_close and first.frame == second.frame


def _list_distinct_crops(annotations: list[Annotation], index: PageIndex) -> list[Crop]:
    pairs = zip(annotations, compute_crops(annotations, index), strict=True)
    crops = [crop for record, crop in pairs if not record.skip_reason]
    return list({(crop.label, crop.box, crop.frame): crop for crop in crops}.values())


def _describe_difference(first: list[Crop], second: list[Crop]) -> str | None:
    if len(first) != len(second):
        return f"{len(first)} and {len(second)} boxes"
    unmatched = list(second)
    for crop in first:
        candidates = [other_crop for other_crop in unmatched if _is_same_box(crop, other_crop)]
        if not candidates:
            return f"only the first has a box at {crop.box}"
        if (
            match := next(
                (candidate for candidate in candidates if candidate.label == crop.label), None
            )
        ) is None:
            return f"the box at {crop.box} is {crop.label!r} and {candidates[0].label!r}"
        unmatched.remove(match)
    return None


def _merge_versions(
    page: str, versions: list[AnnotationVersion], index: PageIndex
) -> tuple[list[Annotation], bool]:
    """Return the page's annotations, and whether they are the union of disjoint files."""
    (name, annotations), *other_versions = versions
    is_union = False
    for other_name, other_annotations in other_versions if index.read_size(page) else ():
        crops = _list_distinct_crops(annotations, index)
        other_crops = _list_distinct_crops(other_annotations, index)
        if not (difference := _describe_difference(crops, other_crops)):
            continue
        splits = {record.split for record in annotations}
        is_new_split = all(record.split not in {"", *splits} for record in other_annotations)
        if (
            "" in splits
            or not is_new_split
            or any(
                _is_same_box(first_crop, second_crop)
                for first_crop in crops
                for second_crop in other_crops
            )
        ):
            raise InputError(
                f"{name} and {other_name} disagree on {page} ({difference}); remove or correct one"
            )
        annotations = annotations + other_annotations  # the set was split by box, not by page
        is_union = True
    return annotations, is_union


def _group_by_page(files: list[AnnotationFile]) -> dict[str, list[AnnotationVersion]]:
    versions = defaultdict(list)
    for file in files:
        by_page = defaultdict(list)
        for record in file.annotations:
            by_page[record.page].append(record)
        file_split = get_file_split(file.name)
        for page, records in by_page.items():
            # A file that is named after its page, such as `test_1.xml`, declares no split.
            is_page_name = get_page_stem(page) == get_page_stem(file.name)
            split = "" if is_page_name else file_split
            split = split or ("" if infer_split_from_id(page) else infer_split_from_id(file.name))
            versions[page].append(
                (file.name, [record._replace(split=record.split or split) for record in records])
            )
    return versions


def merge_files(
    files: list[AnnotationFile], split_lists: SplitLists, index: PageIndex, warnings: list[str]
) -> dict[str, list[Annotation]]:
    """Return the annotations by page, with their splits. Box indices follow the first file."""
    pages = {}
    conflicts = []
    for page, versions in _group_by_page(files).items():
        annotations, is_union = _merge_versions(page, versions, index)
        if not is_union and len({record.split for record in annotations}) == 1:
            splits = {records[0].split for _, records in versions} - {""}
            splits = split_lists.by_page.get(page) or splits
            split = choose_split(splits, page) or infer_split_from_id(page)
            annotations = [record._replace(split=split) for record in annotations]
            if len(splits) > 1:
                conflicts.append(f"{page} ({' and '.join(sorted(splits))}; read as {split})")
        pages[page] = annotations
    if conflicts:
        warnings.append(
            f"Pages declared in several splits: {len(conflicts):,}, such as {conflicts[0]}."
        )
    if split_lists.unresolved and not all(records[0].split for records in pages.values()):
        warnings.append(
            f"{split_lists.unresolved[0]} matches no page, and some pages have no split."
        )
    return pages


def _is_centred_on_page(crop: Crop, page: str, index: PageIndex) -> bool:
    if (size := index.read_size(page, crop.frame)) is None:
        return True  # the decoder reports the unreadable page
    width, height = size.oriented if crop.applies_exif else size.stored
    left, top, right, bottom = crop.box
    return 0 <= left + right <= 2 * width and 0 <= top + bottom <= 2 * height


def _get_size_mismatch(annotations: list[Annotation], index: PageIndex) -> tuple[Size, Size] | None:
    """Return the declared and the actual size of a page, if they differ."""
    size = index.read_size(annotations[0].page)
    if (
        not size
        or not (declared_size := get_declared_size(annotations, size))
        or declared_size in size
    ):
        return None
    return declared_size, size.oriented


def select_valid_crops(
    pages: dict[str, list[Annotation]], index: PageIndex, source: Source
) -> dict[str, list[Crop]]:
    """Return the valid crops by page, and add the invalid ones to `source.skipped`."""
    crops: dict[str, list[Crop]] = {}
    outside_ids = []
    rescaled_pages = []
    for page, annotations in pages.items():
        page_reason = ""
        if sizes := _get_size_mismatch(annotations, index):
            description = "declared {:g} x {:g}, actual {} x {}".format(*sizes[0], *sizes[1])
            if sizes[0][::-1] == sizes[1]:  # rotated after annotation, in an unknown direction
                page_reason = f"its page's width and height are swapped: {description}"
            elif not annotations[0].convention.is_normalised:
                rescaled_pages.append(f"{page} ({description})")
        for record, crop in zip(annotations, compute_crops(annotations, index), strict=True):
            if reason := record.skip_reason or page_reason:
                source.skipped.append((crop.id, reason))
            elif _is_centred_on_page(crop, page, index):
                crops.setdefault(page, []).append(crop)
            else:
                outside_ids.append(crop.id)
    box_count = sum(map(len, pages.values()))
    if len(outside_ids) > _MAX_INVALID_FRACTION * box_count:
        raise InputError(
            f"{source.path}: {len(outside_ids):,} of {box_count:,} boxes lie outside their page, "
            f"such as {outside_ids[0]}; {_COORDINATE_HINT}"
        )
    source.skipped += [(crop_id, _OUTSIDE_PAGE_REASON) for crop_id in outside_ids]
    if rescaled_pages:
        source.warnings.append(
            f"Pages whose boxes were rescaled from a declared size: {len(rescaled_pages):,}, "
            f"such as {rescaled_pages[0]}."
        )
    return crops


def check_transcriptions(crops: list[Crop], source: Source) -> None:
    """Raise InputError if most `crops` are words: wide boxes with multi-character labels."""
    word_crops = [crop for crop in crops if len(crop.label) > 1]
    if len(word_crops) <= _MAX_INVALID_FRACTION * len(crops):
        return
    boxes = (crop.box for crop in word_crops)
    if median((x1 - x0) / max(y1 - y0, 1) for x0, y0, x1, y1 in boxes) >= _MIN_WORD_ASPECT:
        raise InputError(
            f"{source.path}: {len(word_crops):,} of {len(crops):,} boxes hold several characters, "
            f"such as {word_crops[0].id} ({word_crops[0].label[:24]!r}); "
            "give one box for each character"
        )


def check_blank_boxes(batches: Iterable[Batch], box_count: int, source: Source) -> Iterator[Batch]:
    """Yield `batches` unchanged, then raise InputError if most boxes were blank.

    A minority of blank boxes only causes a warning, since a class may be blank.
    """
    blank_ids: list[str] = []
    for batch in batches:
        blank_ids += batch.blank_ids
        yield batch
    if blank_ids:
        description = (
            f"{len(blank_ids):,} of {box_count:,} boxes hold no ink, such as {blank_ids[0]}"
        )
        if len(blank_ids) > _MAX_INVALID_FRACTION * box_count:
            raise InputError(f"{source.path}: {description}; {_COORDINATE_HINT}")
        source.warnings.append(f"{description}; {_COORDINATE_HINT}.")


class PageSelection(NamedTuple):
    images: list[Entry]  # to decode
    crops: dict[str, list[Crop]]  # by page
    used_files: set[str]


def read_annotation_files(
    entries: list[Entry], index: PageIndex, requested_columns: RequestedColumns | None
) -> tuple[list[AnnotationFile], list[YoloConfig]]:
    """Return the annotation files in order of precedence, and the YOLO configuration files."""
    entries = sorted(entries, key=lambda entry: entry.name)
    formats = {entry.name: detect_json_format(entry) for entry in entries}
    yolo_files, configs = read_yolo(entries, index)
    files = [*read_tesseract(entries, index), *yolo_files, *read_voc(entries, index)]
    files += [read_coco(entry, index) for entry in entries if formats[entry.name] == "COCO"]
    files += read_labelme([entry for entry in entries if formats[entry.name] == "LabelMe"], index)
    pages_by_text_file = index.pair_files([entry for entry in entries if entry.suffix == ".txt"])
    for entry in entries:
        if formats[entry.name] == "Label Studio":
            files += read_label_studio(entry, index)
        elif not (yolo_files and pages_by_text_file.get(entry.name)) and is_paddleocr(entry):
            files.append(read_paddleocr(entry, index))
        elif is_box_table(entry):
            files += read_box_table(entry, index, requested_columns)
    return files, configs


def _estimate_area(names: list[str], index: PageIndex) -> float:
    """Return the median area in pixels of a sample of the images `names`."""
    sizes = filter(None, map(index.read_size, names[:: len(names) // _SIZE_SAMPLE_COUNT + 1]))
    return median([size.stored[0] * size.stored[1] for size in sizes] or [0])


def _are_glyph_files(names: list[str], crops: dict[str, list[Crop]], index: PageIndex) -> bool:
    """Return True if the images `names` outnumber the boxes and are box-sized, not page-sized."""
    boxes = [crop.box for page_crops in crops.values() for crop in page_crops]
    if not boxes or len(names) <= len(boxes):
        return False
    box_area = median((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in boxes)
    page_area = _estimate_area(list(crops), index)
    area = _estimate_area(names, index)
    return 2 * area < page_area and area**2 < box_area * page_area


def _report_unannotated(names: list[str], box_count: int, source: Source) -> None:
    if len(names) + len(source.skipped) <= box_count:
        source.skipped += [(name, NO_BOXES) for name in names]
    elif names:  # skipping this many would exceed the limit on unreadable files
        source.ignored += names
        source.warnings.append(
            f"Pages that have no boxes, and were not read: {len(names):,}, such as {names[0]}."
        )


def select_pages(images: list[Entry], other_entries: list[Entry], source: Source) -> PageSelection:
    """Select the images to decode and their crops. Without boxes, select all `images`."""
    index = PageIndex(images)
    requested_columns = RequestedColumns(source.label_column, source.group_column)
    files, configs = read_annotation_files(other_entries, index, requested_columns)
    missing_pages = dict.fromkeys(name for file in files for name in file.missing_pages)
    source.skipped += [(name, MISSING_PAGE) for name in missing_pages]
    if not any(file.annotations for file in files):
        return PageSelection(images, {}, {file.name for file in files if file.missing_pages})
    source.warnings += dict.fromkeys(warning for file in files for warning in file.warnings)
    used_files = {file.name for file in files} | {config.name for config in configs}
    split_lists = read_split_lists(
        [entry for entry in other_entries if entry.name not in used_files], configs, index
    )
    pages = merge_files(files, split_lists, index, source.warnings)
    crops = select_valid_crops(pages, index, source)
    all_crops = [crop for page_crops in crops.values() for crop in page_crops]
    if any(file.has_transcriptions for file in files):
        check_transcriptions(all_crops, source)

    source.notes.append(f"The glyphs are cut from pages by their boxes; pages: {len(crops):,}.")
    background_pages = {page for file in files for page in file.background_pages} - set(pages)
    if background_pages:
        source.ignored += sorted(background_pages)
        source.notes.append(
            f"Background pages, whose label file is empty: {len(background_pages):,}."
        )
    unannotated_names = [
        name for name in index.entries if name not in pages and name not in background_pages
    ]
    selected_names = set(crops)
    if _are_glyph_files(unannotated_names, crops, index):
        selected_names.update(unannotated_names)
    else:
        _report_unannotated(unannotated_names, len(all_crops), source)
    images = [entry for entry in images if entry.name in selected_names]
    return PageSelection(images, crops, used_files | split_lists.used_files)


def list_annotated_files(path: Path, encoding: str) -> list[tuple[str, Path]]:
    """Return (name, path) of the annotation file `path` and its pages, or [] if it has no boxes.

    Pages are searched under its directory, then under the parent of one such as `annotations`.
    """
    if path.suffix.lower() not in ANNOTATION_FILE_SUFFIXES:
        return []
    entry = make_file_entry(path, encoding=encoding)
    if entry.suffix in (".yaml", ".yml"):
        if any(read_yolo_configs([entry])):
            raise InputError(f"{path.name}: give the directory that holds both it and the pages")
        return []
    is_table = is_box_table(entry)
    if not (is_table or detect_json_format(entry) or is_paddleocr(entry)):
        return []
    path = Path(os.path.abspath(path))
    roots = [path.parent]
    if _ANNOTATION_DIRECTORY.fullmatch(path.parent.name):
        roots.append(path.parent.parent)
    for root in roots:
        paths = {
            name: Path(item.path)
            for name, item in walk_directory(os.fspath(root), [])
            if infer_format(name) == "image" and item.is_file()
        }
        index = PageIndex(make_file_entry(image, name) for name, image in paths.items())
        entry = entry._replace(name=path.relative_to(root).as_posix())
        files, _ = read_annotation_files([entry], index, None)
        if pages := {record.page for file in files for record in file.annotations}:
            return [(entry.name, path), *((page, paths[page]) for page in sorted(pages))]
    if is_table or not files:  # the file may be a manifest instead
        return []
    raise InputError(
        f"{path.name}: none of the pages that it annotates is in {roots[-1]}; give the directory "
        "that holds both it and the pages"
    )
