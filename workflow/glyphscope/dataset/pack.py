"""The pack step: normalise a store's images. Also reads them without photometric correction."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.records import IngestMetadata
from glyphscope.dataset.store import ImageStore
from glyphscope.io.encoding import write_npy_header
from glyphscope.preprocessing.normaliser import NormalisedBatch, Normaliser, sample_images
from glyphscope.preprocessing.records import ImageBatch, NormalisationParams, PackedImages
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

_PREVIEW_COUNT = 42  # images
_THUMBNAIL_SIDE = 96  # pixels


def _build_preview(sample: ImageBatch, normaliser: Normaliser) -> dict[str, np.ndarray]:
    """Return thumbnails of a random subset of `sample` before correction, and their bits."""
    indices = np.sort(np.random.default_rng(0).permutation(len(sample.shapes))[:_PREVIEW_COUNT])
    images = sample.select_images(indices)
    preview = {"bits": normaliser.transform(images).bits}
    for index, pixels in enumerate(normaliser.rescale_images(images).split_images()):
        thumbnail = Image.fromarray(pixels)
        thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        preview[f"original_{index}"] = np.asarray(thumbnail)
    return preview


def _spill_grey_images(
    batches: Iterable[NormalisedBatch], image_count: int, path: Path
) -> Iterator[NormalisedBatch]:
    """Write the grey images to the .npy file `path`, and yield each of `batches` without them.

    The grey images of a dataset may not fit in memory.
    """
    with path.open("wb") as file:
        for batch in batches:
            if not file.tell():
                write_npy_header(file, (image_count, *batch.grey.shape[1:]), batch.grey.dtype)
            file.write(batch.grey.tobytes())
            yield batch._replace(grey=batch.grey[:, :0, :0])


def _concat_batches(batches: Iterable[NormalisedBatch], image_count: int) -> NormalisedBatch:
    """Concatenate `batches` into preallocated arrays, while worker threads produce the next."""
    columns: list[np.ndarray] = []
    start = 0
    for batch in batches:
        columns = columns or [
            np.empty((image_count, *field.shape[1:]), field.dtype) for field in batch
        ]
        for column, field in zip(columns, batch, strict=True):
            column[start : start + len(field)] = field
        start += len(batch.bits)
    return NormalisedBatch(*columns)


def pack_images(
    store: ImageStore,
    metadata: IngestMetadata,
    settings: Mapping[str, Any],
    threads: int,
    like: NormalisationParams | None = None,
    grey_file: Path | None = None,
) -> PackedImages:
    """Normalise and binarise all images of `store`.

    `like` supplies the output geometry. If `grey_file` is given, the grey images are written to it
    and omitted from the result.
    """
    sample = sample_images(store.iter_batches(), threads)
    normaliser = Normaliser.fit(sample, metadata.shape, metadata.ranges, settings, like)
    batches = track_progress(
        map_in_threads(normaliser.transform, store.iter_batches(), threads), "packing"
    )
    if grey_file:
        batches = _spill_grey_images(batches, metadata.image_count, grey_file)
    normalised = _concat_batches(batches, metadata.image_count)
    return PackedImages(
        **normalised._asdict(), preview=_build_preview(sample, normaliser), recipe=normaliser.recipe
    )


class UncorrectedImage(NamedTuple):
    pixels: np.ndarray  # greyscale uint8, at the input size
    has_dark_ink: bool


def read_uncorrected_images(glyphs: Glyphs, rows: np.ndarray) -> Iterator[UncorrectedImage]:
    """Yield the uncorrected image at each of the ascending input indices `rows`."""
    normaliser = Normaliser(glyphs.recipe)
    inversion_flags = iter(glyphs.packed.is_inverted[rows])
    for batch in glyphs.store.read_rows(rows):
        images = normaliser.rescale_images(batch)
        for pixels, is_opacity in zip(images.split_images(), images.alpha, strict=True):
            is_dark = bool(next(inversion_flags)) != (glyphs.ink == "dark")
            yield (
                UncorrectedImage(~pixels, True) if is_opacity else UncorrectedImage(pixels, is_dark)
            )
