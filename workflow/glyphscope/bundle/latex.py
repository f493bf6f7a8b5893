"""Render LaTeX templates, in which every value is escaped unless it is marked as `Latex`."""

import re
import unicodedata
from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from glyphscope.bundle import TEMPLATE_DIRECTORY

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # After `\\` or a rule, these would start an optional argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "\u2212": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}
_INSIDE_LIGATURE = re.compile(r"(?<=([-,']))(?=\1)")


class Latex(str):
    """LaTeX source, which a template does not escape."""


def format_code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def _escape_character(character: str) -> str:
    if not character.isprintable():
        return f"{{[}}{format_code_point(character)}{{]}}"
    return _REPLACEMENTS.get(character, character)


def escape_latex(value: Any) -> Latex:
    r"""Return LaTeX that typesets `str(value)`. Printable non-ASCII characters stay UTF-8.

    >>> print(escape_latex("50% of a_b--c"))
    50\% of a\_b-{}-c
    """
    if isinstance(value, Latex):
        return value
    text = "".join(map(_escape_character, unicodedata.normalize("NFC", str(value))))
    return Latex(_INSIDE_LIGATURE.sub("{}", text))


@cache
def _create_environment() -> Environment:
    return Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        block_start_string="<%",
        block_end_string="%>",
        variable_start_string="<<",
        variable_end_string=">>",
        comment_start_string="<#",
        comment_end_string="#>",
        finalize=escape_latex,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_template(file_name: str, **values: Any) -> str:
    return _create_environment().get_template(file_name).render(values)
