import bz2
import gzip
import json
import lzma
import shutil
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.io import savemat

import files
from glyphscope import InputError, load


@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize("compress", [None, gzip.compress, lzma.compress])
def test_idx_train_split_precedes_test_split(
    tmp_path, small_dataset, assert_loads_small_dataset, separator, compress
):
    images, labels = small_dataset
    files.write_idx(tmp_path, images[100:], labels[100:], "t10k", separator, compress)
    files.write_idx(tmp_path, images[:100], labels[:100], "train", separator, compress)
    assert_loads_small_dataset(tmp_path)


def test_idx_file_is_paired_with_labels_and_read_once(
    tmp_path, small_dataset, assert_loads_small_dataset
):
    files.write_idx(tmp_path, *small_dataset)
    assert_loads_small_dataset(tmp_path / "train-images-idx3-ubyte.gz")
    assert_loads_small_dataset(files.write_idx(tmp_path, *small_dataset, compress=None))


def test_qmnist_writer_ids_become_groups(tmp_path, small_dataset, assert_loads_small_dataset):
    columns = np.zeros((120, 8), np.int32)
    columns[:, 0] = small_dataset[1]
    columns[:, 2] = np.arange(120) % 7 + 300
    (tmp_path / "xnist-images-idx3-ubyte.xz").write_bytes(
        lzma.compress(files.encode_idx(small_dataset[0]))
    )
    (tmp_path / "xnist-labels-idx2-int.xz").write_bytes(lzma.compress(files.encode_idx(columns)))
    assert assert_loads_small_dataset(tmp_path).groups.tolist() == [
        str(writer) for writer in columns[:, 2]
    ]


def test_emnist_is_transposed_and_mapped(tmp_path, small_dataset, assert_loads_small_dataset):
    files.write_idx(
        tmp_path, small_dataset[0].swapaxes(1, 2), small_dataset[1] + 1, "emnist-letters-train"
    )
    lines = [f"{digit + 1} {48 + digit} 97" for digit in range(10)]
    files.write_lines(tmp_path / "emnist-letters-mapping.txt", lines)
    glyphs = load(tmp_path, transpose=True)
    expected = load(files.write_npz(tmp_path / "a.npz", *small_dataset))
    assert glyphs.labels.tolist() == expected.labels.tolist()
    assert np.bitwise_count(glyphs.bits ^ expected.bits).sum(axis=1).mean() < 0.5
    files.write_idx(tmp_path, *small_dataset, "emnist-digits-train")
    with pytest.raises(InputError, match="several sets"):
        load(tmp_path)


LAYOUTS = {
    "0..1": lambda x, y: {"images": x / 255, "labels": y},
    "-1..1": lambda x, y: {"X": np.float32(x) / 127.5 - 1, "y": y.astype(float)},
    "16 bits": lambda x, y: {"images": np.uint16(x) * 257, "labels": y.astype("S")},
    "dark ink": lambda x, y: {"images": 255 - x, "labels": y[:, None]},
    "flat, one-hot": lambda x, y: {"data": x.reshape(120, -1), "target": np.eye(10)[y]},
    "channels last": lambda x, y: {"images": np.stack([x] * 3, axis=3), "labels": y},
    "channels first": lambda x, y: {"images": x[:, None], "labels": y},
    "by column": lambda x, y: {"images": np.asfortranarray(x), "labels": y},
    "unnamed": lambda x, y: {"arr_0": x, "arr_1": y},
    "keras": lambda x, y: {
        "x_test": x[90:],
        "y_test": y[90:],
        "x_train": x[:90],
        "y_train": y[:90],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_npz_layouts_load_identically(tmp_path, small_dataset, assert_loads_small_dataset, layout):
    np.savez_compressed(tmp_path / "set.npz", **LAYOUTS[layout](*small_dataset))
    assert_loads_small_dataset(tmp_path / "set.npz")


@pytest.mark.parametrize("max_value", [1, 16])
def test_bits_are_invariant_to_pixel_value_range(tmp_path, small_dataset, max_value):
    quantised = np.round(small_dataset[0] / 255 * max_value)
    low_range_path = files.write_npz(
        tmp_path / "a.npz", quantised.astype(bool if max_value == 1 else int), small_dataset[1]
    )
    high_range_path = files.write_npz(
        tmp_path / "b.npz", quantised * 1000 / max_value, small_dataset[1]
    )
    assert load(low_range_path).bits.any(axis=1).all()
    np.testing.assert_array_equal(load(low_range_path).bits, load(high_range_path).bits)


def test_npy_images_are_paired_with_labels(tmp_path, small_dataset, assert_loads_small_dataset):
    np.save(tmp_path / "images.npy", small_dataset[0])
    np.save(tmp_path / "labels.npy", small_dataset[1])
    assert_loads_small_dataset(tmp_path)
    assert_loads_small_dataset(tmp_path / "images.npy")
    assert_loads_small_dataset(shutil.make_archive(tmp_path.parent / "pair", "zip", tmp_path))


def test_pickled_arrays_are_rejected(tmp_path, small_dataset):
    path = files.write_npz(tmp_path / "set.npz", small_dataset[0], small_dataset[1].astype(object))
    with pytest.raises(InputError, match="pickled"):
        load(path)


def test_matlab_channel_and_cell_arrays_load(tmp_path, small_dataset, assert_loads_small_dataset):
    images, labels = small_dataset
    savemat(tmp_path / "svhn.mat", {"X": np.stack([images] * 3).transpose(2, 3, 0, 1), "y": labels})
    assert_loads_small_dataset(tmp_path / "svhn.mat")
    cells = np.empty(120, object)
    cells[:] = [np.pad(image, row % 3) for row, image in enumerate(images)]
    savemat(tmp_path / "cells.mat", {"images": cells, "labels": labels})
    assert_loads_small_dataset(tmp_path / "cells.mat")


@pytest.mark.slow
def test_parquet_layouts_load_identically(tmp_path, small_dataset, assert_loads_small_dataset):
    images, labels = small_dataset
    pixel_table = pd.DataFrame(images.reshape(120, -1), np.arange(120) * 2).add_prefix("p")
    pixel_table.assign(Label=labels).to_parquet(tmp_path / "wide.parquet")
    assert_loads_small_dataset(tmp_path / "wide.parquet")
    list_columns = {"pixels": images.reshape(120, -1).tolist(), "label": labels}
    parquet.write_table(pa.table(list_columns), tmp_path / "lists.parquet")
    assert_loads_small_dataset(tmp_path / "lists.parquet")
    cells = [{"bytes": files.encode_image(image), "path": None} for image in images]
    names = {"info": {"features": {"label": {"names": list("9876543210")}}}}
    table = pa.table(
        {"image": cells, "label": 9 - labels}, metadata={"huggingface": json.dumps(names)}
    )
    parquet.write_table(table, tmp_path / "hub.parquet")
    assert_loads_small_dataset(tmp_path / "hub.parquet")


@pytest.mark.parametrize("name", ["digits.libsvm", "digits.txt", "digits.bz2"])
def test_libsvm_loads_under_any_suffix(tmp_path, small_dataset, assert_loads_small_dataset, name):
    text = "\n".join(files.make_libsvm_lines(*small_dataset)).encode()
    (tmp_path / name).write_bytes(bz2.compress(text) if name.endswith("bz2") else text)
    assert_loads_small_dataset(tmp_path / name)


def test_libsvm_shape_is_inferred_with_trailing_blank_rows(tmp_path, small_dataset):
    images = small_dataset[0].copy()
    images[:, 23:] = 0
    sparse = load(
        files.write_lines(tmp_path / "a.libsvm", files.make_libsvm_lines(images, small_dataset[1]))
    )
    np.testing.assert_array_equal(
        sparse.bits, load(files.write_npz(tmp_path / "a.npz", images, small_dataset[1])).bits
    )


def test_non_square_rows_require_shape(tmp_path, small_dataset, assert_loads_small_dataset):
    non_square_rows = np.pad(small_dataset[0], ((0, 0), (1, 1), (0, 0))).reshape(120, -1)
    path = files.write_npz(tmp_path / "tall.npz", non_square_rows, small_dataset[1])
    with pytest.raises(InputError, match="840 pixels.*`shape"):
        load(path)
    assert_loads_small_dataset(path, shape=(30, 28))


CORRUPTIONS = {
    "web page": lambda data: b"<!DOCTYPE html><html>403 Forbidden</html>",
    "cut off": lambda data: data[: len(data) // 2],
    "is empty": lambda data: b"",
    "past the limit": lambda data: struct.pack(">2xBB3I", 8, 3, 2**31, 28, 28),
    "pixels in one image": lambda data: struct.pack(">2xBB3I", 8, 3, 120, 10**5, 10**5),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_idx_raises_single_line_error(tmp_path, small_dataset, cause):
    path = files.write_idx(tmp_path, *small_dataset) / "train-images-idx3-ubyte.gz"
    path.write_bytes(CORRUPTIONS[cause](path.read_bytes()))
    with pytest.raises(InputError, match=f"^train-images-idx3-ubyte.gz: [^\n]*{cause}[^\n]*$"):
        load(tmp_path)


def test_label_count_mismatch_is_rejected(tmp_path, small_dataset):
    with pytest.raises(InputError, match="labels-idx1.* 120 entries.* 119 images"):
        load(files.write_idx(tmp_path, small_dataset[0][1:], small_dataset[1]))


def test_nan_pixel_error_includes_row_id(tmp_path, small_dataset):
    images = small_dataset[0].astype(float)
    images[17, 0, 0] = np.nan
    with pytest.raises(InputError, match="set.npz:images:17"):
        load(files.write_npz(tmp_path / "set.npz", images, small_dataset[1]))
