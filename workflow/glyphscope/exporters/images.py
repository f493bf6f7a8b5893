"""Read a dataset's original images again, and convert them for image loaders."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from glyphscope.dataset.pack import UncorrectedImage
from glyphscope.io.encoding import PNG_SIGNATURE, encode_pngs
from glyphscope.io.hashing import Origin
from glyphscope.io.readers import read_batches
from glyphscope.io.readers.decoding import apply_exif_orientation, get_original_pixels
from glyphscope.io.readers.pixels import reshape_images
from glyphscope.io.source import make_row_ids
from glyphscope.preprocessing.records import ValueRange, rescale_to_uint8

# An encoded file, or pixels of shape (height, width[, channels]).
OriginalImage = bytes | np.ndarray

SCALED_NOTE = (
    "Loaders would misread the set's values, so they are scaled to 0..255; npz keeps them."
)
# Keyed by a file's first two bytes. torchvision ignores other suffixes, such as .gif and .pbm.
_SUFFIXES_BY_MAGIC = {
    PNG_SIGNATURE[:2]: ".png",
    b"\xff\xd8": ".jpg",
    b"BM": ".bmp",
    b"RI": ".webp",
    **dict.fromkeys([b"II", b"MM"], ".tif"),
    **dict.fromkeys([b"P1", b"P2", b"P4", b"P5"], ".pgm"),
    **dict.fromkeys([b"P3", b"P6"], ".ppm"),
}

_BATCH_SIZE = 4096  # images

FLATTENED_NOTE = "Images with transparency are written in opaque grey, as the audit read them."
ROTATED_NOTE = "Images with an EXIF orientation are written upright, as PNG."
_DEFAULT_ORIENTATION = 1  # the EXIF value for no rotation or reflection


class ExportBatch(NamedTuple):
    """A batch of original images."""

    rows: np.ndarray  # indices into the input
    images: np.ndarray | list[OriginalImage]

    def select_rows(self, mask: np.ndarray) -> "ExportBatch":
        indices = np.flatnonzero(mask)
        if isinstance(self.images, np.ndarray):
            return ExportBatch(self.rows[indices], self.images[indices])
        return ExportBatch(self.rows[indices], [self.images[index] for index in indices])


@dataclass
class ExportPlan:
    """The metadata of an export. Each array has one element per input image."""

    ids: np.ndarray
    splits: np.ndarray  # split names; "" for an excluded image
    codes: np.ndarray  # indices into `classes`
    groups: np.ndarray | None
    classes: list[str]
    value_range: ValueRange  # minimum and maximum of all pixels in the dataset
    ranges: Sequence[ValueRange]  # the value ranges that normalisation scales from
    notes: set[str] = field(default_factory=set)  # messages that writers add for the user

    @property
    def split_names(self) -> list[str]:
        return sorted(set(self.splits.tolist()) - {""})


class WriteResult(NamedTuple):
    locations: dict[int, str]  # input row to output file, or to `FILE:INDEX`
    classes: list[str]  # in the order of the loaders' class indices


def compute_row_locations(plan: ExportPlan, name_template: str) -> dict[int, str]:
    """Return each exported row's `FILE:INDEX`, for a format with one file per split in input order.

    `name_template` is the file name, with `{}` for the split.
    """
    locations: dict[int, str] = {}
    for split in plan.split_names:
        rows = np.flatnonzero(plan.splits == split).tolist()
        locations |= dict(
            zip(rows, make_row_ids(name_template.format(split), 0, len(rows)), strict=True)
        )
    return locations


def decode_original(image: OriginalImage) -> np.ndarray:
    if isinstance(image, np.ndarray):
        return image
    return get_original_pixels(apply_exif_orientation(Image.open(io.BytesIO(image))))


def _convert_to_uint8(images: np.ndarray, plan: ExportPlan) -> np.ndarray:
    """Return `images` as uint8: unchanged if they are integers in 0..255, and otherwise scaled.

    Floats in 0..1 are scaled even if they are all 0 or 1.
    """
    if images.dtype == np.uint8:
        return images
    min_value = min(images.min(), plan.value_range[0])
    max_value = max(images.max(), plan.value_range[1])
    is_integral = images.dtype.kind in "iu" or (images.max() > 1 and (images % 1 == 0).all())
    if is_integral and min_value >= 0 and max_value <= 255:
        return images.astype(np.uint8)
    plan.notes.add(SCALED_NOTE)
    areas = np.full(len(images), images[0].size)
    is_dark = np.zeros(len(images), bool)
    flat = images.astype(np.float32).ravel()
    return rescale_to_uint8(flat, areas, plan.ranges, is_dark).reshape(images.shape)


def encode_image_files(batch: ExportBatch, plan: ExportPlan) -> Iterator[tuple[bytes, str]]:
    """Yield the file contents and suffix of each image in `batch`."""
    if isinstance(batch.images, np.ndarray):
        yield from ((data, ".png") for data in encode_pngs(_convert_to_uint8(batch.images, plan)))
        return
    for image in batch.images:
        if isinstance(image, bytes) and image[:2] in _SUFFIXES_BY_MAGIC:
            yield image, _SUFFIXES_BY_MAGIC[image[:2]]
        else:
            yield next(encode_pngs(_convert_to_uint8(decode_original(image)[None], plan))), ".png"


def _read_from_memory(origin: Origin) -> Iterator[ExportBatch]:
    def convert_image(image: object) -> OriginalImage:
        if isinstance(image, Image.Image):
            return get_original_pixels(image)
        return np.asarray(reshape_images(np.asarray(image)[None], origin.name, shape)[0])

    shape = origin.source.shape
    for start in range(0, len(origin.images), _BATCH_SIZE):
        source_images = origin.images[start : start + _BATCH_SIZE]
        is_array = isinstance(source_images, np.ndarray) and source_images.dtype != object
        images = (
            reshape_images(source_images, origin.name, shape)
            if is_array
            else list(map(convert_image, source_images))
        )
        yield ExportBatch(start + np.arange(len(source_images)), images)


def _read_from_files(origin: Origin, ids: Sequence[str]) -> Iterator[ExportBatch]:
    """Yield the images with `ids`, in ingestion order, omitting files that ingestion skipped."""
    row = 0
    for batch in read_batches(replace(origin.source.copy_options(), keep_originals=True)):
        rows = np.full(len(batch.ids), -1)
        for index, image_id in enumerate(batch.ids):
            if row < len(ids) and image_id == ids[row]:
                rows[index] = row
                row += 1
        yield ExportBatch(rows, batch.images).select_rows(rows >= 0)  # type: ignore[arg-type]
    if row < len(ids):
        raise origin.make_changed_error()


def _transpose_batch(batch: ExportBatch) -> ExportBatch:
    if isinstance(batch.images, np.ndarray):
        return ExportBatch(batch.rows, batch.images.swapaxes(1, 2))
    return ExportBatch(
        batch.rows, [decode_original(image).swapaxes(0, 1) for image in batch.images]
    )


def read_original_batches(
    origin: Origin, ids: Sequence[str], mask: np.ndarray, transpose: bool
) -> Iterator[ExportBatch]:
    """Yield the images selected by `mask`, in input order. `ids` covers the entire input."""
    for batch in (
        _read_from_files(origin, ids) if origin.images is None else _read_from_memory(origin)
    ):
        if len((selected := batch.select_rows(mask[batch.rows])).rows):
            yield _transpose_batch(selected) if transpose else selected
    origin.check_unchanged()


def _convert_pixels(pixels: np.ndarray, grey: np.ndarray, plan: ExportPlan) -> np.ndarray:
    """Return `grey`, the audited image, if a loader would misread `pixels`; else `pixels`."""
    channel_count = pixels.shape[2] if pixels.ndim == 3 else 1
    if channel_count in (2, 4) and pixels[..., -1].min() < pixels[..., -1].max():
        plan.notes.add(FLATTENED_NOTE)
        return grey
    is_binary = plan.value_range[1] == 1
    is_high_bit_depth = pixels.dtype != np.uint8 and (
        pixels.max() > 255 or pixels.dtype == np.uint16
    )
    if channel_count == 1 and (is_binary or is_high_bit_depth):
        plan.notes.add(SCALED_NOTE)
        return grey
    return pixels


def _convert_file(data: bytes, grey: np.ndarray, plan: ExportPlan) -> OriginalImage:
    """Return the file `data` if a loader decodes it correctly, and otherwise converted pixels."""
    image = Image.open(io.BytesIO(data))
    if image.getexif().get(ExifTags.Base.Orientation, _DEFAULT_ORIENTATION) in range(
        _DEFAULT_ORIENTATION + 1, 9
    ):
        plan.notes.add(ROTATED_NOTE)
        return _convert_pixels(decode_original(data), grey, plan)
    if image.mode.startswith(("I", "F")):
        plan.notes.add(SCALED_NOTE)
        return grey
    if image.has_transparency_data or plan.value_range[1] == 1:
        is_converted = _convert_pixels(get_original_pixels(image), grey, plan) is grey
        return grey if is_converted else data
    return data


def convert_for_loaders(
    batches: Iterable[ExportBatch], audited_images: Iterator[UncorrectedImage], plan: ExportPlan
) -> Iterator[ExportBatch]:
    """Convert the images that `PIL.Image.open(...).convert("RGB")` decodes unlike the audit.

    That call, which torchvision's ImageFolder makes, discards alpha, clips values at 255 and
    ignores EXIF orientation. `audited_images` yields the images of `batches`, in the same order.
    """
    for batch in batches:
        images: list[OriginalImage] = []
        for image, (grey, _) in zip(
            batch.images, islice(audited_images, len(batch.rows)), strict=True
        ):
            if isinstance(image, bytes):
                images.append(_convert_file(image, grey, plan))
            else:
                images.append(_convert_pixels(image, grey, plan))
        is_array = isinstance(batch.images, np.ndarray)
        if is_array and len({(np.shape(image), np.result_type(image)) for image in images}) == 1:
            yield ExportBatch(batch.rows, np.array(images))  # a batch encodes faster
        else:
            yield ExportBatch(batch.rows, images)
