"""Galleries of confusable classes, and the flags that mark suspects in every gallery."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest

import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.parts import (
    MAX_GALLERY_COUNT,
    MAX_GALLERY_SIZE,
    Flags,
    Gallery,
    Line,
    Listing,
)
from glyphscope.sections.suspects.suspects import CONFLICT, DOUBTFUL, JUNK, WRONG_LABEL

_FLAG_TEXTS = {
    WRONG_LABEL: "label probably wrong",
    DOUBTFUL: "label possibly wrong",
    CONFLICT: "a duplicate has another label",
    JUNK: "junk",
}


def make_flags(suspects: pd.DataFrame) -> Flags:
    flagged = suspects[suspects["kind"].isin(list(_FLAG_TEXTS))]
    return Flags(dict(zip(flagged["row"].tolist(), flagged["kind"].map(_FLAG_TEXTS), strict=True)))


def make_confusable_gallery(
    title: str, class_pairs: Sequence[Sequence[str]], glyphs: Glyphs
) -> Gallery:
    """Return example pairs with an image of each class, cycling through `class_pairs`."""
    max_pair_count = MAX_GALLERY_SIZE // 2
    row_pairs = []
    for class_pair in class_pairs[:max_pair_count]:
        codes = map(glyphs.classes.index, class_pair)
        class_rows = (glyphs.rows[glyphs.label_codes == code].tolist() for code in codes)
        row_pairs.append(zip(*class_rows, strict=False))
    interleaved_pairs = filter(None, chain.from_iterable(zip_longest(*row_pairs)))
    rows = list(chain.from_iterable(islice(interleaved_pairs, max_pair_count)))
    return Gallery(title, rows, len(rows), "", is_paired=True)


def make_confusable_listing(pairs: pd.DataFrame, glyphs: Glyphs) -> Listing:
    lines = []
    for class_pair in pairs[["label", "other_label"]].head(MAX_GALLERY_COUNT).to_numpy().tolist():
        title = " and ".join(class_pair)
        gallery = make_confusable_gallery(title, [class_pair], glyphs)
        lines.append(Line([title], replace(gallery, classes=class_pair)))
    return Listing(
        "Indistinguishable classes",
        ["classes"],
        lines,
        len(pairs),
        "confusable_classes",
        previews=12,
    )
