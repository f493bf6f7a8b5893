from collections.abc import Iterator

import numpy as np

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_percent
from glyphscope.report.parts import (
    MAX_GALLERY_COUNT,
    MAX_GALLERY_SIZE,
    Action,
    Gallery,
    Item,
    Line,
    Listing,
    Part,
    Problem,
    Queue,
    Score,
    build_pair_gallery,
)
from glyphscope.sections.result import Result, select_findings

_QUEUE_TITLE = "Copies"
_MAX_QUEUE_LENGTH = 3000
_QUEUE_INSTRUCTIONS = (
    "Each is shown beside its original. An export deletes only images that were saved "
    "again, and keeps near duplicates on one side of the split. Drop an image here to remove it "
    "from the study and the export."
)
_EXPORT_INSTRUCTIONS = (
    "Export the set, which deletes only images that were saved again and keeps near duplicates on "
    "one side of the split."
)


def describe_no_duplicates() -> str:
    return "No image was found to be a duplicate of another."


def describe_duplicates(duplicate_count: int, exact_count: int, image_count: int) -> str:
    return (
        f"{format_count(duplicate_count, 'image is a duplicate', 'images are duplicates')} "
        f"({format_percent(duplicate_count / image_count, 2)} of the set): {exact_count:,} exact "
        f"and {duplicate_count - exact_count:,} near duplicates, which are re-encoded, resized, "
        "shifted, rotated, sheared or zoomed."
    )


def describe_clusters(cluster_count: int, max_cluster_size: int) -> str:
    clusters = format_count(cluster_count, "cluster")
    return (
        f"With their originals they form {clusters}; the largest has {max_cluster_size:,} images."
    )


def _make_cluster_listing(glyphs: Glyphs) -> Listing:
    sizes = np.bincount(glyphs.copies)
    largest = np.argsort(-sizes, kind="stable")[: min((sizes > 1).sum(), MAX_GALLERY_COUNT)]
    members = np.flatnonzero(np.isin(glyphs.copies, largest))
    lines = []
    for representative in largest:
        rows = glyphs.rows[members[glyphs.copies[members] == representative]]
        name = glyphs.ids[representative]
        gallery = Gallery(
            f"Duplicates of {name}", rows[:MAX_GALLERY_SIZE].tolist(), len(rows), "labels"
        )
        lines.append(Line([name, f"{len(rows):,}"], gallery))
    return Listing(
        "Clusters of duplicates", ["first image", "images"], lines, (sizes > 1).sum(), "labels"
    )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    duplicate_indices = np.flatnonzero(glyphs.copies != np.arange(len(glyphs)))
    fraction = len(duplicate_indices) / len(glyphs)
    yield Score(
        "Duplicates",
        f"{len(duplicate_indices):,}",
        f"{format_percent(fraction, 2)} of the images" if fraction else "",
        "duplicates",
        values={"count": len(duplicate_indices)},
    )
    if not len(duplicate_indices):
        return
    rows = glyphs.rows[duplicate_indices]
    original_rows = glyphs.rows[glyphs.copies[duplicate_indices]]
    [clusters] = select_findings(result, "clusters")
    is_unexported = glyphs.summary.keeps_unlabelled
    order = np.random.default_rng(0).permutation(len(rows))
    yield Problem(
        format_count(
            len(duplicate_indices),
            "image is a duplicate of another",
            "images are duplicates of others",
        ),
        "Duplicates on both sides of a split cause data leakage. "
        + describe_clusters(**clusters.values),
        "Drop them in the review." if is_unexported else _EXPORT_INSTRUCTIONS,
        fraction / 2,
        build_pair_gallery(
            "Duplicates, each before its original", rows[order], original_rows[order], "duplicates"
        ),
        _QUEUE_TITLE,
        Action.CORRECT if is_unexported else Action.EXPORT,
        id="copies",
        values={"count": len(duplicate_indices)},
    )
    yield _make_cluster_listing(glyphs)
    is_exact = glyphs.identical[duplicate_indices] == glyphs.copies[duplicate_indices]
    unreviewed = np.flatnonzero(glyphs.labelled.decided["correction"].to_numpy()[rows] == "")
    items = [
        Item(
            int(rows[index]),
            "An exact duplicate" if is_exact[index] else "A near duplicate",
            twin=int(original_rows[index]),
        )
        for index in unreviewed[:_MAX_QUEUE_LENGTH]
    ]
    yield Queue(_QUEUE_TITLE, _QUEUE_INSTRUCTIONS, len(unreviewed), "duplicates", items)
