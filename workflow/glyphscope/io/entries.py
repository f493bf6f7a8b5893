"""Enumerate and open the files of a source (file, directory or archive) within size limits."""

import bz2
import errno
import gzip
import io
import lzma
import os
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from glyphscope.errors import InputError
from glyphscope.io.names import infer_format, infer_role, make_pairing_key, strip_compression_suffix

LIMITS = {
    "patterns": 50_000_000,
    "classes": 100_000,
    "pixels in one image": 25_000_000,
    "bytes in one image file": 256 * 2**20,
    "characters in one line": 16 * 2**20,
    "bytes that must be read at once": 8 * 2**30,
    "bytes when decompressed": 64 * 2**30,
}

# Heuristic (5 x 5 pixels): shorter rows are features or metadata, unless `shape` is set.
MIN_PIXEL_COUNT = 25

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_FLAG_ENCRYPTED = 0x1
_ZIP_FLAG_UTF8_NAME = 0x800

_SYSTEM_FILE_NAMES = {
    *("__macosx", "thumbs.db", "desktop.ini", "__pycache__", "@eadir", "$recycle.bin"),
    *(".git", ".svn", ".hg", ".dvc", ".cache", ".snakemake", ".ipynb_checkpoints", ".venv"),
    *(".thumbnails", ".trash", ".trashes", ".spotlight-v100", ".fseventsd", ".ds_store"),
}
_STUDY_OUTPUT_DIRECTORIES = ("results", "logs", "remembered_corrections")

SkippedFiles = list[tuple[str, str]]

_APPLE_DOUBLE_MAGIC = b"\x00\x05\x16\x07"  # magic number of the `._NAME` metadata files of macOS
_HEADER_SIZE = 64  # bytes read to identify a file
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_CORRUPTION_ERRORS = (
    *(OSError, EOFError, NotImplementedError),
    *(zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile),
)


def check_limit(location: str, amount: int, quantity: str) -> None:
    """Raise InputError, naming `location`, if `amount` exceeds `LIMITS[quantity]`."""
    if amount > LIMITS[quantity]:
        raise InputError(
            f"{location}: {amount:,} {quantity} is past the limit of {LIMITS[quantity]:,}"
        )


class ArchiveMember(NamedTuple):
    """A file in an archive; `size` is in uncompressed bytes."""

    name: str
    size: int
    open_raw: Callable[[], AbstractContextManager[IO[bytes]]]


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *TAR_SUFFIXES))


def _decode_member_name(name: bytes, encoding: str, archive_name: str) -> str:
    """Decode the member `name`. An undecodable name is an error only for a data file."""
    try:
        return name.decode("ascii" if name.isascii() else encoding)
    except UnicodeDecodeError:
        escaped_name = name.decode("ascii", "backslashreplace")
        if infer_format(escaped_name) is None:
            return escaped_name
        raise InputError(
            f"{archive_name}: member names such as {escaped_name} are not {encoding.upper()}; "
            "set `encoding` (--encoding) to the encoding of the system that created it, such as "
            "gbk, cp932 or cp437"
        ) from None


def list_zip_members(archive: zipfile.ZipFile, name: str, encoding: str) -> list[ArchiveMember]:
    """Return the files in `archive`; `name` is the archive's name for error messages."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    check_limit(name, sum(member.file_size for member in members), "bytes when decompressed")
    if any(member.flag_bits & _ZIP_FLAG_ENCRYPTED for member in members):
        raise InputError(f"{name}: the archive is password-protected; extract it first")
    if unsupported_method := next(
        (member.compress_type for member in members if member.compress_type not in _ZIP_METHODS), 0
    ):
        method = zipfile.compressor_names.get(unsupported_method, f"method {unsupported_method}")  # type: ignore[attr-defined]
        raise InputError(
            f"{name}: expected deflate, bzip2, LZMA or no compression; got {method}. "
            "Extract the archive first"
        )
    # zipfile decodes unflagged names as cp437, so encoding them again restores their bytes.
    return [
        ArchiveMember(
            member.filename
            if member.flag_bits & _ZIP_FLAG_UTF8_NAME or member.filename != member.orig_filename
            else _decode_member_name(member.filename.encode("cp437"), encoding, name),
            member.file_size,
            partial(archive.open, member),
        )
        for member in members
    ]


def list_tar_members(
    path: Path, spool: IO[bytes], encoding: str
) -> tuple[list[ArchiveMember], list[str]]:
    """Return the files in the tar archive at `path`, and the names of its dangling links.

    A compressed tar has no random access, so its files are copied to the temporary file `spool`.
    """

    def read_spooled(size: int, offset: int) -> IO[bytes]:
        spool.seek(offset)
        return io.BytesIO(spool.read(size))

    members_by_path: dict[str, ArchiveMember] = {}
    link_targets = {}
    with tarfile.open(path, encoding="utf-8") as archive:
        for member in archive:
            name = member.name
            if "path" not in member.pax_headers or not name.isprintable():
                name = _decode_member_name(
                    name.encode("utf-8", "surrogateescape"), encoding, path.name
                )
            if member.islnk() or member.issym():
                base_directory = posixpath.dirname(member.name) if member.issym() else ""
                link_targets[name] = posixpath.normpath(
                    posixpath.join(base_directory, member.linkname)
                )
            elif member.isfile() and (file := archive.extractfile(member)):
                check_limit(name, member.size, "bytes that must be read at once")
                check_limit(path.name, spool.tell() + member.size, "bytes when decompressed")
                open_member = partial(read_spooled, member.size, spool.tell())
                members_by_path[posixpath.normpath(member.name)] = ArchiveMember(
                    name, member.size, open_member
                )
                shutil.copyfileobj(file, spool)
        # tarfile accepts truncation between members; a complete archive ends in a zero block.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the end-of-archive block is missing")
    linked_members = [
        members_by_path[target]._replace(name=name)
        for name, target in link_targets.items()
        if target in members_by_path
    ]
    return [*members_by_path.values(), *linked_members], [
        name for name, target in link_targets.items() if target not in members_by_path
    ]


def is_system_file(name: str) -> bool:
    return name.lower() in _SYSTEM_FILE_NAMES or name.startswith("~$")


def walk_directory(
    directory: str,
    skipped: SkippedFiles | None = None,
    prefix: str = "",
    ancestors: tuple[str, ...] = (),
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the relative name and directory entry of each file under `directory`, in sorted order.

    Symlinks are followed and nested studies are ignored. Skipped paths are appended to `skipped`
    with a reason. `ancestors` holds the real paths of the enclosing directories, to detect cycles.
    """
    skipped = [] if skipped is None else skipped
    real_path = os.path.realpath(directory)
    is_study = os.path.isdir(os.path.join(directory, ".snakemake"))
    if real_path in ancestors:
        skipped.append((prefix, "a link to a folder above it"))
        return
    if is_study and ancestors:
        return
    with os.scandir(directory) as scanner:
        children = sorted(scanner, key=lambda child: child.name)
    for child in children:
        if is_system_file(child.name) or (is_study and child.name in _STUDY_OUTPUT_DIRECTORIES):
            continue
        name = prefix + os.fsencode(child.name).decode(errors="backslashreplace")
        try:
            if child.is_file():
                yield name, child
            elif not child.is_dir():
                skipped.append((name, "a link to nothing" if child.is_symlink() else "not a file"))
            elif child.name.startswith("."):
                skipped.append((f"{name}/", "a hidden folder"))
            else:
                yield from walk_directory(child.path, skipped, f"{name}/", (*ancestors, real_path))
        except OSError as error:
            skipped.append((name, (error.strerror or "cannot be opened").lower()))


class Entry(NamedTuple):
    """A file of a source, on disk or in an archive; `size` is in bytes."""

    name: str  # relative to the source, with forward slashes
    size: int
    open_raw: Callable[[], AbstractContextManager[IO[bytes]]]
    encoding: str = "utf-8"  # for text files

    @property
    def suffix(self) -> str:
        """The lowercase suffix, ignoring a final `.gz`, `.bz2` or `.xz`."""
        return os.path.splitext(strip_compression_suffix(self.name.lower()))[1]

    def read_bytes(self) -> bytes:
        try:
            with self.open_raw() as file:
                return file.read()
        except Exception:  # entering the context manager for each small file is slow
            with _translate_read_errors(self.name):
                raise

    def read_text(self) -> str:
        check_limit(self.name, self.size, "bytes that must be read at once")
        with _translate_read_errors(self.name, self.encoding):
            text = self.read_bytes().decode(self.encoding).removeprefix("\ufeff")
            if "\0" in text:
                raise UnicodeError
            return text

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed contents; read errors within the block become InputError."""
        with _translate_read_errors(self.name, self.encoding), self.open_raw() as file:
            header = file.read(_HEADER_SIZE)
            file.seek(0)
            _reject_non_data(self.name, header)
            opener = next(
                (
                    decompressor
                    for magic, decompressor in _DECOMPRESSORS.items()
                    if header.startswith(magic)
                ),
                None,
            )
            yield opener(file) if opener else file


def make_file_entry(path: Path, name: str | None = None, encoding: str = "utf-8") -> Entry:
    return Entry(name or path.name, path.stat().st_size, lambda: path.open("rb"), encoding)


def _reject_non_data(name: str, header: bytes) -> None:
    """Raise InputError if `header` starts an empty file, an HTML page or a Git LFS pointer."""
    if not header:
        raise InputError(f"{name}: the file is empty")
    if header.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise InputError(f"{name}: this is a web page (HTML), not data; download the file again")
    if header.startswith(b"version https://git-lfs"):
        raise InputError(f"{name}: this is a Git LFS pointer, not the data; run `git lfs pull`")


@contextmanager
def _translate_read_errors(name: str, encoding: str = "utf-8") -> Iterator[None]:
    """Convert decoding, access and corruption errors to an InputError that names `name`."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{name}: its text is not {encoding.upper()}; set `encoding` (--encoding) to the one "
            "it has, such as cp1252 or utf-16, or save it as UTF-8"
        ) from None
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{name}: {(error.strerror or 'cannot be opened').lower()}") from None
    except _CORRUPTION_ERRORS as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # a device error
            raise
        cause = str(error).partition("\n")[0].rstrip(":")[:120]
        raise InputError(f"{name}: the file is cut off or damaged ({cause})") from None


def _is_sidecar(path: Path, other_path: Path) -> bool:
    """Return True if `other_path` is named as the labels, groups, boxes or page of `path`."""
    if path.suffix.lower() == ".box" or infer_format(path.name) == "image":
        is_boxes = other_path.suffix.lower() in (".box", ".txt", ".xml")
        is_page = path.suffix.lower() == ".box" and infer_format(other_path.name) == "image"
        return other_path.stem == path.stem and (is_boxes or is_page)
    is_labels = infer_role(other_path.name) in ("labels", "groups") or other_path.name.endswith(
        "mapping.txt"
    )
    return is_labels and make_pairing_key(other_path.name) == make_pairing_key(path.name)


def list_file_and_sidecars(path: Path) -> list[Path]:
    """Return `path` and the label, group or box files with matching names in its directory."""
    is_page = path.suffix.lower() == ".box" or infer_format(path.name) == "image"
    if not is_page and (not infer_format(path.name) or infer_role(path.name) != "images"):
        return [path]
    siblings = (sibling for sibling in sorted(path.parent.iterdir()) if sibling.name != path.name)
    return [path] + [
        sibling
        for sibling in siblings
        if _is_sidecar(path, sibling)
        and sibling.is_file()
        and not sibling.name.startswith((".", "~"))
    ]


def _convert_members_to_entries(members: list[ArchiveMember], encoding: str) -> list[Entry]:
    """Return `members` as entries, without system files or a common root directory."""
    all_entries = (
        Entry(member.name.replace("\\", "/").removeprefix("./"), *member[1:], encoding)
        for member in members
    )
    entries = [
        entry for entry in all_entries if not any(map(is_system_file, entry.name.split("/")))
    ]
    root_names = {
        entry.name.partition("/")[0] for entry in entries if not entry.name.startswith("._")
    }
    if len(root_names) == 1 and all(
        "/" in entry.name for entry in entries if not entry.name.startswith("._")
    ):
        return [
            entry._replace(name=entry.name.partition("/")[2])
            for entry in entries
            if "/" in entry.name
        ]
    return entries


def _is_hidden_metadata(entry: Entry) -> bool:
    with suppress(InputError):
        return infer_format(entry.name) is None or entry.read_bytes().startswith(
            _APPLE_DOUBLE_MAGIC
        )
    return False


def filter_hidden_entries(entries: list[Entry], skipped: SkippedFiles) -> list[Entry]:
    """Return `entries` without hidden files; those that hold data are appended to `skipped`.

    A name such as `._1.png` among `a_1.png` and `b_1.png` is retained, since its class is `.`.
    """
    hidden_names = {entry.name for entry in entries if "/." in f"/{entry.name}"}
    if not hidden_names:
        return entries
    visible_entries = [entry for entry in entries if entry.name not in hidden_names]
    path_parts = [entry.name.rpartition("/") for entry in visible_entries]
    sibling_counts = Counter(directory for directory, _, _ in path_parts)
    separator_counts = Counter((directory, name[1:2]) for directory, _, name in path_parts)
    for entry in (entry for entry in entries if entry.name in hidden_names):
        directory, _, name = entry.name.rpartition("/")
        if _is_hidden_metadata(entry):
            continue
        if (
            name[1:2] in "_- "
            and 2 * separator_counts[directory, name[1:2]] > sibling_counts[directory]
        ):
            visible_entries.append(entry)
        else:
            skipped.append((entry.name, "a hidden file"))
    return visible_entries


def _iterate_directory_entries(
    directory: Path, encoding: str, skipped: SkippedFiles
) -> Iterator[Entry]:
    for name, directory_entry in walk_directory(os.fspath(directory), skipped):
        try:
            yield Entry(
                name,
                directory_entry.stat().st_size,
                partial(io.FileIO, directory_entry.path),
                encoding,
            )
        except FileNotFoundError:
            skipped.append((name, "no such file"))


@contextmanager
def open_entries(
    path: Path, encoding: str = "utf-8", skipped: SkippedFiles | None = None
) -> Iterator[list[Entry]]:
    """Yield the files of `path`. Hidden and unreadable files go to `skipped`, with a reason."""
    skipped = [] if skipped is None else skipped
    if path.is_dir():
        yield filter_hidden_entries(
            list(_iterate_directory_entries(path, encoding, skipped)), skipped
        )
        return
    if not path.is_file():
        raise InputError(f"{path}: no such file or directory")
    with path.open("rb") as file:
        _reject_non_data(path.name, file.read(_HEADER_SIZE))
    if not is_archive(path):
        yield [make_file_entry(file, encoding=encoding) for file in list_file_and_sidecars(path)]
    elif path.suffix.lower() == ".zip":
        with _translate_read_errors(path.name):
            archive = zipfile.ZipFile(path)
        with archive:
            members = list_zip_members(archive, path.name, encoding)
            yield filter_hidden_entries(_convert_members_to_entries(members, encoding), skipped)
    else:
        with tempfile.TemporaryFile() as spool:
            with _translate_read_errors(path.name):
                members, dangling_links = list_tar_members(path, spool, encoding)
            skipped += [(name, "a link to nothing in the archive") for name in dangling_links]
            yield filter_hidden_entries(_convert_members_to_entries(members, encoding), skipped)


def _resolve_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def _walk_linked_directories(source: Path) -> Iterator[Path]:
    """Yield `source` and the directories that symbolic links inside it resolve to."""
    pending = [source]
    seen = set()
    while pending:
        if (root := _resolve_path(pending.pop())) not in seen:
            seen.add(root)
            yield root
            for parent, subdirectories, _ in os.walk(root):
                subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
                pending += filter(Path.is_symlink, (Path(parent, name) for name in subdirectories))


def check_outside_sources(directory: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if any(map(_resolve_path(directory).is_relative_to, _walk_linked_directories(source))):
            raise InputError(
                f"{directory} lies in the data, {source}; specify an output directory outside it"
            )
