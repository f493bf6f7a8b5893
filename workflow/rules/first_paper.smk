# Uchida et al.: the distribution of a large set of digits, by leave-one-out nearest neighbors.


rule first_paper:
    """Make all tables and figures of the first paper."""
    input:
        study.get_paper_outputs("first"),
    localrule: True


rule tabulate_error_curve:
    """Tabulate the leave-one-out 1-NN error for each fraction and seed."""
    input:
        unpack(
            study.make_artifact_inputs(
                Need.PLAIN_CURVE, Need.STRICT_CURVE, Need.PLAIN_RUNS, Need.STRICT_RUNS
            )
        ),
        **GLYPHS,
    output:
        error_curve=get_table_path("error_curve"),
        result=get_result_path("error_curve"),
    log:
        "logs/{name}/tabulate_error_curve.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("error_curve", config=["fractions", "seeds"]),
    shell:
        RUN


rule fit_log_log:
    """Fit a power law, and one with a floor, to the error against the number of prototypes."""
    input:
        unpack(study.make_artifact_inputs(Need.PLAIN_CURVE, Need.PLAIN_RUNS)),
        **GLYPHS,
        plain_lists=jobs.get_plain_list_files,
    output:
        error_fit=get_table_path("error_fit"),
        error_law=get_table_path("error_law"),
        result=get_result_path("error_law"),
    log:
        "logs/{name}/fit_log_log.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("error_law", config=["fractions"]),
    shell:
        RUN


rule measure_distances:
    """Compare the distances to the nearest correct and the nearest incorrect prototype."""
    input:
        unpack(study.make_artifact_inputs(Need.PLAIN_RUNS)),
        **GLYPHS,
        plain_lists=jobs.get_plain_list_files,
    output:
        distances=get_table_path("distances"),
        distance_points=get_table_path("distance_points"),
        neighbours=get_table_path("neighbours"),
        twenty_nearest=get_table_path("twenty_nearest"),
        result=get_result_path("distances"),
    log:
        "logs/{name}/measure_distances.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("distances", config=["fractions", "seeds"]),
    shell:
        RUN


rule count_outliers:
    """Count the patterns whose k nearest neighbors all have other labels: the outlier table."""
    input:
        unpack(study.make_artifact_inputs(Need.PLAIN_RUNS)),
        **GLYPHS,
        plain_lists=jobs.get_plain_list_files,
    output:
        outlier_counts=get_table_path("outlier_counts"),
        outlier_table=get_table_path("outlier_table"),
        outliers=get_table_path("outliers"),
        result=get_result_path("outliers"),
    log:
        "logs/{name}/count_outliers.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params("outliers", config=["seeds"]),
    shell:
        RUN


rule inpaint_holes:
    """Fill a square hole from the nearest neighbors of the remaining pixels."""
    input:
        unpack(study.make_artifact_inputs()),
        **GLYPHS,
    output:
        inpainting=get_table_path("inpainting"),
        result=get_result_path("inpainting"),
    log:
        "logs/{name}/inpaint_holes.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_analysis_params(
            "inpainting", config=["inpainting.hole", "inpainting.samples", "fractions", "seeds"]
        ),
    shell:
        RUN


use rule _local_job as error_law_figures with:
    """Draw Fig. 2: the error against the number of prototypes, on log-log axes."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("error_law"),
    output:
        **study.get_figure_outputs(report, "error_law", "error_curve"),
    log:
        "logs/{name}/figures/error_law.log",
    localrule: True
    params:
        **jobs.make_figure_params("error_law"),


use rule _local_job as distances_figures with:
    """Draw Figs. 3 to 5: correct against incorrect distance, and example neighbors."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("distances"),
    output:
        **study.get_figure_outputs(report, "distances", "distances", "neighbours", "twenty_nearest"),
    log:
        "logs/{name}/figures/distances.log",
    localrule: True
    params:
        **jobs.make_figure_params("distances"),


use rule _local_job as outliers_figures with:
    """Draw Figs. 6 and 7: the outlier counts, and the outliers themselves."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("outliers"),
    output:
        **study.get_figure_outputs(report, "outliers", "outlier_counts", "outlier_gallery"),
    log:
        "logs/{name}/figures/outliers.log",
    localrule: True
    params:
        **jobs.make_figure_params("outliers"),


use rule _local_job as inpainting_figures with:
    """Draw Fig. 8: in-painted examples, and their pixel error."""
    input:
        **GLYPHS,
        **study.get_figure_inputs("inpainting"),
    output:
        **study.get_figure_outputs(report, "inpainting", "inpainting", "inpainting_scores"),
    log:
        "logs/{name}/figures/inpainting.log",
    localrule: True
    params:
        **jobs.make_figure_params("inpainting"),
