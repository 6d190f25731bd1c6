"""Benchmarks against the fastest peers: `python -m bench --help`."""
