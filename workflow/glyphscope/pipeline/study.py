"""A config as the rules see it: the input files and derived settings of each job."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from glyphscope.artifacts import (
    CLEANED,
    REFERENCE_PREFIX,
    FieldNeighborsKey,
    get_recogniser_module_name,
)
from glyphscope.config.dataset import Role
from glyphscope.config.settings import CommonSettings
from glyphscope.duplicates.stages import (
    FAMILY_STAGES,
    PAIR_STAGES,
    list_earlier_stages,
    list_shards,
)
from glyphscope.pipeline.code_digest import hash_command_code, hash_estimator_code
from glyphscope.pipeline.sources import Sources
from glyphscope.search import sizes
from glyphscope.sections.config import resolve_config
from glyphscope.sections.needs import FIELD_NEEDS, Need
from glyphscope.sections.plan import DatasetPlan, get_recogniser_settings
from glyphscope.sections.section import Analysis, Section
from glyphscope.steps import paths
from glyphscope.steps.graph import ANALYSIS_RULES, get_analysis_rule

Wildcards = Any
InputFunction = Callable[[Wildcards], Any]


def _prefix_with_dataset(name: str, files: Mapping[str, str]) -> dict[str, str]:
    return {f"{name}/{key}": path.format(name=name) for key, path in files.items()}


def _list_duplicate_shards(name: str, stages: Iterable[str], shard_count: int) -> list[str]:
    return [
        paths.COPIES_SHARD.format(name=name, stage=stage, shard=index, shards=shard_count)
        for stage, index in list_shards(stages, shard_count)
    ]


def _read_json(file: str) -> dict[str, Any]:
    values: dict[str, Any] = json.loads(Path(file).read_text("utf-8"))
    return values


@cache
def _has_families(copies_file: str, codes_file: str, mtimes_ns: tuple[int, ...]) -> bool:
    """Families depend on the outputs of both checkpoints. `mtimes_ns` only keys the cache."""
    import numpy as np

    from glyphscope.dataset.families import select_families
    from glyphscope.dataset.records import LabelCodes
    from glyphscope.duplicates.records import DuplicateClusters

    return (
        select_families(
            DuplicateClusters(**np.load(copies_file)), LabelCodes(**np.load(codes_file))
        )
        is not None
    )


class RecogniserJobs:
    """The settings, code and conda environment of the job that trains a recogniser."""

    def __init__(self, config: CommonSettings, sources: Mapping[str, Sources]) -> None:
        self._config = config
        self._sources = sources

    def _resolve_settings(self, name: str, recogniser: str) -> dict[str, Any]:
        settings = get_recogniser_settings(self._config, name)[recogniser]
        if "file" in settings:
            settings |= self._sources[name].dataset.model_dump(include={"encoding", "relabel"})
        return {key: value for key, value in settings.items() if key not in ("seeds", "curve")}

    def get_settings(self, wildcards: Wildcards) -> dict[str, Any]:
        """Return the job's recogniser by its name. Embeddings also need the reference's file."""
        settings = self._resolve_settings(wildcards.name, wildcards.recogniser)
        reference = self._config.get_dataset(wildcards.name).reference
        if reference and wildcards.recogniser == "embeddings":
            digest = {"digest": self._sources[reference].digests["embeddings"]}
            settings["reference"] = self._resolve_settings(reference, "embeddings") | digest
        return {wildcards.recogniser: settings}

    def hash_user_code(self, wildcards: Wildcards) -> str:
        """Return a digest of the user's estimator, command or file; "" for a built-in one."""
        settings = self._resolve_settings(wildcards.name, wildcards.recogniser)
        if settings["estimator"]:
            return hash_estimator_code(settings["estimator"])
        if settings["command"]:
            return hash_command_code(settings["command"])
        if "file" in settings:
            return self._sources[wildcards.name].digests[wildcards.recogniser]
        return ""

    def get_environment(self, wildcards: Wildcards, envs_directory: Path) -> str:
        """Return a conda environment file, or the name of an existing environment."""
        environment = self._resolve_settings(wildcards.name, wildcards.recogniser)["conda"]
        if not environment:
            file_name = "cnn.yaml" if wildcards.recogniser == "cnn" else "glyphscope.yaml"
            return str(envs_directory / file_name)
        is_file = environment.endswith((".yaml", ".yml"))
        return str(Path(environment).expanduser().absolute() if is_file else environment)

    def get_code_files(self, wildcards: Wildcards) -> list[Path]:
        settings = self._resolve_settings(wildcards.name, wildcards.recogniser)
        module = get_recogniser_module_name(wildcards.recogniser, settings)
        return [Path(__file__).parents[1] / "recognisers" / f"{module}.py"]


class Study:
    def __init__(
        self, config: Mapping[str, Any], get_checkpoint_outputs: Callable[[str, str], Any]
    ) -> None:
        """`get_checkpoint_outputs(rule, name)` raises until that checkpoint has run."""
        self.config, self.all_sections = resolve_config(config)
        self.sections = [self.all_sections[name] for name in self.config.analyses]
        self.sources = {dataset.name: Sources(dataset) for dataset in self.config.datasets}
        self.names = list(self.sources)
        self.recognisers = RecogniserJobs(self.config, self.sources)
        self._get_checkpoint_outputs = get_checkpoint_outputs

    def get_reference_name(self, name: str) -> str | None:
        return self.config.get_dataset(name).reference

    def get_dataset_names(self, section: Section) -> list[str]:
        """Return the data sets to which `section` applies."""
        return [name for name in self.names if self.config.get_dataset(name).role in section.roles]

    def get_analysis(self, name: str) -> tuple[Section, Analysis]:
        return next(
            (section, analysis)
            for section in self.all_sections.values()
            for analysis in section.analyses
            if analysis.name == name
        )

    def _read_metadata(self, name: str) -> dict[str, Any]:
        return _read_json(self._get_checkpoint_outputs("label", name).summary)

    def _build_plan(self, name: str) -> DatasetPlan:
        metadata = self._read_metadata(name)
        duplicate_files = self._get_checkpoint_outputs("copies", name)
        flags = _read_json(duplicate_files.copied)
        reference = self.get_reference_name(name)
        reference_plan = self._build_plan(reference) if reference else None
        has_copies = flags["has_copies"]
        if not has_copies and flags.get("has_candidate_families"):
            files = duplicate_files.copies, self._get_checkpoint_outputs("label", name).codes
            mtimes_ns = tuple(Path(file).stat().st_mtime_ns for file in files)
            has_copies = _has_families(*files, mtimes_ns)
        return DatasetPlan.from_metadata(metadata, has_copies, self.config, name, reference_plan)

    def get_plan_context(self, wildcards: Wildcards) -> dict[str, DatasetPlan]:
        return {"plan": self._build_plan(wildcards.name)}

    # Input functions

    def make_reference_file_input(self, path: str) -> InputFunction:
        """Return an input function for that file of a data set's reference, if it has one."""

        def get_files(wildcards: Wildcards) -> list[str]:
            reference = self.get_reference_name(wildcards.name)
            return [path.format(name=reference)] if reference else []

        return get_files

    def _get_reference_files(self, name: str, **extra_files: str) -> dict[str, str]:
        if not (reference := self.get_reference_name(name)):
            return {}
        files = paths.GLYPHS | extra_files
        return {REFERENCE_PREFIX + key: path.format(name=reference) for key, path in files.items()}

    def make_reference_inputs(self, **extra_files: str) -> InputFunction:
        """Return an input function for the files of the reference, as `reference/KEY`."""
        return lambda wildcards: self._get_reference_files(wildcards.name, **extra_files)

    def get_exclusion_inputs(self, wildcards: Wildcards) -> dict[str, str]:
        """Return the duplicates for a search that excludes them; a plain one need not wait."""
        files = paths.EXCLUSION_INPUTS if wildcards.leave == "group" else {}
        return {key: path.format(name=wildcards.name) for key, path in files.items()}

    def count_queries(self, image_count: int) -> int:
        return min(image_count, self.config.search.max_queries or image_count)

    def _list_shards(
        self, path: str, wildcards: Wildcards, query_count: int, prototype_count: int, k: int
    ) -> list[str]:
        bit_count = self._read_metadata(wildcards.name)["size"] ** 2
        max_pairs = self.config.search.shard_pairs
        shard_count = sizes.compute_shard_count(
            query_count, prototype_count, bit_count, k, max_pairs
        )
        return [
            path.format(**wildcards, shard=index, shards=shard_count)
            for index in range(shard_count)
        ]

    def get_shard_files(self, wildcards: Wildcards) -> list[str]:
        image_count = self._read_metadata(wildcards.name)["images"]
        query_count = self.count_queries(image_count)
        prototype_count = sizes.compute_prototype_count(float(wildcards.fraction), image_count)
        return self._list_shards(
            paths.SHARD, wildcards, query_count, prototype_count, self.config.k
        )

    def get_duplicate_shard_files(self, wildcards: Wildcards) -> list[str]:
        """Return the shards of all stages, or none if one job can detect the duplicates."""
        metadata = _read_json(
            self._get_checkpoint_outputs("ingest", wildcards.name).ingest_metadata
        )
        shard_count = -(-metadata["image_count"] // self.config.search.shard_images)
        stages = PAIR_STAGES + FAMILY_STAGES if shard_count > 1 else ()
        return _list_duplicate_shards(wildcards.name, stages, shard_count)

    def get_earlier_stage_files(self, wildcards: Wildcards) -> list[str]:
        stages = list_earlier_stages(wildcards.stage)
        return _list_duplicate_shards(wildcards.name, stages, int(wildcards.shards))

    def get_field_shard_files(self, wildcards: Wildcards) -> list[str]:
        plan = self._build_plan(wildcards.name)
        query_count = plan.image_count if plan.reference else plan.unlabelled_count
        prototype_count = (plan.reference or plan).image_count
        k = FieldNeighborsKey(wildcards.by).k
        return self._list_shards(paths.FIELD_SHARD, wildcards, query_count, prototype_count, k)

    def _get_artifact_files(self, name: str, needs: Iterable[Need]) -> list[str]:
        files = []
        for file in self._build_plan(name).list_files(needs):
            dataset_name = (
                self.get_reference_name(name) if file.startswith(REFERENCE_PREFIX) else name
            )
            files.append(
                f"{paths.CACHE.format(name=dataset_name)}/{file.removeprefix(REFERENCE_PREFIX)}"
            )
        return files

    def make_artifact_inputs(self, *needs: Need) -> InputFunction:
        """Return an input function for the searches and fits that meet `needs`."""

        def get_files(wildcards: Wildcards) -> dict[str, Any]:
            name = wildcards.name
            files: dict[str, Any] = {"artifacts": self._get_artifact_files(name, needs)}
            if self._build_plan(name).is_searched(needs):
                files["order"] = paths.ORDER.format(name=name)
            if set(needs) & set(FIELD_NEEDS):
                files |= self._get_reference_files(name, order=paths.ORDER)
            return files

        return get_files

    def list_plain_list_files(self, name: str, waits_for_duplicates: bool) -> list[str]:
        """Return the files of `Need.PLAIN_RUNS`, which do not depend on the checkpoint `copies`."""
        plan = DatasetPlan.from_metadata(self._read_metadata(name), False, self.config, name)
        if waits_for_duplicates:
            self._get_checkpoint_outputs("copies", name)
        cache_directory = paths.CACHE.format(name=name)
        return [f"{cache_directory}/{file}" for file in plan.list_files([Need.PLAIN_RUNS])]

    def get_training_inputs(self, wildcards: Wildcards) -> dict[str, str]:
        files = {"features": paths.FEATURES} if wildcards.recogniser == "shape" else {}
        if wildcards.training == CLEANED:
            files["label_issues"] = paths.LABEL_ISSUES
        return {key: path.format(name=wildcards.name) for key, path in files.items()}

    # Figures

    def get_figure_inputs(self, section_name: str) -> dict[str, Any]:
        """Return the tables that a section's figures draw, and the results they come from."""
        section = self.all_sections[section_name]
        table_names = {figure.table for figure in section.figures if figure.table}
        first, *others = section.analyses
        analyses = [first, *(item for item in others if table_names & set(item.tables))]
        results = [paths.get_result_path(analysis.name) for analysis in analyses]
        return paths.get_table_paths(*sorted(table_names)) | {"results": results}

    @property
    def figure_formats(self) -> dict[str, tuple[str, ...]]:
        """The formats by rule suffix. A PDF that the config omits is still a target of its own."""
        if self.config.draws_pdf:
            return {"figures": ("png", "pdf")}
        return {"figures": ("png",), "pdf": ("pdf",)}

    def get_figure_outputs(
        self, report: Callable[..., str], section_name: str, *names: str, suffix: str = "figures"
    ) -> dict[str, str]:
        """Return the files of these figures. `report` marks one for Snakemake's own report."""
        section = self.all_sections[section_name]
        files = {}
        for figure in filter(None, (*section.figures, section.comparison)):
            if figure.name not in names:
                continue
            is_comparison = figure is section.comparison
            directory = paths.COMPARISON_DIRECTORY if is_comparison else paths.DATASET_DIRECTORY
            category = "Comparison" if is_comparison else "{name}"
            for file_format in self.figure_formats[suffix]:
                path = paths.get_figure_path(figure.name, file_format, directory)
                if file_format == "png":
                    caption = str(section.get_caption_file(figure))
                    path = report(path, caption, category, section.title, {"figure": figure.name})
                files[f"{figure.name}.{file_format}"] = path
        return files

    # The rules that `sections.smk` generates: all that the papers' rule files do not write out

    def list_generated_analysis_rules(self) -> list[tuple[str, Section, Analysis]]:
        return [
            (get_analysis_rule(analysis.name), section, analysis)
            for section in self.all_sections.values()
            for analysis in section.analyses
            if analysis.name not in ANALYSIS_RULES
        ]

    def list_generated_figure_rules(self) -> list[tuple[Section, str]]:
        """Return the section and the name suffix of each rule."""
        return [
            (section, suffix)
            for section in self.all_sections.values()
            for suffix in self.figure_formats
            if section.figures
            and (suffix == "pdf" or section.analyses[0].name not in ANALYSIS_RULES)
        ]

    @property
    def compared_sections(self) -> list[Section]:
        return [section for section in self.all_sections.values() if section.comparison]

    # Targets

    def _list_analyses(self, sections: Iterable[Section]) -> list[tuple[str, Section, Analysis]]:
        return [
            (name, section, analysis)
            for section in sections
            for name in self.get_dataset_names(section)
            for analysis in section.analyses
            if analysis.applies(self.config, name)
        ]

    def get_table_files(self, sections: Iterable[Section]) -> dict[str, str]:
        files: dict[str, str] = {}
        for name, _, analysis in self._list_analyses(sections):
            files |= _prefix_with_dataset(name, paths.get_table_paths(*analysis.tables))
        return files

    def get_png_files(self, sections: Iterable[Section]) -> dict[str, str]:
        """Return the PNG files of `sections`, by `SET/FIGURE.png`."""
        pairs = []
        for section in sections:
            names = self.get_dataset_names(section)
            pairs += [(name, figure) for name in names for figure in section.figures]
            if section.comparison and names:
                pairs.append(("comparison", section.comparison))
        return {
            f"{name}/{figure.name}.png": paths.get_figure_path(figure.name, "png").format(name=name)
            for name, figure in pairs
        }

    def get_section_outputs(self, sections: list[Section]) -> list[str]:
        """Return the tables and figures of `sections`."""
        png_files = list(self.get_png_files(sections).values())
        files = [*self.get_table_files(sections).values(), *png_files]
        if self.config.draws_pdf:
            files += [path.removesuffix("png") + "pdf" for path in png_files]
        return files

    def get_result_files(self, claims_only: bool = False) -> dict[str, Any]:
        """Return each data set's cache as `SET/KEY`, and its results as `SET/section/SECTION`."""
        files: dict[str, Any] = {}
        for name in self.names:
            files |= _prefix_with_dataset(name, paths.GLYPHS)
        # An audit tests no claims, unless claims.csv is requested as a target.
        is_extra_target = claims_only and not self.claim_files
        sections = self.all_sections.values() if is_extra_target else self.sections
        for name, section, analysis in self._list_analyses(sections):
            if not claims_only or analysis.tests_claims:
                path = paths.get_result_path(analysis.name).format(name=name)
                files.setdefault(f"{name}/section/{section.name}", []).append(path)
        return files

    def get_presets(self, labelled_only: bool = False) -> dict[str, str | None]:
        return {
            dataset.name: dataset.preset
            for dataset in self.config.datasets
            if dataset.role is Role.LABELLED or not labelled_only
        }

    @property
    def claim_files(self) -> list[str]:
        return ["results/claims.csv"] if self.config.should_test_claims(self.sections) else []

    def get_paper_outputs(self, paper: str) -> list[str]:
        sections = [section for section in self.all_sections.values() if section.paper == paper]
        overview = self.all_sections["overview"]
        # No paper uses the table `labels`, which has a row for each image.
        overview = replace(overview, analyses=(overview.get_analysis("overview"),))
        return self.get_section_outputs([overview, *sections])

    def get_page_settings(self) -> dict[str, Any]:
        texts = [
            [section.title, section.about, section.shown_tables, section.is_paper_section]
            + list(map(section.read_caption, filter(None, (*section.figures, section.comparison))))
            for section in self.sections
        ]
        return {
            "config": self.config.model_dump(mode="json"),
            "presets": self.get_presets(),
            "sections": [section.location for section in self.sections],
            "texts": texts,  # listed so that a changed caption reruns the page
        }
