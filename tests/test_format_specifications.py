"""Parquet, LIBSVM and ARFF are read as their specifications and their usual writers define them."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table
from sklearn.datasets import dump_svmlight_file

import files
from glyphscope import InputError, load
from glyphscope.io.readers import parquet, read_batches
from glyphscope.io.source import Source

# 9 x 4 = 36 is a square number, so ignoring the declared shape would give 6 x 6 without an error.
IMAGES = np.random.default_rng(0).integers(1, 256, (3, 9, 4), np.uint8)


def read_pixels(path, **options):
    return np.concatenate([batch.images for batch in read_batches(Source(path, **options))])


def write_parquet(directory, labels, images=None, schema=None):
    images = list(map(files.encode_image, IMAGES)) if images is None else images
    write_table(pa.table({"image": images, "label": labels}, schema), directory / "a.parquet")
    return directory / "a.parquet"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[0, 1], [1, 0], [0, 1]], ["1", "0", "1"]),
        ([[0, 0, 1], [0, 0, 0], None], ["2", "", ""]),
        ([[7], [], [3]], ["7", "", "3"]),
    ],
)
def test_label_lists_do_not_depend_on_batches(tmp_path, monkeypatch, cells, expected):
    monkeypatch.setattr(parquet, "_ROWS_PER_BATCH", 2)
    assert files.ingest_path(write_parquet(tmp_path, cells))[0]["label"] == expected


@pytest.mark.parametrize(
    "cells", [[[0], [1, 2], [0]], [[1, 2], [0, 2], [1, 2]], [[1, 1], [0, 1], [1, 0]]]
)
def test_multi_label_columns_are_rejected(tmp_path, cells):
    with pytest.raises(InputError, match="`label` has several labels in a row"):
        load(write_parquet(tmp_path, cells))


@pytest.mark.parametrize("permutation", [[0, 1], [1, 0]])
@pytest.mark.parametrize("tensor_type", ["fixed", "variable"])
def test_tensors_have_their_logical_shape(tmp_path, tensor_type, permutation):
    rows = IMAGES.reshape(3, -1).tolist()
    if tensor_type == "fixed":
        tensor = pa.fixed_shape_tensor(pa.uint8(), [9, 4], permutation=permutation)
        column = pa.ExtensionArray.from_storage(tensor, pa.array(rows, tensor.storage_type))
        field = pa.field("image", tensor)
    else:
        storage = pa.struct({"data": pa.list_(pa.uint8()), "shape": pa.list_(pa.int32(), 2)})
        column = pa.array([{"data": row, "shape": [9, 4]} for row in rows], storage)
        metadata = {
            "ARROW:extension:name": "arrow.variable_shape_tensor",
            "ARROW:extension:metadata": f'{{"permutation": {permutation}}}',
        }
        field = pa.field("image", storage, metadata=metadata)
    path = write_parquet(tmp_path, list("ABC"), column, pa.schema([field, ("label", pa.string())]))
    assert np.array_equal(read_pixels(path), [image.transpose(permutation) for image in IMAGES])


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("stroke_columns", [slice(0, 6), slice(1, 5)])
def test_libsvm_index_base_with_blank_corners(tmp_path, zero_based, stroke_columns):
    images = np.zeros((2, 6, 6), np.uint8)
    images[:, 1:5, 2:4] = 100
    images[0, 2, stroke_columns] = 255
    path = tmp_path / "a.libsvm"
    dump_svmlight_file(
        images.reshape(2, -1).astype(float), [0, 1], str(path), zero_based=zero_based
    )
    assert np.array_equal(read_pixels(path, shape=(6, 6)), images)


def test_arff_accepts_integer_attributes_dates_and_weights(tmp_path):
    header = [f"@ATTRIBUTE\t'p {n}' INTEGER" for n in range(36)]
    header += ["@attribute day date 'yyyy-MM-dd'", "@attribute class {A,integer}"]
    rows = [",".join(map(str, image.ravel() / 255)) + ",2020-01-01,A, {2}" for image in IMAGES]
    path = files.write_lines(tmp_path / "a.arff", ["@relation a", *header, "@data", *rows])
    assert np.array_equal(read_pixels(path, shape=(9, 4)), np.float32(IMAGES / 255))
