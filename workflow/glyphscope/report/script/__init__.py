"""The page's JavaScript modules, which are bundled because a `file:` page cannot import."""

import re
from pathlib import Path

# In dependency order. They share one scope in the bundle, so top-level names must be unique.
_MODULES = """dom images search gallery_dialog galleries csv storage choices catalog migration
    decisions review_item review_files review_batch review commands main"""


def bundle_script() -> str:
    """Return the concatenated modules, without their `import` statements and `export` keywords."""
    directory = Path(__file__).parent
    source = "".join((directory / f"{name}.js").read_text("utf-8") for name in _MODULES.split())
    return re.sub(r"^import [^;]*;\n|^export ", "", source, flags=re.MULTILINE)
