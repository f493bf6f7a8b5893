"""A field dataset to predict, paired with the reference dataset to train on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.io.names import compose_unicode

# Fraction of the labels, heuristic; more suggests another naming scheme.
_MAX_UNKNOWN_LABEL_FRACTION = 0.5
SAMPLE_SIZE = 50  # images; a 95% interval for their error is then up to about 28 points wide
MIN_SAMPLE_COMPLETION = 0.9  # fraction of the sample, heuristic; a dropped image is replaced


@dataclass(frozen=True, eq=False)
class FieldDataset:
    """The reference's images followed by the target's, in one index space.

    Without a reference, the target's labelled images are the training set and the rest are
    predicted.
    """

    target: Glyphs  # includes its unlabelled images
    reference: Glyphs | None

    @property
    def target_offset(self) -> int:
        """The combined index of the first target image."""
        return 0 if self.reference is None else len(self.reference)

    @cached_property
    def _target_classes(self) -> list[str]:
        """The target's classes, in the reference's Unicode normalisation form."""
        reference_names = {compose_unicode(name): name for name in self._reference_classes}
        return [reference_names.get(compose_unicode(name), name) for name in self.target.classes]

    @property
    def _reference_classes(self) -> list[str]:
        return [] if self.reference is None else self.reference.classes

    @cached_property
    def classes(self) -> list[str]:
        return list(dict.fromkeys([*self._reference_classes, *self._target_classes]))

    @cached_property
    def is_reviewed(self) -> np.ndarray:
        """Per target image, whether the user assigned or confirmed its label."""
        if not self.target.summary.decided:
            return np.zeros(len(self.target), bool)
        corrections = self.target.labelled.decided["correction"].to_numpy()[self.target.rows]
        is_reviewed: np.ndarray = (corrections != "") & (self.target.label_codes >= 0)
        return is_reviewed

    @cached_property
    def _mapped_labels(self) -> np.ndarray:
        class_indices = {name: index for index, name in enumerate(self.classes)}
        labels: np.ndarray = np.array([*map(class_indices.get, self._target_classes), -1])
        return labels[self.target.label_codes]

    @cached_property
    def has_unknown_labels(self) -> bool:
        """Whether most target labels are not reference classes.

        This occurs with directories named by batch, or `a` for `A`. Such labels would otherwise
        count as errors.
        """
        source_labels = self._mapped_labels[(self._mapped_labels >= 0) & ~self.is_reviewed]
        is_unknown = source_labels >= len(self._reference_classes)
        return self.reference is not None and is_unknown.sum() > _MAX_UNKNOWN_LABEL_FRACTION * len(
            source_labels
        )

    @cached_property
    def target_labels(self) -> np.ndarray:
        """Each target image's index in `classes`, or -1 if it has no usable label."""
        return np.where(self.has_unknown_labels & ~self.is_reviewed, -1, self._mapped_labels)

    @cached_property
    def label_codes(self) -> np.ndarray:
        reference_codes = [] if self.reference is None else [self.reference.label_codes]
        return np.concatenate([*reference_codes, self.target_labels]).astype(np.int32)

    @cached_property
    def sample(self) -> np.ndarray:
        """Indices of a random sample of at most half the target images, in a fixed order.

        It depends only on a hash of the ids, so it is independent of labels and stable under
        additions. Without a reference, it is drawn from the images that came without a label.
        """
        if self.reference is None:
            source_labels = self.target.labelled.decided["source_label"]
            candidates = np.flatnonzero((source_labels == "").to_numpy()[self.target.rows])
        else:
            reference_fingerprints, target_fingerprints = (
                glyphs.packed.fingerprints[glyphs.rows] for glyphs in self.datasets
            )
            candidates = np.flatnonzero(~np.isin(target_fingerprints, reference_fingerprints))
        hashes = pd.util.hash_array(self.target.ids[candidates].astype(object))
        sample_size = min(SAMPLE_SIZE, len(candidates) // 2)
        return candidates[np.argsort(hashes, kind="stable")[:sample_size]]

    @cached_property
    def is_sampled(self) -> np.ndarray:
        return np.isin(np.arange(len(self.target)), self.sample)

    @cached_property
    def has_complete_sample(self) -> bool:
        labelled_count = (self.target_labels[self.sample] >= 0).sum()
        return bool(labelled_count >= max(MIN_SAMPLE_COMPLETION * len(self.sample), 1))

    @cached_property
    def is_held_out(self) -> np.ndarray:
        """Per target image, whether the user labelled it as part of a completed sample."""
        is_held_out: np.ndarray = self.is_sampled & self.is_reviewed & self.has_complete_sample
        return is_held_out

    @cached_property
    def is_training(self) -> np.ndarray:
        """Per target image, whether it is in the training set."""
        if self.reference is None:
            return self.target_labels >= 0
        is_training: np.ndarray = self.is_reviewed & ~self.is_held_out
        return is_training

    @cached_property
    def train(self) -> np.ndarray:
        return np.append(
            np.arange(self.target_offset), self.target_offset + np.flatnonzero(self.is_training)
        )

    @cached_property
    def query_rows(self) -> np.ndarray:
        """The target images to predict, as indices into the target dataset."""
        return np.flatnonzero(~self.is_training | (self.reference is not None))

    @property
    def test(self) -> np.ndarray:
        return self.target_offset + self.query_rows

    @cached_property
    def ids(self) -> np.ndarray:
        return np.concatenate([glyphs.ids for glyphs in self.datasets])

    @cached_property
    def bits(self) -> np.ndarray:
        return np.concatenate([glyphs.bits for glyphs in self.datasets])

    @property
    def datasets(self) -> list[Glyphs]:
        return [self.target] if self.reference is None else [self.reference, self.target]

    def get_packed_rows(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Return the rows at the combined `indices` of the packed array `name`."""
        is_target = indices >= self.target_offset
        target_values = getattr(self.target.packed, name)
        values = np.empty((len(indices), *target_values.shape[1:]), target_values.dtype)
        values[is_target] = target_values[self.target.rows[indices[is_target] - self.target_offset]]
        if self.reference is not None:
            reference_values = getattr(self.reference.packed, name)
            values[~is_target] = reference_values[self.reference.rows[indices[~is_target]]]
        return values

    def read_grey_images(self, indices: np.ndarray) -> np.ndarray:
        return self.get_packed_rows("grey", indices)

    def get_class_names(self, labels: np.ndarray) -> np.ndarray:
        """Return the class names of the codes `labels`, with "" for -1."""
        names: np.ndarray = np.array([*self.classes, ""], object)[labels]
        return names
