"""Draw a grid of glyphs, with headings and captions, as one image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rcParams
from matplotlib.patches import Rectangle

from glyphscope.dataset.glyphs import Glyphs
from glyphscope.report.plots.canvas import FIGURE_WIDTH, RED, Figure
from glyphscope.report.plots.fonts import format_label

_BACKGROUND_LEVEL = 0.06  # a faint tint that shows each image's extent
_MAX_CELL_SIZE = 0.55  # inches
_MAX_GALLERY_COLUMNS = 14
_CAPTION_CHARACTERS_PER_ROW = 110
_LAST_NARROW_CHARACTER = "\u2e7f"  # the CJK blocks follow it, and count as two characters wide


class Cell(NamedTuple):
    image: np.ndarray  # square, with foreground 1 and background 0
    caption: str = ""
    is_marked: bool = False


Row = Sequence[Cell | None]


def resize_to_square(image: np.ndarray, side: int, background_level: float = 0) -> np.ndarray:
    """Pad `image` to a centred square, and resize it to `side` by nearest-neighbor sampling."""
    long_side = max(image.shape)
    margins = [((long_side - length) // 2, (long_side - length + 1) // 2) for length in image.shape]
    indices = np.arange(side) * long_side // side
    return np.pad(image, margins, constant_values=background_level)[np.ix_(indices, indices)]


def make_grey_cells(images: np.ndarray) -> list[Cell]:
    return [Cell(resize_to_square(image / 255, max(image.shape))) for image in images]


def draw_image_grid(
    rows: Sequence[Row], row_names: Sequence[str] = (), column_names: Sequence[str] = ()
) -> Figure:
    """Draw `rows` as a grid. A marked cell gets a red frame and a red caption."""
    cells = [
        (row_index, column_index, cell)
        for row_index, row in enumerate(rows)
        for column_index, cell in enumerate(row)
        if cell
    ]
    side = len(cells[0][2].image)
    column_count = max(map(len, rows))
    font_size = rcParams["font.size"] * 0.8
    character_width = 0.65 * font_size / 72  # inches
    line_height = 1.35 * font_size / 72  # inches

    def measure_texts(texts: Sequence[str]) -> tuple[float, float]:
        """Return the maximum width and height of `texts`, in inches."""
        split_texts = [text.splitlines() for text in texts if text]
        lengths = [
            len(line) + sum(character > _LAST_NARROW_CHARACTER for character in line)
            for lines in split_texts
            for line in lines
        ]
        line_count = max(map(len, split_texts), default=0)
        return max(lengths, default=0) * character_width, line_count * line_height

    caption_width, caption_height = measure_texts([cell.caption for _, _, cell in cells])
    left = measure_texts(row_names)[0] + 0.2
    top = measure_texts(column_names)[1] + 0.38
    available_pitch = min((FIGURE_WIDTH - left - 0.05) / column_count, 1.3 * _MAX_CELL_SIZE)
    pitch = max(available_pitch, caption_width + character_width, 0.25)
    scale = min(pitch / 1.12, _MAX_CELL_SIZE) / side  # inches per pixel
    cell_width = round(pitch / scale)
    cell_height = side + max(2, side // 8) + round(caption_height / scale)

    pixels = np.zeros((len(rows) * cell_height, column_count * cell_width), np.float32)
    inset = (cell_width - side) // 2
    for row_index, column_index, cell in cells:
        region = pixels[row_index * cell_height :, column_index * cell_width + inset :]
        region[:side, :side] = _BACKGROUND_LEVEL + (1 - _BACKGROUND_LEVEL) * cell.image
    height, width = np.multiply(pixels.shape, scale)
    figure = Figure((max(FIGURE_WIDTH, left + width + 0.05), top + height + 0.05))
    size = figure.get_size_inches()
    axes = figure.add_axes((left / size[0], 0.05 / size[1], width / size[0], height / size[1]))
    axes.imshow(pixels, cmap="gray_r", vmin=0, vmax=1, extent=(0, pixels.shape[1], len(pixels), 0))
    axes.set_axis_off()
    for row_index, column_index, cell in cells:
        x = column_index * cell_width + inset
        y = row_index * cell_height
        if cell.caption:
            colour = RED if cell.is_marked else "black"
            axes.text(
                x + side / 2,
                y + side * 1.06,
                cell.caption,
                ha="center",
                va="top",
                size=font_size,
                color=colour,
            )
        if cell.is_marked:
            axes.add_artist(Rectangle((x, y), side, side, fill=False, color=RED, clip_on=False))
    for row_index, name in enumerate(row_names):
        y_centre = row_index * cell_height + side / 2
        axes.text(-0.08 / scale, y_centre, name, ha="right", va="center", size=font_size)
    for column_index, name in enumerate(column_names):
        x_centre = (column_index + 0.5) * cell_width
        axes.text(x_centre, -0.04 / scale, name, ha="center", va="bottom", size=font_size)
    return figure


def wrap_cells(cells: Row, column_count: int) -> list[Row]:
    return [cells[start : start + column_count] for start in range(0, len(cells), column_count)]


def draw_gallery(cells: Sequence[Cell]) -> Figure:
    """Draw `cells` as a grid, with as many columns as the captions allow."""
    max_caption_length = max(len(cell.caption) for cell in cells)
    column_count = max(1, _CAPTION_CHARACTERS_PER_ROW // (1 + max_caption_length))
    return draw_image_grid(wrap_cells(cells, min(_MAX_GALLERY_COLUMNS, column_count)))


def make_pair_row(glyphs: Glyphs, pairs: pd.DataFrame) -> Row:
    """Return the labelled cells of each of `pairs`, with an empty cell between pairs."""
    cells: list[Cell | None] = []
    for pair in pairs.itertuples():
        grey_images = glyphs.read_grey_images(np.array([pair.pattern, pair.other_pattern]))
        images = [resize_to_square(image / 255, max(image.shape)) for image in grey_images]
        cells += [*map(Cell, images, map(format_label, (pair.label, pair.other_label))), None]
    return cells[:-1]
