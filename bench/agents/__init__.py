"""The agent workloads. Parts of this run where there is only the standard library."""
