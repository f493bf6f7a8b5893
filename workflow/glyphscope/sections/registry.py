"""The registry of sections, in the order of the report."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from glyphscope.errors import InputError
from glyphscope.sections.section import Section

BUILT_IN = (
    "overview",
    "transfer",
    "differences",
    "kinds",
    "recognisers",
    "duplicates",
    "leakage",
    "suspects",
    "recogniser_forecast",
    "spending",
    "label_next",
    "splits",
    "errors",
    "forecast",
    "error_law",
    "distances",
    "outliers",
    "inpainting",
    "classifiers",
    "pca",
    "shape",
)


def _import_user_package(directory: Path) -> ModuleType:
    init_file = directory.absolute() / "__init__.py"
    name = f"glyphscope_section_{directory.name}"
    if not init_file.is_file() or not directory.name.isidentifier() or directory.name in BUILT_IN:
        raise InputError(
            f"sections: {directory} must be a directory with an __init__.py and a name of "
            "letters, digits and `_` that no built-in section has"
        )
    if getattr(sys.modules.get(name), "__file__", None) != str(init_file):
        for module_name in [module for module in sys.modules if module.startswith(f"{name}.")]:
            del sys.modules[module_name]  # they belong to another directory of the same name
        spec = util.spec_from_file_location(name, init_file)
        assert spec and spec.loader
        sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def load_section(location: str) -> Section:
    """Load a built-in section by its name, or a user's section by its directory."""
    if location in BUILT_IN:
        package = import_module(f"{__package__}.{location}")
    else:
        package = _import_user_package(Path(location).expanduser())
    if not isinstance(section := getattr(package, "SECTION", None), Section):
        raise InputError(f"sections: {package.__file__} must define SECTION, a Section")
    return replace(
        section, location=location, package=package.__name__, directory=Path(package.__path__[0])
    )


def load_all_sections(user_directories: Iterable[str] = ()) -> dict[str, Section]:
    """Return the built-in sections and those in `user_directories`, by name."""
    sections = list(map(load_section, [*BUILT_IN, *user_directories]))
    for category, names in (
        ("section", [section.name for section in sections]),
        ("analysis", [analysis.name for section in sections for analysis in section.analyses]),
        ("table", [table for section in sections for table in section.tables]),
        ("figure", [figure.name for section in sections for figure in section.figures]),
    ):
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise InputError(
                f"sections: two have a {category} called `{duplicates[0]}`; rename yours"
            )
    return {section.name: section for section in sections}
