"""Plan a command's changes to a study's config and corrections, and apply them with rollback."""

import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, Self

import yaml

from glyphscope.config.dataset import RESERVED_NAMES, DatasetSettings
from glyphscope.config.fields import validate_settings, validate_yaml_file, validate_yaml_text
from glyphscope.config.settings import CommonSettings
from glyphscope.errors import InputError
from glyphscope.io.names import parse_label_spec
from glyphscope.io.presets import PRESETS
from glyphscope.pipeline.study_directory import check_no_overlap, lock_study
from glyphscope.steps import corrections_store
from glyphscope.utils.atomic import replace_atomic

# One dataset's settings. Any `reference` value denotes the first dataset.
DatasetOptions = Mapping[str, Any]
_CONFIG_HEADER = (
    "# Add any settings, then run `glyphscope run -o` with this folder again.\n# unedited: {}\n"
)
_MAX_NAME_LENGTH = 60  # characters


def _format_config_path(study_directory: Path, path: Path) -> str:
    """Return `path`, relative if inside `study_directory` so that the study can be moved."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    absolute_path = Path(os.path.abspath(path))
    root = Path(os.path.abspath(study_directory))
    if absolute_path.is_relative_to(root):
        return os.path.join(".", absolute_path.relative_to(root))
    return str(absolute_path)


def _make_unique_name(path: Path, used_names: set[str]) -> str:
    """Derive a dataset name from `path` that is not in `used_names`, and add it there."""
    stem = Path(os.path.abspath(path)).name
    stem = stem if path.is_dir() else re.sub(r"(\.tar)?\.\w+(\.(gz|bz2|xz))?$", "", stem)
    stem = re.sub(r"[^\w.+-]+", "_", stem)[:_MAX_NAME_LENGTH].strip("_.+-") or "glyphs"
    suffixed_names = (f"{stem}_{index}" for index in range(2, len(used_names) + 3))
    name = next(name for name in (stem, *suffixed_names) if name.lower() not in used_names)
    used_names.add(name.lower())
    return name


def _resolve_dataset_options(study_directory: Path, options: DatasetOptions) -> dict[str, Any]:
    settings = {key: value for key, value in options.items() if value is not None}
    for key in settings.keys() & {"labels", "groups"}:
        if (spec := parse_label_spec(settings[key])).file:
            suffix = f":{spec.column}" if spec.column else ""
            settings[key] = _format_config_path(study_directory, spec.file) + suffix
    return settings


def _build_dataset_entries(
    study_directory: Path, data: Sequence[str], dataset_options: Sequence[DatasetOptions]
) -> list[dict[str, Any]]:
    datasets: list[dict[str, Any]] = []
    used_names = set(RESERVED_NAMES)
    for source_argument, options in zip(data, dataset_options or [{}] * len(data), strict=True):
        path = Path(source_argument).expanduser()
        settings = _resolve_dataset_options(study_directory, options)
        is_preset = source_argument in PRESETS and not path.exists()
        source = (
            {"preset": source_argument}
            if is_preset
            else {"path": _format_config_path(study_directory, path)}
        )
        if "reference" in settings:
            settings["reference"] = datasets[0]["name"]
        datasets.append({"name": _make_unique_name(path, used_names), **source, **settings})
    return datasets


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _add_header(body: str) -> str:
    """Prefix `body` with a header that holds its digest, by which edits are detected."""
    return _CONFIG_HEADER.format(_compute_digest(body)) + body


def read_dataset_entries(config_path: Path) -> list[dict[str, Any]]:
    settings = yaml.safe_load(config_path.read_text("utf-8-sig")) if config_path.exists() else None
    entries = settings.get("datasets") if isinstance(settings, dict) else None
    return (
        [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    )


def _check_config_has_datasets(config_path: Path, datasets: list[dict[str, Any]]) -> None:
    existing_entries = read_dataset_entries(config_path)
    for dataset in datasets:
        expected = {key: value for key, value in dataset.items() if key != "name"}
        if not any(
            expected.items() <= existing_entry.items() for existing_entry in existing_entries
        ):
            entry_text = yaml.safe_dump(
                dataset, default_flow_style=True, sort_keys=False, width=999, allow_unicode=True
            )
            raise InputError(
                f"{config_path} was edited by hand, so it is left alone, but its datasets lack "
                f"{entry_text.strip()}; add that there, or choose another -o"
            )


def generate_config_text(
    study_directory: Path, data: Sequence[str], dataset_options: Sequence[DatasetOptions]
) -> str | None:
    """Return the config for `data`, or None if the user wrote or edited the existing one."""
    config_path = study_directory / "config.yaml"
    datasets = _build_dataset_entries(study_directory, data, dataset_options)
    existing_text = config_path.read_text("utf-8") if config_path.exists() else _add_header("")
    if existing_text == _add_header(existing_text.split("\n", _CONFIG_HEADER.count("\n"))[-1]):
        return _add_header(
            yaml.safe_dump({"datasets": datasets}, sort_keys=False, allow_unicode=True)
        )
    _check_config_has_datasets(config_path, datasets)
    return None


def build_setting_file(study_directory: Path, setting: str) -> tuple[Path, str]:
    """Return the path and text of a config file for `setting`, which is `KEY=VALUE`.

    Snakemake's `--config` rejects the key `k` and dotted keys.
    """
    if not (match := re.fullmatch(r"([\w.-]+)=(.*)", setting, re.DOTALL)):
        raise InputError(f"--config takes KEY=VALUE, as in k=10; got `{setting}`")
    *parent_keys, key = map(json.dumps, match[1].split("."))
    text = "".join(f"{' ' * depth}{name}:\n" for depth, name in enumerate(parent_keys))
    text += f"{' ' * len(parent_keys)}{key}: {match[2]}\n"
    validate_yaml_text(text, f"--config {match[1]}")
    return study_directory / ".snakemake" / f"setting.{_compute_digest(text)}.yaml", text


@dataclass
class StudyRequest:
    """The arguments of one command that affect the study's config and corrections."""

    study_directory: Path
    data: Sequence[str] = ()
    dataset_options: Sequence[DatasetOptions] = ()  # one per entry of `data`
    extra_configs: Sequence[Path] = ()
    settings: Sequence[str] = ()  # each as KEY=VALUE
    corrections: Sequence[Path] = ()
    forget_corrections: bool = False
    papers: bool = False
    defaults: Sequence[str] = ("papers=false",)  # settings that any config file overrides


@dataclass
class ConfigUpdate:
    """The config files to pass to Snakemake, and the files to write first."""

    configs: list[Path]  # in ascending order of precedence
    file_contents: dict[Path, str | None]  # the contents to write; None deletes the file
    notes: list[str]
    datasets: list[DatasetSettings] = field(default_factory=list)

    @property
    def dataset_names(self) -> list[str]:
        return [dataset.name for dataset in self.datasets]


def _resolve_study_path(study_directory: Path, path: str | Path) -> Path:
    return study_directory / Path(path).expanduser()


def _resolve_datasets(
    configs: list[Path], texts: Mapping[Path, str | None]
) -> list[DatasetSettings]:
    """Return the datasets of the last of `configs` that has any, since lists are not merged."""
    settings: dict[str, Any] = {}
    for file in configs:
        contents = yaml.safe_load(texts.get(file) or file.read_text("utf-8-sig"))
        if isinstance(contents, dict) and "datasets" in contents:
            settings = {"datasets": contents["datasets"]}
    return validate_settings(CommonSettings, settings).datasets


def _find_configured_corrections(
    request: StudyRequest, sources: Mapping[str, Path | None]
) -> dict[str, list[Path]]:
    """Return the existing config's corrections files by dataset, which a rewrite must not lose."""
    study_directory = request.study_directory
    files = {}
    for entry in read_dataset_entries(study_directory / "config.yaml"):
        if (name := entry["name"]) not in sources:
            continue
        configured_files = (
            [_resolve_study_path(study_directory, entry["corrections"])]
            if "corrections" in entry
            else []
        )
        files[name] = [
            file for file in configured_files if file.exists() or not request.corrections
        ]
        previous_source = _resolve_study_path(study_directory, entry.get("path", ""))
        current_source = sources[name] or study_directory
        is_other_data = (
            previous_source.exists() and previous_source.resolve() != current_source.resolve()
        )
        if is_other_data and (
            files[name] or corrections_store.get_remembered_file(study_directory, name).exists()
        ):
            raise InputError(
                f"{study_directory} has corrections for another `{name}`, {previous_source}; "
                "choose another -o, or add --forget-corrections"
            )
    return files


def _describe_unchanged_file(file: Path) -> str:
    """Return a note on `file`. It names any newer download, such as `NAME (1).csv`."""
    note = f"{file} adds nothing: the study has all of its decisions already."
    downloads = file.parent.glob(f"{glob.escape(file.stem)}*.csv")
    newest_file = max([file, *downloads], key=lambda path: path.stat().st_mtime_ns)
    return (
        note
        if newest_file == file
        else f"{note} To apply the newer {newest_file.name}, give that file."
    )


def _merge_corrections(
    request: StudyRequest, name: str, old_files: list[Path], new_files: list[Path], notes: list[str]
) -> str:
    """Return the text of the stored corrections of the dataset `name`, and append to `notes`."""
    from glyphscope.io.corrections import merge_decisions, read_decisions
    from glyphscope.steps.correction_bindings import inherit_hashes, read_bound_decisions

    decision_lists = [
        read_bound_decisions(request.study_directory, name, file) for file in old_files
    ]
    for file in new_files:
        decisions = read_decisions(file)
        if request.forget_corrections:
            # Retained lines stay bound to their images. Forgetting also replaces a malformed file.
            with suppress(InputError):
                decisions = inherit_hashes(
                    decisions, corrections_store.get_remembered_file(request.study_directory, name)
                )
        if (
            decision_lists
            and merge_decisions(
                previous_decisions := reduce(merge_decisions, decision_lists), decisions
            )
            == previous_decisions
        ):
            notes.append(_describe_unchanged_file(file))
        decision_lists.append(decisions)
    return corrections_store.combine_decisions(decision_lists)


def _plan_corrections(
    request: StudyRequest, sources: Mapping[str, Path | None], update: ConfigUpdate
) -> None:
    study_directory = request.study_directory
    should_forget = request.forget_corrections
    is_rewritten = study_directory / "config.yaml" in update.file_contents
    configured_files = (
        _find_configured_corrections(request, sources) if is_rewritten and not should_forget else {}
    )
    for file in [
        *request.corrections,
        *(file for files in configured_files.values() for file in files),
    ]:
        if not file.is_file():
            hint = (
                "" if file in request.corrections else "; restore it, or add --forget-corrections"
            )
            raise InputError(f"{file}: no such file{hint}")
    owner_file_pairs = [
        (corrections_store.infer_corrected_dataset(file, study_directory, sources), file)
        for file in request.corrections
    ]
    for name in sources:
        stored_path = corrections_store.get_remembered_file(study_directory, name)
        new_files = [file for owner, file in owner_file_pairs if owner == name]
        old_files = list(configured_files.get(name, []))
        if stored_path.exists() and not should_forget:
            old_files.append(stored_path)
        if new_files or configured_files.get(name):
            update.file_contents[stored_path] = _merge_corrections(
                request, name, old_files, new_files, update.notes
            )
        elif should_forget and not owner_file_pairs:
            update.file_contents[stored_path] = None
        if should_forget and stored_path in update.file_contents and stored_path.exists():
            withdrawn_text = stored_path.read_text("utf-8", errors="replace")
            if withdrawn_text != update.file_contents[stored_path]:
                update.file_contents[
                    corrections_store.get_withdrawn_file(study_directory, name)
                ] = withdrawn_text
        old_ids = {
            image_id
            for file in old_files
            if new_files
            for image_id in corrections_store.read_corrected_ids(file)
        }
        if retained_ids := old_ids.difference(
            *map(corrections_store.read_corrected_ids, new_files)
        ):
            update.notes.append(
                f"{len(retained_ids):,} earlier corrections still apply; see {stored_path}"
            )
    for file in sorted((study_directory / corrections_store.CORRECTIONS_DIRECTORY).glob("*.csv")):
        if file.stem not in sources and file not in request.corrections:
            update.notes.append(f"{file} is not applied, since no data set is called `{file.stem}`")


def plan_request(request: StudyRequest) -> ConfigUpdate:
    study_directory = request.study_directory
    config_path = study_directory / "config.yaml"
    existing_configs = [config_path] if config_path.exists() else []
    update = ConfigUpdate([*existing_configs, *request.extra_configs], {}, [])
    for file in update.configs:
        validate_yaml_file(file)
    has_options = any(
        value is not None for dataset in request.dataset_options for value in dataset.values()
    )
    if not request.data and (not update.configs or has_options):
        raise InputError("DATA is required, as in: glyphscope run scans/ -o study")
    if request.data and (
        text := generate_config_text(study_directory, request.data, request.dataset_options)
    ):
        update.configs = [*request.extra_configs, config_path]
        update.file_contents = {config_path: text}
    overrides = [*request.settings, "papers=true"] if request.papers else request.settings
    default_files = dict(
        build_setting_file(study_directory, setting) for setting in request.defaults
    )
    override_files = dict(build_setting_file(study_directory, setting) for setting in overrides)
    update.file_contents |= default_files | override_files
    update.configs = [*default_files, *update.configs, *override_files]

    datasets = _resolve_datasets(update.configs, update.file_contents)
    sources = {
        dataset.name: _resolve_study_path(study_directory, dataset.path) if dataset.path else None
        for dataset in datasets
    }
    update.datasets = datasets
    label_files = [
        parse_label_spec(value).file
        for dataset in datasets
        for value in (dataset.labels, dataset.groups)
    ]
    inputs = [
        *sources.values(),
        *(_resolve_study_path(study_directory, file) for file in label_files if file),
    ]
    check_no_overlap(study_directory, sources, filter(None, inputs))
    _plan_corrections(request, sources, update)
    return update


def _write_or_delete(path: Path, contents: bytes | None) -> None:
    """Replace `path` atomically, or delete it if `contents` is None."""
    if contents is None:
        path.unlink(missing_ok=True)
    else:
        with replace_atomic(path) as temporary_path:
            temporary_path.write_bytes(contents)


class ConfigTransaction:
    """A context manager that holds the study's lock, and records writes for rollback."""

    def __init__(self, study_directory: Path) -> None:
        self.study_directory = study_directory
        self._original_contents: dict[Path, bytes | None] = {}

    def __enter__(self) -> Self:
        directories = [
            self.study_directory / name
            for name in (corrections_store.CORRECTIONS_DIRECTORY, "results", "logs")
        ]
        directories += [self.study_directory, *self.study_directory.parents]
        self._new_directories = [directory for directory in directories if not directory.exists()]
        self._was_study = (self.study_directory / ".snakemake").exists()
        self.lock = lock_study(self.study_directory)
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.close()

    def write_files(self, file_contents: Mapping[Path, str | None]) -> None:
        """Write each of `file_contents`, or delete the file where the value is None."""
        for path, text in file_contents.items():
            original = path.read_bytes() if path.exists() else None
            if (contents := None if text is None else text.encode()) != original:
                self._original_contents.setdefault(path, original)
                _write_or_delete(path, contents)

    def roll_back(self, keep_first_config: bool) -> None:
        """Restore the written files, and remove new empty directories.

        `keep_first_config` retains a newly created `config.yaml`: an input error that a job
        reports is often fixed by adding a setting there.
        """
        for path, original in self._original_contents.items():
            if not (
                keep_first_config
                and original is None
                and path == self.study_directory / "config.yaml"
            ):
                _write_or_delete(path, original)
        if not self._was_study and not keep_first_config:
            shutil.rmtree(self.study_directory / ".snakemake", ignore_errors=True)
        for directory in self._new_directories:
            with suppress(OSError):  # it is not empty
                directory.rmdir()
