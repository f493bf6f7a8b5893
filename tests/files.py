"""Write test images and labels in the supported input formats."""

import gzip
import io
import struct
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from glyphscope.dataset.store import ingest_batches
from glyphscope.io.readers import read_batches
from glyphscope.io.source import Source


def encode_idx(array):
    code = {"uint8": 8, "int32": 12}[array.dtype.name]
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write_idx(directory, images, labels, prefix="train", separator="-", compress=gzip.compress):
    directory.mkdir(parents=True, exist_ok=True)
    suffix = ".gz" if compress else ""
    for role, array in ("images", images), ("labels", np.uint8(labels)):
        name = f"{prefix}-{role}{separator}idx{array.ndim}-ubyte{suffix}"
        (directory / name).write_bytes((compress or bytes)(encode_idx(array)))
    return directory


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    pillow_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    pillow_image.save(file, image_format, **options)
    return file.getvalue()


def write_images(directory, images, names):
    for image, name in zip(images, names, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(image if isinstance(image, bytes) else encode_image(image))
    return directory


def write_class_directories(directory, images, labels):
    """Write one PNG file per image, in one subdirectory per label."""
    return write_images(
        directory, images, [f"{label}/{row}.png" for row, label in enumerate(labels)]
    )


def write_npz(path, images, labels, **extra_arrays):
    np.savez(path, images=images, labels=labels, **extra_arrays)
    return path


def make_csv_lines(images, labels, delimiter=",", header="label", is_label_last=False):
    rows = [list(map(str, image.ravel())) for image in images]
    label_cells = list(map(str, labels))
    if header:
        rows.insert(0, [f"pixel{index}" for index in range(images[0].size)])
        label_cells.insert(0, header)
    return [
        delimiter.join([*row, label_cell] if is_label_last else [label_cell, *row])
        for label_cell, row in zip(label_cells, rows, strict=True)
    ]


def make_libsvm_lines(images, labels):
    return [
        f"{label} "
        + " ".join(f"{index + 1}:{image.flat[index]}" for index in np.flatnonzero(image))
        for image, label in zip(images, labels, strict=True)
    ]


def write_lines(path, lines, line_ending="\n", encoding="utf-8"):
    path.write_bytes((line_ending.join(lines) + line_ending).encode(encoding))
    return path


def write_rows(path, rows, delimiter=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lines(path, [delimiter.join(map(str, row)) for row in rows])


def ingest_path(path, **options):
    """Return the records of `path` as lists and its ingest metadata, before label assignment."""
    source = Source(path, **options)
    with tempfile.TemporaryDirectory() as directory:
        result = ingest_batches(read_batches(source), source, Path(directory) / "store")
    return result.records.to_dict("list"), result.ingest_metadata
