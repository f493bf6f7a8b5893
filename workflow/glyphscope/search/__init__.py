"""Exact k-nearest-neighbor search by Hamming distance, vectorised across prototypes.

Suggested reading order:

- `api`: the public `neighbors` and `Index`.
- `exact`: batching, threading and the choice of CPU or GPU.
- `patterns`: packed patterns, and their transposition into blocks (step 1).
- `clustering`: ordering by similarity, and the pivot tree of a query batch (step 2).
- `scan`: filtering, early termination and verification (steps 3 and 4).
- `simd`: the vector intrinsics.
- `gpu`: a CUDA kernel that replaces the four steps for large searches.
"""
