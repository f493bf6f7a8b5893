# A recogniser is trained in one job per training set, seed and fold, so that a slow one spreads over
# a cluster and resumes. The built-in one trains all folds of a small data set in a single job.


use rule _job as features with:
    """Extract the shape features of every image."""
    input:
        **GLYPHS,
    output:
        features=FEATURES,
    log:
        "logs/{name}/features.log",
    params:
        **jobs.make_params("features"),


use rule _job as train with:
    """Train a recogniser on the other folds, and predict the held-out one."""
    input:
        unpack(study.get_training_inputs),
        **GLYPHS,
    output:
        predictions=PREDICTIONS,
    log:
        "logs/{name}/train/{recogniser}_{training}_seed{seed}_{fold}.log",
    conda:
        lambda wildcards: study.recognisers.get_environment(wildcards, ENVS_DIRECTORY)
    params:
        **jobs.make_params(
            "train",
            settings={"recognisers": study.recognisers.get_settings},
            code=study.recognisers.get_code_files,
            user_code=study.recognisers.hash_user_code,
        ),


use rule _job as label_issues with:
    """Estimate the probability that each label is wrong, and detect systematic errors."""
    input:
        unpack(study.make_artifact_inputs(Need.PREDICTIONS)),
        **GLYPHS,
        features=FEATURES,
    output:
        label_issues=LABEL_ISSUES,
    log:
        "logs/{name}/label_issues.log",
    params:
        **jobs.make_params("label_issues", context=study.get_plan_context),
