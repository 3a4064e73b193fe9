"""The record of what a team and its sandboxes have done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ._http import Http


@dataclass(frozen=True)
class Event:
    """Something that has happened. The daemon keeps it after its sandbox has ended."""

    time: datetime
    #: Such as `sandbox.command.started`. Its second word is its category.
    type: str
    #: One line for people.
    summary: str
    sandbox_id: str | None
    #: The id and the name of the API key that has asked for it, if any has.
    key_id: str | None
    key_name: str | None
    data: Mapping[str, Any]


@dataclass(frozen=True)
class EndedSandbox:
    """A sandbox that has ended, and whose events are still kept."""

    id: str
    template: str
    metadata: Mapping[str, str]
    started_at: datetime
    ended_at: datetime
    reason: str


async def read_events(
    http: Http, sandbox_id: str | None, types: Sequence[str], since: datetime | None
) -> list[Event]:
    names = types if isinstance(types, str) else ",".join(types)
    path = "/sandboxd/v1/events"
    views = await http.pages(path, sandbox=sandbox_id, types=names, since=timestamp(since))
    return [_event(view) for view in views]


async def read_ended(http: Http) -> list[EndedSandbox]:
    return [_ended(view) for view in await http.pages("/sandboxd/v1/ended-sandboxes")]


def timestamp(time: datetime | None) -> str | None:
    return None if time is None else time.astimezone().isoformat()


def _event(view: Any) -> Event:
    key = view["key"] or {}
    return Event(
        time=datetime.fromisoformat(view["timestamp"]),
        type=view["type"],
        summary=view["summary"],
        sandbox_id=view["sandboxId"] or None,
        key_id=key.get("id"),
        key_name=key.get("name"),
        data=view["eventData"],
    )


def _ended(view: Any) -> EndedSandbox:
    times = (datetime.fromisoformat(view[name]) for name in ("startedAt", "stoppedAt"))
    started_at, ended_at = times
    return EndedSandbox(
        view["sandboxID"],
        view["templateID"],
        view["metadata"],
        started_at,
        ended_at,
        view["reason"],
    )
