"""Table of the duplicate pairs within a dataset."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result


def _tabulate_pairs(glyphs: Glyphs) -> pd.DataFrame:
    """Return a row for each pair of an image and an earlier image that it duplicates."""
    pairs = glyphs.copy_pairs[["pattern", "other_pattern"]].to_numpy()
    later = pairs.max(axis=1)
    earlier = pairs.min(axis=1)
    records = glyphs.labelled.patterns
    labels = glyphs.label_codes[[later, earlier]]
    parts = records["part"].cat.codes.to_numpy()
    table = pd.DataFrame(
        {
            "pattern": later,
            "other_pattern": earlier,
            "kind": np.where(glyphs.identical[later] == glyphs.identical[earlier], "exact", "near"),
            "distance": np.bitwise_count(glyphs.bits[later] ^ glyphs.bits[earlier]).sum(axis=1),
            "across_parts": parts[later] != parts[earlier],
            "conflicting": (labels[0] != labels[1]) & (labels >= 0).all(axis=0),
        }
    )
    for prefix, patterns in ("", later), ("other_", earlier):
        for column in "id", "label", "part":
            table[prefix + column] = records[column].array[patterns]
    table["resaved"] = glyphs.resaved[later] == glyphs.resaved[earlier]
    return table.sort_values(["kind", "pattern", "other_pattern"])


def _generate_findings(glyphs: Glyphs) -> Iterator[Finding]:
    indices = np.arange(len(glyphs))
    duplicate_count = int((glyphs.copies != indices).sum())
    if not duplicate_count:
        yield Finding("no_duplicates")
        return
    values = {
        "duplicate_count": duplicate_count,
        "exact_count": int((glyphs.identical != indices).sum()),
        "image_count": len(glyphs),
    }
    yield Finding("duplicates", values)
    sizes = np.bincount(glyphs.copies)
    values = {"cluster_count": int((sizes > 1).sum()), "max_cluster_size": int(sizes.max())}
    yield Finding("clusters", values)


def run(inputs: Inputs) -> Result:
    return Result(
        {"duplicates": _tabulate_pairs(inputs.glyphs)}, list(_generate_findings(inputs.glyphs))
    )
