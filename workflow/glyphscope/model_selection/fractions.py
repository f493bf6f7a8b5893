"""Parse and format the fractions of a train, val and test split."""

import math
from collections.abc import Sequence

from glyphscope.errors import InputError

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
Fractions = tuple[float, ...]  # of each split; they sum to 1
DEFAULT_FRACTIONS = (0.8, 0.1, 0.1)
_SUM_TOLERANCE = 0.011  # relative; admits rounded values such as 33/33/33


def parse_fractions(specification: str | Sequence[float]) -> Fractions:
    """Return normalised fractions from percentages or fractions. Two mean train and test."""
    items = specification.split("/") if isinstance(specification, str) else specification
    try:
        values = [float(item) for item in items]
    except (TypeError, ValueError):
        values = []
    if len(values) == 2:
        values.insert(1, 0)
    has_valid_sum = any(
        math.isclose(sum(values), total, rel_tol=_SUM_TOLERANCE) for total in (1, 100)
    )
    if len(values) != len(SPLITS) or not has_valid_sum or min(values) < 0 or values[0] == 0:
        raise InputError(
            "`split` must be percentages of train, val and test that add up to 100, as in "
            f"80/10/10, or 80/20 without val; got {specification}"
        )
    return tuple(value / sum(values) for value in values)


def format_fractions(fractions: Fractions) -> str:
    return "/".join(f"{100 * fraction:.3g}" for fraction in fractions)
