"""Write all files of the bundle."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from glyphscope._version import get_package_versions
from glyphscope.bundle import contents
from glyphscope.bundle.figures import draw_item
from glyphscope.bundle.latex import Latex, format_code_point, render_template
from glyphscope.bundle.macros import VERDICT_KEYS, build_macros, format_fixed_point
from glyphscope.bundle.tables import render_table
from glyphscope.papers.citations import CITATIONS
from glyphscope.sections.drawing import save_figure
from glyphscope.sections.registry import load_section
from glyphscope.sections.result import DatasetResult

_DIGEST_LENGTH = 16  # hexadecimal digits


def _render_document(files: Sequence[contents.ItemFile], dataset_names: Sequence[str]) -> str:
    """Render the document from the names of files and data sets alone, so it holds no result."""
    included_items = {file.item for file in files}
    section_names = dict.fromkeys(file.item.section for file in files)
    return render_template(
        contents.DOCUMENT_FILE,
        papers=CITATIONS,
        files=files,
        missing_items=[item for item in contents.ITEMS if item not in included_items],
        sections={
            paper.id: [
                section
                for section in map(load_section, section_names)
                if section.paper
                and any(
                    (item.paper, item.section) == (paper, section.name) for item in included_items
                )
            ]
            for paper in CITATIONS
        },
        dataset_keys=contents.make_dataset_keys(dataset_names),
        verdict_keys=VERDICT_KEYS,
        raw=Latex,
    )


def _render_verdicts(claims: pd.DataFrame) -> str:
    def format_estimate(row: Mapping[str, Any]) -> list[str]:
        if pd.isna(row["ours"]):
            return []
        return [format_fixed_point(row[column]) for column in ("ours", "low", "high")]

    estimates = [format_estimate(row) for _, row in claims.iterrows()]
    rows = claims.astype(object).fillna("").assign(estimate=estimates).to_dict("records")
    claims_by_paper: dict[str, dict[str, list[Mapping[str, Any]]]] = {}
    for row in rows:
        claims_by_paper.setdefault(row["paper"], {}).setdefault(row["id"], []).append(row)
    return render_template(contents.VERDICTS_FILE, claims_by_paper=claims_by_paper)


def _flatten_config(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in sorted(config.items()):
        if isinstance(value, Mapping):
            yield from _flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)


def _hash_patterns(dataset: DatasetResult) -> str:
    """Return a digest of the bitmaps and labels, which does not depend on the source's path."""
    glyphs = dataset.glyphs
    digest = hashlib.sha256(np.ascontiguousarray(glyphs.bits).data)
    digest.update(glyphs.label_codes.astype("<i8").tobytes())
    digest.update(json.dumps(glyphs.classes).encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _render_provenance(datasets: Sequence[DatasetResult], config: Mapping[str, Any]) -> str:
    sources = [
        (
            dataset.title,
            f"{f'preset {dataset.preset}' if dataset.preset else 'own data'}; "
            f"fit {dataset.glyphs.recipe.fit}; "
            f"SHA-256 of bitmaps and labels {_hash_patterns(dataset)}",
        )
        for dataset in datasets
    ]
    versions = ", ".join(f"{name} {version}" for name, version in get_package_versions().items())
    blocks = {
        "Data": sources,
        "Settings": list(_flatten_config(config)),
        "Software": [("when the bundle was built", versions)],
    }
    return render_template(contents.PROVENANCE_FILE, blocks=blocks)


def _render_macros(macros: Mapping[str, Any], other_sources: Sequence[str]) -> str:
    """Render `macros`, with a fallback for each non-ASCII character of the bundle."""
    definitions = render_template(contents.MACROS_FILE, macros=macros, raw=Latex)
    characters = sorted(set(definitions).union(*other_sources))
    code_points = {
        Latex(character): format_code_point(character).removeprefix("U+")
        for character in characters
        if not character.isascii()
    }
    return definitions + render_template("fallbacks.tex", code_points=code_points)


def write_bundle(
    output_paths: Mapping[str, Path],
    names_by_analysis: Mapping[str, Sequence[str]],
    datasets: Sequence[DatasetResult],
    claims: pd.DataFrame,
    config: Mapping[str, Any],
) -> None:
    """Write the figures, the tables and the document.

    Args:
        output_paths: The path of each file, by its name in the bundle.
        names_by_analysis: The data sets of each configured analysis.
        datasets: The labelled data sets, with the results of those analyses.
        claims: The table `claims.csv`.
        config: The settings that the provenance lists, including `figures.font_size`.
    """
    files = contents.list_item_files(names_by_analysis)
    datasets_by_name = {dataset.name: dataset for dataset in datasets}
    sources = {
        contents.DOCUMENT_FILE: _render_document(files, list(datasets_by_name)),
        contents.VERDICTS_FILE: _render_verdicts(claims),
        contents.PROVENANCE_FILE: _render_provenance(datasets, config),
    }
    for file in files:
        file_datasets = [datasets_by_name[name] for name in file.dataset_names]
        if file.item.is_table:
            sources[file.name] = render_table(file.item, file_datasets)
        else:
            figure = draw_item(file.item, file_datasets, config["figures"]["font_size"])
            save_figure(figure, output_paths[file.name], "pdf")
    macros = build_macros([file.item for file in files], datasets, claims)
    sources[contents.MACROS_FILE] = _render_macros(macros, list(sources.values()))
    for name, source in sources.items():
        output_paths[name].write_text(source, "utf-8")
