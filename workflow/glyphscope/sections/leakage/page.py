from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_interval, format_percent
from glyphscope.report.parts import Action, Gallery, Part, Problem, Score, build_pair_gallery
from glyphscope.sections.recognisers.page import get_primary_recogniser
from glyphscope.sections.result import Result, select_findings

_LEAK_SEVERITY = 10  # per unit fraction leaked; a leak biases every measurement on that part


def describe_part_error(
    part: str,
    image_count: int,
    error: list[float],
    duplicate_leak_count: int,
    deduplicated_error: float,
    group_leak_count: int,
    strict_error: float,
) -> str:
    text = (
        f"Trained on the training part, the 1-NN baseline misreads {format_interval(error)} of "
        f"the {part} part."
    )
    if duplicate_leak_count:
        text += (
            f" {duplicate_leak_count:,} of its {image_count:,} images "
            f"{'has' if duplicate_leak_count == 1 else 'have'} a duplicate in the training part; "
            f"without those duplicates the error is {format_percent(deduplicated_error)}."
        )
    else:
        text += " No duplicate of its images was found in the training part."
    if group_leak_count:
        text += (
            f" {group_leak_count:,} of its images share a writer or other group with the "
            f"training part; with those held out too, it is {format_percent(strict_error)}."
        )
    return text


def describe_shape_error(part: str, error: float, deduplicated_error: float | None) -> str:
    text = (
        f"Trained on the training part, the recogniser shape misreads {format_percent(error)} of "
        f"the {part} part"
    )
    if deduplicated_error is None:
        return f"{text}."
    return f"{text}, and {format_percent(deduplicated_error)} with the duplicates out of train."


def describe_leakage_bias(plain_error: float, strict_error: float, has_groups: bool) -> str:
    exclusion = "group and duplicates" if has_groups else "duplicates"
    return (
        f"The leave-one-out error of 1-NN is {format_percent(strict_error)} with each image's "
        f"{exclusion} held out, and {format_percent(plain_error)} if they leak."
    )


def _make_leak_gallery(glyphs: Glyphs, part: str) -> Gallery:
    """Return a gallery that pairs images of `part` with their duplicates in train."""
    parts = glyphs.labelled.patterns["part"]
    train = np.flatnonzero(parts == "train")
    train_duplicates = np.full(len(glyphs), -1)
    train_duplicates[glyphs.copies[train[::-1]]] = train[::-1]
    leaked = np.flatnonzero((parts == part) & (train_duplicates[glyphs.copies] >= 0))
    rows = glyphs.rows[leaked], glyphs.rows[train_duplicates[glyphs.copies[leaked]]]
    return build_pair_gallery(
        f"Images of {part}, each before its duplicate in train", *rows, "duplicates"
    )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    for row in result.tables["part_errors"].itertuples():
        leak_count = row.with_copy
        evidence = "a duplicate"
        if glyphs.summary.inferred_from and row.with_group > row.with_copy:
            leak_count = row.with_group
            evidence = "their source"
        yield Score(
            f"Leaks into {row.part}",
            f"{leak_count:,}",
            f"of its {row.images:,} images have {evidence} in train",
            f"leaks into {row.part}",
            values={"count": leak_count, "images": row.images},
        )


def _describe_effects(results: Mapping[str, Result], glyphs: Glyphs, part: str) -> tuple[str, str]:
    """Return the effect on the error of `part` of leaked duplicates, and of leaked groups.

    Only `shape` is trained on the given split. Its errors are omitted if another recogniser leads
    the report, since they would be compared with that one's.
    """
    generic_text = f"Data leakage tends to make the error on the {part} part optimistic."
    findings = select_findings(results["leakage"], "shape_error")
    values = next((item.values for item in findings if item.values["part"] == part), None)
    recognisers = results.get("recognisers")
    if (
        values is None
        or recognisers is None
        or recognisers.not_possible
        or get_primary_recogniser(recognisers) != "shape"
    ):
        return generic_text, generic_text
    is_member = glyphs.labelled.patterns["part"].to_numpy() == part
    errors = recognisers.arrays["image_errors"][is_member[recognisers.arrays["scored_images"]]]
    return f"{generic_text} {describe_shape_error(**values)}", (
        f"{generic_text} {describe_shape_error(part, values['error'], None)} Cross-validated with "
        f"whole groups held out, it misreads {format_percent(errors.mean())} of the same images."
    )


def _make_group_problem(row: Any, glyphs: Glyphs, text: str) -> Problem:
    values = {"part": row.part, "count": row.with_group}
    if glyphs.summary.inferred_from:
        return Problem(
            f"{format_percent(row.with_group / row.images, 2)} of the {row.part} part shares "
            f"its source with train ({format_count(row.with_group, 'image')})",
            f"{text} The sources were inferred from {' and '.join(glyphs.summary.inferred_from)}.",
            "Export a new split, which keeps each source on one side.",
            _LEAK_SEVERITY * row.with_group / row.images,
            action=Action.SPLIT_ANEW,
            id="leaked_sources",
            values=values,
        )
    return Problem(
        f"{format_count(row.with_group, 'image')} of the {row.part} part "
        f"{'shares' if row.with_group == 1 else 'share'} a writer with train",
        text,
        "If new writers matter to you, export a new split, which keeps each writer whole.",
        max(1 - row.error_without_copies / row.error_strict, 0) if row.error_strict else 0,
        action=Action.SPLIT_ANEW,
        id="leaked_groups",
        values=values,
    )


def generate_dependent_parts(
    results: Mapping[str, Result], glyphs: Glyphs, problems: Sequence[Problem]
) -> Iterator[Part]:
    """Yield the problems, whose text depends on the recogniser that leads the report."""
    for row in results["leakage"].tables["part_errors"].itertuples():
        duplicate_text, group_text = _describe_effects(results, glyphs, row.part)
        if row.with_copy:
            leaked_fraction = row.with_copy / row.images
            yield Problem(
                f"{format_percent(leaked_fraction, 2)} of the {row.part} part has a duplicate in "
                f"train ({format_count(row.with_copy, 'image')})",
                duplicate_text,
                "Export the set, which takes them out of train.",
                _LEAK_SEVERITY * leaked_fraction,
                _make_leak_gallery(glyphs, row.part),
                action=Action.EXPORT,
                id="leaked_copies",
                values={"part": row.part, "count": row.with_copy},
            )
        if row.with_group:
            yield _make_group_problem(row, glyphs, group_text)
