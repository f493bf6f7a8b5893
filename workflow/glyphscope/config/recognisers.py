"""The `recognisers` key of the config."""

import difflib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from glyphscope.config.fields import Count, Listed, Settings, Sorted, Text, validate_settings

BUILT_IN_RECOGNISERS = ("shape", "nearest", "cnn")
PRECOMPUTED_RECOGNISERS = ("predictions", "embeddings")  # recognisers read from a data set's files


class EstimatorHandle:
    """Wrapper that keeps pydantic from copying or serialising an estimator class or instance."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", type(self.value).__name__)


class NetworkSettings(Settings):
    """The `arguments` of `cnn`."""

    epochs: Count | None = None
    batch: Count = 64
    learning_rate: Annotated[float, Field(gt=0)] = 0.004


class RecogniserSettings(Settings):
    estimator: Any = None  # FILE.py:CLASS, an importable class, or an `EstimatorHandle`
    arguments: dict[str, Any] = {}  # of that class, or of the built-in network
    command: Text | None = None
    conda: Text | None = None
    folds: Annotated[int, Field(ge=2, le=20)] = 5
    seeds: Annotated[list[Annotated[int, Field(ge=0)]], Listed, Sorted, Field(min_length=1)] = [0]
    curve: bool = True  # whether to train on subsets too, for the forecast and the advice

    @model_validator(mode="before")
    @classmethod
    def _collect_arguments(cls, values: Any) -> Any:
        if hasattr(values, "fit"):
            return {"estimator": values}
        if not isinstance(values, Mapping) or values.get("estimator") is None:
            return values
        extra_values = {key: value for key, value in values.items() if key not in cls.model_fields}
        for key in extra_values:
            if close_matches := difflib.get_close_matches(
                str(key).lower(), cls.model_fields, 1, 0.8
            ):
                raise ValueError(
                    f"there is no setting `{key}`; did you mean `{close_matches[0]}`? "
                    "If it is an argument of the estimator, put it under `arguments`"
                )
        settings: dict[str, Any] = {"arguments": {}} | {
            key: values[key] for key in values if key not in extra_values
        }
        if isinstance(settings["arguments"], Mapping):
            settings["arguments"] = {**extra_values, **settings["arguments"]}
        return settings

    @field_validator("estimator")
    @classmethod
    def _validate_estimator(cls, estimator: Any) -> Any:
        if hasattr(estimator, "fit"):
            return EstimatorHandle(estimator)
        is_text = isinstance(estimator, str) and not estimator.endswith(".py")
        if estimator is not None and not (is_text and {":", "."} & set(estimator)):
            raise ValueError("expected a class with a `fit` method, as in my_model.py:Recogniser")
        return estimator

    @field_serializer("estimator", "arguments", when_used="json")
    def _serialise_value(self, value: Any) -> Any:
        return json.loads(json.dumps(value, default=repr))

    @model_validator(mode="after")
    def _validate_command(self) -> Self:
        if self.estimator and self.command:
            raise ValueError("`estimator` and `command` are mutually exclusive; got both")
        if self.command and "{output}" not in self.command:
            raise ValueError(
                "`command` needs its files as placeholders, as in "
                f"train.sh {{train}} {{test}} {{output}}; got {self.command!r}"
            )
        return self


def add_built_in_recognisers(
    recognisers: dict[str, RecogniserSettings],
) -> dict[str, RecogniserSettings]:
    """Validate `recognisers`, and return them with `shape` and `nearest` added."""
    for name, recogniser in recognisers.items():
        is_external = bool(recogniser.estimator or recogniser.command)
        if name in PRECOMPUTED_RECOGNISERS:
            raise ValueError(f"`{name}` is a setting of a data set, as in {name}: FILE")
        if is_external and name in BUILT_IN_RECOGNISERS:
            raise ValueError(f"`{name}` is a built-in recogniser; choose another name")
        if not is_external and name not in BUILT_IN_RECOGNISERS:
            raise ValueError(f"`{name}` needs an `estimator` or a `command`")
        if name == "cnn":
            validate_settings(NetworkSettings, recogniser.arguments)
        elif recogniser.arguments and not recogniser.estimator:
            raise ValueError(f"`{name}` takes no `arguments`")
    return {"shape": RecogniserSettings(), "nearest": RecogniserSettings()} | dict(
        sorted(recognisers.items())
    )
