"""The annotation record of all box formats, page lookup, and conversion to pixel boxes."""

import io
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from PIL import ExifTags, Image

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry
from glyphscope.io.label_joining import ImageNameIndex, normalise_path
from glyphscope.io.label_tables import TextTable
from glyphscope.io.names import infer_split_from_id
from glyphscope.io.readers.decoding import IMAGE_FORMATS, Crop

Box = tuple[float, float, float, float]  # x_min, y_min, x_max, y_max
Size = tuple[float, float]  # width, height
_MAX_SIDE = 2**31  # pixels; PNG's limit

_PARALLEL_DIRECTORY = re.compile(r"(?i)(^|/)(images|jpegimages|labels|annotations)(?=/)")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF values that swap width and height

_ROUNDING_TOLERANCE = 0.01  # pixels; normalised coordinates usually have 6 decimals
_OVERHANG_TOLERANCE = 2  # pixels; tools differ by one at each edge


class CoordinateConvention(NamedTuple):
    """The mapping from a box's coordinates to the pixels of its page."""

    is_normalised: bool = False  # fractions of the page's size, not pixels
    is_one_based: bool = False  # the first pixel is 1, and the maxima are inclusive
    is_bottom_up: bool = False  # y counts from the bottom edge
    applies_exif: bool = True
    declared_size: Size | None = None  # of the page when it was annotated


class Annotation(NamedTuple):
    page: str  # the image's name in the source
    box: Box
    label: str
    convention: CoordinateConvention = CoordinateConvention()
    split: str = ""
    group: str = ""
    frame: int = 0  # within a TIFF
    skip_reason: str = ""  # if set, the box keeps its index but is not cropped


@dataclass
class AnnotationFile:
    name: str
    annotations: list[Annotation] = field(default_factory=list)
    missing_pages: list[str] = field(default_factory=list)
    background_pages: list[str] = field(default_factory=list)  # declared to hold no glyphs
    warnings: list[str] = field(default_factory=list)
    has_transcriptions: bool = False  # labels are the text in the box, not class names


def compute_bounds(points: Iterable[Sequence[float | str]]) -> Box:
    """Return the axis-aligned bounding box of (x, y) `points`."""
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if not all(abs(value) < _MAX_SIDE for value in xs + ys):
        raise ValueError(f"a coordinate is not a number within {_MAX_SIDE:,} of 0")
    return min(xs), min(ys), max(xs), max(ys)


def convert_corner_box(x: float, y: float, width: float, height: float) -> Box:
    return compute_bounds([(x, y), (x + width, y + height)])


def convert_centre_box(x: float, y: float, width: float, height: float) -> Box:
    return compute_bounds([(x - width / 2, y - height / 2), (x + width / 2, y + height / 2)])


def parse_size(width: float | str | None, height: float | str | None) -> Size | None:
    """Return (width, height), or None (unknown) if either is missing, zero or non-numeric."""
    try:
        size = float(width or 0), float(height or 0)
    except ValueError:
        return None
    return size if all(1 <= side < _MAX_SIDE for side in size) else None


@contextmanager
def report_malformed(location: str, format_name: str) -> Iterator[None]:
    """Convert the errors that a malformed document causes into one InputError."""
    try:
        yield
    except InputError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        SyntaxError,
    ) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{location}: not valid {format_name} ({cause[:120]})") from None


class PageSize(NamedTuple):
    stored: tuple[int, int]
    oriented: tuple[int, int]  # after the EXIF orientation


def _get_pairing_key(name: str) -> str:
    return _PARALLEL_DIRECTORY.sub("", normalise_path(name).rpartition(".")[0]).lstrip("/")


def get_page_stem(name: str) -> str:
    return posixpath.basename(_get_pairing_key(name))


def _read_page_size(data: bytes, frame: int) -> PageSize:
    with Image.open(io.BytesIO(data), formats=IMAGE_FORMATS) as image:
        image.seek(frame)
        # PngImageFile.getexif decodes all pixels to look for a trailing eXIf chunk.
        is_png_without_exif = image.format == "PNG" and b"eXIf" not in data
        exif = Image.Image.getexif(image) if is_png_without_exif else image.getexif()
        size = image.size
        if image.format == "TIFF":
            size = exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength]
        is_transposed = exif.get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        oriented_size = (size[1], size[0]) if is_transposed else size
        # Pillow and Leptonica both orient a TIFF as they decode it.
        return PageSize(oriented_size if image.format == "TIFF" else size, oriented_size)


class PageIndex:
    """The images of a source, with lookup by path or stem and cached sizes."""

    def __init__(self, images: Iterable[Entry]) -> None:
        self.entries = {entry.name: entry for entry in images}
        self._sizes: dict[tuple[str, int], PageSize | None] = {}

    @cached_property
    def _image_names(self) -> ImageNameIndex:
        return ImageNameIndex(list(self.entries), list(map(infer_split_from_id, self.entries)))

    @cached_property
    def _pages_by_key(self) -> dict[str, list[str]]:
        pages = defaultdict(list)
        for name in self.entries:
            pages[_get_pairing_key(name)].append(name)
        return pages

    @cached_property
    def _pages_by_unique_stem(self) -> dict[str, str]:
        counts = Counter(map(get_page_stem, self.entries))
        return {stem: name for name in self.entries if counts[stem := get_page_stem(name)] == 1}

    def read_size(self, page: str, frame: int = 0) -> PageSize | None:
        """Return the size of `page`, or None if it is unreadable, which the decoder reports."""
        if (page, frame) not in self._sizes:
            try:
                self._sizes[page, frame] = _read_page_size(self.entries[page].read_bytes(), frame)
            except Exception:  # Pillow has no single exception type for corruption
                self._sizes[page, frame] = None
        return self._sizes[page, frame]

    def pair_files(self, files: Sequence[Entry]) -> dict[str, list[str]]:
        """Map the name of each per-page annotation file to the pages that have its stem.

        A page is in the same or a parallel directory, or else is the only one with that stem.
        """
        pairs = {
            file.name: self._pages_by_key.get(_get_pairing_key(file.name), []) for file in files
        }
        stem_counts = Counter(map(get_page_stem, pairs))
        for name in [name for name, pages in pairs.items() if not pages]:
            page = self._pages_by_unique_stem.get(stem := get_page_stem(name))
            if (
                page
                and stem_counts[stem] == 1
                and len({infer_split_from_id(name), infer_split_from_id(page)} - {""}) < 2
            ):
                pairs[name] = [page]
        return pairs

    def resolve_names(self, file_name: str, names: Iterable[str]) -> dict[str, str]:
        """Map the image paths that file `file_name` lists to pages, omitting those not found."""
        paths = {name: normalise_path(name) for name in names if name}
        if not (unique_paths := list(dict.fromkeys(paths.values()))):
            return {}
        join = self._image_names.join_table(TextTable(file_name, ["path"], [unique_paths], True))
        pages = list(self.entries)
        matches = {
            unique_paths[row]: pages[page_index]
            for page_index, row in (join.rows_by_image if join else {}).items()
        }
        return {name: matches[path] for name, path in paths.items() if path in matches}

    def resolve_relative_path(self, file_name: str, path: str) -> list[str]:
        """Return the page at `path`, relative to the directory of `file_name`, if it exists."""
        page = posixpath.normpath(
            posixpath.join(posixpath.dirname(file_name), normalise_path(path))
        )
        return [page] if page in self.entries else []


def _are_within_size(annotations: list[Annotation], size: Size) -> bool:
    width, height = (side + _OVERHANG_TOLERANCE for side in size)
    return all(record.box[2] <= width and record.box[3] <= height for record in annotations)


def _compute_crop(
    record: Annotation, crop_id: str, page_size: PageSize, declared_size: Size | None
) -> Crop:
    convention = record.convention
    # Only a tool that ignored EXIF declares the stored size of a transposed page.
    applies_exif = (
        convention.applies_exif and not declared_size == page_size.stored != page_size.oriented
    )
    width, height = page_size.oriented if applies_exif else page_size.stored
    extent = (1, 1) if convention.is_normalised else declared_size or (width, height)
    left, top, right, bottom = record.box
    if convention.is_one_based:
        left -= 1
        top -= 1
    if convention.is_bottom_up:
        top, bottom = extent[1] - bottom, extent[1] - top
    box = (
        math.floor(left * width / extent[0] + _ROUNDING_TOLERANCE),
        math.floor(top * height / extent[1] + _ROUNDING_TOLERANCE),
        math.ceil(right * width / extent[0] - _ROUNDING_TOLERANCE),
        math.ceil(bottom * height / extent[1] - _ROUNDING_TOLERANCE),
    )
    return Crop(crop_id, record.label, box, record.frame, applies_exif, record.split, record.group)


def get_declared_size(annotations: list[Annotation], page_size: PageSize) -> Size | None:
    """Return the declared page size, or None if the boxes exceed it but fit `page_size`."""
    declared_size = annotations[0].convention.declared_size
    if (
        declared_size
        and not _are_within_size(annotations, declared_size)
        and _are_within_size(annotations, page_size.oriented)
    ):
        return None
    return declared_size


def compute_crops(annotations: list[Annotation], index: PageIndex) -> list[Crop]:
    """Return a crop, with the id `PAGE:N`, for each of one page's `annotations`."""
    # For an unreadable page: the decoder skips its crops and reports the cause.
    placeholder_size = PageSize((1, 1), (1, 1))
    page = annotations[0].page
    declared_size = get_declared_size(annotations, index.read_size(page) or placeholder_size)
    return [
        _compute_crop(
            record,
            f"{page}:{box_index}",
            index.read_size(page, record.frame) or placeholder_size,
            declared_size,
        )
        for box_index, record in enumerate(annotations)
    ]
