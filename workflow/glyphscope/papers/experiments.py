"""The second paper's protocol: scaling, cross-validation, testing and component sweeps."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection import class_samples
from glyphscope.papers.classifiers import (
    ClassifierData,
    GridClassifier,
    GridPredictions,
    ParameterSettings,
    get_classifier,
)
from glyphscope.papers.margulis_values import PAPER_K
from glyphscope.papers.pca import LEADING_COMPONENT_COUNT, PcaProjection, fit_principal_axes
from glyphscope.utils.progress import track_progress

PAPER_KNN_SETTING = {"k": PAPER_K}
MAX_TUNING_CLASSES = 26
_SPLITTERS = {"plain": class_samples.make_random_split, "strict": class_samples.make_strict_split}


class LabelledFeatures(NamedTuple):
    inputs: np.ndarray  # (image_count, feature_count): pixels or principal components
    labels: np.ndarray


def expand_parameter_grid(settings: Mapping[str, Any]) -> ParameterSettings:
    """Return every combination of the list-valued entries of `settings`."""
    from sklearn.model_selection import ParameterGrid

    values = {name: value for name, value in settings.items() if name != "estimator"}
    return list(
        ParameterGrid(
            {key: value if isinstance(value, list) else [value] for key, value in values.items()}
        )
    )


def scale_features(
    scaling: str, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Scale `train` and `test` by statistics of `train`.

    Every `scaling` gives a mean squared norm of 1, so one grid of C suits all.
    """
    stacked = np.vstack([train, test]).astype(np.float32)
    train_view = stacked[: len(train)]
    if scaling != "plain":
        stacked -= train_view.mean(axis=0)
    if scaling == "standardised":
        standard_deviation = train_view.std(axis=0)
        # The offset damps nearly constant pixels.
        stacked /= standard_deviation + standard_deviation.mean() / 10 + 1e-9
    if scaling == "normalised":
        stacked /= np.sqrt(np.vecdot(stacked, stacked))[:, None] + 1e-9
    stacked /= np.sqrt(np.vecdot(train_view, train_view).mean()) + 1e-9
    return train_view, stacked[len(train) :]


def fit_predict_grid(
    model: GridClassifier,
    grid: ParameterSettings,
    scaling: str,
    train: LabelledFeatures,
    test: np.ndarray,
    max_iterations: int,
) -> GridPredictions:
    """Scale the inputs, fit `model` for each setting in `grid`, and predict `test`."""
    classes, labels = np.unique(train.labels, return_inverse=True)
    if len(classes) == 1:
        return np.full((len(grid), len(test)), classes[0]), np.ones(len(grid), bool)
    inputs, test = scale_features(scaling, train.inputs, test)
    predictions, converged = model(ClassifierData(inputs, labels, test, max_iterations), grid)
    return classes[predictions], converged


def cross_validate_grid(
    model: GridClassifier,
    grid: ParameterSettings,
    scalings: Sequence[str],
    train: LabelledFeatures,
    folds: np.ndarray,
    max_iterations: int,
) -> pd.DataFrame:
    """Return the cross-validation error, with one row per scaling and setting in `grid`."""
    error_counts = {scaling: np.zeros(len(grid)) for scaling in scalings}
    converged = {scaling: np.ones(len(grid), bool) for scaling in scalings}
    scaling_folds = list(product(scalings, np.unique(folds)))
    for scaling, fold in track_progress(scaling_folds, "cross-validating", len(scaling_folds)):
        fold_train = LabelledFeatures(train.inputs[folds != fold], train.labels[folds != fold])
        predictions, has_converged = fit_predict_grid(
            model, grid, scaling, fold_train, train.inputs[folds == fold], max_iterations
        )
        error_counts[scaling] += (predictions != train.labels[folds == fold]).sum(axis=1)
        converged[scaling] &= has_converged
    return pd.DataFrame(
        {
            "scaling": scaling,
            "setting_index": setting_index,
            "setting": ", ".join(f"{name}={value}" for name, value in setting.items()),
            "cv_error": error_counts[scaling][setting_index] / len(folds),
            "converged": converged[scaling][setting_index],
        }
        for scaling in scalings
        for setting_index, setting in enumerate(grid)
    )


class Hyperparameters(TypedDict):
    """The JSON-serialisable outcome of one classifier's cross-validation."""

    scaling: str
    setting: str  # the selected parameters, as text
    values: dict[str, Any]
    grid: dict[str, list[Any]]  # the columns of the cross-validation table


class TuningResult(TypedDict):
    hyperparameters: Hyperparameters
    rows: list[int]  # the tuning sample, which no seed may test on


class KnnResultsByK(TypedDict):
    k: list[int]
    cv_error: list[float]
    wrong: list[list[int]]


class ClassifierResult(TypedDict, total=False):
    """The JSON-serialisable result of one classifier on one seed's split."""

    train: int
    classes: int
    hyperparameters: Hyperparameters
    converged: bool
    wrong: list[int]  # 1 for each misclassified test image, otherwise 0
    test_rows: list[int]
    by_k: KnnResultsByK  # kNN only


class SweepResult(TypedDict):
    components: list[int]
    wrong: list[list[int]]  # one list of per-image errors for each component count
    converged: list[bool]


def _build_tuning_grid(name: str, settings: Mapping[str, Any]) -> ParameterSettings:
    model = settings["model"]
    return expand_parameter_grid(
        model | {"k": sorted({*model["k"], PAPER_KNN_SETTING["k"]})} if name == "knn" else model
    )


def _select_tuning_images(name: str, labels: np.ndarray) -> np.ndarray:
    """Return the mask of images to tune on.

    One-vs-one cost is quadratic in the class count, so at most MAX_TUNING_CLASSES classes are
    sampled, except for kNN.
    """
    classes = np.random.default_rng(0).permutation(np.unique(labels))
    return np.isin(labels, classes if name == "knn" else classes[:MAX_TUNING_CLASSES])


def select_hyperparameters(
    name: str, settings: Mapping[str, Any], sample: LabelledFeatures, fold_order: np.ndarray
) -> Hyperparameters:
    """Cross-validate classifier `name` on `sample`. kNN keeps the paper's k = 3."""
    grid = _build_tuning_grid(name, settings)
    mask = _select_tuning_images(name, sample.labels)
    table = cross_validate_grid(
        get_classifier(name, settings["model"]),
        grid,
        settings["scalings"],
        LabelledFeatures(sample.inputs[mask], sample.labels[mask]),
        fold_order[mask] % settings["folds"],
        settings["max_iterations"],
    )
    candidates = (
        table[table["setting_index"] == grid.index(PAPER_KNN_SETTING)] if name == "knn" else table
    )
    best = table.loc[candidates["cv_error"].idxmin()]
    return {
        "scaling": best["scaling"],
        "setting": best["setting"],
        "values": grid[best["setting_index"]],
        "grid": table.drop(columns="setting_index").to_dict("list"),
    }


def train_and_test_classifier(
    name: str,
    settings: Mapping[str, Any],
    hyperparameters: Hyperparameters,
    train: LabelledFeatures,
    test: LabelledFeatures,
) -> ClassifierResult:
    """Train classifier `name` on `train` and test it. kNN is also tested at every k, in `by_k`."""
    grid = _build_tuning_grid(name, settings) if name == "knn" else [hyperparameters["values"]]
    predictions, converged = fit_predict_grid(
        get_classifier(name, settings["model"]),
        grid,
        hyperparameters["scaling"],
        train,
        test.inputs,
        settings["max_iterations"],
    )
    selected_index = grid.index(hyperparameters["values"])
    errors = (predictions != test.labels).astype(int).tolist()
    result: ClassifierResult = {
        "train": len(train.labels),
        "hyperparameters": hyperparameters,
        "converged": bool(converged[selected_index]),
        "wrong": errors[selected_index],
    }
    if name == "knn":
        table = pd.DataFrame(hyperparameters["grid"])
        result["by_k"] = {
            "k": [setting["k"] for setting in grid],
            "cv_error": table["cv_error"][table["scaling"] == hyperparameters["scaling"]].tolist(),
            "wrong": errors,
        }
    return result


def sweep_component_counts(
    name: str,
    settings: Mapping[str, Any],
    train: LabelledFeatures,
    test: LabelledFeatures,
    component_counts: Sequence[int],
) -> SweepResult:
    """Return the test errors at each of `component_counts`.

    Parameters are tuned once, at the middle count, on every second training image.
    """
    model = get_classifier(name, settings["model"])
    max_iterations = settings["max_iterations"]
    grid = [PAPER_KNN_SETTING] if name == "knn" else expand_parameter_grid(settings["model"])

    def take_components(component_count: int) -> LabelledFeatures:
        return LabelledFeatures(train.inputs[:, :component_count], train.labels)

    if len(grid) > 1:
        inputs, labels = take_components(component_counts[len(component_counts) // 2])
        sample = LabelledFeatures(inputs[::2], labels[::2])
        folds = np.arange(len(sample.labels)) % settings["folds"]
        tuning = cross_validate_grid(model, grid, ["plain"], sample, folds, max_iterations)
        grid = [grid[tuning["cv_error"].argmin()]]
    fits = [
        fit_predict_grid(
            model,
            grid,
            "plain",
            take_components(component_count),
            test.inputs[:, :component_count],
            max_iterations,
        )
        for component_count in component_counts
    ]
    return {
        "components": list(component_counts),
        "wrong": np.array([predictions[0] != test.labels for predictions, _ in fits], int).tolist(),
        "converged": [bool(converged[0]) for _, converged in fits],
    }


def get_pixel_sample(glyphs: Glyphs, rows: np.ndarray) -> LabelledFeatures:
    """Return the flattened grey images and label codes of `rows`."""
    return LabelledFeatures(
        glyphs.read_grey_images(rows).reshape(len(rows), -1), glyphs.label_codes[rows]
    )


def _compute_sizes_per_class(glyphs: Glyphs, settings: Mapping[str, Any]) -> tuple[int, int]:
    """Return the training and test sizes per class, scaled down to `max_train` in all."""
    class_count = len(class_samples.select_largest_classes(glyphs))
    train_size = max(5, min(settings["train_per_class"], settings["max_train"] // class_count))
    test_size = max(1, round(settings["test_per_class"] * train_size / settings["train_per_class"]))
    return train_size, test_size


def tune_classifier(
    glyphs: Glyphs, model: str, split_name: str, settings: Mapping[str, Any]
) -> TuningResult:
    """Tune `model` on half of one training sample, which is the same for every model and seed."""
    train_size, test_size = _compute_sizes_per_class(glyphs, settings)
    if split_name == "predefined":
        split = class_samples.make_predefined_split(glyphs, train_size)
    else:
        split = _SPLITTERS[split_name](glyphs, train_size, test_size)
    rows, fold_order = class_samples.select_tuning_sample(split)
    sample = get_pixel_sample(glyphs, rows)
    hyperparameters = select_hyperparameters(model, settings, sample, fold_order)
    return {"hyperparameters": hyperparameters, "rows": rows.tolist()}


def evaluate_classifier(
    glyphs: Glyphs,
    model: str,
    split_name: str,
    seed: int,
    tuning: TuningResult,
    settings: Mapping[str, Any],
) -> ClassifierResult:
    """Train and test `model` on the class-balanced split of `seed`."""
    train_size, test_size = _compute_sizes_per_class(glyphs, settings)
    split = _SPLITTERS[split_name](glyphs, train_size, test_size, seed, tuning["rows"])
    train = get_pixel_sample(glyphs, split.train)
    test = get_pixel_sample(glyphs, split.test)
    result = train_and_test_classifier(model, settings, tuning["hyperparameters"], train, test)
    result["test_rows"] = split.test.tolist()
    result["classes"] = len(class_samples.select_largest_classes(glyphs))
    return result


def compute_pca_projection(glyphs: Glyphs, seed: int, settings: Mapping[str, Any]) -> PcaProjection:
    """Fit a PCA to a class-balanced training sample, and project it and a test sample."""
    classes = class_samples.select_largest_classes(glyphs)
    train_per_class, test_per_class = (
        max(5, settings[part] // len(classes)) for part in ("train", "test")
    )
    split = class_samples.make_random_split(glyphs, train_per_class, test_per_class, seed)
    train_sample, test_sample = (
        get_pixel_sample(glyphs, split.train),
        get_pixel_sample(glyphs, split.test),
    )
    axes = fit_principal_axes(train_sample.inputs)
    max_component_count = max(2, *settings["components"])
    return PcaProjection(
        train_rows=split.train,
        train=axes.transform(train_sample.inputs, max_component_count),
        train_labels=train_sample.labels,
        test_rows=split.test,
        test=axes.transform(test_sample.inputs, max_component_count),
        test_labels=test_sample.labels,
        variances=axes.variances,
        leading_squared_norms=np.square(
            axes.transform(train_sample.inputs, LEADING_COMPONENT_COUNT)
        ).sum(axis=1),
        total_squared_norms=np.square(train_sample.inputs - axes.mean).sum(axis=1),
    )


def sweep_components(
    projection: PcaProjection, model: str, settings: Mapping[str, Any]
) -> dict[str, SweepResult]:
    """Test `model` at each component count.

    The polynomial SVM is also tested with an inhomogeneous kernel.
    """
    train, test = (
        LabelledFeatures(projection.train, projection.train_labels),
        LabelledFeatures(projection.test, projection.test_labels),
    )
    component_counts = sorted(
        {min(component_count, train.inputs.shape[1]) for component_count in settings["components"]}
    )
    names = [model, f"{model}_constant"] if model == "polynomial_svm" else [model]
    return {
        name: sweep_component_counts(name, settings, train, test, component_counts)
        for name in names
    }
