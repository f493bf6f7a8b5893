"""The package versions that are recorded with a result."""

import platform
from importlib import metadata

__version__ = "0.3.0"
_RECORDED_PACKAGES = (
    "numpy numba llvmlite pandas pyarrow scipy scikit-learn matplotlib pillow snakemake"
)


def get_package_versions() -> dict[str, str]:
    version_by_package = {"glyphscope": __version__, "python": platform.python_version()}
    for package in _RECORDED_PACKAGES.split():
        for distribution in metadata.distributions(name=package):
            version_by_package.setdefault(package, distribution.version)
    return version_by_package
