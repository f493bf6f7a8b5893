"""The inputs, outputs and rerun conditions of the rule `paper_bundle`."""

import hashlib
from pathlib import Path
from typing import Any

from glyphscope.bundle import TEMPLATE_DIRECTORY
from glyphscope.bundle.contents import COMMON_FILES, list_item_files
from glyphscope.errors import InputError
from glyphscope.pipeline.study import Study, Wildcards
from glyphscope.steps import paths

_DIRECTORY = "results/paper"
# Not an output of the rule, since Snakemake deletes those before the job could read it.
_MANIFEST = "results/provenance/paper_files.json"


class BundleJob:
    def __init__(self, study: Study) -> None:
        self._study = study
        # Like claims.csv, the bundle of a study that is only an audit covers all sections.
        sections = study.sections if study.claim_files else study.all_sections.values()
        self.names_by_analysis = {
            analysis.name: [
                name
                for name in study.get_presets(labelled_only=True)
                if analysis.applies(study.config, name)
            ]
            for section in sections
            for analysis in section.analyses
        }
        self._files = list_item_files(self.names_by_analysis)
        self._sections = {
            file.item.section: study.all_sections[file.item.section] for file in self._files
        }
        self.context = {"directory": _DIRECTORY, "manifest": _MANIFEST}

    @property
    def outputs(self) -> dict[str, str]:
        names = [*COMMON_FILES, *(file.name for file in self._files)]
        return {name: f"{_DIRECTORY}/{name}" for name in names}

    def get_inputs(self, wildcards: Wildcards) -> dict[str, Any]:
        """Return the inputs as `SET/KEY`, and each section's results as `SET/section/SECTION`."""
        if not self._files:
            raise InputError("paper_bundle needs a labelled data set, but `datasets` has none")
        inputs: dict[str, Any] = {}
        for file in self._files:
            section = self._sections[file.item.section]
            # A section's first analysis supplies its headline and its `not_possible`.
            analyses = section.analyses[0], section.get_analysis(file.item.analysis)
            tables = [table for analysis in analyses for table in analysis.tables]
            for name in file.dataset_names:
                for key, path in (paths.GLYPHS | paths.get_table_paths(*tables)).items():
                    inputs[f"{name}/{key}"] = path.format(name=name)
                results = inputs.setdefault(f"{name}/section/{section.name}", [])
                for analysis in analyses:
                    path = paths.get_result_path(analysis.name).format(name=name)
                    if path not in results:
                        results.append(path)
        return inputs

    @property
    def config_keys(self) -> list[str]:
        """The config keys that the bundle's provenance lists, and the one that its figures use."""
        section_keys = [key for section in self._sections.values() for key in section.settings]
        return ["fractions", "seeds", "k", "search.max_queries", *section_keys, "figures.font_size"]

    @property
    def code_files(self) -> list[Path]:
        """The sections' modules that the step loads by name, which no import statement shows."""
        return [
            section.directory / file_name
            for section in self._sections.values()
            for file_name in ("__init__.py", "figures.py", "page.py")
        ]

    def hash_text_files(self, wildcards: Wildcards) -> str:
        """Return a digest of the templates and captions, which the code digest does not cover."""
        files = sorted(TEMPLATE_DIRECTORY.glob("*.tex"))
        for section in self._sections.values():
            files += sorted(section.directory.glob("captions/*.rst"))
        return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
