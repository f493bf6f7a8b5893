"""The steps that compute shared artifacts: neighbor lists, fits, predictions and label issues."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from glyphscope.artifacts import (
    ClassifierKey,
    CoverageKey,
    CurveKey,
    FeaturesKey,
    FieldFeaturesKey,
    FieldNeighborsKey,
    FieldPredictionsKey,
    FieldShardKey,
    LabelIssuesKey,
    NeighborsKey,
    OrderKey,
    PcaKey,
    ReferenceKey,
    ShardKey,
    SweepKey,
    TrainingKey,
    TuningKey,
)
from glyphscope.sections.needs import Need
from glyphscope.steps.step import ArtifactStore, declare_step
from glyphscope.utils.resources import ResourceModel

_SEARCH_MESSAGE = "Searching for neighbours"
_FEATURES_MESSAGE = "Computing the shape features"
_SEARCH = ResourceModel(mb=900, seconds=60, threads=8, list_count=1, is_search=True)
_MERGE = ResourceModel(mb=50, seconds=10, list_count=2)
# One thread: BLAS threads wait for each other in each of a solver's many small products, which
# takes tens of times as long when another process shares a core.
_FIT = ResourceModel(mb=300, seconds=10, base_mb=700, base_seconds=1800, threads=1, list_count=0)
_FEATURES = ResourceModel(mb=2000, seconds=600, base_mb=700, threads=8, list_count=0)
_TRAINING = ResourceModel(
    mb=2500, seconds=3000, base_mb=2000, base_seconds=3600, threads=2, list_count=0
)
_NEIGHBORS = "glyphscope.search.results:Neighbors"


# Searches of a data set against itself


@declare_step(
    "order", _SEARCH_MESSAGE, ResourceModel(mb=500, seconds=10, threads=2, list_count=0), OrderKey
)
def order_queries(store: ArtifactStore, key: OrderKey) -> Any:
    from glyphscope.model_selection.subsets import compute_query_order

    return compute_query_order(store.glyphs, store.config["search"]["max_queries"], store.threads)


@declare_step("shard", _SEARCH_MESSAGE, _SEARCH, ShardKey)
def search_query_shard(store: ArtifactStore, key: ShardKey) -> Any:
    import numpy as np

    from glyphscope.model_selection.subsets import search_shard

    glyphs = store.ordered_glyphs
    queries = np.array_split(glyphs.order, key.shards)[key.shard]
    neighbors = search_shard(
        glyphs, queries, key.leave, key.fraction, key.seed, store.config["k"], store.threads
    )
    return vars(neighbors) | {"query": queries}


def _merge_shard_arrays(shards: list[Any], k: int) -> dict[str, Any]:
    from dataclasses import fields

    import numpy as np

    from glyphscope.search.results import Neighbors, merge_shards

    queries = [shard["query"] for shard in shards]
    names = [field.name for field in fields(Neighbors)]
    lists = (Neighbors(**{name: shard[name] for name in names}) for shard in shards)
    return vars(merge_shards(queries, lists, k)) | {"query": np.sort(np.concatenate(queries))}


@declare_step("merge", _SEARCH_MESSAGE, _MERGE, NeighborsKey, _NEIGHBORS)
def merge_query_shards(store: ArtifactStore, key: NeighborsKey) -> Any:
    return _merge_shard_arrays(store.get_shards(ShardKey, key), store.config["k"])


@declare_step(
    "curve_points",
    "Measuring the error with fewer images",
    _SEARCH._replace(threads=2),
    CurveKey,
    "glyphscope.stats.learning_curve:CurvePoints",
)
def measure_error_curve(store: ArtifactStore, key: CurveKey) -> Any:
    from glyphscope.model_selection.subsets import compute_curve_points

    neighbors = store.get(NeighborsKey("row"))
    return compute_curve_points(store.ordered_glyphs, key.leave, key.seed, neighbors, store.threads)


# The second paper's classifiers


def _get_classifier_settings(store: ArtifactStore, model: str) -> dict[str, Any]:
    settings = store.config["classifiers"]
    return {**settings, "model": settings["models"][model]}


@declare_step("tune", "Tuning the classifier {model}", _FIT, TuningKey)
def tune_hyperparameters(store: ArtifactStore, key: TuningKey) -> Any:
    from glyphscope.papers.experiments import tune_classifier

    settings = _get_classifier_settings(store, key.model)
    return tune_classifier(store.glyphs, key.model, key.split, settings)


@declare_step("classify", "Training the classifier {model}", _FIT, ClassifierKey)
def fit_classifier(store: ArtifactStore, key: ClassifierKey) -> Any:
    from glyphscope.papers.experiments import evaluate_classifier

    settings = _get_classifier_settings(store, key.model)
    tuning = store.get(TuningKey(key.model, key.split))
    return evaluate_classifier(store.glyphs, key.model, key.split, key.seed, tuning, settings)


@declare_step(
    "components",
    "Finding the principal components",
    _FIT,
    PcaKey,
    "glyphscope.papers.pca:PcaProjection",
)
def fit_pca(store: ArtifactStore, key: PcaKey) -> Any:
    from glyphscope.papers.experiments import compute_pca_projection

    return compute_pca_projection(store.glyphs, key.seed, store.config["pca"])


@declare_step("sweep", "Training {model} on the principal components", _FIT, SweepKey)
def sweep_component_counts(store: ArtifactStore, key: SweepKey) -> Any:
    from glyphscope.papers.experiments import sweep_components

    settings = _get_classifier_settings(store, key.model)
    settings["components"] = store.config["pca"]["components"]
    return sweep_components(store.get(PcaKey(key.seed)), key.model, settings)


# Recognisers and label issues


@declare_step("features", _FEATURES_MESSAGE, _FEATURES, FeaturesKey)
def extract_features(store: ArtifactStore, key: FeaturesKey) -> Any:
    from glyphscope.recognisers.shape import compute_shape_features

    glyphs = store.glyphs
    [features] = store.memoize(
        "features", [glyphs.rows], lambda: [compute_shape_features(glyphs, store.threads)]
    )
    return features


@declare_step(
    "train",
    "Training the recogniser {recogniser}",
    _TRAINING,
    TrainingKey,
    "glyphscope.recognisers.task:unflatten_predictions",
)
def train_recogniser(store: ArtifactStore, key: TrainingKey) -> Any:
    from glyphscope.recognisers.cross_validation import TrialInputs, run_trial
    from glyphscope.recognisers.task import flatten_predictions

    get_features = cache(partial(store.get, FeaturesKey()))
    get_label_issues = cache(partial(store.get, LabelIssuesKey()))
    inputs = TrialInputs(store.glyphs, get_features, get_label_issues, store.threads)
    return flatten_predictions(run_trial(inputs, key, store.config["recognisers"][key.recogniser]))


@declare_step(
    "label_issues",
    "Scoring the labels",
    ResourceModel(mb=4000, seconds=1500, base_mb=1000, threads=8, list_count=1, is_search=True),
    LabelIssuesKey,
    "glyphscope.label_issues.records:LabelIssues",
)
def find_label_issues(store: ArtifactStore, key: LabelIssuesKey) -> Any:
    from glyphscope.label_issues.estimate import collect_predictions, estimate_label_issues

    trials = store.plan.list_keys(Need.PREDICTIONS)
    predictions = collect_predictions((trial, store.get(trial)) for trial in trials)
    features = store.get(FeaturesKey())
    return estimate_label_issues(store.glyphs, features, predictions, store.threads, store.memoize)


# A field set against its reference, or a data set's unlabelled images against its labelled ones


def _make_field(store: ArtifactStore) -> Any:
    from glyphscope.dataset.field import FieldDataset
    from glyphscope.dataset.glyphs import select_unlabelled

    reference = store.reference.glyphs if store.reference else None
    return FieldDataset(select_unlabelled(store.glyphs, include_unlabelled=True), reference)


def _make_reference_feature_loader(store: ArtifactStore) -> Callable[[], Any]:
    return partial(store.get, ReferenceKey(FeaturesKey()))


def _stack_field_features(store: ArtifactStore, field: Any) -> Any:
    from glyphscope.shift.features import stack_field_features

    return stack_field_features(
        field, store.get(FieldFeaturesKey()).features, _make_reference_feature_loader(store)
    )


@declare_step(
    "field_features",
    _FEATURES_MESSAGE,
    _FEATURES,
    FieldFeaturesKey,
    "glyphscope.shift:FieldFeatures",
)
def extract_field_features(store: ArtifactStore, key: FieldFeaturesKey) -> Any:
    from glyphscope.shift.features import compute_field_features

    return compute_field_features(
        _make_field(store), _make_reference_feature_loader(store), store.threads, store.memoize
    )


@declare_step("field_shard", _SEARCH_MESSAGE, _SEARCH, FieldShardKey)
def search_field_shard(store: ArtifactStore, key: FieldShardKey) -> Any:
    import numpy as np

    from glyphscope.shift.features import search_field

    field = _make_field(store)
    bits = field.bits if key.by == "pixels" else store.get(FieldFeaturesKey()).codes
    queries = np.array_split(field.test, key.shards)[key.shard]
    neighbors = search_field(field, bits, queries, FieldNeighborsKey(key.by).k, store.threads)
    return vars(neighbors) | {"query": queries}


@declare_step("field_merge", _SEARCH_MESSAGE, _MERGE, FieldNeighborsKey, _NEIGHBORS)
def merge_field_shards(store: ArtifactStore, key: FieldNeighborsKey) -> Any:
    return _merge_shard_arrays(store.get_shards(FieldShardKey, key), key.k)


@declare_step(
    "field_coverage",
    "Finding what the training set does not cover",
    ResourceModel(mb=2500, seconds=600, base_mb=1000, threads=8, list_count=0),
    CoverageKey,
    "glyphscope.shift:Coverage",
)
def measure_field_coverage(store: ArtifactStore, key: CoverageKey) -> Any:
    from glyphscope.shift.coverage import compute_coverage

    field = _make_field(store)
    features = _stack_field_features(store, field)
    codes = store.get(FieldFeaturesKey()).codes
    neighbors = store.get(FieldNeighborsKey("shapes"))
    return compute_coverage(field, features, codes, neighbors, store.threads, store.memoize)


@declare_step(
    "field_train",
    "Reading the new images with {recogniser}",
    _TRAINING,
    FieldPredictionsKey,
    "glyphscope.recognisers.task:Predictions",
)
def predict_field_images(store: ArtifactStore, key: FieldPredictionsKey) -> Any:
    from glyphscope.shift.predict import predict_field

    field = _make_field(store)
    get_features = partial(_stack_field_features, store, field)
    settings = store.config["recognisers"][key.recogniser]
    return predict_field(field, key, settings, get_features, store.threads)
