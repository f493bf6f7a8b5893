# Both papers' figures and tables, ready to publish. The default target does not include them.

bundle = BundleJob(study)


use rule _local_job as paper_bundle with:
    """Write both papers' figures and tables under their own numbers, with a LaTeX document."""
    input:
        unpack(bundle.get_inputs),
        claims="results/claims.csv",
    output:
        **bundle.outputs,
    log:
        "logs/paper_bundle.log",
    localrule: True
    params:
        **jobs.make_params(
            "paper_bundle",
            config=bundle.config_keys,
            settings={
                "presets": study.get_presets(labelled_only=True),
                "names_by_analysis": bundle.names_by_analysis,
                "text_digest": bundle.hash_text_files,
            },
            context=bundle.context,
            code=bundle.code_files,
        ),
