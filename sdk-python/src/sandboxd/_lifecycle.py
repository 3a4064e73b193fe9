"""What the daemon does with a sandbox: create, pause, fork, snapshot and kill."""

import builtins
import math
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast
from urllib.parse import quote, urlencode

from ._daemon import Daemon
from ._errors import BusyError, ConflictError, NotFoundError, error_of
from ._guest import Guest
from ._http import Http, route
from ._modes import Modal, Mode, class_operation, operation
from ._results import SandboxInfo
from ._wire import WIRES

#: The class that users have.
Own = TypeVar("Own")


@dataclass(frozen=True, kw_only=True)
class Network:
    """Where a sandbox may connect to. `allow` beats `deny`, and what neither names is allowed."""

    #: False denies all that `allow` doesn't name.
    internet: bool = True
    #: Addresses, ranges, domains and `*.domain`.
    allow: Sequence[str] = ()
    #: Addresses and ranges.
    deny: Sequence[str] = ()

    def _rules(self) -> dict[str, object]:
        def listed(given: Sequence[str]) -> builtins.list[str]:
            return [given] if isinstance(given, str) else list(given)

        return {"allowOut": listed(self.allow), "denyOut": listed(self.deny)}


def connect_to(mode: type, daemon: Daemon | None) -> Http:
    return Http(WIRES[mode], daemon or Daemon.find())


class Lifecycle(Modal[Mode], Generic[Mode, Own]):
    def __init__(self, guest: Guest) -> None:
        """Use `create` or `connect`."""
        self._guest = guest
        self.id = guest.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @classmethod
    def _http(cls, daemon: Daemon | None) -> Http:
        return connect_to(cls._mode, daemon)

    @classmethod
    def _of(cls, http: Http, view: Any) -> Own:
        return cast(Own, cls(Guest.of(http, view)))

    async def _call(self, method: str, action: str, body: Any = None, **options: Any) -> Any:
        """An action that starts with `/` is one of sandboxd's own."""
        prefix = "/sandboxd/v1" if action.startswith("/") else ""
        path = f"{prefix}{route('sandboxes', self.id)}/{action.lstrip('/')}".rstrip("/")
        return await self._guest.http.call(method, path, body, **options)

    @class_operation
    async def create(
        cls: Any,
        template: str = "base",
        *,
        timeout: float = 300,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        cpus: int | None = None,
        memory_mib: int | None = None,
        network: Network | None = None,
        public: bool = True,
        auto_pause: bool = False,
        auto_resume: bool = False,
        retention: int | None = None,
        idempotency_key: str | None = None,
        daemon: Daemon | None = None,
    ) -> Own:
        """Starts a sandbox from a template or a snapshot.

        After `timeout` seconds it is killed, or with `auto_pause` paused. With `auto_resume`, any
        use of it ends a pause. Paused, it is kept for `retention` seconds, or for as long as the
        server says. Unless it is `public`, its ports need `traffic_headers`. While it exists, the
        same call with the same `idempotency_key` returns it.
        """
        http, network = cls._http(daemon), network or Network()
        body = {
            "templateID": template,
            "timeout": math.ceil(timeout),
            "envVars": dict(env or {}),
            "metadata": dict(metadata or {}),
            "cpuCount": cpus,
            "memoryMB": memory_mib,
            "allow_internet_access": network.internet,
            "network": {"allowPublicTraffic": public, **network._rules()},
            "autoPause": auto_pause,
            "autoResume": {"enabled": auto_resume},
            **({} if retention is None else {"pausedRetentionSeconds": retention}),
        }
        return cast(Own, cls._of(http, await _create(http, body, idempotency_key)))

    @class_operation
    async def connect(
        cls: Any, id: str, *, timeout: float | None = None, daemon: Daemon | None = None
    ) -> Own:
        """Finds a sandbox by its whole id, and does what `resume` does."""
        http = cls._http(daemon)
        return cast(Own, cls._of(http, await _resume(http, id, timeout)))

    @class_operation
    async def list(
        cls: Any,
        *,
        state: Literal["running", "paused"] | None = None,
        metadata: Mapping[str, str] | None = None,
        daemon: Daemon | None = None,
    ) -> builtins.list[SandboxInfo]:
        """The team's sandboxes that have this state and these metadata, newest first."""
        # The API takes a form whose keys and values are encoded once more.
        form = urlencode({quote(key): quote(value) for key, value in (metadata or {}).items()})
        http = cls._http(daemon)
        return [_info(it) for it in await http.pages("/v2/sandboxes", state=state, metadata=form)]

    @operation
    async def info(self) -> SandboxInfo:
        return _info(await self._call("GET", ""))

    @operation
    async def set_timeout(self, seconds: float) -> None:
        """Counts from now, and may shorten its life."""
        await self._call("POST", "timeout", {"timeout": math.ceil(seconds)}, is_repeatable=True)

    @operation
    async def set_network(self, network: Network) -> None:
        """Replaces its rules, and resets the connections that they forbid."""
        body = {"allow_internet_access": network.internet, **network._rules()}
        await self._call("PUT", "network", body)

    @operation
    async def pause(self) -> None:
        """Saves its processes and files, and frees its VM. It may be paused already."""
        try:
            await self._call("POST", "pause", is_repeatable=True)
        except ConflictError:
            if (await self._call("GET", ""))["state"] != "paused":
                raise

    @operation
    async def resume(self, *, timeout: float | None = None) -> None:
        """It may be running already. It then lasts at least `timeout` seconds.

        The default is 300, or after a pause the timeout that it was created with, if that is more.
        """
        await _resume(self._guest.http, self.id, timeout)

    @operation
    async def fork(self, count: int = 1, *, timeout: float | None = None) -> builtins.list[Own]:
        """Copies of it as it is now, processes included. If any fails to start, none is left."""
        body = {"count": count, "timeout": timeout and math.ceil(timeout)}
        outcomes, http = await self._call("POST", "fork", body), self._guest.http
        views = [outcome["sandbox"] for outcome in outcomes if "sandbox" in outcome]
        if failures := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            for view in views:
                await kill(http, view["sandboxID"])
            raise error_of(failures[0]["code"], failures[0]["message"])
        return [self._of(http, view) for view in views]

    @operation
    async def snapshot(self, name: str | None = None) -> str:
        """Saves it as it is now. What this returns is for `create` and `roll_back`."""
        return str((await self._call("POST", "snapshots", {"name": name}))["snapshotID"])

    @operation
    async def roll_back(self, snapshot: str) -> None:
        """Returns its processes and files to a snapshot. It keeps its id and its timeout."""
        await self._call("POST", "/rollback", {"snapshotID": snapshot})

    @operation
    async def kill(self) -> None:
        """Ends it for good. It may have ended already."""
        await kill(self._guest.http, self.id)


async def _create(http: Http, body: dict[str, Any], key: str | None) -> Any:
    headers = {"Idempotency-Key": key or str(uuid.uuid4())}
    create = partial(http.call, "POST", "/v2/sandboxes", body, headers=headers, is_repeatable=True)
    try:
        return await create()
    except BusyError:
        # It may be a template that is built at its first use, which can take many minutes.
        with suppress(NotFoundError):
            await prepare(http, body["templateID"])
        return await create()


async def _resume(http: Http, id: str, timeout: float | None) -> Any:
    body = {"ownTimeout": True} if timeout is None else {"timeout": math.ceil(timeout)}
    return await http.call(
        "POST", route("v2", "sandboxes", id, "connect"), body, is_repeatable=True
    )


async def prepare(http: Http, template: str) -> None:
    path = route("sandboxd", "v1", "templates", template, "prepare")
    await http.call("POST", path, is_repeatable=True, patience=None)


async def kill(http: Http, id: str) -> None:
    with suppress(NotFoundError):
        await http.call("DELETE", route("sandboxes", id))


def _info(view: Any) -> SandboxInfo:
    return SandboxInfo(
        id=view["sandboxID"],
        template=view["templateID"],
        state=view["state"],
        cpus=view["cpuCount"],
        memory_mib=view["memoryMB"],
        metadata=view["metadata"],
        parent_id=view["parentID"],
        started_at=datetime.fromisoformat(view["startedAt"]),
        ends_at=datetime.fromisoformat(view["endAt"]),
        isolation=view["isolation"],
        node=view.get("node"),
        durable=view.get("durable"),
        paused_reason=view.get("pausedReason"),
        expires_at=datetime.fromisoformat(view["expiresAt"]) if view["expiresAt"] else None,
    )
