import numpy as np
import pandas as pd

from glyphscope.sections.inputs import Inputs
from glyphscope.sections.result import Result


def run(inputs: Inputs) -> Result:
    glyphs, queries = inputs.glyphs, inputs.glyphs.queries
    images = pd.DataFrame(
        {
            "label": glyphs.names(queries),
            "ink": np.bitwise_count(glyphs.bits[queries]).sum(axis=1) / glyphs.size**2,
            "error": inputs.neighbors(strict=True).error,
        }
    )
    heavy = (images["ink"] > inputs.settings["ink.heavy"]).sum()
    table = images.groupby("label", as_index=False).mean()
    return Result({"coverage": table}, [f"Images with heavy ink: {heavy:,}."])
