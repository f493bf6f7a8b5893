"""The registry of all steps."""

from glyphscope.steps import bundling, computation, ingestion, reporting
from glyphscope.steps.step import Step

STEPS = {
    step.name: step
    for module in (ingestion, computation, reporting, bundling)
    for step in vars(module).values()
    if isinstance(step, Step)
}
STEPS_BY_KEY_TYPE = {step.key_type: step for step in STEPS.values() if step.key_type}

# The analyses that have a rule of their own in `first_paper.smk` or `second_paper.smk`.
ANALYSIS_RULES = {
    "error_curve": "tabulate_error_curve",
    "error_law": "fit_log_log",
    "distances": "measure_distances",
    "outliers": "count_outliers",
    "inpainting": "inpaint_holes",
    "classifiers": "compare_classifiers",
    "pca": "compare_pca",
    "spectrum": "tabulate_spectrum",
}


def get_analysis_rule(analysis_name: str) -> str:
    return ANALYSIS_RULES.get(analysis_name, f"{analysis_name}_tables")
