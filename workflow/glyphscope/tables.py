"""Read and write result tables as CSV, preserving text columns and escaping formulas."""

import re
from pathlib import Path

import pandas as pd

# A spreadsheet evaluates cells of this form, except for a single sign or a plain number.
_FORMULA_PATTERN = r"'*[=+\-@\t\r][\s\S]+"
_NEGATIVE_NUMBER_PATTERN = r"'*-[0-9]+(\.[0-9]+)?"
TEXT_COLUMNS = {"id", "label", "suggested", "group", "part", "source_label", "data"}
TEXT_COLUMNS |= {"split", "reason", "path", "source", "predicted", "recogniser", "option"}
TEXT_COLUMNS |= {"subject", "description", "inferred_from", "page"}


def _is_text_column(column: str) -> bool:
    return column.removeprefix("other_") in TEXT_COLUMNS or column.startswith("predicted_")


def unescape_cell(cell: str) -> str:
    """Return `cell` without the leading `'` that `write_table` adds to a formula."""
    if not cell.startswith("'"):
        return cell
    is_escaped = re.fullmatch("'" + _FORMULA_PATTERN, cell) and not re.fullmatch(
        _NEGATIVE_NUMBER_PATTERN, cell
    )
    return cell[1:] if is_escaped else cell


def _escape_cells(cells: pd.Series) -> pd.Series:
    cells = cells.astype(str).fillna("")
    is_formula = cells.str.fullmatch(_FORMULA_PATTERN) & ~cells.str.fullmatch(
        _NEGATIVE_NUMBER_PATTERN
    )
    return cells.mask(is_formula, "'" + cells) if is_formula.any() else cells


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path`, with 9 significant digits and a `'` before each formula."""
    text_columns = {
        column: _escape_cells(table[column])
        for column in table
        if not pd.api.types.is_numeric_dtype(table[column])
    }
    # The csv module quotes a carriage return in a cell only if the line terminator has one.
    has_carriage_return = any(
        cells.str.contains("\r", regex=False).any() for cells in text_columns.values()
    )
    line_terminator = "\r\n" if has_carriage_return else "\n"
    table.assign(**text_columns).to_csv(
        path, index=False, float_format="%.9g", lineterminator=line_terminator
    )


def read_table(path: str | Path, rows: int | None = None) -> pd.DataFrame:
    """Read a result table, with formulas unescaped and labels such as `NA` or `07` as text.

    Args:
        path: A CSV file of a study or an export.
        rows: The maximum number of rows to read; all by default.

    Returns:
        A DataFrame with one row per record. Empty cells are "" in text columns, and otherwise NaN.
    """
    columns = pd.read_csv(path, nrows=0).columns
    converters = {column: unescape_cell for column in columns if _is_text_column(column)}
    na_values = {column: [""] for column in columns if column not in converters}
    return pd.read_csv(
        path, nrows=rows, converters=converters, keep_default_na=False, na_values=na_values
    )
