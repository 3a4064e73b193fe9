"""A sandbox as the backend of `create_deep_agent`. It needs the extra `sandboxd[deepagents]`."""

from dataclasses import replace

from . import (
    Async,
    AsyncSandbox,
    Blocking,
    DiskFullError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    NotRunningError,
    Sandbox,
    TimedOutError,
)
from ._capture import Capture
from ._extras import needing
from ._modes import finish
from ._wire import WIRES

with needing("deepagents"):
    from deepagents.backends.protocol import (
        ExecuteResponse,
        FileDownloadResponse,
        FileUploadResponse,
    )
    from deepagents.backends.sandbox import BaseSandbox

__all__ = ["SandboxdBackend"]

#: deepagents reads files through commands too, so this is far above what a model is shown.
_MAX_OUTPUT = 32 << 20
#: As from `timeout`.
_TIMED_OUT = 124
_FILE_FAULTS = (NotFoundError, InvalidRequestError, DiskFullError, GuestError)


class SandboxdBackend(BaseSandbox):
    """Makes a sandbox the backend of `create_deep_agent`. It has the methods of deepagents' own
    `BaseSandbox`.

    Commands are killed after `timeout` seconds, unless a call names its own limit. 0 means no
    limit.
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, timeout: int = 120) -> None:
        guest, self._timeout = sandbox._guest, timeout
        # On the blocking wire, coroutines never suspend.
        self._blocking, self._async = (
            AsyncSandbox(replace(guest, http=replace(guest.http, wire=WIRES[mode])))
            for mode in (Blocking, Async)
        )

    @property
    def id(self) -> str:
        return self._async.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return finish(self._execute(self._blocking, command, timeout))

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await self._execute(self._async, command, timeout)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [finish(_upload(self._blocking, *file)) for file in files]

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [await _upload(self._async, *file) for file in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [finish(_download(self._blocking, path)) for path in paths]

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [await _download(self._async, path) for path in paths]

    async def _execute(
        self, sandbox: AsyncSandbox, command: str, timeout: int | None
    ) -> ExecuteResponse:
        seconds, output = self._timeout if timeout is None else timeout, Capture(_MAX_OUTPUT)

        def keep(words: str) -> None:
            output.add(words.encode())

        try:
            result = await sandbox.run(
                command, timeout=seconds or None, on_stdout=keep, on_stderr=keep, max_output=0
            )
            code = result.exit_code
        except TimedOutError:
            keep(f"\n[Killed after {seconds} s.]")
            code = _TIMED_OUT
        except InvalidRequestError as error:
            return ExecuteResponse(str(error), 126)
        return ExecuteResponse(output.text(), code, output.is_truncated)


async def _upload(sandbox: AsyncSandbox, path: str, content: bytes) -> FileUploadResponse:
    if not path.startswith("/"):
        return FileUploadResponse(path, "invalid_path")
    try:
        await sandbox.files.write(path, content)
    except _FILE_FAULTS as error:
        return FileUploadResponse(path, _code_of(error))
    return FileUploadResponse(path)


async def _download(sandbox: AsyncSandbox, path: str) -> FileDownloadResponse:
    if not path.startswith("/"):
        return FileDownloadResponse(path, error="invalid_path")
    try:
        # Files are read as root, but deepagents expects a file that nobody may read to be refused.
        if not (await sandbox.files.stat(path)).mode & 0o444:
            return FileDownloadResponse(path, error="permission_denied")
        return FileDownloadResponse(path, await sandbox.files.read_bytes(path))
    except _FILE_FAULTS as error:
        return FileDownloadResponse(path, error=_code_of(error))


def _code_of(error: Exception) -> str:
    if isinstance(error, NotRunningError):
        raise error
    if isinstance(error, NotFoundError):
        return "file_not_found"
    return "is_directory" if "is a directory" in str(error).lower() else str(error)
