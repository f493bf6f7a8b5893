"""The fitted pipeline behind `GlyphClassifier`: its training, validation and predictions."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from glyphscope.config.recognisers import NetworkSettings
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.stratify import Fold, make_group_folds
from glyphscope.preprocessing.features import FEATURE_BATCH_SIZE
from glyphscope.preprocessing.normaliser import Normaliser, transpose_images
from glyphscope.preprocessing.records import ImageBatch, NormalisationParams
from glyphscope.recognisers.cnn import NetworkClassifier, fit_network
from glyphscope.recognisers.ensemble import combine_probabilities, fit_ensemble_weight
from glyphscope.recognisers.kernel_ridge import KernelRidgeClassifier
from glyphscope.recognisers.novelty import NoveltyModel, References, compute_texture_features
from glyphscope.recognisers.shape import ShapeFeatureExtractor, fit_shape_model
from glyphscope.recognisers.standardiser import Standardiser
from glyphscope.stats.selective import fit_reject_threshold
from glyphscope.utils.parallel import map_in_threads
from glyphscope.utils.progress import track_progress

logger = logging.getLogger(__name__)

# Arrays by name, for each component of a model.
Components = dict[str, dict[str, np.ndarray]]

# The weight of an outlier's probabilities in a mixture with the uniform distribution. It is
# positive so that the order of the classes is preserved.
_OUTLIER_WEIGHT = 0.01
# The CNN is validated on as many folds as would have this many errors at the target rate. Fewer
# images give a wider error bound, and so a lower coverage; heuristic.
_CNN_VALIDATION_ERROR_COUNT = 20
# An optional CNN costs 10 to 60 times the rest of training, so it is tried only if a classifier
# without errors would accept this much more of the images than `shape`; heuristic.
_MIN_COVERAGE_GAP = 0.1


class Validation(NamedTuple):
    """Results on the held-out images from which the threshold was fitted. NaN is unmeasured."""

    image_count: int = 0
    error: float = math.nan  # on all of them
    coverage: float = 0.0  # the fraction that is accepted
    accepted_error: float = math.nan


class CnnComparison(NamedTuple):
    """Errors on the images that were held out from the CNN."""

    image_count: int
    shape_error: float
    cnn_error: float
    combined_error: float
    weight: float  # of the CNN; 0 if it is not used
    seconds: float  # elapsed in all of the CNN's training runs


class ImageScores(NamedTuple):
    probabilities: np.ndarray  # N x classes
    is_outlier: np.ndarray  # N: blank or unlike the training set, and so never accepted
    is_atypical: np.ndarray  # N: the evidence of drift


@dataclass(frozen=True)
class TrainingOptions:
    target_error: float
    fold_count: int
    network_settings: NetworkSettings | None  # None trains no CNN
    is_cnn_optional: bool  # if so, it is trained only above _MIN_COVERAGE_GAP
    seed: int
    threads: int


def _flatten_outliers(probabilities: np.ndarray, is_outlier: np.ndarray) -> np.ndarray:
    """Return float64 `probabilities`, nearly uniform in the rows `is_outlier`."""
    probabilities = probabilities / probabilities.sum(axis=1, keepdims=True, dtype=float)
    weights = np.where(is_outlier, _OUTLIER_WEIGHT, 1)[:, None]
    flattened: np.ndarray = weights * probabilities + (1 - weights) / probabilities.shape[1]
    return flattened


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """Maps raw images to class probabilities."""

    transpose: bool  # whether raw images are stored transposed
    standardiser: Standardiser
    recipe: NormalisationParams
    extractor: ShapeFeatureExtractor
    shape_model: KernelRidgeClassifier
    novelty_model: NoveltyModel
    threshold: float
    validation: Validation
    network: NetworkClassifier | None = None
    cnn_comparison: CnnComparison | None = None

    @property
    def input_shape(self) -> tuple[int, int] | None:
        """The height and width of the raw training images, or None if they differ."""
        if not self.standardiser.shape:
            return None
        height, width = self.standardiser.shape
        return (width, height) if self.transpose else (height, width)

    def score_images(self, images: ImageBatch, transpose: bool | None = None) -> ImageScores:
        """Score raw `images`, each independently. `transpose` defaults to the training set's."""
        if self.transpose if transpose is None else transpose:
            images = transpose_images(images)
        normalised = Normaliser(self.recipe).transform(self.standardiser.transform(images))
        features = self.extractor.transform(
            normalised.grey, normalised.frames, normalised.boxes, self.recipe
        )
        probabilities = self.shape_model.predict_proba(features)
        if self.network and self.cnn_comparison:
            probabilities = combine_probabilities(
                probabilities,
                self.network.predict_proba(normalised.grey),
                self.cnn_comparison.weight,
            )
        textures = compute_texture_features(normalised.grey, normalised.frames, self.recipe)
        distances = self.novelty_model.references.compute_distances(features, textures)
        distances[normalised.boxes[:, 2] == 0] = np.inf
        predicted = probabilities.argmax(axis=1)
        is_outlier, is_atypical = self.novelty_model.flag_images(distances, predicted)
        return ImageScores(_flatten_outliers(probabilities, is_outlier), is_outlier, is_atypical)

    def to_components(self) -> tuple[dict[str, Any], Components]:
        """Return the JSON-serialisable metadata and the arrays for a model file."""
        metadata = {
            "transpose": self.transpose,
            "recipe": asdict(self.recipe),
            "threshold": self.threshold,
            "validation": self.validation._asdict(),
            "cnn_comparison": self.cnn_comparison and self.cnn_comparison._asdict(),
        }
        names = "standardiser", "extractor", "shape_model", "novelty_model", "network"
        components = {name: part.to_arrays() for name in names if (part := getattr(self, name))}
        return metadata, components

    @classmethod
    def from_components(cls, metadata: Mapping[str, Any], components: Components) -> Self:
        """Invert `to_components`."""
        recipe: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in metadata["recipe"].items()
        }
        network_arrays = components.get("network")
        comparison = metadata["cnn_comparison"]
        return cls(
            metadata["transpose"],
            Standardiser.from_arrays(components["standardiser"]),
            NormalisationParams(**recipe),
            ShapeFeatureExtractor.from_arrays(components["extractor"]),
            KernelRidgeClassifier.from_arrays(components["shape_model"]),
            NoveltyModel.from_arrays(components["novelty_model"]),
            metadata["threshold"],
            Validation(**metadata["validation"]),
            NetworkClassifier.from_arrays(network_arrays) if network_arrays else None,
            CnnComparison(**comparison) if comparison else None,
        )


class _CnnResult(NamedTuple):
    network: NetworkClassifier | None  # None if validation shows no gain
    comparison: CnnComparison
    rows: np.ndarray  # the validated images
    probabilities: np.ndarray  # of the combined models, for `rows`


def _train_cnn(
    glyphs: Glyphs,
    labels: np.ndarray,
    folds: list[Fold],
    shape_probabilities: np.ndarray,
    options: TrainingOptions,
) -> _CnnResult:
    """Validate the CNN on the first `folds`, and train it on all images if it lowers the error."""
    start_time = time.perf_counter()
    cumulative_sizes = np.cumsum([len(fold.test) for fold in folds])
    min_image_count = _CNN_VALIDATION_ERROR_COUNT / options.target_error
    folds = folds[: np.searchsorted(cumulative_sizes, min_image_count) + 1]

    def train_network(train: np.ndarray, run_number: int) -> NetworkClassifier:
        assert options.network_settings is not None
        elapsed_seconds = time.perf_counter() - start_time
        logger.info(
            f"Training the CNN: run {run_number} of at most {len(folds) + 1}"
            + (f", at {elapsed_seconds / (run_number - 1):.0f} s a run" if run_number > 1 else "")
        )
        return fit_network(
            glyphs.read_grey_images(train),
            labels[train],
            len(glyphs.classes),
            options.network_settings,
            options.seed,
            options.threads,
        )

    cnn_probabilities = np.zeros_like(shape_probabilities)
    rows = np.empty(0, int)

    def compute_error(probabilities: np.ndarray) -> float:
        return float(np.mean(probabilities.argmax(axis=1) != labels[rows]))

    for run_number, fold in enumerate(folds, 1):
        cnn_probabilities[fold.test] = train_network(fold.train, run_number).predict_proba(
            glyphs.read_grey_images(fold.test), options.threads
        )
        rows = np.concatenate([rows, fold.test])
        held_out = shape_probabilities[rows], cnn_probabilities[rows]
        weight = fit_ensemble_weight(*held_out, labels[rows])
        # A small fold cannot prove a gain, so stop early only if there is no sign of one.
        equal_weight_error = compute_error(combine_probabilities(*held_out, 0.5))
        if not weight and equal_weight_error >= compute_error(held_out[0]):
            break
    network = train_network(np.arange(len(labels)), len(folds) + 1) if weight else None
    combined = combine_probabilities(*held_out, weight)
    shape_error, cnn_error, combined_error = map(compute_error, (*held_out, combined))
    seconds = time.perf_counter() - start_time
    comparison = CnnComparison(len(rows), shape_error, cnn_error, combined_error, weight, seconds)
    return _CnnResult(network, comparison, rows, combined)


def _fit_threshold(
    probabilities: np.ndarray, labels: np.ndarray, units: np.ndarray, target_error: float
) -> tuple[float, Validation]:
    """Return a threshold that no outlier reaches, and its results on held-out `probabilities`."""
    confidence = probabilities.max(axis=1)
    is_error = probabilities.argmax(axis=1) != labels
    min_threshold = 1 / probabilities.shape[1] + _OUTLIER_WEIGHT
    is_eligible = confidence >= min_threshold
    threshold = math.inf
    if is_eligible.any():
        threshold = fit_reject_threshold(
            confidence[is_eligible], is_error[is_eligible], target_error, units[is_eligible]
        )
    is_accepted = confidence >= threshold
    accepted_error = float(is_error[is_accepted].mean()) if is_accepted.any() else math.nan
    return threshold, Validation(
        len(labels), float(is_error.mean()), float(is_accepted.mean()), accepted_error
    )


def _compute_coverage_gap(
    probabilities: np.ndarray, labels: np.ndarray, units: np.ndarray, target_error: float
) -> float:
    """Return the coverage that the errors of held-out `probabilities` cost at `target_error`."""
    error_free, actual = (
        _fit_threshold(probabilities, expected, units, target_error)[1]
        for expected in (probabilities.argmax(axis=1), labels)
    )
    return error_free.coverage - actual.coverage


def train_model(
    glyphs: Glyphs, labels: np.ndarray, options: TrainingOptions
) -> tuple[TrainedModel, np.ndarray]:
    """Cross-validate on the audit's folds, and fit on all images.

    Args:
        glyphs: N labelled images.
        labels: N indices below `len(glyphs.classes)`, which define the order of the columns.
        options: The settings of the training run.

    Returns:
        The model, and N x classes out-of-fold probabilities, which are NaN for an image that cannot
        be held out. With a CNN, the folds on which it was not validated have those of `shape`.
    """
    class_count = len(glyphs.classes)
    transpose = glyphs.recipe.transpose
    glyphs.find_copies(options.threads)
    units = glyphs.units
    folds = make_group_folds(
        glyphs.group_codes, glyphs.copies, glyphs.label_codes, options.fold_count
    )
    folds = [fold for fold in folds if len(fold.train)]
    standardiser, glyphs = Standardiser.fit_transform(glyphs, options.threads)
    extractor, features = ShapeFeatureExtractor.fit_transform(glyphs, options.threads)
    probabilities = np.full((len(labels), class_count), np.nan, np.float32)
    distances = np.full((len(labels), 2), np.nan)
    packed = glyphs.packed
    textures = np.vstack(
        [
            compute_texture_features(packed.grey[rows], packed.frames[rows], packed.recipe)
            for rows in np.array_split(glyphs.rows, len(labels) // FEATURE_BATCH_SIZE + 1)
        ]
    )

    def fit_fold(fold: Fold) -> tuple[KernelRidgeClassifier, References]:
        """Fit on `fold.train`, and write the held-out rows of `probabilities` and `distances`."""
        model = fit_shape_model(glyphs, features, fold.train, labels[fold.train], options.seed)
        references = References.select(features, textures, fold.train, class_count)
        probabilities[fold.test] = model.predict_proba(features[fold.test])
        distances[fold.test] = references.compute_distances(
            features[fold.test], textures[fold.test]
        )
        return model, references

    fits = [*folds, Fold(test=np.empty(0, int), train=np.arange(len(labels)))]
    results = map_in_threads(fit_fold, fits, options.threads)
    *_, (shape_model, references) = track_progress(results, "training", len(fits))
    held_out_rows = np.flatnonzero(~np.isnan(distances[:, 0]))
    distances[glyphs.packed.boxes[glyphs.rows, 2] == 0] = np.inf

    validated_rows = held_out_rows
    cnn = None
    held_out = probabilities[held_out_rows], labels[held_out_rows], units[held_out_rows]
    if (
        options.network_settings
        and folds
        and (
            not options.is_cnn_optional
            or _compute_coverage_gap(*held_out, options.target_error) >= _MIN_COVERAGE_GAP
        )
    ):
        cnn = _train_cnn(glyphs, labels, folds, probabilities, options)
        if cnn.network:
            validated_rows = cnn.rows
            probabilities[cnn.rows] = cnn.probabilities

    predicted = probabilities.argmax(axis=1)
    novelty_model = NoveltyModel.fit(
        references,
        distances[held_out_rows],
        predicted[held_out_rows],
        labels[held_out_rows],
        class_count,
    )
    is_outlier, _ = novelty_model.flag_images(distances, predicted)
    probabilities = _flatten_outliers(probabilities, is_outlier)
    model = TrainedModel(
        transpose,
        standardiser,
        glyphs.recipe,
        extractor,
        shape_model,
        novelty_model,
        math.inf,
        Validation(),
        cnn and cnn.network,
        cnn and cnn.comparison,
    )
    if len(validated_rows):
        threshold, validation = _fit_threshold(
            probabilities[validated_rows],
            labels[validated_rows],
            units[validated_rows],
            options.target_error,
        )
        model = replace(model, threshold=threshold, validation=validation)
    return model, probabilities
