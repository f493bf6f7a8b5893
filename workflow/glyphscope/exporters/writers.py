"""Write an export as class directories, .npz files or Parquet files."""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, count
from pathlib import Path
from typing import Any
from unicodedata import category, normalize

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from glyphscope.errors import InputError
from glyphscope.exporters.images import (
    ExportBatch,
    ExportPlan,
    WriteResult,
    compute_row_locations,
    decode_original,
    encode_image_files,
)
from glyphscope.io.encoding import write_npy_header
from glyphscope.io.names import parse_split_name

_MAX_NAME_LENGTH = 48  # characters of up to 4 bytes; with a suffix, within the 255-byte name limit
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
# Hugging Face treats a directory with one of these words as a split, at any depth.
_SPLIT_WORD_PATTERN = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])"
)
_SPLIT_STEM_PATTERN = re.compile(r"(trai(?=n)|va(?=l)|de(?=v)|tes(?=t)|t10(?=k))", re.IGNORECASE)
# Loaders ignore names that start with two underscores, and treat text after a dot as a suffix.
_UNSAFE_CHARACTER_PATTERN = re.compile(
    r"^_(?=_)|^ | \Z|(?<![0-9])\.|\.(?![0-9])|[^0-9A-Za-z_+\-. ]"
)

_IMAGE_TYPE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def _escape_character(match: re.Match[str]) -> str:
    """Return the matched character if it is a non-ASCII letter, mark or digit; else `U+XXXX`."""
    character = match[0]
    is_letter = not character.isascii() and category(character)[0] in "LMN"
    return character if is_letter else f"U+{ord(character):04X}"


def _sanitise_name(label: str) -> str:
    name = _UNSAFE_CHARACTER_PATTERN.sub(_escape_character, normalize("NFC", label))[
        :_MAX_NAME_LENGTH
    ].rstrip(". ")
    if parse_split_name(name) or _SPLIT_WORD_PATTERN.search(name.lower()):
        name = _SPLIT_STEM_PATTERN.sub(r"\1_", name)
    return f"_{name}" if _WINDOWS_DEVICE_PATTERN.match(name) else name


def _make_collision_key(name: str) -> str:
    """Return a key that is equal for names that some file system treats as equal."""
    return normalize("NFD", normalize("NFD", name).upper().casefold())


def make_directory_names(labels: Sequence[str]) -> list[str]:
    """Return a portable, unique directory name for each of `labels`.

    A label is unchanged where possible. Of `a` and `A`, the second becomes `A_upper`.
    """
    safe_names = {label: _sanitise_name(label) for label in labels}
    labels_by_key: dict[str, str] = {}
    names: dict[str, str] = {}
    for label in sorted(
        labels, key=lambda label: (safe_names[label] != label, label != label.lower(), label)
    ):
        if labels_by_key.setdefault(_make_collision_key(safe_names[label]), label) == label:
            names[label] = safe_names[label]
    for label in (label for label in labels if label not in names):
        suffixes = chain(["upper"] if label.isupper() else [], count(2))
        separator = "" if safe_names[label] == "_" else "_"
        candidates = (f"{safe_names[label]}{separator}{suffix}" for suffix in suffixes)
        names[label] = next(
            candidate
            for candidate in candidates
            if labels_by_key.setdefault(_make_collision_key(candidate), label) == label
        )
    return [names[label] for label in labels]


def write_directories(
    batches: Iterable[ExportBatch], plan: ExportPlan, output_directory: Path
) -> WriteResult:
    """Write SPLIT/CLASS/ROW.png, for torchvision's ImageFolder and Hugging Face's imagefolder."""
    names = make_directory_names(plan.classes)
    locations = {}
    # ImageFolder numbers the directories that it finds, so every split needs all of them.
    class_directories = [
        output_directory / split / name for split in plan.split_names for name in names
    ]
    for class_directory in class_directories:
        class_directory.mkdir(parents=True)
    digit_count = len(str(len(plan.ids) - 1))
    splits = plan.splits.tolist()
    codes = plan.codes.tolist()
    for batch in batches:
        for row, (data, suffix) in zip(
            batch.rows.tolist(), encode_image_files(batch, plan), strict=True
        ):
            locations[row] = f"{splits[row]}/{names[codes[row]]}/{row:0{digit_count}}{suffix}"
            with open(f"{output_directory}/{locations[row]}", "xb") as file:
                file.write(data)
    if len({location.rpartition("/")[0] for location in locations.values()}) < len(
        class_directories
    ):
        plan.notes.add("Some classes' folders are empty, so give ImageFolder allow_empty=True.")
    if names != plan.classes:
        plan.notes.add("Some labels cannot name a folder; classes.json has each class's label.")
    return WriteResult(
        locations, [label for _, label in sorted(zip(names, plan.classes, strict=True))]
    )


def _iterate_pixel_blocks(
    batches: Iterable[ExportBatch], plan: ExportPlan
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield (split, array of shape (N, height, width, channels)); image sizes must be equal."""
    sizes: dict[tuple[int, ...], str] = {}
    for batch in batches:
        for split in plan.split_names:
            rows, images = batch.select_rows(plan.splits[batch.rows] == split)
            if isinstance(images, np.ndarray):
                blocks = [images] if len(rows) else []
            else:
                blocks = [decode_original(image)[None] for image in images]
            for row, block in zip(rows, blocks, strict=False):
                sizes.setdefault(block.shape[1:3], plan.ids[row])
                if len(sizes) > 1:
                    size_list = " and ".join(
                        f"{name} is {height} x {width}" for (height, width), name in sizes.items()
                    )
                    raise InputError(
                        f"npz holds images of one size, but {size_list}; "
                        "choose the format folders or parquet, which keep each image's size"
                    )
                yield split, block.reshape(*block.shape[:3], -1)


def _expand_channels(block: np.ndarray, has_colour: bool, has_alpha: bool) -> np.ndarray:
    """Add colour or alpha channels to `block`, so that all images fit in one array."""
    channel_count = block.shape[3]
    if has_colour and channel_count < 3:
        block = block[..., [0, 0, 0, 1][: channel_count + 2]]
    if has_alpha and channel_count % 2:
        block = np.pad(block, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    return block[..., 0] if block.shape[3] == 1 else block


def _write_npz_array(
    archive: zipfile.ZipFile, name: str, blocks: Iterable[np.ndarray], row_count: int
) -> None:
    """Stream `blocks`, which have `row_count` rows in total, to the array `name` in `archive`."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        for index, block in enumerate(blocks):
            if index == 0:
                write_npy_header(file, (row_count, *block.shape[1:]), block.dtype)
            file.write(block.tobytes())


def write_npz(
    batches: Iterable[ExportBatch], plan: ExportPlan, output_directory: Path
) -> WriteResult:
    """Write SPLIT.npz, with numeric and string arrays that load without pickle."""
    blocks = list(_iterate_pixel_blocks(batches, plan))
    dtype = np.result_type(*{block.dtype for _, block in blocks})
    channel_counts = {block.shape[3] for _, block in blocks}
    has_colour = max(channel_counts) > 2
    has_alpha = bool(channel_counts & {2, 4})
    classes = np.array(plan.classes)
    for split in plan.split_names:
        rows = np.flatnonzero(plan.splits == split)
        codes = plan.codes[rows]
        arrays = {"labels": classes[codes], "codes": codes, "ids": plan.ids[rows].astype(str)}
        if plan.groups is not None:
            arrays["groups"] = plan.groups[rows].astype(str)
        split_blocks = (
            _expand_channels(block, has_colour, has_alpha).astype(dtype, copy=False)
            for block_split, block in blocks
            if block_split == split
        )
        with zipfile.ZipFile(output_directory / f"{split}.npz", "x") as archive:
            _write_npz_array(archive, "images", split_blocks, len(rows))
            for name, values in arrays.items():
                _write_npz_array(archive, name, [values], len(rows))
    return WriteResult(compute_row_locations(plan, "{}.npz:images"), plan.classes)


def _make_parquet_schema(plan: ExportPlan) -> pa.Schema:
    text_columns = ["label_name", "id"] if plan.groups is None else ["label_name", "group", "id"]
    features: dict[str, Any] = {
        "image": {"_type": "Image"},
        "label": {"_type": "ClassLabel", "names": plan.classes},
        **{name: {"_type": "Value", "dtype": "string"} for name in text_columns},
    }
    columns = [
        ("image", _IMAGE_TYPE),
        ("label", pa.int64()),
        *((name, pa.string()) for name in text_columns),
    ]
    return pa.schema(columns, {"huggingface": json.dumps({"info": {"features": features}})})


def _make_parquet_table(batch: ExportBatch, plan: ExportPlan, schema: pa.Schema) -> pa.Table:
    files = pa.array([data for data, _ in encode_image_files(batch, plan)], pa.binary())
    images = pa.StructArray.from_arrays(
        [files, pa.nulls(len(files), pa.string())], fields=_IMAGE_TYPE
    )
    codes = plan.codes[batch.rows]
    groups = [] if plan.groups is None else [plan.groups[batch.rows]]
    names = [plan.classes[code] for code in codes.tolist()]
    return pa.table([images, codes, names, *groups, plan.ids[batch.rows]], schema=schema)


def write_parquet(
    batches: Iterable[ExportBatch], plan: ExportPlan, output_directory: Path
) -> WriteResult:
    """Write SPLIT.parquet, with encoded images and Hugging Face's feature metadata."""
    schema = _make_parquet_schema(plan)
    writers = {}
    with ExitStack() as exit_stack:
        for split in plan.split_names:
            file = exit_stack.enter_context((output_directory / f"{split}.parquet").open("xb"))
            writers[split] = exit_stack.enter_context(ParquetWriter(file, schema))
        for batch in batches:
            for split, writer in writers.items():
                if len((split_batch := batch.select_rows(plan.splits[batch.rows] == split)).rows):
                    writer.write_table(_make_parquet_table(split_batch, plan, schema))
    return WriteResult(compute_row_locations(plan, "{}.parquet"), plan.classes)
