"""Class sizes, a sample of each class, and a summary of how the dataset was read and packed."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.labels import DROPPED
from glyphscope.search.exact import search_neighbors
from glyphscope.search.patterns import make_patterns
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result

_MAX_SAMPLED_CLASSES = 24
_SAMPLES_PER_CLASS = 20
# Sample sizes of the label agreement check, in images (heuristic).
_MAX_QUERY_COUNT = 3000
_MAX_PROTOTYPE_COUNT = 100_000
_MIN_QUERY_COUNT = 30


def _sample_classes(glyphs: Glyphs, class_sizes: np.ndarray) -> pd.DataFrame:
    """Return a seeded sample of each of the largest classes, and of the unlabelled images."""
    order = glyphs.permute_patterns(0)
    labels = glyphs.label_codes[order]
    classes = np.sort(np.argsort(-class_sizes, kind="stable")[:_MAX_SAMPLED_CLASSES])
    indices = np.concatenate(
        [order[labels == label][:_SAMPLES_PER_CLASS] for label in [*classes, -1]]
    )
    return pd.DataFrame({"label": glyphs.names(indices), "pattern": indices})


def _detect_chance_agreement(glyphs: Glyphs, threads: int) -> dict[str, float] | None:
    """Return the balanced 1-NN accuracy and its chance level if they are close, else None.

    Accuracy near chance indicates that the labels belong to other images, as with a wrong table.
    """
    order = glyphs.permute_patterns(0)
    indices = order[glyphs.copies[order] == order][:_MAX_PROTOTYPE_COUNT]
    labels = glyphs.label_codes[indices]
    queries = np.flatnonzero(np.bincount(labels)[labels] > 1)[:_MAX_QUERY_COUNT]
    _, query_classes, sizes = np.unique(labels[queries], return_inverse=True, return_counts=True)
    if len(queries) < _MIN_QUERY_COUNT or len(sizes) < 2:
        return None
    sample = make_patterns(glyphs.bits[indices], labels, [np.arange(len(indices))])
    correctness = 1 - search_neighbors(sample[queries], sample, 1, threads).error
    accuracy = np.mean(np.bincount(query_classes, correctness) / sizes)
    chance_level = 1 / len(sizes)
    standard_error = np.sqrt(chance_level * (1 - chance_level) * np.sum(1 / sizes)) / len(sizes)
    # A quarter of the way from chance to 100%, or four times chance if that is lower (heuristic).
    min_accuracy = min(chance_level + (1 - chance_level) / 4, 4 * chance_level)
    if accuracy + standard_error >= min_accuracy:
        return None
    return {"accuracy": float(accuracy), "chance_level": chance_level}


def _summarise_dataset(glyphs: Glyphs, chance_agreement: dict[str, float] | None) -> Finding:
    summary = glyphs.summary
    reasons = glyphs.labelled.skipped["reason"]
    dropped_count = int((reasons == DROPPED).sum())
    excluded_count = 0 if summary.keeps_unlabelled else summary.unlabelled
    part_sizes = glyphs.labelled.patterns["part"].value_counts()
    values = {
        "image_count": len(glyphs),
        "is_synthetic": bool(summary.synthetic),
        "class_count": len(glyphs.classes),
        "group_count": summary.groups,
        "inferred_from": list(summary.inferred_from),
        "part_sizes": {part: int(size) for part, size in part_sizes.items()},
        "ink": glyphs.ink,
        "skipped_count": len(reasons) - summary.other_files - dropped_count - excluded_count,
        "excluded_unlabelled_count": excluded_count,
        "included_unlabelled_count": summary.unlabelled - excluded_count,
        "dropped_count": dropped_count,
        "chance_agreement": chance_agreement,
        "ingest_warnings": list(glyphs.ingest_metadata.warnings),
    }
    return Finding("dataset", values)


def _summarise_packing(glyphs: Glyphs) -> Iterator[Finding]:
    metadata = glyphs.ingest_metadata
    recipe = glyphs.recipe
    shape = list(map(int, metadata.shape)) if metadata.shape else None
    yield Finding("image_format", {"shape": shape, "value_range": list(map(float, metadata.range))})
    yield Finding("normalisation", {"fit": recipe.fit, "size": recipe.size})
    if not recipe.erase_borders:
        yield Finding("retained_lines")
    foreground_counts = np.bitwise_count(glyphs.bits).sum(axis=1)
    values = {
        "inverted_count": int(glyphs.packed.is_inverted[glyphs.rows].sum()),
        "blank_count": int((foreground_counts == 0).sum()),
        "solid_count": int((foreground_counts == recipe.size**2).sum()),
    }
    yield Finding("packing", values)


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    class_sizes = np.bincount(glyphs.label_codes + 1)[1:]
    chance_agreement = (
        None if inputs.plan.lacks_labels else _detect_chance_agreement(glyphs, inputs.threads)
    )
    findings = [_summarise_dataset(glyphs, chance_agreement), *_summarise_packing(glyphs)]
    notes = glyphs.ingest_metadata.notes + glyphs.summary.notes
    findings += [Finding("ingest_note", {"note": note}) for note in notes]
    max_queries = inputs.settings["search.max_queries"]
    if max_queries and max_queries < len(glyphs):
        findings.append(Finding("query_sample", {"query_count": max_queries}))
    return Result(
        tables={
            "classes": pd.DataFrame({"label": glyphs.classes, "count": class_sizes}),
            "samples": _sample_classes(glyphs, class_sizes),
            "skipped": glyphs.labelled.skipped,
        },
        findings=findings,
        arrays={"agrees_by_chance": np.array(chance_agreement is not None)},
    )
