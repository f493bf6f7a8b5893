"""The tuned polynomial SVM on a dataset's predefined training and test parts."""

import pandas as pd

from glyphscope.model_selection.class_samples import make_predefined_split
from glyphscope.papers.classifiers import fit_predict_large_polynomial_svm
from glyphscope.papers.experiments import TuningResult, fit_predict_grid, get_pixel_sample
from glyphscope.sections.inputs import Inputs
from glyphscope.sections.needs import Need
from glyphscope.sections.result import Finding, Result
from glyphscope.stats.intervals import estimate_proportion


def run(inputs: Inputs) -> Result:
    glyphs = inputs.glyphs
    split = make_predefined_split(glyphs)
    tuning: TuningResult = inputs.get_artifact(Need.TUNED_SVM)
    train = get_pixel_sample(glyphs, split.train)
    test = get_pixel_sample(glyphs, split.test)
    predictions, [converged] = fit_predict_grid(
        fit_predict_large_polynomial_svm,
        [tuning["hyperparameters"]["values"]],
        tuning["hyperparameters"]["scaling"],
        train,
        test.inputs,
        inputs.settings["classifiers.max_iterations"],
    )
    error = estimate_proportion(predictions[0] != test.labels, glyphs.units[split.test])
    row = {"error": error.value, "low": error.low, "high": error.high}
    sizes = {"train": len(train.labels), "test": len(test.labels), "converged": bool(converged)}
    values = {
        "train_count": len(train.labels),
        "error": list(map(float, error)),
        "has_converged": bool(converged),
    }
    finding = Finding("full_dataset_error", values)
    return Result({"whole_set": pd.DataFrame([row | sizes])}, [finding], {"whole_set": error})
