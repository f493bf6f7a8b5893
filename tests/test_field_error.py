"""Field error: the scored images, the label-free interval and the random sample."""

import numpy as np
import pytest

from glyphscope import audit, load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(mnist_arrays):
    return load(mnist_arrays[0][:600], mnist_arrays[1][:600])


@pytest.fixture(scope="module")
def boxed_digits(mnist_arrays):
    """400 real digits, each in a synthetic box, and their labels."""
    images = mnist_arrays[0][2000:2400].copy()
    images[:, [1, 26]] = 255
    images[:, :, [1, 26]] = 255
    return images, mnist_arrays[1][2000:2400]


def compare_with_reference(reference, images, labels=None, **options):
    field = load(images, labels, like=reference, **options)
    return audit(field, reference=reference, analyses=["transfer", "label_next"])


def compare_with_corrections(reference, field, rows, path):
    images, labels = field
    lines = [f"images:{row},,relabel,{labels[row]}\n" for row in rows]
    path.write_text("id,label,action,new_label\n" + "".join(lines))
    return compare_with_reference(reference, images, corrections=path)


def get_first_transfer_row(result):
    return result.tables["transfer"].iloc[0]


def compute_errors(result, labels):
    return result.tables["predictions"]["predicted"].to_numpy() != labels.astype(str)


@pytest.fixture(scope="module")
def unlabelled_audit(reference, boxed_digits):
    return compare_with_reference(reference, boxed_digits[0])


@pytest.mark.parametrize("new_count", [0, 5])
def test_duplicates_of_training_images_are_not_scored(reference, mnist_arrays, new_count):
    result = compare_with_reference(
        reference, mnist_arrays[0][: 600 + new_count], mnist_arrays[1][: 600 + new_count]
    )
    scored = np.flatnonzero(result.tables["predictions"]["scored"])
    assert scored.tolist() == list(range(600, 600 + new_count))
    assert ("Error: unknown" in repr(result)) == (new_count == 0)
    assert result.figure("transfer").axes and "nan" not in repr(result)


def test_interval_covers_the_error_with_box_lines(unlabelled_audit, boxed_digits):
    row = get_first_transfer_row(unlabelled_audit)
    error = compute_errors(unlabelled_audit, boxed_digits[1]).mean()
    assert error > 0.3 and row.estimated_low <= error <= row.estimated_high
    assert "about" not in repr(
        unlabelled_audit
    )  # the point estimate is unreliable under this shift


@pytest.mark.parametrize("new_class", [4, 7, 9])
def test_interval_covers_the_error_with_a_new_class_of_40_images(mnist_arrays, new_class):
    images, labels = mnist_arrays
    known_class_rows = np.flatnonzero(labels != new_class)
    rows = np.append(known_class_rows[-360:], np.flatnonzero(labels == new_class)[:40])
    result = compare_with_reference(
        load(images[known_class_rows[:1000]], labels[known_class_rows[:1000]]), images[rows]
    )
    row = get_first_transfer_row(result)
    assert row.estimated_low <= compute_errors(result, labels[rows]).mean() <= row.estimated_high
    assert row.estimated_high < 0.25


def test_interval_is_narrow_without_a_shift(reference, mnist_arrays):
    assert (
        get_first_transfer_row(
            compare_with_reference(reference, mnist_arrays[0][2000:3000])
        ).estimated_high
        < 0.08
    )


def test_error_is_measured_on_random_sample_and_not_on_selected_images(
    reference, boxed_digits, unlabelled_audit, tmp_path
):
    sample_rows = unlabelled_audit.tables["random_sample"]["row"].tolist()
    selected_rows = unlabelled_audit.tables["label_next"]["row"][:50].tolist()
    assert len(sample_rows) == 50 and not set(sample_rows) & set(
        unlabelled_audit.tables["label_next"]["row"]
    )
    assert "label the 50 unlabelled images in random_sample.csv" in repr(unlabelled_audit)

    row = get_first_transfer_row(
        compare_with_corrections(reference, boxed_digits, selected_rows, tmp_path / "a.csv")
    )
    assert (row.basis, row.learnt) == ("estimate", 50) and np.isnan(row.learnt_error)

    result = compare_with_corrections(
        reference, boxed_digits, selected_rows + sample_rows, tmp_path / "b.csv"
    )
    row = get_first_transfer_row(result)
    errors = compute_errors(result, boxed_digits[1])
    assert (row.basis, row.labelled, row.learnt) == ("random sample", 50, 50)
    assert row.error == pytest.approx(errors[sample_rows].mean())
    assert row.low <= np.delete(errors, selected_rows).mean() <= row.high < row.low + 0.3
    assert "random_sample.csv" not in repr(result)


def test_skipping_misclassified_sample_images_preserves_the_upper_bound(
    reference, boxed_digits, unlabelled_audit, tmp_path
):
    sample_rows = unlabelled_audit.tables["random_sample"]["row"].to_numpy()
    skipped_rows = sample_rows[compute_errors(unlabelled_audit, boxed_digits[1])[sample_rows]][:5]
    complete, partial = (
        get_first_transfer_row(
            compare_with_corrections(reference, boxed_digits, rows, tmp_path / "a.csv")
        )
        for rows in (sample_rows, np.setdiff1d(sample_rows, skipped_rows))
    )
    assert partial.error < complete.error and partial.high == pytest.approx(complete.high)


def test_error_is_measured_on_random_partial_labels(
    reference, boxed_digits, unlabelled_audit, tmp_path
):
    rows = np.random.default_rng(0).permutation(400)[:50]
    error = compute_errors(unlabelled_audit, boxed_digits[1]).mean()
    labels = np.where(np.isin(np.arange(400), rows), boxed_digits[1].astype(str), "")
    row = get_first_transfer_row(compare_with_reference(reference, boxed_digits[0], labels))
    assert row.basis == "partial labels" and row.low <= error <= row.high
    corrected = get_first_transfer_row(
        compare_with_corrections(reference, boxed_digits, rows, tmp_path / "a.csv")
    )
    assert corrected.learnt_error == pytest.approx(row.error)


@pytest.mark.parametrize("selection", ["two classes", "picks"])
def test_biased_partial_labels_are_not_treated_as_a_random_sample(
    reference, mnist_arrays, selection
):
    images = mnist_arrays[0][2000:2600]
    labels = mnist_arrays[1][2000:2600]
    is_labelled = np.isin(labels, [3, 9])
    if selection == "picks":
        selected_rows = compare_with_reference(reference, images).tables["label_next"]["row"][:100]
        is_labelled = np.isin(np.arange(600), selected_rows)
    result = compare_with_reference(
        reference, images, np.where(is_labelled, labels.astype(str), "")
    )
    assert get_first_transfer_row(result).basis == "estimate" and "too unlike the others" in repr(
        result
    )
