"""Benchmarks: each times this project beside its peer in one run."""
