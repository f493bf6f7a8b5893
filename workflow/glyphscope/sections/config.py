"""Resolve a config against the available sections, which add keys of their own."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import create_model

from glyphscope.config.fields import Listed, validate_settings
from glyphscope.config.settings import CommonSettings, UserSections
from glyphscope.errors import InputError
from glyphscope.sections.registry import load_all_sections
from glyphscope.sections.section import Section


def create_config_model(sections: Mapping[str, Section]) -> type[CommonSettings]:
    fields: dict[str, Any] = {
        key: (model, model())
        for section in sections.values()
        for key, model in section.settings.items()
    }
    fields["analyses"] = Annotated[list[Literal[tuple(sections)]], Listed], []  # type: ignore[misc]
    return create_model("Config", __base__=CommonSettings, **fields)


def _select_section_names(config: CommonSettings, sections: Mapping[str, Section]) -> list[str]:
    paper_section_names = {name for name, section in sections.items() if section.paper}
    if "analyses" in config.model_fields_set:
        names = {"overview", *config.analyses} | (paper_section_names if config.papers else set())
    else:
        names = set(sections) - (paper_section_names if config.papers is False else set())
    names |= {dependency for name in names for dependency in sections[name].brings}
    return [name for name in sections if name in names]


def resolve_config(raw_config: Mapping[str, Any]) -> tuple[CommonSettings, dict[str, Section]]:
    """Return the validated config with its defaults, and all available sections by name."""
    sections = load_all_sections(
        validate_settings(UserSections, {"sections": raw_config.get("sections") or []}).sections
    )
    config = validate_settings(create_config_model(sections), raw_config)
    config.analyses = _select_section_names(config, sections)
    names = [dataset.name for dataset in config.datasets]
    for name in config.model_dump()["classifiers"]["on_whole_set"]:
        if name not in names:
            raise InputError(f"classifiers.on_whole_set: no data set is called `{name}`")
    return config, sections
