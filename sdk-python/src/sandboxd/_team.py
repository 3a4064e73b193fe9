"""The team that an API key belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from ._daemon import Daemon
from ._events import Event, read_events, timestamp
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation
from ._results import Quota, Quotas


@dataclass(frozen=True)
class Usage:
    """What a team has used in one period. A paused sandbox counts for nothing."""

    start: datetime
    sandboxes_started: int
    most_running: int
    #: These two count its sandboxes' sizes, whether or not they were busy.
    vcpu_seconds: float
    memory_gib_seconds: float
    #: These two count its outbound connections.
    sent_bytes: int
    received_bytes: int


class BaseTeam(Modal[Mode]):
    @class_operation
    async def quotas(cls: Any, *, daemon: Daemon | None = None) -> Quotas:
        """Returns how much the team uses and may use. A call that would pass a quota raises
        `BusyError`.
        """
        view = await connect_to(cls._mode, daemon).call("GET", "/sandboxd/v1/quotas")
        keys = "sandboxes", "cpus", "memoryMB", "storageBytes", "variants"
        return Quotas(*(Quota(view[key]["used"], view[key]["limit"]) for key in keys))

    @class_operation
    async def events(
        cls: Any,
        *,
        sandbox_id: str | None = None,
        types: Sequence[str] = (),
        since: datetime | None = None,
        daemon: Daemon | None = None,
    ) -> list[Event]:
        """Returns the team's events, oldest first, as `Sandbox.events` does for one sandbox.

        They include the categories `secret` and `key`.
        """
        return await read_events(connect_to(cls._mode, daemon), sandbox_id, types, since)

    @class_operation
    async def usage(
        cls: Any,
        *,
        period: Literal["hour", "day", "month"] = "day",
        since: datetime | None = None,
        until: datetime | None = None,
        daemon: Daemon | None = None,
    ) -> list[Usage]:
        """Returns what the team has used in each period, by default in the last 30 days."""
        params = {"period": period, "since": timestamp(since), "until": timestamp(until)}
        views = await connect_to(cls._mode, daemon).call("GET", "/sandboxd/v1/usage", params=params)
        keys = "sandboxesStarted mostRunning vcpuSeconds memoryGiBSeconds sentBytes receivedBytes"
        return [
            Usage(datetime.fromisoformat(it["start"]), *(it[key] for key in keys.split()))
            for it in views
        ]


class Team(BaseTeam[Blocking]):
    """The team that the API key belongs to."""

    _mode = Blocking


class AsyncTeam(BaseTeam[Async]):
    """The same as `Team`, for asyncio. Each method is awaited."""

    _mode = Async
