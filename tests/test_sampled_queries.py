"""`search.max_queries` searches a sample of the images against all prototypes."""

import numpy as np
import pandas as pd
import pytest

import glyphscope
import in_process
import naive
from glyphscope.model_selection.subsets import compute_query_order

pytestmark = pytest.mark.slow

QUERY_COUNT = 150


@pytest.fixture(scope="module")
def glyphs(mnist_arrays):
    """600 digits in 12 groups; the last 50 duplicate the first 50."""
    rows = np.arange(600) % 550
    return glyphscope.load(mnist_arrays[0][rows], mnist_arrays[1][rows], np.arange(600) % 12)


@pytest.fixture(scope="module")
def sampled_audit(glyphs):
    sections = ["leakage", "forecast", "suspects", "error_law", "outliers"]
    return glyphscope.audit(glyphs, analyses=sections, search={"max_queries": QUERY_COUNT})


@pytest.fixture(scope="module")
def queries(glyphs):
    """The sampled images with their brute-force 1-NN errors, averaged over ties."""
    rows = np.sort(compute_query_order(glyphs, QUERY_COUNT, 1))
    distances = naive.compute_distances(glyphs.bits[rows], glyphs.bits)
    is_other_class = glyphs.labels[rows, None] != glyphs.labels

    def compute_errors(is_excluded):
        eligible_distances = np.where(is_excluded, np.inf, distances)
        return np.mean(
            is_other_class,
            axis=1,
            where=eligible_distances == eligible_distances.min(axis=1, keepdims=True),
        )

    all_rows = np.arange(600)
    is_related = (rows[:, None] % 12 == all_rows % 12) | (rows[:, None] % 550 == all_rows % 550)
    columns = {
        "plain": compute_errors(rows[:, None] == all_rows),
        "strict": compute_errors(is_related),
    }
    return pd.DataFrame(
        columns | {"label": glyphs.labels[rows], "group": glyphs.groups[rows]}, rows
    )


def test_sample_covers_the_dataset_and_is_reported(sampled_audit, queries):
    assert queries.index.nunique() == QUERY_COUNT and np.bincount(queries.index // 150).min() > 20
    assert (
        "Errors and counts are for a sample of 150 queries." in sampled_audit.findings["overview"]
    )


def test_sampled_errors_match_brute_force(sampled_audit, queries):
    plain_error, strict_error = queries["plain"].mean(), queries["strict"].mean()
    assert 0 < plain_error < strict_error
    for name in "error_curve", "leakage":
        last_row = sampled_audit.tables[name].iloc[-1][["prototypes", "error", "error_strict"]]
        assert last_row.tolist() == pytest.approx([600, plain_error, strict_error])
    assert sampled_audit.tables["forecast"]["error"][0] == pytest.approx(strict_error)
    counts = sampled_audit.tables["outlier_counts"].query("fraction == 1 and k == 1")["count"]
    assert counts.tolist() == pytest.approx([queries["plain"].sum()] * 3)


@pytest.mark.parametrize(("table", "key"), [("class_errors", "label"), ("group_errors", "group")])
def test_class_and_group_errors_match_brute_force(sampled_audit, queries, table, key):
    actual, expected = sampled_audit.tables[table].set_index(key), queries.groupby(key)["strict"]
    assert actual["count"].to_dict() == expected.size().to_dict()
    assert actual["error"].to_dict() == pytest.approx(expected.mean().to_dict())


def test_classes_suspects_and_duplicates_cover_all_images(sampled_audit):
    assert (
        sampled_audit.tables["classes"]["count"].sum()
        == len(sampled_audit.tables["suspects"])
        == 600
    )
    duplicates = sampled_audit.tables["duplicates"].query("kind == 'exact'")
    assert duplicates["pattern"].tolist() == list(range(550, 600))


def test_max_queries_above_dataset_size_has_no_effect(glyphs):
    expected_tables = in_process.compute_tables(glyphs, "leakage")
    for name, table in in_process.compute_tables(
        glyphs, "leakage", search={"max_queries": 601}
    ).items():
        pd.testing.assert_frame_equal(table, expected_tables[name])
