"""A team's secrets."""

import builtins
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ._daemon import Daemon
from ._errors import ConflictError, NotFoundError
from ._http import route
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation


@dataclass(frozen=True)
class SecretInfo:
    """A secret, without its value."""

    name: str
    #: It counts the values that the secret has had.
    version: int
    updated_at: datetime
    #: What stands for it in `Network.headers`. A read-only key doesn't get this.
    placeholder: str | None


class BaseSecret(Modal[Mode]):
    @class_operation
    async def set(cls: Any, name: str, value: str, *, daemon: Daemon | None = None) -> SecretInfo:
        """Stores a secret, or gives it a new value, which running sandboxes use from then on.

        Its name has letters, digits, `-` and `_`, and is stored in lower case.
        """
        http, path = connect_to(cls._mode, daemon), route("secrets", name)
        try:
            return _info(await http.call("POST", "/secrets", {"name": name, "value": value}))
        except ConflictError as error:
            try:
                await http.call("POST", path, {"value": value})
            except NotFoundError:
                raise error from None
        return _info(await http.call("GET", path))

    @class_operation
    async def list(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[SecretInfo]:
        """Lists the team's secrets, newest first."""
        return [_info(view) for view in await connect_to(cls._mode, daemon).pages("/secrets")]

    @class_operation
    async def remove(cls: Any, name: str, *, daemon: Daemon | None = None) -> None:
        """Deletes a secret, for running sandboxes too. It is no error if there is none."""
        with suppress(NotFoundError):
            await connect_to(cls._mode, daemon).call("DELETE", route("secrets", name))


class Secret(BaseSecret[Blocking]):
    """Tokens that sandboxes use and never see. `Sandbox.create` takes their names as `secrets`."""

    _mode = Blocking


class AsyncSecret(BaseSecret[Async]):
    """The same as `Secret`, for asyncio. Each method is awaited."""

    _mode = Async


def _info(view: Any) -> SecretInfo:
    updated_at = datetime.fromisoformat(view["updatedAt"])
    return SecretInfo(view["name"], view["currentVersion"], updated_at, view.get("placeholder"))
