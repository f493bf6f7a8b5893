"""The explained variance ratios, and two classes projected on the first two components."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from glyphscope.papers.pca import PcaProjection
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Result

_MAX_COMPONENT_COUNT = 30


def tabulate_spectrum(variances_by_seed: Sequence[np.ndarray]) -> pd.DataFrame:
    """Return each component's explained variance ratio, pooled over the seeds."""
    component_count = min(_MAX_COMPONENT_COUNT, *map(len, variances_by_seed))
    total_variance = sum(variances.sum() for variances in variances_by_seed)
    pooled = np.sum([variances[:component_count] for variances in variances_by_seed], axis=0)
    variance_ratios = pooled / total_variance
    return pd.DataFrame(
        {
            "component": np.arange(len(variance_ratios)) + 1,
            "share": variance_ratios,
            "cumulative": variance_ratios.cumsum(),
        }
    )


def run(inputs: Inputs) -> Result:
    projections: list[PcaProjection] = [item for _, item in inputs.iter_artifacts(Need.COMPONENTS)]
    scores = projections[0]
    labels = inputs.glyphs.names(scores.train_rows)
    first, second = scores.train[:, :2].T
    table = pd.DataFrame(
        {"pattern": scores.train_rows, "label": labels, "first": first, "second": second}
    )
    # `pca.classes` defaults to the paper's 1 and 2. If either is absent, use the first two classes.
    present_classes = list(dict.fromkeys(labels))
    requested_classes = inputs.settings["pca.classes"] or ["1", "2"]
    plotted_classes = (
        requested_classes if set(requested_classes) <= set(present_classes) else present_classes[:2]
    )
    return Result(
        {
            "spectrum": tabulate_spectrum([projection.variances for projection in projections]),
            "projection": table[table["label"].isin(plotted_classes)],
        }
    )
