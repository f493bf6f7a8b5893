"""Cluster the uncovered images, so that a new class, a new style or junk forms one cluster."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from glyphscope.dataset.field import FieldDataset
from glyphscope.errors import NotPossible
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.sections.transfer.transfer import predict_class_names
from glyphscope.shift import Coverage
from glyphscope.shift.selection import UNCLUSTERED, cluster_features

JUNK = "junk"
UNCLUSTERED_KIND = "scattered"
_MAX_NAMED_CLUSTERS = 3


def _cluster_images(inputs: Inputs, coverage: Coverage) -> pd.DataFrame:
    """Return a row for each uncovered image, ordered by cluster size and then by typicality."""
    field = inputs.field
    query_indices = np.flatnonzero(~coverage.is_covered | (field.reference is None))
    images = field.query_rows[query_indices]
    is_junk = coverage.is_junk[query_indices]
    clusters = np.full(len(images), UNCLUSTERED)
    similarity = np.zeros(len(images))
    clusters[~is_junk], similarity[~is_junk] = cluster_features(
        inputs.get_artifact(Need.FIELD_SHAPES).features[images[~is_junk]]
    )
    names = np.select(
        [is_junk, clusters == UNCLUSTERED],
        [JUNK, UNCLUSTERED_KIND],
        np.char.add("kind ", (clusters + 1).astype(str)),
    )
    distances = np.where(np.isfinite(coverage.distance), coverage.distance, np.nan)
    table = field.target.labelled.patterns.iloc[images][["row", "id", "label"]].assign(
        kind=names,
        predicted=predict_class_names(inputs)[query_indices],
        distance=distances[query_indices].astype(float).round(4),
        pattern=images,
    )
    return table.iloc[np.lexsort((-similarity, clusters, ~is_junk, clusters == UNCLUSTERED))]


def _summarise_clusters(members: pd.DataFrame, image_count: int) -> pd.DataFrame:
    rows = []
    for name, cluster in members.groupby("kind", sort=False):
        fractions = cluster["predicted"].value_counts(normalize=True)
        size = len(cluster)
        rows.append((name, size, size / image_count, fractions.index[0], fractions.iloc[0]))
    return pd.DataFrame(rows, columns=["kind", "images", "share", "predicted", "share_predicted"])


def _tabulate_reference_duplicates(field: FieldDataset, coverage: Coverage) -> pd.DataFrame:
    columns = ["row", "id", "label"]
    query_indices = np.flatnonzero(coverage.duplicate_index >= 0)
    field_rows = field.target.labelled.patterns.iloc[field.query_rows[query_indices]][columns]
    reference_rows = field.datasets[0].labelled.patterns.iloc[
        coverage.duplicate_index[query_indices]
    ]
    return field_rows.assign(**{f"other_{key}": reference_rows[key].to_numpy() for key in columns})


def _generate_findings(
    field: FieldDataset, summary: pd.DataFrame, duplicate_count: int
) -> Iterator[Finding]:
    clusters = summary[~summary["kind"].isin([JUNK, UNCLUSTERED_KIND])]
    image_count = int(summary["images"].sum())
    values = {
        "image_count": image_count,
        "uncovered_fraction": None if field.reference is None else image_count / len(field.target),
        "cluster_count": len(clusters),
        "junk_count": int(summary["images"][summary["kind"] == JUNK].sum()),
        "duplicate_count": duplicate_count,
    }
    yield Finding("clustering", values)
    if field.reference is None:
        return
    for row in clusters.head(_MAX_NAMED_CLUSTERS).itertuples():
        yield Finding(
            "cluster",
            {
                "name": row.kind,
                "image_count": row.images,
                "predicted": row.predicted,
                "predicted_fraction": row.share_predicted,
            },
        )


def run(inputs: Inputs) -> Result:
    field = inputs.field
    if not len(field.query_rows):
        raise NotPossible("every image has a label now")
    coverage: Coverage = inputs.get_artifact(Need.COVERAGE)
    members = _cluster_images(inputs, coverage)
    duplicates = _tabulate_reference_duplicates(field, coverage)
    summary = _summarise_clusters(members, len(field.query_rows))
    return Result(
        {"kinds": summary, "kind_images": members, "reference_copies": duplicates},
        list(_generate_findings(field, summary, len(duplicates))),
        arrays={"is_compared": np.array(field.reference is not None)},
    )
