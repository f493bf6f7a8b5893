"""The error and CPU time of `shape` on real datasets; with PyTorch, also of `cnn` and both."""

import time
from collections.abc import Iterator
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

import glyphscope
from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, format_duration, time_call
from glyphscope.config.recognisers import RecogniserSettings
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.recognisers.ensemble import combine_predictions
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.recognisers.task import Predictions, TrainingTask, concat_folds

_DATASET_PATHS = {  # datasets that are absent from the data directory are skipped
    "MNIST": "mnist",
    "notMNIST": sets.DATASET_PATHS["notMNIST"],
    "KMNIST": "more/kmnist",
    "Omniglot": "more/omniglot-small2.zip",
    "Hijja": "more/hijja-12000.npz",
    "Chars74K": "more/chars74k-2000.zip",
    "Meter digits": "more/meter-digits.zip",
}
Split = tuple[np.ndarray, np.ndarray]  # training and test rows


def make_splits(name: str, glyphs: Glyphs) -> list[Split]:
    if name == "MNIST":
        return [(np.flatnonzero(glyphs.parts != "test"), np.flatnonzero(glyphs.parts == "test"))]
    folds = make_group_folds(glyphs.group_codes, glyphs.copies, glyphs.label_codes)
    return [(fold.train, fold.test) for fold in folds]


@threadpool_limits.wrap(limits=1)
def predict_held_out(
    recogniser: str, glyphs: Glyphs, splits: list[Split], thread_count: int = 1
) -> Predictions:
    run_recogniser = import_module(f"glyphscope.recognisers.{recogniser}").run
    get_features = cache(partial(compute_shape_features, glyphs, 1))
    settings = RecogniserSettings().model_dump()
    predictions = []
    for train, test in splits:
        labels = glyphs.label_codes[train]
        task = TrainingTask(
            recogniser, settings, glyphs, get_features, train, labels, test, 0, thread_count
        )
        predictions.append(Predictions.from_probabilities(glyphs, test, run_recogniser(task)))
    return concat_folds(predictions)


def measure_error(
    recogniser: str, glyphs: Glyphs, splits: list[Split], thread_count: int = 1
) -> float:
    return float(predict_held_out(recogniser, glyphs, splits, thread_count).error.mean())


def describe_combination(glyphs: Glyphs, shape: Predictions, cnn: Predictions) -> str:
    """Return the error of both combined. Each fifth's weight is fitted on the other fifths."""
    images = shape.images
    folds = make_group_folds(
        glyphs.group_codes[images], glyphs.copies[images], glyphs.label_codes[images]
    )
    folds = [fold._replace(train=images[fold.train], test=images[fold.test]) for fold in folds]
    combined = combine_predictions(shape, cnn, glyphs.label_codes, folds)
    return "no gain from combining" if combined is None else f"combined {combined.error.mean():.2%}"


def run(bench: BenchmarkContext) -> Iterator[Row]:
    for name, relative_path in _DATASET_PATHS.items():
        if not (bench.data_directory / relative_path).exists():
            continue
        labels = "{label}/{label}/*" if name == "Omniglot" else None
        glyphs = glyphscope.load(
            bench.data_directory / relative_path, labels, threads=bench.threads
        )
        arguments = glyphs, make_splits(name, glyphs)
        seconds, shape = time_call(
            partial(predict_held_out, "shape", *arguments), clock=time.process_time
        )
        row = Row(
            f"Error, {name}, {'test part' if name == 'MNIST' else 'held-out fifths'}",
            f"shape {shape.error.mean():.2%} in {format_duration(seconds)}",
        )
        if find_spec("torch"):
            cnn_seconds, cnn = time_call(
                partial(predict_held_out, "cnn", *arguments), clock=time.process_time
            )
            peer = f"cnn {cnn.error.mean():.2%} in {format_duration(cnn_seconds)}"
            row = row._replace(
                peer=peer,
                result=f"{cnn_seconds / seconds:.1f}x; {describe_combination(glyphs, shape, cnn)}",
            )
        yield row
