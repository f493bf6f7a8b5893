"""Label resolution for image files, and the inputs that it rejects."""

import json
import re
import shutil
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

import files
from glyphscope import InputError, load

pytestmark = pytest.mark.filterwarnings("ignore:skipped")
IMAGE_COUNT = 36
LABELS = ["ACE"[row * 7 % 5 % 3] for row in range(IMAGE_COUNT)]


@pytest.fixture
def write_images(tmp_path, small_dataset):
    """A function that writes one image file per label, and returns the file names."""

    def write_files(template="{row}.png", labels=LABELS):
        names = [
            template.format(row=row, label=label, three=row % 3, two=row % 2)
            for row, label in enumerate(labels)
        ]
        files.write_images(tmp_path, small_dataset[0][: len(names)], names)
        return names

    return write_files


def write_rows(path, rows, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    return files.write_lines(path, [",".join(map(str, row)) for row in rows], encoding=encoding)


def load_labels(names, *arguments, **options):
    glyphs = load(*arguments, **options)
    labels_by_id = dict(zip(glyphs.ids, glyphs.labels, strict=True))
    return [labels_by_id.get(name) for name in names]


KEY_FUNCTIONS = {
    "path": lambda name: name,
    "windows": lambda name: "C:\\scans\\" + name.replace("/", "\\"),
    "name": lambda name: name.rpartition("/")[2],
    "stem": lambda name: name.rpartition("/")[2][:-4],
    "without zeros": lambda name: int(name.rpartition("/")[2][:-4]),
    "another suffix": lambda name: name[:-4] + ".JPG",
    "upload": lambda name: "/data/upload/3/1f2e3d4c-" + name.rpartition("/")[2],
}


@pytest.mark.parametrize("key", KEY_FUNCTIONS)
@pytest.mark.parametrize("is_explicit", [False, True])
def test_table_joins_by_name_regardless_of_row_order_and_key_form(
    tmp_path, write_images, key, is_explicit
):
    names = write_images("batch{two}/{row:03}.png")
    order = np.random.default_rng(0).permutation(IMAGE_COUNT)
    rows = [(index, LABELS[row], KEY_FUNCTIONS[key](names[row])) for index, row in enumerate(order)]
    table = write_rows(tmp_path / "truth.csv", [("", "Class", "picture"), *rows])
    assert load_labels(names, tmp_path, table if is_explicit else None) == LABELS


@pytest.mark.parametrize("is_explicit", [False, True])
def test_unmatched_table_error_lists_its_columns(tmp_path, write_images, is_explicit):
    write_images("scans/{three}_{row}.png")
    table = write_rows(
        tmp_path / "index.csv", [("sheet", "label"), *(("s", label) for label in LABELS)]
    )
    with pytest.raises(InputError, match="index.csv: no column names the images.*sheet, label"):
        load(tmp_path, table if is_explicit else None)


def test_label_array_is_rejected_for_image_files(tmp_path, write_images):
    write_images("scans/{row}.png")
    np.save(tmp_path / "y.npy", LABELS)
    with pytest.raises(InputError, match="cannot say which of the files"):
        load(tmp_path / "scans", tmp_path / "y.npy")


def test_off_by_one_numeric_ids_are_rejected(tmp_path, write_images):
    write_images()
    write_rows(tmp_path / "labels.csv", [("id", "label"), *enumerate(LABELS, 1)])
    with pytest.raises(InputError, match="counts from 1, but the images from 0"):
        load(tmp_path)


def test_label_sources_follow_precedence_order(tmp_path, write_images):
    names = write_images("folder-{label}/name{label}_{row}.png")
    for name in names:
        (tmp_path / name).with_suffix(".gt.txt").write_text(f"text {name[7]}\n")
    table = write_rows(
        tmp_path / "a.csv",
        [("path", "label"), *((file_name, f"t{file_name[7]}") for file_name in names)],
    )
    assert load(tmp_path, "name{label}_*").labels[0] == "A"
    assert load(tmp_path).labels[0] == "tA"
    table.unlink()
    assert load(tmp_path).labels[0] == "text A"
    for text_file in tmp_path.rglob("*.txt"):
        text_file.unlink()
    assert load(tmp_path).labels[0] == "folder-A"
    assert load(tmp_path / "folder-A", "{label}_*").labels[0] == "nameA"


def test_sidecar_tables_combine_with_class_directories(tmp_path, write_images):
    names = write_images("{label}/{row}.png")
    write_rows(tmp_path / "sizes.csv", [("file", "width"), *((name, 28) for name in names)])
    write_rows(tmp_path / "hands.csv", [("file", "writer"), *((name, len(name)) for name in names)])
    write_rows(tmp_path / "second look.csv", [("file", "label"), (names[0], "C")])
    assert load_labels(names, tmp_path) == ["C", *LABELS[1:]]
    assert set(load(tmp_path).groups) == {"7", "8"}
    write_rows(tmp_path / "other.csv", [("file", "sign"), *((name, len(name)) for name in names)])
    with pytest.raises(InputError, match=r"other.csv: cannot tell which.*'sign' \(2 classes"):
        load(tmp_path)


def test_conflicting_tables_are_rejected(tmp_path, write_images):
    names = write_images()
    write_rows(tmp_path / "a.csv", [("file", "label"), *zip(names, LABELS, strict=True)])
    write_rows(tmp_path / "b.csv", [("file", "label"), *zip(names, LABELS[::-1], strict=True)])
    with pytest.raises(InputError, match="b.csv and a.csv differ on the label"):
        load(tmp_path)
    assert load_labels(names, tmp_path, tmp_path / "a.csv") == LABELS


def test_train_table_does_not_label_test_files_with_equal_names(tmp_path, write_images):
    train_names = write_images("train/{row}.Bmp")
    write_images("test/{row}.Bmp", LABELS[:9])
    write_rows(tmp_path / "trainLabels.csv", [("ID", "Class"), *enumerate(LABELS)])
    write_rows(tmp_path / "sampleSubmission.csv", [("ID", "Class"), *enumerate("A" * 9)])
    assert load_labels([*train_names, "test/0.Bmp"], tmp_path) == [*LABELS, None]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_metadata_file_applies_to_its_split_directory(tmp_path, write_images, suffix):
    for split, labels in ("train", LABELS), ("test", LABELS[::-1]):
        names = [name.partition("/")[2] for name in write_images(split + "/page{row}.png")]
        table = pd.DataFrame({"file_name": names, "label": labels})
        path = tmp_path / split / f"metadata.{suffix}"
        path.write_text(table.to_json(orient="records", lines=True))
        if suffix == "csv":
            table.to_csv(path, index=False)
    assert load(tmp_path).labels.tolist() == LABELS + LABELS[::-1]


def test_json_maps_files_to_labels(tmp_path, write_images):
    names = write_images()
    (tmp_path / "labels.json").write_text(json.dumps(dict(zip(names, LABELS, strict=True))))
    assert load_labels(names, tmp_path) == LABELS


def test_workbook_labels_use_the_displayed_number_format(tmp_path, write_images):
    names = write_images()
    workbook = Workbook()
    workbook.active.append(["Notes on the scans"])
    sheet = workbook.create_sheet()
    for row in [["May"], [], ["File", "Label"], *([name, 7 + len(name) % 2] for name in names)]:
        sheet.append(row)
    sheet["B4"].number_format = "000"
    workbook.save(tmp_path / "labels.xlsx")
    for source in tmp_path, tmp_path / "labels.xlsx":
        assert load_labels([names[0], names[1], names[-1]], source) == ["008", "8", "7"]


def test_one_hot_columns_are_decoded(tmp_path, write_images):
    expected_labels = ["XYZ"[row % 3] for row in range(IMAGE_COUNT)]
    table = pd.get_dummies(
        pd.Series(expected_labels, pd.Index(names := write_images(), name="filename")), dtype=int
    )
    table.to_csv(tmp_path / "_classes.csv")
    assert load_labels(names, tmp_path) == expected_labels


def test_file_colon_column_syntax_selects_a_column(tmp_path, write_images):
    names = write_images("scans/{row}.png")
    rows = [
        (name, label, label.lower(), row % 2)
        for row, (name, label) in enumerate(zip(names, LABELS, strict=True))
    ]
    table = write_rows(tmp_path / "{a}" / "t.csv", [("file", "sign", "small", "hand"), *rows])
    with pytest.raises(InputError, match="file, sign, small, hand") as error_info:
        load(tmp_path / "scans", table)
    hint = re.search("as in '(.*?)' \\(3 classes: A, C, E", str(error_info.value))[1]
    glyphs = load(tmp_path / "scans", hint, f"{table}:hand")
    assert (glyphs.labels.tolist(), set(glyphs.groups)) == (LABELS, {"0", "1"})
    assert set(load(tmp_path, "small").labels) == set("ace")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_undecodable_table_requires_the_encoding_setting(tmp_path, write_images, encoding):
    names = write_images("{two}_{row}.png")
    expected_labels = [label.replace("A", "Ä") for label in LABELS]
    write_rows(
        tmp_path / "t.csv", [("file", "label"), *zip(names, expected_labels, strict=True)], encoding
    )
    with pytest.raises(InputError, match="t.csv: .*`encoding`"):
        load(tmp_path)
    assert load_labels(names, tmp_path, encoding=encoding) == expected_labels


def test_multiline_cells_are_accepted_and_unclosed_quotes_rejected(tmp_path, write_images):
    rows = [
        ("file", "label", "note"),
        *((name, label, '"a\nb"') for name, label in zip(write_images(), LABELS, strict=True)),
    ]
    write_rows(tmp_path / "t.csv", rows)
    assert load(tmp_path).labels.tolist() == LABELS
    write_rows(tmp_path / "t.csv", [rows[0], (rows[1][0], '"', ""), *rows[2:]])
    with pytest.raises(InputError, match="line 2: a quote is not closed"):
        load(tmp_path)


def test_corrections_file_is_not_read_as_labels(tmp_path, write_images):
    names = write_images("{label}_{row}.png")
    write_rows(
        tmp_path / "c.csv", [("id", "label", "action", "new_label"), (names[0], "A", "drop")]
    )
    glyphs = load(tmp_path)
    assert len(glyphs) == IMAGE_COUNT and "--corrections" in dict(glyphs.skipped)["c.csv"]


def test_nfc_and_nfd_labels_form_one_class(tmp_path, write_images):
    expected_labels = [["ä", "が", "\u2126", "\u03a9"][row % 4] for row in range(IMAGE_COUNT)]
    directory_names = [
        normalize("NFD", label) if label in "äが" and row > 9 else label
        for row, label in enumerate(expected_labels)
    ]
    names = write_images("{label}/{row}.png", directory_names)
    assert load_labels(names, tmp_path) == expected_labels
    write_rows(
        tmp_path / "t.csv",
        [(f"{label}/{row}.png", label) for row, label in enumerate(expected_labels)],
    )
    assert (
        load_labels(names, tmp_path) == load(tmp_path / "t.csv").labels.tolist() == expected_labels
    )


@pytest.mark.parametrize(
    "split_directories", [("train_data", "test_data"), ("Train Images", "Test Images")]
)
def test_split_directories_are_not_classes(tmp_path, write_images, split_directories):
    names = [
        name for split in split_directories for name in write_images(split + "/{label}/{row}.png")
    ]
    write_images(split_directories[0] + "/_unlabeled/{row}.png", "AC")
    assert load_labels(names, tmp_path) == LABELS * 2
    glyphs = load(tmp_path)
    assert glyphs.ids[0].startswith(split_directories[0]) and len(glyphs) == 2 * IMAGE_COUNT


@pytest.mark.parametrize(
    "template",
    [
        "{label}-{three}-crop_cam{two}-{row}.png",
        "w{three}_{label}_{row}.png",
        "writer{two}/{label}_{row}.png",
        "{two}/{label}/{row}.png",
        "20240105_{label}_{row}.png",
        "sign{label}{row}.png",
    ],
)
def test_suggested_patterns_yield_the_stated_class_counts(tmp_path, write_images, template):
    names = write_images(template)
    with pytest.raises(InputError, match="--labels") as error_info:
        load(tmp_path)
    hints = re.findall(r"'([^']*)' \((\d+) classes", str(error_info.value))
    labels_per_hint = [load_labels(names, tmp_path, pattern) for pattern, _ in hints]
    assert LABELS in labels_per_hint
    assert [len(set(labels)) for labels in labels_per_hint] == [
        int(class_count) for _, class_count in hints
    ]


@pytest.mark.parametrize(
    "template", ["IMG_2024010{three}_{row}.png", "scan 2024-01-0{three} {row}.png"]
)
def test_dates_in_file_names_are_not_labels(tmp_path, write_images, template):
    write_images(template)
    with pytest.raises(InputError, match="found no labels"):
        load(tmp_path)


def test_repeated_label_field_concatenates_directories(tmp_path, write_images):
    names = write_images("s{two}/{label}/{row}.png")
    assert load_labels(names, tmp_path, "{label}/{label}/*") == [name[:4] for name in names]


def test_label_before_a_counter_needs_an_explicit_boundary(tmp_path, write_images):
    names = write_images("{label}{row}.png", expected_labels := ["KA", "KI", "A"] * 4)
    with pytest.raises(InputError, match="does not say where the label ends.*{number}"):
        load(tmp_path, "{label}*.png")
    assert load_labels(names, tmp_path, "{label}{number}.png") == expected_labels
    assert load_labels(names, tmp_path, "{label:1}*.png") == [label[0] for label in expected_labels]


@pytest.mark.parametrize("archive", [None, "zip"])
def test_every_file_is_read_or_reported_as_skipped(
    tmp_path_factory, tmp_path, write_images, archive
):
    names = write_images("{label}_{row}.png", ".a_" * 4)
    other_files = ["notes.md", "a_90.heic", ".old/a_91.png", ".hidden.png"]
    files.write_images(tmp_path, [b"something"] * 5, [*other_files, ".DS_Store"])
    (tmp_path / "._a_1.png").write_bytes(b"\0\5\x16\7" + bytes(40))
    source = tmp_path
    if archive:
        source = shutil.make_archive(tmp_path_factory.mktemp("zip") / "a", archive, tmp_path)
    else:
        (tmp_path / "a_92.png").symlink_to("nowhere.png")
        (tmp_path / "a_93.png").symlink_to("a_93.png")
        other_files = [*other_files[:2], ".old/", other_files[3], "a_92.png", "a_93.png"]
    assert load_labels(names, source) == list(".a_" * 4)
    assert sorted(name for name, _ in load(source).skipped) == sorted(other_files)


def test_missing_listed_file_is_reported_as_skipped(tmp_path, write_images):
    write_rows(tmp_path / "t.csv", [*zip(write_images(), LABELS, strict=True), ("gone.png", "A")])
    assert load(tmp_path).skipped == [("gone.png", "no such file")]
