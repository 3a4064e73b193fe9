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

from .. import AsyncSandbox, Blocking, Daemon, NotFoundError, NotRunningError, Sandbox, SandboxInfo
from .._http import Http, route
from .._lifecycle import connect_to, kill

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
        history: bool,
        options: Mapping[str, Any],
    ) -> None:
        self.history = history
        self._name, self._is_nameless = name or uuid.uuid4().hex, not name
        self._idle_seconds, self._given = idle_seconds, given and given.id
        self._daemon = given._guest.http.daemon if given else options.get("daemon")
        retention = {"retention": _NAMELESS_RETENTION_SECONDS} if self._is_nameless else {}
        self._options = {"auto_pause": True, **retention, **options}
        # A link that the model gave its user must still open after the sandbox has paused.
        self._options.setdefault("auto_resume", self._options["auto_pause"])
        #: None while its first sandbox is being found.
        self._ids: dict[str, str | None] = {}

    def _digest(self, thread: str) -> str:
        return hashlib.sha256(json.dumps([self._name, thread]).encode()).hexdigest()[:32]

    def checkpoints(self, thread: str) -> str:
        """The snapshot whose tags they are. A thread's outlast its sandbox."""
        return f"checkpoint-{self._given or self._digest(thread)}"

    async def _find(self, kind: type[AsyncSandbox], labels: Mapping[str, str]) -> list[SandboxInfo]:
        """A fork has its parent's metadata, but belongs to whoever made it."""
        found = await kind.list(metadata={_OWNER: self._name, **labels}, daemon=self._daemon)
        return [info for info in found if not info.parent_id]

    async def sandbox(
        self, kind: type[AsyncSandbox], thread: str, busy_seconds: int = 0
    ) -> tuple[AsyncSandbox, bool]:
        """It is running, for at least that long. The flag says that it replaces one that ended."""
        sandbox, is_new = await self._connect(kind, thread, self._idle_seconds + busy_seconds)
        # It may have been made without one.
        if self.history:
            await sandbox.start_history()
        return sandbox, is_new

    async def _connect(
        self, kind: type[AsyncSandbox], thread: str, timeout: int
    ) -> tuple[AsyncSandbox, bool]:
        if self._given:
            return await kind.connect(self._given, timeout=timeout, daemon=self._daemon), False
        if len(self._ids) >= _MAX_REMEMBERED:
            self._ids.clear()
        if known := self._ids.setdefault(thread):
            with suppress(NotRunningError):
                return await kind.connect(known, timeout=timeout, daemon=self._daemon), False
        found = await self._find(kind, {_THREAD: thread})
        self._ids[thread] = own = found[0].id if found else await self._create(kind, thread)
        return await kind.connect(own, timeout=timeout, daemon=self._daemon), bool(known)

    async def _create(self, kind: type[AsyncSandbox], thread: str) -> str:
        metadata = {**self._options.get("metadata", {}), _OWNER: self._name, _THREAD: thread}
        options = {**self._options, "metadata": metadata, "idempotency_key": self._digest(thread)}
        return (await kind.create(timeout=self._idle_seconds, **options)).id

    async def forget(self, kind: type[AsyncSandbox], thread: str) -> None:
        http = kind._http(self._daemon)
        for info in await self._find(kind, {_THREAD: thread}):
            await kill(http, info.id)
        with suppress(NotFoundError):
            await http.call("DELETE", route("templates", self.checkpoints(thread)))
        self._ids.pop(thread, None)

    async def close(self, kind: type[AsyncSandbox]) -> None:
        if self._is_nameless and self._ids:
            found = await self._find(kind, {})
            for thread in {*self._ids, *(info.metadata[_THREAD] for info in found)}:
                await self.forget(kind, thread)
