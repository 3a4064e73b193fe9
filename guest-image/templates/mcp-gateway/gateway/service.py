"""Takes a configuration from the command, keeps it for the next boot, and guards the endpoint."""

import asyncio
import contextlib
import hmac
import logging
import os
import socket

import uvicorn
from pydantic import BaseModel, JsonValue
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from . import CONTROL_SOCKET, PORT, SETTINGS, GatewayError
from .config import parse
from .proxy import Proxy
from .upstream import Upstream

log = logging.getLogger(__name__)
SAVED = SETTINGS / "setup.json"
# E2B's SDKs read this when they have connected to a sandbox that they didn't create.
TOKEN = SETTINGS / ".token"
REQUEST_BYTES = 32 << 20


class Setup(BaseModel):
    """What the command sends."""

    config: JsonValue
    token: str
    env: dict[str, str]
    seconds: float

    def upstreams(self) -> list[Upstream]:
        return [Upstream(spec, self.env) for spec in parse(self.config)]


class Gateway:
    def __init__(self) -> None:
        self._proxy = Proxy()
        self._token: str | None = None
        self._turn = asyncio.Lock()
        # Without sessions, a client can go on after a pause, in a fork, and after a reboot. The
        # library checks the Host header only for a server on loopback.
        self._app = self._proxy.server.streamable_http_app(
            stateless_http=True, host="0.0.0.0", max_request_body_size=REQUEST_BYTES
        )

    async def serve(self) -> None:
        try:
            if SAVED.exists():
                setup = Setup.model_validate_json(SAVED.read_bytes())
                self._proxy.upstreams, self._token = setup.upstreams(), setup.token
        except (GatewayError, ValueError) as error:
            log.error("%s is of no use: %s", SAVED, error)
        listener = socket.create_server(("0.0.0.0", PORT))
        await asyncio.start_unix_server(self._answer, CONTROL_SOCKET)
        CONTROL_SOCKET.chmod(0o600)
        config = uvicorn.Config(self._guard, interface="asgi3", log_level="warning")
        await uvicorn.Server(config).serve([listener])

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        advice = "Send `Authorization: Bearer <token>`, with the token from get_mcp_token().\n"
        await PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _admits(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        if self._token is None or scheme.lower() != "bearer":
            return False
        return hmac.compare_digest(token.encode("latin-1"), self._token.encode())

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Replies with `ok`, or with what went wrong."""
        with contextlib.closing(writer):
            try:
                setup = Setup.model_validate_json(await reader.read())
                async with self._turn:
                    await self._configure(setup)
                writer.write(b"ok")
            except (GatewayError, OSError, ValueError) as error:
                log.error("%s", error)
                writer.write(str(error).encode())

    async def _configure(self, setup: Setup) -> None:
        upstreams = setup.upstreams()
        earlier, self._proxy.upstreams, self._token = self._proxy.upstreams, (), None
        SAVED.unlink(missing_ok=True)
        TOKEN.unlink(missing_ok=True)
        await asyncio.gather(*(upstream.stop() for upstream in earlier))
        try:
            await start_all(upstreams, setup.seconds)
            save(setup)
        except BaseException:
            await asyncio.gather(*(upstream.stop() for upstream in upstreams))
            raise
        self._proxy.upstreams, self._token = upstreams, setup.token
        log.info("serving %s", [upstream.spec.name for upstream in upstreams])


async def start_all(upstreams: list[Upstream], seconds: float) -> None:
    async def start(upstream: Upstream) -> None:
        try:
            async with asyncio.timeout(seconds):
                await upstream.install()
                await upstream.session()
        except TimeoutError:
            raise upstream.error(
                "it was not ready in time. Install it in a template, or run `mcp-gateway` "
                "yourself with a longer --timeout"
            ) from None

    try:
        async with asyncio.TaskGroup() as tasks:
            for upstream in upstreams:
                tasks.create_task(start(upstream))
    except ExceptionGroup as errors:
        raise GatewayError("\n".join(map(str, errors.exceptions))) from None


def save(setup: Setup) -> None:
    SETTINGS.mkdir(exist_ok=True)
    SETTINGS.chmod(0o700)
    for path, text in ((TOKEN, setup.token), (SAVED, setup.model_dump_json())):
        with path.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
