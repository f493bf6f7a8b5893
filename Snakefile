include: "workflow/Snakefile"


rule default:
    """The same as `all`, for a run from the top of the repository."""
    default_target: True
    input:
        rules.all.input,
