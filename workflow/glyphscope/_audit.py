"""`audit` and its result: the sections of a study, run in memory."""

import html
import io
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from glyphscope.config.settings import CommonSettings
from glyphscope.dataset.glyphs import Glyphs, select_unlabelled
from glyphscope.dataset.load import renormalise_like
from glyphscope.errors import InputError
from glyphscope.report.page import to_png_data_url
from glyphscope.sections.config import resolve_config
from glyphscope.sections.inputs import concat_datasets
from glyphscope.sections.registry import BUILT_IN, load_section
from glyphscope.sections.rendering import Report, render_report
from glyphscope.sections.result import DatasetResult
from glyphscope.sections.section import Figure, Section
from glyphscope.sections.summary import (
    CommandFormatter,
    ReportSummary,
    format_summaries,
    format_summary_lines,
    serialize_summaries,
)
from glyphscope.steps.memory_store import MemoryStore
from glyphscope.utils.atomic import open_atomic
from glyphscope.utils.parallel import resolve_thread_count

if TYPE_CHECKING:
    import matplotlib.figure


_NOTEBOOK_FIGURES = ("samples", "class_errors", "forecast", "suspects", "kinds")

Files = dict[str, Any]  # `predictions` and `embeddings`: each a path, values in memory, or None


class Audit:
    """The result of `audit`. Its `repr`, in a terminal or a notebook, is the report's summary.

    It can be pickled. After unpickling, figures, the summary and the report need the directory of
    any custom section to be at the same absolute path.

    Attributes:
        tables: A DataFrame for each of a study's tables, by name. With the papers' sections there
            is also `claims`.
        findings: The sentences of each section, by section name, with the headline first.
        figures: The names that `figure` accepts.
    """

    def __init__(
        self, dataset: DatasetResult, sections: list[Section], config: CommonSettings
    ) -> None:
        results = dataset.results
        self._dataset = dataset
        self._sections = sections
        self._section_locations = [
            section.name if section.name in BUILT_IN else str(section.directory)
            for section in sections
        ]
        # The config's class is created at run time, so only its values can be pickled.
        self._settings = config.model_dump(mode="json", exclude={"datasets"})
        self.findings = {
            section.name: section.render_findings(results[section.name]) for section in sections
        }
        self.tables: dict[str, pd.DataFrame] = {
            name: results[section.name].tables[name]
            for section in sections
            for name in section.tables
            if name in results[section.name].tables
        }
        if config.should_test_claims(sections):
            from glyphscope.papers.claims import build_claims_table

            self.tables["claims"] = build_claims_table([dataset])
        self.figures = list(self._figure_declarations)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties: a `Section` may hold lambdas, and is reloaded on demand."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    @cached_property
    def _sections(self) -> list[Section]:
        return [load_section(location) for location in self._section_locations]

    @cached_property
    def _summary(self) -> ReportSummary:
        return ReportSummary(self._dataset, self._sections)

    @cached_property
    def _figure_declarations(self) -> dict[str, tuple[Section, Figure]]:
        return {
            figure.name: (section, figure)
            for section in self._sections
            for figure in filter(None, [*section.figures, section.comparison])
        }

    @property
    def summary(self) -> dict[str, Any]:
        """The verdict, checks, scores and findings: one dataset's entry in `summary.json`."""
        summary: dict[str, Any] = serialize_summaries([self._summary])["sets"][self._dataset.name]
        return summary

    def figure(self, name: str) -> "matplotlib.figure.Figure":
        """Draw one of the audit's figures.

        Args:
            name: One of `figures`.

        Returns:
            A new matplotlib figure, which the caller may modify.

        Example:
            >>> import glyphscope, numpy as np
            >>> images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
            >>> glyphs = glyphscope.load(images, ["a", "b"] * 10, ink="light", fit="frame")
            >>> figure = glyphscope.audit(glyphs, analyses=[]).figure("classes")
            >>> figure.set_size_inches(4, 3)
        """
        from glyphscope.sections.drawing import draw_comparison_figure, draw_section_figure

        if name not in self._figure_declarations:
            raise InputError(f"unknown figure name `{name}`; use {', '.join(self.figures)}")
        section, figure = self._figure_declarations[name]
        dataset = self._dataset
        result = dataset.results[section.name]
        font_size = self._settings["figures"]["font_size"]
        if figure is section.comparison:
            table = concat_datasets({dataset.name: result.tables[str(figure.table)]})
            return draw_comparison_figure(section, table, font_size)
        return draw_section_figure(section, figure, dataset.name, dataset.glyphs, result, font_size)

    def _render_png(self, name: str) -> bytes:
        from glyphscope.sections.drawing import save_figure

        buffer = io.BytesIO()
        save_figure(self.figure(name), buffer, "png", self._settings["figures"]["dpi"])
        return buffer.getvalue()

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one self-contained HTML page.

        Args:
            path: The output file, which is replaced atomically.

        Example:
            >>> import tempfile, glyphscope, numpy as np
            >>> images = np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8)
            >>> glyphs = glyphscope.load(images, ["a", "b"] * 10, ink="light", fit="frame")
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     glyphscope.audit(glyphs, analyses=[]).save_report(f"{directory}/report.html")
        """
        report = Report(
            [self._summary],
            self._sections,
            lambda _, figure_name: self._render_png(figure_name),
            self._settings,
            claims=self.tables.get("claims"),
        )
        with open_atomic(Path(path).expanduser()) as file:
            file.write(render_report(report))

    def __repr__(self) -> str:
        return format_summaries([self._summary], CommandFormatter()).rstrip()

    @cached_property
    def _figures_html(self) -> str:
        declarations = self._figure_declarations
        return "".join(
            f'<img alt="{name}" width="600" src="{to_png_data_url(self._render_png(name))}">'
            for name in _NOTEBOOK_FIGURES
            if name in declarations
            and not self._dataset.results[declarations[name][0].name].not_possible
        )

    def _repr_html_(self) -> str:
        heading, *lines = map(html.escape, format_summary_lines(self._summary, CommandFormatter()))
        items = "".join(f"<li>{line.strip()}</li>" for line in lines if line)
        names = html.escape(
            f"Tables: {', '.join(self.tables)}. Figures: {', '.join(self.figures)}."
        )
        return f"<p><b>{heading}</b></p><ul>{items}</ul>{self._figures_html}<p>{names}</p>"


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _split_pairs(files: Files) -> tuple[Files, Files]:
    """Split each pair in `files` into the reference's value and the field set's."""
    pairs = {key: (None, None) if pair is None else pair for key, pair in files.items()}
    for key, pair in pairs.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise InputError(
                f"with a `reference`, `{key}` is a pair: (the reference's, this set's); "
                f"got {type(pair).__name__}"
            )
    reference_files = {key: pair[0] for key, pair in pairs.items()}
    field_files = {key: pair[1] for key, pair in pairs.items()}
    return reference_files, field_files


def _build_audit_config(
    settings: dict[str, Any], papers: bool, dataset_files: list[tuple[dict[str, Any], Files]]
) -> tuple[CommonSettings, list[Section]]:
    """Return the resolved config, and the sections that apply to the last data set."""
    datasets = [
        dataset
        | {
            key: os.fspath(value) if _is_file(value) else "in memory"
            for key, value in files.items()
            if value is not None
        }
        for dataset, files in dataset_files
    ]
    config, all_sections = resolve_config(settings | {"papers": papers, "datasets": datasets})
    selected_sections = (all_sections[key] for key in config.analyses)
    return config, [
        section for section in selected_sections if config.datasets[-1].role in section.roles
    ]


def _create_store(
    glyphs: Glyphs,
    name: str,
    config: CommonSettings,
    threads: int,
    files: Files,
    reference: MemoryStore | None = None,
) -> MemoryStore:
    values = {key: value for key, value in files.items() if not _is_file(value)}
    return MemoryStore(glyphs, name, config, threads, reference, values)


def audit(
    glyphs: Glyphs,
    *,
    reference: Glyphs | None = None,
    papers: bool = False,
    name: str = "glyphs",
    threads: int | None = None,
    predictions: Any = None,
    embeddings: Any = None,
    **settings: Any,
) -> Audit:
    """Audit a data set in memory, as `glyphscope run` does on disk.

    Args:
        glyphs: A data set from `load`, of N images. One without labels gets its duplicates, junk
            and clusters.
        reference: A labelled data set to compare it with, as `glyphscope compare` does.
        papers: Whether to add the papers' sections and claims.
        name: The data set's name in figures and in the report.
        threads: The number of threads; all cores by default.
        predictions: Your recogniser's out-of-fold labels, shape (N,), or probabilities, shape
            (N, classes), in the order of `glyphs.ids`; or a file or DataFrame with ids.
        embeddings: Shape (N, dimensions), or a file or DataFrame with ids. With a `reference`,
            both this and `predictions` take a pair: the reference's, then this data set's.
        settings: Any config key, such as `k=10`, `analyses=["suspects"]` or
            `recognisers={"mine": MyClass}`.

    Returns:
        The tables, findings and figures.

    Example:
        >>> import glyphscope
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits()
        >>> glyphs = glyphscope.load(digits.images[:300] / 16, digits.target[:300])
        >>> result = glyphscope.audit(glyphs, analyses=["overview"])
        >>> int(result.tables["classes"]["count"].sum())
        300
    """
    for argument in [glyphs] if reference is None else [glyphs, reference]:
        if not isinstance(argument, Glyphs):
            raise InputError(f"audit takes what `load` gives, not a {type(argument).__name__}")
    if load_keys := sorted({"datasets", "normalise"} & set(settings)):
        raise InputError(
            f"`{load_keys[0]}` is no setting of an audit; give such settings to `load`"
        )
    threads = resolve_thread_count(threads)
    dataset: dict[str, Any] = {"name": name, "path": "."}
    files = {"predictions": predictions, "embeddings": embeddings}
    if reference is None:
        glyphs = select_unlabelled(glyphs, include_unlabelled=not glyphs.classes)
        dataset |= {} if glyphs.classes else {"labels": False}
        config, sections = _build_audit_config(settings, papers, [(dataset, files)])
        store = _create_store(glyphs, name, config, threads, files)
    else:
        if not reference.classes:
            raise InputError("the `reference` needs labels, and has none; give them to `load`")
        glyphs = renormalise_like(glyphs, reference, threads)
        reference_files, files = _split_pairs(files)
        reference_dataset = {
            "name": "training set" if name.lower() == "reference" else "reference",
            "path": ".",
        }
        dataset["reference"] = reference_dataset["name"]
        config, sections = _build_audit_config(
            settings, papers, [(reference_dataset, reference_files), (dataset, files)]
        )
        reference_store = _create_store(
            select_unlabelled(reference, False),
            reference_dataset["name"],
            config,
            threads,
            reference_files,
        )
        store = _create_store(glyphs, name, config, threads, files, reference_store)
    reference = store.reference.glyphs if store.reference else None
    dataset_result = DatasetResult(name, None, glyphs, store.compute_results(sections), reference)
    return Audit(dataset_result, sections, config)
