"""Exports preserve the original images, round-trip through `load`, and overwrite nothing."""

import csv
import errno
import io
import json
import re
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

import studies
from files import encode_image, write_class_directories
from glyphscope import InputError, export, load
from glyphscope.exporters.writers import make_directory_names
from glyphscope.tables import read_table, write_table

FORMATS = ["folders", "parquet", "npz"]
SPECIAL_LABELS = [
    *("a", "A", "A_upper", "/", "\\", ".", "..", " ", "a ", " a", "a.", "CON", "nul.txt", "com1"),
    *("train", "Test", "my val", "eval", "dev2", "x" * 300, "x" * 301, "\u00e4", "\u03a9"),
    *("\u2126", "ß", "ss", "=1+1", "-", "'", '"', ",", "a\nb", "a\rb", "*", "[a]", "__x", "_"),
    *("U+002F", "NA", "07", "7", "7.0", "b.png", "Thumbs.db", "%2F", "字"),
]


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def get_exported_rows(result):
    return result.manifest[result.manifest["split"] != ""]


def read_exported_pixels(directory, path):
    name, _, index = path.partition(":")
    if name.endswith(".npz"):
        return np.load(directory / name)["images"][int(index.removeprefix("images:"))]
    if name.endswith(".parquet"):
        data = pd.read_parquet(directory / name)["image"][int(index)]["bytes"]
        return np.asarray(Image.open(io.BytesIO(data)))
    return np.asarray(Image.open(directory / name))


@pytest.fixture(scope="module")
def special_label_glyphs():
    labels = SPECIAL_LABELS * 12
    groups = [f"=writer {row // len(SPECIAL_LABELS)}" for row in range(len(labels))]
    images = make_noise(len(labels), 16, 16)
    images[-1] = images[len(SPECIAL_LABELS) - 1]
    return load(images, labels, groups)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_export_round_trips_labels_splits_and_groups(special_label_glyphs, format, tmp_path):
    result = export(special_label_glyphs, tmp_path, format)
    reloaded = load(tmp_path)
    rows = get_exported_rows(result).set_index("path").loc[reloaded.ids]
    assert len(reloaded) == len(set(reloaded.copies)) == len(special_label_glyphs) - 1
    assert (
        reloaded.labels.tolist() == special_label_glyphs.labels[rows["row"].to_numpy(int)].tolist()
    )
    assert (
        reloaded.groups.tolist() == special_label_glyphs.groups[rows["row"].to_numpy(int)].tolist()
    )
    assert reloaded.parts.tolist() == rows["split"].replace("val", "validation").tolist()
    assert len(set(zip(reloaded.groups, reloaded.parts, strict=True))) == 12
    with (tmp_path / "manifest.csv").open(encoding="utf-8", newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith("=")]
    assert (
        read_table(tmp_path / "manifest.csv")["label"].tolist()
        == special_label_glyphs.labels.tolist()
    )


def test_directory_names_are_portable_and_distinct():
    labels = [*SPECIAL_LABELS, "a\u0308", "𝒜" * 200, "\0", "e\u0301" * 99, "x" * 47 + " y"]
    names = make_directory_names(labels)
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(labels)
    for name in names:
        assert not re.search(r'[<>:"/\\|?*\[\]\x00-\x1f]|^\.|^__|[. ]$|^$', name)
        assert len(name.encode()) <= 255
        assert name.split(".")[0].upper() not in ("CON", "NUL", "COM1")
        assert not {"train", "test", "val", "eval", "dev"} & set(
            re.split("[-._ 0-9]", name.lower())
        )
    portable_labels = ["a", "b", "7", "07", "1.5", "字", "Latin letter", "interval"]
    assert make_directory_names([*portable_labels, "A"]) == [*portable_labels, "A_upper"]


@pytest.fixture
def imbalanced_export(tmp_path):
    """An export whose first class is too small to appear in every split, and its directory."""
    labels = ["A"] + ["a", "test", "/"] * 10
    directory = tmp_path / "clean"
    return export(load(make_noise(31, 16, 16), labels), directory), directory


def test_every_split_has_a_directory_for_every_class(imbalanced_export):
    result, directory = imbalanced_export
    class_order = json.loads((directory / "classes.json").read_text("utf-8"))
    for row in get_exported_rows(result).itertuples():
        split, name, _ = row.path.split("/")
        names = sorted(path.name for path in (directory / split).iterdir())
        assert class_order[names.index(name)] == row.label
    assert "allow_empty=True" in str(result)


@pytest.mark.slow
def test_torchvision_class_indices_are_equal_across_splits(imbalanced_export):
    datasets = pytest.importorskip("torchvision.datasets")
    result, directory = imbalanced_export
    for split, rows in get_exported_rows(result).groupby("split"):
        dataset = datasets.ImageFolder(directory / split, allow_empty=True)
        labels = {path: result.classes[code] for path, code in dataset.samples}
        assert labels == {str(directory / row.path): row.label for row in rows.itertuples()}


@pytest.mark.slow
@pytest.mark.parametrize("format, builder", [("folders", "imagefolder"), ("parquet", "parquet")])
def test_hugging_face_loads_labels_and_splits(
    special_label_glyphs, format, builder, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    result = export(special_label_glyphs, tmp_path / "clean", format)
    dataset_dict = datasets.load_dataset(
        builder, data_dir=tmp_path / "clean", cache_dir=tmp_path / "hf"
    )
    for split, rows in get_exported_rows(result).groupby("split"):
        codes = dataset_dict[split.replace("val", "validation")]["label"]
        assert sorted(result.classes[code] for code in codes) == sorted(rows["label"])


def test_files_from_an_archive_are_exported_byte_identical(tmp_path):
    formats_by_suffix = {"png": "PNG", "jfif": "JPEG", "bmp": "BMP", "gif": "GIF", "tiff": "TIFF"}
    for row, image in enumerate(make_noise(30, 20, 24, 3)):
        suffix = list(formats_by_suffix)[row % 5]
        (directory := tmp_path / "scans" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        (directory / f"{row}.{suffix}").write_bytes(
            encode_image(image[row % 3 :], formats_by_suffix[suffix])
        )
    (tmp_path / "scans/a/1.png").write_bytes(b"\x89PNG")
    with pytest.warns(UserWarning, match="skipped 1"):
        glyphs = load(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "scans"))
    result = export(glyphs, tmp_path / "clean")
    assert len(get_exported_rows(result)) == 30 and result.manifest.iloc[-1]["id"] == "a/1.png"
    for row in get_exported_rows(result).itertuples():
        source, exported_path = tmp_path / "scans" / row.id, tmp_path / "clean" / row.path
        assert exported_path.suffix in (".png", ".jpg", ".bmp", ".tif")  # supported by torchvision
        if source.suffix == ".gif":
            np.testing.assert_array_equal(
                Image.open(exported_path), Image.open(source).convert("RGB")
            )
        else:
            assert exported_path.read_bytes() == source.read_bytes()
    with pytest.raises(InputError, match="one size, but .* folders or parquet"):
        export(glyphs, tmp_path / "arrays", "npz")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "scans", "set.zip"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "images",
    [make_noise(12, 60, 50, 3), make_noise(12, 9, 8) // 16 * 1.0],
    ids=["colour", "integral floats"],
)
def test_arrays_keep_their_values_and_are_transposed(images, format, tmp_path):
    np.savez(tmp_path / "set.npz", images=images.swapaxes(1, 2), labels=np.arange(12) % 2)
    result = export(load(tmp_path / "set.npz", transpose=True), tmp_path / "clean", format)
    for image, path in zip(images, result.manifest["path"], strict=True):
        np.testing.assert_array_equal(read_exported_pixels(tmp_path / "clean", path), image)


@pytest.mark.parametrize("scale", [1 / 255, np.uint16(200)], ids=["fractions", "16 bits"])
def test_values_outside_8_bits_are_scaled_for_image_files_and_kept_in_npz(scale, tmp_path):
    images = make_noise(12, 16, 16)
    glyphs = load(images * scale, np.arange(12) % 2)
    for format, expected in ("folders", images), ("npz", images * scale):
        result = export(glyphs, tmp_path / format, format)
        np.testing.assert_array_equal(
            read_exported_pixels(tmp_path / format, get_exported_rows(result)["path"][3]),
            expected[3],
        )
        assert ("scaled to 0..255" in str(result)) == (format == "folders")


def encode_png(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", **options)
    return file.getvalue()


def encode_rotated(pixels, is_exif_last=False):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encode_png(np.rot90(pixels), exif=exif)
    if not is_exif_last:
        return data
    start, end, trailer = (
        data.rindex(chunk_type) - 4 for chunk_type in (b"eXIf", b"IDAT", b"IEND")
    )
    return data[:start] + data[end:trailer] + data[start:end] + data[trailer:]


ENCODERS = {
    "foreground in alpha": lambda pixels: encode_png(np.dstack([pixels * 0] * 3 + [~pixels])),
    "grey and alpha": lambda pixels: encode_png(np.dstack([pixels * 0, ~pixels])),
    "16 bits": lambda pixels: encode_png(pixels.astype(np.uint16) * 257),
    "12 bits in 16": lambda pixels: encode_png(pixels.astype(np.uint16) * 16),
    "EXIF": encode_rotated,
    "EXIF after the pixels": lambda pixels: encode_rotated(pixels, is_exif_last=True),
}


@pytest.mark.parametrize("format", ["folders", "parquet"])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_loader_decodes_the_audited_pixels(encoding, format, tmp_path):
    images = make_noise(12, 20, 16)
    for row, image in enumerate(images):
        (directory := tmp_path / "scans" / "ab"[row // 6]).mkdir(parents=True, exist_ok=True)
        (directory / f"{row:02}.png").write_bytes(ENCODERS[encoding](image))
    result = export(load(tmp_path / "scans"), tmp_path / "clean", format)
    for image, path in zip(images, result.manifest["path"], strict=True):
        loaded = Image.fromarray(read_exported_pixels(tmp_path / "clean", path)).convert("RGB")
        np.testing.assert_array_equal(loaded, np.dstack([image] * 3))
    assert re.search("opaque grey|scaled to 0..255|written upright", str(result))


def test_masks_of_0_and_1_are_not_exported_black(tmp_path):
    masks = make_noise(12, 16, 16) // 128
    path = export(load(masks, np.arange(12) % 2), tmp_path).manifest["path"][0]
    np.testing.assert_array_equal(read_exported_pixels(tmp_path, path), masks[0] * 255)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("has_hashes", [True, False], ids=["version 2", "version 1"])
def test_extend_preserves_splits_when_rows_and_fractions_change(has_hashes, format, tmp_path):
    images = make_noise(90, 16, 16)
    labels = np.arange(90) % 3
    previous_manifest = export(
        load(images[30:], labels[30:]), tmp_path / "old", format, "50/50"
    ).manifest
    if not has_hashes:
        write_table(previous_manifest.drop(columns="hash"), tmp_path / "old/manifest.csv")
    result = export(
        load(images, labels), tmp_path / "new", format, "80/20", extend=tmp_path / "old"
    )
    assert result.manifest["split"][30:].tolist() == previous_manifest["split"].tolist()
    assert set(result.manifest["split"][:30]) == {"train"}
    assert "keep their split: 60" in str(result)
    assert len(load(tmp_path / "old").labels) == 60


def test_extend_rejects_an_unrelated_directory(image_directory, tmp_path):
    glyphs = load(make_noise(20, 8, 8), np.arange(20) % 2)
    export(load(image_directory), tmp_path / "other")
    for directory, message in (
        (image_directory, "is not an export"),
        (tmp_path / "other", "no image of"),
    ):
        with pytest.raises(InputError, match=message):
            export(glyphs, tmp_path / "new", extend=directory)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("format", FORMATS)
def test_annotated_page_is_exported_as_crops(format, tmp_path):
    (pages := tmp_path / "pages").mkdir()
    Image.fromarray(page := make_noise(20, 200, 3)).save(pages / "page.png")
    boxes = [f"{'ab'[index % 2]} {20 * index} 0 {20 * index + 20} 20 0\n" for index in range(10)]
    (pages / "page.box").write_text("".join(boxes))
    result = export(load(pages), tmp_path / "clean", format)
    for crop, path in zip(np.hsplit(page, 10), result.manifest["path"], strict=True):
        np.testing.assert_array_equal(read_exported_pixels(tmp_path / "clean", path), crop)
    reloaded = load(tmp_path / "clean")
    assert sorted(reloaded.labels) == sorted("ab" * 5)
    assert set(reloaded.labelled.decided["page"]) == {"page.png"}


@pytest.fixture
def image_directory(tmp_path):
    write_class_directories(tmp_path / "scans", make_noise(30, 16, 16), ["a", "b"] * 15)
    return tmp_path / "scans"


def test_existing_or_overlapping_output_directory_is_rejected(image_directory, tmp_path):
    (tmp_path / "link").symlink_to(image_directory / "a")
    (tmp_path / "notes").write_text("mine")
    glyphs = load(image_directory)
    before = studies.snapshot_directory(tmp_path)
    for output_directory in (
        image_directory / "new",
        tmp_path / "link/new",
        tmp_path / "notes",
        tmp_path,
    ):
        with pytest.raises(InputError, match="lies in the data|exists already"):
            export(glyphs, output_directory)
    assert studies.snapshot_directory(tmp_path) == before


def test_changed_source_is_rejected(image_directory, tmp_path):
    images = make_noise(30, 16, 16)
    loaded = load(image_directory), load(images, np.arange(30) % 2)
    shutil.copy(*sorted((image_directory / "a").iterdir())[:2])
    np.random.default_rng(0).shuffle(images)
    for glyphs in loaded:
        with pytest.raises(InputError, match="has changed since it was read"):
            export(glyphs, tmp_path / "clean")
    assert list(tmp_path.iterdir()) == [image_directory]


def test_full_disk_leaves_no_partial_output(image_directory, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sys.modules[export.__module__], "write_table", raise_disk_full)
    with pytest.raises(InputError, match="the disk is full"):
        export(load(image_directory), tmp_path / "new" / "clean")
    assert list(tmp_path.iterdir()) == [image_directory]


@pytest.mark.slow
def test_killed_export_leaves_only_a_temporary_directory_that_the_next_removes(
    image_directory, tmp_path
):
    program = """
import os
from glyphscope.utils.atomic import create_directory_atomic as create_directory
with create_directory("clean") as temporary_directory:
    (temporary_directory / "partial").touch()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -9
    assert len(list(tmp_path.glob(".*/draft/partial"))) == 1
    assert not (tmp_path / "clean").exists()
    export(load(image_directory), tmp_path / "clean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean", "scans"]


@pytest.mark.slow
def test_export_command_applies_current_corrections_to_each_dataset(tmp_path):
    images = make_noise(30, 16, 16)
    labels = np.arange(30) % 2
    images[[2, 5]] = images[0]
    np.savez(tmp_path / "one.npz", images=images, labels=labels)
    datasets = [{"name": "one", "path": "../one.npz", "corrections": "fixes.csv"}]
    study = studies.write_config(
        tmp_path / "study", datasets=[*datasets, {**datasets[0], "name": "two"}]
    )
    (study / "fixes.csv").write_text("id,label,action,new_label\none.npz:images:7,1,drop,\n")
    studies.run_glyphscope(tmp_path, "export", "study", "-o", "first", "--dataset", "one")
    first_manifest = read_table(tmp_path / "first/manifest.csv")
    table = read_table(study / "results/one/tables/splits.csv")
    pd.testing.assert_frame_equal(first_manifest[table.columns], table)

    with (study / "fixes.csv").open("a") as file:
        file.write("one.npz:images:5,1,keep,\none.npz:images:8,0,relabel,1\n")
    options = "--format", "npz", "--extend", "first", "--drop-near-duplicates"
    result = studies.run_glyphscope(tmp_path, "export", "study", "-o", "clean", *options)
    assert result.stdout.count("Exported 28 of 30 images") == 2
    manifest = read_table(tmp_path / "clean/one/manifest.csv")
    assert manifest["split"].equals(first_manifest["split"])
    assert result.stdout.count("keep their split: 28") == 2
    assert manifest.query("split == ''")["other_id"].to_dict() == {2: "one.npz:images:0", 7: ""}
    reloaded = load(tmp_path / "clean/two")
    assert reloaded.labels[reloaded.ids == manifest["path"][8]].tolist() == ["1"]
