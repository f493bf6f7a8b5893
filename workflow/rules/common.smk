# Templates for `use rule`: the directives that all jobs share.


rule _local_job:
    """Template of a job on the submitting host. `use rule` resets `localrule`, so each sets it."""
    log:
        "logs/job.log",
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    shell:
        RUN


rule _job:
    """Template of a job that a cluster runs; a small data set's jobs form one group."""
    log:
        "logs/{name}/job.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    shell:
        RUN
