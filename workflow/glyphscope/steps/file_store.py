"""A study's cache: reading and writing its files, and the store of one job."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from glyphscope.artifacts import REFERENCE_PREFIX, ArtifactKey
from glyphscope.dataset.glyphs import Glyphs
from glyphscope.dataset.records import DatasetMetadata, IngestMetadata, LabelCodes, LabelTable
from glyphscope.dataset.store import ImageStore
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.errors import NOT_POSSIBLE, NotPossible
from glyphscope.io.encoding import write_npy
from glyphscope.preprocessing.records import NormalisationParams, PackedImages
from glyphscope.sections.plan import DatasetPlan
from glyphscope.steps.step import ArtifactStore, Job, Step, make_lazy_record
from glyphscope.utils.memo import Arrays, Memoizer, load_or_compute

RecordType = TypeVar("RecordType")

_MAX_MAPPED_BYTES = 2**30  # a larger file is not kept memory-mapped between accesses
_MEMO_DIRECTORY = Path(".snakemake/glyphscope/memos")
_RECORD_TYPES = {
    "ingest_metadata": IngestMetadata,
    "recipe": NormalisationParams,
    "summary": DatasetMetadata,
    "codes": LabelCodes,
}


def read_cache_file(path: str | Path) -> Any:
    """Load `path` by its suffix. Raise `NotPossible` if its job recorded that instead."""
    suffix = Path(path).suffix
    if suffix == ".npy":
        return np.load(path)
    if suffix == ".parquet":
        import pandas as pd

        return pd.read_parquet(path)
    contents = np.load(path) if suffix == ".npz" else json.loads(Path(path).read_text("utf-8"))
    if NOT_POSSIBLE in contents:
        raise NotPossible(str(contents[NOT_POSSIBLE]))
    return contents


def _load_lazy_arrays(record_type: type[RecordType], path: str) -> RecordType:
    return make_lazy_record(record_type, cache(read_cache_file(path).__getitem__))


def _map_array(path: str) -> np.ndarray:
    return np.asarray(np.load(path, mmap_mode="r"))


def load_fields(record_type: type[RecordType], files: Mapping[str, str]) -> RecordType:
    """Return a lazy `record_type`. `files` maps each of its fields to a path."""

    @cache
    def load_field(name: str) -> Any:
        return (
            _RECORD_TYPES[name](**read_cache_file(files[name]))
            if name in _RECORD_TYPES
            else read_cache_file(files[name])
        )

    @cache
    def get_cached_mapping() -> np.ndarray:
        return _map_array(files["grey"])

    def get_grey_images() -> np.ndarray:
        """Map a large file again on each access, so that its pages can be released."""
        is_large = get_cached_mapping().nbytes > _MAX_MAPPED_BYTES
        return _map_array(files["grey"]) if is_large else get_cached_mapping()

    return make_lazy_record(
        record_type, lambda name: get_grey_images() if name == "grey" else load_field(name)
    )


def load_cached_glyphs(files: Mapping[str, str]) -> Glyphs:
    load_metadata = cache(lambda: read_cache_file(files["ingest_metadata"]))
    load_duplicates = cache(lambda: _load_lazy_arrays(DuplicateClusters, files["copies"]))
    return Glyphs(
        make_lazy_record(IngestMetadata, lambda name: load_metadata()[name]),
        load_fields(PackedImages, files),
        load_fields(LabelTable, files),
        lambda threads=None: load_duplicates(),
        ImageStore(Path(files.get("images", ""))),
    )


def filter_by_prefix(files: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the entries of `files` whose key starts with `prefix`, without that prefix."""
    return {key[len(prefix) :]: path for key, path in files.items() if key.startswith(prefix)}


class LazyMapping(Mapping[str, Any]):
    def __init__(self, files: Mapping[str, str], reader: Callable[[str], Any]) -> None:
        self._files = files
        self._reader = cache(reader)

    def __getitem__(self, name: str) -> Any:
        return self._reader(self._files[name])

    def __contains__(self, name: object) -> bool:
        return name in self._files  # the inherited method would read the file

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def write_output(value: Any, path: Path) -> None:
    """Write `value` in the format that the suffix of `path` names."""
    value = vars(value) if is_dataclass(value) else value
    if path.suffix == ".json":
        path.write_text(json.dumps(value, default=lambda array: array.tolist()), "utf-8")
    elif path.suffix == ".npy":
        write_npy(value, path)
    elif path.suffix == ".npz":
        np.savez(path, allow_pickle=False, **value)
    elif path.suffix == ".parquet":
        value.to_parquet(path, index=False)
    elif path.suffix == ".csv":
        from glyphscope.tables import write_table

        write_table(value, path)
    else:
        path.write_text(value, "utf-8")


def make_memoizer(
    study_directory: Path, dataset_name: str, code_digest: str, bits_paths: list[str]
) -> Memoizer:
    """Return a data set's `Memoizer`. A new `code_digest` or a rerun of `pack` invalidates it."""
    # `pack` writes all its outputs at once, so the mtime of one identifies them all.
    salt = repr([code_digest, *(Path(path).stat().st_mtime_ns for path in bits_paths)])
    directory = study_directory / _MEMO_DIRECTORY / dataset_name
    return lambda name, inputs, compute: load_or_compute(
        directory / f"{name}.npz", salt, inputs, compute
    )


class FileStore(ArtifactStore):
    def __init__(self, job: Job, steps: Mapping[Any, Step], is_reference: bool = False) -> None:
        """`steps` maps key types to steps. Importing it would put them all in each code digest."""
        self._job = job
        self._steps = steps
        self._files = filter_by_prefix(job.input, REFERENCE_PREFIX) if is_reference else job.input
        self._name = job.context["reference"] if is_reference else job.wildcards["name"]
        self.config = job.config | job.settings
        self.threads = job.threads
        self.plan = DatasetPlan.from_json(job.context["plan"]) if "plan" in job.context else None
        has_reference = not is_reference and filter_by_prefix(job.input, REFERENCE_PREFIX)
        self.reference = FileStore(job, steps, is_reference=True) if has_reference else None

    @cached_property
    def glyphs(self) -> Glyphs:  # type: ignore[override]
        return load_cached_glyphs(self._files)

    def load_artifact(self, key: ArtifactKey) -> Any:
        suffix = f"/{self._name}/cache/{key.file}"
        for entry in self._job.input.values():
            for path in entry if isinstance(entry, list) else [entry]:
                if path.endswith(suffix):
                    return self._steps[type(key)].decode(read_cache_file(path))
        raise LookupError(f"results{suffix} is not among the inputs of this rule")

    def memoize(self, name: str, inputs: Arrays, compute: Callable[[], Arrays]) -> Arrays:
        stores = [store for store in (self, self.reference) if isinstance(store, FileStore)]
        bits_paths = [store._files["bits"] for store in stores]
        memoize = make_memoizer(Path(), self._name, self._job.context["code"], bits_paths)
        return memoize(name, inputs, compute)

    def get_shards(self, shard_type: Any, key: Any) -> list[Mapping[str, Any]]:
        return list(map(read_cache_file, self._files["shards"]))
