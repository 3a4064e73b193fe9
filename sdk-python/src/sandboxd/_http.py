"""Calls to the daemon: their errors, their bounds and their retries."""

import json
import random
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx2

from ._daemon import Daemon
from ._errors import (
    BusyError,
    DisconnectedError,
    GuestError,
    TimedOutError,
    UnreachableError,
    refusal,
    untrusted,
)
from ._wire import Cancellable, Chunks, Wire

#: How long the daemon may be silent.
TIMEOUT = 600.0
#: Parsed, JSON can take 25 times its size.
MAX_MESSAGE_BYTES = 1 << 20
_MAX_DAEMONS_BYTES = 256 << 20
_CONNECT_SECONDS = 10.0
_ATTEMPTS = 4
_START_IT = "start it with `sandboxd serve` and wait until it is ready, or correct SANDBOXD_URL"
_TRUST_IT = "use the SANDBOXD_URL and SSL_CERT_FILE that `sandboxd env --https` prints"


def route(*parts: str) -> str:
    """Each part stays one segment, even if it is `..`."""
    return "".join("/" + quote(part, safe="").replace(".", "%2E") for part in parts)


class Reply:
    """A response whose body is yet to be read."""

    def __init__(self, wire: Wire, response: httpx2.Response) -> None:
        self._wire, self._response = wire, response
        self._timer: Cancellable | None = None
        self._is_late = False
        self.status, self.headers = response.status_code, response.headers

    def limit(self, seconds: float) -> None:
        """After that long, reading fails with `TimedOutError`, whatever the sender does."""

        def cut() -> None:
            self._is_late = True
            with suppress(OSError):
                stream = self._response.extensions["network_stream"]
                stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

        self._timer = self._wire.later(seconds, cut)

    async def chunks(self) -> Chunks:
        try:
            async with aclosing(self._wire.read(self._response)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except httpx2.TransportError as error:
            if self._is_late:
                raise TimedOutError("its timeout passed") from None
            raise DisconnectedError(f"the answer broke off: {_why(error)}") from error
        finally:
            await self.close()

    async def read(self, limit: int = MAX_MESSAGE_BYTES, seconds: float = TIMEOUT) -> bytes:
        body, deadline = bytearray(), time.monotonic() + seconds
        async with aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    raise GuestError(f"it has over {limit} bytes, too many to read at once")
                if time.monotonic() > deadline:
                    raise DisconnectedError(f"the answer took over {seconds} s")
        return bytes(body)

    async def json(self, limit: int = MAX_MESSAGE_BYTES) -> Any:
        body = await self.read(limit)
        with untrusted():
            return json.loads(body or "null")

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self._wire.close(self._response)


@dataclass(frozen=True)
class Http:
    wire: Wire
    daemon: Daemon

    async def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        *,
        params: Mapping[str, Any] | None = None,
        content: bytes | Chunks | None = None,
        timeout: float | None = TIMEOUT,
        connect: float = _CONNECT_SECONDS,
    ) -> Reply:
        request = httpx2.Request(
            method,
            self.daemon.url + path,
            headers=headers,
            params={name: value for name, value in (params or {}).items() if value is not None},
            content=content if isinstance(content, bytes | None) else self.wire.body(content),
            extensions={"timeout": httpx2.Timeout(timeout, connect=connect).as_dict()},
        )
        with self._explained():
            return Reply(self.wire, await self.wire.send(request))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            what, fix = "no daemon answers", _START_IT
            if "certificate" in _why(error).lower():
                what, fix = "no daemon is trusted", _TRUST_IT
            raise UnreachableError(f"{what} at {self.daemon.url} ({_why(error)}); {fix}") from None
        except httpx2.TransportError as error:
            raise DisconnectedError(f"the call broke off: {_why(error)}") from error

    async def check(self, reply: Reply) -> Reply:
        if reply.status >= 300:
            raise refusal(reply.status, await reply.read(), self.daemon.url)
        return reply

    async def request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        is_repeatable: bool = False,
        **options: Any,
    ) -> Reply:
        """Calls the API. It tries again after a refusal that says to, since nothing was done, and
        after a broken connection only if doing the call twice is harmless."""
        headers = {"X-API-Key": self.daemon.api_key, **(headers or {})}
        content = None if body is None else json.dumps(body).encode()
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reply = await self.send(method, path, headers, content=content, **options)
                return await self.check(reply)
            except DisconnectedError:
                if attempt == _ATTEMPTS or not (is_repeatable or method != "POST"):
                    raise
            except BusyError:
                if attempt == _ATTEMPTS or "Retry-After" not in reply.headers:
                    raise
            await self.wire.sleep(attempt * random.uniform(0.5, 1))
        raise AssertionError("the last attempt raises")

    async def call(
        self, method: str, path: str, body: Mapping[str, Any] | None = None, **options: Any
    ) -> Any:
        return await (await self.request(method, path, body, **options)).json(_MAX_DAEMONS_BYTES)

    async def pages(self, path: str, **params: Any) -> list[Any]:
        found: list[Any] = []
        while True:
            reply = await self.request("GET", path, params=params)
            found += await reply.json(_MAX_DAEMONS_BYTES)
            if not (token := reply.headers.get("X-Next-Token")):
                return found
            params["nextToken"] = token


def _why(error: Exception) -> str:
    return str(error) or type(error).__name__
