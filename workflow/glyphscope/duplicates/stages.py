"""The stages of duplicate detection, and their division into shards.

A stage maps the arrays of the earlier stages to new arrays, whose rows its shards divide. The
merged result is the same for any shard count. A stage with no work returns no arrays.
Planning imports this module, so it imports nothing slow.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

    from glyphscope.preprocessing.records import PackedImages

# Two independent sequences. Each stage reads the earlier stages of its own sequence.
PAIR_STAGES = "encoder", "descriptors", "candidates", "alignments", "baselines"
FAMILY_STAGES = "axes", "features", "graph"
# Each is one job: a fit repeated on nodes that round differently could flip an eigenvector's sign.
UNSHARDED_STAGES = "encoder", "axes"
# A matrix product's rounding depends on its shape, so threads and shards take whole chunks.
CHUNK_SIZE = 256

Arrays = Mapping[str, "np.ndarray"]


@dataclass(frozen=True)
class StageInputs:
    packed: "PackedImages"
    rows: "np.ndarray"  # one input row per distinct image, in pseudo-random order
    threads: int
    arrays: Arrays = field(default_factory=dict)  # of the earlier stages
    shard_index: int = 0
    shard_count: int = 1

    def select_shard(self, items: "np.ndarray") -> "np.ndarray":
        """Return this shard's slice of `items`, in whole chunks. It may be empty."""
        chunk_count = -(-len(items) // CHUNK_SIZE)
        start, stop = (
            CHUNK_SIZE * (chunk_count * index // self.shard_count)
            for index in (self.shard_index, self.shard_index + 1)
        )
        return items[start:stop]


class ConcatenatedShards(Arrays):
    """The arrays of `shards`, concatenated on each access so that only those in use take memory."""

    def __init__(self, shards: Sequence[Arrays]) -> None:
        self._shards = shards

    def __getitem__(self, name: str) -> "np.ndarray":
        import numpy as np

        parts = [shard[name] for shard in self._shards if name in shard]
        if not parts:
            raise KeyError(name)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def __contains__(self, name: object) -> bool:
        return any(name in shard for shard in self._shards)

    def __iter__(self) -> Iterator[str]:
        return iter({name: None for shard in self._shards for name in shard})

    def __len__(self) -> int:
        return sum(1 for _ in self)


def run_stages(
    functions: Iterable[Callable[[StageInputs], Arrays]], inputs: StageInputs
) -> StageInputs:
    """Run each of `functions` as a single shard, and return `inputs` with all their arrays."""
    outputs: list[Arrays] = []
    inputs = replace(inputs, arrays=ConcatenatedShards(outputs))
    for function in functions:
        outputs.append(function(inputs))
    return inputs


def list_earlier_stages(stage: str) -> Sequence[str]:
    sequence = PAIR_STAGES if stage in PAIR_STAGES else FAMILY_STAGES
    return sequence[: sequence.index(stage)]


def list_shards(stages: Iterable[str], shard_count: int) -> list[tuple[str, int]]:
    """Return the stage and the index of each shard of `stages`."""
    return [
        (stage, index)
        for stage in stages
        for index in range(1 if stage in UNSHARDED_STAGES else shard_count)
    ]
