"""Inputs that cannot be audited are rejected with their cause and a remedy."""

import numpy as np
import pytest

import files
from glyphscope import InputError, load
from glyphscope.dataset.labels import count_graphemes


def write_transcriptions(directory, images, texts, layout):
    names = [f"book{'AB'[row % 2]}/{row}.png" for row in range(len(texts))]
    files.write_images(directory, images, names)
    if layout == "gt":
        for name, text in zip(names, texts, strict=True):
            files.write_lines(directory / name.replace(".png", ".gt.txt"), [text])
    else:
        files.write_rows(directory / "rec_gt.txt", zip(names, texts, strict=True), "\t")
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gt", "list"])
@pytest.mark.parametrize(
    ("length", "word_count", "repeat_count"), [(4, 10, 1), (4, 10, 3), (2, 50, 2)]
)
def test_words_are_rejected(tmp_path, small_dataset, layout, length, word_count, repeat_count):
    words = [
        np.hstack(small_dataset[0][row : row + length]) for row in range(word_count)
    ] * repeat_count
    texts = [str(row).zfill(length) for row in range(word_count)] * repeat_count
    with pytest.raises(InputError, match="several characters each.*boxes"):
        load(write_transcriptions(tmp_path, words, texts, layout))


@pytest.mark.parametrize(
    ("texts", "width"),
    [(["alpha", "beta", "gamma", "delta"], 1), (["ffi", "ffl"] * 3, 3), (["क्षि", "स्त्री"], 3)],
)
def test_names_ligatures_and_clusters_are_classes(tmp_path, small_dataset, texts, width):
    images = [np.hstack(small_dataset[0][row : row + width]) for row in range(len(texts))]
    assert set(load(write_transcriptions(tmp_path, images, texts, "gt")).classes) == set(texts)


def test_count_graphemes():
    texts = ["", "q\u0303", "क्षि", "\u1112\u1161", "ab"]
    assert list(map(count_graphemes, texts)) == [0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    ("names", "labels"), [(["a.png"], None), (["a.png"], False), (["A/a.png", "B/a.png"], None)]
)
def test_sprite_sheets_are_rejected(tmp_path, small_dataset, names, labels):
    sheet = np.vstack([np.hstack(small_dataset[0][row : row + 8]) for row in range(5)])
    with pytest.raises(InputError, match="a grid of many glyphs.*boxes"):
        load(files.write_images(tmp_path, [sheet] * len(names), names), labels)


def test_dot_matrix_glyphs_are_not_sprite_sheets(tmp_path):
    dots = np.random.default_rng(0).random((2, 7, 5)) < 0.45
    images = [
        np.kron(255 * dot_matrix, np.pad(np.ones((4, 4)), 1)).astype(np.uint8)
        for dot_matrix in dots
    ]
    assert len(load(files.write_class_directories(tmp_path, images, "AB"))) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("data-00000-of-00001.arrow", "Arrow.*Parquet"),
        ("1001-c.gnt", "CASIA.*PNG"),
        ("training.pt", "PyTorch.*savez"),
        ("data.mdb", "LMDB.*PNG"),
        ("train.7z.001", "7z.*extract"),
    ],
)
def test_unsupported_format_error_includes_format_and_remedy(
    tmp_path, small_dataset, name, message
):
    (tmp_path / name).write_bytes(bytes(range(256)))
    files.write_rows(tmp_path / "trainLabels.csv", [("id", "label"), (1, "A"), (2, "B")])
    for path in tmp_path, tmp_path / name:
        with pytest.raises(InputError, match=f"^{name}: {message}"):
            load(path)
    with pytest.raises(InputError, match=f"^{name}: {message}"):
        load(files.write_images(tmp_path, small_dataset[0][:1], ["preview.png"]))
