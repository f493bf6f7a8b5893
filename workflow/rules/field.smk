# Dataset shift: recognisers trained on a reference predict a field set. The unlabelled images of a
# single data set use the same rules, with its labelled images as the training set.


use rule _job as field_features with:
    """Extract the shape features of a field set, on its reference's axes."""
    input:
        unpack(study.make_reference_inputs(features=FEATURES)),
        **GLYPHS,
    output:
        features=FIELD_FEATURES,
    log:
        "logs/{name}/field/features.log",
    params:
        **jobs.make_params("field_features"),


use rule _job as field_shard with:
    """Find the nearest training images of one slice of the field set, by pixels or by shape."""
    input:
        unpack(study.make_reference_inputs()),
        **GLYPHS,
        features=lambda w: [FIELD_FEATURES.format(name=w.name)] if w.by == "shapes" else [],
    output:
        neighbors=temp(FIELD_SHARD),
    log:
        "logs/{name}/field/shard/{by}_{shard}of{shards}.log",
    params:
        **jobs.make_params("field_shard"),


use rule _job as field_merge with:
    """Merge the shards of a field set's search into one neighbor list."""
    input:
        shards=study.get_field_shard_files,
    output:
        neighbors=FIELD_NEIGHBORS,
    log:
        "logs/{name}/field/merge_{by}.log",
    params:
        **jobs.make_params("field_merge", code=["field_shard"]),


use rule _job as field_coverage with:
    """Flag the field images that are far from every training image."""
    input:
        unpack(study.make_reference_inputs(features=FEATURES)),
        **GLYPHS,
        features=FIELD_FEATURES,
        neighbors=expand(FIELD_NEIGHBORS, by="shapes", allow_missing=True),
    output:
        coverage=COVERAGE,
    log:
        "logs/{name}/field/coverage.log",
    params:
        **jobs.make_params("field_coverage"),


use rule _job as field_train with:
    """Train a recogniser on the reference, and predict the field set."""
    input:
        unpack(study.make_reference_inputs(features=FEATURES)),
        **GLYPHS,
        features=FIELD_FEATURES,
    output:
        predictions=FIELD_PREDICTIONS,
    log:
        "logs/{name}/field/train/{recogniser}_{training}.log",
    conda:
        lambda wildcards: study.recognisers.get_environment(wildcards, ENVS_DIRECTORY)
    params:
        **jobs.make_params(
            "field_train",
            settings={"recognisers": study.recognisers.get_settings},
            code=study.recognisers.get_code_files,
            user_code=study.recognisers.hash_user_code,
        ),
