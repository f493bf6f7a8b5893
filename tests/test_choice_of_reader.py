"""Selection of the files to read in a directory, and reporting of the others."""

import bz2
import lzma

import numpy as np
import pytest

import files
from glyphscope import InputError, load
from glyphscope.io.names import infer_split, parse_split_name


def test_split_is_inferred_from_directory_name():
    directory_names = {
        "train": ["train", "Train Images", "trainingSet", "mnist_train", "trainset"],
        "test": ["test_data", "Test Images 3360x32x32"],
        "validation": ["val2017"],
        "": ["contest", "latest", "trainer", "train_test_split"],
    }
    for split, names in directory_names.items():
        assert {parse_split_name(name) for name in names} == {split}
        assert {infer_split(f"{name}/images.npy") for name in names} == {split}
    assert [infer_split(name) for name in ("latest.csv", "a.npz:Xtest")] == ["", "test"]


def test_libsvm_t_suffix_is_test_split(tmp_path, small_dataset, assert_loads_small_dataset):
    lines = files.make_libsvm_lines(*small_dataset)
    for name, split_lines in ("mnist.bz2", lines[:90]), ("mnist.t.bz2", lines[90:]):
        (tmp_path / name).write_bytes(bz2.compress("\n".join(split_lines).encode()))
    assert_loads_small_dataset(tmp_path)
    assert files.ingest_path(tmp_path)[0]["part"] == ["train"] * 90 + ["test"] * 30


def test_compressed_duplicates_are_ignored(tmp_path, small_dataset, assert_loads_small_dataset):
    raw_directory = files.write_idx(
        tmp_path / "QMNIST" / "raw", *small_dataset, "xnist", compress=None
    )
    for path in list(raw_directory.iterdir()):
        path.with_suffix(".xz").write_bytes(lzma.compress(path.read_bytes()))
    assert_loads_small_dataset(tmp_path)
    assert [name[-3:] for name in files.ingest_path(tmp_path)[1].ignored] == [".xz"] * 2


@pytest.mark.slow
def test_each_split_is_read_in_one_format(tmp_path, small_dataset, assert_loads_small_dataset):
    images, labels = small_dataset
    files.write_npz(tmp_path / "test.npz", images[90:], labels[90:], weights=np.ones(30))
    files.write_lines(tmp_path / "train.csv", files.make_csv_lines(images[:90], labels[:90]))
    files.write_lines(tmp_path / "test.csv", files.make_csv_lines(images[90:], labels[90:]))
    files.write_images(tmp_path, images[:1], ["preview.png"])
    (tmp_path / "notes.txt").write_bytes("Erläuterung".encode("cp1252"))
    assert_loads_small_dataset(tmp_path)
    metadata = files.ingest_path(tmp_path)[1]
    assert [name for name, _ in metadata.skipped] == ["test.csv"]
    assert sorted(metadata.ignored) == ["notes.txt", "preview.png", "test.npz:weights"]
    assert any("test.csv" in note and "`members`" in note for note in metadata.warnings)
    ignored_names = files.ingest_path(tmp_path, members="*.csv")[1].ignored
    assert sorted(ignored_names) == ["notes.txt", "preview.png", "test.npz"]


def test_array_file_among_many_images_warns(tmp_path, small_dataset, assert_loads_small_dataset):
    files.write_npz(
        files.write_class_directories(tmp_path, *small_dataset) / "more.npz", *small_dataset
    )
    assert_loads_small_dataset(tmp_path)
    assert "more.npz holds glyphs" in files.ingest_path(tmp_path)[1].warnings[0]


def test_few_images_are_read_if_no_other_file_has_pixels(tmp_path, small_dataset):
    names = [f"{row % 2}/{row}.png" for row in range(6)]
    files.write_images(tmp_path, small_dataset[0][:6], names)
    np.save(tmp_path / "weights.npy", np.ones(6))
    files.write_rows(tmp_path / "sizes.txt", [[28, 28]] * 6)
    assert sorted(files.ingest_path(tmp_path)[0]["id"]) == sorted(names)


@pytest.mark.parametrize("name", ["test.csv", "test.txt", "test.npz", "test.h5", "test.parquet"])
def test_unreadable_data_file_raises_input_error(tmp_path, small_dataset, name):
    lines = files.make_csv_lines(*small_dataset)
    files.write_lines(tmp_path / "train.csv", lines)
    files.write_lines(tmp_path / name, lines, encoding="utf-16")
    with pytest.raises(InputError, match=name):
        load(tmp_path)


def test_shards_of_a_split_are_concatenated(tmp_path, small_dataset, assert_loads_small_dataset):
    for shard in range(3):
        shard_arrays = (values[40 * shard : 40 * shard + 40] for values in small_dataset)
        files.write_npz(tmp_path / f"train_{shard}.npz", *shard_arrays)
    assert_loads_small_dataset(tmp_path)
