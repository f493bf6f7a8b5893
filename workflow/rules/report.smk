# The verdicts and the report page, over all data sets.


use rule _local_job as claims with:
    """Judge each claim of the two papers against this study's estimates."""
    input:
        **study.get_result_files(claims_only=True),
    output:
        claims=report("results/claims.csv", str(CLAIMS_CAPTION), category="Claims"),
    log:
        "logs/claims.log",
    localrule: True
    params:
        **jobs.make_params("claims", settings={"presets": study.get_presets(labelled_only=True)}),


use rule _local_job as page with:
    """Write the report page. It lists every job's cost, so it waits for all tables."""
    input:
        **study.get_result_files(),
        **study.get_table_files(study.sections),
        **study.get_png_files(study.sections),
        claims=study.claim_files,
    output:
        page="results/report.html",
        findings="results/findings.txt",
        summary="results/summary.json",
    log:
        "logs/page.log",
    localrule: True
    params:
        **jobs.make_params(
            "page",
            settings=study.get_page_settings(),
            context={
                "logs": "logs",
                "state_path": LAST_RUN,
                "options": lifecycle.get_command_options(workflow, DEFAULT_CONFIG),
            },
            code=[section.page_file for section in study.sections],
        ),
