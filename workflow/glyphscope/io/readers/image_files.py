"""Read image files from a directory, archive or manifest, and render font files."""

import io
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from glyphscope.errors import InputError
from glyphscope.io.entries import Entry, check_limit, make_file_entry
from glyphscope.io.label_tables import (
    RequestedColumns,
    TextTable,
    identify_label_columns,
    read_label_tables,
    require_label_column,
)
from glyphscope.io.names import infer_format, infer_split_from_id, make_input_sort_key
from glyphscope.io.readers.box_selection import check_blank_boxes, select_pages
from glyphscope.io.readers.decoding import Crop, EncodedImage, decode_files
from glyphscope.io.source import Batch, Source
from glyphscope.io.splits import parse_splits
from glyphscope.io.text_parsing import IMAGE_NAME_PATTERN

DISTORTION_STD = 0.12  # standard deviation of the noise on each entry of the linear map; heuristic

_BOX_SUFFIXES = (".box", ".txt", ".json", ".xml", ".csv", ".tsv")

_IMAGE_SIDE = 28  # pixels, as in MNIST
_SUPERSAMPLING = 3  # glyphs are rendered and distorted at this multiple of `_IMAGE_SIDE`
_BASELINE_FRACTION = 0.74  # of the image height, from the top; heuristic
_FONT_SIZE_FRACTION = 0.78  # of the image height; heuristic


def decode_entries(
    entries: list[Entry],
    source: Source,
    columns: Mapping[str, Sequence[str]],
    crops: Mapping[str, list[Crop]],
) -> Iterator[Batch]:
    """Decode `entries`. `columns` may map "label", "group" and "part" to one value per entry."""
    check_limit(str(source.path), len(entries), "patterns")
    for entry in () if source.skip_oversized else entries:  # fail before decoding any file
        check_limit(entry.name, entry.size, "bytes in one image file")

    def iter_encoded_images() -> Iterator[EncodedImage]:
        for row, entry in enumerate(entries):
            label, group, split = (
                columns[name][row] if name in columns else "" for name in ("label", "group", "part")
            )
            try:
                check_limit(entry.name, entry.size, "bytes in one image file")
                data = entry.read_bytes()
            except InputError as error:
                source.skipped.append((entry.name, str(error).removeprefix(f"{entry.name}: ")))
                continue
            split = split or infer_split_from_id(entry.name)
            yield EncodedImage(entry.name, data, label, group, split, crops.get(entry.name, ()))

    return decode_files(
        iter_encoded_images(), len(entries), source, sum(entry.size for entry in entries)
    )


def read_image_files(entries: list[Entry], source: Source) -> Iterator[Batch]:
    images = [entry for entry in entries if infer_format(entry.name) == "image"]
    images.sort(key=lambda entry: make_input_sort_key(entry.name, infer_split_from_id(entry.name)))
    other_entries = [entry for entry in entries if infer_format(entry.name) != "image"]
    if not any(entry.suffix in _BOX_SUFFIXES for entry in other_entries):
        source.ignored += [entry.name for entry in other_entries]
        yield from decode_entries(images, source, {}, {})
        return
    images, crops, used_files = select_pages(images, other_entries, source)
    source.ignored += [entry.name for entry in other_entries if entry.name not in used_files]
    split_by_page = {page: page_crops[0].part for page, page_crops in crops.items()}
    if split_by_page:
        images.sort(
            key=lambda entry: make_input_sort_key(
                entry.name, split_by_page.get(entry.name) or infer_split_from_id(entry.name)
            )
        )
    box_count = sum(map(len, crops.values()))
    yield from check_blank_boxes(decode_entries(images, source, {}, crops), box_count, source)


def _find_path_column(entry: Entry, requested_column: str | None = None) -> tuple[TextTable, int]:
    """Return the first table in `entry` with image paths, and the index of their column."""
    for table in read_label_tables(entry, requested_column):
        for path_column, column in enumerate(table.columns):
            if IMAGE_NAME_PATTERN.search(column[0]):
                return table, path_column
    raise InputError(
        f"{entry.name}: expected a column of image file paths; got none; give the directory "
        "that holds both it and the images"
    )


def _resolve_image_paths(cells: list[str], directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the id and path for each of `cells`, trying NFC and NFD for non-ASCII names."""
    for cell in cells:
        name = cell.replace("\\", "/").removeprefix("./")
        normal_forms = [] if name.isascii() else [normalize(form, name) for form in ("NFC", "NFD")]
        paths = [directory / variant for variant in (name, *normal_forms)]
        yield name, next(filter(Path.exists, paths), paths[0]) if normal_forms else paths[0]


def list_manifest_files(entry: Entry, manifest_path: Path) -> list[tuple[str, Path]]:
    """Return the id and path of each image file that the manifest `entry` lists."""
    table, path_column = _find_path_column(entry)
    return list(_resolve_image_paths(table.columns[path_column], manifest_path.parent))


def read_manifest(entries: list[Entry], source: Source) -> Iterator[Batch]:
    table, path_column = _find_path_column(entries[0], source.label_column or source.group_column)
    label_columns = identify_label_columns(
        table, path_column, RequestedColumns(source.label_column, source.group_column)
    )
    columns = (
        require_label_column(table, label_columns, "")
        if label_columns.candidates
        else label_columns.identified
    )
    if "part" in columns:
        columns["part"] = parse_splits(columns["part"], table.name, source.warnings)
    files: dict[str, Entry] = {}
    rows = []
    for row, (name, path) in enumerate(
        _resolve_image_paths(table.columns[path_column], source.path.parent)
    ):
        if name in files:
            raise InputError(f"{table.name}: lists {name} twice; remove one of the lines")
        if os.path.isfile(path):
            files[name] = make_file_entry(path, name)
            rows.append(row)
        else:
            source.skipped.append((name, "no such file"))
    retained_columns = {name: [column[row] for row in rows] for name, column in columns.items()}
    yield from decode_entries(list(files.values()), source, retained_columns, {})


def _render_character(font: ImageFont.FreeTypeFont, character: str) -> Image.Image:
    """Render `character` centred on a fixed baseline, so that `c` stays smaller than `C`."""
    image = Image.new("L", (_IMAGE_SIDE * _SUPERSAMPLING,) * 2)
    left, _, right, _ = font.getbbox(character, anchor="ls")
    origin = ((image.width - left - right) / 2, _BASELINE_FRACTION * image.height)
    ImageDraw.Draw(image).text(origin, character, fill=255, font=font, anchor="ls")
    return image


def _render_font(entry: Entry, source: Source) -> Iterator[Batch]:
    from matplotlib.ft2font import FT2Font

    data = entry.read_bytes()
    try:
        face = FT2Font(io.BytesIO(data))
        font = ImageFont.truetype(
            io.BytesIO(data), round(_FONT_SIZE_FRACTION * _IMAGE_SIDE * _SUPERSAMPLING)
        )
    except (OSError, RuntimeError):
        source.skipped.append((entry.name, "not a font"))
        return
    for character in dict.fromkeys(source.characters):
        name = f"{entry.name}:{character}"
        undistorted = _render_character(font, character)
        if not face.get_char_index(ord(character)) or not undistorted.getbbox():
            source.ignored.append(name)
            continue
        # Seed by name, so that adding a font does not change the glyphs of the other fonts.
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        variants = [undistorted] + [
            distort_image(undistorted, rng, _SUPERSAMPLING) for _ in range(source.variants - 1)
        ]
        yield Batch(
            np.array([image.reduce(_SUPERSAMPLING) for image in variants]),
            [f"{name}:{variant}" for variant in range(len(variants))],
            [character] * len(variants),
            [entry.name] * len(variants),
        )


def read_fonts(entries: list[Entry], source: Source) -> Iterator[Batch]:
    source.synthetic = True
    for entry in entries:
        if source.fonts is None or entry.name.rpartition(".")[0] in source.fonts:
            yield from _render_font(entry, source)
        else:
            source.ignored.append(entry.name)


def distort_image(
    image: Image.Image, rng: np.random.Generator, pixel_size: float = 1
) -> Image.Image:
    """Return `image` under a random affine transform about its centre.

    The linear part is `I + N(0, DISTORTION_STD)`, and the shift is at most `pixel_size / 2`.
    """
    linear = np.eye(2) + rng.normal(0, DISTORTION_STD, (2, 2))
    centre = np.array(image.size) / 2
    shift = centre - linear @ centre + rng.uniform(-pixel_size / 2, pixel_size / 2, 2)
    matrix = np.column_stack([linear, shift]).ravel().tolist()
    return image.transform(image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
