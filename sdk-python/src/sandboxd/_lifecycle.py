"""What the daemon does with a sandbox: create, pause, fork, snapshot and kill."""

import builtins
import math
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, TypeVar, cast
from urllib.parse import quote, urlencode

from ._daemon import Daemon
from ._errors import BusyError, ConflictError, NotFoundError, error_of
from ._events import EndedSandbox, Event, read_ended, read_events
from ._guest import Guest
from ._http import Http, route
from ._modes import Modal, Mode, class_operation, operation
from ._network import Network, SecretHosts, outbound
from ._results import LogEntry, Metrics, Mount, SandboxInfo, SnapshotInfo
from ._steps import Step, revision
from ._wire import WIRES

#: The class that users have.
Own = TypeVar("Own")
_time = datetime.fromisoformat


def _mount(path: str, volume: str | Mount) -> dict[str, object]:
    if not isinstance(volume, str | Mount):
        raise TypeError(f"volumes takes a volume's name or a Mount, and not {volume!r}")
    mount = Mount(volume) if isinstance(volume, str) else volume
    return {"name": mount.volume, "path": path, "readOnly": mount.read_only}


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
        template: str | None = None,
        *,
        image: str | None = None,
        login: tuple[str, str] | None = None,
        timeout: float = 300,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        cpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        volumes: Mapping[str, str | Mount] | None = None,
        network: Network | None = None,
        secrets: SecretHosts | None = None,
        public: bool = True,
        https_ports: Sequence[int] = (),
        browser: bool = True,
        browser_group: str | None = None,
        history: bool = False,
        auto_pause: bool = False,
        auto_resume: bool = False,
        retention: int | None = None,
        idempotency_key: str | None = None,
        daemon: Daemon | None = None,
    ) -> Own:
        """Starts a sandbox from a template or a snapshot, which is `base` by default.

        With `image`, it starts from an OCI image instead, which is pulled if need be. `login` is a
        user name and a password for that image's registry.

        `env` sets variables for every command. `metadata` holds labels that `list` can filter by.
        `cpus`, `memory_mib` and `disk_mib` default to the template's size. `volumes` maps paths in
        the sandbox to the names of volumes, or to `Mount`s.

        `secrets` maps the names of `Secret`s to the hosts that may be sent each. The sandbox gets a
        variable of that name in upper case. It holds a placeholder, which is replaced with the
        secret in HTTPS requests to those hosts.

        After `timeout` seconds the sandbox is killed, or paused if `auto_pause` is true. With
        `auto_resume`, any use of a paused sandbox resumes it, unless it was paused because its VM
        was lost. A paused sandbox is deleted after `retention` seconds, which defaults to the
        server's setting.

        With `history=True`, it takes a checkpoint after each command, cell and write.

        With `browser=False`, it gets no browser. Otherwise it shares one only with those of the
        team's sandboxes that have the same `browser_group`.

        With `public=False`, requests to its ports need `traffic_headers`. `https_ports` are those
        on which its servers speak HTTPS. While the sandbox exists, the same call with the same
        `idempotency_key` returns it again.
        """
        http, network = cls._http(daemon), network or Network()
        if template is None and image is None:
            template = "base"
        body = {
            **({} if template is None else {"templateID": template}),
            **image_fields(image, login),
            "timeout": math.ceil(timeout),
            "envVars": dict(env or {}),
            "metadata": dict(metadata or {}),
            "cpuCount": cpus,
            "memoryMB": memory_mib,
            "diskSizeMB": disk_mib,
            "allow_internet_access": network.internet,
            "network": {
                "allowPublicTraffic": public,
                **outbound(network, secrets),
                **({"httpsPorts": list(https_ports)} if https_ports else {}),
            },
            "autoPause": auto_pause,
            "autoResume": {"enabled": auto_resume},
            **({"volumeMounts": [_mount(*it) for it in volumes.items()]} if volumes else {}),
            **({} if retention is None else {"pausedRetentionSeconds": retention}),
            **({"history": True} if history else {}),
            **({} if browser else {"browser": False}),
            **({} if browser_group is None else {"browserGroup": browser_group}),
        }
        return cast(Own, cls._of(http, await _create(http, body, idempotency_key)))

    @class_operation
    async def connect(
        cls: Any, id: str, *, timeout: float | None = None, daemon: Daemon | None = None
    ) -> Own:
        """Returns the sandbox with this id, and resumes it if it is paused. See `resume`."""
        http = cls._http(daemon)
        return cast(Own, cls._of(http, await _resume(http, id, timeout)))

    @class_operation
    async def get(cls: Any, id: str, *, daemon: Daemon | None = None) -> Own:
        """Returns the sandbox with this id, and leaves its state and its timeout as they are."""
        http = cls._http(daemon)
        return cast(Own, cls._of(http, await http.call("GET", route("sandboxes", id))))

    @class_operation
    async def list(
        cls: Any,
        *,
        state: Literal["running", "paused"] | None = None,
        metadata: Mapping[str, str] | None = None,
        daemon: Daemon | None = None,
    ) -> builtins.list[SandboxInfo]:
        """Lists the team's sandboxes that have this state and this metadata, newest first."""
        # The API takes a form whose keys and values are encoded once more.
        form = urlencode({quote(key): quote(value) for key, value in (metadata or {}).items()})
        http = cls._http(daemon)
        return [_info(it) for it in await http.pages("/v2/sandboxes", state=state, metadata=form)]

    @class_operation
    async def list_ended(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[EndedSandbox]:
        """Lists the team's sandboxes that have ended, latest first."""
        return await read_ended(cls._http(daemon))

    @operation
    async def info(self) -> SandboxInfo:
        """Returns the sandbox's current state, size and times."""
        return _info(await self._call("GET", ""))

    @operation
    async def logs(self, *, since: datetime | None = None) -> builtins.list[LogEntry]:
        """Returns the sandbox's last 1,000 log entries, oldest first.

        They hold no command's output, and can be read after the sandbox has ended.
        """
        path = route("v2", "sandboxes", self.id, "logs")
        answer = await self._guest.http.call("GET", path, params={"direction": "backward"})
        entries = (
            LogEntry(_time(it["timestamp"]), it["level"], it["message"], it["fields"])
            for it in reversed(answer["logs"])
        )
        return [it for it in entries if not since or it.time >= since.astimezone()]

    @operation
    async def events(
        self, *, types: Sequence[str] = (), since: datetime | None = None
    ) -> builtins.list[Event]:
        """Returns what the sandbox has done, oldest first, also after it has ended.

        `types` has types of events, or the categories `lifecycle`, `command`, `file` and `network`.
        """
        return await read_events(self._guest.http, self.id, types, since)

    @operation
    async def metrics(self) -> builtins.list[Metrics]:
        """Returns samples of the last hour, oldest first.

        For a sandbox that is paused or has ended, it returns what the host has measured.
        """
        keys = "cpuCount", "cpuUsedPct", "memUsed", "memTotal", "diskUsed", "diskTotal"
        samples = await self._call("GET", "metrics")
        return [Metrics(_time(it["timestamp"]), *(it[key] for key in keys)) for it in samples]

    @operation
    async def update_metadata(self, changes: Mapping[str, str | None]) -> None:
        """Sets these labels, and removes those whose value is `None`. The others stay."""
        await self._call("PATCH", "/metadata", {"metadata": dict(changes)})

    @operation
    async def set_timeout(self, seconds: float) -> None:
        """Makes the sandbox time out that many seconds from now, even if that is sooner."""
        await self._call("POST", "timeout", {"timeout": math.ceil(seconds)}, is_repeatable=True)

    @operation
    async def set_network(self, network: Network, *, secrets: SecretHosts | None = None) -> None:
        """Replaces the sandbox's network rules and the secrets that it may use, as in `create`.

        Connections that the new rules forbid are reset.
        """
        body = {"allow_internet_access": network.internet, **outbound(network, secrets)}
        await self._call("PUT", "network", body)

    @operation
    async def pause(self) -> None:
        """Saves the sandbox's processes and files, and frees its VM. A second call does nothing."""
        try:
            await self._call("POST", "pause", is_repeatable=True)
        except ConflictError:
            if (await self._call("GET", ""))["state"] != "paused":
                raise

    @operation
    async def resume(self, *, timeout: float | None = None) -> None:
        """Resumes the sandbox if it is paused, and lets it run for at least `timeout` seconds.

        The default is 300 seconds. After a pause, it is the timeout that the sandbox was created
        with, if that is longer.
        """
        await _resume(self._guest.http, self.id, timeout)

    @operation
    async def fork(
        self,
        count: int = 1,
        *,
        step: int | Step | None = None,
        history: bool | None = None,
        timeout: float | None = None,
        metadata: Mapping[str, str | None] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> builtins.list[Own]:
        """Starts `count` copies of the sandbox as it is now, with its running processes.

        The copies get the timeout that the sandbox was created with (at least 15 seconds), unless
        you give another. If one fails to start, all are killed and the error is raised.

        `metadata` changes the copies' labels, as in `update_metadata`. `env` adds variables for
        their new commands and cells. Processes that were already running keep theirs.

        With `step`, they are copies of the sandbox as it was after that step of its history. If the
        sandbox keeps a history, each copy starts one of its own, unless `history` says otherwise.
        """
        body = {
            "count": count,
            "timeout": timeout and math.ceil(timeout),
            "metadata": None if metadata is None else dict(metadata),
            "envVars": None if env is None else dict(env),
            **({} if step is None else {"step": revision(step)}),
            **({} if history is None else {"history": history}),
        }
        return await self._fork(body)

    async def _fork(self, body: Mapping[str, object]) -> builtins.list[Own]:
        outcomes, http = await self._call("POST", "fork", body), self._guest.http
        views = [outcome["sandbox"] for outcome in outcomes if "sandbox" in outcome]
        if failures := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            for view in views:
                await kill(http, view["sandboxID"])
            raise error_of(failures[0]["code"], failures[0]["message"])
        guests = [Guest.of(http, view) for view in views]
        for guest in () if "step" in body else guests:
            guest.offsets.update(self._guest.offsets)
        return [cast(Own, type(self)(guest)) for guest in guests]

    @operation
    async def snapshot(
        self,
        name: str | None = None,
        *,
        metadata: Mapping[str, str | None] | None = None,
        expires_in: float | None = None,
    ) -> str:
        """Saves the sandbox as it is now, and returns a name for `create` and `roll_back`.

        The snapshot has the sandbox's labels, changed by `metadata` as in `update_metadata`. It is
        deleted after `expires_in` seconds, or else when you remove it with `Template.remove`.
        """
        body = {
            "name": name,
            "metadata": None if metadata is None else dict(metadata),
            "ttlSeconds": None if expires_in is None else math.ceil(expires_in),
        }
        return str((await self._call("POST", "snapshots", body))["snapshotID"])

    @class_operation
    async def list_snapshots(
        cls: Any,
        *,
        sandbox_id: str | None = None,
        metadata: Mapping[str, str] | None = None,
        daemon: Daemon | None = None,
    ) -> builtins.list[SnapshotInfo]:
        """Lists the team's snapshots of this sandbox and with these labels, newest first."""
        found = map(_snapshot, await cls._http(daemon).pages("/snapshots", sandboxID=sandbox_id))
        return [it for it in found if (metadata or {}).items() <= it.metadata.items()]

    @operation
    async def roll_back(self, snapshot: str | int | Step) -> None:
        """Returns the sandbox's processes and files to a snapshot, or to a step of its history.

        It keeps its id and its timeout. The later steps stay in its history.
        """
        await self._roll_back(snapshot)

    async def _roll_back(self, to: str | int | Step) -> None:
        field = "snapshotID" if isinstance(to, str) else "step"
        await self._call("POST", "/rollback", {field: revision(to)})
        self._guest.offsets.clear()

    @operation
    async def resize(
        self, *, cpus: int | None = None, memory_mib: int | None = None, disk_mib: int | None = None
    ) -> None:
        """Boots the sandbox in another size. Its files stay, and its processes end.

        The template's start command runs again. A disk can only grow.
        """
        body = {"cpuCount": cpus, "memoryMB": memory_mib, "diskSizeMB": disk_mib}
        await self._call("POST", "/resize", body, timeout=None)
        self._guest.offsets.clear()

    @operation
    async def kill(self) -> None:
        """Ends the sandbox and deletes its files. A second call does nothing."""
        await kill(self._guest.http, self.id)


async def _create(http: Http, body: dict[str, Any], key: str | None) -> Any:
    headers = {"Idempotency-Key": key or str(uuid.uuid4())}
    create = partial(http.call, "POST", "/v2/sandboxes", body, headers=headers, is_repeatable=True)
    try:
        return await create()
    except BusyError:
        # It may wait for a pull, or for a template's first build. Both can take many minutes.
        if "image" in body or "imageRegistry" in body:
            name = body.get("image") or body["templateID"]
            await pull(http, {"image": name, "imageRegistry": body.get("imageRegistry")})
        else:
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
    await http.call("POST", path, is_repeatable=True, timeout=None)


async def pull(http: Http, body: dict[str, object]) -> None:
    await http.call("POST", "/sandboxd/v1/pulls", body, is_repeatable=True, timeout=None)


def image_fields(image: str | None, login: tuple[str, str] | None) -> dict[str, object]:
    fields: dict[str, object] = {} if image is None else {"image": image}
    if login:
        fields["imageRegistry"] = {"type": "registry", "username": login[0], "password": login[1]}
    return fields


async def kill(http: Http, id: str) -> None:
    with suppress(NotFoundError):
        await http.call("DELETE", route("sandboxes", id))


def _snapshot(view: Any) -> SnapshotInfo:
    return SnapshotInfo(
        name=view["snapshotID"],
        created_at=_time(view["createdAt"]),
        expires_at=view["expiresAt"] and _time(view["expiresAt"]),
        sandbox_id=view["sandboxID"],
        template=view["templateID"],
        size_bytes=view["sizeBytes"],
        metadata=view["metadata"],
    )


def _info(view: Any) -> SandboxInfo:
    return SandboxInfo(
        id=view["sandboxID"],
        template=view["templateID"],
        state=view["state"],
        cpus=view["cpuCount"],
        memory_mib=view["memoryMB"],
        metadata=view["metadata"],
        parent_id=view["parentID"],
        started_at=_time(view["startedAt"]),
        ends_at=_time(view["endAt"]),
        isolation=view["isolation"],
        node=view.get("node"),
        durable=view.get("durable"),
        paused_reason=view.get("pausedReason"),
        volumes={
            it["path"]: Mount(it["name"], it["readOnly"]) for it in view.get("volumeMounts", [])
        },
        expires_at=_time(view["expiresAt"]) if view["expiresAt"] else None,
    )
