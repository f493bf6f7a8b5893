"""Encode arrays as .npy and PNG files."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy
from PIL import Image

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def write_npy_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, header)


def write_npy(array: np.ndarray, path: Path) -> None:
    """Write `array` to `path`. On a full disk, `np.save` can silently lose the last block."""
    with path.open("wb") as file:
        write_npy_header(file, array.shape, array.dtype)
        file.write(np.ascontiguousarray(array).data)


def encode_pngs(images: np.ndarray) -> Iterator[bytes]:
    """Yield a PNG file for each of `images`: uint8 of shape (N, height, width[, channels])."""
    if images.shape[3:] == (1,):
        images = images[..., 0]
    for pixels in images:
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
        yield buffer.getvalue()
