"""Convert encoded image files, page crops and in-memory images to greyscale batches."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from glyphscope.errors import InputError
from glyphscope.io.entries import LIMITS, check_limit
from glyphscope.io.readers.pixels import (
    convert_alpha_to_grey,
    convert_colour_to_grey,
    convert_to_grey_images,
)
from glyphscope.io.source import BATCH_PIXELS, Batch, Source, make_row_ids
from glyphscope.io.text_parsing import convert_labels_to_text
from glyphscope.utils.progress import track_progress

IMAGE_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "PPM", "GIF", "WEBP"]
_FILES_PER_TASK = 500
_BLANK_CHECK_MARGIN = 2  # pixels around a box; a tight box around a dash or a dot is all foreground
_MAX_BLANK_CONTRAST = 0.06  # range / maximum; 15 of 255 grey levels, as in JPEG noise
_MIN_PARALLEL_FILE_COUNT = 20_000  # decoding this many takes as long as starting the processes
_BYTES_PER_FILE_OVERHEAD = 4000  # heuristic; bytes that cost as much to decode as one more file

_IN_MEMORY_NAME = "images"  # prefix of the ids, and the subject of error messages
_LIST_BATCH_SIZE = 500


class Crop(NamedTuple):
    """One glyph on a page."""

    id: str
    label: str
    box: tuple[int, int, int, int]  # left, top, right and bottom, in pixels
    frame: int = 0  # frame index in a multi-page file
    applies_exif: bool = True  # otherwise `box` refers to the stored pixels
    part: str = ""  # overrides the file's split; `group` overrides the file's group
    group: str = ""


class EncodedImage(NamedTuple):
    """The bytes of an image file, with its metadata."""

    id: str
    data: bytes
    label: str = ""
    group: str = ""
    part: str = ""
    crops: Sequence[Crop] = ()  # if not empty, the file is a page and each crop is an image


class _DecodedImage(NamedTuple):
    values: np.ndarray
    is_alpha: bool = False
    is_blank: bool = False  # measured for crops only


_DecodeResult = _DecodedImage | str  # a string is the reason that decoding failed
# The batch, (id, reason) of each skipped image, and the files deferred because the batch was full.
_TaskResult = tuple[Batch, list[tuple[str, str]], list[EncodedImage]]


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation to `image` in place, and return it."""
    ImageOps.exif_transpose(image, in_place=True)
    return image


def convert_pillow_to_grey(image: Image.Image) -> tuple[np.ndarray, bool]:
    """Return the greyscale pixels of `image`, and whether they are its alpha channel."""
    if image.mode.startswith("I"):
        return np.asarray(image, np.float32) / 257, False
    if image.mode == "F":
        return np.asarray(image), False
    if image.has_transparency_data:
        return convert_alpha_to_grey(np.asarray(image.convert("RGBA")))
    if image.mode in ("L", "1"):
        pixels = (image if image.mode == "L" else image.convert("L")).tobytes()
        return np.ndarray(image.size[::-1], np.uint8, pixels), False  # faster than `asarray`
    return convert_colour_to_grey(np.asarray(image.convert("RGB"))), False


def get_original_pixels(image: Image.Image) -> np.ndarray:
    """Return the pixels of `image`, with its colour and alpha channels if it has any."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.asarray(image.convert(f"{mode}A" if image.has_transparency_data else mode))


def _clip_box(page: Image.Image, crop: Crop, margin: int = 0) -> tuple[int, int, int, int]:
    left, top, right, bottom = crop.box
    return (
        max(left - margin, 0),
        max(top - margin, 0),
        min(right + margin, page.width),
        min(bottom + margin, page.height),
    )


def _is_uniform(pixels: np.ndarray) -> bool:
    return bool(np.ptp(pixels) <= _MAX_BLANK_CONTRAST * pixels.max())


def _extract_crop(page: Image.Image, crop: Crop, keep_original_pixels: bool) -> _DecodeResult:
    box = _clip_box(page, crop)
    if box[0] >= box[2] or box[1] >= box[3]:
        return "its box holds nothing of the page"
    check_limit(crop.id, (box[2] - box[0]) * (box[3] - box[1]), "pixels in one image")
    if keep_original_pixels:
        return _DecodedImage(get_original_pixels(page.crop(box)))
    pixels, is_alpha = convert_pillow_to_grey(page.crop(box))
    if not _is_uniform(pixels):
        return _DecodedImage(pixels, is_alpha)
    padded_pixels, _ = convert_pillow_to_grey(page.crop(_clip_box(page, crop, _BLANK_CHECK_MARGIN)))
    return _DecodedImage(pixels, is_alpha, _is_uniform(padded_pixels))


def _extract_crops(
    image: Image.Image, crops: Sequence[Crop], keep_original_pixels: bool
) -> list[_DecodeResult]:
    results: list[_DecodeResult] = ["its page is not in the file"] * len(crops)
    frames = range(getattr(image, "n_frames", 1))
    # The EXIF orientation is applied in place, so crops of the stored pixels must sort first.
    for frame, applies_exif in sorted(
        {(crop.frame, crop.applies_exif) for crop in crops if crop.frame in frames}
    ):
        image.seek(frame)
        image.load()
        page = apply_exif_orientation(image) if applies_exif else image
        for index, crop in enumerate(crops):
            if (crop.frame, crop.applies_exif) == (frame, applies_exif):
                results[index] = _extract_crop(page, crop, keep_original_pixels)
    return results


def _decode_file(file: EncodedImage, keep_original_pixels: bool = False) -> list[_DecodeResult]:
    """Return one result per crop of `file`, or a single result if it has no crops."""
    try:
        with Image.open(io.BytesIO(file.data), formats=IMAGE_FORMATS) as image:
            if file.crops:
                return _extract_crops(image, file.crops, keep_original_pixels)
            check_limit(file.id, image.width * image.height, "pixels in one image")
            if image.format == "TIFF" and getattr(image, "is_animated", False):
                return ["several pages in one file"]
            return [_DecodedImage(*convert_pillow_to_grey(apply_exif_orientation(image)))]
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) if file.crops else LIMITS["pixels in one image"]
        raise InputError(f"{file.id}: is past the limit of {limit:,} pixels in one image") from None
    except InputError:
        raise
    except Image.UnidentifiedImageError:
        reason = "not an image" if file.data else "empty file"
    except Exception:  # Pillow has no single exception type for corruption
        reason = "cut off or damaged"
    return [f"its page cannot be read: {reason}"] * len(file.crops) or [reason]


def _decode_task(files: list[EncodedImage], skip_oversized: bool) -> _TaskResult:
    """Decode `files` until the batch is full, and return the rest for another call."""
    images = []
    metadata_rows = []
    skipped = []
    blank_ids = []
    pixel_count = 0
    processed_count = 0
    while processed_count < len(files) and pixel_count < 8 * BATCH_PIXELS:
        file = files[processed_count]
        processed_count += 1
        glyphs: Sequence[Crop | EncodedImage] = file.crops or [file]
        try:
            results = _decode_file(file)
        except InputError as error:  # only a size limit raises it
            if not skip_oversized:
                raise
            results = [str(error).removeprefix(f"{file.id}: ")] * len(glyphs)
        for glyph, result in zip(glyphs, results, strict=True):
            if isinstance(result, str):
                skipped.append((glyph.id, result))
                continue
            images.append(result.values)
            group = glyph.group or file.group
            split = glyph.part or file.part
            metadata_rows.append((glyph.id, glyph.label, group, split, result.is_alpha))
            pixel_count += result.values.size
            if result.is_blank:
                blank_ids.append(glyph.id)
    columns = zip(*metadata_rows, strict=True) if metadata_rows else [()] * 5
    is_stackable = len({(image.shape, image.dtype) for image in images}) == 1
    batch = Batch(np.array(images) if is_stackable else images, *columns)
    batch.blank_ids = blank_ids
    return batch, skipped, files[processed_count:]


def _group_into_tasks(files: Iterable[EncodedImage]) -> Iterator[list[EncodedImage]]:
    task = []
    byte_count = 0
    for file in files:
        task.append(file)
        byte_count += len(file.data)
        if len(task) == _FILES_PER_TASK or byte_count > BATCH_PIXELS // 4:
            yield task
            task = []
            byte_count = 0
    if task:
        yield task


def _decode_in_processes(
    decode_task: Callable[[list[EncodedImage]], _TaskResult],
    tasks: Iterable[list[EncodedImage]],
    process_count: int,
) -> Iterator[_TaskResult]:
    """Decode `tasks` in processes. Pillow holds the GIL for most of a small file's decoding."""
    from joblib import Parallel, delayed
    from joblib.externals.loky import get_reusable_executor

    pool = Parallel(process_count, return_as="generator", batch_size=1, max_nbytes=None)
    try:
        yield from pool(map(delayed(decode_task), tasks))
    finally:
        # Idle workers would outlive the job by minutes and keep its output pipes open.
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)


def _collect_originals(files: list[EncodedImage]) -> Batch:
    """Return a batch of each file's undecoded bytes, or of the original pixels of its crops."""
    images: list[Any] = []
    ids = []
    for file in files:
        if not file.crops:
            images.append(file.data)
            ids.append(file.id)
            continue
        for crop, result in zip(
            file.crops, _decode_file(file, keep_original_pixels=True), strict=True
        ):
            if not isinstance(result, str):
                images.append(result.values)
                ids.append(crop.id)
    return Batch(images, ids)


def decode_files(
    files: Iterable[EncodedImage], file_count: int, source: Source, byte_count: int = 0
) -> Iterator[Batch]:
    """Yield batches in the order of `files`. `file_count` and `byte_count` are their totals."""
    tasks = _group_into_tasks(track_progress(files, "reading images", file_count))
    if source.keep_originals:
        yield from map(_collect_originals, tasks)
        return
    decode_task = partial(_decode_task, skip_oversized=source.skip_oversized)
    results: Iterable[_TaskResult]
    if (
        source.threads > 1
        and file_count + byte_count // _BYTES_PER_FILE_OVERHEAD > _MIN_PARALLEL_FILE_COUNT
    ):
        results = _decode_in_processes(decode_task, tasks, source.threads)
    else:
        results = map(decode_task, tasks)
    for batch, skipped, remaining_files in results:
        while True:
            source.skipped += skipped
            yield batch
            if not remaining_files:
                break
            batch, skipped, remaining_files = decode_task(remaining_files)


def _convert_to_strings(values: Any, parameter_name: str, image_count: int) -> list[str] | None:
    """Convert the `values` of `parameter_name` to one string per image."""
    import pandas as pd

    if values is None:
        return None
    if isinstance(values, list | tuple | pd.Series) and np.ndim(values) == 1:
        cells = pd.Series(values, dtype=object)
        is_text = any(isinstance(cell, str) for cell in cells)
        values = cells.mask(cells.isna(), None).to_numpy() if is_text else pd.to_numeric(cells)
    texts = convert_labels_to_text(np.atleast_1d(np.asarray(values)), parameter_name)
    if len(texts) != image_count:
        raise InputError(
            f"{image_count:,} images need as many {parameter_name}; got {len(texts):,}"
        )
    return texts


def _convert_item_to_grey(image: Any, shape: Sequence[int] | None) -> tuple[np.ndarray, bool]:
    if isinstance(image, Image.Image):
        return convert_pillow_to_grey(image)
    return convert_to_grey_images(np.asarray(image)[None], _IN_MEMORY_NAME, shape)[0], False


def read_memory_batches(
    images: Any, labels: Any, groups: Any, shape: Sequence[int] | None
) -> Iterator[Batch]:
    """Yield greyscale batches of `images`. `shape` is the (height, width) of flattened images."""
    is_list = isinstance(images, list | tuple)
    if not is_list:
        images = np.asarray(images)
        is_list = images.dtype == object and images.ndim == 1
    if not is_list and images.ndim < 2:
        raise InputError(
            "give a path, or images: an array of N x height x width, or a list of them; "
            f"got shape {images.shape}"
        )
    check_limit(_IN_MEMORY_NAME, image_count := len(images), "patterns")
    columns = (
        _convert_to_strings(labels, "labels", image_count),
        _convert_to_strings(groups, "groups", image_count),
    )
    batch_size = (
        _LIST_BATCH_SIZE if is_list else max(1, BATCH_PIXELS // max(1, math.prod(images.shape[1:])))
    )
    for start in range(0, image_count, batch_size):
        chunk = images[start : start + batch_size]
        batch_labels, batch_groups = (
            column and column[start : start + batch_size] for column in columns
        )
        ids = make_row_ids(_IN_MEMORY_NAME, start, len(chunk))
        if is_list:
            grey_pixels, alpha_flags = zip(
                *(_convert_item_to_grey(image, shape) for image in chunk), strict=True
            )
            yield Batch(list(grey_pixels), ids, batch_labels, batch_groups, alpha=alpha_flags)
        else:
            yield Batch(
                convert_to_grey_images(chunk, _IN_MEMORY_NAME, shape),
                ids,
                batch_labels,
                batch_groups,
            )
