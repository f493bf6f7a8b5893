"""The PNG comment that marks a placeholder figure. Reading it does not need matplotlib."""

PLACEHOLDER_COMMENT = "glyphscope: nothing to show"


def is_placeholder_png(png: bytes) -> bool:
    return PLACEHOLDER_COMMENT.encode() in png[:200]
