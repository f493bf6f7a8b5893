"""Understand a set of labelled glyphs. `docs/python.md` describes these names."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glyphscope._audit import Audit, audit
    from glyphscope._version import __version__
    from glyphscope.dataset.glyphs import Glyphs
    from glyphscope.dataset.load import load
    from glyphscope.errors import InputError
    from glyphscope.exporters.api import Export, export
    from glyphscope.recognisers.classifier import GlyphClassifier
    from glyphscope.search.api import Index, neighbors
    from glyphscope.search.results import MISSING, Neighbors
    from glyphscope.utils.paths import SNAKEFILE

__all__ = [
    "__version__",
    "Audit",
    "Export",
    "GlyphClassifier",
    "Glyphs",
    "Index",
    "InputError",
    "MISSING",
    "Neighbors",
    "SNAKEFILE",
    "audit",
    "export",
    "load",
    "neighbors",
]

_LAZY_IMPORTS = {
    "__version__": "glyphscope._version:__version__",
    "Audit": "glyphscope._audit:Audit",
    "audit": "glyphscope._audit:audit",
    "Export": "glyphscope.exporters.api:Export",
    "export": "glyphscope.exporters.api:export",
    "GlyphClassifier": "glyphscope.recognisers.classifier:GlyphClassifier",
    "Glyphs": "glyphscope.dataset.glyphs:Glyphs",
    "load": "glyphscope.dataset.load:load",
    "InputError": "glyphscope.errors:InputError",
    "SNAKEFILE": "glyphscope.utils.paths:SNAKEFILE",
    "Index": "glyphscope.search.api:Index",
    "MISSING": "glyphscope.search.results:MISSING",
    "Neighbors": "glyphscope.search.results:Neighbors",
    "neighbors": "glyphscope.search.api:neighbors",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use. Every job imports this package, and few need numba."""
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'glyphscope' has no attribute {name!r}")
    return resolve_name(_LAZY_IMPORTS[name])


def __dir__() -> list[str]:
    return __all__
