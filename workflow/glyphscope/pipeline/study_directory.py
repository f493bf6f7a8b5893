"""Guards on a study's directory: one run at a time, and no overlap with its inputs."""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from glyphscope.errors import InputError
from glyphscope.io.entries import _resolve_path, _walk_linked_directories
from glyphscope.io.names import IMAGE_SUFFIXES

# Set to the directory that the command has locked on behalf of its Snakemake process.
LOCK_OWNER_VARIABLE = "GLYPHSCOPE_LOCKED"


def lock_study(directory: Path) -> IO[str]:
    """Lock `directory` until the returned file is closed, or the process ends."""
    (directory / ".snakemake").mkdir(parents=True, exist_ok=True)
    file = (directory / ".snakemake" / "glyphscope.lock").open("a")
    if os.environ.get(LOCK_OWNER_VARIABLE) == os.path.realpath(directory):
        return file
    with suppress(OSError):  # some shared file systems have no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"another run is working in {directory}; wait or stop it") from None
    return file


def _list_output_directories(study_directory: Path, names: Iterable[str]) -> list[Path]:
    directories = [study_directory / ".snakemake", study_directory / "results" / "provenance"]
    for name in [*names, "comparison"]:
        directories += [
            study_directory / "results" / name / subdirectory
            for subdirectory in ("cache", "tables", "figures")
        ]
        directories.append(study_directory / "logs" / name)
    return [_resolve_path(directory) for directory in directories]


def _contains_images(study_directory: Path, sources: list[Path]) -> bool:
    """Return True if the study directory contains images, which readers would skip."""
    for parent, subdirectories, files in os.walk(study_directory):
        output_names = ("results", "logs") if parent == str(study_directory) else ()
        subdirectories[:] = [
            name
            for name in subdirectories
            if name not in output_names and name[0] != "." and Path(parent, name) not in sources
        ]
        if any(name.lower().endswith(tuple(IMAGE_SUFFIXES)) for name in files):
            return True
    return False


def check_no_overlap(study_directory: Path, names: Iterable[str], inputs: Iterable[Path]) -> None:
    """Raise `InputError` if the study's outputs and `inputs` overlap.

    An existing study inside a data directory is allowed if it contains no images.
    """
    study_directory = _resolve_path(study_directory)
    inputs = list(inputs)
    output_directories = _list_output_directories(study_directory, names)
    has_run = any(study_directory.glob("results/*/cache/*"))
    for input_path in inputs:
        for source in (
            [_resolve_path(input_path)] if has_run else _walk_linked_directories(input_path)
        ):
            if any(source.is_relative_to(directory) for directory in output_directories):
                raise InputError(
                    f"{input_path} lies where the study writes; move or copy it elsewhere"
                )
            if not any(directory.is_relative_to(source) for directory in output_directories):
                continue
            is_existing_study = has_run and study_directory.is_relative_to(source)
            if not is_existing_study or (
                study_directory != source
                and _contains_images(study_directory, [*map(_resolve_path, inputs)])
            ):
                raise InputError(
                    f"a study in {study_directory} would write into its data, {input_path}; "
                    "give it a directory outside the data (-o)"
                )
