"""Field types of the settings, and validation of settings and YAML text with one-line errors."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from glyphscope.errors import InputError

Sorted = AfterValidator(lambda values: sorted(set(values)))

_TEXT_KEYS = ("name", "path", "relabel", "characters", "classes")
# YAML parses 010 as 8, 1_0 as 10 and 1:30 as 90.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?0\w+|\d+(:\d+)+|\d+_\d{1,2}")


def _coerce_to_list(value: Any) -> Any:
    """Convert a scalar or comma-separated `value` to a list, as in `seeds: 0` or `seeds: 0, 1`."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(
            "expected text or a number, but YAML parses yes, no, on and off as booleans; use quotes"
        )
    return value


Listed = BeforeValidator(_coerce_to_list)
NotBoolean = BeforeValidator(_reject_boolean)
Text = Annotated[str, NotBoolean, Field(min_length=1)]
Count = Annotated[int, NotBoolean, Field(ge=1)]
Share = Annotated[float, NotBoolean, Field(gt=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                names = {name.lower(): name for name in cls.model_fields}
                hint = f"use {', '.join(cls.model_fields)}"
                if close_matches := difflib.get_close_matches(str(key).lower(), names, 1):
                    hint = f"did you mean `{names[close_matches[0]]}`?"
                raise ValueError(f"there is no setting `{key}`; {hint}")
        return {} if values is None else values


Model = TypeVar("Model", bound=Settings)


def validate_settings(model: type[Model], values: Mapping[str, Any]) -> Model:
    """Return `values` validated as `model`. Raise InputError for the first invalid field."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(
            f"[{segment}]" if isinstance(segment, int) else f".{segment}"
            for segment in first_error["loc"]
            if not str(segment).startswith("function-")  # pydantic's tag for a union member
        )
        message = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] == "model_type":
            message = "expected settings, as in {key: value}"
        if not isinstance(first_error["input"], Mapping):
            message += f" (got {first_error['input']!r})"
        raise InputError(f"{location[1:]}: {message}" if location else message) from None


def _validate_node(node: yaml.Node, source: str, is_text: bool) -> None:
    """Raise InputError for a duplicate key or a coerced scalar. `is_text` rejects any coercion."""
    location = f"{source}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.MappingNode):
        seen_keys = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen_keys:
                raise InputError(f"{source}, line {key.start_mark.line + 1}: `{name}` is set twice")
            seen_keys.add(name)
            _validate_node(key, source, is_text)
            _validate_node(value, source, is_text or name in _TEXT_KEYS)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _validate_node(item, source, is_text)
    elif node.tag.endswith((":int", ":float", ":timestamp")):
        parsed = yaml.safe_load(node.value)
        is_coerced = str(parsed) != node.value or node.tag.endswith(":timestamp")
        if is_coerced and (
            is_text
            or (_AMBIGUOUS_NUMBER.fullmatch(node.value) and str(parsed) != node.value.lstrip("0"))
        ):
            description = "a date" if node.tag.endswith(":timestamp") else f"the number {parsed}"
            raise InputError(
                f"{location}: YAML reads {node.value} as {description}; put it in quotes"
            )


def validate_yaml_text(text: str, source: str) -> None:
    """Raise InputError if `text` is invalid, empty or ambiguous YAML. `source` names it."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    if root is None:
        raise InputError(f"{source}: holds no settings; add one, as in `k: 20`, or omit the file")
    _validate_node(root, source, is_text=False)


def validate_yaml_file(path: Path) -> None:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: its text is not UTF-8; save it with that encoding") from None
    validate_yaml_text(text, str(path))
