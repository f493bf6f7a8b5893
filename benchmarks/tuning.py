"""Time the second paper's tuning and sweeps against the same protocol with scikit-learn."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC, LinearSVC

from benchmarks import sets
from benchmarks.row import BenchmarkContext, Row, build_comparison_row, time_call
from glyphscope.papers.classifiers import compute_vote_weights
from glyphscope.papers.experiments import (
    LabelledFeatures,
    select_hyperparameters,
    sweep_component_counts,
    train_and_test_classifier,
)
from glyphscope.papers.pca import fit_principal_axes

_PAPERS_CONFIG = yaml.safe_load((Path(__file__).parents[1] / "config" / "papers.yaml").read_text())
_TRAIN_SIZE = 5000
_TEST_SIZE = 1000


def make_logistic(C: float, **options: Any) -> Any:
    return OneVsOneClassifier(LogisticRegression(C=C, solver="liblinear", **options))


def make_linear_svm(C: float, **options: Any) -> Any:
    return OneVsOneClassifier(LinearSVC(C=C, **options))


def make_polynomial_svm(C: float, **options: Any) -> Any:
    return SVC(C=C, kernel="poly", degree=4, gamma=1, max_iter=1_000_000, **options)


def make_knn(k: int) -> Any:
    return KNeighborsClassifier(
        k, weights=lambda distances: np.tile(compute_vote_weights(k), (len(distances), 1))
    )


def _measure_errors(
    name: str, model: dict[str, Any], train: LabelledFeatures, test: LabelledFeatures
) -> np.ndarray:
    """Return each setting's cross-validation error, the test error, and the sweep's errors."""
    settings = {"model": model, "scalings": ["normalised"], "folds": 3, "max_iterations": 100}
    hyperparameters = select_hyperparameters(name, settings, train, np.arange(_TRAIN_SIZE))
    tuned = train_and_test_classifier(name, settings, hyperparameters, train, test)
    axes = fit_principal_axes(train.inputs)
    component_counts = _PAPERS_CONFIG["pca"]["components"]
    train, test = (
        LabelledFeatures(axes.transform(inputs, component_counts[-1]), y)
        for inputs, y in (train, test)
    )
    result = sweep_component_counts(name, settings, train, test, component_counts)
    sweep_errors = np.where(result["converged"], np.mean(result["wrong"], axis=1), np.nan)
    return np.array([*hyperparameters["grid"]["cv_error"], np.mean(tuned["wrong"]), *sweep_errors])


def run(bench: BenchmarkContext) -> Iterator[Row]:
    images, labels = sets.load_real_dataset(bench.data_directory, "MNIST")
    pixels = images.reshape(len(images), -1)
    train = LabelledFeatures(pixels[:_TRAIN_SIZE], labels[:_TRAIN_SIZE])
    test = LabelledFeatures(pixels[-_TEST_SIZE:], labels[-_TEST_SIZE:])
    total_seconds = np.zeros(2)
    for name, grid in _PAPERS_CONFIG["classifiers"]["models"].items():
        (seconds, errors), (sklearn_seconds, sklearn_errors) = (
            time_call(partial(_measure_errors, name, model, train, test))
            for model in (grid, grid | {"estimator": f"benchmarks.tuning.make_{name}"})
        )
        total_seconds += seconds, sklearn_seconds
        row = build_comparison_row(
            f"Tuning and sweep, {name}", seconds, "scikit-learn", sklearn_seconds
        )
        max_difference = 100 * np.nanmax(np.abs(errors - sklearn_errors))
        yield row._replace(result=f"{row.result}, errors within {max_difference:.1f} points")
    yield build_comparison_row(
        "Tuning and sweeps, all four", total_seconds[0], "scikit-learn", total_seconds[1]
    )
