# Read each data set into a cache of images, bits and labels.


use rule _local_job as download with:
    """Download the files of a preset, and verify their checksums."""
    output:
        receipt=temp(f"{CACHE}/downloaded.json"),
    log:
        "logs/{name}/download.log",
    localrule: True
    params:
        **jobs.make_params(
            "download",
            settings={"files": jobs.bind_sources(Sources.get_download_files)},
            context=jobs.bind_sources(Sources.get_download_context),
        ),


checkpoint ingest:
    """Decode every image of the source once, which fixes the image count."""
    input:
        receipt=lambda w: rules.download.output if study.sources[w.name].preset.files else [],
        marker=lambda w: list(filter(Path.exists, [study.sources[w.name].missing_cache_marker])),
    output:
        **INGESTED,
        images=GLYPHS["images"],
    log:
        "logs/{name}/ingest.log",
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "ingest",
            settings={"source": jobs.bind_sources(Sources.get_ingest_settings)},
            context=jobs.bind_sources(Sources.get_input_paths),
            watch=["images"],
        ),
    shell:
        RUN


rule pack:
    """Normalise the images and pack them to bits. A field set uses its reference's parameters."""
    input:
        images=rules.ingest.output.images,
        ingest_metadata=INGESTED["ingest_metadata"],
        like=study.make_reference_file_input(PACKED["recipe"]),
    output:
        **PACKED,
    log:
        "logs/{name}/pack.log",
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "pack", settings={"dataset": jobs.bind_sources(Sources.get_pack_settings)}
        ),
    shell:
        RUN


use rule _job as copies_stage with:
    """Run one shard of one stage of near-duplicate detection. Only a large data set needs it."""
    input:
        **PACKED,
        shards=study.get_earlier_stage_files,
    output:
        arrays=temp(COPIES_SHARD),
    log:
        "logs/{name}/copies_stage/{stage}_{shard}of{shards}.log",
    params:
        **jobs.make_params("copies_stage"),


checkpoint copies:
    """Detect near-duplicates, or merge their shards. A corrected label does not rerun it."""
    input:
        **PACKED,
        shards=study.get_duplicate_shard_files,
    output:
        **COPIES,
        copied=DUPLICATE_FLAGS,
    log:
        "logs/{name}/copies.log",
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        # The shards are deleted, so a change to their code must be tracked here.
        **jobs.make_params("copies", code=["copies_stage"]),
    shell:
        RUN


checkpoint label:
    """Resolve labels, groups and corrections, which fixes the data set's size and classes."""
    input:
        **INGESTED,
        **{name: PACKED[name] for name in ("fingerprints", "recipe", "bits", "boxes")},
        images=rules.ingest.output.images,
        reference_summary=study.make_reference_file_input(LABELLED["summary"]),
    output:
        **LABELLED,
    log:
        "logs/{name}/label.log",
    conda:
        ENVIRONMENT
    threads: jobs.get_threads
    resources:
        **jobs.resources,
    params:
        **jobs.make_params(
            "label",
            settings={"dataset": jobs.bind_sources(Sources.get_label_settings)},
            context=jobs.bind_sources(Sources.get_input_paths),
            watch=["labels", "groups", "corrections"],
        ),
    shell:
        RUN
