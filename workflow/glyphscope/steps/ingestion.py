"""The steps that turn a source into a cached `Glyphs`. In memory, `load` makes the same calls."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from glyphscope.steps.step import Job, Outputs, declare_step
from glyphscope.utils.resources import ResourceModel

if TYPE_CHECKING:
    from glyphscope.duplicates.stages import StageInputs


@declare_step(
    "download", "Downloading {name}", ResourceModel(0, 0, base_seconds=7200, list_count=0)
)
def download_preset(job: Job) -> Outputs:
    from glyphscope.io.presets import download_files

    download_files(job.settings["files"], job.context["mirrors"], Path(job.context["directory"]))
    return {"receipt": job.settings["files"]}


@declare_step(
    "ingest",
    "Reading {name}",
    ResourceModel(mb=1500, seconds=900, base_mb=1000, threads=8, list_count=0),
)
def ingest_source(job: Job) -> Outputs:
    from glyphscope.dataset.store import ingest_batches
    from glyphscope.io.readers import read_batches
    from glyphscope.io.source import Source

    source = Source(Path(job.context["path"]), **job.settings["source"], threads=job.threads)
    return vars(ingest_batches(read_batches(source), source, job.output["images"]))


@declare_step(
    "pack",
    "Normalising the images",
    ResourceModel(mb=500, seconds=200, base_mb=700, threads=8, list_count=0),
)
def pack_images(job: Job) -> Outputs:
    from glyphscope.dataset.pack import pack_images
    from glyphscope.dataset.records import IngestMetadata
    from glyphscope.dataset.store import ImageStore
    from glyphscope.preprocessing.records import NormalisationParams
    from glyphscope.steps.file_store import read_cache_file

    images = ImageStore(Path(job.input["images"]))
    metadata = IngestMetadata(**read_cache_file(job.input["ingest_metadata"]))
    like = (
        NormalisationParams(**read_cache_file(*job.input["like"]))
        if job.input.get("like")
        else None
    )
    packed = pack_images(
        images, metadata, job.settings["dataset"], job.threads, like, job.output["grey"]
    )
    return {name: value for name, value in vars(packed).items() if name != "grey"}


def _load_stage_inputs(job: Job) -> "StageInputs":
    from glyphscope.duplicates.detect import make_stage_inputs
    from glyphscope.duplicates.stages import ConcatenatedShards
    from glyphscope.preprocessing.records import PackedImages
    from glyphscope.steps.file_store import load_fields, read_cache_file

    inputs = make_stage_inputs(load_fields(PackedImages, job.input), job.threads)
    shards = list(map(read_cache_file, job.input.get("shards", [])))
    return replace(inputs, arrays=ConcatenatedShards(shards))


@declare_step(
    "copies_stage",
    "Looking for copies",
    ResourceModel(mb=2000, seconds=300, base_mb=700, threads=4, list_count=0),
)
def compute_duplicate_shard(job: Job) -> Outputs:
    from glyphscope.duplicates.detect import compute_shard

    inputs = replace(
        _load_stage_inputs(job),
        shard_index=int(job.wildcards["shard"]),
        shard_count=int(job.wildcards["shards"]),
    )
    return {"arrays": compute_shard(job.wildcards["stage"], inputs)}


@declare_step(
    "copies",
    "Looking for copies",
    ResourceModel(mb=3000, seconds=1200, base_mb=700, threads=8, list_count=0),
)
def find_duplicates(job: Job) -> Outputs:
    from glyphscope.duplicates.detect import detect_duplicates, merge_shards
    from glyphscope.duplicates.records import has_duplicates

    inputs = _load_stage_inputs(job)
    duplicates = (
        merge_shards(inputs)
        if job.input.get("shards")
        else detect_duplicates(inputs.packed, job.threads)
    )
    flags = {
        "has_copies": has_duplicates(duplicates),
        "has_candidate_families": len(duplicates.families) > 0,
    }
    return {"copies": vars(duplicates), "copied": flags}


@declare_step("label", "Checking the labels", ResourceModel(mb=1200, seconds=60, list_count=0))
def resolve_labels(job: Job) -> Outputs:
    from glyphscope.dataset.labels import LabelSettings, label_images
    from glyphscope.dataset.records import IngestResult
    from glyphscope.dataset.store import ImageStore, compute_content_hashes
    from glyphscope.errors import InputError
    from glyphscope.io.corrections import ImageMismatchError
    from glyphscope.io.names import LabelSpec
    from glyphscope.io.source import Source
    from glyphscope.preprocessing.records import PackedImages
    from glyphscope.steps.correction_bindings import save_bindings
    from glyphscope.steps.corrections_store import CORRECTIONS_DIRECTORY
    from glyphscope.steps.file_store import load_fields, read_cache_file

    dataset = job.settings["dataset"]
    files = {key: Path(file) for key, file in job.context["files"].items()}
    labels, groups = (
        LabelSpec(dataset["patterns"][key], files.get(key), dataset["columns"][key])
        for key in ("labels", "groups")
    )
    reference_summary = job.input.get("reference_summary")
    settings = LabelSettings(
        labels,
        groups,
        dataset["relabel"],
        dataset["merged"],
        files.get("corrections"),
        dataset["synthetic"],
        dataset["optional"],
        dataset["ignored"],
        read_cache_file(*reference_summary)["classes"] if reference_summary else (),
        dataset["infer_groups"],
    )
    source = Source(
        Path(job.context["path"]), members=dataset["members"], encoding=dataset["encoding"]
    )
    ingested = load_fields(IngestResult, job.input)
    packed = load_fields(PackedImages, job.input)
    if not settings.corrections:
        return vars(label_images(ingested, packed, source, settings))
    hashes = compute_content_hashes(ImageStore(Path(job.input["images"])))
    try:
        labelled = label_images(ingested, packed, source, settings, hashes)
    except ImageMismatchError as error:
        raise InputError(
            f"{error}. The study keeps the lines it has applied in {CORRECTIONS_DIRECTORY}/"
        ) from None
    correction_files = list(map(Path, job.context["corrections"]))
    ids = ingested.records["id"].tolist()
    save_bindings(Path(), job.wildcards["name"], correction_files, ids, hashes)
    return vars(labelled)
