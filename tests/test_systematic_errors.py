"""Systematic label errors: injected into MNIST, and as they occur in two public datasets."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import glyphscope
from glyphscope.label_issues import params
from glyphscope.label_issues.evidence import build_neighbor_graph
from glyphscope.recognisers.kernel_ridge import encode_one_hot

IMAGE_COUNT = 1500


@pytest.fixture(scope="module")
def images(mnist_arrays):
    return mnist_arrays[0][:IMAGE_COUNT]


@pytest.fixture(scope="module")
def truth(mnist_arrays):
    return mnist_arrays[1][:IMAGE_COUNT]


def run_label_check(*source, **options):
    return glyphscope.audit(glyphscope.load(*source, **options), analyses=["suspects"])


def relabel_fraction(truth, true_class, label, fraction):
    rows = np.flatnonzero(truth == true_class)
    labels = truth.copy()
    labels[rows[: round(fraction * len(rows))]] = label
    return labels


def assert_single_cause(audit, labels, truth):
    """Assert that exactly one cause is reported and that it repairs `labels`. Return its row."""
    [cause] = audit.tables["systematic_errors"].itertuples()
    wrong_count = np.sum(labels != truth)
    assert f"(1) {cause.description}." in repr(audit)
    assert audit.tables["label_noise"]["estimate"].item() == pytest.approx(wrong_count, rel=0.2)
    members = audit.tables["suspects"].query("cause == 1")
    assert len(members) == cause.count
    repaired = labels.copy()
    repaired[members["row"]] = members["suggested"].astype(int)
    assert np.sum(repaired != truth) <= wrong_count / 3
    return cause


@pytest.mark.parametrize("fraction", [0.1, 0.4])
@pytest.mark.slow
def test_relabelled_class_fraction_is_detected(images, truth, fraction):
    labels = relabel_fraction(truth, 7, 1, fraction)
    cause = assert_single_cause(run_label_check(images, labels), labels, truth)
    assert (cause.scope, cause.label, cause.suggested) == ("class pair", "1", "7")
    assert float(cause.description.partition("%")[0]) == pytest.approx(100 * fraction, abs=3)


@pytest.mark.parametrize("writer_count", [4, 12])
@pytest.mark.slow
def test_class_swap_in_one_group_is_detected(images, truth, writer_count):
    writers = np.arange(IMAGE_COUNT) % writer_count
    labels = np.where((writers == 3) & np.isin(truth, [3, 8]), 11 - truth, truth)
    cause = assert_single_cause(run_label_check(images, labels, writers), labels, truth)
    assert cause.description == "In group “3”, “3” and “8” are swapped"


@pytest.mark.parametrize("first_row", [0, 750, 1400])
@pytest.mark.slow
def test_deleted_label_line_is_detected(images, mnist_arrays, truth, first_row):
    labels = np.delete(mnist_arrays[1], first_row)[:IMAGE_COUNT]
    cause = assert_single_cause(run_label_check(images, labels), labels, truth)
    assert cause.scope == "row range" and "to the end, the labels lag by 1" in cause.description
    assert int(cause.subject.split()[0]) == pytest.approx(first_row, abs=3)


@pytest.mark.slow
def test_lag_in_cyclic_labels_is_attributed_to_later_rows(mnist_arrays):
    rows = np.column_stack(
        [np.flatnonzero(mnist_arrays[1] == digit)[:100] for digit in range(10)]
    ).ravel()
    truth = mnist_arrays[1][rows]
    labels = np.insert(truth, 300, 0)[:-1]
    cause = assert_single_cause(run_label_check(mnist_arrays[0][rows], labels), labels, truth)
    assert cause.description.endswith("the label of the image 1 row before it")


@pytest.mark.slow
def test_shifted_pages_are_detected(images, truth, tmp_path):
    labels = truth[:1000].copy()
    labels[:60] = (labels[:60] + 4) % 10
    for page in range(100):
        rows = range(10 * page, 10 * page + 10)
        Image.fromarray(np.hstack(images[rows])).save(tmp_path / f"{page}.png")
        lines = [f"{labels[row]} {(row % 10 + 0.5) / 10} 0.5 0.1 1\n" for row in rows]
        (tmp_path / f"{page}.txt").write_text("".join(lines))
    cause = assert_single_cause(run_label_check(tmp_path), labels, truth[:1000])
    assert cause.description == "On 6 pages, the class indices are 4 too high"
    assert cause.subject.split("; ") == [f"{page}.png" for page in range(6)]


@pytest.mark.slow
def test_variant_form_of_a_class_is_not_flagged(images, truth):
    """A separate cluster with a consistent label is a variant form of that class."""
    labels = np.where(truth == 9, 4, truth)
    audit = run_label_check(images, labels)
    assert audit.tables["systematic_errors"].empty
    assert audit.tables["label_noise"]["estimate"].item() < 6


@pytest.mark.parametrize("action", ["relabel", "drop"])
@pytest.mark.slow
def test_unreviewed_errors_are_counted_after_partial_review(images, truth, tmp_path, action):
    labels = truth.copy()
    labels[:45] = (truth[:45] + np.random.default_rng(0).integers(1, 10, 45)) % 10
    suspects = run_label_check(images, labels).tables["suspects"].query("row < 45").head(30)
    decisions = suspects[["id", "label"]].assign(action=action, new_label=truth[suspects["row"]])
    decisions.to_csv(tmp_path / "corrections.csv", index=False)
    audit = run_label_check(images, labels, corrections=tmp_path / "corrections.csv")
    [noise] = audit.tables["label_noise"].itertuples()
    assert 10 <= noise.estimate <= 20 and noise.low <= 15 <= noise.high


@pytest.mark.slow
def test_accepted_cause_is_not_reported_again(images, truth, tmp_path):
    labels = relabel_fraction(truth, 7, 1, 0.25)
    members = run_label_check(images, labels).tables["suspects"].query("cause == 1")
    decisions = members[["id", "label"]].assign(action="relabel", new_label=members["suggested"])
    decisions.to_csv(tmp_path / "corrections.csv", index=False)
    audit = run_label_check(images, labels, corrections=tmp_path / "corrections.csv")
    assert len(members) > 30 and audit.tables["systematic_errors"].empty
    assert audit.tables["label_noise"]["estimate"].item() < 6


def test_neighbor_graph_matches_naive_kernel_ridge():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 8)).astype(np.float32)
    labels = rng.integers(4, size=200)
    groups = np.arange(200) % 10
    graph = build_neighbor_graph(features, labels, groups, np.arange(200), 1)
    scores = graph.predict(encode_one_hot(labels, 4))
    squared_distances = np.square(features[:, None] - features).sum(axis=2)
    kernel = np.exp(-params.KERNEL_GAMMA * squared_distances / features.var(axis=0).sum())
    ridge = params.RIDGE_PENALTY * np.eye(params.NEIGHBOR_COUNT)
    expected = [
        kernel[row, neighbor_rows]
        @ np.linalg.solve(
            kernel[np.ix_(neighbor_rows, neighbor_rows)] + ridge, labels[neighbor_rows] == 2
        )
        for row, neighbor_rows in enumerate(graph.indices)
    ]
    np.testing.assert_allclose(scores.get_values(np.full(200, 2)), expected, atol=1e-4)
    assert (groups[graph.indices] != groups[:, None]).all()


@pytest.mark.slow
def test_baybayin_errors_match_the_published_corrections(public_data):
    audit = run_label_check(public_data / "faults/baybayin.zip")
    wrong_ids = set(pd.read_csv(public_data / "faults/baybayin-truth.csv")["id"])
    called_ids = set(audit.tables["suspects"].query("kind == 'wrong label'")["id"])
    assert len(called_ids & wrong_ids) >= max(0.8 * len(called_ids), 0.7 * len(wrong_ids))
    assert audit.tables["label_noise"]["estimate"].item() == pytest.approx(53, rel=1 / 3)
    assert audit.tables["systematic_errors"].empty  # one form of `a` resembles `ya`


@pytest.mark.slow
def test_roboflow_shifted_pages_are_detected(public_data):
    audit = run_label_check(public_data / "faults/roboflow-digits.zip")
    [cause] = audit.tables["systematic_errors"].itertuples()
    assert cause.description.endswith("the class indices are 4 too low")
    assert 30 <= len(cause.subject.split("; ")) <= 50
    assert audit.tables["label_noise"]["estimate"].item() >= 250
