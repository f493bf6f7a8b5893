"""Summarise a dataset's results as checks, problems and a verdict, in text or JSON."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_percent
from glyphscope.report.parts import MAJOR_HARM, Action, Part, Problem, Score, Step
from glyphscope.sections.result import DatasetResult, Result
from glyphscope.sections.section import Section

MIN_LABELLED_FRACTION = 0.5  # of the images; below it the checks cover a minority of the dataset

_PartType = TypeVar("_PartType")

# The CLI and the page's script replace this with the path of the study directory.
_STUDY_PLACEHOLDER = "STUDY"
_SUGGESTED_SPLIT = "80/10/10"

SUMMARY_FORMAT_VERSION = 1


class CheckStatus(StrEnum):
    RAN = auto()
    SKIPPED = auto()
    NOT_POSSIBLE = auto()
    INCONCLUSIVE = auto()


class Check(NamedTuple):
    id: str
    name: str
    status: CheckStatus
    reason: str = ""  # empty if `status` is RAN


class _Requirement(NamedTuple):
    id: str
    name: str
    section: str
    needs_score: bool = True  # the section must yield a Score whose `rules_out` is `name`
    inconclusive_reason: str = "the evidence is too weak"  # for a Score with `is_unchecked`


_DUPLICATES = _Requirement("copies", "duplicates", "duplicates")
_LEAKS = _Requirement("leaks", "data leakage", "leakage", needs_score=False)
_WRONG_LABELS = _Requirement("wrong_labels", "wrong labels", "suspects")
_JUNK = _Requirement("junk", "junk images", "suspects")
_JUNK_BY_CLUSTER = _JUNK._replace(section="kinds")
_ERROR = _Requirement(
    "error",
    "recognition error",
    "recognisers",
    needs_score=False,
    inconclusive_reason="too few images or groups to rule out a large error",
)
_FIELD_ERROR = _ERROR._replace(
    section="transfer", inconclusive_reason="it is only estimated, without a random labelled sample"
)
_DIFFERENCES = _Requirement("differences", "dataset shift", "differences")


def _evaluate_requirement(
    requirement: _Requirement, dataset: DatasetResult, parts: Mapping[str, Sequence[Part]]
) -> Check:
    result = dataset.results.get(requirement.section)
    scores = [part for part in parts.get(requirement.section, []) if isinstance(part, Score)]
    if requirement.needs_score:
        scores = [score for score in scores if score.rules_out == requirement.name]
    identity = requirement.id, requirement.name
    if result is None:
        return Check(*identity, CheckStatus.SKIPPED, f"`analyses` omits `{requirement.section}`")
    if result.not_possible or (requirement.needs_score and not scores):
        reason = result.not_possible or "the data cannot support this check"
        return Check(*identity, CheckStatus.NOT_POSSIBLE, reason)
    if any(score.is_unchecked for score in scores):
        return Check(*identity, CheckStatus.INCONCLUSIVE, requirement.inconclusive_reason)
    return Check(*identity, CheckStatus.RAN)


def _has_held_out_split(glyphs: Glyphs) -> bool:
    splits = set(glyphs.labelled.patterns["part"].unique())
    return "train" in splits and not splits.isdisjoint({"test", "validation"})


def _get_labelled_fraction(glyphs: Glyphs) -> float:
    excluded_count = 0 if glyphs.summary.keeps_unlabelled else glyphs.summary.unlabelled
    return int((glyphs.label_codes >= 0).sum()) / (len(glyphs) + excluded_count)


def evaluate_checks(dataset: DatasetResult, parts: Mapping[str, Sequence[Part]]) -> list[Check]:
    """Return every check that applies to `dataset`. `parts` is keyed by section name."""

    def evaluate_requirements(*requirements: _Requirement) -> list[Check]:
        return [_evaluate_requirement(requirement, dataset, parts) for requirement in requirements]

    def exclude_requirements(
        status: CheckStatus, reason: str, *requirements: _Requirement
    ) -> list[Check]:
        return [
            Check(requirement.id, requirement.name, status, reason) for requirement in requirements
        ]

    glyphs = dataset.glyphs
    if dataset.reference is not None:
        reason = "a comparison checks the labels of neither set"
        omitted_checks = exclude_requirements(CheckStatus.SKIPPED, reason, _WRONG_LABELS)
        return (
            evaluate_requirements(_FIELD_ERROR, _DIFFERENCES, _DUPLICATES, _JUNK_BY_CLUSTER)
            + omitted_checks
        )
    if glyphs.summary.keeps_unlabelled and glyphs.summary.unlabelled:
        reason = "the set has unlabelled images" if glyphs.classes else "the set has no labels"
        omitted_checks = exclude_requirements(
            CheckStatus.NOT_POSSIBLE, reason, _WRONG_LABELS, _ERROR
        )
        return evaluate_requirements(_DUPLICATES, _JUNK_BY_CLUSTER) + omitted_checks
    leak_requirements = [_LEAKS] if _has_held_out_split(glyphs) else []
    checks = evaluate_requirements(_DUPLICATES, *leak_requirements, _WRONG_LABELS, _JUNK, _ERROR)
    if (fraction := _get_labelled_fraction(glyphs)) < MIN_LABELLED_FRACTION:
        percentage = format_percent(fraction, 2)
        reason = f"the checks cover only the {percentage} of the images that have a label"
        checks.append(Check("unlabelled", "unlabelled images", CheckStatus.NOT_POSSIBLE, reason))
    return checks


def describe_checks(checks: Sequence[Check]) -> list[str]:
    """Return one sentence for the checks that ran, and one for those that did not."""
    names_by_reason: dict[str, list[str]] = {}
    for check in checks:
        names_by_reason.setdefault(check.reason, []).append(check.name)
    sentences = []
    if completed_names := names_by_reason.pop("", None):
        sentences.append(f"Checked: {', '.join(completed_names)}.")
    if names_by_reason:
        clauses = (f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())
        sentences.append(f"Not checked: {'; '.join(clauses)}.")
    return sentences


class Verdict(StrEnum):
    SOUND = auto()  # every check ran, and any problems are minor
    INCOMPLETE = auto()  # no major problem was found, but a check gave no evidence
    PROBLEMS = auto()


@dataclass(frozen=True)
class CommandFormatter:
    """Formats the shell command for an action, or the Python call if `in_study` is False."""

    in_study: bool = False
    options: Sequence[str] = ()  # appended to every shell command
    has_multiple_datasets: bool = False

    def format_command(self, action: Action, dataset_name: str) -> str:
        corrections_file = f"{dataset_name}-corrections.csv"
        if not self.in_study:
            if action is Action.CORRECT:
                return f"glyphscope.load(..., corrections={corrections_file!r})"
            split = f', split="{_SUGGESTED_SPLIT}"' if action is Action.SPLIT_ANEW else ""
            return f'glyphscope.export(glyphs, "clean"{split})'
        if action is Action.CORRECT:
            arguments = ["run", "-o", _STUDY_PLACEHOLDER, "--corrections", corrections_file]
        elif action is Action.AUDIT:
            arguments = ["run", "-o", _STUDY_PLACEHOLDER]
        else:
            arguments = ["export", _STUDY_PLACEHOLDER, "-o", "clean"]
            if self.has_multiple_datasets:
                arguments += ["--dataset", dataset_name]
            if action is Action.SPLIT_ANEW:
                arguments += ["--split", _SUGGESTED_SPLIT]
        return shlex.join(["glyphscope", *arguments, *self.options])


@dataclass(frozen=True)
class ReportSummary:
    """The top of one dataset's report, derived from the results of its sections."""

    dataset: DatasetResult
    sections: Sequence[Section]  # all of the study's; `dataset` may lack results for some
    changes: Sequence[str] = ()
    is_reference: bool = False  # True if another dataset of the study is compared with it

    @cached_property
    def parts_by_section(self) -> Mapping[str, list[Part]]:
        """The output of each section's `parts` and `generate_dependent_parts` hooks.

        The second hook runs last, and receives the results and problems of all sections.
        """
        results = self.dataset.results
        glyphs = self.dataset.glyphs
        sections = [
            section
            for section in self.sections
            if (result := results.get(section.name)) and not result.not_possible
            if section.page_file.is_file()
        ]
        parts: dict[str, list[Part]] = {
            section.name: [
                replace(part, id=part.id or section.name) if isinstance(part, Problem) else part
                for part in section.get_function("page", "parts")(results[section.name], glyphs)
            ]
            for section in sections
            if section.has_function("page", "parts")
        }
        problems = _filter_parts(parts, Problem)
        for section in sections:
            if section.has_function("page", "generate_dependent_parts"):
                generate_parts = section.get_function("page", "generate_dependent_parts")
                parts.setdefault(section.name, []).extend(generate_parts(results, glyphs, problems))
        return parts

    @property
    def scores(self) -> list[Score]:
        return _filter_parts(self.parts_by_section, Score)

    @cached_property
    def problems(self) -> list[Problem]:
        """In descending order of harm, except that a cause precedes the problems it explains."""
        problems = _filter_parts(self.parts_by_section, Problem)
        harms = {problem.id: problem.harm for problem in problems}

        def get_rank(problem: Problem) -> tuple[float, float]:
            symptom_harms = [harms[name] for name in problem.explains if name in harms]
            if symptom_harms and max(symptom_harms) >= problem.harm:
                return max(symptom_harms), 1 + problem.harm
            return problem.harm, 0

        return sorted(problems, key=get_rank, reverse=True)

    @property
    def headline(self) -> str:
        """The overview's first finding, which describes the input."""
        overview = next(section for section in self.sections if section.name == "overview")
        return overview.render_findings(self.dataset.results["overview"])[0]

    @cached_property
    def checks(self) -> list[Check]:
        checks = evaluate_checks(self.dataset, self.parts_by_section)
        if not self.is_reference:
            return checks
        reason = "a comparison does not audit its reference"
        return [
            check._replace(reason=reason) if check.status is CheckStatus.SKIPPED else check
            for check in checks
        ]

    @property
    def check_sentences(self) -> list[str]:
        return describe_checks(self.checks)

    @property
    def steps(self) -> list[Step]:
        steps = _filter_parts(self.parts_by_section, Step)
        if self.is_reference and any(check.status is CheckStatus.SKIPPED for check in self.checks):
            text = "Audit this reference set: its wrong labels would distort the comparison."
            steps.append(Step(text, action=Action.AUDIT))
        return steps

    @property
    def verdict(self) -> Verdict:
        total_harm = sum(problem.harm for problem in self.problems)
        if total_harm >= MAJOR_HARM or any(problem.is_major for problem in self.problems):
            return Verdict.PROBLEMS
        if all(check.status is CheckStatus.RAN for check in self.checks):
            return Verdict.SOUND
        return Verdict.INCOMPLETE

    @property
    def is_sound(self) -> bool:
        return self.verdict is Verdict.SOUND

    @property
    def verdict_text(self) -> str:
        problem_count = len(self.problems)
        if self.verdict is Verdict.PROBLEMS:
            order = ", the most harmful first" if problem_count > 1 else ""
            return f"{format_count(problem_count, 'problem')}{order}."
        minor_problems = (
            format_count(problem_count, "minor problem") if problem_count else "no problem"
        )
        if self.verdict is Verdict.INCOMPLETE:
            return f"Not fully checked. The checks that ran found {minor_problems}."
        if problem_count:
            return f"This set is sound, apart from {minor_problems}."
        *defects, last_defect = (score.rules_out for score in self.scores if score.rules_out)
        return f"This set is sound. No {', '.join(defects)} or {last_defect} were found."

    @property
    def remarks(self) -> list[str]:
        """The first finding of each audit section without parts, such as a custom section."""
        return [
            (f"{section.title.rstrip('?')}. " if result.not_possible else "")
            + section.render_findings(result)[0]
            for section in self.sections
            if (result := self.dataset.results.get(section.name)) and result.findings
            if section.name not in self.parts_by_section and not section.is_paper_section
        ]


def _filter_parts(
    parts_by_section: Mapping[str, list[Part]], part_type: type[_PartType]
) -> list[_PartType]:
    return [
        part for parts in parts_by_section.values() for part in parts if isinstance(part, part_type)
    ]


def format_summary_lines(summary: ReportSummary, commands: CommandFormatter) -> list[str]:
    """Return the heading of `summary`, followed by indented lines of plain text."""
    lines = [f"{summary.dataset.title}: {summary.headline}"]
    for score in summary.scores:
        detail = f" ({score.detail})" if score.detail else ""
        lines.append(f"  {score.name}: {score.value}{detail}")
    if summary.changes:
        lines.append(f"  Since the last run: {' '.join(summary.changes)}")
    lines += ["", *(f"  {text}" for text in [*summary.check_sentences, summary.verdict_text])]
    entries: list[tuple[str, Problem | Step]] = [
        (f"({rank}) {problem.title}.", problem) for rank, problem in enumerate(summary.problems, 1)
    ]
    entries += [("Next:", step) for step in summary.steps]
    prompt = "$ " if commands.in_study else ""
    printed_commands = set()
    for prefix, entry in entries:
        lines.append(f"  {prefix} {entry.step}")
        if entry.action is None:
            continue
        command = commands.format_command(entry.action, summary.dataset.name)
        if command not in printed_commands:
            printed_commands.add(command)
            lines.append(f"     {prompt}{command}")
    return [*lines, *(f"  {remark}" for remark in summary.remarks)]


def format_summaries(summaries: Sequence[ReportSummary], commands: CommandFormatter) -> str:
    """Return `summaries` as plain text for a terminal."""
    return "\n".join(
        line for summary in summaries for line in [*format_summary_lines(summary, commands), ""]
    )


def _to_json_value(value: Any) -> Any:
    """Convert numpy values to Python's, and NaN and infinity, which JSON lacks, to None."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _serialize_findings(section: Section, result: Result) -> list[dict[str, Any]]:
    return [
        {"text": text}
        if isinstance(finding, str)
        else {"id": finding.id, "values": finding.values, "text": text}
        for finding, text in zip(result.findings, section.render_findings(result), strict=True)
    ]


def _serialize_dataset(summary: ReportSummary) -> dict[str, Any]:
    glyphs = summary.dataset.glyphs
    results = summary.dataset.results
    return {
        "images": len(glyphs),
        "classes": len(glyphs.classes),
        "synthetic": glyphs.summary.synthetic,
        "verdict": summary.verdict,
        "verdict_text": summary.verdict_text,
        "checks": [check._asdict() for check in summary.checks],
        "scores": [
            {
                "name": score.name,
                "text": score.value,
                "detail": score.detail,
                "values": dict(score.values),
            }
            for score in summary.scores
        ],
        "findings": [
            {
                "id": problem.id,
                "severity": problem.severity,
                "harm": problem.harm,
                "values": dict(problem.values),
                "title": problem.title,
                "text": problem.text,
                "step": problem.step,
            }
            for problem in summary.problems
        ],
        "sections": {
            section.name: _serialize_findings(section, results[section.name])
            for section in summary.sections
            if section.name in results
        },
    }


def serialize_summaries(summaries: Sequence[ReportSummary]) -> dict[str, Any]:
    datasets = {summary.dataset.name: _serialize_dataset(summary) for summary in summaries}
    return {"format": SUMMARY_FORMAT_VERSION, "sets": _to_json_value(datasets)}
