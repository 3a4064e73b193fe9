"""Calls to a sandbox's ports, through the daemon's proxy. None is ever repeated."""

import json
from base64 import b64encode
from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from ._direct import send_to_node
from ._frames import frame
from ._http import MAX_MESSAGE_BYTES, TIMEOUT, Http, Reply
from ._wire import Chunks, Wire

ENVD_PORT = 49983
CHUNK_BYTES = 1 << 20
#: For a guest to answer what takes it no time, or to say that a timeout has passed.
GRACE_SECONDS = 30
_KEEPALIVE_SECONDS = 30

#: Text is sent as UTF-8. Files and iterables are read piece by piece.
Data = str | bytes | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]


@dataclass(frozen=True)
class Guest:
    http: Http
    id: str
    domain: str
    access_token: str = field(repr=False)
    traffic_token: str | None = field(repr=False)
    node_url: str | None
    #: How much of each unfinished process's output has been read, by pid.
    offsets: dict[int, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, http: Http, view: Mapping[str, Any]) -> "Guest":
        tokens = view.get("envdAccessToken", ""), view["trafficAccessToken"]
        return cls(http, view["sandboxID"], view["domain"], *tokens, view.get("nodeURL"))

    @property
    def wire(self) -> Wire:
        return self.http.wire

    @property
    def traffic_headers(self) -> dict[str, str]:
        return {"E2B-Traffic-Access-Token": self.traffic_token} if self.traffic_token else {}

    async def send(
        self, port: int, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> Reply:
        routing = {"E2b-Sandbox-Id": self.id, "E2b-Sandbox-Port": str(port)}
        headers = {**routing, **self.traffic_headers, **headers}
        return await send_to_node(self.http, self.node_url, method, path, headers, **options)

    async def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        port: int = ENVD_PORT,
        **options: Any,
    ) -> Reply:
        headers = {"X-Access-Token": self.access_token, **(headers or {})}
        return await self.http.check(await self.send(port, method, path, headers, **options))

    async def call(
        self,
        name: str,
        message: object,
        user: str | None = None,
        *,
        limit: int = MAX_MESSAGE_BYTES,
        timeout: float | None = TIMEOUT,
    ) -> Any:
        headers = {"Content-Type": "application/json", **_as(user)}
        content = json.dumps(message).encode()
        reply = await self.request("POST", name, headers, content=content, timeout=timeout)
        return await reply.json(limit)

    async def open(
        self,
        name: str,
        message: object,
        user: str | None = None,
        timeout: float | None = None,
        *,
        reads_only: bool = False,
    ) -> Reply:
        """Calls a method that streams. One that only reads files works on a paused sandbox too."""
        headers = {
            "Content-Type": "application/connect+json",
            "Keepalive-Ping-Interval": str(_KEEPALIVE_SECONDS),
            **_as(user),
            **({"Sandboxd-Reads-Only": "true"} if reads_only else {}),
        }
        if timeout is None:
            return await self.request("POST", name, headers, content=frame(message))
        headers["Connect-Timeout-Ms"] = str(max(1, round(timeout * 1000)))
        request_timeout = timeout + GRACE_SECONDS
        reply = await self.request(
            "POST", name, headers, content=frame(message), timeout=request_timeout
        )
        reply.limit(request_timeout)
        return reply


def _as(user: str | None) -> dict[str, str]:
    return {"Authorization": "Basic " + b64encode(f"{user}:".encode()).decode()} if user else {}


async def pieces(wire: Wire, data: Data) -> Chunks:
    """None is empty, or longer than `CHUNK_BYTES`."""
    async for chunk in _chunks(wire, data):
        for start in range(0, len(chunk), CHUNK_BYTES):
            piece = chunk[start : start + CHUNK_BYTES]
            yield piece.encode() if isinstance(piece, str) else bytes(piece)


async def _chunks(wire: Wire, data: Data) -> AsyncIterable[Any]:
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data
    elif read := getattr(data, "read1", None) or getattr(data, "read", None):
        while chunk := await wire.offload(lambda: read(CHUNK_BYTES)):
            yield chunk
    elif isinstance(data, AsyncIterable):
        async for chunk in data:
            yield chunk
    else:
        chunks = iter(data)
        while (chunk := await wire.offload(lambda: next(chunks, None))) is not None:
            yield chunk
