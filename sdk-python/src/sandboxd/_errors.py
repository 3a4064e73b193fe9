"""All that the SDK raises, apart from Python's own errors for bad arguments and local files.

SandboxdError
    UnreachableError        no daemon was found, or it does not answer
    AuthenticationError     the key is missing or wrong
    InvalidRequestError     the call can't work as it is
    NotFoundError           no such file, process, template or snapshot
        NotRunningError     the sandbox has ended or is paused
    ConflictError           it exists already, or is in the wrong state
    BusyError               a limit of the team or the server; try later
    DiskFullError           in the sandbox or on the server
    PortClosedError         nothing listens there
    DisconnectedError       the call broke off, and may have taken effect
    GuestError              the sandbox sent nonsense, or too much
    TimedOutError           a command or a cell was stopped at its timeout
    CommandError            a command that was checked has failed
    BuildError              a template's build has failed
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from ._results import CommandResult


class SandboxdError(Exception):
    """The base of the SDK's errors."""


class UnreachableError(SandboxdError):
    """No daemon was found, or it does not answer."""


class AuthenticationError(SandboxdError):
    """The API key is missing or wrong."""


class InvalidRequestError(SandboxdError):
    """The call can't work with these arguments."""


class NotFoundError(SandboxdError):
    """There is no such file, process, template or snapshot."""


class NotRunningError(NotFoundError):
    """The sandbox has ended, or is paused."""


class ConflictError(SandboxdError):
    """The thing exists already, or is in the wrong state for the call."""


class BusyError(SandboxdError):
    """The team or the server is at a limit. Try again later."""


class DiskFullError(SandboxdError):
    """The sandbox's disk or the server's is full."""


class PortClosedError(SandboxdError):
    """Nothing listens on that port of the sandbox."""


class DisconnectedError(SandboxdError):
    """The connection broke during the call, which may still have taken effect."""


class GuestError(SandboxdError):
    """The sandbox sent something malformed, or too much."""


class TimedOutError(SandboxdError):
    """Something took longer than its timeout. `stdout` and `stderr` are its output till then."""

    stdout = ""
    stderr = ""


class CommandError(SandboxdError):
    """A command that was run with `check=True` has failed."""

    result: CommandResult


class BuildError(SandboxdError):
    """A template's build has failed."""


_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_BY_CODE: dict[int | str, type[SandboxdError]] = {
    **dict.fromkeys([400, 403, 405, 413, 501], InvalidRequestError),
    **dict.fromkeys(["invalid_argument", "failed_precondition"], InvalidRequestError),
    **dict.fromkeys(["permission_denied", "unimplemented"], InvalidRequestError),
    **dict.fromkeys([401, "unauthenticated"], AuthenticationError),
    **dict.fromkeys([404, "not_found"], NotFoundError),
    **dict.fromkeys([409, "already_exists"], ConflictError),
    **dict.fromkeys([429, 503, "resource_exhausted"], BusyError),
    **dict.fromkeys([502, "unavailable"], DisconnectedError),
    507: DiskFullError,
    "deadline_exceeded": TimedOutError,
}


def error_of(code: int | str, message: str) -> SandboxdError:
    """`code` is an HTTP status or a Connect code. The proxy's errors differ only in their words."""
    if code in (404, 502, "unavailable") and re.search(r"sandbox \w+ was not found", message):
        fix = "Sandbox.list() has the ids of those that exist"
        if "it is paused" in message:
            message = message.replace(" was not found: it", "", 1)
            message = message.removesuffix(", and connect resumes it")
            fix = "call resume(), or create it with auto_resume=True"
        elif "its timeout passed" in message:
            fix = "create another, with a longer timeout or auto_pause=True"
        return NotRunningError(f"{message}; {fix}")
    if code == 502 and "the port is not open" in message:
        return PortClosedError(message)
    return _BY_CODE.get(code, SandboxdError)(message)


def refusal(status: int, body: bytes, url: str) -> SandboxdError:
    try:
        return error_of(status, str(json.loads(body)["message"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return UnreachableError(
            f"{url} answered {status}, and not as sandboxd does; check SANDBOXD_URL"
        )


@contextmanager
def untrusted() -> Iterator[None]:
    """Around code that picks apart what a sandbox has sent."""
    try:
        yield
    except _MALFORMED as error:
        raise GuestError(f"the sandbox sent a malformed answer: {error!r}") from error
