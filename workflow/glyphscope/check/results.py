"""The result of each check and of the command, and their rendering as text and JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import Any

import pandas as pd

from glyphscope.check.limits import DISABLED, Limit, format_option_name
from glyphscope.report.formatting import format_count, format_percent

JSON_FORMAT_VERSION = 1
MAX_JSON_EXAMPLE_COUNT = 20
MAX_TEXT_EXAMPLE_COUNT = 3


class Status(StrEnum):
    PASSED = auto()
    EXCEEDED = auto()
    NOT_POSSIBLE = auto()  # the check applies but could not run, which is a failure
    INCONCLUSIVE = auto()  # the estimate is within the limit, but the evidence is weak
    NOT_APPLICABLE = auto()
    DISABLED = auto()


_STATUS_TEXTS = {
    Status.PASSED: "ok",
    Status.EXCEEDED: "FAILED",
    Status.NOT_POSSIBLE: "NOT RUN",
    Status.INCONCLUSIVE: "WARNING",
    Status.NOT_APPLICABLE: "n/a",
    Status.DISABLED: DISABLED,
}


@dataclass(frozen=True)
class CheckResult:
    id: str  # the name of its limit
    name: str
    status: Status
    limit: str
    count: int | None = None  # None if it was not measured
    total: int | None = None  # the denominator of a percentage limit
    reason: str = ""  # explains a status other than PASSED, EXCEEDED and DISABLED
    values: Mapping[str, Any] = field(default_factory=dict)
    examples: Sequence[Mapping[str, Any]] = ()  # each has an `id`

    @property
    def is_failure(self) -> bool:
        return self.status in (Status.EXCEEDED, Status.NOT_POSSIBLE)


def evaluate_count(
    check_id: str,
    name: str,
    limit: Limit,
    offenders: pd.DataFrame,
    total: int,
    count: int | None = None,
    **values: Any,
) -> CheckResult:
    """Compare `count`, by default the row count of `offenders`, with `limit`."""
    count = len(offenders) if count is None else count
    max_count = limit.get_max_count(total)
    status = Status.DISABLED
    if max_count is not None:
        status = Status.EXCEEDED if count > max_count else Status.PASSED
    examples = offenders.head(MAX_JSON_EXAMPLE_COUNT).to_dict("records")
    return CheckResult(check_id, name, status, limit.text, count, total, "", values, examples)


def make_unmeasured_result(
    check_id: str, name: str, limit: Limit, reason: str, is_applicable: bool = True
) -> CheckResult:
    """Return the result of a check without a count. An explicit `limit` makes it applicable."""
    if not limit.is_enabled:
        return CheckResult(check_id, name, Status.DISABLED, limit.text)
    status = Status.NOT_POSSIBLE if is_applicable or limit.is_explicit else Status.NOT_APPLICABLE
    return CheckResult(check_id, name, status, limit.text, reason=reason)


@dataclass(frozen=True)
class CheckReport:
    data: str
    image_count: int
    class_count: int
    is_synthetic: bool
    checks: Sequence[CheckResult]
    notes: Sequence[str]
    baseline: Mapping[str, Any] | None

    @property
    def has_passed(self) -> bool:
        return not any(check.is_failure for check in self.checks)


def serialize_report(report: CheckReport) -> dict[str, Any]:
    return {
        "format": JSON_FORMAT_VERSION,
        "passed": report.has_passed,
        "data": report.data,
        "images": report.image_count,
        "classes": report.class_count,
        "synthetic": report.is_synthetic,
        "checks": [asdict(check) for check in report.checks],
        "baseline": report.baseline,
        "notes": list(report.notes),
    }


_EXAMPLE_FORMATS = {
    "leaks": "{id}: a copy of {other_id}",
    "group_leaks": "{id}: in the group of {other_id}",
    "wrong_labels": "{id}: labelled {label}, predicted {suggested}",
    "systematic_errors": "{id}: labelled {label}, predicted {suggested}",
    "unreadable": "{id}: {reason}",
    "relabelled": "{id}: {old_label} -> {label}",
    "moved": "{id}: was {old_id} in {old_split}",
    "moved_into_test": "{id}: was {old_id} in {old_split}",
}


def _format_check_lines(check: CheckResult) -> list[str]:
    clauses = []
    if check.count is not None and check.total is not None:
        measurement = f"{check.count:,} of {check.total:,}"
        if check.count and check.total:
            measurement += f" ({format_percent(check.count / check.total, 2)})"
        clauses.append(measurement)
    if interval := check.values.get("interval"):
        clauses.append("95% interval {:,.0f} to {:,.0f}".format(*interval))
    if check.status not in (Status.DISABLED, Status.NOT_APPLICABLE):
        clauses.append(f"limit {check.limit}")
    if check.reason:
        clauses.append(check.reason)
    is_informative = check.status is Status.DISABLED and check.count is not None
    status_text = "info" if is_informative else _STATUS_TEXTS[check.status]
    line = f"  {status_text:<8}{check.name}: {'; '.join(clauses) or 'not measured'}"
    causes = check.values.get("causes", [])[:MAX_TEXT_EXAMPLE_COUNT]
    details = [f"{cause['description']} ({cause['count']:,})" for cause in causes]
    example_format = _EXAMPLE_FORMATS.get(check.id, "{id}")
    example_count = MAX_TEXT_EXAMPLE_COUNT if check.is_failure else 1
    if check.count:
        details += map(example_format.format_map, check.examples[:example_count])
    return [line, *(f"{'':12}{detail}" for detail in details)]


def _format_verdict(checks: Sequence[CheckResult]) -> str:
    def list_options(status: Status) -> str:
        options = (format_option_name(check.id) for check in checks if check.status is status)
        return ", ".join(dict.fromkeys(options))

    sentences = []
    if exceeded_options := list_options(Status.EXCEEDED):
        sentences.append(f"Exceeded: {exceeded_options}.")
    if unverified_options := list_options(Status.NOT_POSSIBLE):
        sentences.append(f"Could not check: {unverified_options} (`{DISABLED}` skips a check).")
    verdict = "Failed." if sentences else "Passed."
    if inconclusive_options := list_options(Status.INCONCLUSIVE):
        sentences.append(f"Inconclusive: {inconclusive_options}.")
    return " ".join([verdict, *sentences])


def format_report(report: CheckReport) -> str:
    images = format_count(report.image_count, "synthetic image" if report.is_synthetic else "image")
    classes = format_count(report.class_count, "class", "classes")
    lines = [f"{report.data}: {images} in {classes}"]
    lines += [line for check in report.checks for line in _format_check_lines(check)]
    if report.baseline:
        lines.append(
            "  Baseline {path}: {matched:,} of its {images:,} images matched, "
            "{renamed:,} under another name and {edited:,} with other pixels.".format_map(
                report.baseline
            )
        )
    lines += [f"  Note: {note}" for note in report.notes]
    return "\n".join([*lines, _format_verdict(report.checks)])
