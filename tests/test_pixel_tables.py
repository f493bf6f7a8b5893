"""One-hot label columns, sidecar label files, ARFF files and text bitmaps."""

import numpy as np
import pandas as pd
import pytest

import files
from glyphscope import InputError, load

PIXEL_COLUMN_NAMES = [f"pixel{n}" for n in range(784)]


@pytest.fixture
def pixel_rows(small_dataset):
    return small_dataset[0].reshape(120, -1)


@pytest.mark.slow
@pytest.mark.parametrize("is_label_first", [False, True])
@pytest.mark.parametrize("header", ["none", "counting", "prefixed", "bare"])
def test_one_hot_columns_are_decoded(
    tmp_path, small_dataset, pixel_rows, assert_loads_small_dataset, is_label_first, header
):
    order = np.arange(10)[:: -1 if header in ("prefixed", "bare") else 1]
    one_hot = pd.DataFrame(small_dataset[1][:, None] == order, columns=order).astype(int)
    prefix = "is_" if header == "prefixed" else ""
    frames = [pd.DataFrame(pixel_rows, columns=PIXEL_COLUMN_NAMES), one_hot.add_prefix(prefix)]
    table = pd.concat(frames[:: -1 if is_label_first else 1], axis=1)
    if header == "counting":
        table.columns = [f"V{n + 1}" for n in range(794)]
    table.to_csv(tmp_path / "set.csv", index=False, header=header != "none")
    assert_loads_small_dataset(tmp_path / "set.csv")


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [26, 57, 62])  # 784 + 57 = 29 ** 2, and 784 + 62 exceeds it
def test_pandas_dummy_columns_are_decoded(tmp_path, pixel_rows, class_count):
    labels = sorted(chr(ord("z") - row % class_count) for row in range(120))
    pd.get_dummies(labels).join(pd.DataFrame(pixel_rows, columns=PIXEL_COLUMN_NAMES)).to_csv(
        tmp_path / "set.csv"
    )
    assert load(tmp_path / "set.csv").labels.tolist() == labels


def test_semeion_layout_separates_binary_pixels_from_one_hot_labels(tmp_path, small_dataset):
    pixels = small_dataset[0][:, 6:22, 6:22].reshape(120, -1) // 128
    one_hot = np.eye(10, dtype=int)[small_dataset[1]]
    lines = [
        [*(f"{p:.4f}" for p in pixel_row), *y, ""]
        for pixel_row, y in zip(pixels, one_hot, strict=True)
    ]
    records, metadata = files.ingest_path(files.write_rows(tmp_path / "set.data", lines, " "))
    assert (records["label"], metadata.shape) == (list(map(str, small_dataset[1])), [16, 16])


LABEL_FILES = {
    "bare": lambda y: [[label] for label in y],
    "header": lambda y: [["Ziffer"], *([label] for label in y)],
    "title": lambda y: [["Batch 3"], ["Label"], *([label] for label in y)],
    "floats": lambda y: [[f"{label:e}"] for label in y],
    "one line": lambda y: [y],
    "pandas": lambda y: [["", 0], *enumerate(y)],
    "empty rows": lambda y: [["id", "label"], ["", ""], *enumerate(y), ["", ""]],
    "ids, reversed": lambda y: [["ImageId", "Label"], *list(enumerate(y, 1))[::-1]],
    "one-hot": lambda y: np.eye(10, dtype=int)[y],
    "named one-hot": lambda y: [[f"c_{9 - n}" for n in range(10)], *np.eye(10, dtype=int)[9 - y]],
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LABEL_FILES)
def test_sidecar_labels_are_paired_with_tables_and_arrays(
    tmp_path, small_dataset, pixel_rows, assert_loads_small_dataset, layout
):
    files.write_rows(tmp_path / "csvTrainImages 90x784.csv", pixel_rows[:90])
    files.write_rows(
        tmp_path / "csvTrainLabel 90x1.csv", LABEL_FILES[layout](small_dataset[1][:90])
    )
    np.save(tmp_path / "x_test.npy", small_dataset[0][90:])
    files.write_rows(tmp_path / "y_test.txt", LABEL_FILES[layout](small_dataset[1][90:]))
    records, metadata = files.ingest_path(tmp_path)
    assert records["label"] == list(map(str, small_dataset[1]))
    assert records["part"] == ["train"] * 90 + ["test"] * 30
    assert metadata.ignored == metadata.skipped == []


def test_sidecar_labels_are_joined_by_id(
    tmp_path, small_dataset, pixel_rows, assert_loads_small_dataset
):
    ids = [f"scan{7 * row % 120}" for row in range(120)]
    pd.DataFrame(pixel_rows, pd.Index(ids, name="id"), PIXEL_COLUMN_NAMES).to_csv(
        tmp_path / "pixels.csv"
    )
    table = pd.DataFrame({"id": ids, "digit": small_dataset[1], "writer": np.arange(120) % 3})
    table.sort_values("id").to_csv(tmp_path / "labels.csv", index=False)
    assert assert_loads_small_dataset(tmp_path).groups.tolist() == list("012" * 40)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["3"] * 121, "121 entries, but .* 120 images"),
        (["3"] * 119, "119 entries, but .* 120 images"),
        (["code,sign", *["3,C"] * 120], "its columns are code, sign"),
        (["id,label", *(f"s{n},3" for n in range(120))], "not the images' ids"),
    ],
)
def test_mismatched_sidecar_labels_are_rejected(tmp_path, small_dataset, lines, message):
    np.save(tmp_path / "images.npy", small_dataset[0])
    files.write_lines(tmp_path / "labels.csv", lines)
    with pytest.raises(InputError, match=f"labels.csv: .*{message}"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("label_column", [None, "label"])
def test_kaggle_layout_has_unlabelled_test_split(tmp_path, small_dataset, pixel_rows, label_column):
    files.write_lines(tmp_path / "train.csv", files.make_csv_lines(*small_dataset))
    files.write_rows(tmp_path / "test.csv", [PIXEL_COLUMN_NAMES, *pixel_rows[:9]])
    files.write_rows(
        tmp_path / "sample_submission.csv", [["ImageId", "Label"], *enumerate("0" * 9)]
    )
    records, metadata = files.ingest_path(tmp_path, label_column=label_column)
    assert records["label"] == [*map(str, small_dataset[1]), *[""] * 9]
    assert metadata.ignored == ["sample_submission.csv"]


@pytest.mark.parametrize("column_count", [4, 5, 9, 10, 16])
def test_narrow_table_requires_shape(tmp_path, column_count):
    table = pd.DataFrame(np.arange(30 * column_count).reshape(30, -1) % 7).add_prefix("m")
    table.assign(character="x").to_csv(tmp_path / "index.csv", index=False)
    for path in tmp_path, tmp_path / "index.csv":
        with pytest.raises(InputError, match="its columns are m0, m1, .*character"):
            load(path)
    assert files.ingest_path(tmp_path, shape=(1, column_count))[1].shape == [1, column_count]


def make_arff_lines(rows, labels, label_type="{0,1,2,3,4,5,6,7,8,9}", sparse=False):
    header = [
        "% digits",
        "@RELATION digits",
        *(f"@ATTRIBUTE\t{name}\tNUMERIC" for name in PIXEL_COLUMN_NAMES),
    ]
    data = [[*row, label] for row, label in zip(rows.tolist(), labels, strict=True)]
    if sparse:
        data = [[f"{n} {cell}" for n, cell in enumerate(row) if cell != 0] for row in data]
    lines = [("{%s}" if sparse else "%s") % ",".join(map(str, row)) for row in data]
    return [*header, f"@ATTRIBUTE class {label_type}", "", "@DATA", *lines]


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("label_type", ["{0,1,2,3,4,5,6,7,8,9}", "numeric"])
def test_dense_and_sparse_arff_load(
    tmp_path, small_dataset, pixel_rows, assert_loads_small_dataset, label_type, sparse
):
    lines = make_arff_lines(pixel_rows, small_dataset[1], label_type, sparse)
    assert_loads_small_dataset(files.write_lines(tmp_path / "set.arff", lines, "\r\n", "utf-8-sig"))


def test_arff_parses_string_labels_and_rejects_short_rows(tmp_path, pixel_rows):
    lines = make_arff_lines(pixel_rows[:4], ["'ä b'", "007", "'?'", "?"], "string")
    path = files.write_lines(tmp_path / "set.arff", lines, encoding="cp1252")
    assert files.ingest_path(path, encoding="cp1252")[0]["label"] == ["ä b", "007", "?", ""]
    with pytest.raises(InputError, match=f"set.arff, line {len(lines) + 1}: "):
        load(files.write_lines(path, [*lines, "0,0,0"]))


def format_bitmap(image, symbols="01"):
    return ["".join(symbols[pixel // 128] for pixel in row) for row in image.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "format_lines",
    [
        format_bitmap,
        lambda x: format_bitmap(x, ".#"),
        lambda x: [" ".join(row) for row in format_bitmap(x)],
    ],
)
def test_single_bitmap_files_load(tmp_path, small_dataset, format_lines):
    (tmp_path / "trainingDigits").mkdir()
    names = [f"trainingDigits/{label}_{row}.txt" for row, label in enumerate(small_dataset[1])]
    for name, image in zip(names, small_dataset[0], strict=True):
        files.write_lines(tmp_path / name, format_lines(image), "\r\n")
    (tmp_path / "README.txt").write_text("Digits")
    records, metadata = files.ingest_path(tmp_path)
    assert (records["id"], set(records["part"])) == (names, {"train"})
    assert (metadata.shape, metadata.ignored) == ([28, 28], ["README.txt"])


def test_multi_bitmap_file_loads_unless_a_line_is_missing(tmp_path, small_dataset):
    lines = ["An image library", "entwidth = 28", "entheight = 28", "ntot = 120", ""]
    for image, label in zip(*small_dataset, strict=True):
        lines += [*format_bitmap(image), f" {label}"]
    path = files.write_lines(tmp_path / "digits.tra", lines)
    glyphs = load(path)
    expected = load(files.write_npz(tmp_path / "a.npz", small_dataset[0] // 128, small_dataset[1]))
    assert glyphs.labels.tolist() == expected.labels.tolist()
    np.testing.assert_array_equal(glyphs.bits, expected.bits)
    for corrupted_lines in lines[:-1], lines[:40] + lines[41:], lines[:33] + lines[34:]:
        with pytest.raises(InputError, match="digits.tra"):
            load(files.write_lines(path, corrupted_lines))


def test_missing_label_preserves_integer_labels(tmp_path, small_dataset, pixel_rows):
    table = pd.DataFrame(pixel_rows, columns=PIXEL_COLUMN_NAMES).assign(
        label=[None, *small_dataset[1][1:]]
    )
    table.to_csv(tmp_path / "set.csv", index=False)
    assert files.ingest_path(tmp_path)[0]["label"] == ["", *map(str, small_dataset[1][1:])]


def test_class_named_like_a_column_is_not_a_header(tmp_path, small_dataset):
    np.save(tmp_path / "images.npy", small_dataset[0])
    files.write_lines(tmp_path / "labels.txt", ["digit", "letter"] * 60)
    assert load(tmp_path).labels.tolist() == ["digit", "letter"] * 60
    assert files.ingest_path(tmp_path, external_roles=["labels"])[1].ignored == ["labels.txt"]
