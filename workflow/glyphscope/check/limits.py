"""The limits of `glyphscope check`. The argument parser imports this, so it must stay light."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from glyphscope.errors import InputError

DISABLED = "off"


class LimitOption(NamedTuple):
    default: str
    description: str
    needs_baseline: bool = False


# docs/check.md gives the measurements behind the defaults.
LIMIT_OPTIONS = {
    "leaks": LimitOption("1%", "held-out images with a copy in another split"),
    "group_leaks": LimitOption("1%", "held-out images whose group is in another split"),
    "wrong_labels": LimitOption("1%", "estimated wrong labels, systematic ones included"),
    "systematic_errors": LimitOption("0", "wrong labels with a common cause"),
    "junk": LimitOption("1%", "blank, solid or noise images"),
    "unreadable": LimitOption("0", "unreadable or missing files, rows and pages"),
    "unlabelled": LimitOption("50%", "images without a label, which the other checks omit"),
    "added": LimitOption(DISABLED, "images added since the baseline", True),
    "removed": LimitOption(DISABLED, "images removed since the baseline", True),
    "relabelled": LimitOption("2%", "images relabelled since the baseline", True),
    "moved": LimitOption(DISABLED, "images moved between any two splits", True),
    "moved_into_test": LimitOption("0", "images moved into the test split", True),
}


class Limit(NamedTuple):
    text: str  # a count, a percentage or DISABLED
    is_explicit: bool = False  # False for a default

    @property
    def is_enabled(self) -> bool:
        return self.text != DISABLED

    def get_max_count(self, total: int) -> int | None:
        """Return the largest count out of `total` that passes, or None if the limit is disabled.

        >>> Limit("0.7%").get_max_count(1000), Limit("5").get_max_count(1000)
        (7, 5)
        """
        if not self.is_enabled:
            return None
        if self.text.endswith("%"):
            return math.floor(Fraction(self.text[:-1]) * total / 100)
        return int(self.text)


Limits = Mapping[str, Limit]


def format_option_name(limit_name: str) -> str:
    return f"--max-{limit_name.replace('_', '-')}"


def _parse_limit(name: str, text: str | None) -> Limit:
    if text is None:
        return Limit(LIMIT_OPTIONS[name].default)
    is_percentage = re.fullmatch(r"[0-9]*\.?[0-9]+%", text) and Fraction(text[:-1]) <= 100
    if not (is_percentage or re.fullmatch(f"[0-9]+|{DISABLED}", text)):
        raise InputError(
            f"{format_option_name(name)} takes a count (5), a percentage up to 100% (0.5%) "
            f"or `{DISABLED}`; got {text!r}"
        )
    return Limit(text, is_explicit=True)


def parse_limits(texts: Mapping[str, str | None], has_baseline: bool) -> Limits:
    """Return a limit for each of `LIMIT_OPTIONS`: its entry in `texts`, or else the default."""
    limits = {name: _parse_limit(name, texts.get(name)) for name in LIMIT_OPTIONS}
    for name, limit in limits.items():
        is_requested = limit.is_explicit and limit.is_enabled
        if is_requested and LIMIT_OPTIONS[name].needs_baseline and not has_baseline:
            raise InputError(f"{format_option_name(name)} requires --baseline")
    return limits
