"""The input files of each data set, their digests, and the settings of reading them."""

import json
import time
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from glyphscope.config.dataset import DatasetSettings
from glyphscope.config.recognisers import PRECOMPUTED_RECOGNISERS
from glyphscope.errors import InputError
from glyphscope.io.entries import walk_directory
from glyphscope.io.hashing import hash_path_contents, hash_source_files
from glyphscope.io.names import infer_format, list_external_roles, parse_label_spec
from glyphscope.io.presets import LETTER_FONTS, PRESETS, Preset
from glyphscope.steps import paths
from glyphscope.steps.corrections_store import combine_decisions, get_remembered_file
from glyphscope.utils.atomic import open_atomic

_STATE_DIRECTORY = Path(".snakemake/glyphscope")


class Sources:
    def __init__(self, dataset: DatasetSettings) -> None:
        self.dataset = dataset
        # A `path` overrides the preset's files.
        self.preset = PRESETS[dataset.preset] if dataset.preset and not dataset.path else Preset()
        self.path = Path(dataset.path).expanduser() if dataset.path else self.preset.path
        self.specs = {
            "labels": parse_label_spec(dataset.labels),
            "groups": parse_label_spec(dataset.groups),
        }
        self.label_files = {name: spec.file for name, spec in self.specs.items() if spec.file}
        self.corrections = [Path(dataset.corrections).expanduser()] if dataset.corrections else []
        self.corrections += filter(Path.exists, [get_remembered_file(Path(), dataset.name)])
        self.inputs = [self.path, *self.label_files.values(), *self.corrections]
        named_files = dataset.model_dump(include=set(PRECOMPUTED_RECOGNISERS), exclude_none=True)
        self.recogniser_files = {
            name: Path(file).expanduser() for name, file in named_files.items()
        }
        self.inputs += self.recogniser_files.values()
        for file in self.recogniser_files.values():
            if file.resolve().is_relative_to(self.path.resolve()):
                raise InputError(
                    f"{file} could be taken for the set's labels; move it out of {self.path}"
                )
        if self.corrections:
            combined = _STATE_DIRECTORY / f"{dataset.name}-corrections.csv"
            self.label_files["corrections"] = (
                combined if dataset.corrections else self.corrections[0]
            )

    @cached_property
    def image_listing(self) -> tuple[str, int]:
        """A digest of the image files, and their total size in bytes."""
        if self.preset.files:
            return ",".join(self.preset.files.values()), 2**28
        if self.preset.package_resource:
            return hash_path_contents(self.path), 0
        return hash_source_files(
            self.path, self.dataset.encoding, _STATE_DIRECTORY / f"{self.dataset.name}.digests"
        )

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digest of each input. It walks the source, so only the main process computes it."""
        try:
            for file in self.inputs[1:]:
                if not file.exists():
                    raise InputError(f"{file}: no such file or directory")
            file_digests = {"corrections": self._prepare_corrections()} if self.corrections else {}
            files = self.label_files | self.recogniser_files
            file_digests |= {
                name: hash_path_contents(file)
                for name, file in files.items()
                if name not in file_digests
            }
            return {"images": self.image_listing[0]} | file_digests
        except (InputError, OSError) as error:
            raise InputError(f"{self.dataset.name}: {error}") from None

    @property
    def _digests_file(self) -> Path:
        return _STATE_DIRECTORY / f"{self.dataset.name}-inputs.json"

    def save_digests(self) -> None:
        text = json.dumps(self.digests)
        _STATE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with open_atomic(self._digests_file) as file:
            file.write(text)

    def load_digests(self) -> None:
        """Adopt the main process's digests, in the process of a cluster job.

        Snakemake plans there again. With other params, it would repeat each earlier job of the same
        rule, and delete files that other jobs are reading.
        """
        self.digests = json.loads(self._digests_file.read_text("utf-8"))

    def _prepare_corrections(self) -> str:
        """Write the file that `label` reads, and return a digest that binding does not change."""
        from glyphscope.steps import correction_bindings as bindings

        name = self.dataset.name
        bindings.migrate_version_1(Path(), name, self.corrections)
        if self.dataset.corrections:
            files = [bindings.read_bound_decisions(Path(), name, file) for file in self.corrections]
            with open_atomic(self.label_files["corrections"]) as combined:
                combined.write(combine_decisions(files))
        remembered = get_remembered_file(Path(), name)
        return ",".join(
            bindings.compute_unbound_digest(file)
            if file == remembered
            else hash_path_contents(file)
            for file in self.corrections
        )

    @property
    def missing_cache_marker(self) -> Path:
        return _STATE_DIRECTORY / f"{self.dataset.name}.lost"

    def invalidate_missing_cache(self) -> None:
        """Write a marker, an input of `ingest`, if the data set has tables but no cache.

        Snakemake would otherwise treat the tables as up to date.
        """
        name = self.dataset.name
        has_tables = any(Path(paths.DATASET_DIRECTORY.format(name=name)).glob("tables/*"))
        if has_tables and not Path(paths.INGESTED["ingest_metadata"].format(name=name)).exists():
            with open_atomic(self.missing_cache_marker) as marker:
                marker.write(str(time.time_ns()))

    def get_download_files(self) -> dict[str, str]:
        return dict(self.preset.files)

    def get_download_context(self) -> dict[str, Any]:
        return {"mirrors": self.preset.mirrors, "directory": self.preset.cache_directory}

    def get_input_paths(self) -> dict[str, Any]:
        """Return the input paths. Only contents trigger reruns, so a study can be moved."""
        return {
            "path": self.path,
            "files": self.label_files,
            "corrections": self.corrections,
        }

    def get_ingest_settings(self) -> dict[str, Any]:
        """Return the settings that determine which images are read."""
        settings = {"shape", "members", "encoding", "characters", "variants"}
        return self.dataset.model_dump(include=settings) | {
            "label_column": None if self.specs["labels"].file else self.specs["labels"].column,
            "group_column": None if self.specs["groups"].file else self.specs["groups"].column,
            # A directory of image files is read the same way for any source of labels.
            "external_roles": []
            if self._is_image_directory()
            else list_external_roles(
                self.specs["labels"], self.specs["groups"], self.dataset.labels is False
            ),
            "fonts": LETTER_FONTS if self.preset is PRESETS["fonts"] else None,
        }

    def _is_image_directory(self) -> bool:
        names = islice(walk_directory(str(self.path)), 200) if self.path.is_dir() else ()
        return sum(infer_format(name) == "image" for name, _ in names) > 20

    def get_pack_settings(self) -> dict[str, Any]:
        return self.dataset.model_dump(include={"size", "fit", "ink", "transpose"})

    def get_label_settings(self) -> dict[str, Any]:
        patterns = {name: spec.pattern for name, spec in self.specs.items()}
        settings = self.dataset.model_dump(
            include={"relabel", "infer_groups", "synthetic", "encoding", "members"}
        )
        columns = {name: spec.column for name, spec in self.specs.items()}
        settings |= {
            "optional": bool(self.dataset.reference),
            "ignored": self.dataset.labels is False,
        }
        return settings | {
            "patterns": patterns,
            "columns": columns,
            "merged": self._get_merged_classes(),
        }

    def _get_merged_classes(self) -> dict[str, str | None]:
        """Return the user's `relabel`, in terms of the class names after the preset's own."""
        preset = PRESETS[self.dataset.preset].settings if self.dataset.preset else {}
        preset_relabel = preset.get("relabel", {})
        user_relabel = {
            preset_relabel.get(old, old): new for old, new in self.dataset.relabel.items()
        }
        return {old: new for old, new in user_relabel.items() if old != new}
