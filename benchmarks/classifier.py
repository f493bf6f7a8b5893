"""`GlyphClassifier`: speed, the error on accepted images, and behaviour on shifted data."""

import time
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, time_call
from glyphscope.cli.classifier import predict_source
from glyphscope.config.recognisers import NetworkSettings
from glyphscope.io.source import Source
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.recognisers.cnn import fit_network
from glyphscope.recognisers.model_file import SavedModel

# The path and target error of each dataset. Harder and smaller ones cannot confirm a low target.
_DATASETS = {
    "MNIST": ("mnist", 0.005),
    "KMNIST": ("more/kmnist", 0.01),
    "notMNIST": (sets.DATASET_PATHS["notMNIST"], 0.02),
    "USPS": ("more/usps-zip.train.gz", 0.01),
    "Meter digits": ("more/meter-digits.zip", 0.02),
    "Hijja": ("more/hijja-12000.npz", 0.05),
}
_MAX_IMAGE_COUNT = 10_000  # per dataset
_TRAIN_SIZE = 2000
_TEST_SIZE = 2000
_SEED_COUNT = 10
_BATCH_SIZES = 20, 200, _TEST_SIZE  # of the drift test
_MIN_TIMING_SECONDS = 2


@cache
def load_sample(data_directory: Path, name: str) -> tuple[np.ndarray, glyphscope.Glyphs]:
    """Return a random sample of a dataset as raw images and as `Glyphs`; MNIST has writers."""
    groups = data_directory / "qmnist-labels" if name == "MNIST" else None
    glyphs = glyphscope.load(data_directory / _DATASETS[name][0], groups=groups, threads=1)
    indices = np.sort(glyphs.permute_patterns(0, "group")[:_MAX_IMAGE_COUNT])
    batches = glyphs.store.read_rows(glyphs.rows[indices])
    images = np.array([image for batch in batches for image in batch.split_images()])
    writers = glyphs.groups[indices] if groups else None
    return images, glyphscope.load(images, glyphs.labels[indices], writers, threads=1)


def train_on_split(
    data_directory: Path, name: str, seed: int
) -> tuple[glyphscope.GlyphClassifier, np.ndarray]:
    """Return a model, and test indices that share no writer or duplicate with its training set."""
    images, glyphs = load_sample(data_directory, name)
    fold = make_group_folds(glyphs.group_codes, glyphs.copies, glyphs.label_codes, 3, seed)[0]
    rng = np.random.default_rng(seed)
    train = rng.permutation(fold.train)[:_TRAIN_SIZE]
    groups = None if glyphs.groups is None else glyphs.groups[train]
    model = glyphscope.GlyphClassifier(_DATASETS[name][1], random_state=seed, threads=1)
    model.fit(images[train], glyphs.labels[train], groups)
    return model, rng.permutation(fold.test)[:_TEST_SIZE]


def evaluate_model(
    model: glyphscope.GlyphClassifier, images: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return masks of the accepted, the misclassified and the atypical images."""
    scores = model.score_images(images)
    is_error = model.classes_[scores.probabilities.argmax(axis=1)] != labels
    return scores.probabilities.max(axis=1) >= model.threshold_, is_error, scores.is_atypical


def measure_threshold(data_directory: Path, name: str) -> Iterator[Row]:
    images, glyphs = load_sample(data_directory, name)
    target_error = _DATASETS[name][1]
    coverages = []
    errors = []
    drift_flags: dict[str, list[bool]] = {"random": [], "one-class": [], "one-writer": []}
    for seed in range(_SEED_COUNT):
        model, test = train_on_split(data_directory, name, seed)
        labels = glyphs.labels[test]
        is_accepted, is_error, is_atypical = evaluate_model(model, images[test], labels)
        coverages.append(is_accepted.mean())
        errors.append(is_error[is_accepted].sum() / max(is_accepted.sum(), 1))
        writers = [] if glyphs.groups is None else glyphs.groups[test]
        batches_by_kind = {
            "random": [
                slice(start, start + size)
                for size in _BATCH_SIZES
                for start in range(0, len(test), size)
            ],
            "one-class": [labels == label for label in np.unique(labels)],
            "one-writer": [writers == writer for writer in np.unique(writers)],
        }
        for kind, batches in batches_by_kind.items():
            drift_flags[kind] += [
                model.model_.novelty_model.detect_drift(is_atypical[batch]).has_drifted
                for batch in batches
            ]
    yield Row(
        f"Threshold, {name}, target {target_error:.1%}",
        f"accepts {np.mean(coverages):.1%}, and nothing in {coverages.count(0)} runs; error "
        f"{np.average(errors, weights=np.array(coverages) + 1e-9):.2%}, at most {max(errors):.2%}",
        result=f"{sum(error <= target_error for error in errors)} of {_SEED_COUNT} within target",
    )
    counts = (
        f"{sum(flags)} of {len(flags):,} {kind}" for kind, flags in drift_flags.items() if flags
    )
    yield Row(f"False drift alarms, {name}", ", ".join(counts) + " batches")


def measure_shift(data_directory: Path, model: glyphscope.GlyphClassifier) -> Iterator[Row]:
    for name in "USPS", "Meter digits", "notMNIST", "Hijja":
        images, glyphs = load_sample(data_directory, name)
        indices = np.random.default_rng(0).permutation(len(images))[:_TEST_SIZE]
        is_accepted, is_error, is_atypical = evaluate_model(
            model, images[indices], glyphs.labels[indices]
        )
        drift = model.model_.novelty_model.detect_drift(is_atypical)
        accepted_error = is_error[is_accepted].sum() / max(is_accepted.sum(), 1)
        yield Row(
            f"MNIST model on {name}",
            f"error {is_error.mean():.1%}; accepts {is_accepted.mean():.1%}, with error "
            f"{accepted_error:.2%}",
            result=f"{drift.atypical_fraction:.0%} atypical; drifted: {drift.has_drifted}",
        )


def measure_foreign_scripts(data_directory: Path) -> Iterator[Row]:
    """Measure the hardest case: a small set of varied photographs has the widest limits."""
    model, _ = train_on_split(data_directory, "Meter digits", 0)
    for name in "KMNIST", "notMNIST", "Hijja":
        images = load_sample(data_directory, name)[0][:_TEST_SIZE]
        is_accepted = model.predict_proba(images).max(axis=1) >= model.threshold_
        yield Row(f"Meter model on {name}", f"accepts {is_accepted.mean():.1%}")


def measure_speed(
    bench: BenchmarkContext, model: glyphscope.GlyphClassifier, images: np.ndarray
) -> Iterator[Row]:
    """Compare CPU times on one core. The CNN's inputs are preprocessed by `load`."""
    measure = partial(time_call, min_seconds=_MIN_TIMING_SECONDS, clock=time.process_time)
    for index, image in enumerate(images):
        Image.fromarray(image).save(bench.scratch_directory / f"{index}.png")
    saved = SavedModel(model.model_, model.classes_, model.get_params())
    workloads = {
        "arrays": (images, lambda: model.predict(images)),
        "PNG files": (
            bench.scratch_directory,
            lambda: predict_source(saved, Source(bench.scratch_directory)),
        ),
    }
    network = None
    if find_spec("torch"):  # the speed does not depend on the weights, so training is minimal
        network = fit_network(images[:64], np.arange(64) % 10, 10, NetworkSettings(epochs=1), 0, 1)
    for name, (source, predict) in workloads.items():
        seconds = measure(predict)[0]
        row = Row(f"Predict, {name}", f"{len(images) / seconds:,.0f} images/s")
        if network:
            cnn_seconds = measure(
                lambda source=source: network.predict_proba(
                    glyphscope.load(source, False, threads=1).images
                )
            )[0]
            peer = f"cnn {len(images) / cnn_seconds:,.0f} images/s"
            row = row._replace(peer=peer, result=f"{cnn_seconds / seconds:.1f}x")
        yield row
    latencies = [
        time_call(partial(model.predict, [image]), clock=time.process_time)[0]
        for image in images[:300]
    ]
    yield Row("Predict, one image", f"{1000 * np.median(latencies):.1f} ms, median")


def run(bench: BenchmarkContext) -> Iterator[Row]:
    with threadpool_limits(1):
        images, glyphs = load_sample(bench.data_directory, "MNIST")
        model = glyphscope.GlyphClassifier(0.005, threads=1).fit(glyphs)
        yield from measure_speed(bench, model, images[:3000])
        yield from measure_shift(bench.data_directory, model)
        yield from measure_foreign_scripts(bench.data_directory)
        for name in _DATASETS:
            yield from measure_threshold(bench.data_directory, name)
