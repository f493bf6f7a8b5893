"""List and stream the arrays in IDX, .npy, .npz, HDF5 and MATLAB files, without unpickling."""

import io
import math
import struct
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tokenize import TokenError
from typing import IO, TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, check_limit
from glyphscope.io.names import infer_role, strip_compression_suffix
from glyphscope.io.source import BATCH_PIXELS

if TYPE_CHECKING:
    import h5py


_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

EXTERNAL_STORAGE_REASON = "is kept in another file, which is never opened; save it in this one"

_MATLAB_OBJECT_REASON = (
    "is a MATLAB object, such as a `categorical`; save it through `cellstr` or `double`"
)


class LazyArray(NamedTuple):
    """An array whose values are read on demand."""

    name: str  # `FILE` or `FILE:KEY`
    shape: tuple[int, ...]
    iter_chunks: Callable[[], Iterator[np.ndarray]]  # yields slices along the first axis
    is_ragged: bool = False  # items are arrays of different shapes, as in a MATLAB cell array
    is_column_major: bool = False  # images were flattened in Fortran order, as by MATLAB's `img(:)`
    error_message: str = ""  # if set, the reason that the array is unreadable

    def read_all(self) -> np.ndarray:
        check_limit(self.name, math.prod(self.shape), "bytes that must be read at once")
        return np.concatenate(list(self.iter_chunks()))


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran_order: bool


def wrap_array(name: str, values: np.ndarray) -> LazyArray:
    """Wrap `values` in a LazyArray with chunks of about `BATCH_PIXELS` elements."""
    rows_per_chunk = max(1, BATCH_PIXELS // max(1, math.prod(values.shape[1:])))
    starts = range(0, len(values), rows_per_chunk)
    return LazyArray(
        name, values.shape, lambda: (values[start : start + rows_per_chunk] for start in starts)
    )


def make_unreadable_array(name: str, error_message: str) -> LazyArray:
    """Return a placeholder that raises InputError with `error_message` when it is read."""

    def raise_error() -> NoReturn:
        raise InputError(f"{name}: {error_message}")

    return LazyArray(name, (0,), raise_error, error_message=error_message)


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError(f"expected {size:,} more bytes; got {len(data):,}")
    return data


def _read_array_header(file: IO[bytes], name: str) -> _ArrayHeader:
    magic = _read_exactly(file, 4)
    if magic == b"\x93NUM":
        file.seek(0)
        try:
            major_version, _ = np.lib.format.read_magic(file)
            read_header = getattr(np.lib.format, f"read_array_header_{min(major_version, 2)}_0")
            shape, is_fortran_order, dtype = read_header(file)
        except (ValueError, AttributeError, SyntaxError, TypeError, TokenError) as error:
            raise EOFError("invalid .npy header") from error
        return _ArrayHeader(shape, dtype, is_fortran_order)
    if magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 1 <= magic[3] <= 4:
        raise InputError(f"{name}: expected an IDX or NumPy magic number; got {magic!r}")
    shape = struct.unpack(f">{magic[3]}I", _read_exactly(file, 4 * magic[3]))
    return _ArrayHeader(shape, np.dtype(_IDX_TYPES[magic[2]]), False)


def _iter_array_chunks(entry: Entry) -> Iterator[np.ndarray]:
    with entry.open() as file:
        shape, dtype, is_fortran_order = _read_array_header(file, entry.name)
        if dtype.hasobject:
            raise InputError(
                f"{entry.name}: holds pickled Python objects, which are never loaded; "
                "save it as an array of numbers or of text"
            )
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if min(*shape, row_bytes) <= 0:
            raise InputError(f"{entry.name}: the array of shape {shape} is empty")
        check_limit(entry.name, shape[0] * row_bytes, "bytes when decompressed")
        rows_per_chunk = shape[0] if is_fortran_order else max(1, BATCH_PIXELS // row_bytes)
        check_limit(entry.name, rows_per_chunk * row_bytes, "bytes that must be read at once")
        for start_row in range(0, shape[0], rows_per_chunk):
            values = np.frombuffer(
                _read_exactly(file, min(rows_per_chunk, shape[0] - start_row) * row_bytes), dtype
            )
            yield values.reshape(-1, *shape[1:], order="F" if is_fortran_order else "C")
        if file.read(1):  # reading to the end also makes a decompressor verify its checksum
            raise EOFError(f"it holds more data than the shape {shape} in its header")


def _make_streamed_array(entry: Entry) -> LazyArray:
    with entry.open() as file:
        shape = _read_array_header(file, entry.name).shape
    check_limit(entry.name, math.prod(shape[:1]), "patterns")
    check_limit(entry.name, math.prod(shape[1:]), "pixels in one image")
    return LazyArray(entry.name, shape, partial(_iter_array_chunks, entry))


@contextmanager
def _open_npz_member(entry: Entry, member: str) -> Iterator[IO[bytes]]:
    with entry.open() as file, zipfile.ZipFile(file) as archive:
        try:
            member_file = archive.open(member)
        except RuntimeError as error:  # encrypted, or an unsupported compression method
            raise zipfile.BadZipFile(error) from None
        with member_file:
            yield member_file


def _list_npz_arrays(entry: Entry) -> list[LazyArray]:
    with entry.open() as file, zipfile.ZipFile(file) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
    return [
        _make_streamed_array(
            Entry(f"{entry.name}:{member[:-4]}", 0, partial(_open_npz_member, entry, member))
        )
        for member in members
    ]


def list_arrays(entry: Entry) -> list[LazyArray]:
    """Return the arrays in `entry` that have at least one dimension."""
    name = strip_compression_suffix(entry.name.lower())
    if name.endswith(".mat"):
        return list_matlab_arrays(entry)
    with entry.open() as file:
        is_hdf5 = file.read(4) == b"\x89HDF" or name.endswith((".h5", ".hdf5", ".hdf"))
    if is_hdf5:
        return list_hdf5_arrays(entry)
    arrays = _list_npz_arrays(entry) if name.endswith(".npz") else [_make_streamed_array(entry)]
    return [array for array in arrays if array.shape]


@contextmanager
def open_hdf5(entry: Entry) -> Iterator["h5py.File"]:
    import h5py

    with entry.open() as file:
        if not isinstance(file, io.FileIO | io.BufferedReader):  # compressed streams seek slowly
            check_limit(entry.name, entry.size, "bytes that must be read at once")
            file = io.BytesIO(file.read())
        try:
            with h5py.File(file) as contents:
                yield contents
        except (KeyError, RuntimeError, TypeError, OverflowError, SystemError) as error:
            raise EOFError(error) from None  # h5py has no single exception type for corruption


def has_external_storage(dataset: "h5py.Dataset") -> bool:
    return bool(dataset.external or dataset.is_virtual)


def list_hdf5_members(file: "h5py.File") -> dict[str, "h5py.HLObject | None"]:
    """Map the path of each group and dataset to its object, or to None if it is external."""
    import h5py

    links: dict[str, object] = {}
    file.visititems_links(links.__setitem__)
    objects_by_path: dict[str, h5py.HLObject | None] = {}
    for path, link in links.items():
        if isinstance(link, h5py.ExternalLink):
            objects_by_path[path] = None
        elif isinstance(link, h5py.HardLink):  # a soft link is an alias of another member
            item = file[path]
            objects_by_path[path] = (
                None if isinstance(item, h5py.Dataset) and has_external_storage(item) else item
            )
    return objects_by_path


def _iter_hdf5_chunks(entry: Entry, path: str) -> Iterator[np.ndarray]:
    import h5py

    with open_hdf5(entry) as file:
        dataset = file[path]
        values = (
            dataset.asstr(entry.encoding) if h5py.check_string_dtype(dataset.dtype) else dataset
        )
        rows_per_chunk = max(1, BATCH_PIXELS // math.prod(dataset.shape[1:]))
        for start_row in range(0, len(dataset), rows_per_chunk):
            yield values[start_row : start_row + rows_per_chunk]


def list_hdf5_arrays(entry: Entry) -> list[LazyArray]:
    import h5py

    arrays = []
    with open_hdf5(entry) as file:
        for path, item in list_hdf5_members(file).items():
            name = f"{entry.name}:{path}"
            if item is None:
                arrays.append(make_unreadable_array(name, EXTERNAL_STORAGE_REASON))
            elif isinstance(item, h5py.Dataset) and item.shape and item.size:
                check_limit(name, item.shape[0], "patterns")
                check_limit(name, item.size * item.dtype.itemsize, "bytes when decompressed")
                check_limit(name, math.prod(item.shape[1:]), "pixels in one image")
                arrays.append(LazyArray(name, item.shape, partial(_iter_hdf5_chunks, entry, path)))
    return arrays


def _convert_cell_array(name: str, cells: np.ndarray) -> LazyArray:
    """Convert a cell array with one image or one label per cell."""
    if any(np.size(cell) > 1 for cell in cells):
        return wrap_array(name, cells)._replace(is_ragged=True)
    values = [np.asarray(cell).item() if np.size(cell) else "" for cell in cells]
    labels = [
        int(value) if isinstance(value, float) and value.is_integer() else value for value in values
    ]
    return wrap_array(name, np.array(labels, object))


def _iter_variable_arrays(name: str, value: Any) -> Iterator[LazyArray]:
    """Yield the arrays in the MATLAB variable `value`, recursing into structs."""
    from scipy.io.matlab import MatlabOpaque
    from scipy.sparse import issparse

    if issparse(value):
        check_limit(name, 8 * math.prod(value.shape), "bytes that must be read at once")
        value = value.toarray()
    if isinstance(value, MatlabOpaque):
        yield make_unreadable_array(name, _MATLAB_OBJECT_REASON)
    elif isinstance(value, str) and infer_role(name.rpartition(":")[2]) == "labels":
        yield wrap_array(name, np.array(list(value)))  # one character per image
    elif not isinstance(value, np.ndarray) or not value.size:
        return
    elif value.dtype.names:
        for field in value.dtype.names:
            yield from _iter_variable_arrays(
                f"{name}/{field}", value[field] if value.ndim else value[field].item()
            )
    elif value.ndim and value.dtype == object:
        yield _convert_cell_array(name, value.ravel("F"))
    elif value.ndim and value.dtype.kind == "U":  # the rows of a character matrix are padded
        yield wrap_array(name, np.char.rstrip(value))
    elif value.ndim:
        yield wrap_array(name, value)


def _iter_v7_arrays(entry: Entry) -> Iterator[LazyArray]:
    """Yield the arrays of a .mat file of version 7 or earlier."""
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import MatlabOpaque

    with entry.open() as file:
        contents = io.BytesIO(file.read())
    try:
        with suppress(TypeError):  # `whosmat` fails on a MATLAB object
            size = sum(math.prod(shape) for _, shape, _ in whosmat(contents))
            check_limit(entry.name, size, "bytes that must be read at once")
        with warnings.catch_warnings(action="ignore"):
            variables = loadmat(contents, squeeze_me=True)
    except InputError:
        raise
    except Exception as error:  # SciPy has no single exception type for corruption
        raise InputError(f"{entry.name}: the file is cut off or damaged ({error})") from None
    for key, value in variables.items():
        if isinstance(value, MatlabOpaque) and key == "None":  # the name is in the first field
            key = bytes(value.flat[0][0]).decode(errors="replace")
        if not key.startswith("__"):
            yield from _iter_variable_arrays(f"{entry.name}:{key}", value)


def _read_v73_variable(dataset: Any, name: str, in_cell: bool = False) -> Any:
    """Return `dataset` as `loadmat` would return the variable. MATLAB stores the axes reversed."""
    import h5py

    if not isinstance(dataset, h5py.Dataset) or dataset.attrs.get("MATLAB_empty"):
        return np.array([])
    if has_external_storage(dataset):
        raise InputError(f"{name}: {EXTERNAL_STORAGE_REASON}")
    check_limit(name, dataset.size * dataset.dtype.itemsize, "bytes that must be read at once")
    values = np.asarray(dataset[()]).T
    if dataset.attrs.get("MATLAB_class") in (b"char", "char"):
        rows = [row.astype("<u2").tobytes().decode("utf-16-le") for row in np.atleast_2d(values)]
        return rows[0] if len(rows) == 1 else np.array(rows)
    if not h5py.check_ref_dtype(dataset.dtype):
        return values.squeeze()
    cells = np.empty(0 if in_cell else values.size, object)
    for index, reference in zip(range(len(cells)), values.ravel("F"), strict=False):
        cells[index] = _read_v73_variable(dataset.file[reference], name, in_cell=True)
    return cells


def _iter_v73_arrays(entry: Entry) -> Iterator[LazyArray]:
    """Yield the arrays of a .mat file of version 7.3, which is an HDF5 file."""
    with open_hdf5(entry) as file:
        for path, item in list_hdf5_members(file).items():
            name = f"{entry.name}:{path}"
            if path.startswith("#") or (item and "MATLAB_sparse" in item.parent.attrs):
                continue  # internal storage of cells, objects and sparse matrices
            if item is None:
                yield make_unreadable_array(name, EXTERNAL_STORAGE_REASON)
            elif "MATLAB_object_decode" in item.attrs:
                yield make_unreadable_array(name, _MATLAB_OBJECT_REASON)
            elif "MATLAB_sparse" in item.attrs:
                yield make_unreadable_array(name, "is a sparse matrix; save it through `full`")
            else:
                yield from _iter_variable_arrays(name, _read_v73_variable(item, name))


def list_matlab_arrays(entry: Entry) -> list[LazyArray]:
    check_limit(entry.name, entry.size, "bytes that must be read at once")
    with entry.open() as file:
        header = file.read(128)
    is_hdf5 = header[124:] in (b"\0\2IM", b"\2\0MI") or header.startswith(
        (b"MATLAB 7.3", b"\x89HDF")
    )
    # MATLAB and Octave flatten images in column-major order; NumPy, and so `savemat`, in row-major.
    is_from_scipy = header.startswith(b"MATLAB 5.0 MAT-file Platform: ")
    arrays = _iter_v73_arrays(entry) if is_hdf5 else _iter_v7_arrays(entry)
    return [array._replace(is_column_major=not is_from_scipy) for array in arrays]
