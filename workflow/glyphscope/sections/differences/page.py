from collections.abc import Iterator

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_list, format_percent
from glyphscope.report.parts import MAX_GALLERY_SIZE, Gallery, Part, Problem, Score, Step
from glyphscope.sections.result import Result, select_findings

_DEFAULT_STEP = (
    "Correct that in how the field is scanned or cropped, or add such images to the training set."
)
_MAX_SEVERITY = 9  # ranks a difference below the rise in error that it causes
_STEPS = {
    "new class": "Label some of each, so that the recogniser learns them.",
    "unfamiliar shapes": "Look at their clusters, and label some of each.",
    "mix of classes": "Weight each class's error by its frequency in the field.",
    "box lines": "Remove the lines before reading, or add such images to the training set.",
}
# Template, and the words for an increase and a decrease, of each measure that is stated as a ratio.
_RATIO_TEMPLATES = {
    "size": ("Glyphs are {} in their frame", "larger", "smaller"),
    "resolution": ("Glyphs have {} pixels a side", "more", "fewer"),
    "aspect": ("Glyphs are {} for their height", "wider", "narrower"),
    "stroke width": ("Strokes are {}", "thicker", "thinner"),
}
_FRACTION_PREFIXES = {
    "polarity": "The ink is dark on light paper in",
    "box lines": "There are box lines or ruled lines in",
    "clutter": "There is clutter beside the glyph in",
}


def _format_title(measure: str, reference: float, field: float, classes: list[str]) -> str:
    """Return the main clause about a difference, without a full stop."""
    if measure in _RATIO_TEMPLATES:
        template, increase, decrease = _RATIO_TEMPLATES[measure]
        ratio = field / reference
        return template.format(
            f"{format_percent(abs(ratio - 1), 2)} {increase if ratio > 1 else decrease}"
        )
    match measure:
        case "slant":
            angle = np.degrees(np.arctan(field) - np.arctan(reference))
            direction = "right" if angle > 0 else "left"
            return f"Glyphs slant {abs(angle):.0f} degrees further to the {direction}"
        case "contrast":
            return f"The contrast is {field:.0%} of the full range, against {reference:.0%}"
        case "new class":
            return (
                f"The field has {'a class' if len(classes) == 1 else 'classes'} that the reference "
                f"lacks: {format_list(classes, 8)}, with {format_percent(field, 2)} of the images"
            )
        case "unfamiliar shapes":
            return (
                f"{format_percent(field, 2)} of the images are out of distribution, "
                "where 1% is expected"
            )
        case "mix of classes":
            return "The class frequencies differ (label shift)"
    return (
        f"{_FRACTION_PREFIXES[measure]} {field:.0%} of the field's images, and {reference:.0%} of "
        "the reference's"
    )


def _format_detail(measure: str, reference: float, field: float, classes: list[str]) -> str:
    """Return the sentence that follows the title, or "" if `measure` has none."""
    if measure == "unfamiliar shapes":
        return (
            "That excludes junk and classes that are known to be new. They may be another new "
            "class, or a new style; see their clusters."
        )
    if measure == "mix of classes":
        return (
            f"Most of all, “{classes[0]}” is {format_percent(field, 2)} of the field, and "
            f"{format_percent(reference, 2)} of the reference."
        )
    return ""


def describe_difference(
    measure: str, reference: float, field: float, classes: list[str], is_normalised: bool
) -> str:
    text = f"{_format_title(measure, reference, field, classes)}."
    if detail := _format_detail(measure, reference, field, classes):
        text += f" {detail}"
    if is_normalised:
        text += " Normalisation removes this difference."
    return text


def describe_no_difference() -> str:
    return (
        "No difference found in size, aspect, strokes, slant, contrast, polarity, clutter or "
        "classes."
    )


def _make_gallery(title: str, measure: str, rows: list[int]) -> Gallery:
    """`rows` are all affected field images, or example pairs that start with a reference image."""
    if rows and rows[0] < 0:
        notes = ["reference", "field"] * (len(rows) // 2)
        return Gallery(title, rows, len(rows), "", notes, is_paired=True)
    table = "kind_images" if measure == "unfamiliar shapes" else "labels"
    return Gallery(title, rows[:MAX_GALLERY_SIZE], len(rows), table)


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    significant = result.tables["differences"].query("found")
    yield Score(
        "Dataset shifts",
        f"{len(significant)}" if len(significant) else "none found",
        ", ".join(significant["measure"]),
        "dataset shift",
        values={"count": len(significant)},
    )
    findings = {item.values["measure"]: item for item in select_findings(result, "difference")}
    for difference in significant.to_dict("records"):
        measure = difference["measure"]
        finding = findings[measure]
        if difference["undone"]:
            yield Step(describe_difference(**finding.values))
            continue
        arguments = [finding.values[key] for key in ("measure", "reference", "field", "classes")]
        title = _format_title(*arguments)
        detail = _format_detail(*arguments)
        rows = result.arrays.get(f"{measure} rows", np.empty(0, int)).tolist()
        yield Problem(
            title,
            detail,
            _STEPS.get(measure, _DEFAULT_STEP),
            min(difference["effect"], _MAX_SEVERITY),
            _make_gallery(title, measure, rows),
            id="difference",
            values={key: difference[key] for key in ("measure", "reference", "field", "effect")},
        )
