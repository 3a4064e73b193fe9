"""All of the SDK's waiting, once for threads and once for asyncio."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, Protocol, TypeVar

import httpx2

from ._modes import Async, Blocking, finish, iterate

R = TypeVar("R")
Chunks = AsyncGenerator[bytes, None]

#: Each running command holds a connection. The daemon closes idle ones after ten minutes.
#: `retries` is for connecting, before anything has been sent.
_POOL: dict[str, Any] = {
    "limits": httpx2.Limits(
        max_connections=None, max_keepalive_connections=32, keepalive_expiry=300
    ),
    "retries": 2,
}


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Wire(Protocol):
    blocks: bool

    def body(self, chunks: Chunks) -> Any: ...
    async def send(self, request: httpx2.Request) -> httpx2.Response: ...
    def read(self, response: httpx2.Response) -> Chunks: ...
    async def close(self, response: httpx2.Response) -> None: ...
    async def sleep(self, seconds: float) -> None: ...

    async def offload(self, work: Callable[[], R]) -> R:
        """For work on local files."""

    def later(self, seconds: float, work: Callable[[], None]) -> Cancellable: ...

    def beside(self, work: Coroutine[Any, Any, None]) -> Cancellable:
        """Runs it while the caller goes on. A thread can't be cancelled, so it must end itself."""

    async def gather(self, works: Sequence[Coroutine[Any, Any, R]]) -> list[R]:
        """Runs all at once. After a failure, the others may run on."""


class BlockingWire:
    blocks = True

    def __init__(self) -> None:
        self.pools: dict[object, httpx2.HTTPTransport] = {}

    def body(self, chunks: Chunks) -> Any:
        return iterate(chunks)

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        key = _trust()
        pool = self.pools.get(key) or self.pools.setdefault(key, httpx2.HTTPTransport(**_POOL))
        return pool.handle_request(request)

    async def read(self, response: httpx2.Response) -> Chunks:
        for chunk in response.iter_raw():
            yield chunk

    async def close(self, response: httpx2.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], R]) -> R:
        return work()

    def later(self, seconds: float, work: Callable[[], object]) -> Cancellable:
        timer = threading.Timer(seconds, work)
        timer.daemon = True
        timer.start()
        return timer

    def beside(self, work: Coroutine[Any, Any, None]) -> Cancellable:
        thread = threading.Thread(target=finish, args=[work], daemon=True)
        thread.start()
        return _Uncancellable()

    async def gather(self, works: Sequence[Coroutine[Any, Any, R]]) -> list[R]:
        threads = ThreadPoolExecutor(len(works))
        try:
            futures = [threads.submit(finish, work) for work in works]
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False)


class _Uncancellable:
    def cancel(self) -> None:
        pass


class AsyncWire:
    """Connections belong to an event loop, so each loop has its own pool."""

    blocks = False

    def __init__(self) -> None:
        self.pools: dict[object, tuple[httpx2.AsyncHTTPTransport, object]] = {}

    async def _keep_pool(self, key: object) -> AsyncGenerator[httpx2.AsyncHTTPTransport, None]:
        """A loop closes its unfinished generators as it shuts down."""
        try:
            async with httpx2.AsyncHTTPTransport(**_POOL) as pool:
                yield pool
        finally:
            self.pools.pop(key, None)

    def body(self, chunks: Chunks) -> Any:
        return chunks

    async def send(self, request: httpx2.Request) -> httpx2.Response:
        key = (asyncio.get_running_loop(), _trust())
        if key not in self.pools:
            generator = self._keep_pool(key)
            self.pools[key] = (await anext(generator), generator)
        return await self.pools[key][0].handle_async_request(request)

    async def read(self, response: httpx2.Response) -> Chunks:
        async for chunk in response.aiter_raw():
            yield chunk

    async def close(self, response: httpx2.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], R]) -> R:
        return await asyncio.to_thread(work)

    def later(self, seconds: float, work: Callable[[], None]) -> Cancellable:
        return asyncio.get_running_loop().call_later(seconds, work)

    def beside(self, work: Coroutine[Any, Any, None]) -> Cancellable:
        return asyncio.create_task(work)

    async def gather(self, works: Sequence[Coroutine[Any, Any, R]]) -> list[R]:
        return await asyncio.gather(*works)


def _trust() -> str | None:
    """A pool reads this when it is made."""
    return os.environ.get("SSL_CERT_FILE")


async def notify(callback: Callable[[R], object] | None, value: R) -> None:
    if callback and isinstance(outcome := callback(value), Awaitable):
        await outcome


_blocking, _async = BlockingWire(), AsyncWire()
WIRES: dict[type, Wire] = {Blocking: _blocking, Async: _async}
if hasattr(os, "register_at_fork"):
    # Two processes must not share a connection.
    os.register_at_fork(after_in_child=_blocking.pools.clear)
