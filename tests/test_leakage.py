"""Findings and tables about duplicates and about leaks between a set's existing parts."""

import numpy as np
import pytest

from glyphscope import audit, load


def compute_naive_error(glyphs, test_indices, is_allowed):
    """Return the 1-NN error of `test_indices`, over the neighbors that `is_allowed` permits."""
    distances = np.bitwise_count(glyphs.bits[test_indices, None] ^ glyphs.bits).sum(axis=2)
    distances = np.where(is_allowed, distances, np.inf)
    is_nearest = distances == distances.min(axis=1, keepdims=True)
    is_mismatch = glyphs.labels[test_indices, None] != glyphs.labels
    return np.mean((is_nearest & is_mismatch).sum(axis=1) / is_nearest.sum(axis=1))


@pytest.fixture(scope="module")
def leaky_audit(tmp_path_factory, mnist_arrays):
    """400 training images. Of 200 test images, 60 are shifted copies and 50 share a writer."""
    images = np.pad(mnist_arrays[0][:600], ((0, 0), (2, 2), (2, 2)))
    labels = mnist_arrays[1][:600].copy()
    images[400:460] = np.roll(images[:60], 1, axis=2)
    labels[400:460] = labels[:60]
    groups = np.r_[np.arange(400) % 20, 20 + np.arange(150) % 10, np.arange(50) % 20]
    arrays = {"x": images, "y": labels, "groups": groups}
    parts = {"train": slice(400), "test": slice(400, None)}
    path = tmp_path_factory.mktemp("leaky") / "a.npz"
    np.savez(
        path,
        **{
            f"{key}_{part}": values[rows]
            for key, values in arrays.items()
            for part, rows in parts.items()
        },
    )
    glyphs = load(path)
    return glyphs, audit(glyphs, analyses=["leakage"])


def test_part_errors_match_the_naive_computation(leaky_audit):
    glyphs, result = leaky_audit
    [row] = result.tables["part_errors"].itertuples()
    test_indices = np.arange(400, 600)
    assert (row.part, row.images, row.with_copy, row.with_group) == ("test", 200, 60, 50)
    train_mask = np.tile(np.arange(600) < 400, (200, 1))
    without_duplicates = train_mask.copy()
    without_duplicates[np.arange(60), np.arange(60)] = False
    strict_mask = without_duplicates & (glyphs.groups[test_indices, None] != glyphs.groups)
    assert [row.error, row.error_without_copies, row.error_strict] == pytest.approx(
        [
            compute_naive_error(glyphs, test_indices, is_allowed)
            for is_allowed in (train_mask, without_duplicates, strict_mask)
        ]
    )
    assert row.error < row.error_without_copies
    assert "60 of its 200 images have a duplicate in the training" in result.findings["leakage"][1]


def test_each_duplicate_is_listed_with_its_source(leaky_audit):
    pairs = leaky_audit[1].tables["duplicates"]
    assert pairs[["pattern", "other_pattern"]].to_numpy().tolist() == [
        [400 + index, index] for index in range(60)
    ]
    assert pairs["across_parts"].all() and set(pairs["kind"]) == {"near"}
    assert leaky_audit[1].findings["duplicates"][0].startswith("60 images are duplicates")


def test_set_without_parts_or_duplicates_has_empty_tables(small_dataset):
    result = audit(load(*small_dataset), analyses=["leakage"])
    assert result.findings["duplicates"] == ["No image was found to be a duplicate of another."]
    assert result.tables["part_errors"].empty and result.tables["duplicates"].empty
