"""A stand-in internet, in two network namespaces that this process makes and nothing leads out of.

    test -- loopback -- this relay -- [daemon's namespace] -- veth -- [the servers' namespace]

Run as root with the port to relay. It prints the paths of both namespaces. Everything goes away
when it exits. It uses the standard library alone, since it also runs in the lab host.
"""

import contextlib
import ctypes
import functools
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

CLONE_NEWNET = 0x40000000
API_PORT = 3000
# The "public" addresses are from the ranges that are reserved for documentation.
HOST, GATEWAY = "203.0.113.1", "203.0.113.2"
#: This one is for `api_server.py`.
API = "198.51.100.3"
ALPHA, BETA, BANNED = "198.51.100.1", "198.51.100.2", "198.51.100.66"
PRIVATE, MIRROR, LINK_LOCAL = "10.9.0.1", "10.8.0.1", "169.254.7.7"
HOST_IN_MIRRORS_RANGE = "10.8.0.2"
IPV6 = "2001:db8::2"
NAMES = {
    "alpha.example.org": [ALPHA],
    "deep.sub.example.org": [ALPHA],
    "api.example.org": [API],
    "beta.example.net": [BETA],
    "mirror.example.net": [MIRROR],
    "private.example.org": [PRIVATE],
    "host.example.org": [HOST],
    "loopback.example.org": ["127.0.0.1"],
    "mixed.example.org": [PRIVATE, BETA, BANNED],
    "many.example.org": [f"198.51.100.{n}" for n in range(100, 200)],
}
seen = []
release = threading.Semaphore(0)


class Web(SimpleHTTPRequestHandler):
    """Tells which address was reached, and serves the files in its folder."""

    def do_GET(self):
        address = self.connection.getsockname()[0].removeprefix("::ffff:")
        if self.path == "/seen":
            body = "\n".join(seen).encode()
            seen.clear()
        elif self.path.startswith("/bytes/"):
            body = bytes(int(self.path.removeprefix("/bytes/")))
        elif self.path.startswith("/held"):
            # It answers after so many seconds, or at a request for /release.
            release.acquire(timeout=int(self.path.removeprefix("/held").strip("/") or 3600))
            body = b"released"
        elif self.path == "/release":
            release.release()
            body = b""
        elif self.path == "/":
            seen.append(f"http {address}")
            body = address.encode()
        else:
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_PUT(self):
        path = self.translate_path(self.path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.end_headers()

    def log_message(self, *_):
        pass


class DualStackWeb(ThreadingHTTPServer):
    address_family = socket.AF_INET6
    allow_reuse_port = True
    server_bind = socketserver.TCPServer.server_bind

    def handle_error(self, *_):
        pass


def answer(query, over_udp):
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode().lower())
        at += 1 + length
    name, kind = ".".join(labels), int.from_bytes(query[at + 1 : at + 3])
    seen.append(f"dns {name}")
    data = {
        1: [socket.inet_aton(address) for address in NAMES.get(name, [])],
        16: [b"\x05hello"],
        28: [socket.inet_pton(socket.AF_INET6, IPV6)],
    }.get(kind, []) * (name in NAMES)
    flags = 0x8180 if name in NAMES else 0x8183
    if over_udp and len(data) > 20:
        flags, data = flags | 0x200, []
    records = [struct.pack(">HHHIH", 0xC00C, kind, 1, 60, len(item)) + item for item in data]
    head = query[:2] + struct.pack(">5H", flags, 1, len(records), 0, 0)
    return head + query[12 : at + 5] + b"".join(records)


class DnsOverUdp(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(answer(self.request[0], True), self.client_address)


class DnsOverTcp(socketserver.StreamRequestHandler):
    def handle(self):
        while length := int.from_bytes(self.rfile.read(2)):
            reply = answer(self.rfile.read(length), False)
            self.wfile.write(len(reply).to_bytes(2) + reply)


class UdpEcho(socketserver.BaseRequestHandler):
    def handle(self):
        seen.append(f"udp {self.server.server_address[0]}")
        self.request[1].sendto(self.request[0], self.client_address)


class TcpEcho(socketserver.BaseRequestHandler):
    def handle(self):
        pour(self.request, self.request)


def pour(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def spawn(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def relay(client):
    with client, contextlib.suppress(OSError), socket.socket() as daemon:
        daemon.connect(("127.0.0.1", API_PORT))
        for end in (client, daemon):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        spawn(pour, client, daemon)
        pour(daemon, client)


def new_namespace():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    return f"/proc/{os.getpid()}/fd/{os.open('/proc/thread-self/ns/net', os.O_RDONLY)}"


def ip(namespace, *commands):
    batch = "\n".join(["link set lo up", *commands])
    command = ["nsenter", f"--net={namespace}", "ip", "-batch", "-"]
    subprocess.run(command, input=batch, text=True, check=True)


def tls_context(folder):
    pem = f"{folder}/tls.pem"
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    command = f"openssl req -x509 {key} -subj /CN=stand-in -keyout {pem} -out {pem}"
    subprocess.run(command.split(), check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


def main(listen, port, folder):
    listener = socket.create_server((listen, int(port)))
    os.mkdir(folder)
    web = functools.partial(Web, directory=folder)

    theirs = new_namespace()
    addresses = [ALPHA, BETA, BANNED, PRIVATE, MIRROR, LINK_LOCAL]
    ip(theirs, *(f"address add {address}/32 dev lo" for address in [*addresses, API]))
    secure = DualStackWeb(("::", 443), web)
    secure.socket = tls_context(folder).wrap_socket(
        secure.socket, server_side=True, do_handshake_on_connect=False
    )
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.UDPServer.max_packet_size = 65535
    servers = [
        secure,
        DualStackWeb(("::", 80), web),
        socketserver.ThreadingTCPServer(("", 7), TcpEcho),
        socketserver.ThreadingTCPServer((ALPHA, 53), DnsOverTcp),
        socketserver.UDPServer((ALPHA, 53), DnsOverUdp),
        *(socketserver.UDPServer((address, 7), UdpEcho) for address in addresses),
    ]

    ours = new_namespace()
    ip(ours, f"link add out type veth peer name in netns {theirs}")
    ip(theirs, "link set in up", f"address add {GATEWAY}/24 dev in")
    ip(theirs, f"address add {IPV6}/64 dev in nodad")
    ip(
        ours,
        "link set out up",
        f"address add {HOST}/24 dev out",
        f"address add {HOST_IN_MIRRORS_RANGE}/32 dev lo",
        "address add 2001:db8::1/64 dev out nodad",
        f"route add default via {GATEWAY}",
    )
    with open("/proc/sys/net/ipv4/ping_group_range", "w") as groups:
        groups.write("0 2147483647")
    # A service of the host itself, on all of its addresses.
    servers.append(DualStackWeb(("::", 80), web))
    for server in servers:
        spawn(server.serve_forever)

    print(ours, theirs, flush=True)
    while True:
        spawn(relay, listener.accept()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
