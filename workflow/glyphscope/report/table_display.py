"""Turn a DataFrame into the headers, cells and column definitions that the page shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from glyphscope.report.formatting import format_interval, format_number

_HIDDEN_COLUMNS = ["synthetic"]  # the table's title says so instead


def format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format_number(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


@dataclass(frozen=True)
class Column:
    """A displayed column. `keys` names a value, (low, high) or (value, low, high) in the CSV."""

    keys: tuple[str, ...]
    header: str
    definition: str = ""
    formatter: Callable[[Any], str] = format_cell

    def format_record(self, record: dict[str, Any]) -> str:
        values = [record[key] for key in self.keys]
        if pd.isna(values[0]):
            return ""
        if len(values) == 3:
            has_bounds = not any(map(pd.isna, values))
            return (
                format_interval(values, self.formatter) if has_bounds else self.formatter(values[0])
            )
        return " to ".join(map(self.formatter, values))


@dataclass(frozen=True)
class TableDefinition:
    title: str
    columns: Sequence[Column] = ()  # in display order; missing and empty ones are omitted
    # The template of columns that are named after a setting's values. Its header has one `{}`.
    variable_column: Column | None = None


class TableView(NamedTuple):
    title: str
    columns: list[Column]
    is_numeric: list[bool]
    rows: list[list[str]]
    total_count: int
    definitions: dict[str, str]  # by header


def build_table_view(
    table: pd.DataFrame, definition: TableDefinition | None = None, max_rows: int | None = None
) -> TableView:
    """Format the first `max_rows` rows. A column without a definition is shown under its name."""
    definition = definition or TableDefinition("")
    table = table.rename(columns=str).drop(columns=_HIDDEN_COLUMNS, errors="ignore")
    columns = [column for column in definition.columns if set(column.keys) <= set(table)]
    defined_keys = {key for column in columns for key in column.keys}
    columns = [column for column in columns if table[column.keys[0]].notna().any()]
    definitions = {column.header: column.definition for column in columns}
    other_keys = [key for key in table if key not in defined_keys]
    if template := definition.variable_column:
        columns += [
            replace(template, keys=(key,), header=template.header.format(key)) for key in other_keys
        ]
        definitions[template.header.format("f")] = template.definition
    else:
        columns += [Column((key,), key.replace("_", " ")) for key in other_keys]
    records = table.iloc[:max_rows].to_dict("records")
    return TableView(
        definition.title,
        columns,
        [pd.api.types.is_numeric_dtype(table[column.keys[0]]) for column in columns],
        [[column.format_record(record) for column in columns] for record in records],
        len(table),
        definitions,
    )
