"""Commands and outbound connections with this build, against another build of sandboxd."""

import argparse
import contextlib
import ctypes
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from devtools.daemon import Daemon
from devtools.host import BINARY, Host, Process
from devtools.network import CLONE_NEWNET, bridged
from sandboxd import Sandbox

from .report import heading, line

#: It reads a number, and sends that many bytes.
SERVER = """
import socket
listener = socket.create_server(("", 7000), backlog=128)
print(flush=True)
while True:
    with listener.accept()[0] as client:
        client.sendall(bytes(int(client.recv(16))))
"""
#: It prints the seconds that one connection takes.
CLIENT = """
import socket, sys, time
address, count, size = sys.argv[1:]
began = time.monotonic()
for _ in range(int(count)):
    with socket.create_connection((address, 7000)) as server:
        server.sendall(size.encode())
        while server.recv(1 << 20):
            pass
print((time.monotonic() - began) / int(count))
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--before", type=Path, default=BINARY, help="default: this build, which shows the noise"
    )
    parser.add_argument("--commands", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=30, help="of connections")


def compare(label: str, boxes: list[Sandbox], turns: int, take: Callable[[Sandbox], float]) -> None:
    """They take turns, and each goes first in half of them."""
    times: dict[str, list[float]] = {box.id: [] for box in boxes}
    for turn in range(turns):
        for box in boxes[:: 1 if turn % 2 else -1]:
            times[box.id].append(take(box))
    before, now = (median(it) * 1000 for it in times.values())
    line(label, f"before {before:.3f} ms, now {now:.3f} ms, {now / before:.3f} of that")


def command(box: Sandbox) -> float:
    began = time.monotonic()
    box.run("true", timeout=60, check=True)
    return time.monotonic() - began


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("against another build", host, runtime)
    with contextlib.ExitStack() as stack:
        theirs, ours = stack.enter_context(bridged(host, 2))
        server = Process(host, f"{theirs.enter} python3 -c '{SERVER}'")
        stack.callback(server.end)
        server.read_line()
        programs, daemons = [host.take_program(options.before), host.binary], []
        for number, host.binary in enumerate(programs):
            config = {
                "start.standbys": 0,
                "egress.deny": [],
                "egress.allow": [f"{theirs.ip}/32"],
                "first_uid": 1_910_000_000 + number * 2_000_000,
                "container.first_id": (1 << 30) + ((number + 1) << 27),
            }
            daemons.append(Daemon(host, runtime, config))
            daemons[-1].fetch()
        with open(str(ours.path)) as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) != 0:
                raise OSError("entering a network namespace")
        boxes = []
        for host.binary, daemon in zip(programs, daemons, strict=True):
            stack.enter_context(daemon)
            boxes.append(stack.enter_context(Sandbox.create(timeout=86400, daemon=daemon.for_sdk)))

        def connections(count: int, size: int) -> Callable[[Sandbox], float]:
            words = ["python3", "-c", CLIENT, theirs.ip, str(count), str(size)]
            return lambda box: float(box.run(words, timeout=600, check=True).stdout)

        compare("a command, median", boxes, options.commands, command)
        compare("a connection that gets 1 byte", boxes, options.rounds, connections(100, 1))
        compare("one that gets 32 MiB", boxes, options.rounds, connections(1, 32 << 20))
