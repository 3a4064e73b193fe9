"""The browser tool. Each call connects anew, and finds the tab as the last one left it."""

import asyncio
import json
import time
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from typing import Any

from langchain_core.tools import ToolException
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from .. import AsyncSandbox
from .._errors import untrusted
from ._content import Block, clip, image, text

_PAGE_JS = files(__package__).joinpath("page.js").read_text()
_TIMEOUT_SECONDS = 90
#: A page that redirects takes each script down with it.
_READ_ATTEMPTS = 5
_LEAVING = ("Page.frameRequestedNavigation", "Page.frameStartedLoading")
_SOCKET: dict[str, Any] = {"proxy": None, "max_size": 8 << 20, "open_timeout": _TIMEOUT_SECONDS}
_UNREACHED = "nothing listens there, or the sandbox's network rules forbid it"


class Tab:
    def __init__(
        self, send: Callable[[str], Awaitable[None]], receive: Callable[[float], Awaitable[Any]]
    ) -> None:
        self._send, self._receive = send, receive
        self._last_id, self._session = 0, dict[str, str]()
        self._target, self._is_leaving = "", False
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS

    async def _post(self, method: str, params: object) -> int:
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": params, **self._session}
        await self._send(json.dumps(command))
        return self._last_id

    async def call(self, method: str, **params: object) -> Any:
        wanted = await self._post(method, params)
        while True:
            message = json.loads(await self._receive(self._deadline - time.monotonic()))
            if message.get("method") == "Page.javascriptDialogOpening":
                await self._post("Page.handleJavaScriptDialog", {"accept": True})
            elif message.get("method") in _LEAVING:
                self._is_leaving |= message["params"]["frameId"] == self._target
            elif message.get("id") == wanted:
                if "error" in message:
                    raise ToolException(f"the browser refused: {message['error']['message']}")
                return message["result"]

    async def attach(self) -> None:
        targets = (await self.call("Target.getTargets"))["targetInfos"]
        pages = [("openerId" in it, it["targetId"]) for it in targets if it["type"] == "page"]
        if pages:
            _, target = min(pages)
        else:
            target = (await self.call("Target.createTarget", url="about:blank"))["targetId"]
        attached = await self.call("Target.attachToTarget", targetId=target, flatten=True)
        self._target, self._session = target, {"sessionId": attached["sessionId"]}
        # A page that spins does not answer, and `open` must still lead away from it.
        await self._post("Page.enable", {})

    async def perform(self, order: dict[str, Any]) -> str:
        script = f"({_PAGE_JS})({json.dumps(order)})"
        options = {"awaitPromise": True, "returnByValue": True, "userGesture": True}
        result = (await self.call("Runtime.evaluate", expression=script, **options))["result"]
        return clip(str(result.get("value") or result.get("description") or ""))

    async def read(self, part: int) -> str:
        """A page that began to leave is read again. Chromium holds that until the next has come."""
        order = {"action": "read", "part": part}
        for _ in range(_READ_ATTEMPTS - 1):
            self._is_leaving = False
            with suppress(ToolException):
                listing = await self.perform(order)
                if not self._is_leaving:
                    return listing
        return await self.perform(order)


@asynccontextmanager
async def _open(url: str, blocks: bool) -> AsyncIterator[Tab]:
    if not blocks:
        async with connect_async(url, **_SOCKET) as socket:
            yield Tab(socket.send, lambda seconds: asyncio.wait_for(socket.recv(), seconds))
        return
    with connect(url, **_SOCKET) as blocking:

        async def send(message: str) -> None:
            blocking.send(message)

        async def receive(seconds: float) -> Any:
            if seconds <= 0:
                raise TimeoutError
            return blocking.recv(seconds)

        yield Tab(send, receive)


async def _act(tab: Tab, action: str, url: str, part: int, **details: object) -> Block:
    if action == "screenshot":
        shot = await tab.call("Page.captureScreenshot", format="jpeg", quality=80)
        return image(b64decode(shot["data"]))
    if action == "open":
        if not url:
            raise ToolException("`open` needs a url")
        full = url if "://" in url or url.startswith(("about:", "data:")) else f"http://{url}"
        if failure := (await tab.call("Page.navigate", url=full)).get("errorText"):
            why = _UNREACHED if "SOCKS" in failure else failure
            raise ToolException(f"{url} did not open: {why}")
    elif action != "read" and (failure := await tab.perform({"action": action, **details})):
        raise ToolException(failure)
    return text(await tab.read(part))


async def browser(sandbox: AsyncSandbox, **arguments: Any) -> list[Block]:
    try:
        async with _open(await sandbox.browser_url(), sandbox._guest.wire.blocks) as tab:
            with untrusted():
                await tab.attach()
                return [await _act(tab, **arguments)]
    except TimeoutError:
        raise ToolException(f"the page gave no answer in {_TIMEOUT_SECONDS} s") from None
    except (WebSocketException, OSError) as error:
        raise ToolException(f"the browser hung up ({error}); try again") from None
