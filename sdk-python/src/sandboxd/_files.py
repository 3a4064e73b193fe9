"""A sandbox's files."""

import builtins
import hashlib
import math
import os
import secrets
import tempfile
import time
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import urlencode

from . import _archive, _process
from ._errors import ConflictError, InvalidRequestError, NotFoundError, NotRunningError, untrusted
from ._guest import CHUNK_BYTES, Data, Guest, pieces
from ._http import Reply
from ._modes import Async, Modal, Mode, operation, streaming
from ._results import FileInfo
from ._watch import Watch
from ._wire import Chunks, Wire

#: A file in /proc, or one that the guest makes up, may have no end.
MAX_READ = 1 << 30
_MAX_LISTING = 32 << 20
_SERVICE = "/filesystem.Filesystem/"
_TYPES: dict[str, Literal["file", "directory", "symlink"]] = {
    "FILE_TYPE_FILE": "file",
    "FILE_TYPE_DIRECTORY": "directory",
    "FILE_TYPE_SYMLINK": "symlink",
}

LocalPath = str | os.PathLike[str]


class Files(Modal[Mode]):
    """The files of a sandbox, as `sandbox.files`.

    Each method takes a `user`. Relative paths start at that user's home folder, and that user owns
    new files. The methods that only read work on a paused sandbox too, and leave it paused.
    """

    def __init__(self, mode: type[Mode], guest: Guest) -> None:
        self._mode, self._guest = mode, guest

    @property
    def _async(self) -> "Files[Async]":
        return Files(Async, self._guest)

    async def _open(self, path: str, user: str | None) -> Reply:
        return await self._guest.request("GET", "/files", params={"path": path, "username": user})

    @operation
    async def read(self, path: str, *, user: str | None = None) -> str:
        """Returns a file's text, read as UTF-8. Invalid bytes become U+FFFD."""
        return (await self._async.read_bytes(path, user=user)).decode(errors="replace")

    @operation
    async def read_bytes(
        self, path: str, *, user: str | None = None, max_bytes: int = MAX_READ
    ) -> bytes:
        """Returns a file's bytes. A file over `max_bytes` (1 GiB by default) is an error."""
        return await (await self._open(path, user)).read(max_bytes, seconds=math.inf)

    @streaming
    async def stream(self, path: str, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """Yields a file's bytes piece by piece, so the file can have any size."""
        async with aclosing((await self._open(path, user)).chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    @operation
    async def write(self, path: str, data: Data, *, user: str | None = None) -> None:
        """Writes text, bytes, an open file or an iterable of bytes to a file.

        Missing folders are created. If the write fails, the old file stays as it was.
        """
        data = data.encode() if isinstance(data, str) else data
        content = data if isinstance(data, bytes) else pieces(self._guest.wire, data)
        params = {"path": path, "username": user}
        await (await self._guest.request("POST", "/files", params=params, content=content)).read()

    @operation
    async def stat(self, path: str, *, user: str | None = None) -> FileInfo:
        """Returns a file's type, size, mode, owner and time."""
        answer = await self._guest.call(_SERVICE + "Stat", {"path": path}, user)
        with untrusted():
            return _info(answer["entry"])

    @operation
    async def exists(self, path: str, *, user: str | None = None) -> bool:
        """Says whether there is a file or a folder at the path."""
        try:
            return bool(await self._async.stat(path, user=user))
        except NotRunningError:
            raise
        except NotFoundError:
            return False

    @operation
    async def list(
        self, path: str = ".", *, depth: int = 1, user: str | None = None
    ) -> builtins.list[FileInfo]:
        """Lists a folder, down to `depth` levels."""
        message = {"path": path, "depth": depth}
        answer = await self._guest.call(_SERVICE + "ListDir", message, user, limit=_MAX_LISTING)
        with untrusted():
            return [_info(entry) for entry in answer["entries"]]

    @operation
    async def mkdir(self, path: str, *, user: str | None = None) -> None:
        """Creates a folder and the folders above it. It is no error if the folder exists."""
        with suppress(ConflictError):
            await self._guest.call(_SERVICE + "MakeDir", {"path": path}, user)

    @operation
    async def move(self, source: str, destination: str, *, user: str | None = None) -> None:
        """Moves or renames a file or a folder."""
        message = {"source": source, "destination": destination}
        await self._guest.call(_SERVICE + "Move", message, user)

    @operation
    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, or a folder with its contents. It is no error if there is none."""
        await self._guest.call(_SERVICE + "Remove", {"path": path}, user)

    @operation
    async def watch(
        self,
        path: str,
        *,
        recursive: bool = False,
        timeout: float | None = None,
        user: str | None = None,
    ) -> Watch[Mode]:
        """Starts to watch a folder, and with `recursive` all folders below it.

        No change is missed once this has returned. After `timeout` seconds, the events end.
        """
        message = {"path": path, "recursive": recursive}
        reply = await self._guest.open(_SERVICE + "WatchDir", message, user, timeout)
        return await Watch._open(self._mode, reply)

    def url(self, path: str, *, expires_in: float = 3600, user: str | None = None) -> str:
        """Returns a link from which anybody can download the file for `expires_in` seconds."""
        if not self._guest.access_token:
            raise InvalidRequestError(
                "this sandbox was created with secure: false, so it signs no URL"
            )
        expiry = math.ceil(time.time() + expires_in)
        claim = f"{path}:read:{user or ''}:{self._guest.access_token}:{expiry}"
        signature = b64encode(hashlib.sha256(claim.encode()).digest()).decode().rstrip("=")
        query = {"path": path, "signature": f"v1_{signature}", "signature_expiration": expiry}
        query |= {"username": user} if user else {}
        return f"{self._guest.http.daemon.url}/files?{urlencode(query)}"

    @operation
    async def upload(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """Copies a local file to `path`, or the contents of a local folder into `path`."""
        source = Path(local).resolve(strict=True)
        if not source.is_dir():
            with source.open("rb") as file:
                await self._async.write(path, file, user=user)
            if source.stat().st_mode & 0o100:
                found = await self._async.stat(path, user=user)
                await _process.run(
                    self._guest, ["chmod", "+x", found.path], user="root", check=True
                )
            return
        await self._async.mkdir(path, user=user)
        archive = _archive.batched(_archive.pack(source, "."))
        command = ["tar", "-xof", "-"]
        await _process.run(self._guest, command, stdin=archive, cwd=path, user=user, check=True)

    @operation
    async def download(self, path: str, local: LocalPath, *, user: str | None = None) -> None:
        """Copies a file to `local`, or the contents of a folder into `local`."""
        found, target = await self._async.stat(path, user=user), Path(local).absolute()
        if target.is_symlink() and target.parent != Path("/dev"):
            raise InvalidRequestError(f"{local} is a link, which a sandbox may have left there")
        target.parent.mkdir(parents=True, exist_ok=True)
        if found.type == "directory":
            with tempfile.TemporaryFile(dir=target.parent) as archive:
                await self._save_tar(path, user, archive)
                archive.seek(0)
                await self._guest.wire.offload(partial(_archive.unpack, archive, target))
            return
        await save_file(self._guest.wire, self._async.stream(path, user=user), target, found.mode)

    async def _save_tar(self, path: str, user: str | None, file: IO[bytes]) -> None:
        events = await _process.start(
            self._guest, ["tar", "-cf", "-", "."], cwd=path, user=user, reads_only=True
        )
        process, complaint = _process.Process(Async, self._guest, events, False), bytearray()

        async def stdout() -> AsyncGenerator[bytes, None]:
            async for output in process.output():
                if output.stream == "stdout":
                    yield output.data
                else:
                    complaint.extend(output.data[: 1000 - len(complaint)])

        try:
            await _save(self._guest.wire, stdout(), file)
            result = await process.wait()
        finally:
            await process.detach()
        _process.checked(replace(result, stderr=complaint.decode(errors="replace")))


async def save_file(wire: Wire, chunks: Chunks, target: Path, mode: int) -> None:
    """Replaces a local file whole, with a download."""
    # Such as /dev/null, which must not be replaced.
    if target.exists() and not target.is_file():
        with target.open("wb") as file:
            return await _save(wire, chunks, file)
    partial_file = target.with_name(f".sandboxd-{secrets.token_hex(8)}")
    try:
        with partial_file.open("xb") as file:
            await _save(wire, chunks, file)
        partial_file.chmod(mode & 0o755 | 0o600)
        partial_file.replace(target)
    finally:
        partial_file.unlink(missing_ok=True)


async def _save(wire: Wire, chunks: Chunks, file: IO[bytes]) -> None:
    batch = bytearray()
    async with aclosing(chunks):
        async for chunk in chunks:
            batch += chunk
            if len(batch) >= CHUNK_BYTES:
                await wire.offload(partial(file.write, batch))
                batch = bytearray()
    file.write(batch)


def _info(entry: Any) -> FileInfo:
    return FileInfo(
        name=str(entry["name"]),
        path=str(entry["path"]),
        type=_TYPES.get(entry["type"], "other"),
        size=int(entry["size"]),
        mode=int(entry["mode"]),
        owner=str(entry["owner"]),
        modified=datetime.fromisoformat(entry["modifiedTime"]),
        symlink_target=entry.get("symlinkTarget"),
    )
