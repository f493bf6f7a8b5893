"""The declaration of a step, and the two interfaces through which its function gets inputs.

A step that declares a `key_type` computes one artifact from a `Store`, in a study and in `audit`
alike. Any other step exists only in a study, and takes a `Job`.
"""

import dis
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from glyphscope.artifacts import ArtifactKey, OrderKey, ReferenceKey
from glyphscope.utils.resources import ResourceModel

if TYPE_CHECKING:
    from glyphscope.dataset.glyphs import Glyphs
    from glyphscope.utils.memo import Arrays

Record = TypeVar("Record")
Outputs = dict[str, Any]  # values to write, by the names of the rule's outputs


@dataclass(frozen=True)
class Job:
    """One Snakemake job, as its rule specifies it."""

    input: dict[str, Any]  # a path or a list of paths, by name
    output: dict[str, Path]  # temporary paths, renamed into place on success
    wildcards: dict[str, str]
    config: dict[str, Any]  # only the keys that the rule lists, nested as in the config
    settings: dict[str, Any]  # derived values; like `config`, a change reruns the job
    context: dict[str, Any]  # values whose change does not rerun the job
    threads: int


def get_dotted_value(config: Any, key: str) -> Any:
    """Return the value at `key`, such as `pca.margin`, or `seeds.0` for the first seed."""
    for component in key.split("."):
        config = config[int(component) if isinstance(config, list) else component]
    return config


def select_config(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Return a nested dict with only the values of `config` at the dotted `keys`."""
    selection: dict[str, Any] = {}
    for key in sorted(keys, key=len, reverse=True):  # so that `seeds` replaces `seeds.0`
        *parents, leaf = key.split(".")
        node = selection
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = get_dotted_value(config, key)
    return selection


def make_lazy_record(record_type: type[Record], load_field: Callable[[str], Any]) -> Record:
    """Return a `record_type` that calls `load_field` on each access. Most jobs use few fields."""
    field_names = {field.name for field in fields(record_type)}  # type: ignore[arg-type]

    def get_attribute(_: Any, name: str) -> Any:
        if name not in field_names:
            raise AttributeError(name)
        return load_field(name)

    subclass = type(record_type.__name__, (record_type,), {"__getattr__": get_attribute})
    record: Record = object.__new__(subclass)
    return record


@dataclass(frozen=True)
class Step:
    """A node of the graph.

    Attributes:
        name: The name of its rule.
        function: Imports what it needs in its body, so that planning loads none of it. Jobs rerun
            when its code, or that of a module that it imports, changes.
        description: The progress message, formatted with the job's wildcards.
        resources: The model of its threads, memory and runtime.
        key_type: The class of the keys of the artifacts that it computes.
        decoder: "module:name" of the dataclass, or the function, that wraps an artifact's arrays.
    """

    name: str
    function: Callable[..., Any]
    description: str
    resources: ResourceModel
    key_type: Any = None
    decoder: str | None = None

    @property
    def uses_store(self) -> bool:
        return "store" in self.function.__annotations__

    def parse_key(self, wildcards: Mapping[str, str]) -> Any:
        field_types = self.key_type.__annotations__.items()
        return self.key_type(
            **{name: cast(wildcards[name]) for name, cast in field_types if name in wildcards}
        )

    def decode(self, value: Any) -> Any:
        """Wrap `value`, a mapping of arrays, in the artifact's record type, if it has one."""
        if not self.decoder or is_dataclass(value):
            return value
        decoder = pkgutil.resolve_name(self.decoder)
        if isinstance(decoder, type):
            return make_lazy_record(decoder, cache(value.__getitem__))
        return decoder(value)

    def preload(self) -> None:
        """Import the modules that `function` imports in its body."""
        for instruction in dis.get_instructions(self.function):
            if instruction.opname == "IMPORT_NAME":
                import_module(instruction.argval)


def declare_step(
    name: str,
    description: str,
    resources: ResourceModel | None = None,
    key_type: Any = None,
    decoder: str | None = None,
) -> Callable[[Callable[..., Any]], Step]:
    """Return a decorator that turns a function into a `Step` with these attributes."""
    return lambda function: Step(
        name, function, description, resources or ResourceModel(), key_type, decoder
    )


class ArtifactStore(ABC):
    """The artifacts and settings of one data set.

    A `MemoryStore` computes an artifact on first use and holds the whole config. A `FileStore` has
    only the inputs and config keys that its rule lists, so an undeclared dependency is an error.
    """

    glyphs: "Glyphs"
    config: Mapping[str, Any]
    threads: int
    plan: Any  # a `Plan`
    reference: "ArtifactStore | None"  # of a field set

    @abstractmethod
    def load_artifact(self, key: ArtifactKey) -> Any:
        """Return an artifact of this data set."""

    @abstractmethod
    def get_shards(self, shard_type: Any, key: Any) -> list[Mapping[str, Any]]:
        """Return the arrays of each shard of `key`. `shard_type` is the class of their keys."""

    def memoize(self, name: str, inputs: "Arrays", compute: Callable[[], "Arrays"]) -> "Arrays":
        """Return `compute()`, which may depend only on `inputs` and on the packed images.

        A study reuses the value when the job reruns with those and its code unchanged.
        """
        return compute()

    def get(self, key: ArtifactKey) -> Any:
        """Return an artifact of this data set or, for an `OfReference`, of its reference."""
        if not isinstance(key, ReferenceKey):
            return self.load_artifact(key)
        assert self.reference
        return self.reference.get(key.key)

    @cached_property
    def ordered_glyphs(self) -> "Glyphs":
        """`glyphs`, with the sample and order of the queries that searches use."""
        return replace(self.glyphs, query_order=self.get(OrderKey()))
