"""The root of the config: the keys that all sections share."""

from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from glyphscope.config.dataset import (
    DatasetSettings,
    NormaliseSettings,
    Role,
    apply_dataset_defaults,
)
from glyphscope.config.fields import (
    Count,
    Listed,
    NotBoolean,
    Settings,
    Share,
    Sorted,
    Text,
)
from glyphscope.config.recognisers import RecogniserSettings, add_built_in_recognisers


class SearchSettings(Settings):
    max_queries: Count | None = None
    shard_pairs: Annotated[float, Field(ge=1e4)] = 2e11
    shard_images: Count = 150_000


class FigureSettings(Settings):
    dpi: Annotated[int, Field(ge=50, le=600)] = 150
    font_size: Annotated[float, Field(ge=5, le=14)] = 9
    pdf: bool | None = None  # None: true unless the study is only an audit


class UserSections(Settings):
    sections: Annotated[list[Text], Listed] = []


class CommonSettings(UserSections):
    datasets: Annotated[list[DatasetSettings], Field(min_length=1)] = [
        DatasetSettings(name="digits", preset="mnist-5k"),
        DatasetSettings(name="letters", preset="fonts"),
    ]
    fractions: Annotated[list[Share], Listed, Sorted] = [0.001, 0.01, 0.1, 1.0]
    seeds: Annotated[
        list[Annotated[int, NotBoolean, Field(ge=0)]], Listed, Sorted, Field(min_length=1)
    ] = [0, 1, 2]
    k: Annotated[Count, Field(le=1000)] = 20
    papers: bool | None = None  # None: `analyses` decides. The command always sets it.
    analyses: list[str] = []
    recognisers: Annotated[
        dict[Annotated[str, Field(pattern=r"^\w+$")], RecogniserSettings],
        AfterValidator(add_built_in_recognisers),
    ] = add_built_in_recognisers({})
    normalise: NormaliseSettings = NormaliseSettings()
    search: SearchSettings = SearchSettings()
    figures: FigureSettings = FigureSettings()

    @model_validator(mode="after")
    def _apply_defaults(self) -> Self:
        names = [dataset.name.lower() for dataset in self.datasets]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"datasets: two are called `{repeated[0]}`")
        self.fractions = sorted({*self.fractions, 1.0})
        self.datasets = [
            apply_dataset_defaults(dataset, self.normalise) for dataset in self.datasets
        ]
        self._check_references()
        return self

    def _check_references(self) -> None:
        labelled = [dataset.name for dataset in self.datasets if dataset.role is Role.LABELLED]
        for dataset in self.datasets:
            if dataset.reference and dataset.reference not in labelled:
                raise ValueError(
                    f"datasets: the `reference` of `{dataset.name}` must be the name of a labelled "
                    f"set that has no reference itself, not `{dataset.reference}`"
                )

    def get_dataset(self, name: str) -> DatasetSettings:
        return next(dataset for dataset in self.datasets if dataset.name == name)

    @property
    def draws_pdf(self) -> bool:
        return self.papers is not False if self.figures.pdf is None else self.figures.pdf

    def should_test_claims(self, sections: Iterable[Any]) -> bool:
        is_requested = self.papers is not False or any(section.paper for section in sections)
        return is_requested and any(dataset.role is Role.LABELLED for dataset in self.datasets)
