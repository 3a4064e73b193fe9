"""Clients that send too much or read too little, and ways to see what they cost a daemon."""

import contextlib
import re
import resource
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import h2.connection
import h2.events

from .guest import STREAM, TIMEOUT, start_request

MIB = 1 << 20


class Flood(contextlib.ExitStack):
    """Bare connections to a daemon, which are all closed at the end."""

    def __init__(self, daemon):
        super().__init__()
        self.daemon = daemon
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def connect(self, first_bytes=b""):
        client = self.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        client.settimeout(TIMEOUT)
        client.connect(("127.0.0.1", self.daemon.port))
        with contextlib.suppress(ConnectionError):
            client.sendall(first_bytes)
        return client

    def request(self, line, headers, body=b""):
        headers = {"Host": "localhost", "Content-Length": len(body), **headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return self.connect(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + body)

    def command(self, sandbox, command):
        """Starts a command, and reads no more than the status."""
        routing = {"E2b-Sandbox-Id": sandbox.sandbox_id}
        headers = STREAM | routing | {"X-Access-Token": sandbox._envd_access_token}
        client = self.request("POST /process.Process/Start", headers, start_request(command))
        assert client.recv(12) == b"HTTP/1.1 200"
        return client

    def upload_by_http2(self, host, streams, size, frame=16384):
        """Sends as much on each stream as the daemon takes. Returns when it closes the connection
        or has answered a ping after the last byte, and says whether it is still open."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        client = self.enter_context(context.wrap_socket(self.connect()))
        http2 = h2.connection.H2Connection()
        http2.initiate_connection()

        def catch_up():
            http2.ping(b"12345678")
            client.sendall(http2.data_to_send())
            while received := client.recv(65536):
                events = http2.receive_data(received)
                if any(isinstance(it, h2.events.PingAckReceived) for it in events):
                    return
            raise ConnectionError

        head = {":method": "POST", ":scheme": "https", ":authority": host, ":path": "/"}
        try:
            catch_up()
            for stream in range(1, 2 * streams, 2):
                http2.send_headers(stream, list(head.items()))
                for _ in range(size // frame):
                    if http2.local_flow_control_window(stream) < frame:
                        catch_up()
                    if http2.local_flow_control_window(stream) >= frame:
                        http2.send_data(stream, bytes(frame))
                catch_up()
        except OSError:
            return False
        return True


def is_open(client):
    """Whether the other side has neither closed nor reset it. Nothing is read."""
    established = 1
    return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] == established


def at_once(count, call):
    with ThreadPoolExecutor(min(count, 50)) as threads:
        return list(threads.map(lambda _: call(), range(count)))


def peak_memory(daemon):
    """The most that the daemon has had resident since the last call."""
    folder = f"/proc/{daemon.process.pid}"
    status = daemon.host.run(f"cat {folder}/status; echo 5 > {folder}/clear_refs")
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


def sockets(daemon, sandbox=None):
    """The kernel's memory for each of the daemon's connections with clients, or with a sandbox."""
    command = f"ss -Htmn state established sport :{daemon.port}"
    if sandbox:
        command = f"nsenter -n -t {daemon.vmm_pid(sandbox.sandbox_id)} ss -Htmn state connected"
    found = re.findall(r"skmem:\(r(\d+),.*?,w(\d+)", daemon.host.run(command))
    return [int(unread) + int(unsent) for unread, unsent in found]
