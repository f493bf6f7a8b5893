"""The compressed store of decoded images: ingestion, reading and content hashes."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from glyphscope.dataset.records import IngestMetadata, IngestResult
from glyphscope.errors import InputError
from glyphscope.io.corrections import ContentHash
from glyphscope.io.entries import check_limit
from glyphscope.io.source import Batch, Source
from glyphscope.preprocessing.records import (
    ImageBatch,
    compute_scale_extrema,
    estimate_value_ranges,
    make_image_batch,
)
from glyphscope.utils.parallel import map_in_threads

# Each record is one batch: its shapes, and its concatenated uint8 or float32 pixels in LZ4.
STORE_SCHEMA = pa.schema(
    [(name, pa.large_binary()) for name in ("shapes", "alpha", "parts", "dtype", "pixels")]
)


_MAX_IN_MEMORY_BYTES = 2**28
_RECORD_SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "label", "group", "part")])


_DIGEST_PREFIX = "px"  # a spreadsheet would parse bare digits such as 12e4 as a number
_DIGEST_HEX_DIGIT_COUNT = 16


def encode_record(images: ImageBatch) -> pa.RecordBatch:
    shapes, alpha, parts, pixels = images
    parts_json = json.dumps(images.part_names if len(images.part_names) == 1 else parts.tolist())
    compressed = pa.compress(pixels, asbytes=True)
    cells = shapes.tobytes(), alpha.tobytes(), parts_json, pixels.dtype.str, compressed
    return pa.record_batch([[cell] for cell in cells], schema=STORE_SCHEMA)


def _decode_record(record: pa.RecordBatch) -> ImageBatch:
    shapes, alpha, parts, dtype_name, compressed = (cell[0].as_buffer() for cell in record)
    image_shapes = np.frombuffer(shapes, np.int64).reshape(-1, 2)
    dtype = np.dtype(bytes(dtype_name).decode())
    pixels = pa.decompress(compressed, image_shapes.prod(axis=1).sum() * dtype.itemsize)
    names = np.broadcast_to(json.loads(bytes(parts)), len(image_shapes))
    return ImageBatch(image_shapes, np.frombuffer(alpha, bool), names, np.frombuffer(pixels, dtype))


@dataclass(frozen=True)
class ImageStore:
    """The decoded greyscale images: first the batches in memory, then those in `file`."""

    file: Path | pa.Buffer
    memory_batches: Sequence[ImageBatch] = ()

    def _iter_records(self) -> Iterator[pa.RecordBatch]:
        is_path = isinstance(self.file, Path)
        with pa.OSFile(str(self.file)) if is_path else pa.BufferReader(self.file) as file:
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))

    def iter_batches(self) -> Iterator[ImageBatch]:
        yield from self.memory_batches
        yield from map(_decode_record, self._iter_records())

    def read_rows(self, rows: np.ndarray) -> Iterator[ImageBatch]:
        """Yield the images at the ascending indices `rows`, in batches."""
        first_row = 0
        batches: Iterable[Any] = chain(self.memory_batches, self._iter_records())
        for batch in batches:
            is_in_memory = isinstance(batch, ImageBatch)
            image_count = len(batch.shapes) if is_in_memory else len(batch["alpha"][0].as_buffer())
            batch_rows = (
                rows[slice(*np.searchsorted(rows, [first_row, first_row + image_count]))]
                - first_row
            )
            if len(batch_rows):
                yield (batch if is_in_memory else _decode_record(batch)).select_images(batch_rows)
            first_row += image_count

    def map_file(self) -> "ImageStore":
        """Return a store that memory-maps `file`, and so stays valid after it is unlinked."""
        return ImageStore(pa.memory_map(str(self.file)).read_buffer(), self.memory_batches)


def _build_records(batch: Batch) -> pa.RecordBatch:
    columns = batch.ids, batch.labels or "", batch.groups or "", batch.parts
    return pa.record_batch(
        [
            pa.repeat(column, len(batch.ids))
            if isinstance(column, str)
            else pa.array(column, pa.string())
            for column in columns
        ],
        schema=_RECORD_SCHEMA,
    )


def _check_readable_count(source: Source, image_count: int) -> None:
    """Raise InputError if `source` has no images, or more unreadable than readable files."""
    if image_count == 0 and not source.skipped:
        raise InputError(f"{source.path}: holds no images")
    if image_count < len(source.skipped):
        name, reason = source.skipped[0]
        file_count = image_count + len(source.skipped)
        raise InputError(
            f"{source.path}: {len(source.skipped):,} of {file_count:,} files "
            f"cannot be read, such as {name} ({reason})"
        )


def _convert_batch(batch: Batch) -> tuple[ImageBatch, pa.RecordBatch, np.ndarray]:
    """Return the images of `batch`, their records, and their extrema on each scale."""
    images = make_image_batch(batch.images, batch.alpha, batch.parts)
    if len(invalid_indices := images.find_non_finite()):
        raise InputError(f"{batch.ids[invalid_indices[0]]}: a pixel is missing or not finite")
    return images, _build_records(batch), compute_scale_extrema(images.pixels, images.areas)


def ingest_batches(
    batches: Iterable[Batch],
    source: Source,
    store_path: Path,
    memory_batches: list[ImageBatch] | None = None,
) -> IngestResult:
    """Write `batches` to the file `store_path`, and return their records and metadata.

    If `memory_batches` is a list, the first 256 MiB of batches are appended to it instead of
    written, which saves compression for a caller that packs immediately.
    """
    records: list[pa.RecordBatch] = []
    batch_extrema: list[np.ndarray] = []
    extreme_shapes: set[tuple[int, ...]] = set()

    def iter_batches_to_write() -> Iterator[ImageBatch]:
        image_count = byte_count = 0
        nonempty_batches = (batch for batch in batches if batch.ids)
        for images, batch_records, extrema in map_in_threads(
            _convert_batch, nonempty_batches, threads
        ):
            image_count += len(batch_records)
            byte_count += images.pixels.nbytes
            check_limit(str(source.path), image_count, "patterns")
            records.append(batch_records)
            batch_extrema.append(extrema)
            extreme_shapes.update(
                {tuple(images.shapes.min(axis=0)), tuple(images.shapes.max(axis=0))}
            )
            if memory_batches is not None and byte_count <= _MAX_IN_MEMORY_BYTES:
                memory_batches.append(images)
            else:
                yield images

    threads = min(source.threads, 2)
    with store_path.open("wb") as file, pa.ipc.new_file(file, STORE_SCHEMA) as writer:
        for record in map_in_threads(encode_record, iter_batches_to_write(), threads):
            writer.write(record)
    image_count = sum(map(len, records))
    _check_readable_count(source, image_count)
    metadata = IngestMetadata(
        image_count=image_count,
        range=(
            float(np.array(batch_extrema)[..., 0].min()),
            float(np.array(batch_extrema)[..., 1].max()),
        ),
        ranges=estimate_value_ranges(batch_extrema),
        shape=[int(side) for side in extreme_shapes.pop()] if len(extreme_shapes) == 1 else None,
        skipped=source.skipped,
        ignored=source.ignored,
        notes=source.notes,
        warnings=source.warnings,
        synthetic=source.synthetic,
    )
    return IngestResult(pa.Table.from_batches(records).to_pandas(), metadata)


def _hash_pixels(pixels: np.ndarray) -> str:
    """Return a digest of the shape and values of `pixels`.

    Users' files store the digest, so its definition must never change. It depends only on the
    decoded pixels, not on any preprocessing setting.
    """
    if pixels.dtype != np.uint8:  # a batch is float32 if any of its images needs that
        is_uint8 = (pixels == pixels.clip(0, 255).round()).all()
        pixels = pixels.astype(np.uint8 if is_uint8 else "<f4")
    digest = hashlib.sha256(b"%dx%d:" % pixels.shape + pixels.tobytes())
    return _DIGEST_PREFIX + digest.hexdigest()[:_DIGEST_HEX_DIGIT_COUNT]


def compute_digests(store: ImageStore) -> np.ndarray:
    """Return each input row's `ContentHash.digest`."""
    digests = [
        _hash_pixels(pixels) for batch in store.iter_batches() for pixels in batch.split_images()
    ]
    return np.array(digests, object)


def compute_content_hashes(store: ImageStore) -> list[str]:
    """Return the text of each input row's `ContentHash`."""
    digests = compute_digests(store)
    counts = Counter(digests)
    return [str(ContentHash(digest, counts[digest])) for digest in digests]
