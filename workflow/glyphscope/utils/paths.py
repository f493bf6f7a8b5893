"""The paths of the workflow, and of the per-user cache of downloads and compiled code."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the workflow inside the package; a checkout has it two levels above the package.
WORKFLOW_ROOT = (
    _PACKAGE_DIRECTORY / "study"
    if (_PACKAGE_DIRECTORY / "study").is_dir()
    else _PACKAGE_DIRECTORY.parents[1]
)
SNAKEFILE = str(WORKFLOW_ROOT / "workflow" / "Snakefile")


def get_user_cache_directory() -> Path:
    return Path(os.environ.get("GLYPHSCOPE_CACHE") or user_cache_path("glyphscope")).expanduser()
