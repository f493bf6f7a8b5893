"""The findings, problems and galleries about the input data."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.labels import DROPPED, NO_LABEL
from glyphscope.io.source import MISSING_PAGE, NO_BOXES
from glyphscope.report.formatting import format_count, format_list
from glyphscope.report.parts import MAX_GALLERY_SIZE, Gallery, Line, Listing, Part, Problem
from glyphscope.sections.result import Result

_MIN_CLASS_SIZE = 5  # images (heuristic)
_MAX_LISTING_LINES = 5000
_FIT_DESCRIPTIONS = {
    "aspect": "cropped to its ink and scaled, keeping its aspect, to",
    "stretch": "cropped to its ink and stretched to",
    "frame": "scaled with its whole frame to",
}


def _format_chance_warning(accuracy: float, chance_level: float) -> str:
    return (
        "The labels agree with the images little better than chance: the most similar image has "
        f"the same label {accuracy:.0%} of the time, and guessing gives {chance_level:.0%}. Check "
        "the labels and how the images were read before you trust anything below."
    )


def describe_dataset(
    *,
    image_count: int,
    is_synthetic: bool,
    class_count: int,
    group_count: int,
    inferred_from: list[str],
    part_sizes: dict[str, int],
    ink: str,
    skipped_count: int,
    excluded_unlabelled_count: int,
    included_unlabelled_count: int,
    dropped_count: int,
    chance_agreement: dict[str, float] | None,
    ingest_warnings: list[str],
) -> str:
    text = format_count(image_count, "synthetic image" if is_synthetic else "image")
    text += (
        f" in {format_count(class_count, 'class', 'classes')}" if class_count else " without labels"
    )
    if group_count:
        text += f" from {format_count(group_count, 'group')}"
        if inferred_from:
            text += f", inferred from {' and '.join(inferred_from)}"
    if len(part_sizes) > 1:
        sizes = ", ".join(f"{size:,} {part or 'in no part'}" for part, size in part_sizes.items())
        text += f" ({sizes})"
    text += f", read as {ink} ink on {'dark' if ink == 'light' else 'light'} paper"
    counts_by_reason = {
        "skipped": skipped_count,
        "more without a label": excluded_unlabelled_count,
        "without a label": included_unlabelled_count if class_count else 0,
        DROPPED: dropped_count,
    }
    text += "".join(f"; {size:,} {reason}" for reason, size in counts_by_reason.items() if size)
    sentences = [f"{text}.", *ingest_warnings]
    if chance_agreement:
        sentences.insert(0, _format_chance_warning(**chance_agreement))
    return " ".join(sentences)


def describe_image_format(shape: list[int] | None, value_range: list[float]) -> str:
    size = "{} x {} pixels".format(*shape) if shape else "of several sizes"
    return "The images are {}, with values from {:g} to {:g}.".format(size, *value_range)


def describe_normalisation(fit: str, size: int) -> str:
    return f"Each is {_FIT_DESCRIPTIONS[fit]} {size} x {size} bits."


def describe_retained_lines() -> str:
    return "Lines at the edge of the frame are kept as ink."


def describe_packing(inverted_count: int, blank_count: int, solid_count: int) -> str:
    return (
        f"Images whose polarity was inverted: {inverted_count:,}. "
        f"Blank: {blank_count:,}. Solid: {solid_count:,}."
    )


def describe_ingest_note(note: str) -> str:
    return note


def describe_query_sample(query_count: int) -> str:
    return f"Errors and counts are for a sample of {query_count:,} queries."


def generate_skipped_problems(glyphs: Glyphs) -> Iterator[Problem]:
    skipped = glyphs.labelled.skipped
    excluded = skipped.iloc[: len(skipped) - glyphs.summary.other_files]
    if len(names := excluded["id"][excluded["reason"] == MISSING_PAGE]):
        yield Problem(
            f"{format_count(len(names), 'annotated page is', 'annotated pages are')} missing",
            f"The annotations are not part of any result. The first is {names.iloc[0]}.",
            "Restore the pages or their original names; skipped.csv lists them.",
            len(names) / (len(names) + glyphs.labelled.decided["page"].nunique()),
            id="missing_pages",
            values={"count": len(names)},
        )
    if len(names := excluded["id"][excluded["reason"] == NO_BOXES]):
        yield Problem(
            f"{format_count(len(names), 'page has', 'pages have')} no boxes",
            f"Such pages are not part of any result. The first is {names.iloc[0]}.",
            "Annotate or remove them; skipped.csv lists them.",
            len(names) / (len(names) + len(glyphs)),
            id="unannotated_pages",
            values={"count": len(names)},
        )
    if len(
        excluded := excluded[~excluded["reason"].isin([DROPPED, NO_LABEL, MISSING_PAGE, NO_BOXES])]
    ):
        name, reason = excluded.iloc[0]
        yield Problem(
            f"{format_count(len(excluded), 'file or row', 'files or rows')} could not be read",
            f"They are not part of any result. The first is {name} ({reason}).",
            "Restore or remove what skipped.csv lists.",
            len(excluded) / (len(excluded) + len(glyphs)),
            id="unreadable",
            values={"count": len(excluded)},
        )


def _group_rows(glyphs: Glyphs, column: str) -> dict[str, np.ndarray]:
    """Return the rows of each class or group in `column`, in seeded random order."""
    order = glyphs.permute_patterns(0)
    values = glyphs.labelled.patterns[column]
    members = pd.Series(order).groupby(values.cat.codes.to_numpy()[order]).indices
    names = values.cat.categories
    return {
        names[code]: glyphs.rows[order[indices]] for code, indices in members.items() if names[code]
    }


def _make_member_listing(title: str, noun: str, members: dict[str, np.ndarray]) -> Listing:
    lines = []
    for name, rows in islice(members.items(), _MAX_LISTING_LINES):
        gallery_rows = rows[:MAX_GALLERY_SIZE].tolist()
        gallery = Gallery(f"{noun.capitalize()} {name}", gallery_rows, len(rows), "labels")
        lines.append(Line([name, f"{len(rows):,}"], gallery, len(rows)))
    return Listing(title, [noun, "images"], lines, len(members), "labels", previews=10)


def _generate_class_parts(glyphs: Glyphs, classes: pd.DataFrame) -> Iterator[Part]:
    rows = _group_rows(glyphs, "label")
    yield _make_member_listing("Classes", "class", rows)
    rare_classes = classes[classes["count"] < min(_MIN_CLASS_SIZE, classes["count"].max() / 4)]
    if len(rare_classes) and not glyphs.summary.keeps_unlabelled:
        rare_rows = np.concatenate([rows[label] for label in rare_classes["label"]]).tolist()
        subject = format_count(len(rare_classes), "class has", "classes have")
        class_names = format_list(rare_classes["label"].tolist(), 6)
        yield Problem(
            f"{subject} fewer than five images",
            f"That is too few to learn or to test: {class_names}.",
            "Check that they are not typing errors, and collect more or merge them.",
            len(rare_rows) / len(glyphs),
            Gallery(
                "Images of rare classes", rare_rows[:MAX_GALLERY_SIZE], len(rare_rows), "labels"
            ),
            id="rare_classes",
            values={"classes": rare_classes["label"].tolist()},
        )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    if result.arrays["agrees_by_chance"]:
        yield Problem(
            "The labels do not fit the images",
            "They agree little better than chance, so no other finding can be trusted.",
            "Check where the labels were read from, and name their source with --labels.",
            harm=100,
            id="chance_agreement",
        )
    yield from generate_skipped_problems(glyphs)
    yield from _generate_class_parts(glyphs, result.tables["classes"])
    yield _make_member_listing("Writers and other groups", "group", _group_rows(glyphs, "group"))
