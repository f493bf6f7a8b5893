"""Format labels for figures: find fonts for their characters, or use Unicode names."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from matplotlib import font_manager, rcParams
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

_DEFAULT_MAX_LABEL_LENGTH = 16  # characters, unless labels need more to stay distinct
# These fonts map characters to boxes or unrelated symbols.
_EXCLUDED_FONT_PREFIXES = ("Last Resort", "cm", "STIXNonUni", "STIXSize")
_max_label_length = ContextVar("max_label_length", default=_DEFAULT_MAX_LABEL_LENGTH)
_fallback_fonts: dict[str, None] = {}  # an ordered set


@cache
def _can_draw(character: str) -> bool:
    """Return True if a font has `character`, and add that font to `_fallback_fonts`."""
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda font: (font.name != "DejaVu Sans", font.name)
    )
    for font in fonts:
        if (
            font.style != "normal"
            or font.weight != 400
            or font.name.startswith(_EXCLUDED_FONT_PREFIXES)
        ):
            continue
        try:
            glyph_index = FT2Font(font.fname).get_char_index(ord(character))
        except (OSError, RuntimeError):
            continue
        if glyph_index:
            _fallback_fonts[font.name] = None
            return True
    return False


def _get_character_name(character: str) -> str:
    """Return a name such as `hiragana ko`, or the code point for ideographs, which have none."""
    unicode_name = unicodedata.name(character, "").lower().replace(" letter ", " ")
    return (
        unicode_name
        if unicode_name and "ideograph" not in unicode_name
        else f"U+{ord(character):04X}"
    )


def replace_missing_characters(text: str) -> str:
    """Replace each character of `text` that no font can draw with its Unicode name."""
    fragments = [
        character
        if character.isprintable() and _can_draw(character)
        else f"{_get_character_name(character)} "
        for character in text
    ]
    return "".join(fragments).strip() or "space"


def _truncate_label(label: str, max_length: int) -> str:
    """Elide the middle of `label` to fit `max_length`, since labels often differ at the end."""
    half_length = max_length // 2
    return (
        label if len(label) <= max_length else f"{label[:half_length]}…{label[1 - half_length :]}"
    )


@contextmanager
def keep_labels_distinct(labels: Sequence[str]) -> Iterator[None]:
    """Within this context, truncate labels only so far that `labels` stay distinct."""
    max_length = _DEFAULT_MAX_LABEL_LENGTH
    while len({_truncate_label(label, max_length) for label in labels}) < len(set(labels)):
        max_length += 4
    token = _max_label_length.set(max_length)
    try:
        yield
    finally:
        _max_label_length.reset(token)


def format_label(label: str) -> str:
    """Return `label` truncated, and with only characters that a font can draw."""
    return replace_missing_characters(_truncate_label(label, _max_label_length.get()))


def apply_fallback_fonts(figure: Figure) -> None:
    """Add the fonts that labels have required as fallbacks to each text of `figure`."""
    for text in figure.findobj(Text):
        text.set_fontfamily([*rcParams["font.family"], *_fallback_fonts])
