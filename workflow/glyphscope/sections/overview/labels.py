"""Table of each image's current and source label, part and duplicate cluster."""

import numpy as np

from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Result


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    records = glyphs.labelled.decided
    clusters = np.array(glyphs.input_copies.clusters)
    clusters[glyphs.rows] = glyphs.rows[glyphs.copies]
    table = records.drop(columns=["part", "page", "inferred_from"]).assign(
        part=records["part"], cluster=clusters, inferred_from=records["inferred_from"]
    )
    return Result({"labels": table})
