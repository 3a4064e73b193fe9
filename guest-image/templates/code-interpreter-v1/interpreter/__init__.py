"""Serves E2B's code interpreter protocol inside a guest, with a Jupyter kernel for each context."""
