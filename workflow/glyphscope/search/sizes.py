"""Prototype counts, cost estimates and shard counts of searches."""

import math

MIN_PROTOTYPES_PER_CLASS = 5  # on average; with fewer, too many classes have no prototype
STEPS_PER_DECADE = 3
# The cost of preprocessing one query, in query-prototype pairs (heuristic).
_QUERY_COST_IN_PAIRS = 20_000
_MAX_ENTRIES_PER_SHARD = 20_000_000  # queries x k, which bounds a shard's memory
# Every shard transposes all prototypes, so shards must stay large enough to amortise that.
_MAX_PROTOTYPES_FOR_SHARDING = 1_000_000


def compute_prototype_count(fraction: float, pattern_count: int) -> int:
    return round(fraction * pattern_count)


def is_searched(fraction: float, pattern_count: int, class_count: int) -> bool:
    return (
        fraction == 1
        or compute_prototype_count(fraction, pattern_count)
        >= MIN_PROTOTYPES_PER_CLASS * class_count
    )


def compute_curve_fractions(pattern_count: int, class_count: int) -> list[float]:
    """Return the ascending fractions at which the error curve is measured; the last is 1."""
    fractions = (float(f"{10 ** (-step / STEPS_PER_DECADE):.3g}") for step in range(30, -1, -1))
    return [fraction for fraction in fractions if is_searched(fraction, pattern_count, class_count)]


def estimate_pair_count(query_count: int, prototype_count: int, bit_count: int) -> float:
    """Return the cost of a search, in equivalent comparisons of 1,024-bit patterns."""
    return query_count * (prototype_count + _QUERY_COST_IN_PAIRS) * max(bit_count, 512) / 1024


def compute_shard_count(
    query_count: int, prototype_count: int, bit_count: int, k: int, shard_pairs: float
) -> int:
    """Return the shard count that bounds each shard's memory, and its cost by `shard_pairs`."""
    pair_count = estimate_pair_count(
        query_count, min(prototype_count, _MAX_PROTOTYPES_FOR_SHARDING), bit_count
    )
    min_shards_for_memory = query_count * k / _MAX_ENTRIES_PER_SHARD
    return min(query_count, math.ceil(max(pair_count / shard_pairs, min_shards_for_memory)))
