"""Benchmarks. Each compares variants within one run, since only ratios carry to other machines."""
