# Margulis: four classifiers, and PCA, on MNIST and notMNIST.
# The fits take longest, so their priority starts them while the search is still being compiled.


rule second_paper:
    """Make all tables and figures of the second paper."""
    input:
        study.get_paper_outputs("second"),
    localrule: True


rule tune:
    """Choose one classifier's scaling and hyperparameters, on images that no seed tests on."""
    input:
        **SEARCH_INPUTS,
        **EXCLUSION_INPUTS,
        grey=PACKED["grey"],
    output:
        tuning=TUNING,
    log:
        "logs/{name}/tune/{model}_{split}.log",
    wildcard_constraints:
        split="plain|strict|predefined",
    priority: 2
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "tune",
            config=[
                "classifiers.models.{model}",
                "classifiers.train_per_class",
                "classifiers.test_per_class",
                "classifiers.max_train",
                "classifiers.folds",
                "classifiers.scalings",
                "classifiers.max_iterations",
            ],
            user_code=jobs.hash_classifier_code,
        ),
    shell:
        RUN


rule classify:
    """Train one tuned classifier on one seed's training sample, and test it on its test sample."""
    input:
        **SEARCH_INPUTS,
        **EXCLUSION_INPUTS,
        grey=PACKED["grey"],
        tuning=TUNING,
    output:
        fit=FIT,
    log:
        "logs/{name}/classify/{model}_{split}_seed{seed}.log",
    priority: 2
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "classify",
            config=[
                "classifiers.models.{model}",
                "classifiers.train_per_class",
                "classifiers.test_per_class",
                "classifiers.max_train",
                "classifiers.max_iterations",
            ],
            user_code=jobs.hash_classifier_code,
        ),
    shell:
        RUN


rule compare_classifiers:
    """Tabulate the classifiers' test errors (Table 1), with intervals and paired tests."""
    input:
        unpack(study.make_artifact_inputs(Need.PLAIN_FITS, Need.STRICT_FITS)),
        **GLYPHS,
    output:
        classifiers=get_table_path("classifiers"),
        classifier_pairs=get_table_path("classifier_pairs"),
        tuning=get_table_path("tuning"),
        k_choice=get_table_path("k_choice"),
        result=get_result_path("classifiers"),
    log:
        "logs/{name}/compare_classifiers.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("classifiers"),
    shell:
        RUN


rule components:
    """Fit one seed's PCA, and project its training and test samples onto the components."""
    input:
        **SEARCH_INPUTS,
        **EXCLUSION_INPUTS,
        grey=PACKED["grey"],
    output:
        components=COMPONENTS,
    log:
        "logs/{name}/components/seed{seed}.log",
    priority: 2
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params("components", config=["pca.components", "pca.train", "pca.test"]),
    shell:
        RUN


rule sweep:
    """Train one classifier on each number of one seed's principal components."""
    input:
        components=COMPONENTS,
    output:
        sweep=SWEEP,
    log:
        "logs/{name}/sweep/{model}_seed{seed}.log",
    priority: 2
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "sweep",
            config=[
                "classifiers.models.{model}",
                "classifiers.folds",
                "classifiers.max_iterations",
                "pca.components",
            ],
            user_code=jobs.hash_classifier_code,
        ),
    shell:
        RUN


rule compare_pca:
    """Compare the classifiers' accuracy against the number of principal components."""
    input:
        unpack(study.make_artifact_inputs(Need.COMPONENTS, Need.SWEEPS)),
        **GLYPHS,
    output:
        components=get_table_path("components"),
        fewest_components=get_table_path("fewest_components"),
        result=get_result_path("pca"),
    log:
        "logs/{name}/compare_pca.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("pca", config=["pca.margin"]),
    shell:
        RUN


rule tabulate_spectrum:
    """Tabulate the variance of each component, and the projection of two classes."""
    input:
        unpack(study.make_artifact_inputs(Need.COMPONENTS)),
        **GLYPHS,
    output:
        spectrum=get_table_path("spectrum"),
        projection=get_table_path("projection"),
        result=get_result_path("spectrum"),
    log:
        "logs/{name}/tabulate_spectrum.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("spectrum", config=["pca.classes"]),
    shell:
        RUN


use rule _local_job as classifiers_figures with:
    """Draw the classifiers' test errors, and the choice of k."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("classifiers"),
    output:
        **study.get_figure_outputs(report, "classifiers", "classifiers", "k_choice"),
    log:
        "logs/{name}/figures/classifiers.log",
    localrule: True
    params:
        **jobs.make_figure_params("classifiers"),


use rule _local_job as pca_figures with:
    """Draw the two-class projection, and accuracy against the number of components."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("pca"),
    output:
        **study.get_figure_outputs(report, "pca", "projection", "components"),
    log:
        "logs/{name}/figures/pca.log",
    localrule: True
    params:
        **jobs.make_figure_params("pca"),
