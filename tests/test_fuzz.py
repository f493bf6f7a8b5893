"""Truncated and corrupted files either load or raise a single-line InputError."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import files
from glyphscope import InputError, load
from glyphscope.io.corrections import apply_corrections

pytestmark = pytest.mark.slow

TRIAL_COUNT = 150


def corrupt_bytes(data, rng):
    """Return `data` truncated, or with a few bytes inserted, replaced or deleted."""
    data = bytearray(data)
    offset = int(len(data) * rng.random() ** 3)  # biased towards the header
    mutation_type = rng.integers(4)
    if mutation_type == 0:
        return data[:offset]
    special_bytes = b'\n\r,;:" \t-.e09\x00\xff'
    replacement = (
        rng.bytes(rng.integers(1, 5))
        if mutation_type == 1
        else bytes([rng.choice(list(special_bytes))])
    )
    deleted_count = rng.integers(len(replacement) + 1) + (40 if mutation_type == 3 else 0)
    data[offset : offset + deleted_count] = replacement
    return data


def write_sources(directory, images, labels):
    """Write each format, and map its name to the arguments of `load` and the file to corrupt."""
    image_directory = files.write_images(
        directory / "scans", images, [f"{row}.png" for row in range(len(images))]
    )
    manifest = ["path,label,group"] + [
        f"scans/{row}.png,{label},w" for row, label in enumerate(labels)
    ]
    idx_directory = files.write_idx(directory / "idx", images, labels, compress=None)
    np.save(directory / "images.npy", images)
    np.save(directory / "labels.npy", labels)
    class_directory = files.write_class_directories(directory / "classes", images, labels)
    single_files = {
        "csv": files.write_lines(directory / "a.csv", files.make_csv_lines(images, labels)),
        "bare csv": files.write_lines(
            directory / "b.csv", files.make_csv_lines(images, labels, " ", None)
        ),
        "libsvm": files.write_lines(
            directory / "a.libsvm", files.make_libsvm_lines(images, labels)
        ),
        "manifest": files.write_lines(directory / "m.csv", manifest),
        "npy": directory / "images.npy",
        "npz": files.write_npz(directory / "a.npz", images, labels),
        "zip": Path(shutil.make_archive(directory / "a", "zip", class_directory)),
        "tar": Path(shutil.make_archive(directory / "a", "tar", class_directory)),
    }
    return {name: ((path,), path) for name, path in single_files.items()} | {
        "idx images": ((idx_directory,), idx_directory / "train-images-idx3-ubyte"),
        "idx labels": ((idx_directory,), idx_directory / "train-labels-idx1-ubyte"),
        "label file": ((image_directory, directory / "m.csv"), directory / "m.csv"),
    }


@pytest.mark.parametrize(
    "file_format",
    [
        "csv",
        "bare csv",
        "libsvm",
        "manifest",
        "npy",
        "npz",
        "zip",
        "tar",
        "idx images",
        "idx labels",
        "label file",
    ],
)
def test_corrupted_source_loads_or_raises_input_error(tmp_path, small_dataset, file_format):
    arguments, target_path = write_sources(
        tmp_path, small_dataset[0][::-12, ::4, ::4], small_dataset[1][::-12]
    )[file_format]
    assert len(load(*arguments)) == 10
    original_bytes = target_path.read_bytes()
    error_messages = []
    for seed in range(TRIAL_COUNT):
        target_path.write_bytes(corrupt_bytes(original_bytes, np.random.default_rng(seed)))
        try:
            with warnings.catch_warnings(action="ignore"):
                load(*arguments, threads=1)
        except InputError as error:
            error_messages.append(str(error))
    assert error_messages and all(
        "\n" not in message and len(message) < 600 for message in error_messages
    )


def test_corrupted_corrections_apply_intact_lines_or_raise(tmp_path):
    """If a corrupted file is accepted, each of its intact lines is applied."""
    lines = [b"id,label,action,new_label", b"a,1,relabel,2", b"b,2,drop,", b"c,3,relabel,4"]
    decisions = dict(zip(lines[1:], [("a", "2"), ("b", ""), ("c", "4")], strict=True))
    error_messages = []
    applied_count = 0
    for seed in range(4 * TRIAL_COUNT):
        corrupted_bytes = corrupt_bytes(b"\n".join([*lines, b""]), np.random.default_rng(seed))
        (tmp_path / "c.csv").write_bytes(corrupted_bytes)
        records = pd.DataFrame({"id": list("abcd"), "label": list("1234"), "correction": ""})
        try:
            apply_corrections(records, tmp_path / "c.csv", {})
        except InputError as error:
            error_messages.append(str(error))
            continue
        labels = dict(zip(records["id"], records["label"], strict=True))
        intact_decisions = [
            decisions[line] for line in bytes(corrupted_bytes).splitlines() if line in decisions
        ]
        assert set(intact_decisions) <= set(labels.items()), corrupted_bytes
        for image_id, old_label, new_label in zip("abcd", "1234", ["2", "", "4", "4"], strict=True):
            has_altered_label = f"\n{image_id},{old_label},relabel,".encode() in corrupted_bytes
            assert labels[image_id] in (old_label, new_label) or (
                labels[image_id] and has_altered_label
            ), corrupted_bytes
        applied_count += len(intact_decisions)
    assert applied_count > 50 and len(error_messages) > 50
    assert all("c.csv" in message and "\n" not in message for message in error_messages)
