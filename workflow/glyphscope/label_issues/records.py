"""Result types of the label check, which a study caches."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

STORED_NEIGHBOR_COUNT = 5  # per image


class CauseKind(IntEnum):
    CLASS_PAIR = 0  # a fraction of `true_class` is labelled `label`, throughout the set
    GROUP_RELABEL = 1  # all of `true_class` is labelled `label` in some groups
    GROUP_SWAP = 2  # `true_class` and `label` are swapped in some groups
    GROUP_SHIFT = 3  # some groups have `offset` added to every class index
    ROW_LAG = 4  # rows `first` to `last` have the label of the image `offset` rows before


class Cause(NamedTuple):
    """One systematic error. Fields that do not apply to its `kind` are -1."""

    kind: int
    true_class: int = -1
    label: int = -1
    offset: int = -1
    first: int = -1
    last: int = -1
    is_by_page: int = False  # whether the groups are pages rather than `Glyphs.groups`


@dataclass(frozen=True)
class LabelIssues:
    """The result of `estimate_label_issues`.

    If the wrong labels cannot be counted, `wrong_labels[0]` is NaN and `probability` is all 0.
    """

    # Per image:
    probability: np.ndarray  # P(label is wrong); 0 for junk and for reviewed images
    corrected: np.ndarray  # the label, or `alternative` where the label is probably wrong
    alternative: np.ndarray  # the most probable other class
    margin: np.ndarray  # log odds that the label is wrong, minus the log of the noise rate
    is_disputed: np.ndarray  # the prediction differs from the label and is not confusable with it
    cause_index: np.ndarray  # the row of `causes` that explains the label, or -1
    is_junk: np.ndarray
    is_decided: np.ndarray  # the user has confirmed or corrected the label
    neighbors: np.ndarray  # the STORED_NEIGHBOR_COUNT nearest images by shape features
    # Per dataset:
    wrong_labels: np.ndarray  # the estimated count, and the bounds of its 95% interval
    causes: np.ndarray  # one row per `Cause`
    confusable_pairs: np.ndarray  # one row per pair of overlapping classes
    ignored: np.ndarray  # names of the recognisers whose predictions appear to be in-sample
