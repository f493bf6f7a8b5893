"""The strict 1-NN error: overall, by class, by class pair and by group."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.search.results import MISSING, Neighbors
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import estimate_proportion

_MAX_CLASS_PAIRS = 6
_EXAMPLES_PER_CLASS_PAIR = 5


def tabulate_nearest_class_errors(glyphs: Glyphs, neighbors: Neighbors) -> pd.DataFrame:
    queries = pd.DataFrame({"error": neighbors.error, "unit": glyphs.units[glyphs.queries]})
    rows = [
        (
            glyphs.classes[label],
            len(class_rows),
            *estimate_proportion(class_rows["error"].to_numpy(), class_rows["unit"].factorize()[0]),
        )
        for label, class_rows in queries.groupby(glyphs.label_codes[glyphs.queries])
    ]
    return pd.DataFrame(rows, columns=["label", "count", "error", "low", "high"])


def tabulate_class_pairs(glyphs: Glyphs, neighbors: Neighbors) -> pd.DataFrame:
    """Return a row for each ordered pair of classes, by descending overlap.

    `closest` is the fraction of the class whose nearest incorrect neighbor is in the other class,
    `overlap` the fraction misclassified as it, and `distance` the mean distance to those neighbors.
    """
    has_neighbor = neighbors.incorrect_index != MISSING
    labels = glyphs.label_codes[glyphs.queries]
    queries = pd.DataFrame(
        {
            "label": labels[has_neighbor],
            "other_label": glyphs.label_codes[neighbors.incorrect_index[has_neighbor]],
            "closest": 1.0,
            "overlap": neighbors.error[has_neighbor],
            "distance": neighbors.incorrect_distance[has_neighbor].astype(float),
        }
    )
    pairs = queries.groupby(["label", "other_label"], as_index=False).sum()
    pairs["distance"] /= pairs["closest"]
    pairs[["closest", "overlap"]] /= np.bincount(labels)[pairs["label"], None]
    return pairs.sort_values(["overlap", "closest"], ascending=False, kind="stable")


def find_closest_pairs(glyphs: Glyphs, neighbors: Neighbors, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return the closest image pairs of the class pairs with the largest overlap in `pairs`."""
    endpoints = np.sort(pairs[["label", "other_label"]].to_numpy(), axis=1)
    symmetric_totals = pairs.groupby([endpoints[:, 0], endpoints[:, 1]])[
        ["overlap", "closest"]
    ].sum()
    labels = glyphs.label_codes[glyphs.queries]
    has_neighbor = neighbors.incorrect_index != MISSING
    incorrect_classes = np.where(
        has_neighbor, glyphs.label_codes[np.where(has_neighbor, neighbors.incorrect_index, 0)], -1
    )
    tables = [pd.DataFrame(columns=["pattern", "other_pattern", "distance"], dtype=int)]
    for first_class, second_class in symmetric_totals.nlargest(
        _MAX_CLASS_PAIRS, ["overlap", "closest"]
    ).index:
        queries = np.flatnonzero(
            (np.minimum(labels, incorrect_classes) == first_class)
            & (np.maximum(labels, incorrect_classes) == second_class)
        )
        endpoints = np.array([glyphs.queries[queries], neighbors.incorrect_index[queries]])
        left, right = np.where(labels[queries] == first_class, endpoints, endpoints[::-1])
        table = pd.DataFrame(
            {
                "pattern": left,
                "other_pattern": right,
                "distance": neighbors.incorrect_distance[queries],
            }
        )
        table = table.sort_values("distance", kind="stable")
        table = table.drop_duplicates("pattern").drop_duplicates("other_pattern")
        tables.append(table.head(_EXAMPLES_PER_CLASS_PAIR))
    return pd.concat(tables)


def tabulate_group_errors(groups: np.ndarray, plain: Neighbors, strict: Neighbors) -> pd.DataFrame:
    """Return the groups by descending error. `groups` has each query's group name, or ""."""
    queries = pd.DataFrame({"group": groups, "error": strict.error, "error_plain": plain.error})
    by_group = queries[queries["group"] != ""].groupby("group")
    table = by_group.mean().assign(count=by_group.size()).reset_index()
    return table.sort_values("error", ascending=False, kind="stable")


def _generate_findings(
    glyphs: Glyphs, neighbors: Neighbors, pairs: pd.DataFrame
) -> Iterator[Finding]:
    error = list(map(float, estimate_proportion(neighbors.error, glyphs.bins)))
    yield Finding("strict_error", {"error": error, "group_count": glyphs.summary.groups})
    for pair in pairs.head(1).itertuples():
        values = {"label": pair.label, "other_label": pair.other_label, "overlap": pair.overlap}
        yield Finding("largest_overlap", values) if pair.overlap else Finding("no_overlap")


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    strict = inputs.neighbors(strict=True)
    pairs = tabulate_class_pairs(glyphs, strict)
    closest = find_closest_pairs(glyphs, strict, pairs)
    for prefix in "", "other_":
        pairs[f"{prefix}label"] = np.array(glyphs.classes, object)[pairs[f"{prefix}label"]]
        closest[f"{prefix}label"] = glyphs.names(closest[f"{prefix}pattern"].to_numpy())
    groups = np.full(len(glyphs), "")
    if glyphs.summary.groups and glyphs.groups is not None:
        groups = glyphs.groups
    tables = {
        "class_errors": tabulate_nearest_class_errors(glyphs, strict),
        "class_pairs": pairs,
        "closest_pairs": closest,
        "group_errors": tabulate_group_errors(groups[glyphs.queries], inputs.neighbors(), strict),
    }
    return Result(tables, list(_generate_findings(glyphs, strict, pairs)))
