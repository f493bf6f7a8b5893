"""Compare the detection and counting of real and injected label errors with cleanlab's Datalab."""

import contextlib
import io
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score

import glyphscope
from benchmarks.row import BenchmarkContext, Row
from glyphscope.config.recognisers import RecogniserSettings
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.recognisers.shape import compute_shape_features
from glyphscope.recognisers.task import TrainingTask

NOISE_INJECTION_DATASETS = {
    "MNIST": "mnist",
    "notMNIST": "notmnist/notMNIST_small-repacked.tar.gz",
    "KMNIST": "more/kmnist",
    "USPS": "more/usps-zip.train.gz",
}
UNMODIFIED_DATASETS = {
    "Hijja": "more/hijja-12000.npz",
    "Chars74K": "more/chars74k-2000.zip",
    "Omniglot": "more/omniglot-small2.zip",
    "meter digits": "more/meter-digits.zip",
    "captcha": "faults/captcha.zip",
    "seven-segment": "faults/seven-segment.zip",
    "Roboflow digits": "faults/roboflow-digits.zip",
}
LOAD_OPTIONS = {"Omniglot": {"labels": "{label}/{label}/*", "groups": "*_{group}.png"}}
IMAGE_COUNT = 3000
SEED = 5000
WRITER_COUNT = 20

Labelling = tuple[str, np.ndarray, np.ndarray | None]  # description, labels, groups


def _inject_label_errors(images: np.ndarray, true_labels: np.ndarray) -> Iterator[Labelling]:
    rng = np.random.default_rng(SEED)
    image_count = len(true_labels)
    bits = glyphscope.load(images, true_labels, ink="light").bits
    nearest_other_classes = true_labels[
        glyphscope.neighbors(bits, true_labels, k=1).incorrect_index
    ]
    random_classes = (true_labels + rng.integers(1, 10, image_count)) % 10
    yield "untouched", true_labels, None
    for fraction in 0.01, 0.05:
        for name, wrong_labels in (
            ("at random", random_classes),
            ("to look-alikes", nearest_other_classes),
        ):
            is_flipped = rng.permutation(image_count) < fraction * image_count
            yield f"{fraction:.0%} {name}", np.where(is_flipped, wrong_labels, true_labels), None
    for fraction in 0.1, 0.25, 0.4:
        true_class, label = rng.permutation(10)[:2]
        rows = rng.permutation(np.flatnonzero(true_labels == true_class))
        labels = true_labels.copy()
        labels[rows[: round(fraction * len(rows))]] = label
        yield f"{fraction:.0%} of {true_class} labelled {label}", labels, None
    writers = rng.integers(WRITER_COUNT, size=image_count)
    is_swapped = (writers == 3) & np.isin(true_labels, [3, 8])
    yield "writer 3 swaps 3 and 8", np.where(is_swapped, 11 - true_labels, true_labels), writers
    yield "a deleted line", np.append(np.delete(true_labels, image_count // 2), 0), None


def _predict_out_of_fold(glyphs: Glyphs, recogniser: str, thread_count: int) -> np.ndarray:
    predict = import_module(f"glyphscope.recognisers.{recogniser}").run
    features = compute_shape_features(glyphs, thread_count)
    labels = glyphs.label_codes
    probabilities = np.empty((len(glyphs), len(glyphs.classes)))
    settings = RecogniserSettings().model_dump()
    for test, train in make_group_folds(glyphs.group_codes, glyphs.copies, labels):
        arguments = train, labels[train], test, 0, thread_count
        task = TrainingTask(recogniser, settings, glyphs, lambda: features, *arguments)
        probabilities[test] = predict(task)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def _run_datalab(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from cleanlab import Datalab

    lab = Datalab({"label": labels}, label_name="label")
    with contextlib.redirect_stdout(io.StringIO()):
        lab.find_issues(pred_probs=probabilities, issue_types={"label": {}})
    issues = lab.get_issues("label")
    return -issues["label_score"].to_numpy(), issues["is_label_issue"].to_numpy()


def _describe_detections(scores: np.ndarray, is_flagged: np.ndarray, is_wrong: np.ndarray) -> str:
    if not is_wrong.any():
        return f"{is_flagged.sum()} called"
    precision = average_precision_score(is_wrong, scores)
    return f"{is_wrong[is_flagged].sum()} of {is_flagged.sum()} calls right, AP {precision:.3f}"


def _measure_detection(
    workload: str, glyphs: Glyphs, is_wrong: np.ndarray, thread_count: int, recognisers: list[str]
) -> Row:
    """Compare with Datalab on the probabilities of each of `recognisers`, and on their mean."""
    tables = glyphscope.audit(glyphs, analyses=["suspects"], threads=thread_count).tables
    suspects = tables["suspects"].sort_values("row")
    is_flagged = (suspects["kind"] == "wrong label").to_numpy()
    summary = _describe_detections(suspects["score"].to_numpy(), is_flagged, is_wrong)
    probabilities = {name: _predict_out_of_fold(glyphs, name, thread_count) for name in recognisers}
    if len(recognisers) > 1:
        probabilities["mean"] = np.mean(list(probabilities.values()), axis=0)
    datalab_results = {
        name: _run_datalab(glyphs.label_codes, values) for name, values in probabilities.items()
    }
    peer = "; ".join(
        f"Datalab on `{name}`: {_describe_detections(*result, is_wrong)}"
        for name, result in datalab_results.items()
    )
    [noise] = tables["label_noise"].itertuples()
    estimate = f"estimate {noise.estimate:.0f} ({noise.low:.0f} to {noise.high:.0f})"
    results = [f"{estimate} of {is_wrong.sum()}", *tables["systematic_errors"]["description"]]
    return Row(f"Suspects, {workload}", summary, peer, "; ".join(results))


def _measure_real_errors(directory: Path, thread_count: int) -> Row:
    glyphs = glyphscope.load(directory / "baybayin.zip", threads=thread_count)
    is_wrong = np.isin(glyphs.ids, pd.read_csv(directory / "baybayin-truth.csv")["id"])
    recognisers = ["shape", "cnn"] if find_spec("torch") else ["shape"]
    return _measure_detection("Baybayin, real errors", glyphs, is_wrong, thread_count, recognisers)


def run(bench: BenchmarkContext) -> Iterator[Row]:
    yield _measure_real_errors(bench.data_directory / "faults", bench.threads)
    for name, path in UNMODIFIED_DATASETS.items():
        glyphs = glyphscope.load(
            bench.data_directory / path, threads=bench.threads, **LOAD_OPTIONS.get(name, {})
        )
        is_wrong = np.zeros(len(glyphs), bool)
        yield _measure_detection(f"{name}, untouched", glyphs, is_wrong, bench.threads, ["shape"])
    for name, path in NOISE_INJECTION_DATASETS.items():
        dataset = glyphscope.load(bench.data_directory / path, ink="light")
        rows = np.random.default_rng(SEED).permutation(len(dataset))[:IMAGE_COUNT]
        images = dataset.read_grey_images(rows)
        true_labels = dataset.label_codes[rows]
        for description, labels, groups in _inject_label_errors(images, true_labels):
            glyphs = glyphscope.load(images, labels, groups, ink="light", threads=bench.threads)
            yield _measure_detection(
                f"{name}, {description}", glyphs, labels != true_labels, bench.threads, ["shape"]
            )
