"""Seeded search inputs with edge cases: ties, duplicates, and sizes around block boundaries."""

import numpy as np

from glyphscope.search.patterns import make_patterns


def make_edge_case_bits(rng, pattern_count, bit_count):
    """Return packed patterns: a mix of clustered, duplicate, blank, solid and random ones."""
    centres = rng.random((5, bit_count)) < rng.uniform(0.05, 0.6)
    pixels = centres[rng.integers(5, size=pattern_count)]
    pixels ^= rng.random((pattern_count, bit_count)) < rng.choice([0, 0.01, 0.1, 0.5])
    categories = rng.choice(4, pattern_count, p=rng.dirichlet([4, 0.5, 0.5, 0.5]))
    pixels[categories == 1] = False
    pixels[categories == 2] = True
    pixels[categories == 3] = pixels[0]
    return np.packbits(pixels, axis=1)


def make_edge_case_search(seed):
    """Return queries, prototypes and k, with sizes and exclusion keys drawn from `seed`."""
    rng = np.random.default_rng(seed)
    bit_count = rng.choice([8, 64, 72, 256, 784, 1024, 1984, 2048, 4096, 16384])
    pattern_count = rng.choice([1, 2, 31, 300, 513, 1100, 2600] if bit_count < 5000 else [40, 600])
    all_patterns = make_patterns(
        make_edge_case_bits(rng, pattern_count, bit_count),
        rng.integers(rng.choice([1, 2, 10, 3000]), size=pattern_count),
        [rng.integers(rng.choice([2, 30, 10**6]), size=pattern_count) for _ in range(seed % 3)],
    )
    queries = all_patterns[rng.permutation(pattern_count)[:150]]
    prototypes = all_patterns[
        np.flatnonzero(rng.random(pattern_count) < rng.choice([0.02, 0.7, 1]))
    ]
    return queries, prototypes, int(rng.choice([1, 2, 20, 400]))
