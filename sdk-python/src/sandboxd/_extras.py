"""Imports of what only an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f"install the SDK again with its extra, as `sandboxd[{extra}]`"
        raise ModuleNotFoundError(f"{error}; {fix}", name=error.name) from None
