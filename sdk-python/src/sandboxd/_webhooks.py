"""A team's webhooks."""

import builtins
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ._daemon import Daemon
from ._errors import NotFoundError
from ._http import route
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation

_LIFECYCLE = "created", "updated", "paused", "resumed", "checkpointed", "killed"


@dataclass(frozen=True)
class WebhookInfo:
    """A URL that is sent events."""

    id: str
    name: str
    url: str
    types: Sequence[str]
    enabled: bool


class BaseWebhook(Modal[Mode]):
    @class_operation
    async def create(
        cls: Any,
        name: str,
        url: str,
        *,
        secret: str,
        types: Sequence[str] = (),
        daemon: Daemon | None = None,
    ) -> WebhookInfo:
        """Has events of these types sent to a URL, each signed with `secret`.

        The default is those of sandboxes' lives.
        """
        given = [types] if isinstance(types, str) else list(types)
        events = given or [f"sandbox.lifecycle.{it}" for it in _LIFECYCLE]
        body = {"name": name, "url": url, "events": events, "signatureSecret": secret}
        return _info(await connect_to(cls._mode, daemon).call("POST", "/events/webhooks", body))

    @class_operation
    async def list(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[WebhookInfo]:
        """Lists the team's webhooks."""
        views = await connect_to(cls._mode, daemon).call("GET", "/events/webhooks")
        return [_info(view) for view in views]

    @class_operation
    async def remove(cls: Any, id: str, *, daemon: Daemon | None = None) -> None:
        """Deletes a webhook. It is no error if there is none."""
        with suppress(NotFoundError):
            await connect_to(cls._mode, daemon).call("DELETE", route("events", "webhooks", id))


class Webhook(BaseWebhook[Blocking]):
    """URLs that are sent the team's events."""

    _mode = Blocking


class AsyncWebhook(BaseWebhook[Async]):
    """The same as `Webhook`, for asyncio. Each method is awaited."""

    _mode = Async


def _info(view: Any) -> WebhookInfo:
    return WebhookInfo(view["id"], view["name"], view["url"], view["events"], view["enabled"])
