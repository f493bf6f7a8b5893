"""The steps that turn artifacts into tables, figures, verdicts and the report page."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glyphscope.sections.registry import load_section
from glyphscope.sections.section import Analysis, Figure, Section
from glyphscope.steps.step import ArtifactStore, Job, Outputs, declare_step, get_dotted_value

if TYPE_CHECKING:
    from glyphscope.sections.result import DatasetResult, Result


def run_analysis(store: ArtifactStore, section: Section, analysis: Analysis) -> "Result":
    """Run `analysis` on the artifacts and config of `store`."""
    from glyphscope.sections.inputs import Inputs, compute_result

    glyphs = store.ordered_glyphs if store.plan.is_searched(analysis.needs) else store.glyphs
    settings = {key: get_dotted_value(store.config, key) for key in analysis.settings}
    reference = store.reference.ordered_glyphs if store.reference else None
    inputs = Inputs(
        glyphs,
        settings,
        store.threads,
        store.plan,
        analysis.needs,
        store.get,
        reference,
        store.memoize,
    )
    return compute_result(section, analysis, inputs)


def _encode_result(result: "Result") -> dict[str, Any]:
    """Return all of `result` except its tables, as arrays."""
    import numpy as np

    findings = [item if isinstance(item, str) else vars(item) for item in result.findings]
    text = json.dumps([findings, result.estimates, result.not_possible]).encode()
    return {**result.arrays, "text": np.frombuffer(text, np.uint8)}


def _load_section_result(result_paths: Iterable[str], files: Mapping[str, Any]) -> "Result":
    """Merge the results of a section's analyses with the tables among `files`."""
    import numpy as np

    from glyphscope.sections.result import Finding, Result, merge_results
    from glyphscope.stats.intervals import Estimate
    from glyphscope.steps.file_store import LazyMapping
    from glyphscope.tables import read_table

    results = []
    for path in result_paths:
        arrays = dict(np.load(path))
        findings, estimates, not_possible = json.loads(arrays.pop("text").tobytes())
        findings = [item if isinstance(item, str) else Finding(**item) for item in findings]
        estimates = {name: Estimate(*values) for name, values in estimates.items()}
        results.append(Result({}, findings, estimates, arrays, not_possible))
    paths = (path for path in files.values() if isinstance(path, str) and path.endswith(".csv"))
    tables = LazyMapping({Path(path).stem: path for path in paths}, read_table)
    return merge_results([*results, Result(tables)])


def load_dataset_results(job: Job) -> list["DatasetResult"]:
    """Load each data set's results from the inputs `SET/KEY` and `SET/section/SECTION`."""
    from glyphscope.sections.result import DatasetResult
    from glyphscope.steps.file_store import filter_by_prefix, load_cached_glyphs

    dataset_results = []
    for name, preset in job.settings["presets"].items():
        files = filter_by_prefix(job.input, f"{name}/")
        results = {
            section_name: _load_section_result(paths, files)
            for section_name, paths in filter_by_prefix(files, "section/").items()
        }
        dataset_results.append(DatasetResult(name, preset, load_cached_glyphs(files), results))
    return dataset_results


@declare_step("analyse", "Analysing {name}")
def write_analysis(job: Job, store: ArtifactStore) -> Outputs:
    section = load_section(job.settings["section"])
    result = run_analysis(store, section, section.get_analysis(job.settings["analysis"]))
    tables = {
        name: result.tables[path.stem] for name, path in job.output.items() if path.suffix == ".csv"
    }
    return {**tables, "result": _encode_result(result)}


@declare_step("compare", "Comparing the sets")
def concatenate_tables(job: Job) -> Outputs:
    from glyphscope.sections.inputs import concat_datasets
    from glyphscope.tables import read_table

    tables = dict(zip(job.settings["datasets"], map(read_table, job.input["tables"]), strict=True))
    return {"table": concat_datasets(tables)}


@declare_step("draw", "Drawing the figures")
def draw_figures(job: Job) -> Outputs:
    from glyphscope.sections.drawing import draw_comparison_figure, draw_section_figure, save_figure
    from glyphscope.steps.file_store import load_cached_glyphs
    from glyphscope.tables import read_table

    section = load_section(job.settings["section"])
    font_size = job.config["figures"]["font_size"]
    if name := job.wildcards.get("name"):
        glyphs = load_cached_glyphs(job.input)
        result = _load_section_result(job.input["results"], job.input)
    for declaration in (Figure(**fields) for fields in job.settings["figures"]):
        if name:
            figure = draw_section_figure(section, declaration, name, glyphs, result, font_size)
        else:
            figure = draw_comparison_figure(section, read_table(job.input["table"]), font_size)
        for path in job.output.values():
            if path.stem == declaration.name:
                save_figure(figure, path, path.suffix[1:], job.config["figures"]["dpi"])
    return {}


@declare_step("claims", "Testing the papers' claims")
def judge_claims(job: Job) -> Outputs:
    from glyphscope.papers.claims import build_claims_table

    return {"claims": build_claims_table(load_dataset_results(job))}


@declare_step("page", "Writing the report")
def write_report(job: Job) -> Outputs:
    from dataclasses import replace

    from glyphscope.sections.rendering import Report, format_report, render_report, serialize_report
    from glyphscope.sections.summary import CommandFormatter, ReportSummary
    from glyphscope.steps import job_logs
    from glyphscope.steps.corrections_store import read_withdrawn
    from glyphscope.steps.run_diff import describe_changes
    from glyphscope.tables import read_table

    config = job.settings["config"]
    sections = list(map(load_section, job.settings["sections"]))
    dataset_results = load_dataset_results(job)
    glyphs = {result.name: result.glyphs for result in dataset_results}
    change_messages = describe_changes(dataset_results, Path(job.context["state_path"]))
    reference_names = {dataset["reference"] for dataset in config["datasets"]}
    summaries = [
        ReportSummary(
            replace(result, reference=glyphs.get(dataset["reference"])),
            sections,
            change_messages[result.name],
            is_reference=result.name in reference_names,
        )
        for result, dataset in zip(dataset_results, config["datasets"], strict=True)
    ]
    report = Report(
        summaries,
        sections,
        read_figure_png=lambda name, figure: Path(job.input[f"{name}/{figure}.png"]).read_bytes(),
        config=config,
        commands=CommandFormatter(True, job.context["options"], len(dataset_results) > 1),
        claims=read_table(*job.input["claims"]) if job.input.get("claims") else None,
        costs=job_logs.read_job_costs(Path(job.context["logs"]), list(glyphs)),
        withdrawn={name: read_withdrawn(Path(), name) for name in glyphs},
    )
    return {
        "page": render_report(report),
        "findings": format_report(report),
        "summary": serialize_report(report),
    }
