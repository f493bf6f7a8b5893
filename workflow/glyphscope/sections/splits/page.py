"""Text about a clean split, for the report and the export."""

from collections.abc import Callable, Iterator

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.model_selection.clean_split import CleanSplit
from glyphscope.model_selection.fractions import format_fractions
from glyphscope.report.formatting import format_count
from glyphscope.report.parts import Action, Part, Step
from glyphscope.sections.result import Finding, Result, select_findings
from glyphscope.sections.splits.splits import generate_split_findings, get_size_values

_MAX_LISTED_CLASSES = 8


def format_split_sizes(sizes: dict[str, int], image_count: int, is_synthetic: bool) -> str:
    noun = "synthetic image" if is_synthetic else "image"
    breakdown = ", ".join(f"{size:,} {name}" for name, size in sizes.items() if size)
    return f"{sum(sizes.values()):,} of {format_count(image_count, noun)}: {breakdown}"


def describe_split_sizes(sizes: dict[str, int], image_count: int, is_synthetic: bool) -> str:
    return f"A clean export would keep {format_split_sizes(sizes, image_count, is_synthetic)}."


def describe_split_failure(reason: str) -> str:
    return f"No clean split can be made: {reason}."


def describe_repair(is_test_unchanged: bool, retained_count: int, training_count: int) -> str:
    test_clause = "the test part stays, and " if is_test_unchanged else ""
    return (
        f"The set's own parts are repaired: {test_clause}the training part keeps "
        f"{retained_count:,} of its {format_count(training_count, 'image')}."
    )


def describe_moves_to_train(image_count: int) -> str:
    return f"Held-out images that move to train, so that it has every class: {image_count:,}."


def describe_reduced_training_part() -> str:
    return "A new split, as with --split 80/10/10, keeps the images that leak across the parts."


def describe_test_duplicates(image_count: int) -> str:
    return f"Test images that stay although they duplicate another test image: {image_count:,}."


def describe_new_split(fractions: list[float], has_groups: bool, is_extension: bool) -> str:
    subject = "The new images are split" if is_extension else "The set is split anew"
    constraint = " and each group in one split" if has_groups else ""
    return f"{subject}, aiming at {format_fractions(tuple(fractions))} in every class{constraint}."


def describe_actual_fractions(fractions: list[float], has_groups: bool) -> str:
    cause = (
        "groups are too few or too uneven" if has_groups else "classes have too few distinct images"
    )
    return f"The shares come to {format_fractions(tuple(fractions))}, since the {cause}."


def describe_retained_assignments(image_count: int) -> str:
    return f"Images of the extended export that keep their split: {image_count:,}."


def describe_extension_leaks(image_count: int) -> str:
    return (
        "Images of the extended export that leak across its splits and are left out: "
        f"{image_count:,}. An export without --extend makes a new split for them."
    )


def describe_inseparable_groups() -> str:
    return "No class occurs in two groups, so the groups cannot be kept apart."


def describe_exclusions(counts_by_reason: dict[str, int], can_add_predictions: bool) -> str:
    breakdown = ", ".join(f"{size:,} ({reason})" for reason, size in counts_by_reason.items())
    hint = " --with-predictions adds the unlabelled images whose prediction is accepted."
    return f"Left out: {breakdown}.{hint if can_add_predictions else ''}"


def describe_near_duplicates(image_count: int) -> str:
    return f"Near duplicates that stay, each in the split of its original: {image_count:,}."


def describe_label_conflicts(image_count: int | None = None) -> str:
    subject = "Duplicates with conflicting labels stay, under each label"
    count = "" if image_count is None else f": {format_count(image_count, 'image')}"
    return f"{subject}{count}. Correct them in the review."


def describe_missing_classes(split_name: str, classes: list[str]) -> str:
    names = classes[:_MAX_LISTED_CLASSES]
    if len(classes) > len(names):
        names.append("...")
    subject = format_count(len(classes), "class has", "classes have")
    return f"{subject} no image in {split_name} ({', '.join(names)})."


def render_split_finding(finding: Finding) -> str:
    """Render `finding` as `Section.render_findings` does, for callers without the section."""
    describe: Callable[..., str] = globals()[f"describe_{finding.id}"]
    return describe(**finding.values)


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    [headline] = select_findings(result, "split_sizes", "split_failure")
    action = Action.EXPORT if headline.id == "split_sizes" else None
    yield Step(render_split_finding(headline), action=action)


def describe_sizes(split: CleanSplit) -> str:
    """Return the sizes of `split` as a phrase, such as "90 of 100 images: 80 train, 10 test"."""
    return format_split_sizes(**get_size_values(split))


def describe_split(split: CleanSplit) -> Iterator[str]:
    """Return the sentences of every finding about `split` except its sizes."""
    return map(render_split_finding, generate_split_findings(split))
