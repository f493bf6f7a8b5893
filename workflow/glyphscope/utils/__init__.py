"""Shared utilities: atomic writes, threads, JIT caching, partitions, paths, progress, resources."""
