"""`GlyphClassifier`, the scikit-learn estimator of the built-in recognisers."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.multiclass import type_of_target
from threadpoolctl import threadpool_limits

from glyphscope.config.fields import validate_settings
from glyphscope.config.recognisers import NetworkSettings
from glyphscope.dataset.glyphs import Glyphs, select_rows
from glyphscope.errors import TORCH_INSTALL_HINT, InputError
from glyphscope.io.readers.decoding import read_memory_batches
from glyphscope.preprocessing.records import ImageBatch, make_image_batch
from glyphscope.recognisers.model_file import SavedModel
from glyphscope.recognisers.novelty import Drift
from glyphscope.recognisers.trained_model import (
    CnnComparison,
    ImageScores,
    TrainedModel,
    TrainingOptions,
    Validation,
    train_model,
)
from glyphscope.utils.parallel import resolve_thread_count

Images = ArrayLike | Glyphs

_CHANNEL_COUNTS = 3, 4  # of a colour image


def _convert_to_column(values: Any, parameter_name: str, image_count: int) -> np.ndarray:
    """Return `values` as an array of shape (image_count,), with its own dtype."""
    column = np.asarray(values)
    if column.shape not in ((image_count,), (image_count, 1)):
        raise InputError(
            f"`{parameter_name}` must have one value per image: expected shape ({image_count},), "
            f"got {column.shape}"
        )
    return column.ravel()


def _convert_to_names(values: np.ndarray) -> np.ndarray:
    """Return `values` as strings, with "" for a missing one."""
    return np.where(pd.isna(values), "", values.astype(str))


def _encode_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `labels`, and each label's index among them."""
    if labels.dtype.kind == "f" and type_of_target(labels) == "continuous":
        raise InputError("`labels` must be classes; got continuous values")
    try:
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError:
        raise InputError("`labels` must be all strings or all numbers; got a mixture") from None
    if len(classes) < 2:
        raise InputError(f"training needs at least 2 classes; got {classes.tolist()}")
    return classes, codes


def _assign_labels(glyphs: Glyphs, label_names: np.ndarray, groups: Any) -> Glyphs:
    """Return the images of `glyphs` that have one of `label_names`, with any new `groups`."""
    columns = {"label": label_names}
    if groups is not None:
        columns["group"] = _convert_to_names(_convert_to_column(groups, "groups", len(glyphs)))
    records = glyphs.labelled.decided
    for name, values in columns.items():
        column = np.full(len(records), "", object)
        column[glyphs.rows] = values
        records = records.assign(**{name: column})
    return select_rows(glyphs, records, (records["label"] != "").to_numpy())


def _reject_paths(images: Any) -> None:
    first_item = images[0] if isinstance(images, list | tuple) and images else images
    if isinstance(first_item, str | os.PathLike):
        raise InputError(
            f"`images` must be images in memory or a Glyphs; got the path {first_item}. "
            "Read files with glyphscope.load(path)"
        )


class GlyphClassifier(ClassifierMixin, BaseEstimator):
    """A classifier of raw glyph images, with a threshold for accepting its predictions.

    `images` is a `Glyphs`, or whatever `load` takes in memory. Images may have any size, polarity
    and value range, and a prediction depends on its own image alone. It is accepted if its highest
    probability is at least `threshold_`. An image unlike the training set gets nearly uniform
    probabilities, so it is never accepted.

    Args:
        target_error: The highest tolerated error rate on accepted images, as a fraction.
        use_cnn: Whether to train `cnn` too, and combine it with `shape` if validation shows a gain.
            It needs PyTorch, and takes minutes instead of seconds. "auto" trains it only if PyTorch
            is installed and the errors of `shape` cost at least 10 points of coverage.
        cnn_settings: The CNN's `epochs`, `batch` and `learning_rate`.
        fold_count: The number of cross-validation folds.
        image_shape: The height and width of images that are given as rows of pixels, if not square.
        random_state: Seeds the training.
        threads: The thread count of `fit`; all cores by default.

    Attributes:
        classes_: The sorted distinct labels, with the dtype of `labels`.
        threshold_: The lowest accepted confidence; infinite if no error bound meets the target.
        oof_probabilities_: N x classes out-of-fold probabilities of the training images; NaN for
            an image without a label. They are not saved.
        validation_: The held-out `image_count`, `error`, `coverage` and `accepted_error`.
        cnn_comparison_: The held-out errors with and without the CNN, or None if none was trained.

    Example:
        >>> import numpy as np
        >>> import glyphscope
        >>> images = np.zeros((20, 28, 28), np.uint8)
        >>> for index in range(10):
        ...     images[index, 4 : 14 + index, 12 : 14 + index % 3] = 255
        >>> images[10:] = images[:10].swapaxes(1, 2)
        >>> model = glyphscope.GlyphClassifier().fit(images, ["1"] * 10 + ["-"] * 10)
        >>> model.predict([255 - images[0], np.pad(images[10], 30)]).tolist()
        ['1', '-']
    """

    def __init__(
        self,
        target_error: float = 0.01,
        *,
        use_cnn: bool | Literal["auto"] = False,
        cnn_settings: Mapping[str, Any] | None = None,
        fold_count: int = 5,
        image_shape: tuple[int, int] | None = None,
        random_state: int = 0,
        threads: int | None = None,
    ) -> None:
        self.target_error = target_error
        self.use_cnn = use_cnn
        self.cnn_settings = cnn_settings
        self.fold_count = fold_count
        self.image_shape = image_shape
        self.random_state = random_state
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def _validate_options(self) -> TrainingOptions:
        if not isinstance(self.target_error, Real) or not 0 < float(self.target_error) < 1:
            raise InputError(
                "`target_error` must be a fraction above 0 and below 1, such as 0.005; "
                f"got {self.target_error!r}"
            )
        for name, minimum in ("fold_count", 2), ("random_state", 0):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < minimum:
                raise InputError(
                    f"`{name}` must be an integer of at least {minimum}; got {value!r}"
                )
        if self.use_cnn not in (True, False, "auto"):
            raise InputError(f'`use_cnn` must be True, False or "auto"; got {self.use_cnn!r}')
        is_cnn_optional = self.use_cnn == "auto"
        uses_cnn = self.use_cnn and find_spec("torch")
        if self.use_cnn and not uses_cnn and not is_cnn_optional:
            raise InputError(f"`use_cnn=True` needs PyTorch: {TORCH_INSTALL_HINT}")
        network_settings = validate_settings(NetworkSettings, dict(self.cnn_settings or {}))
        return TrainingOptions(
            self.target_error,
            self.fold_count,
            network_settings if uses_cnn else None,
            is_cnn_optional,
            self.random_state,
            resolve_thread_count(self.threads),
        )

    def fit(
        self, images: Images, labels: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the preprocessing, the recogniser and the threshold.

        Args:
            images: N images.
            labels: N labels; by default those of a `Glyphs`. An image whose label is None, NaN or
                "" is not trained on.
            groups: N writers, fonts or pages; by default those of a `Glyphs`. Cross-validation
                holds out whole groups, and duplicates together.

        Raises:
            InputError: If an argument or a parameter is invalid.
        """
        from glyphscope.dataset.load import load

        options = self._validate_options()
        _reject_paths(images)
        if isinstance(images, Glyphs):
            glyphs = images
        else:
            glyphs = load(images, False, shape=self.image_shape, threads=options.threads)
        if labels is None and (labels := glyphs.labels) is None:
            raise InputError("`labels` is required, unless `images` is a Glyphs with labels")
        labels = _convert_to_column(labels, "labels", len(glyphs))
        label_names = _convert_to_names(labels)
        is_labelled = label_names != ""
        classes, codes = _encode_labels(labels[is_labelled])
        label_names[is_labelled] = classes.astype(str)[codes]  # equal labels may print differently
        training_glyphs = _assign_labels(glyphs, label_names, groups)
        if training_glyphs.groups is not None and not training_glyphs.summary.groups:
            warnings.warn(
                "each class lies in a single group, so groups cannot be held out, and threshold_ "
                "may not hold for new groups",
                stacklevel=2,
            )
        with threadpool_limits(1, "blas"):  # the folds run in parallel instead
            self.model_, probabilities = train_model(training_glyphs, codes, options)
        self.classes_ = classes
        self.threshold_ = self.model_.threshold
        self.oof_probabilities_ = np.full((len(glyphs), len(classes)), np.nan)
        self.oof_probabilities_[is_labelled] = probabilities
        if not self.validation_.image_count:
            warnings.warn(
                "cross-validation needs at least 2 groups of distinct images, so threshold_ is "
                "infinite and no prediction is accepted",
                stacklevel=2,
            )
        return self

    def _get_model(self) -> TrainedModel:
        if not hasattr(self, "model_"):
            raise NotFittedError("this GlyphClassifier is not fitted; call `fit` or `load` first")
        return self.model_

    @property
    def validation_(self) -> Validation:
        return self._get_model().validation

    @property
    def cnn_comparison_(self) -> CnnComparison | None:
        return self._get_model().cnn_comparison

    def _iter_memory_batches(self, images: Any) -> Iterator[ImageBatch]:
        _reject_paths(images)
        row_shape = self.image_shape
        if not isinstance(images, list | tuple):
            images = np.asarray(images)
            training_shape = self._get_model().input_shape
            is_colour_image = images.ndim == 3 and images.shape[2] in _CHANNEL_COUNTS
            if is_colour_image or images.shape == training_shape:
                raise InputError(
                    f"expected a sequence of images; got one image of shape {images.shape}. "
                    "Pass [image]"
                )
            if training_shape and images.shape[1:] == (math.prod(training_shape),):
                row_shape = row_shape or training_shape
        for batch in read_memory_batches(images, None, None, row_shape):
            image_batch = make_image_batch(batch.images)
            if len(invalid_indices := image_batch.find_non_finite()):
                raise InputError(
                    f"{batch.ids[invalid_indices[0]]}: a pixel is missing or not finite"
                )
            yield image_batch

    def score_images(self, images: Images) -> ImageScores:
        """Return the `probabilities` of N `images`, and the masks `is_outlier`, `is_atypical`."""
        model = self._get_model()
        if isinstance(images, Glyphs):
            batches = images.store.read_rows(images.rows)
            scores = [model.score_images(batch, images.recipe.transpose) for batch in batches]
        else:
            scores = [model.score_images(batch) for batch in self._iter_memory_batches(images)]
        empty_scores = ImageScores(np.empty((0, len(self.classes_))), *np.empty((2, 0), bool))
        return ImageScores(*map(np.concatenate, zip(empty_scores, *scores, strict=True)))

    def predict_proba(self, images: Images) -> np.ndarray:
        """Return N x len(classes_) probabilities for N `images`."""
        return self.score_images(images).probabilities

    def predict(self, images: Images) -> np.ndarray:
        """Return the most probable of `classes_` for each of N `images`, accepted or not."""
        class_indices = self.predict_proba(images).argmax(axis=1)
        predicted: np.ndarray = self.classes_[class_indices]
        return predicted

    def detect_drift(self, images: Images) -> Drift:
        """Test whether the batch `images` differs from the training set.

        If the result's `has_drifted` is True, `target_error` may not hold for accepted images.
        """
        is_atypical = self.score_images(images).is_atypical
        return self.model_.novelty_model.detect_drift(is_atypical)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to the file `path`, atomically and without pickle."""
        model = replace(self._get_model(), threshold=self.threshold_)
        params = self.get_params() | {"threads": None}
        SavedModel(model, self.classes_, params).save(Path(path).expanduser())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the model that `save` or `glyphscope train` wrote to `path`.

        Raises:
            InputError: If the file is missing, foreign, damaged or of a newer format version, or
                if the model has a CNN and PyTorch is not installed.
        """
        saved = SavedModel.load(Path(path).expanduser())
        classifier = cls(**saved.params)
        classifier.model_ = saved.model
        classifier.threshold_ = saved.model.threshold
        classifier.classes_ = saved.classes
        return classifier
