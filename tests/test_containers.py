"""HDF5, MATLAB and Parquet files in the layouts that their native tools write."""

import struct

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.io import savemat
from scipy.sparse import csr_array

import files
from glyphscope import InputError, load
from glyphscope.io.readers.parquet import list_parquet_files


def test_hdf5_groups_are_splits(tmp_path, small_dataset, assert_loads_small_dataset):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        for split, rows in ("test", slice(90, None)), ("train", slice(90)):
            file.create_dataset(
                f"{split}/data", data=small_dataset[0][rows].reshape(-1, 784), compression=1
            )
            file[f"{split}/target"] = list(map(str, small_dataset[1][rows]))
        file["mean"] = small_dataset[0][:1]
        file["train/above"] = h5py.SoftLink("/")
    assert_loads_small_dataset(tmp_path / "set.h5")
    records, metadata = files.ingest_path(tmp_path)
    assert records["part"] == ["train"] * 90 + ["test"] * 30
    assert metadata.ignored == ["set.h5:mean"]


@pytest.mark.parametrize("storage_type", ["link", "storage", "virtual"])
def test_hdf5_external_storage_is_rejected(tmp_path, small_dataset, storage_type):
    external_path = str(tmp_path / "other.h5")
    raw_path = str(tmp_path / "raw")
    small_dataset[0].tofile(raw_path)
    with h5py.File(external_path, "w") as file:
        file["x"] = small_dataset[0]
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["y"] = small_dataset[1]
        if storage_type == "link":
            file["x"] = h5py.ExternalLink(external_path, "x")
        elif storage_type == "storage":
            file.create_dataset("x", small_dataset[0].shape, "u1", external=raw_path)
        else:
            layout = h5py.VirtualLayout(small_dataset[0].shape, "u1")
            layout[:] = h5py.VirtualSource(external_path, "x", small_dataset[0].shape)
            file.create_virtual_dataset("x", layout)
    with pytest.raises(InputError, match="set.h5:x is kept in another file"):
        load(tmp_path / "set.h5")


def save_v7(path, variables):
    """Save `variables` as a version 7 file with MATLAB's own header, not SciPy's."""
    savemat(path, variables)
    header = b"MATLAB 5.0 MAT-file, Platform: GLNXA64".ljust(116)
    path.write_bytes(header + path.read_bytes()[116:])


def save_v73(path, variables):
    """Save `variables` as version 7.3: axes reversed, text as UTF-16, cells as references."""

    def write_variable(group, name, value):
        if isinstance(value, dict):
            subgroup = group.create_group(name)
            return [write_variable(subgroup, *field) for field in value.items()]
        if isinstance(value, str):
            group[name] = np.array([list(map(ord, value))], np.uint16).T
            group[name].attrs["MATLAB_class"] = np.bytes_("char")
        elif value.dtype == object:
            reference_group = file.require_group("#refs#")
            cells = [
                write_variable(reference_group, str(len(reference_group)), cell).ref
                for cell in value
            ]
            group.create_dataset(name, data=[cells], dtype=h5py.ref_dtype)
        else:
            group[name] = np.atleast_2d(value).T
        return group[name]

    with h5py.File(path, "w", userblock_size=512) as file:
        for variable in variables.items():
            write_variable(file, *variable)
    with path.open("r+b") as raw_file:
        raw_file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def make_cell_array(values):
    return np.fromiter(values, object)


MATLAB_LAYOUTS = {
    "rows by img(:)": lambda x, y: {"X": x.swapaxes(1, 2).reshape(120, -1), "y": y},
    "columns by img(:)": lambda x, y: {"X": x.T.reshape(-1, 120), "y": np.eye(10)[y].T},
    "H x W x N": lambda x, y: {"images": np.moveaxis(x, 0, 2), "labels": "".join(map(str, y))},
    "cells": lambda x, y: {"digits": make_cell_array(x), "labels": make_cell_array(map(str, y))},
    "cells of numbers": lambda x, y: {
        "images": make_cell_array(x),
        "labels": make_cell_array(y[:, None] * 1.0),
    },
    "structs": lambda x, y: {
        "dataset": {
            "test": {"images": x[90:], "labels": y[90:]},
            "train": {"images": x[:90], "labels": y[:90]},
        }
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_v7, save_v73])
@pytest.mark.parametrize("layout", MATLAB_LAYOUTS)
def test_matlab_layouts_load_identically(
    tmp_path, small_dataset, assert_loads_small_dataset, layout, save
):
    save(tmp_path / "set.mat", MATLAB_LAYOUTS[layout](*small_dataset))
    assert_loads_small_dataset(tmp_path / "set.mat")


def test_savemat_rows_are_read_in_row_major_order(
    tmp_path, small_dataset, assert_loads_small_dataset
):
    savemat(
        tmp_path / "set.mat",
        {"fea": csr_array(small_dataset[0].reshape(120, -1) * 1.0), "gnd": small_dataset[1]},
    )
    assert_loads_small_dataset(tmp_path / "set.mat")
    assert "`transpose`" in files.ingest_path(tmp_path / "set.mat")[1].warnings[0]


def test_matlab_struct_array_loads(tmp_path, small_dataset, assert_loads_small_dataset):
    glyphs = np.array(
        list(zip(*small_dataset, strict=True)), [("image", object), ("label", object)]
    )
    save_v7(tmp_path / "set.mat", {"glyphs": glyphs})
    assert_loads_small_dataset(tmp_path / "set.mat")


def test_matlab_images_are_paired_with_label_file(
    tmp_path, small_dataset, assert_loads_small_dataset
):
    save_v7(tmp_path / "digits.mat", {"stack": np.moveaxis(small_dataset[0], 0, 2)})
    labels = files.write_lines(tmp_path / "labels.txt", map(str, small_dataset[1]))
    assert_loads_small_dataset(tmp_path)
    assert_loads_small_dataset(tmp_path / "digits.mat", labels=labels)


def add_categorical(path, name):
    """Append an opaque MATLAB `categorical` variable called `name` to the file `path`."""

    def encode_element(type_code, data):
        return struct.pack("<2I", type_code, len(data)) + data.ljust(-(-len(data) // 8) * 8, b"\0")

    savemat(temporary_path := path.with_suffix(".tmp"), {"a": np.uint32([[1]])})
    elements = [encode_element(6, struct.pack("<2I", 17, 0))]
    elements += [encode_element(1, text.encode()) for text in (name, "MCOS", "categorical")]
    path.write_bytes(
        path.read_bytes()
        + encode_element(14, b"".join(elements) + temporary_path.read_bytes()[128:])
    )


def test_matlab_object_is_skipped_unless_required(
    tmp_path, small_dataset, assert_loads_small_dataset
):
    save_v7(path := tmp_path / "set.mat", {"x": small_dataset[0], "y": small_dataset[1]})
    add_categorical(path, "labels")
    assert_loads_small_dataset(path)
    assert [name for name, _ in files.ingest_path(path)[1].skipped] == ["set.mat:labels"]
    save_v7(path, {"x": small_dataset[0]})
    add_categorical(path, "labels")
    with pytest.raises(InputError, match="set.mat:labels: .*`cellstr`"):
        load(path)


@pytest.mark.parametrize("representation", ["encoded", "list", "wide"])
def test_parquet_image_column_is_detected_and_minus_one_is_unlabelled(
    tmp_path, small_dataset, representation
):
    rows = small_dataset[0].reshape(120, -1)
    images = {
        "encoded": {
            "hash": [b"ab"] * 120,
            "image": [files.encode_image(x) for x in small_dataset[0]],
        },
        "list": {"glyph": rows.tolist()},
        "wide": {f"p{n}": column for n, column in enumerate(rows.T)},
    }[representation]
    other_columns = {"bbox": [[0, 0, 28, 28]] * 120, "size": [{"width": 28}] * 120}
    table = pa.table(other_columns | images | {"label": [-1, *small_dataset[1][1:]]})
    parquet.write_table(table, path := tmp_path / "set.parquet")
    records, metadata = files.ingest_path(path)
    assert (records["label"], metadata.shape) == (["", *map(str, small_dataset[1][1:])], [28, 28])
    assert list_parquet_files(path) == []


def test_minus_one_and_one_are_two_classes(tmp_path, small_dataset):
    table = pd.DataFrame(
        {"pixels": small_dataset[0].reshape(120, -1).tolist(), "label": [-1, 1] * 60}
    )
    table.to_parquet(tmp_path / "set.parquet")
    assert load(tmp_path / "set.parquet").labels.tolist() == ["-1", "1"] * 60


@pytest.mark.slow
@pytest.mark.parametrize("make_cell", [str, lambda name: {"bytes": None, "path": name}])
def test_parquet_image_paths_are_resolved(
    tmp_path, small_dataset, assert_loads_small_dataset, make_cell
):
    names = [f"scans/{row}.png" for row in range(120)]
    files.write_images(tmp_path, small_dataset[0], names)
    table = pa.table(
        {"image": [*map(make_cell, [*names, "gone.png"])], "label": [*small_dataset[1], 0]}
    )
    parquet.write_table(table, path := tmp_path / "set.parquet")
    for source in path, tmp_path:
        assert assert_loads_small_dataset(source).ids.tolist() == names
        metadata = files.ingest_path(source)[1]
        assert (metadata.skipped, metadata.ignored) == ([("gone.png", "no such file")], [])
    assert list_parquet_files(path)[:-1] == [(name, tmp_path / name) for name in names]
