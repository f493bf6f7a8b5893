"""The input of an analysis, and the call that runs it in a study and in `audit`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from glyphscope.artifacts import ArtifactKey
from glyphscope.config.dataset import Role
from glyphscope.dataset.field import FieldDataset
from glyphscope.dataset.glyphs import Glyphs, select_unlabelled
from glyphscope.errors import NOT_POSSIBLE, NotPossible
from glyphscope.recognisers.task import PredictionsByTrainingSet, group_by_recogniser
from glyphscope.search.results import Neighbors
from glyphscope.sections.needs import Need
from glyphscope.sections.plan import DatasetPlan
from glyphscope.sections.result import Result
from glyphscope.sections.section import Analysis, Section
from glyphscope.stats.learning_curve import LearningCurve, build_curve
from glyphscope.utils.memo import Memoizer, compute_uncached

_ID_COLUMNS = {"pattern": "id", "other_pattern": "other_id", "neighbour": "other_id"}


@dataclass(frozen=True)
class Inputs:
    glyphs: Glyphs
    settings: Mapping[str, Any]  # those that the analysis declares, by their keys
    threads: int
    plan: DatasetPlan
    needs: tuple[Need, ...]
    load_artifact: Callable[[ArtifactKey], Any]
    reference: Glyphs | None = None  # of a field set
    memoize: Memoizer = compute_uncached  # see `ArtifactStore.memoize`

    @cached_property
    def field(self) -> FieldDataset:
        return FieldDataset(select_unlabelled(self.glyphs, include_unlabelled=True), self.reference)

    def iter_artifacts(self, need: Need) -> Iterator[tuple[Any, Any]]:
        """Yield the key and the value of each artifact that meets `need`."""
        if need not in self.needs:
            raise LookupError(f"add Need.{need.name} to the `needs` of this analysis")
        return ((key, self.load_artifact(key)) for key in self.plan.list_keys(need))

    def get_artifact(self, need: Need) -> Any:
        """Return the value of the only artifact that meets `need`."""
        [(_, value)] = self.iter_artifacts(need)
        return value

    def neighbors(self, strict: bool = False) -> Neighbors:
        neighbors: Neighbors = self.get_artifact(Need.STRICT_LISTS if strict else Need.PLAIN_LISTS)
        return neighbors

    def get_curve(self, strict: bool = False) -> LearningCurve:
        need = Need.STRICT_CURVE if strict else Need.PLAIN_CURVE
        return build_curve([points for _, points in self.iter_artifacts(need)], self.glyphs.bins)

    def get_predictions(self, need: Need) -> dict[str, list[PredictionsByTrainingSet]]:
        """Return each recogniser's predictions for each of its seeds."""
        return group_by_recogniser(self.iter_artifacts(need))


def _normalise_table(table: pd.DataFrame, is_synthetic: bool) -> pd.DataFrame:
    """Return `table` as it would be read from its CSV file, so both stores draw equal figures."""
    category_types = {
        name: str for name in table if isinstance(table[name].dtype, pd.CategoricalDtype)
    }
    table = (
        table.astype(category_types)
        .rename(columns=str)
        .rename_axis(columns=None)
        .reset_index(drop=True)
    )
    return table.assign(synthetic=True) if is_synthetic else table


def _add_id_columns(table: pd.DataFrame, glyphs: Glyphs) -> pd.DataFrame:
    """Add an id column for each column of image indices."""
    for column, name in _ID_COLUMNS.items():
        if column in table and name not in table:
            ids = pd.Series(glyphs.labelled.patterns["id"].array).reindex(table[column]).fillna("")
            table = table.assign(**{name: ids.to_numpy()})
    return table


def compute_result(section: Section, analysis: Analysis, inputs: Inputs) -> Result:
    try:
        if inputs.plan.lacks_labels and section.roles == (Role.LABELLED,):
            raise NotPossible("some of its images have no label")
        result: Result = section.get_function(analysis.name, "run")(inputs)
    except NotPossible as reason:
        tables = {
            name: pd.DataFrame(columns=analysis.columns.get(name, [NOT_POSSIBLE]))
            for name in analysis.tables
        }
        return Result(tables, [reason.sentence], not_possible=str(reason))
    is_synthetic = inputs.glyphs.summary.synthetic
    tables = {
        name: _normalise_table(_add_id_columns(result.tables[name], inputs.glyphs), is_synthetic)
        for name in analysis.tables
    }
    return replace(result, tables=tables)


def concat_datasets(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the tables of several data sets, with each one's name in a column `data`."""
    named_tables = []
    for name, table in tables.items():
        named_table = table.drop(columns="synthetic", errors="ignore")
        named_table.insert(0, "data", f"{name} (synthetic)" if "synthetic" in table else name)
        named_tables.append(named_table)
    return pd.concat(
        [table for table in named_tables if len(table)] or named_tables, ignore_index=True
    )
