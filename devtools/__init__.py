"""Runs sandboxd for the demo, the tests and the benchmarks, on this machine or in the lab host."""
