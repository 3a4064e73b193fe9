"""Cells, for the code interpreter's kernels."""

import json
from base64 import b64decode
from collections.abc import Callable, Mapping
from contextlib import aclosing
from typing import Any

from ._capture import Capture
from ._errors import DisconnectedError, PortClosedError, TimedOutError, untrusted
from ._frames import Lines
from ._guest import GRACE_SECONDS, Guest
from ._http import Reply
from ._results import CellError, Execution, Result
from ._wire import notify

TEMPLATE = "code-interpreter-v1"
_PORT = 49999
_TEXTS = ["text", "html", "markdown", "latex", "svg"]
_BINARIES = ["png", "jpeg", "pdf"]
_VALUES = ["json", "data", "chart"]


async def post(guest: Guest, path: str, body: Mapping[str, object], timeout: float | None) -> Reply:
    content = json.dumps(body).encode()
    request_timeout = None if timeout is None else timeout + GRACE_SECONDS
    try:
        reply = await guest.request(
            "POST", path, port=_PORT, content=content, timeout=request_timeout
        )
    except PortClosedError:
        raise PortClosedError(
            f"sandbox {guest.id} has no code interpreter; create one from the template {TEMPLATE!r}"
        ) from None
    if timeout is not None:
        reply.limit(timeout)
    return reply


class Cell:
    """Gathers one cell's events."""

    def __init__(self, max_output: int) -> None:
        self._streams = {"stdout": Capture(max_output), "stderr": Capture(max_output)}
        self._results: list[Result] = []
        self._room = max_output
        self._error: CellError | None = None
        self.has_ended = False

    def take(self, event: Any) -> str | Result | None:
        """Returns what a callback should hear of."""
        kind = event["type"]
        if kind in self._streams:
            self._streams[kind].add(event["text"].encode(errors="replace"))
            return str(event["text"])
        if kind == "result":
            result = _result(event)
            self._room -= len(json.dumps(event))
            if self._room >= 0:
                self._results.append(result)
            return result
        if kind == "error":
            self._error = CellError(*(str(event[key]) for key in ("name", "value", "traceback")))
        self.has_ended |= kind == "end_of_execution"
        return None

    def execution(self) -> Execution:
        stdout, stderr = self._streams.values()
        is_truncated = stdout.is_truncated or stderr.is_truncated or self._room < 0
        return Execution(self._results, stdout.text(), stderr.text(), self._error, is_truncated)


def _result(event: Any) -> Result:
    forms: dict[str, Any] = {name: event.get(name) for name in _VALUES}
    forms |= {name: str(event[name]) for name in _TEXTS if event.get(name) is not None}
    forms |= {name: b64decode(event[name]) for name in _BINARIES if event.get(name)}
    return Result(is_main=bool(event["is_main_result"]), **forms)


async def follow(
    reply: Reply, cell: Cell, callbacks: Mapping[str, Callable[[Any], object] | None]
) -> Execution:
    """Hanging up, at a timeout too, interrupts the cell."""
    lines = Lines()
    try:
        async with aclosing(reply.chunks()) as chunks:
            async for chunk in chunks:
                for event in lines.feed(chunk):
                    with untrusted():
                        news = cell.take(event)
                    if news is not None:
                        await notify(callbacks[event["type"]], news)
    except TimedOutError:
        late = TimedOutError(
            "the cell's timeout passed, so it was interrupted; its variables remain"
        )
        so_far = cell.execution()
        late.stdout, late.stderr = so_far.stdout, so_far.stderr
        raise late from None
    if not cell.has_ended:
        raise DisconnectedError("the stream ended before the cell did")
    return cell.execution()
