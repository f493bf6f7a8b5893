"""`GlyphClassifier`, its model file, and the commands `train` and `predict`."""

import argparse
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import glyphscope
from glyphscope import GlyphClassifier, InputError
from glyphscope.cli import classifier as commands
from glyphscope.io.entries import LIMITS
from glyphscope.recognisers import classifier as classifier_module
from glyphscope.recognisers import model_file, trained_model
from glyphscope.tables import read_table

pytestmark = pytest.mark.slow

TARGET_ERROR = 0.02


@pytest.fixture(scope="module")
def model(mnist_arrays):
    images, labels = mnist_arrays
    return GlyphClassifier(TARGET_ERROR, fold_count=3).fit(images[:1000], labels[:1000])


@pytest.fixture(scope="module")
def model_path(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("model") / "model.npz")
    return path


@pytest.fixture(scope="module")
def new_images(mnist_arrays):
    return mnist_arrays[0][-100:]


def run_command(*arguments):
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers(dest="subcommand")
    commands.add_train_parser(subparsers)
    commands.add_predict_parser(subparsers)
    options = parser.parse_args(list(map(str, arguments)))
    options.passed = []
    return getattr(commands, f"execute_{options.subcommand}")(options)


def write_images(directory, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (path := directory / str(label) / f"{index:03}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(image).save(path)
    return directory


def resize_image(image, factor):
    size = round(factor * image.shape[1]), round(factor * image.shape[0])
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def make_photographs(images):
    """Return synthetic photographs: tight frames with a grey, noisy, unevenly lit background."""
    rng = np.random.default_rng(0)
    pixels = 150 - 0.4 * images[:, 3:25, 5:23] + np.linspace(0, 30, 18)
    return (pixels + rng.normal(0, 2, pixels.shape)).astype(np.uint8)


def predict_accepted(model, images):
    return model.predict_proba(images).max(axis=1) >= model.threshold_


LOSSLESS_CONVERSIONS = {
    "inverted": lambda image: 255 - image,
    "unit range": lambda image: image / 255,
    "signed range": lambda image: image.astype(np.float32) / 127.5 - 1,
    "16 bits": lambda image: image.astype(np.uint16) * 257,
    "offset": lambda image: 1000 - 0.5 * image,
    "RGB": lambda image: Image.fromarray(image).convert("RGB"),
}
LOSSY_CONVERSIONS = {
    "enlarged": lambda image: resize_image(image, 3.3),
    "padded": lambda image: np.pad(image, [(3, 40), (25, 9)]),
    "padded to a square": lambda image: np.pad(image, 14),
    "inverted, padded, enlarged": lambda image: resize_image(255 - np.pad(image, 20), 2),
    "blue on yellow": lambda image: np.uint8(
        [240, 230, 140] + image[..., None] / 255 * [-220, -200, 20]
    ),
    "transparent": lambda image: Image.fromarray(np.dstack([0 * image, image]), "LA"),
}


@pytest.mark.parametrize("convert", LOSSLESS_CONVERSIONS.values(), ids=LOSSLESS_CONVERSIONS)
def test_probabilities_ignore_polarity_dtype_and_range(model, new_images, convert):
    actual = model.predict_proba([convert(image) for image in new_images])
    np.testing.assert_allclose(actual, model.predict_proba(new_images), atol=1e-3)


@pytest.mark.parametrize("convert", LOSSY_CONVERSIONS.values(), ids=LOSSY_CONVERSIONS)
def test_predictions_ignore_size_margins_and_colour(model, new_images, convert):
    converted = [convert(image) for image in new_images]
    is_equal = model.predict(converted) == model.predict(new_images)
    is_accepted = predict_accepted(model, converted)
    assert is_equal.mean() >= 0.97 and is_accepted.mean() > 0.8
    assert is_equal[is_accepted & predict_accepted(model, new_images)].all()


def test_probabilities_do_not_depend_on_the_batch(model, new_images):
    conversions = [*LOSSLESS_CONVERSIONS.values(), *LOSSY_CONVERSIONS.values(), np.zeros_like]
    batch = [convert(image) for convert, image in zip(3 * conversions, new_images, strict=False)]
    expected = np.vstack([model.predict_proba([image]) for image in batch])
    np.testing.assert_allclose(model.predict_proba(batch), expected, atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(batch[::-1])[::-1], expected, atol=1e-4)
    np.testing.assert_allclose(expected.sum(axis=1), 1)


def test_photographs_may_be_inverted_padded_or_flattened(mnist_arrays, tmp_path):
    images = make_photographs(mnist_arrays[0][:260])
    labels = mnist_arrays[1][:260]
    GlyphClassifier(fold_count=2).fit(images[:200], labels[:200]).save(tmp_path / "model.npz")
    model = GlyphClassifier.load(tmp_path / "model.npz")
    images = images[200:]
    assert model.score(images, labels[200:]) > 0.85
    expected = model.predict_proba(images)
    for converted in 255 - images, np.pad(images, [(0, 0), (2, 9), (5, 0)]), images.reshape(60, -1):
        np.testing.assert_allclose(model.predict_proba(converted), expected, atol=1e-3)


def test_size_in_the_frame_separates_classes_after_enlargement(mnist_arrays):
    zeros = mnist_arrays[0][mnist_arrays[1] == 0][:120]
    small_zeros = [np.pad(resize_image(image, 4 / 7), 6) for image in zeros[1::2]]
    images = np.array([*zeros[::2], *small_zeros])
    labels = np.repeat(["O", "o"], 60)
    model = GlyphClassifier(fold_count=2).fit(images[::2], labels[::2])
    assert model.score([resize_image(image, 3) for image in images[1::2]], labels[1::2]) > 0.95


def test_the_error_on_accepted_images_is_within_the_target(model, mnist_arrays):
    images, labels = (array[1000:2500] for array in mnist_arrays)
    probabilities = model.predict_proba(images)
    is_error = probabilities.argmax(axis=1) != labels
    is_accepted = probabilities.max(axis=1) >= model.threshold_
    assert is_error[is_accepted].mean() < min(TARGET_ERROR, is_error.mean())
    assert is_accepted.mean() == pytest.approx(model.validation_.coverage, abs=0.04)
    held_out_confidence = model.oof_probabilities_.max(axis=1)
    assert np.mean(held_out_confidence >= model.threshold_) == model.validation_.coverage


def test_blank_and_junk_images_are_not_accepted(model):
    rng = np.random.default_rng(0)
    blanks = [np.full(shape, level) for shape in ((28, 28), (1, 1), (5, 90)) for level in (0, 255)]
    assert not predict_accepted(model, blanks).any()
    assert predict_accepted(model, rng.integers(0, 256, (50, 28, 28))).mean() <= 0.1


def test_drift_is_detected_only_on_shifted_images(model, mnist_arrays, new_images):
    images, labels = (array[1000:2000] for array in mnist_arrays)
    assert not model.detect_drift(new_images).has_drifted
    assert not any(model.detect_drift(images[labels == digit]).has_drifted for digit in range(10))
    assert model.detect_drift(np.rot90(new_images, axes=(1, 2))).has_drifted
    assert not model.detect_drift([]).has_drifted


def test_folds_hold_out_duplicates(mnist_arrays):
    # The labels are random, so only a leaked duplicate can be predicted.
    images = np.concatenate([mnist_arrays[0][:80], np.roll(mnist_arrays[0][:80], 1, axis=1)])
    labels = np.tile(np.random.default_rng(0).integers(0, 4, 80), 2)
    model = GlyphClassifier(fold_count=3).fit(images, labels)
    assert model.validation_.error > 0.6 and model.threshold_ == np.inf


def test_folds_hold_out_groups(mnist_arrays):
    # Each digit is a group, and its parity can be predicted only from its own group.
    images, digits = (array[:200] for array in mnist_arrays)
    model = GlyphClassifier(0.1, fold_count=3)
    assert model.fit(images, digits % 2).validation_.error < 0.1
    assert model.fit(images, digits % 2, groups=digits).validation_.error > 0.25


def test_fit_warns_if_nothing_can_be_held_out(small_dataset):
    images, labels = (array[::3] for array in small_dataset)
    with pytest.warns(UserWarning, match="groups cannot be held out"):
        GlyphClassifier(fold_count=2).fit(images, labels, groups=["writer"] * len(labels))
    with pytest.warns(UserWarning, match="at least 2 groups of distinct images"):
        model = GlyphClassifier().fit(images[[0, 0]], ["a", "b"])
    assert model.threshold_ == np.inf and np.isnan(model.oof_probabilities_).all()
    assert len(model.predict(images)) == len(images)


@pytest.mark.parametrize(
    "classes",
    [np.array([2, 10], np.int16), np.array([False, True]), np.array(["07", "NA"], object)],
    ids=["int16", "bool", "object"],
)
def test_label_dtypes_are_preserved(small_dataset, classes, tmp_path):
    images, digits = (array[small_dataset[1] < 2] for array in small_dataset)
    labels = classes[1 - digits]
    GlyphClassifier(fold_count=2).fit(images, labels).save(tmp_path / "model")
    model = GlyphClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(model.classes_, classes, strict=True)
    np.testing.assert_array_equal(model.predict(images), labels, strict=True)


def test_glyphs_and_arrays_give_the_same_model(small_dataset, new_images):
    images, labels = small_dataset
    labels = np.where(np.arange(len(labels)) % 9 == 0, None, labels.astype(str))
    is_labelled = labels != None  # noqa: E711
    expected = GlyphClassifier(fold_count=2).fit(images, labels)
    np.testing.assert_array_equal(np.isnan(expected.oof_probabilities_[:, 0]), ~is_labelled)
    with pytest.warns(UserWarning, match="no label"):
        glyphs = glyphscope.load(images.swapaxes(1, 2), labels, transpose=True)
    model = GlyphClassifier(fold_count=2).fit(glyphs)
    for inputs in glyphscope.load(new_images, False), new_images.swapaxes(1, 2):
        np.testing.assert_allclose(
            model.predict_proba(inputs), expected.predict_proba(new_images), atol=1e-3
        )


def test_scikit_learn_meta_estimators(mnist_arrays):
    images, labels = (array[mnist_arrays[1] < 3][:60] for array in mnist_arrays)
    groups = np.arange(60) % 6
    estimator = GlyphClassifier(0.2, fold_count=2)
    assert clone(estimator).get_params() == estimator.get_params()
    pipeline = make_pipeline(FunctionTransformer(np.negative), estimator)
    assert cross_val_score(pipeline, images.reshape(60, -1) / 255, labels, cv=2).min() > 0.85
    search = GridSearchCV(estimator, {"target_error": [0.3]}, cv=GroupKFold(2), error_score="raise")
    search.fit(list(images), labels, groups=groups)
    restored = pickle.loads(pickle.dumps(search.best_estimator_))
    assert restored.target_error == 0.3 and restored.score(images, labels) > 0.95


def test_invalid_arguments_are_rejected(model, small_dataset):
    images, labels = small_dataset
    for call, message in [
        (lambda: GlyphClassifier(1).fit(images, labels), "target_error"),
        (lambda: GlyphClassifier(fold_count=1).fit(images, labels), "fold_count"),
        (lambda: GlyphClassifier(use_cnn="no").fit(images, labels), "use_cnn"),
        (lambda: GlyphClassifier().fit(images), "`labels` is required"),
        (lambda: GlyphClassifier().fit(images, labels[1:]), "one value per image"),
        (lambda: GlyphClassifier().fit(images, labels, labels[1:]), "`groups` must"),
        (lambda: GlyphClassifier().fit(images, labels / 7), "continuous"),
        (lambda: GlyphClassifier().fit(images, 0 * labels), "at least 2 classes"),
        (lambda: model.predict(images[0]), r"Pass \[image\]"),
        (lambda: model.predict(np.zeros((40, 40, 3))), r"Pass \[image\]"),
        (lambda: model.predict(["a.png"]), "got the path a.png"),
        (lambda: model.predict([images[0], images[1] * np.nan]), "images:1: a pixel"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(NotFittedError):
        GlyphClassifier().predict(images)


def test_a_loaded_model_predicts_identically(model, model_path, new_images):
    loaded = GlyphClassifier.load(model_path)
    np.testing.assert_array_equal(loaded.predict_proba(new_images), model.predict_proba(new_images))
    assert (loaded.threshold_, loaded.validation_) == (model.threshold_, model.validation_)
    assert loaded.get_params() == model.get_params()


def test_invalid_model_files_are_rejected(model_path, tmp_path):
    data = model_path.read_bytes()
    with np.load(model_path, allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["glyphscope_header"].item())
    assert header["format_version"] == 1
    path = tmp_path / "invalid.npz"

    def assert_rejected(message):
        with pytest.raises(InputError, match=message):
            GlyphClassifier.load(path)

    assert_rejected("no such file")
    middle = len(data) // 2
    flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
    for contents in data[:200], data[:-30], flipped:
        path.write_bytes(contents)
        assert_rejected("damaged or truncated")
    for contents in b"", b"id,label\n", pickle.dumps([1]):
        path.write_bytes(contents)
        assert_rejected("not a glyphscope model")
    np.savez(path, images=np.zeros(3))
    assert_rejected("not a glyphscope model")
    np.savez(path, **arrays | {"labels/classes": arrays["labels/classes"][::-1]})
    assert_rejected("damaged")
    np.savez(path, glyphscope_header=json.dumps(header | {"format_version": 2}))
    assert_rejected("format version 2.*upgrade")


def test_a_failed_save_keeps_the_previous_file(model, tmp_path, monkeypatch):
    def write_partially(file, **arrays):
        file.write(b"PK")
        raise OSError("disk full")

    (path := tmp_path / "model.npz").write_bytes(b"previous")
    monkeypatch.setattr(np, "savez", write_partially)
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"previous"


class LookupNetwork:
    """A stand-in for the CNN, which knows the label of each image."""

    def __init__(self, images, labels, class_count):
        self.labels = {image.tobytes(): label for image, label in zip(images, labels, strict=True)}
        self.class_count = class_count

    def predict_proba(self, grey, threads=1):
        return np.eye(self.class_count)[[self.labels.get(image.tobytes(), 0) for image in grey]]

    def to_arrays(self):
        return {"class_count": np.array(self.class_count)}


@pytest.mark.parametrize("has_gain", [True, False])
def test_the_cnn_is_kept_only_if_validation_shows_a_gain(
    mnist_arrays, has_gain, monkeypatch, tmp_path
):
    images, labels = (array[:150] for array in mnist_arrays)
    labels = np.where(np.arange(150) % 5 == 0, 9 - labels, labels)  # errors that shape must make
    network = LookupNetwork(images, labels if has_gain else 0 * labels, 10)
    training_sizes = []

    def fit_network(grey, *arguments):
        training_sizes.append(len(grey))
        return network

    monkeypatch.setattr(trained_model, "fit_network", fit_network)
    monkeypatch.setattr(classifier_module, "find_spec", lambda name: True)
    model = GlyphClassifier(0.3, use_cnn=True, fold_count=3).fit(images, labels)
    assert training_sizes == ([100, 100, 150] if has_gain else [100])
    assert (model.cnn_comparison_.weight > 0) == has_gain
    assert model.validation_.image_count == (100 if has_gain else 150)
    model.save(tmp_path / "model.npz")
    monkeypatch.setattr(model_file, "find_spec", lambda name: None)
    if has_gain:
        with pytest.raises(InputError, match="needs PyTorch"):
            GlyphClassifier.load(tmp_path / "model.npz")
    else:
        assert GlyphClassifier.load(tmp_path / "model.npz").cnn_comparison_.weight == 0


@pytest.mark.parametrize(
    ("target_error", "has_torch", "expects_cnn"),
    [
        (0.1, True, True),
        (0.1, False, False),
        (0.6, True, False),  # shape accepts all images
        (0.01, True, False),  # no classifier could confirm the target on 150 images
    ],
)
def test_an_optional_cnn_is_tried_only_if_it_could_raise_the_coverage(
    mnist_arrays, target_error, has_torch, expects_cnn, monkeypatch
):
    images, labels = (array[:150] for array in mnist_arrays)
    labels = np.where(np.arange(150) % 5 == 0, 9 - labels, labels)
    network = LookupNetwork(images, labels, 10)
    monkeypatch.setattr(trained_model, "fit_network", lambda *arguments: network)
    monkeypatch.setattr(classifier_module, "find_spec", lambda name: has_torch)
    model = GlyphClassifier(target_error, use_cnn="auto", fold_count=3).fit(images, labels)
    assert (model.cnn_comparison_ is not None) == expects_cnn


def test_a_model_with_a_cnn_is_restored(small_dataset, new_images, monkeypatch, tmp_path):
    pytest.importorskip("torch")
    monkeypatch.setattr(trained_model, "fit_ensemble_weight", lambda *arguments: 0.5)
    model = GlyphClassifier(0.4, use_cnn=True, cnn_settings={"epochs": 1}, fold_count=2)
    model.fit(*small_dataset).save(tmp_path / "model.npz")
    loaded = GlyphClassifier.load(tmp_path / "model.npz")
    assert loaded.model_.network is not None
    np.testing.assert_allclose(
        loaded.predict_proba(new_images), model.predict_proba(new_images), atol=1e-5
    )


def test_train_writes_a_model_and_probabilities(small_dataset, tmp_path, capsys):
    images, labels = small_dataset
    scans = write_images(tmp_path / "scans", images, labels)
    (corrections := tmp_path / "corrections.csv").write_text(
        "id,label,action,new_label\n0/000.png,0,drop,\n9/119.png,9,relabel,=x\n"
    )
    outputs = "-o", tmp_path / "model.npz", "--probabilities", tmp_path / "held-out.csv"
    options = "--no-cnn", "--target-error", "20%", "--corrections", corrections
    assert run_command("train", scans, *outputs, *options) == 0
    assert "119 images of 11 classes" in capsys.readouterr().out
    model = GlyphClassifier.load(tmp_path / "model.npz")
    table = read_table(tmp_path / "held-out.csv").set_index("id")
    assert model.target_error == 0.2 and table["label"]["9/119.png"] == "=x"
    predicted = table.drop(columns="label").idxmax(axis=1).str.removeprefix("probability_")
    assert np.mean(predicted != table["label"]) == model.validation_.error


def test_predict_skips_unreadable_files_and_reports_drift(
    model, model_path, new_images, tmp_path, capsys, monkeypatch
):
    images = [*np.rot90(new_images[:30], axes=(1, 2)), new_images[0]]
    scans = write_images(tmp_path / "scans", images, [""] * len(images))
    (scans / "empty.png").touch()
    (scans / "truncated.png").write_bytes((scans / "000.png").read_bytes()[:80])
    Image.fromarray(np.full((9, 9), np.nan, np.float32)).save(scans / "nan.tif")
    Image.new("L", (50, 50)).save(scans / "oversized.png")
    monkeypatch.setitem(LIMITS, "pixels in one image", 2000)
    assert run_command("predict", model_path, scans, "-o", tmp_path / "out.csv") == 0
    output = capsys.readouterr()
    assert "has drifted" in output.out
    for name in "empty.png", "truncated.png", "nan.tif", "oversized.png":
        assert f"Skipped {name}: " in output.err
    table = read_table(tmp_path / "out.csv")
    assert list(table) == ["id", "predicted", "confidence", "accepted"]
    assert table["id"].tolist() == [f"{index:03}.png" for index in range(31)]
    assert table["predicted"].tolist() == model.predict(images).astype(str).tolist()
    assert table["accepted"].tolist() == predict_accepted(model, images).tolist()


def test_commands_reject_invalid_arguments(model_path, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    output = tmp_path / "output"
    for arguments, message in [
        (("predict", model_path, empty, "-o", model_path), "also another argument"),
        (("predict", model_path, empty, "-o", tmp_path), "got a directory"),
        (("predict", model_path, empty, "-o", output), "found none|no files"),
        (("predict", model_path, empty, "-o", output, "--cores", "0"), "--cores"),
        (("train", empty, "-o", output, "--target-error", "0.5"), "as in 0.5%"),
        (("train", empty, "-o", output, "--dataset", "a"), "need a study"),
    ]:
        with pytest.raises(InputError, match=message):
            run_command(*arguments)
    assert not output.exists()


def test_predicting_imports_no_unused_library(model_path, new_images, tmp_path):
    scans = write_images(tmp_path / "scans", new_images[:3], [""] * 3)
    script = (
        "import sys; from glyphscope.cli.main import main; assert main() == 0; "
        "assert not {'snakemake', 'matplotlib', 'sklearn', 'torch'} & sys.modules.keys()"
    )
    arguments = "predict", model_path, scans, "-o", tmp_path / "out.csv"
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(read_table(tmp_path / "out.csv")) == 3
