"""Label lists of OCR tools, and locale-specific number formats in prediction tables."""

import numpy as np
import pytest

import files
from glyphscope import InputError, load
from glyphscope.recognisers.validation import PredictionValidator

LABELS = list(',,,"A7"A7;')


@pytest.mark.parametrize(
    ("file_name", "header", "template"),
    [
        ("labels.csv", ["filename,words"], "{name},{label}"),
        ("labels.csv", [], "{name},{label}"),
        ("labels.csv", ["label,file"], "{label},{name}"),
        ("labels.txt", [], "{name} {label}"),
        ("rec_gt.txt", [], "{name}\t{label}"),
        ("a.tsv", ["Scans of May\t"], "{name}\t{label}"),
        ("a.tsv", ["file\tlabel\tnote"], "{name}\t{label}\tclean"),
    ],
)
def test_comma_and_quote_are_labels(tmp_path, small_dataset, file_name, header, template):
    names = [f"{row}.png" for row in range(len(LABELS))]
    files.write_images(tmp_path, small_dataset[0][: len(names)], names)
    lines = [
        template.format(name=name, label=label) for name, label in zip(names, LABELS, strict=True)
    ]
    files.write_lines(tmp_path / file_name, header + lines, "\r\n", "utf-8-sig")
    assert load(tmp_path).labels.tolist() == LABELS


@pytest.mark.filterwarnings("ignore:skipped")
def test_escaped_labels_and_empty_cells_keep_their_csv_meaning(tmp_path, small_dataset):
    files.write_images(tmp_path, small_dataset[0][:3], ["0.png", "1.png", "2.png"])
    lines = ["file,label,note", '0.png,",",', '1.png,"""",', "2.png,,"]
    files.write_lines(tmp_path / "labels.csv", lines)
    assert load(tmp_path).labels.tolist() == [",", '"']
    files.write_lines(tmp_path / "labels.csv", ["filename,words", '0.png,","', '1.png,""""'])
    assert load(tmp_path).labels.tolist() == [",", '"']


def test_text_column_in_a_probability_table_is_ignored():
    validator = PredictionValidator(["A", "B"], ["a"])
    columns = {"A": ["1"], "B": ["0"], "remark": ["checked"]}
    assert validator.convert_columns(columns, "AB").tolist() == [[1, 0]]
    with pytest.raises(InputError, match="`C` is no class"):
        validator.convert_columns(columns | {"C": ["0"]}, "AB")


def test_predictions_accept_decimal_commas():
    validator = PredictionValidator(["1", "2"], ["a", "b"])
    probabilities = validator.convert_columns(
        {"1": ["0,900", "1"], "2": ["1,0E-01", "0"]}, ["1", "2"]
    )
    assert probabilities == pytest.approx(np.array([[0.9, 0.1], [1, 0]]))
    assert validator.convert_labels(["2,0", "1,0"]).tolist() == [[0, 1], [1, 0]]
    with pytest.raises(InputError, match="not all numbers"):
        validator.convert_columns({"1": ["0,900", "1"], "2": ["0.1", "0"]}, ["1", "2"])
