"""Each recogniser's errors on held-out images."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from glyphscope.artifacts import ALL
from glyphscope.config.recognisers import BUILT_IN_RECOGNISERS
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.stratify import make_group_folds
from glyphscope.recognisers.ensemble import combine_predictions
from glyphscope.recognisers.shape import fit_shape_model
from glyphscope.recognisers.task import Predictions, predict_from_neighbors
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import Estimate, estimate_proportion
from glyphscope.stats.selective import compute_risk_coverage
from glyphscope.utils.partitions import make_dense_codes

_TEST_FRACTION = 0.2  # of the images (heuristic)
_MIN_GROUP_SIZE = 20  # images; smaller groups are not reported as the worst (heuristic)


def tabulate_class_errors(
    classes: Sequence[str], labels: np.ndarray, errors: np.ndarray, units: np.ndarray
) -> pd.DataFrame:
    """Return each class's error, with an interval that resamples the sampling `units`."""
    rows = [
        (
            classes[label],
            len(indices),
            *estimate_proportion(errors[indices], make_dense_codes(units[indices])),
        )
        for label, indices in pd.Series(errors).groupby(labels).indices.items()
    ]
    return pd.DataFrame(rows, columns=["label", "count", "error", "low", "high"])


def tabulate_confusions(misclassified: pd.DataFrame, class_errors: pd.DataFrame) -> pd.DataFrame:
    """Count each (label, predicted) pair of `misclassified`, in descending order."""
    pairs = misclassified.groupby(["label", "predicted"], observed=True)
    table = pairs.size().reset_index(name="count")
    class_sizes = class_errors.set_index("label")["count"][table["label"].astype(str)].to_numpy()
    table["share_of_class"] = table["count"] / class_sizes
    return table.sort_values("count", ascending=False, kind="stable")


def find_top_confusion(confusions: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding for the first row of `confusions`, if there is one."""
    for row in confusions.head(1).itertuples():
        values = {
            "label": row.label,
            "predicted": row.predicted,
            "image_count": row.count,
            "class_fraction": row.share_of_class,
        }
        yield Finding("top_confusion", values)


def concat_recogniser_tables(
    tables_by_recogniser: Mapping[str, Mapping[str, pd.DataFrame]],
) -> dict[str, pd.DataFrame]:
    """Concatenate the recognisers' tables of the same name, adding a `recogniser` column."""
    return {
        name: pd.concat(
            {recogniser: tables[name] for recogniser, tables in tables_by_recogniser.items()},
            names=["recogniser"],
        ).reset_index(level=0)
        for name in next(iter(tables_by_recogniser.values()))
    }


def list_user_recognisers(inputs: Inputs) -> list[str]:
    """Return the names of the recognisers that the user supplied, which lead the report."""
    return [name for name in inputs.plan.recognisers if name not in BUILT_IN_RECOGNISERS]


def has_inferred_sources(glyphs: Glyphs) -> bool:
    """Return True if groups or augmentation families were inferred for `glyphs`."""
    return bool(glyphs.summary.inferred_from) or glyphs.families is not None


def _measure_seen_error(glyphs: Glyphs, features: np.ndarray) -> float:
    """Return the error of `shape` under one random split by row, which ignores the sources."""
    order = np.random.default_rng(0).permutation(len(glyphs))
    test, train = np.split(order, [max(round(_TEST_FRACTION * len(order)), 1)])
    labels = glyphs.label_codes
    model = fit_shape_model(glyphs, features, train, labels[train], 0)
    probabilities = model.predict_proba(features[test])
    return float(np.mean(probabilities.argmax(axis=1) != labels[test]))


def _compute_error(glyphs: Glyphs, predictions: Predictions) -> Estimate:
    return estimate_proportion(
        predictions.error, make_dense_codes(glyphs.units[predictions.images])
    )


def _tabulate_group_errors(glyphs: Glyphs, predictions: Predictions) -> pd.DataFrame:
    groups = glyphs.labelled.patterns["group"].array[predictions.images].astype(str)
    errors = pd.DataFrame({"group": groups, "error": predictions.error})
    errors_by_group = errors[glyphs.group_codes[predictions.images] >= 0].groupby("group")["error"]
    table = errors_by_group.agg(count="size", error="mean").reset_index()
    return table.sort_values("error", ascending=False, kind="stable")


def _tabulate_misclassified(glyphs: Glyphs, predictions: Predictions) -> pd.DataFrame:
    """Return a row for each misclassified image, by descending confidence."""
    error_indices = np.flatnonzero(
        predictions.classes[:, 0] != glyphs.label_codes[predictions.images]
    )
    error_indices = error_indices[
        np.argsort(-predictions.probabilities[error_indices, 0], kind="stable")
    ]
    table = glyphs.labelled.patterns.iloc[predictions.images[error_indices]][
        ["row", "id", "label", "group"]
    ]
    return table.assign(
        predicted=np.array(glyphs.classes, object)[predictions.classes[error_indices, 0]],
        confidence=predictions.probabilities[error_indices, 0].astype(float).round(4),
        pattern=predictions.images[error_indices],
    )


def _tabulate_recogniser(glyphs: Glyphs, predictions: Predictions) -> dict[str, pd.DataFrame]:
    images = predictions.images
    class_errors = tabulate_class_errors(
        glyphs.classes, glyphs.label_codes[images], predictions.error, glyphs.units[images]
    )
    misclassified = _tabulate_misclassified(glyphs, predictions)
    return {
        "recogniser_classes": class_errors,
        "recogniser_groups": _tabulate_group_errors(glyphs, predictions),
        "confusions": tabulate_confusions(misclassified, class_errors),
        "misread": misclassified,
    }


def _tabulate_probabilities(glyphs: Glyphs, name: str, predictions: Predictions) -> pd.DataFrame:
    """Return each image's out-of-fold probabilities of its label and of its top classes."""
    table = glyphs.labelled.patterns.iloc[predictions.images][["row", "id", "label"]]
    columns = {"recogniser": name, "label_probability": predictions.label_probability.round(6)}
    class_names = np.array(glyphs.classes, object)
    for rank in range(predictions.classes.shape[1]):
        columns[f"class_{rank + 1}"] = class_names[predictions.classes[:, rank]]
        columns[f"probability_{rank + 1}"] = predictions.probabilities[:, rank].round(6)
    return table.assign(**columns)


def _evaluate_rejection(
    glyphs: Glyphs, predictions: Mapping[str, Predictions], primary: str, target_error: float
) -> tuple[pd.DataFrame, Finding]:
    """Return each recogniser's risk-coverage curve, and the reject threshold of `primary`.

    If `primary` is not in `predictions`, the threshold is that of the first recogniser.
    """
    curves = {
        name: compute_risk_coverage(
            out_of_fold.probabilities[:, 0].astype(float),
            out_of_fold.error,
            glyphs.units[out_of_fold.images],
        )
        for name, out_of_fold in predictions.items()
    }
    table = concat_recogniser_tables(
        {name: {"curve": pd.DataFrame(curve._asdict())} for name, curve in curves.items()}
    )["curve"]
    name = primary if primary in curves else next(iter(curves))
    curve = curves[name]
    values = {"recogniser": name, "target_error": target_error}
    index = curve.find_index(target_error)
    if index is None:
        finding = Finding("no_threshold", values | {"min_bound": float(curve.error_bound.min())})
    else:
        point = {key: float(column[index]) for key, column in curve._asdict().items()}
        del point["error_bound"]
        finding = Finding("reject_threshold", values | point)
    return table.assign(target_error=target_error), finding


def _generate_findings(
    glyphs: Glyphs,
    errors: dict[str, Estimate],
    primary: str,
    primary_tables: dict[str, pd.DataFrame],
    seen_error: float,
) -> Iterator[Finding]:
    """Yield the findings. `errors` is in ascending order; `seen_error` is NaN if not measured."""
    best, *other_names = errors
    values = {
        "recogniser": best,
        "error": list(map(float, errors[best])),
        "other_errors": {name: float(errors[name].value) for name in other_names},
        "has_groups": bool(glyphs.summary.groups),
        "has_sources": has_inferred_sources(glyphs),
    }
    yield Finding("best_recogniser", values)
    if not np.isnan(seen_error):
        values = {"error": float(errors["shape"].value), "seen_error": seen_error}
        yield Finding("seen_error", values)
    if primary != best:
        values = {"recogniser": primary, "error": list(map(float, errors[primary]))}
        yield Finding("user_recogniser", values)
    yield from find_top_confusion(primary_tables["confusions"])
    groups = primary_tables["recogniser_groups"]
    groups = groups[(groups["count"] >= _MIN_GROUP_SIZE) & (groups["error"] > 0)]
    for row in groups.head(1).itertuples():
        values = {"group": row.group, "error": row.error, "min_group_size": _MIN_GROUP_SIZE}
        yield Finding("worst_group", values)
    if "predictions" in errors:
        yield Finding("precomputed_predictions")


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    predictions = {
        name: seeds[0][ALL] for name, seeds in inputs.get_predictions(Need.PREDICTIONS).items()
    }
    if "cnn" in predictions and "combined" not in predictions:  # a user's may have that name
        labels = glyphs.label_codes
        fold_count = inputs.plan.recognisers["shape"]["folds"]
        folds = make_group_folds(glyphs.group_codes, glyphs.copies, labels, fold_count)
        if combined := combine_predictions(predictions["shape"], predictions["cnn"], labels, folds):
            predictions["combined"] = combined
    predictions["nearest"] = predict_from_neighbors(glyphs, inputs.neighbors(strict=True))
    errors = {name: _compute_error(glyphs, predictions[name]) for name in predictions}
    errors = dict(sorted(errors.items(), key=lambda item: item[1].value))
    tables_by_recogniser = {
        name: _tabulate_recogniser(glyphs, predictions[name]) for name in errors
    }
    seen_error = np.nan
    if "shape" in errors and has_inferred_sources(glyphs):
        seen_error = _measure_seen_error(glyphs, inputs.get_artifact(Need.SHAPES))
    rows = [(name, *error, len(predictions[name].images)) for name, error in errors.items()]
    summary = pd.DataFrame(rows, columns=["recogniser", "error", "low", "high", "images"])
    summary["seen_error"] = np.where(summary["recogniser"] == "shape", seen_error, np.nan)
    user_names = list_user_recognisers(inputs)
    primary = min(errors, key=lambda name: name not in user_names)
    # The 1-NN's probabilities are only the fractions of its ties.
    probabilistic = {name: predictions[name] for name in errors if name != "nearest"}
    risk_coverage, rejection = _evaluate_rejection(
        glyphs, probabilistic, primary, inputs.settings["reject.target_error"]
    )
    tables = concat_recogniser_tables(tables_by_recogniser) | {
        "recognisers": summary,
        "risk_coverage": risk_coverage,
        "probabilities": _tabulate_probabilities(glyphs, *next(iter(probabilistic.items()))),
    }
    findings = _generate_findings(
        glyphs, errors, primary, tables_by_recogniser[primary], seen_error
    )
    arrays = {
        "primary_recogniser": np.array(primary),
        "scored_images": predictions[primary].images,
        "image_errors": predictions[primary].error,
    }
    return Result(tables, [*findings, rejection], arrays=arrays)
