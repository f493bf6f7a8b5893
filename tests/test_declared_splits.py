"""Splits declared in paths, tables and arrays. Box formats are tested separately."""

import json

import numpy as np
import pandas as pd
import pytest

import files
from glyphscope import load

LABELS = list("AB" * 6)
SPLIT_CELLS = ["Training"] * 6 + ["dev"] * 2 + ["eval"] * 4
SPLITS = ["train"] * 6 + ["validation"] * 2 + ["test"] * 4


@pytest.fixture
def images(small_dataset):
    return small_dataset[0][:12]


def load_splits(path, names, **options):
    glyphs = load(path, threads=1, **options)
    by_id = dict(zip(glyphs.ids, zip(glyphs.labels, glyphs.parts, strict=True), strict=True))
    assert [by_id[name][0] for name in names] == LABELS
    return [by_id[name][1] for name in names]


def write_named_images(directory, images, template):
    names = [
        template.format(row=index, label=LABELS[index], split=SPLIT_CELLS[index])
        for index in range(12)
    ]
    files.write_images(directory, images, names)
    return names


@pytest.mark.parametrize(
    "template",
    [
        "{split}/{label}/{row}.png",
        "{label}/my.{split}2/{row}.png",
        "{label}/{row}-{split}.png",
        "{split}_{label}_{row}.png",
    ],
)
def test_split_keywords_in_paths_are_detected(tmp_path, images, template):
    assert load_splits(tmp_path, write_named_images(tmp_path, images, template)) == SPLITS


def test_single_file_named_test_does_not_declare_a_split(tmp_path, images):
    names = ["A/test.png", *(f"{LABELS[index]}/{index}.png" for index in range(1, 12))]
    assert load(files.write_images(tmp_path, images, names)).parts is None


@pytest.mark.parametrize("header", [[("file", "label", "phase")], []])
@pytest.mark.parametrize("table_role", ["beside", "given", "manifest"])
def test_split_column_overrides_directory(tmp_path, images, header, table_role):
    names = write_named_images(tmp_path, images, "train/{row}.png")
    table = files.write_rows(
        tmp_path / "t.csv", [*header, *zip(names, LABELS, SPLIT_CELLS, strict=True)]
    )
    path = table if table_role == "manifest" else tmp_path
    assert load_splits(path, names, labels=table if table_role == "given" else None) == SPLITS


@pytest.mark.parametrize("suffix", ["txt", "json"])
def test_file_lists_without_labels_declare_splits(tmp_path, images, suffix):
    names = write_named_images(tmp_path, images, "{label}/{row}.png")
    names_by_split = {"train": names[:6], "dev": names[6:8], "eval": names[8:]}
    if suffix == "json":
        (tmp_path / "splits.json").write_text(json.dumps(names_by_split))
    else:
        for split, members in names_by_split.items():
            files.write_lines(tmp_path / f"{split}.txt", members)
    assert load_splits(tmp_path, names) == SPLITS


def test_sheet_names_declare_splits(tmp_path, images):
    names = write_named_images(tmp_path, images, "{row}.png")
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as workbook:
        for split, rows in pd.DataFrame({"file": names, "label": LABELS}).groupby(
            np.array(SPLIT_CELLS)
        ):
            rows.to_excel(workbook, sheet_name=split, index=False)
    assert load_splits(tmp_path, names) == SPLITS


def write_pixel_table(directory, images, file_format, cells):
    pixels = pd.DataFrame(images.reshape(12, -1)[:, 392:428]).add_prefix("pixel")
    columns = pd.DataFrame({"label": LABELS, "subset": cells})
    if file_format == "csv":
        pixels.join(columns).to_csv(directory / "a.csv", index=False)
    elif file_format == "label file":
        pixels.to_csv(directory / "images.csv", index=False)
        columns.to_csv(directory / "labels.csv", index=False)
    elif file_format == "npz":
        files.write_npz(directory / "a.npz", images, LABELS, split=cells)
    else:
        encode = files.encode_image if file_format == "encoded" else np.ravel
        columns.assign(image=list(map(encode, images))).to_parquet(directory / "a.parquet")
    return directory


@pytest.mark.parametrize("file_format", ["csv", "label file", "npz", "encoded", "list"])
def test_split_column_of_pixel_data_is_read(tmp_path, images, file_format):
    records, _ = files.ingest_path(write_pixel_table(tmp_path, images, file_format, SPLIT_CELLS))
    assert (records["label"], records["part"]) == (LABELS, SPLITS)


def test_unknown_split_values_are_reported(tmp_path, images):
    _, metadata = files.ingest_path(write_pixel_table(tmp_path, images, "npz", ["train", "x"] * 6))
    assert "name no split, such as 'x'" in metadata.warnings[0]
