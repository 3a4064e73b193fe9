"""A team's volumes, and their files."""

import builtins
import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from ._daemon import Daemon
from ._errors import ConflictError, InvalidRequestError, NotFoundError
from ._files import MAX_READ, LocalPath, save_file
from ._guest import Data, pieces
from ._http import Http, Reply, route
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation, operation, streaming
from ._results import FileInfo, VolumeInfo
from ._wire import Chunks

#: The class that users have.
Own = TypeVar("Own")
_MAX_LISTING = 128 << 20
_USE_A_SANDBOX = "is neither a file nor a folder; to copy links, mount the volume in a sandbox"


class VolumeFiles(Modal[Mode]):
    """The files of a volume, as `volume.files`. Paths start at the volume's top."""

    def __init__(self, mode: type[Mode], http: Http, id: str, token: str) -> None:
        self._mode, self._http, self._id, self._token = mode, http, id, token

    @property
    def _async(self) -> "VolumeFiles[Async]":
        return VolumeFiles(Async, self._http, self._id, self._token)

    async def _send(
        self, method: str, kind: str, content: bytes | Chunks | None = None, **params: object
    ) -> Reply:
        path, headers = route("volumecontent", self._id, kind), {}
        headers["Authorization"] = f"Bearer {self._token}"
        reply = await self._http.send(method, path, headers, params=params, content=content)
        return await self._http.check(reply)

    @operation
    async def read(self, path: str) -> str:
        """Returns a file's text, read as UTF-8. Invalid bytes become U+FFFD."""
        return (await self._async.read_bytes(path)).decode(errors="replace")

    @operation
    async def read_bytes(self, path: str, *, max_bytes: int = MAX_READ) -> bytes:
        """Returns a file's bytes. A file over `max_bytes` (1 GiB by default) is an error."""
        return await (await self._send("GET", "file", path=path)).read(max_bytes, seconds=math.inf)

    @streaming
    async def stream(self, path: str) -> AsyncGenerator[bytes, None]:
        """Yields a file's bytes piece by piece, so the file can have any size."""
        async with aclosing((await self._send("GET", "file", path=path)).chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    @operation
    async def write(self, path: str, data: Data, *, mode: int | None = None) -> None:
        """Writes text, bytes, an open file or an iterable of bytes to a file.

        Missing folders are created. If the write fails, the old file stays as it was.
        """
        data = data.encode() if isinstance(data, str) else data
        content = data if isinstance(data, bytes) else pieces(self._http.wire, data)
        await (await self._send("PUT", "file", content, path=path, mode=mode, force=True)).read()

    @operation
    async def stat(self, path: str) -> FileInfo:
        """Returns a file's type, size, mode, owner and time. The owner is a uid."""
        return _file_info(await (await self._send("GET", "path", path=path)).json())

    @operation
    async def exists(self, path: str) -> bool:
        """Says whether there is a file, a folder or a link at the path."""
        try:
            return bool(await self._async.stat(path))
        except NotFoundError:
            return False

    @operation
    async def list(self, path: str = "/", *, depth: int = 1) -> builtins.list[FileInfo]:
        """Lists a folder, down to `depth` levels."""
        reply = await self._send("GET", "dir", path=path, depth=depth)
        return [_file_info(entry) for entry in await reply.json(_MAX_LISTING)]

    @operation
    async def mkdir(self, path: str) -> None:
        """Creates a folder and the folders above it. It is no error if the folder exists."""
        await (await self._send("POST", "dir", path=path, force=True)).read()

    @operation
    async def change(
        self, path: str, *, mode: int | None = None, uid: int | None = None, gid: int | None = None
    ) -> None:
        """Changes a file's mode or its owner."""
        body = json.dumps({"mode": mode, "uid": uid, "gid": gid}).encode()
        await (await self._send("PATCH", "path", body, path=path)).read()

    @operation
    async def remove(self, path: str) -> None:
        """Removes a file, or a folder with its contents. It is no error if there is none."""
        if await self._async.exists(path):
            await (await self._send("DELETE", "path", path=path)).read()

    @operation
    async def upload(self, local: LocalPath, path: str) -> None:
        """Copies a local file to `path`, or the contents of a local folder into `path`.

        A folder must have only files and folders in it.
        """
        source = Path(local).resolve(strict=True)
        inner = await self._http.wire.offload(lambda: _plain_contents(source))
        for entry in [source, *inner]:
            target = f"{path}/{entry.relative_to(source).as_posix()}"
            if entry.is_dir():
                await self._async.mkdir(target)
                continue
            with entry.open("rb") as file:
                await self._async.write(target, file, mode=entry.stat().st_mode & 0o777)

    @operation
    async def download(self, path: str, local: LocalPath) -> None:
        """Copies a file to `local`, or the contents of a folder into `local`.

        A folder must have only files and folders in it.
        """
        top = await self._async.stat(path)
        pending = [(top, Path(local).absolute())]
        while pending:
            found, target = pending.pop()
            if target.is_symlink() and target.parent != Path("/dev"):
                raise InvalidRequestError(f"{target} is a link, which a sandbox may have left")
            if found.type == "directory":
                target.mkdir(parents=True, exist_ok=True)
                entries = await self._async.list(found.path)
                pending += [(it, target / Path(it.name).name) for it in entries]
            elif found.type == "file" or found is top:
                target.parent.mkdir(parents=True, exist_ok=True)
                await save_file(self._http.wire, self._async.stream(found.path), target, found.mode)
            else:
                raise InvalidRequestError(f"{found.path} {_USE_A_SANDBOX}")


class BaseVolume(Modal[Mode], Generic[Mode, Own]):
    #: Its files.
    files: VolumeFiles[Mode]

    def __init__(self, http: Http, view: Any) -> None:
        """Use `create` or `get`."""
        self._http = http
        self.id: str = view["volumeID"]
        self.name: str = view["name"]
        self.files = VolumeFiles(self._mode, http, self.id, view["token"])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @class_operation
    async def create(
        cls: Any, name: str, *, exist_ok: bool = False, daemon: Daemon | None = None
    ) -> Own:
        """Creates an empty volume. With `exist_ok`, it returns any that has this name already."""
        http = connect_to(cls._mode, daemon)
        try:
            view = await http.call("POST", "/volumes", {"name": name})
        except ConflictError:
            if not exist_ok:
                raise
            view = await http.call("GET", route("volumes", name))
        return cast(Own, cls(http, view))

    @class_operation
    async def get(cls: Any, name: str, *, daemon: Daemon | None = None) -> Own:
        """Returns the volume with this name or this id."""
        http = connect_to(cls._mode, daemon)
        return cast(Own, cls(http, await http.call("GET", route("volumes", name))))

    @class_operation
    async def list(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[VolumeInfo]:
        """Lists the team's volumes, by name."""
        return [_info(it) for it in await connect_to(cls._mode, daemon).call("GET", "/volumes")]

    @operation
    async def info(self) -> VolumeInfo:
        """Returns the volume's current size and state."""
        return _info(await self._http.call("GET", route("volumes", self.id)))

    @operation
    async def freeze(self) -> None:
        """Makes the volume read-only for good. Sandboxes then share one copy of it in memory.

        No sandbox may have it mounted.
        """
        path = "/sandboxd/v1" + route("volumes", self.id, "freeze")
        await self._http.call("POST", path, is_repeatable=True, timeout=None)

    @operation
    async def remove(self) -> None:
        """Deletes the volume with all its files. No sandbox may have it mounted."""
        await self._http.call("DELETE", route("volumes", self.id))


class Volume(BaseVolume[Blocking, "Volume"]):
    """A folder that outlives sandboxes, and that many of them can mount at once."""

    _mode = Blocking


class AsyncVolume(BaseVolume[Async, "AsyncVolume"]):
    """The same as `Volume`, for asyncio. Each method is awaited."""

    _mode = Async


def _plain_contents(folder: Path) -> builtins.list[Path]:
    found = []
    for entry in sorted(folder.iterdir()) if folder.is_dir() else []:
        if entry.is_symlink() or not (entry.is_file() or entry.is_dir()):
            raise InvalidRequestError(f"{entry} {_USE_A_SANDBOX}")
        found += [entry, *_plain_contents(entry)]
    return found


def _info(view: Any) -> VolumeInfo:
    created_at = datetime.fromisoformat(view["createdAt"])
    return VolumeInfo(view["volumeID"], view["name"], view["usedBytes"], view["frozen"], created_at)


def _file_info(entry: Any) -> FileInfo:
    return FileInfo(
        name=entry["name"],
        path=entry["path"],
        type="other" if entry["type"] == "unknown" else entry["type"],
        size=entry["size"],
        mode=entry["mode"],
        owner=str(entry["uid"]),
        modified=datetime.fromisoformat(entry["mtime"]),
        symlink_target=entry.get("target"),
    )
