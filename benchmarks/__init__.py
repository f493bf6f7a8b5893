"""Timings and scores compared with other tools. See `python -m benchmarks --help`."""
