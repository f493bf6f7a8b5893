"""Detect changes to a source's files, by content digest or by timestamp."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glyphscope.errors import InputError
from glyphscope.io.entries import list_file_and_sidecars, make_file_entry, walk_directory
from glyphscope.io.names import ANNOTATION_FILE_SUFFIXES, infer_format
from glyphscope.utils.atomic import replace_atomic

if TYPE_CHECKING:
    from glyphscope.io.source import Source

_DIGEST_SIZE = 16  # bytes
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # the coarsest among file systems (FAT)

_MAX_SAMPLED_IMAGES = 16


def _list_referenced_files(path: Path, encoding: str) -> list[tuple[str, Path]]:
    """Return the name and path of each file that the manifest or annotation file `path` lists."""
    from glyphscope.io.text_parsing import is_manifest  # the readers load numpy

    if path.suffix.lower() in ANNOTATION_FILE_SUFFIXES:
        from glyphscope.io.readers.box_selection import list_annotated_files

        if files := list_annotated_files(path, encoding):
            return files
    entry = make_file_entry(path, encoding=encoding)
    is_text = infer_format(path.name) == "delimited" or entry.suffix == ".txt"
    if entry.suffix in (".xlsx", ".jsonl", ".json") or (is_text and is_manifest(entry)):
        from glyphscope.io.readers.image_files import list_manifest_files

        return list_manifest_files(entry, path)
    if entry.suffix in (".parquet", ".pq"):
        from glyphscope.io.readers import parquet

        return parquet.list_parquet_files(path)
    return []


def iterate_source_files(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield the name and path of each file of the source `path`; a path may no longer exist."""
    if path.is_dir():
        skipped: list[tuple[str, str]] = []
        yield from (
            (name, directory_entry.path)
            for name, directory_entry in walk_directory(os.fspath(path), skipped)
        )
        yield from ((f"{name} ({reason})", os.devnull) for name, reason in skipped)
        return
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    yield from ((file.name, str(file)) for file in list_file_and_sidecars(path))
    yield from (
        (name, str(file)) for name, file in _list_referenced_files(path, encoding) if file.is_file()
    )


def _hash_file(file_path: str | Path) -> bytes:
    digest = hashlib.sha256()
    with open(file_path, "rb", buffering=0) as file:
        while block := file.read(2**16):
            digest.update(block)
    return digest.digest()[:_DIGEST_SIZE]


def _read_digest_cache(cache_path: Path | None) -> dict[bytes, bytes]:
    """Return the content digest for each file-state key in `cache_path`, if that file exists."""
    data = cache_path.read_bytes() if cache_path and cache_path.exists() else b""
    offsets = range(0, len(data) - 2 * _DIGEST_SIZE + 1, 2 * _DIGEST_SIZE)
    return {
        data[offset : offset + _DIGEST_SIZE]: data[
            offset + _DIGEST_SIZE : offset + 2 * _DIGEST_SIZE
        ]
        for offset in offsets
    }


def hash_source_files(path: Path, encoding: str, cache_path: Path | None = None) -> tuple[str, int]:
    """Return the digest of the names and contents of the files of `path`, and their total bytes.

    With `cache_path`, a file is not read again while its inode, size, mtime and ctime are
    unchanged. Unlike mtime, ctime cannot be reset by a program.
    """
    cached_digests = _read_digest_cache(cache_path)
    cutoff_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
    digest = hashlib.sha256()
    total_bytes = 0
    updated_digests = {}
    for name, file_path in sorted(iterate_source_files(path, encoding)):
        digest.update(encoded_name := os.fsencode(name) + b"\0")
        with suppress(OSError):  # ingestion reports this file as skipped
            stat = os.stat(file_path)
            state = b"%d %d %d %d" % (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            key = hashlib.blake2s(encoded_name + state, digest_size=_DIGEST_SIZE).digest()
            digest.update(file_digest := cached_digests.get(key) or _hash_file(file_path))
            total_bytes += stat.st_size
            if stat.st_ctime_ns < cutoff_ns:  # a newer file could change again with the same ctime
                updated_digests[key] = file_digest
    if cache_path and updated_digests != cached_digests:
        with suppress(OSError), replace_atomic(cache_path) as temporary_path:
            temporary_path.write_bytes(
                b"".join(key + file_digest for key, file_digest in updated_digests.items())
            )
    return digest.hexdigest()[:16], total_bytes


def hash_path_contents(path: Path) -> str:
    """Return the digest of a file or directory, uncached: for small files and package data."""
    if not path.is_dir():
        return _hash_file(path).hex()[:16]
    digest = hashlib.sha256()
    for name, file_path in sorted(
        (name, os.fspath(directory_entry))
        for name, directory_entry in walk_directory(os.fspath(path))
    ):
        with suppress(OSError):
            digest.update(os.fsencode(name) + b"\0" + _hash_file(file_path))
    return digest.hexdigest()[:16]


class Origin:
    """A reference to a source, created just before it is read. `images` is the in-memory input."""

    def __init__(self, source: "Source", images: Any = None) -> None:
        import numpy as np  # planning imports this module, and does not need numpy

        self.source = replace(source, path=source.path.absolute()).copy_options()
        self.read_time_ns = time.time_ns()
        is_indexed = images is None or isinstance(images, list | tuple)
        self.images: Any = images if is_indexed else np.atleast_1d(np.asarray(images))
        self._sampled_images = self._sample_images()

    def _sample_images(self) -> list[bytes]:
        """Return the bytes of a few images: enough to detect a shuffle or rescaling at low cost."""
        import numpy as np

        image_count = 0 if self.images is None else len(self.images)
        rows = range(0, image_count, image_count // _MAX_SAMPLED_IMAGES + 1)
        return [np.asarray(self.images[row]).tobytes() for row in rows]

    def make_changed_error(self) -> InputError:
        return InputError(f"{self.name}: has changed since it was read; read it again, then export")

    @property
    def name(self) -> str:
        return str(self.source.path) if self.images is None else "images"

    def check_unchanged(self) -> None:
        """Raise InputError if the sampled images or any source file changed since construction."""
        if self._sample_images() != self._sampled_images:
            raise self.make_changed_error()
        if self.images is None:
            for _, file_path in iterate_source_files(self.source.path, self.source.encoding):
                with suppress(OSError):  # a deleted file is detected when the export reads it
                    if os.stat(file_path).st_ctime_ns > self.read_time_ns:
                        raise self.make_changed_error()
