"""The input and output types of every reader."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from glyphscope.io.entries import Entry

BATCH_PIXELS = 2**22
# Reasons in `Source.skipped` that the report shows as separate findings.
MISSING_PAGE = "annotations without a page"
NO_BOXES = "a page with no boxes"


@dataclass
class Source:
    """The input path and the reader options. Readers fill the fields after `threads`."""

    path: Path
    label_column: str | None = None
    group_column: str | None = None
    shape: Sequence[int] | None = None  # height and width, where rows are flat and not square
    external_roles: Sequence[
        str
    ] = ()  # "labels" and "groups", if a file or a path pattern supplies them
    members: str = "*"  # glob for the files to read from a directory or archive
    encoding: str = "utf-8"  # of text files and of archive member names
    characters: str = "ABCDEFGHIJ"  # for fonts, as are the next two
    variants: int = 20
    fonts: Sequence[str] | None = None
    keep_originals: bool = (
        False  # for an export: batches hold files' bytes, or pixels with their colour
    )
    skip_oversized: bool = False  # an image file above a size limit is skipped, and not an error
    threads: int = 1
    # Files without pixels; a reader removes each one that it consumes.
    sidecar_entries: list[Entry] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # file and reason
    ignored: list[str] = field(default_factory=list)  # other files, such as notes
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # notes that are displayed as warnings
    synthetic: bool = False

    def copy_options(self) -> "Source":
        """Return a copy in which the lists that readers fill are empty."""
        return replace(self, sidecar_entries=[], skipped=[], ignored=[], notes=[], warnings=[])


@dataclass
class Batch:
    """Unscaled grey images: an (N, height, width) array or a list of 2-D arrays."""

    images: np.ndarray | list[np.ndarray]
    ids: Sequence[str]
    labels: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    parts: Sequence[str] | str = ""
    alpha: Sequence[bool] | None = None  # the image is an alpha channel: high values are foreground
    blank_ids: Sequence[str] = ()  # crops whose box has no foreground


def make_row_ids(file_name: str, first_row: int, row_count: int) -> list[str]:
    return [f"{file_name}:{row}" for row in range(first_row, first_row + row_count)]
