"""What the fork server preloads: an audit's modules at startup, and others on first use."""

import io
from collections.abc import Callable
from functools import cache
from importlib import import_module

from glyphscope.sections.registry import load_all_sections
from glyphscope.steps.graph import STEPS


def _preload_steps(*names: str) -> None:
    for name in names:
        STEPS[name].preload()


def _import_section_modules(of_papers: bool, figures: bool) -> None:
    for section in load_all_sections().values():
        if bool(section.paper) == of_papers:
            analyses = [analysis.name for analysis in section.analyses]
            for module in ["figures"] if figures and section.figures else analyses:
                import_module(f"{section.package}.{module}")


def _load_plot_backend(file_format: str) -> None:
    """Draw one figure, which loads the backend and the fonts."""
    from glyphscope.report.plots.canvas import draw_placeholder
    from glyphscope.sections.drawing import save_figure

    save_figure(draw_placeholder("glyphs"), io.BytesIO(), file_format, 10)


@cache
def preload_readers() -> None:
    _preload_steps("ingest", "label")
    import_module("glyphscope.steps.file_store")
    import_module("glyphscope.io.readers.image_files")
    import_module("pandas").DataFrame().to_csv()
    # pandas and zipfile import these on first use, which each job would repeat.
    for module in "pyarrow.parquet", "pyarrow.dataset", "pyarrow.pandas_compat", "encodings.cp437":
        import_module(module)


def preload_kernels() -> None:
    """Load the numba kernels that jobs have compiled since the last call."""
    from glyphscope.utils.jit import load_cached_kernels

    _preload_steps("pack", "copies", "shard")
    load_cached_kernels()


@cache
def preload_analyses() -> None:
    _preload_steps("features", "train", "label_issues")
    import_module("glyphscope.sections.inputs")
    _import_section_modules(of_papers=False, figures=False)


@cache
def preload_plotting() -> None:
    _preload_steps("draw", "page")
    _import_section_modules(of_papers=False, figures=True)
    _load_plot_backend("png")


def preload_page_template() -> None:
    """Compile the template, which the last job would do while all other cores are idle."""
    from glyphscope.report.templates import load_page_template

    load_page_template()


@cache
def preload_papers() -> None:
    import_module("sklearn.model_selection")
    _preload_steps("tune", "classify", "sweep")
    _import_section_modules(of_papers=True, figures=False)
    _import_section_modules(of_papers=True, figures=True)
    _load_plot_backend("pdf")


STARTUP_PRELOADS: list[Callable[[], None]] = [
    preload_readers,
    preload_kernels,
    preload_analyses,
    preload_plotting,
    preload_page_template,
]
_PRELOADS_BY_STEP: dict[str, list[Callable[[], None]]] = {
    "ingest": [preload_readers],
    "label": [preload_readers],
    "analyse": [preload_kernels, preload_analyses],
    "draw": [preload_plotting],
    **dict.fromkeys(["pack", "copies", "order", "shard", "curve_points"], [preload_kernels]),
    **dict.fromkeys(["copies_stage", "field_shard", "field_coverage"], [preload_kernels]),
    **dict.fromkeys(["tune", "classify", "sweep"], [preload_papers, preload_kernels]),
}


def preload_for_step(step_name: str) -> None:
    for preload in _PRELOADS_BY_STEP.get(step_name, []):
        preload()
