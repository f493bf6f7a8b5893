"""Write files and directories atomically.

Job launch imports this module, so it must not import numpy.
"""

import errno
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from glyphscope.errors import InputError

_TEMPORARY_PREFIX = ".glyphscope-export-"


@contextmanager
def replace_all_atomic(files: Iterable[Path], is_exclusive: bool = True) -> Iterator[list[Path]]:
    """Yield a temporary path for each of `files`, and rename them all once the block succeeds.

    The temporary files are in a directory of this process. If `is_exclusive`, the directories of
    earlier writers are removed first, so that an orphan of a killed run cannot replace `files`.
    """
    first_path, *_ = paths = list(files)
    first_path.parent.mkdir(parents=True, exist_ok=True)
    for stale_directory in (
        first_path.parent.glob(f".{glob.escape(first_path.name)}.*.draft") if is_exclusive else ()
    ):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with tempfile.TemporaryDirectory(
        ".draft", f".{first_path.name}.", first_path.parent
    ) as temporary_directory:
        temporary_paths = [Path(temporary_directory) / path.name for path in paths]
        yield temporary_paths
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            shutil.move(temporary_path, path)


@contextmanager
def replace_atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block succeeds."""
    with replace_all_atomic([path], is_exclusive=False) as [temporary_path]:
        yield temporary_path


@contextmanager
def open_atomic(path: Path) -> Iterator[TextIO]:
    """Yield a UTF-8 text file that replaces `path` once the block succeeds."""
    with (
        replace_atomic(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file


def check_output_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is new or empty, and a rename can replace it."""
    real_path = Path(os.path.realpath(directory))
    if real_path.exists() and (not real_path.is_dir() or any(real_path.iterdir())):
        raise InputError(f"{directory} exists already; expected a new or empty output directory")
    if real_path == Path.cwd() or os.path.ismount(real_path):
        raise InputError(
            f"{directory} is the working directory or a mount point, so it cannot be replaced "
            "atomically; specify a new subdirectory of it"
        )


def _remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories of killed exports, whose locks are no longer held."""
    for lock in parent.glob(f"{_TEMPORARY_PREFIX}*/locked"):
        with suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent / "draft", ignore_errors=True)
            shutil.rmtree(lock.parent)


@contextmanager
def create_directory_atomic(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that is renamed to `directory` once the block succeeds."""
    check_output_directory(directory)
    real_path = Path(os.path.realpath(directory))
    parent = next(filter(Path.exists, real_path.parents))
    _remove_stale_directories(parent)
    try:
        with (
            tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent) as temporary_root,
            Path(temporary_root, "lock").open("w") as lock,
        ):
            with suppress(OSError):  # some shared file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(temporary_root, "lock").rename(Path(temporary_root, "locked"))
            (temporary_directory := Path(temporary_root, "draft")).mkdir()
            yield temporary_directory
            real_path.parent.mkdir(parents=True, exist_ok=True)
            # The rename fails if the target has become non-empty since the check.
            temporary_directory.rename(real_path)
    except OSError as error:
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or error
        raise InputError(f"{directory}: nothing was exported ({str(cause).lower()})") from error
