"""A Linux microVM for every AI agent.

from sandboxd import Sandbox

with Sandbox.create() as sandbox:
    print(sandbox.run("uname -r").stdout)
"""

from ._daemon import Daemon
from ._errors import (
    AuthenticationError,
    BuildError,
    BusyError,
    CommandError,
    ConflictError,
    DisconnectedError,
    DiskFullError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    NotRunningError,
    PortClosedError,
    SandboxdError,
    TimedOutError,
    UnreachableError,
)
from ._files import Files
from ._lifecycle import Network
from ._modes import Async, Blocking
from ._process import Process
from ._recipe import Recipe
from ._results import (
    CellError,
    CommandResult,
    Execution,
    FileInfo,
    Output,
    Quota,
    Quotas,
    Result,
    SandboxInfo,
    TemplateInfo,
)
from ._sandbox import AsyncSandbox, Sandbox
from ._team import AsyncTeam, Team
from ._templates import AsyncTemplate, Template

__all__ = [
    "Async",
    "AsyncSandbox",
    "AsyncTeam",
    "AsyncTemplate",
    "AuthenticationError",
    "Blocking",
    "BuildError",
    "BusyError",
    "CellError",
    "CommandError",
    "CommandResult",
    "ConflictError",
    "Daemon",
    "DisconnectedError",
    "DiskFullError",
    "Execution",
    "FileInfo",
    "Files",
    "GuestError",
    "InvalidRequestError",
    "Network",
    "NotFoundError",
    "NotRunningError",
    "Output",
    "PortClosedError",
    "Process",
    "Quota",
    "Quotas",
    "Recipe",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxdError",
    "Team",
    "Template",
    "TemplateInfo",
    "TimedOutError",
    "UnreachableError",
]

# Tracebacks then name them as users import them.
for _name in __all__:
    globals()[_name].__module__ = __name__
