"""Changes in a sandbox's folder."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any, Self

from ._errors import DisconnectedError, TimedOutError, untrusted
from ._frames import Frames
from ._http import Reply
from ._modes import Modal, Mode, finish, operation, streaming
from ._results import FileEvent

_TYPES: dict[str, Any] = {
    f"EVENT_TYPE_{name.upper()}": name for name in ("create", "write", "remove", "rename", "chmod")
}


class Watch(Modal[Mode]):
    """A folder that is being watched, from `Files.watch`. A `with` block closes it at its end.

    A pause ends it with `DisconnectedError`.
    """

    def __init__(self, mode: type[Mode], reply: Reply) -> None:
        self._mode, self._messages = mode, _messages(reply)

    @classmethod
    async def _open(cls, mode: type[Mode], reply: Reply) -> "Watch[Mode]":
        watch = cls(mode, reply)
        if await anext(watch._messages, None) is None:
            raise DisconnectedError("the stream ended before the watch began")
        return watch

    @streaming
    async def events(self) -> AsyncGenerator[FileEvent, None]:
        """Yields changes as they come. A later call continues from there."""
        with suppress(TimedOutError):
            async for message in self._messages:
                with untrusted():
                    found = message.get("filesystem")
                    event = found and FileEvent(_TYPES[found["type"]], str(found["name"]))
                if event:
                    yield event

    @operation
    async def close(self) -> None:
        """Stops watching."""
        await self._messages.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._messages.aclose())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._messages.aclose()


async def _messages(reply: Reply) -> AsyncGenerator[Any, None]:
    frames = Frames()
    async with aclosing(reply.chunks()) as chunks:
        async for chunk in chunks:
            for message in frames.feed(chunk):
                yield message
