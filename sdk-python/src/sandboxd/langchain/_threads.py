"""Which sandbox belongs to which conversation.

The daemon is what remembers: a thread's sandbox has the thread in its metadata, and is created
under an idempotency key, so that racing calls and other processes get the same one.
"""

import hashlib
import json
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .. import AsyncSandbox, Blocking, Daemon, NotFoundError, NotRunningError, Sandbox
from .._http import Http, route
from .._lifecycle import connect_to, kill
from ._tools import checkpoints_of

_OWNER, _THREAD = "sandboxd.toolkit", "sandboxd.thread"
#: Nobody can find these again once their process has died.
_NAMELESS_RETENTION_SECONDS = 24 * 3600
_MAX_REMEMBERED = 100_000


class OnBlockingWire(AsyncSandbox):
    """Its coroutines never suspend, so a tool that is written for asyncio can also block."""

    @classmethod
    def _http(cls, daemon: Daemon | None) -> Http:
        return connect_to(Blocking, daemon)


class Threads:
    def __init__(
        self,
        name: str | None,
        idle_seconds: int,
        given: Sandbox | AsyncSandbox | None,
        options: Mapping[str, Any],
    ) -> None:
        self.is_nameless, self._name = not name, name or uuid.uuid4().hex
        self._idle_seconds, self._given = idle_seconds, given and given.id
        self._daemon = given._guest.http.daemon if given else options.get("daemon")
        retention = {"retention": _NAMELESS_RETENTION_SECONDS} if self.is_nameless else {}
        self._options = {"auto_pause": True, **retention, **options}
        self._ids: dict[str, str] = {}

    def _labels(self, thread: str | None) -> dict[str, str]:
        return {_OWNER: self._name, **({} if thread is None else {_THREAD: thread})}

    async def _find(self, kind: type[AsyncSandbox], thread: str | None) -> list[str]:
        """Oldest first, since a fork has its parent's metadata."""
        found = await kind.list(metadata=self._labels(thread), daemon=self._daemon)
        return [info.id for info in reversed(found)]

    async def sandbox(
        self, kind: type[AsyncSandbox], thread: str, busy_seconds: int = 0
    ) -> tuple[AsyncSandbox, bool]:
        """It is running, for at least that long. The flag says that it replaces one that ended."""
        timeout = self._idle_seconds + busy_seconds
        if self._given:
            return await kind.connect(self._given, timeout=timeout, daemon=self._daemon), False
        known = self._ids.get(thread)
        if known:
            with suppress(NotRunningError):
                return await kind.connect(known, timeout=timeout, daemon=self._daemon), False
            await self._remove(kind, known)
        found = await self._find(kind, thread) or [await self._create(kind, thread)]
        if len(self._ids) >= _MAX_REMEMBERED:
            self._ids.clear()
        self._ids[thread] = found[0]
        return await kind.connect(found[0], timeout=timeout, daemon=self._daemon), bool(known)

    async def _create(self, kind: type[AsyncSandbox], thread: str) -> str:
        metadata = {**self._options.get("metadata", {}), **self._labels(thread)}
        key = hashlib.sha256(json.dumps([self._name, thread]).encode()).hexdigest()
        options = {**self._options, "metadata": metadata, "idempotency_key": key}
        return (await kind.create(timeout=self._idle_seconds, **options)).id

    async def forget(self, kind: type[AsyncSandbox], thread: str | None) -> None:
        """With no thread, all of them."""
        if self._given:
            return await self._remove_checkpoints(kind, self._given)
        known = [self._ids.pop(it) for it in list(self._ids) if thread in (None, it)]
        if known or not self.is_nameless:
            for sandbox_id in {*known, *await self._find(kind, thread)}:
                await self._remove(kind, sandbox_id)

    async def _remove(self, kind: type[AsyncSandbox], sandbox_id: str) -> None:
        await kill(kind._http(self._daemon), sandbox_id)
        await self._remove_checkpoints(kind, sandbox_id)

    async def _remove_checkpoints(self, kind: type[AsyncSandbox], sandbox_id: str) -> None:
        with suppress(NotFoundError):
            path = route("templates", checkpoints_of(sandbox_id))
            await kind._http(self._daemon).call("DELETE", path)
