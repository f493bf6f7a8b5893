"""The export split: retained images, split fractions and absence of leaks."""

import numpy as np
import pytest

import glyphscope
from files import write_class_directories
from glyphscope.model_selection.clean_split import make_clean_split
from glyphscope.model_selection.fractions import TEST, TRAIN, VAL, parse_fractions
from glyphscope.model_selection.split_exclusion import (
    EXCLUDED,
    REASON_DUPLICATE,
    REASON_DUPLICATE_IN,
    REASON_NEAR_DUPLICATE,
)
from glyphscope.model_selection.stratify import UNASSIGNED, split_groups
from glyphscope.sections.splits.page import describe_split

EXPECTED_FRACTIONS = np.array([0.8, 0.1, 0.1])


def make_noise_images(image_count):
    """Return `image_count` distinct random images."""
    return np.random.default_rng(0).integers(0, 256, (image_count, 16, 16), np.uint8)


def compute_split_fractions(splits):
    return np.bincount(splits, minlength=3) / len(splits)


def split_with_random_keys(labels, groups):
    groups = np.unique(groups, return_inverse=True)[1]
    keys = np.random.default_rng(0).random(groups.max() + 1)
    return split_groups(labels, groups, keys, EXPECTED_FRACTIONS, has_training_split=True)


def append_shifted_images(images, rows):
    return np.concatenate([images, np.roll(images[rows], 2, axis=2)])


def count_split_crossings(codes, splits):
    return len(set(zip(codes, splits, strict=True))) - len(set(codes))


@pytest.fixture(scope="module")
def digit_images(mnist_arrays):
    """Real digits, padded so that a shift clips nothing. Too few for a family search."""
    return np.pad(
        mnist_arrays[0][:150].reshape(-1, 28, 28), [(0, 0), (2, 2), (2, 2)]
    ), mnist_arrays[1][:150]


def audit_splits(glyphs):
    result = glyphscope.audit(glyphs, analyses=["splits"], threads=1)
    return result.tables["splits"], " ".join(result.findings["splits"])


def load_with_parts(path, **parts):
    arrays = {
        f"{part}_{role}": values
        for part, part_arrays in parts.items()
        for role, values in zip(["images", "labels", "groups"], part_arrays, strict=False)
    }
    np.savez(path, **arrays)
    return glyphscope.load(path)


@pytest.mark.parametrize("group_count, tolerance", [(25, 0.05), (200, 0.015), (3000, 0.01)])
def test_uneven_groups_are_not_divided_and_classes_are_stratified(group_count, tolerance):
    rng = np.random.default_rng(group_count)
    groups = rng.choice(group_count, 20_000, p=rng.dirichlet(np.full(group_count, 2)))
    labels = (groups + rng.geometric(0.15, len(groups))) % 10  # skewed within each group
    groups[:1000] = -1 - np.arange(1000)
    splits = split_with_random_keys(labels, groups)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert compute_split_fractions(splits) == pytest.approx(EXPECTED_FRACTIONS, abs=tolerance / 2)
    for label in range(10):
        assert compute_split_fractions(splits[labels == label]) == pytest.approx(
            EXPECTED_FRACTIONS, abs=tolerance
        )


def test_tiny_classes_preserve_fractions_and_all_have_training_images():
    labels = np.repeat(np.arange(900), np.tile([1, 3, 7], 300))
    splits = split_with_random_keys(labels, np.arange(len(labels)))
    assert compute_split_fractions(splits) == pytest.approx(EXPECTED_FRACTIONS, abs=0.005)
    assert len(set(labels[splits == 0])) == 900


def test_rare_class_is_present_in_every_split():
    labels = np.repeat([0, 1, 2], [500, 500, 3])
    assert sorted(split_with_random_keys(labels, np.arange(1003))[-3:]) == [0, 1, 2]


def test_duplicates_that_chain_all_groups_are_the_only_exclusions():
    images = make_noise_images(400)
    labels = np.arange(400) % 2
    groups = np.arange(400) // 20
    images[20::20] = images[2:380:20]
    table, _ = audit_splits(glyphscope.load(images, labels, groups))
    excluded = table[table["split"] == ""]
    assert excluded["row"].tolist() == list(range(20, 400, 20)) and set(excluded["reason"]) == {
        REASON_DUPLICATE
    }
    assert excluded["other_id"].tolist() == [f"images:{row}" for row in range(2, 380, 20)]
    retained = table.assign(group=groups).query("split != ''")
    by_split = retained.groupby("split")["group"].nunique().to_dict()
    assert by_split == {"train": 16, "val": 2, "test": 2}


def test_duplicate_is_excluded_only_if_labels_match():
    images = make_noise_images(40)
    labels = np.arange(40) % 2
    images[[1, 3]] = images[0]
    images[11] = images[10]
    glyphs = glyphscope.load(images, labels)
    table, _ = audit_splits(glyphs)
    assert table["reason"][table["split"] == ""].to_dict() == {3: REASON_DUPLICATE}
    assert table["split"][0] == table["split"][1] and table["split"][10] == table["split"][11]
    assert "under each label: 4 images" in " ".join(describe_split(make_clean_split(glyphs)))


def test_near_duplicates_stay_in_one_split_unless_they_are_dropped(digit_images):
    images, labels = digit_images
    glyphs = glyphscope.load(
        append_shifted_images(images[:120], range(60)), labels[np.r_[:120, :60]]
    )
    splits = make_clean_split(glyphs).splits
    assert (splits != EXCLUDED).all() and (splits[120:] == splits[:60]).all()
    assert len(set(splits[:60])) == 3
    dropped = make_clean_split(glyphs, drop_near_duplicates=True)
    assert dropped.retained_duplicates[120:].tolist() == list(range(60))
    assert dropped.reasons.tolist() == [""] * 120 + [REASON_NEAR_DUPLICATE] * 60


@pytest.mark.parametrize("linked_count, max_excluded_count", [(25, 0), (50, 25)])
def test_near_duplicates_that_chain_groups_are_cut_only_if_no_split_remains(
    digit_images, linked_count, max_excluded_count
):
    """Each of the first `linked_count` of 50 pages has a shifted glyph of the page before it."""
    images, labels = digit_images
    sources = np.arange(linked_count - 1) * 3
    groups = np.r_[np.arange(150) // 3, 1:linked_count]
    glyphs = glyphscope.load(
        append_shifted_images(images, sources), labels[np.r_[:150, sources]], groups
    )
    assert (glyphs.copies[150:] == sources).all()
    splits = make_clean_split(glyphs).splits
    is_kept = splits != EXCLUDED
    assert (~is_kept).sum() <= max_excluded_count
    assert compute_split_fractions(splits[is_kept]) == pytest.approx(EXPECTED_FRACTIONS, abs=0.04)
    for codes in groups, glyphs.copies:
        assert count_split_crossings(codes[is_kept], splits[is_kept]) == 0


def test_every_class_of_a_small_set_has_a_training_image():
    split = make_clean_split(glyphscope.load(make_noise_images(4), [0, 0, 1, 1]))
    assert split.counts.sum(axis=1).tolist() == [2, 1, 1] and split.counts[TRAIN].all()
    # Each of the classes 1 to 8 has one writer.
    labels = np.where(np.arange(120) % 2, 0, np.arange(120) // 10 % 12).clip(0, 9)
    glyphs = glyphscope.load(make_noise_images(120), labels, np.arange(120) // 10)
    assert make_clean_split(glyphs).counts[TRAIN].all()


def test_a_repair_leaves_no_class_without_training_images(tmp_path):
    images = make_noise_images(60)
    labels = np.arange(60) % 2
    images[50] = images[0]
    labels[[0, 50]] = 2  # the only training image of class 2 leaks
    labels[51] = 3  # class 3 has no training image
    glyphs = load_with_parts(
        tmp_path / "set.npz", train=(images[:50], labels[:50]), test=(images[50:], labels[50:])
    )
    split = make_clean_split(glyphs)
    assert split.counts[:, 2:].tolist() == [[1, 1], [0, 0], [0, 0]]
    findings = " ".join(describe_split(split))
    assert "move to train, so that it has every class: 2" in findings
    assert "the test part stays" not in findings


@pytest.mark.slow
@pytest.mark.parametrize("group_size, max_moved_fraction", [(1, 0.02), (5, 0.05)])
def test_split_is_stable_under_added_images_and_row_order(group_size, max_moved_fraction):
    rng = np.random.default_rng(0)
    images = make_noise_images(1100)
    labels = rng.integers(5, size=1100)
    groups = np.arange(1100) // group_size

    def split_rows(rows):
        glyphs = glyphscope.load(
            images[rows], labels[rows], groups[rows] if group_size > 1 else None
        )
        return make_clean_split(glyphs).splits[np.argsort(rows)]

    initial_splits = split_rows(np.arange(1000))
    assert (split_rows(rng.permutation(1000)) == initial_splits).all()
    assert (split_rows(rng.permutation(1100))[:1000] != initial_splits).mean() <= max_moved_fraction


def test_new_image_that_links_two_previous_splits_is_excluded(digit_images):
    """Image 150 belongs to a training writer, and is a near duplicate of a test image."""
    images, labels = digit_images
    groups = np.r_[np.arange(150) // 5, 0]
    glyphs = glyphscope.load(append_shifted_images(images, [149]), labels[np.r_[:150, 149]], groups)
    previous_splits = np.repeat([TRAIN, VAL, TEST, UNASSIGNED], [120, 15, 15, 1])
    split = make_clean_split(glyphs, previous_splits=previous_splits)
    assert (split.splits[:150] == previous_splits[:150]).all()
    assert (split.reasons[150], split.retained_duplicates[150]) == (REASON_DUPLICATE_IN[TEST], 149)


def test_a_previous_split_that_leaks_is_repaired_and_reported():
    glyphs = glyphscope.load(make_noise_images(100), np.arange(100) % 2, np.arange(100) // 10)
    previous_splits = np.repeat([TRAIN, TEST], [85, 15])
    split = make_clean_split(glyphs, previous_splits=previous_splits)
    assert split.splits.tolist() == [TRAIN] * 80 + [EXCLUDED] * 5 + [TEST] * 15
    assert "leak across its splits and are left out: 5" in " ".join(describe_split(split))


def test_repair_retains_the_test_part_and_excludes_leaks(tmp_path):
    images = make_noise_images(100)
    labels = np.arange(100) % 2
    groups = np.arange(100) // 10
    images[[0, 62, 91, 2, 6]] = images[[90, 90, 90, 64, 4]]
    groups[[11, 71, 13]] = [8, 8, 6]
    spans = {"train": slice(60), "val": slice(60, 80), "test": slice(80, 100)}
    parts = {part: (images[rows], labels[rows], groups[rows]) for part, rows in spans.items()}
    glyphs = load_with_parts(tmp_path / "set.npz", **parts)
    table, findings = audit_splits(glyphs)
    assert table["reason"][table["split"] == ""].to_dict() == {
        **dict.fromkeys([0, 62], REASON_DUPLICATE_IN[TEST]),
        **dict.fromkeys([2, 6], REASON_DUPLICATE),
        **dict.fromkeys([11, 71], "its group is in the test part"),
        13: "its group is in the validation part",
    }
    assert "93 of 100 images: 55 train, 18 val, 20 test" in findings
    assert "duplicate another test image: 1" in findings
    assert not make_clean_split(glyphs, parse_fractions("80/20")).counts[1].any()


def test_repair_is_rejected_if_parts_share_every_group(tmp_path):
    columns = make_noise_images(60), np.arange(60) % 2, np.arange(60) % 5
    parts = {
        "train": [column[:50] for column in columns],
        "test": [column[50:] for column in columns],
    }
    table, findings = audit_splits(load_with_parts(tmp_path / "set.npz", **parts))
    assert len(table) == 60 and set(table["split"]) == {""} and "--split 80/10/10" in findings


def test_insufficient_group_count_is_reported(tmp_path):
    two_groups, three_groups = (
        glyphscope.load(make_noise_images(60), np.arange(60) % 5, np.arange(60) % group_count)
        for group_count in (2, 3)
    )
    with pytest.raises(glyphscope.InputError, match="at least 3 groups, and the set has 2"):
        glyphscope.export(two_groups, tmp_path / "clean")
    assert not any(tmp_path.iterdir())
    assert "33.3/33.3/33.3, since the groups are too few" in " ".join(
        describe_split(make_clean_split(three_groups))
    )


def test_split_table_lists_unlabelled_images(tmp_path):
    write_class_directories(tmp_path, make_noise_images(30), ["a", "b", "unlabelled"] * 10)
    with pytest.warns(UserWarning, match="no label"):
        table, _ = audit_splits(glyphscope.load(tmp_path))
    assert table["row"].tolist() == list(range(30))
    assert table["reason"].tolist() == [""] * 20 + ["no label"] * 10


@pytest.mark.parametrize(
    "specification", ["80/10", "0/50/50", "110/-10", "a/b", "nan/1", "25/25/25/25", 8]
)
def test_invalid_fractions_are_rejected(specification):
    with pytest.raises(glyphscope.InputError, match="add up to 100"):
        parse_fractions(specification)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:skipped")
def test_notmnist_export_is_stratified_and_has_no_leak(public_data, tmp_path):
    notmnist = glyphscope.load(next((public_data / "notmnist").glob("*.tar.gz")))
    glyphs = glyphscope.load(notmnist.images[::4], notmnist.labels[::4])
    manifest = glyphscope.export(glyphs, tmp_path, "npz").manifest.query("split != ''")
    by_split = manifest.groupby("split")["label"].value_counts().unstack()
    counts = by_split.loc[["train", "val", "test"]].to_numpy()
    exported = glyphscope.load(tmp_path)
    assert (exported.parts == exported.parts[exported.copies]).all()
    assert np.abs(counts / counts.sum(axis=0) - EXPECTED_FRACTIONS[:, None]).max() < 0.02


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:skipped")
def test_single_font_captcha_export_retains_images_and_has_no_leak(public_data, tmp_path):
    glyphscope.export(glyphscope.load(public_data / "faults/captcha.zip"), tmp_path)
    exported = glyphscope.load(tmp_path)
    assert len(exported) > 0.95 * 959
    for codes in exported.copies, exported.group_codes:
        assert count_split_crossings(codes, exported.parts) == 0
