"""The settings of one data set."""

import codecs
import re
from enum import StrEnum, auto
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from glyphscope.config.fields import Count, Settings, Text
from glyphscope.io.presets import PRESETS

RESERVED_NAMES = {
    "published",
    "comparison",
    "provenance",
    "report.html",
    "claims.csv",
    "summary.json",
    "findings.txt",
}
Size = Annotated[int, Field(ge=8, le=128)]
Fit = Literal["aspect", "stretch", "frame"]
Ink = Literal["auto", "light", "dark"]


class Role(StrEnum):
    """The role of a data set in a study."""

    LABELLED = auto()
    FIELD = auto()  # it is compared with a reference
    UNLABELLED = auto()


class NormaliseSettings(Settings):
    size: Size = 32
    fit: Fit | None = None
    ink: Ink = "auto"


class DatasetSettings(NormaliseSettings):
    name: Text
    path: Text | None = None
    preset: Literal[tuple(PRESETS)] | None = None  # type: ignore[valid-type]
    reference: Text | None = None  # name of the data set that this one is compared with
    labels: Text | Literal[False] | None = None
    groups: Text | None = None
    infer_groups: bool = True
    relabel: dict[Text, Text | None] = {}
    corrections: Text | None = None
    predictions: Text | None = None
    embeddings: Text | None = None
    shape: tuple[Count, Count] | None = None
    transpose: bool = False
    members: Text = "*"
    encoding: Text = "utf-8"
    characters: Text = "ABCDEFGHIJ"
    variants: Annotated[Count, Field(le=1000)] = 20
    synthetic: bool = False

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        # The explicit range admits combining marks, which \w does not match.
        is_valid = re.fullmatch(r"\w[\w .+\-\u00a1-\U0010ffff]{0,79}", name)
        if not is_valid or name.lower() in RESERVED_NAMES:
            raise ValueError(
                "`name` is used as a results directory, so it must have at most 80 letters, "
                f"digits, spaces or `_.+-`, and not be any of {', '.join(sorted(RESERVED_NAMES))}"
            )
        return name

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("no encoding has that name; use one such as cp1252 or gbk") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.path is None and self.preset is None:
            raise ValueError(f"`{self.name}` needs a `path` or a `preset`")
        return self

    @property
    def role(self) -> Role:
        if self.reference:
            return Role.FIELD
        return Role.UNLABELLED if self.labels is False else Role.LABELLED


def _compose_relabel_mappings(
    preset_mapping: dict[str, str], user_mapping: dict[str, str | None]
) -> dict[str, str | None]:
    """Return the mapping that applies `preset_mapping` and then `user_mapping`.

    If `user_mapping` has a key that occurs only in the source files, its keys are taken as source
    labels, and it overrides `preset_mapping` instead.
    """
    if user_mapping.keys() & (preset_mapping.keys() - preset_mapping.values()):
        return {**preset_mapping, **user_mapping}
    return {old: user_mapping.get(new, new) for old, new in preset_mapping.items()} | {
        old: new for old, new in user_mapping.items() if old not in preset_mapping.values()
    }


def apply_dataset_defaults(dataset: DatasetSettings, shared: NormaliseSettings) -> DatasetSettings:
    """Return `dataset` with unset fields taken from its preset, and otherwise from `shared`."""
    preset = PRESETS[dataset.preset].settings if dataset.preset else {}
    explicit_settings = dataset.model_dump(exclude_unset=True)
    if "relabel" in preset:
        explicit_settings["relabel"] = _compose_relabel_mappings(preset["relabel"], dataset.relabel)
    return DatasetSettings(**shared.model_dump() | preset | explicit_settings)
