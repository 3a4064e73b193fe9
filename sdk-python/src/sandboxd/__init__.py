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
from ._events import EndedSandbox, Event
from ._files import Files
from ._history import Attempt, Attempts
from ._modes import Async, Blocking
from ._network import Network
from ._process import Process
from ._recipe import Recipe
from ._results import (
    CellError,
    CommandResult,
    Execution,
    FileEvent,
    FileInfo,
    LogEntry,
    Metrics,
    Mount,
    Output,
    ProcessInfo,
    Quota,
    Quotas,
    Result,
    SandboxInfo,
    SnapshotInfo,
    TemplateInfo,
    VolumeInfo,
)
from ._sandbox import AsyncSandbox, Sandbox
from ._secrets import AsyncSecret, Secret, SecretInfo
from ._steps import Bisection, Diff, FileChange, FileState, Step
from ._team import AsyncTeam, Team, Usage
from ._templates import AsyncTemplate, Template
from ._volumes import AsyncVolume, Volume, VolumeFiles
from ._watch import Watch
from ._webhooks import AsyncWebhook, Webhook, WebhookInfo

__all__ = [
    "Async",
    "AsyncSandbox",
    "AsyncSecret",
    "AsyncTeam",
    "AsyncTemplate",
    "AsyncVolume",
    "AsyncWebhook",
    "Attempt",
    "Attempts",
    "AuthenticationError",
    "Bisection",
    "Blocking",
    "BuildError",
    "BusyError",
    "CellError",
    "CommandError",
    "CommandResult",
    "ConflictError",
    "Daemon",
    "Diff",
    "DisconnectedError",
    "DiskFullError",
    "EndedSandbox",
    "Event",
    "Execution",
    "FileChange",
    "FileEvent",
    "FileInfo",
    "FileState",
    "Files",
    "GuestError",
    "InvalidRequestError",
    "LogEntry",
    "Metrics",
    "Mount",
    "Network",
    "NotFoundError",
    "NotRunningError",
    "Output",
    "PortClosedError",
    "Process",
    "ProcessInfo",
    "Quota",
    "Quotas",
    "Recipe",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "SandboxdError",
    "Secret",
    "SecretInfo",
    "SnapshotInfo",
    "Step",
    "Team",
    "Template",
    "TemplateInfo",
    "TimedOutError",
    "UnreachableError",
    "Usage",
    "Volume",
    "VolumeFiles",
    "VolumeInfo",
    "Watch",
    "Webhook",
    "WebhookInfo",
]

# Tracebacks then name them as users import them.
for _name in __all__:
    globals()[_name].__module__ = __name__
