# The exact Hamming search. Its wildcards are what each query excludes (`leave`: its `row`, or its
# `group` and duplicates), the `fraction` of the set used as prototypes, and the `seed` of that draw.


use rule _job as order with:
    """Sample the queries and sort similar ones together. Shards are slices of this order."""
    input:
        **SEARCH_INPUTS,
    output:
        order=ORDER,
    log:
        "logs/{name}/order.log",
    params:
        **jobs.make_params("order", config=["search.max_queries"]),


rule shard:
    """Find the k nearest prototypes of one slice of the queries."""
    input:
        unpack(study.get_exclusion_inputs),
        **SEARCH_INPUTS,
        order=ORDER,
    output:
        neighbors=temp(SHARD),
    log:
        "logs/{name}/shard/{leave}_{fraction}_seed{seed}_{shard}of{shards}.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params("shard", config=["k"]),
    shell:
        RUN


rule merge:
    """Merge the shards of one fraction and seed into one neighbor list."""
    input:
        shards=study.get_shard_files,
    output:
        neighbors=NEIGHBORS,
    log:
        "logs/{name}/merge/{leave}_{fraction}_seed{seed}.log",
    group:
        jobs.get_group
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        # The shards are deleted, so a change to their code must be tracked here.
        **jobs.make_params("merge", config=["k"], code=["shard"]),
    shell:
        RUN


use rule _job as curve_points with:
    """Measure the 1-NN error at about three prototype counts per decade, reusing the full lists."""
    input:
        **SEARCH_INPUTS,
        **EXCLUSION_INPUTS,
        order=ORDER,
        neighbors=PLAIN_NEIGHBORS,
    output:
        points=CURVE_POINTS,
    log:
        "logs/{name}/curve_points/{leave}_seed{seed}.log",
    params:
        **jobs.make_params("curve_points"),
