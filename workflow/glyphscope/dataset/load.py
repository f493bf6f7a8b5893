"""In-process loading: the ingest, pack and label steps that a study runs as separate jobs."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from numpy.typing import ArrayLike

from glyphscope.config.dataset import DatasetSettings
from glyphscope.config.fields import validate_settings
from glyphscope.dataset.glyphs import Glyphs, select_unlabelled
from glyphscope.dataset.labels import DROPPED, LabelSettings, label_images
from glyphscope.dataset.pack import pack_images
from glyphscope.dataset.store import ImageStore, compute_content_hashes, ingest_batches
from glyphscope.duplicates.records import DuplicateClusters
from glyphscope.errors import InputError
from glyphscope.io.hashing import Origin
from glyphscope.io.names import LabelSpec, list_external_roles, parse_label_spec
from glyphscope.io.readers import read_batches
from glyphscope.io.readers.decoding import read_memory_batches
from glyphscope.io.source import Source
from glyphscope.preprocessing.records import ImageBatch, PackedImages
from glyphscope.utils.parallel import resolve_thread_count

PathLike = str | os.PathLike[str]


@dataclass
class LazyDuplicates:
    """A callable that detects duplicates on its first call, so that `load` stays fast."""

    packed: PackedImages
    threads: int
    cached_result: DuplicateClusters | None = None

    def __call__(self, threads: int | None = None) -> DuplicateClusters:
        if self.cached_result is None:
            from glyphscope.duplicates.detect import detect_duplicates

            self.cached_result = detect_duplicates(self.packed, threads or self.threads)
        return self.cached_result


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _emit_load_warnings(glyphs: Glyphs) -> None:
    """Warn about skipped images, and emit the reader's and the corrections' warnings."""
    skipped = glyphs.labelled.skipped.query(f"reason != {DROPPED!r}")
    if skipped_count := len(skipped) - glyphs.summary.other_files:
        name, reason = skipped.iloc[0]
        message = (
            f"skipped {skipped_count:,} files or rows, such as {name} ({reason}); see .skipped"
        )
        warnings.warn(message, stacklevel=3)
    for warning in [*glyphs.ingest_metadata.warnings, *glyphs.summary.correction_warnings]:
        warnings.warn(warning, stacklevel=3)


def load(
    path: PathLike | ArrayLike,
    labels: PathLike | ArrayLike | Literal[False] | None = None,
    groups: PathLike | ArrayLike | None = None,
    *,
    infer_groups: bool = True,
    like: Glyphs | None = None,
    corrections: PathLike | None = None,
    size: int | None = None,
    fit: Literal["aspect", "stretch", "frame"] | None = None,
    ink: Literal["auto", "light", "dark"] = "auto",
    shape: Sequence[int] | None = None,
    transpose: bool = False,
    encoding: str = "utf-8",
    threads: int | None = None,
) -> Glyphs:
    """Read labelled glyph images, and normalise and binarise them as a study does.

    Args:
        path: A file, directory or archive; or images in memory, as an N x height x width array
            with an optional channel axis, an N x pixels array, or a list of arrays or Pillow
            images.
        labels, groups: For files, a file path, column name or path pattern. For images in
            memory, N values each. `labels=False` declares the dataset unlabelled.
        infer_groups: Whether pages and augmented versions of one image also define groups.
        like: A dataset whose output geometry is reused, so that the bits of the two are
            comparable. Labels are then optional.
        corrections: A file of review decisions, as saved from the report.
        size: The side of the bitmaps in pixels; 32 by default.
        fit: How a glyph is scaled to the bitmap: "aspect" (default), "stretch" or "frame".
        ink: The polarity of the foreground: "light", "dark" or "auto".
        shape: The height and width of images that are stored as rows of pixels.
        transpose: Whether to swap each image's rows and columns.
        encoding: The encoding of text files and of the names in an archive.
        threads: The thread count; all cores by default.

    Returns:
        A `Glyphs` with the N retained images, whose `bits` is N x (size² / 8) uint8.

    Raises:
        InputError: If a file or an argument is invalid.

    Example:
        >>> import numpy as np
        >>> import glyphscope
        >>> images = np.zeros((4, 28, 28), np.uint8)
        >>> images[:2, 4:24, 13:15] = images[2:, 13:15, 4:24] = 255
        >>> glyphs = glyphscope.load(images, ["1", "1", "-", "-"])
        >>> glyphs.bits.shape
        (4, 128)
        >>> field = glyphscope.load(images[:3], like=glyphs)
        >>> field.bits.shape, field.labels
        ((3, 128), None)
    """
    if is_unlabelled := labels is False:
        labels = None
    if like is not None:
        if not isinstance(like, Glyphs):
            raise InputError(f"`like` must be a Glyphs from `load`; got {type(like).__name__}")
        if size not in (None, like.size) or fit not in (None, like.recipe.fit):
            raise InputError(
                f"`like` decides `size` and `fit`: expected size={like.size} and "
                f"fit={like.recipe.fit!r}, got size={size} and fit={fit!r}; omit both arguments"
            )
    options = {"fit": fit, "ink": ink, "shape": shape, "transpose": transpose, "encoding": encoding}
    settings = validate_settings(
        DatasetSettings, {"name": "a", "path": ".", "size": 32 if size is None else size, **options}
    )
    source = Source(Path("images"), shape=settings.shape, encoding=settings.encoding)
    source.threads = resolve_thread_count(threads)
    specs = [
        parse_label_spec(value) if _is_path(value) else LabelSpec()  # type: ignore[arg-type]
        for value in (labels, groups)
    ]
    arrays = [None if _is_path(value) else value for value in (labels, groups)]
    if isinstance(path, str | os.PathLike):
        for parameter, array in zip(("labels", "groups"), arrays, strict=True):
            if array is not None:
                raise InputError(
                    f"when `path` is a file or directory, `{parameter}` must be a file path, "
                    f"column name or path pattern; got {type(array).__name__}, which cannot say "
                    "which file each value belongs to"
                )
        source.path = Path(path).expanduser()
        source.external_roles = list_external_roles(specs[0], specs[1], is_unlabelled)
        source.label_column, source.group_column = (
            None if spec.file else spec.column for spec in specs
        )
        batches = read_batches(source)
    else:
        batches = read_memory_batches(path, arrays[0], arrays[1], source.shape)

    origin = Origin(source, None if _is_path(path) else path)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        store_path = Path(temporary_directory) / "images.arrow"
        memory_batches: list[ImageBatch] = []
        ingested = ingest_batches(batches, source, store_path, memory_batches)
        store = ImageStore(store_path, memory_batches)
        recipe = None if like is None else like.recipe
        packed = pack_images(
            store, ingested.ingest_metadata, settings.model_dump(), source.threads, recipe
        )
        store = store.map_file()
    corrections_path = None if corrections is None else Path(corrections).expanduser()
    label_settings = LabelSettings(
        specs[0],
        specs[1],
        corrections=corrections_path,
        allow_unlabelled=like is not None,
        ignore_source_labels=is_unlabelled,
        reference_classes=() if like is None else like.classes,
        infer_groups=infer_groups,
    )
    hashes = compute_content_hashes(store) if corrections_path else []
    labelled = label_images(ingested, packed, source, label_settings, hashes)
    lazy_duplicates = LazyDuplicates(packed, source.threads)
    glyphs = Glyphs(
        ingested.ingest_metadata, packed, labelled, lazy_duplicates, store, origin=origin
    )
    _emit_load_warnings(glyphs)
    return glyphs


def renormalise_like(glyphs: Glyphs, reference: Glyphs, threads: int) -> Glyphs:
    """Return `glyphs` as `load(..., like=reference)` would, repacking it if necessary."""
    recipe = glyphs.recipe
    if recipe.geometry != reference.recipe.geometry:
        ink = recipe.ink if recipe.inversion_mode == "never" else "auto"
        settings = {"size": recipe.size, "fit": None, "ink": ink, "transpose": recipe.transpose}
        packed = pack_images(
            glyphs.store, glyphs.ingest_metadata, settings, threads, reference.recipe
        )
        labelled = replace(glyphs.labelled, summary=replace(glyphs.summary, size=reference.size))
        lazy_duplicates = LazyDuplicates(packed, threads)
        glyphs = replace(glyphs, packed=packed, labelled=labelled, find_copies=lazy_duplicates)
    return select_unlabelled(glyphs, include_unlabelled=True)
