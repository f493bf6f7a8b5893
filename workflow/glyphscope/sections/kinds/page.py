from collections.abc import Iterator

import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.formatting import format_count, format_percent
from glyphscope.report.parts import (
    Gallery,
    Item,
    Line,
    Listing,
    Part,
    Problem,
    Queue,
    Score,
    build_junk_problem,
    build_pair_gallery,
)
from glyphscope.sections.kinds.kinds import JUNK
from glyphscope.sections.recognisers.confusions import PREDICTION_NOTE_TEMPLATE
from glyphscope.sections.result import Result, select_findings

_MAX_QUEUE_LENGTH = 3000


def describe_clustering(
    image_count: int,
    uncovered_fraction: float | None,
    cluster_count: int,
    junk_count: int,
    duplicate_count: int,
) -> str:
    """`uncovered_fraction` is None for an unlabelled dataset without a reference."""
    if uncovered_fraction is None:
        text = f"{format_count(image_count, 'image has', 'images have')} no label."
    else:
        text = (
            f"{format_count(image_count, 'image is', 'images are')} out of distribution "
            f"({format_percent(uncovered_fraction, 2)}, where 1% is expected)."
        )
    if cluster_count:
        text += f" They form {format_count(cluster_count, 'cluster')}, each named as a kind."
    if junk_count:
        text += f" {format_count(junk_count, 'image is', 'images are')} junk."
    if duplicate_count:
        subject = format_count(duplicate_count, "image is a duplicate", "images are duplicates")
        text += f" {subject} of reference images."
    return text


def describe_cluster(name: str, image_count: int, predicted: str, predicted_fraction: float) -> str:
    return (
        f"{name.capitalize()} has {image_count:,} images, and shape reads "
        f"{predicted_fraction:.0%} of them as “{predicted}”."
    )


def _generate_junk_parts(members: pd.DataFrame, image_count: int) -> Iterator[Part]:
    if len(junk := members[members["kind"] == JUNK]):
        yield build_junk_problem(junk, len(junk), len(junk) / image_count, "kind_images")
        items = [Item(row, "") for row in junk["row"].head(_MAX_QUEUE_LENGTH)]
        yield Queue(
            "Junk",
            "Select all and drop them, unless they are intended.",
            len(junk),
            "kind_images",
            items,
        )


def parts(result: Result, glyphs: Glyphs) -> Iterator[Part]:
    members = result.tables["kind_images"]
    duplicates = result.tables["reference_copies"]
    if result.arrays["is_compared"]:
        [clustering] = select_findings(result, "clustering")
        fraction = clustering.values["uncovered_fraction"]
        detail = f"{format_percent(fraction, 2)} of the images, where 1% is expected"
        yield Score(
            "Out of distribution", f"{len(members):,}", detail, values={"count": len(members)}
        )
    junk_count = (members["kind"] == JUNK).sum()
    yield Score(
        "Junk",
        f"{junk_count:,}",
        "blank, solid or noise",
        "junk images",
        values={"count": junk_count},
    )
    yield from _generate_junk_parts(members, len(glyphs))
    if len(duplicates):
        rows = duplicates["row"].to_numpy(), -1 - duplicates["other_row"].to_numpy()
        subject = format_count(len(duplicates), "image is a duplicate", "images are duplicates")
        yield Problem(
            f"{subject} of reference images",
            "That is data leakage, so the error is measured without them.",
            "Keep them out of any test set; reference_copies.csv names them.",
            len(duplicates) / len(glyphs),
            build_pair_gallery(
                "Field images, each before its duplicate in the reference",
                *rows,
                "reference_copies",
            ),
            id="reference_copies",
            values={"count": len(duplicates)},
        )
    lines = []
    for cluster in result.tables["kinds"].itertuples():
        cluster_members = members[members["kind"] == cluster.kind].sample(frac=1, random_state=0)
        gallery = Gallery.from_table(
            cluster.kind.capitalize(),
            cluster_members,
            "kind_images",
            PREDICTION_NOTE_TEMPLATE if cluster.predicted else "",
        )
        lines.append(Line([cluster.kind, f"{cluster.images:,}"], gallery, cluster.images))
    yield Listing("Clusters", ["kind", "images"], lines, len(lines), "kinds", previews=12)
