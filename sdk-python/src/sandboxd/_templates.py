"""A team's templates and snapshots."""

import base64
import builtins
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from . import _archive, _lifecycle
from ._daemon import Daemon
from ._dockerfile import Dockerfile
from ._errors import BuildError
from ._guest import CHUNK_BYTES, pieces
from ._http import Http, route
from ._lifecycle import connect_to
from ._modes import Async, Blocking, Modal, Mode, class_operation
from ._recipe import Recipe, Step
from ._results import TemplateInfo
from ._wire import notify

_POLL_SECONDS = 0.1


class BaseTemplate(Modal[Mode]):
    @class_operation
    async def build(
        cls: Any,
        name: str,
        recipe: Recipe,
        *,
        cpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        cache: bool = True,
        on_log: Callable[[str], object] | None = None,
        daemon: Daemon | None = None,
    ) -> str:
        """Builds the template `name` or `name:tag`, and returns that name.

        `cpus`, `memory_mib` and `disk_mib` are its sandboxes' size. With `cache=False`, every step
        runs again. `on_log` gets each line of the log as it comes. If the build fails, this raises
        `BuildError`, and the previous version stays in service.
        """
        http = connect_to(cls._mode, daemon)
        plan = {
            **recipe._parent,
            "steps": [await _send(http, name, step) for step in recipe._steps],
            "force": not cache,
            "startCmd": recipe._start,
            "readyCmd": recipe._ready,
            "systemd": recipe._systemd,
        }
        if recipe._dockerfile:
            plan["fromDockerfile"] = await _send_dockerfile(http, name, recipe._dockerfile)
        wish = {"name": name, "cpuCount": cpus, "memoryMB": memory_mib, "diskSizeMB": disk_mib}
        build = await http.call("POST", "/v3/templates", wish)
        path = route("templates", build["templateID"], "builds", build["buildID"])
        await http.call("POST", "/v2" + path, plan)
        await _follow(http, path, on_log)
        return name

    @class_operation
    async def list(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[TemplateInfo]:
        """Lists the stock templates, and then the team's own."""
        http = connect_to(cls._mode, daemon)
        views = await http.call("GET", "/default-templates") + await http.pages("/v2/templates")
        keys = "templateID", "tags", "buildStatus", "cpuCount", "memoryMB"
        return [TemplateInfo(*(view[key] for key in keys)) for view in views]

    @class_operation
    async def snapshots(cls: Any, *, daemon: Daemon | None = None) -> builtins.list[str]:
        """Lists the names of the team's snapshots. Each can be used as a template."""
        return [it["snapshotID"] for it in await connect_to(cls._mode, daemon).pages("/snapshots")]

    @class_operation
    async def prepare(cls: Any, name: str, *, daemon: Daemon | None = None) -> None:
        """Builds a template that is otherwise built at its first use, so that no create waits."""
        await _lifecycle.prepare(connect_to(cls._mode, daemon), name)

    @class_operation
    async def pull(
        cls: Any, image: str, *, login: tuple[str, str] | None = None, daemon: Daemon | None = None
    ) -> None:
        """Pulls an OCI image, so that no create from it waits."""
        await _lifecycle.pull(connect_to(cls._mode, daemon), _lifecycle.image_fields(image, login))

    @class_operation
    async def remove(cls: Any, name: str, *, daemon: Daemon | None = None) -> None:
        """Removes a template or a snapshot, or one tag of it. Its sandboxes run on."""
        await connect_to(cls._mode, daemon).call("DELETE", route("templates", name))


class Template(BaseTemplate[Blocking]):
    """Builds, lists and removes templates, which sandboxes start from."""

    _mode = Blocking


class AsyncTemplate(BaseTemplate[Async]):
    """The same as `Template`, for asyncio. Each method is awaited."""

    _mode = Async


async def _send(http: Http, template: str, step: Step) -> dict[str, object]:
    """Uploads a step's files, and returns the step for the plan."""
    if not step.source:
        return {"type": step.kind, "args": step.args}
    source = step.source.resolve(strict=True)
    name = "folder" if source.is_dir() else step.source.name
    digest = await _upload_files(http, template, lambda: _archive.walk(source, name))
    return {"type": step.kind, "args": [name, *step.args], "filesHash": digest}


async def _send_dockerfile(http: Http, template: str, file: Dockerfile) -> dict[str, object]:
    """Uploads the files that it may read, and returns its part of the plan."""
    text, archives = await http.wire.offload(lambda: (file.text(), file.archives()))
    secrets = {id: it.encode() if isinstance(it, str) else it for id, it in file.secrets.items()}
    return {
        "text": text,
        "context": await _upload_files(http, template, file.files),
        "archives": {name: await _upload_file(http, template, it) for name, it in archives.items()},
        "buildArgs": file.build_args,
        "secrets": {id: base64.b64encode(it).decode() for id, it in secrets.items()},
        "target": file.target,
        "registry": file.registry,
    }


async def _upload_files(
    http: Http, template: str, files: Callable[[], Iterable[tuple[Path, str]]]
) -> str:
    """Uploads them as a tar, whose hash leaves out their times."""
    listed = await http.wire.offload(lambda: list(files()))
    timeless = _archive.pack_files(listed, with_times=False)
    return await _upload(http, template, timeless, _archive.batched(_archive.pack_files(listed)))


async def _upload_file(http: Http, template: str, path: Path) -> str:
    def read() -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")

    return await _upload(http, template, read(), read())


async def _upload(
    http: Http, template: str, hashed: Iterator[bytes], content: Iterator[bytes]
) -> str:
    """Sends `content` unless the daemon has it, and returns the hash."""
    digest = await http.wire.offload(lambda: _digest(hashed))
    link = await http.call("GET", route("templates", template, "files", digest))
    if not link["present"]:
        path = urlsplit(link["url"]).path
        reply = await http.send("PUT", path, {}, content=pieces(http.wire, content))
        await (await http.check(reply)).read()
    return digest


def _digest(chunks: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


async def _follow(http: Http, build: str, on_log: Callable[[str], object] | None) -> None:
    offset = 0
    while True:
        status = await http.call("GET", build + "/status", params={"logsOffset": offset})
        offset += len(status["logs"])
        for line in status["logs"]:
            await notify(on_log, line)
        if status["logs"]:
            continue
        if status["status"] == "error":
            raise BuildError(status["reason"]["message"])
        if status["status"] == "ready":
            return
        await http.wire.sleep(_POLL_SECONDS)
