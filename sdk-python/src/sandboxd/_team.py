"""The team that an API key belongs to."""

from typing import Any

from ._daemon import Daemon
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation
from ._results import Quota, Quotas


class BaseTeam(Modal[Mode]):
    @class_operation
    async def quotas(cls: Any, *, daemon: Daemon | None = None) -> Quotas:
        """Returns how much the team uses and may use. A call that would pass a quota raises
        `BusyError`.
        """
        view = await connect_to(cls._mode, daemon).call("GET", "/sandboxd/v1/quotas")
        keys = "sandboxes", "cpus", "memoryMB", "storageBytes", "variants"
        return Quotas(*(Quota(view[key]["used"], view[key]["limit"]) for key in keys))


class Team(BaseTeam[Blocking]):
    """The team that the API key belongs to."""

    _mode = Blocking


class AsyncTeam(BaseTeam[Async]):
    """The same as `Team`, for asyncio. Each method is awaited."""

    _mode = Async
