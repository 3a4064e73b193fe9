"""Puts what a benchmark needs on the daemon's host."""

import base64
import ctypes
import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from devtools.host import Host, Process
from devtools.network import CLONE_NEWNET

from .web import ADDRESS


def ship(host: Host) -> str:
    """Copies this package there. Returns what, before a module's name, runs that there."""
    folder, archive = host.new_path("code"), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(Path(__file__).parent, "bench")
    unpack = f"mkdir {folder} && base64 -d | tar -xzC {folder}"
    host.run(unpack, base64.b64encode(archive.getvalue()).decode())
    return f"env -C {folder} python3 -m"


@contextmanager
def private_network(host: Host, server: str) -> Iterator[None]:
    """Puts this thread, and all that it starts, where there is only that command's site. The lab
    host has no other way out as it is."""
    with ExitStack() as stack:
        if not host.is_lab:
            libc = ctypes.CDLL(None)
            usual = stack.enter_context(open("/proc/thread-self/ns/net"))
            if libc.unshare(CLONE_NEWNET) != 0:
                raise OSError("creating a network namespace")
            stack.callback(libc.setns, usual.fileno(), CLONE_NEWNET)
        host.run(f"ip link set lo up && ip address replace {ADDRESS}/32 dev lo")
        site = Process(host, server)
        stack.callback(site.end)
        site.read_line()
        yield
