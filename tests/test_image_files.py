import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import files
from glyphscope import InputError, load
from glyphscope.io.label_resolution import UNUSED_FILE_REASON
from glyphscope.io.presets import PRESETS
from glyphscope.io.readers import decoding, read_batches
from glyphscope.io.source import Source


@pytest.mark.slow
@pytest.mark.parametrize("archive", [None, "zip", "tar", "gztar"])
def test_class_directories_load_despite_non_image_files(
    tmp_path, small_dataset, assert_loads_small_dataset, archive
):
    directory = files.write_class_directories(tmp_path / "scans", *small_dataset)
    extra_names = [
        ".DS_Store",
        "3/Thumbs.db",
        "__MACOSX/3/5.png",
        "notes/readme.txt",
        ".git/1.png",
    ]
    files.write_images(
        directory, [files.encode_image(small_dataset[0][0])] * len(extra_names), extra_names
    )
    path = (
        shutil.make_archive(tmp_path / "packed", archive, tmp_path, "scans")
        if archive
        else directory
    )
    glyphs = assert_loads_small_dataset(path)
    assert (glyphs.ids[0], glyphs.skipped) == (
        "0/0.png",
        [("notes/readme.txt", UNUSED_FILE_REASON)],
    )


def test_train_split_precedes_test_split(tmp_path, small_dataset, assert_loads_small_dataset):
    names = [
        f"{'train' if row < 100 else 'test'}/{y}/{row}.png"
        for row, y in enumerate(small_dataset[1])
    ]
    assert_loads_small_dataset(files.write_images(tmp_path, small_dataset[0], names))


def test_directory_names_are_labels_in_natural_order(tmp_path, small_dataset):
    labels = ["2", "007", "10", "A", "a", "あ"]
    assert (
        load(files.write_class_directories(tmp_path, small_dataset[0][:6], labels)).labels.tolist()
        == labels
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["{label}_{row}.png", "img-{label}-{row}.png"])
def test_label_is_inferred_from_file_name(
    tmp_path, small_dataset, assert_loads_small_dataset, name
):
    names = [name.format(label=label, row=row) for row, label in enumerate(small_dataset[1])]
    assert_loads_small_dataset(files.write_images(tmp_path, small_dataset[0], names))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("w{0}/{1}/{2}.png", "{group}/{label}/*"),
        ("w{0}/{1}/{2}.png", "{group}/{label}"),
        ("w{0}_{1}_{2}.png", "{group}_{label}_*.png"),
    ],
)
def test_ambiguous_paths_require_a_pattern(tmp_path, small_dataset, name, pattern):
    files.write_images(
        tmp_path,
        small_dataset[0],
        [name.format(r % 12, y, r) for r, y in enumerate(small_dataset[1])],
    )
    with pytest.raises(InputError, match="could be the class.*--labels"):
        load(tmp_path)
    glyphs = load(tmp_path, labels=pattern)
    rows = [int(Path(path).stem.split("_")[-1]) for path in glyphs.ids]
    assert glyphs.labels.tolist() == [str(small_dataset[1][row]) for row in rows]
    assert glyphs.groups.tolist() == [f"w{row % 12}" for row in rows]


def encode_transparent(image, colour):
    return files.encode_image(np.dstack([np.full((*image.shape, 3), colour, np.uint8), image]))


def encode_with_exif_rotation(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return files.encode_image(np.rot90(255 - image), "JPEG", quality=98, exif=exif)


def encode_on_grey_background(image):
    noise = np.random.default_rng(image.sum()).normal(0, 3, image.shape)
    return files.encode_image(np.uint8(170 - image * 0.45 + noise))


ENCODINGS = {  # encoder that writes a dark foreground, and the maximum mean Hamming distance
    "bmp": (lambda image: files.encode_image(255 - image, "BMP"), 0),
    "tiff": (lambda image: files.encode_image(255 - image, "TIFF"), 0),
    "pgm": (lambda image: files.encode_image(255 - image, "PPM"), 0),
    "16 bits": (lambda image: files.encode_image(np.uint16(255 - image) * 257), 0),
    "palette": (lambda image: files.encode_image(Image.fromarray(255 - image).convert("P")), 0),
    "rgb": (lambda image: files.encode_image(np.dstack([255 - image] * 3)), 0),
    "opaque rgba": (
        lambda image: files.encode_image(Image.fromarray(255 - image).convert("RGBA")),
        0,
    ),
    "black on clear": (lambda image: encode_transparent(image, 0), 0),
    "white on clear": (lambda image: encode_transparent(image, 255), 0),
    "exif": (encode_with_exif_rotation, 5),
    "grey paper": (encode_on_grey_background, 15),
    "1 bit": (lambda image: files.encode_image(image < 128), 40),
    "large": (
        lambda image: files.encode_image(np.kron(255 - image, np.ones((9, 9), np.uint8))),
        45,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mixed_encodings_give_similar_bits(tmp_path, small_dataset, encoding):
    encode, tolerance = ENCODINGS[encoding]
    mixed_images = [
        encode(image) if row % 2 else 255 - image for row, image in enumerate(small_dataset[0])
    ]
    glyphs = load(files.write_class_directories(tmp_path / "mixed", mixed_images, small_dataset[1]))
    expected = load(files.write_npz(tmp_path / "clean.npz", *small_dataset))
    assert (glyphs.ink, expected.ink) == ("dark", "light")
    assert np.bitwise_count(glyphs.bits ^ expected.bits).sum(axis=1)[1::2].mean() <= tolerance


def test_corrupt_images_are_skipped_and_listed(tmp_path, small_dataset, assert_loads_small_dataset):
    corrupt_files = {
        "1/a.png": b"",
        "2/b.png": files.encode_image(small_dataset[0][0])[:99],
        "3/c.png": b"words",
    }
    files.write_images(
        files.write_class_directories(tmp_path, *small_dataset),
        corrupt_files.values(),
        corrupt_files,
    )
    with pytest.warns(UserWarning, match="skipped 3"):
        assert [name for name, _ in assert_loads_small_dataset(tmp_path).skipped] == list(
            corrupt_files
        )


def test_a_mostly_unreadable_set_is_an_error(tmp_path, small_dataset):
    with pytest.raises(InputError, match="70 of 120 files cannot be read"):
        load(
            files.write_class_directories(
                tmp_path, [*small_dataset[0][:50], *[b""] * 70], small_dataset[1]
            )
        )


def test_oversized_image_is_rejected(tmp_path, small_dataset):
    oversized_png = files.encode_image(Image.new("1", (6000, 6000)))
    with pytest.raises(InputError, match="3/huge.png.*past the limit"):
        load(
            files.write_images(
                files.write_class_directories(tmp_path, *small_dataset),
                [oversized_png],
                ["3/huge.png"],
            )
        )


@pytest.mark.slow
@pytest.mark.parametrize("archive", ["zip", "tar", "gztar"])
def test_truncated_archive_is_rejected(tmp_path, small_dataset, archive):
    path = Path(
        shutil.make_archive(
            tmp_path / "a", archive, files.write_class_directories(tmp_path / "s", *small_dataset)
        )
    )
    archive_bytes = path.read_bytes()
    for length in range(len(archive_bytes) // 1024 * 512, len(archive_bytes) * 2 // 3, 512)[:6]:
        path.write_bytes(archive_bytes[:length])
        with pytest.raises(InputError, match="cut off"):
            load(path)


@pytest.mark.slow
def test_worker_processes_preserve_order_and_exit(
    tmp_path, small_dataset, assert_loads_small_dataset, monkeypatch
):
    monkeypatch.setattr(decoding, "_MIN_PARALLEL_FILE_COUNT", 0)
    monkeypatch.setattr(decoding, "_FILES_PER_TASK", 7)
    assert_loads_small_dataset(files.write_class_directories(tmp_path, *small_dataset), threads=2)
    assert not multiprocessing.active_children()


def test_characters_missing_from_a_font_are_skipped(tmp_path):
    for font in "DejaVuSans.ttf", "cmr10.ttf":
        shutil.copy(PRESETS["fonts"].path / font, tmp_path)
    source = Source(tmp_path, characters="aЖ", variants=3)
    batches = list(read_batches(source))
    rendered_pairs = {(batch.groups[0], batch.labels[0]) for batch in batches}
    assert rendered_pairs == {("DejaVuSans.ttf", "a"), ("DejaVuSans.ttf", "Ж"), ("cmr10.ttf", "a")}
    assert source.synthetic
    assert len(np.unique(batches[0].images, axis=0)) == 3
    np.testing.assert_array_equal(batches[0].images, next(read_batches(source)).images)
