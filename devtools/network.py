"""Network namespaces on one bridge, from which nothing leads out, and relays into them."""

import contextlib
import ctypes
import re
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .host import Host, Process, wait_for

CLONE_NEWNET = 0x40000000
REQUEST = re.compile(rb"(GET|POST|PUT|PATCH|DELETE|HEAD|OPTIONS) /\S* HTTP/1\.1\r\n")


class Place:
    """Where a program runs: on the host's own loopback, or in a namespace that this holds."""

    def __init__(self, host: Host, ip: str = "127.0.0.1", holder: Process | None = None) -> None:
        self.host, self.ip, self.holder = host, ip, holder
        self.path = holder and Path(f"/proc/{holder.pid}/ns/net")
        #: Goes before a command line.
        self.enter = f"nsenter --net={self.path}" if holder else ""

    def dial(self, port: int, ip: str = "127.0.0.1") -> socket.socket:
        def connect() -> socket.socket:
            if self.path:
                with self.path.open() as namespace:
                    if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) != 0:
                        raise OSError(f"entering {self.path}")
            return socket.create_connection((ip, port))

        # The thread ends in that namespace.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(connect).result()

    def set_link(self, is_up: bool) -> None:
        """While it is down, packets vanish, as they do in a real partition."""
        rules = "table netdev cut { chain in { type filter hook ingress device eth0 priority 0; "
        rules += "policy drop; }; chain out { type filter hook egress device eth0 priority 0; "
        rules += "policy drop; }; }"
        self.host.run(f"{self.enter} nft -f -", "delete table netdev cut" if is_up else rules)

    def limit(self, megabits: int | None) -> None:
        """Of what it sends."""
        shape = f"tbf rate {megabits}mbit burst 256kb latency 20ms" if megabits else "pfifo"
        self.host.run(f"{self.enter} tc qdisc replace dev eth0 root {shape}")


@contextlib.contextmanager
def bridged(host: Host, count: int) -> Iterator[list[Place]]:
    """The first has the bridge."""
    with contextlib.ExitStack() as stack:
        places = []
        for number in range(1, count + 1):
            holder = Process(host, "unshare --net sleep infinity")
            stack.callback(holder.end)
            name = Path(f"/proc/{holder.pid}/comm")
            wait_for("a namespace", lambda name=name: name.read_text() == "sleep\n")  # type: ignore[misc]
            place = Place(host, f"10.77.0.{number}", holder)
            places.append(place)
            plug = "link add eth0 type bridge"
            if number > 1:
                plug = f"link add v{number} up master eth0 type veth peer eth0 netns {holder.pid}"
            host.run(f"{places[0].enter} ip {plug}")
            steps = f"link set lo up\nlink set eth0 up\naddress add {place.ip}/24 dev eth0\n"
            host.run(f"{place.enter} ip -batch -", steps)
        yield places


class Relay(socketserver.ThreadingTCPServer):
    """Carries what comes to a port of our loopback to wherever `dial` leads. With `amend`, it
    dials anew for each request of plain HTTP, and sends what that makes of the request's start."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(
        self,
        port: int,
        dial: Callable[[], socket.socket],
        amend: Callable[[bytes], bytes] | None = None,
    ) -> None:
        super().__init__(("127.0.0.1", port), _Conversation)
        self.dial, self.amend = dial, amend
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Conversation(socketserver.BaseRequestHandler):
    server: Relay
    upstream: socket.socket | None = None
    was_answered = False

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.current_thread().name, answers = "relay", None
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 18):
                amend = self.server.amend
                if not self.upstream or (amend and self.was_answered and REQUEST.match(data)):
                    data = amend(data) if amend else data
                    old, self.upstream = self.upstream, self.server.dial()
                    self.upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _shut(old, socket.SHUT_RDWR)
                    answers = threading.Thread(None, self.answer, "relay", (self.upstream,))
                    answers.daemon, self.was_answered = True, False
                    answers.start()
                self.upstream.sendall(data)
        _shut(self.upstream, socket.SHUT_WR)
        if answers:
            answers.join()

    def answer(self, upstream: socket.socket) -> None:
        with upstream, contextlib.suppress(OSError):
            while data := upstream.recv(1 << 18):
                self.was_answered = True
                self.request.sendall(data)
        if upstream is self.upstream:
            _shut(self.request, socket.SHUT_RDWR)


def _shut(stream: socket.socket | None, how: int) -> None:
    with contextlib.suppress(OSError):
        if stream:
            stream.shutdown(how)
