"""Stand-ins for an API that wants a token, for its name server, and for two kinds of proxy.

Run as root with an address and a folder, in which it leaves its authority as `ca.pem` and a line of
JSON in `log` for all that reaches it. It uses the standard library alone, as in the lab host.
"""

import base64
import contextlib
import hashlib
import json
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOSTS = ["api.example.org", "other.example.org", "*.wild.example.org", "proxy.example.org"]
#: Only the proxies can resolve this.
BEHIND_PROXY = "public.example.com"
LOGIN = "agent", "p@ss word"
SOCKS_PORT, TLS_SOCKS_PORT, PROXY_PORT, HOOK_PORT = 1080, 1443, 3128, 8080
WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
address = folder = None
go_on = threading.Semaphore(0)


def log(**fields):
    with open(f"{folder}/log", "a") as file:
        file.write(json.dumps(fields) + "\n")


class Api(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        log(path=self.path, headers=headers, body=body[:65536].decode(errors="replace"))
        token = headers.get("authorization", "")
        if self.path.endswith("/echo"):
            self.reply(json.dumps(headers).encode(), Echo=token)
        elif self.path == "/size":
            self.reply(str(len(body)).encode())
        elif self.path == "/redirect":
            self.reply(status=302, Location="https://other.example.org/landed")
        elif self.path == "/stream":
            self.stream(token.encode())
        elif self.path == "/go-on":
            go_on.release()
            self.reply()
        elif self.path == "/socket":
            self.websocket(token.encode())
        elif self.path.startswith(("/repo", "/v2/")) and not token:
            self.reply(status=401, **{"WWW-Authenticate": 'Basic realm="stand-in"'})
        elif self.path.startswith("/repo/info/refs"):
            self.reply(b"1" * 40 + b"\trefs/heads/main\n")
        elif self.path == "/repo/HEAD":
            self.reply(b"ref: refs/heads/main\n")
        else:
            self.reply(b"ok", 500 if Path(f"{folder}/failing").exists() else 200)

    do_POST = do_TRACE = do_GET

    def stream(self, token):
        """Its second part waits for a request to /go-on, and splits the token in two."""
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for part in [b"first\n", token[:15], token[15:] + b"\n", b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
            if part == b"first\n":
                go_on.acquire()

    def websocket(self, token):
        """Sends the token as one message, and then returns all bytes."""
        digest = hashlib.sha1(self.headers["Sec-WebSocket-Key"].encode() + WEBSOCKET_GUID).digest()
        accept = {"Sec-WebSocket-Accept": base64.b64encode(digest).decode()}
        self.reply(status=101, Connection="Upgrade", Upgrade="websocket", **accept)
        self.wfile.write(bytes([0x81, len(token)]) + token)
        pour(self.connection, self.connection)
        self.close_connection = True

    def log_message(self, *_):
        pass


class HttpProxy(Api):
    """As Squid by default, it makes tunnels only to port 443."""

    def is_allowed(self):
        log(proxy="http", method=self.command, target=self.path)
        wanted = "Basic " + base64.b64encode(":".join(LOGIN).encode()).decode()
        return self.headers["Proxy-Authorization"] == wanted

    def do_CONNECT(self):
        self.close_connection = True
        if not (self.is_allowed() and self.path.endswith(":443")):
            return self.reply(status=403)
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        splice(self.connection, (address, 443))

    def do_GET(self):
        self.reply(b"from the proxy", 200 if self.is_allowed() else 407)


class Socks(socketserver.StreamRequestHandler):
    def handle(self):
        def sized():
            return self.rfile.read(self.rfile.read(1)[0])

        self.rfile.read(1), sized(), self.wfile.write(b"\5\2"), self.rfile.read(1)
        if (sized().decode(), sized().decode()) != LOGIN:
            return self.wfile.write(b"\1\1")
        self.wfile.write(b"\1\0")
        is_name = self.rfile.read(4)[3] == 3
        host = sized().decode() if is_name else socket.inet_ntoa(self.rfile.read(4))
        port = int.from_bytes(self.rfile.read(2))
        log(proxy="socks", target=f"{host}:{port}")
        self.wfile.write(b"\5\0\0\1" + bytes(6))
        splice(self.connection, (address if is_name else host, port))


class Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        end = query.index(0, 12) + 5
        is_known, is_ipv4 = b"\3org\0" in query.lower(), query[end - 3] == 1
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address)
        counts = struct.pack(">5H", 0x8180 if is_known else 0x8183, 1, is_known and is_ipv4, 0, 0)
        reply = query[:2] + counts + query[12:end] + record * (is_known and is_ipv4)
        server.sendto(reply, self.client_address)


def pour(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sink, socket.SHUT_WR)


def splice(client, target):
    with socket.create_connection(target) as server:
        threading.Thread(target=pour, args=(client, server), daemon=True).start()
        pour(server, client)


class Server(ThreadingHTTPServer):
    allow_reuse_port = True
    request_queue_size = 128
    server_bind = socketserver.TCPServer.server_bind

    def handle_error(self, *_):
        pass

    def secured(self, context):
        self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        return self


def certify():
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
    names = ",".join(f"DNS:{host}" for host in [*HOSTS, BEHIND_PROXY])
    leaf = f"-addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
    for command in [
        f"{new} /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        f"{new} /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key {leaf}",
    ]:
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(f"{folder}/server.pem", f"{folder}/server.key")
    return context


if __name__ == "__main__":
    address, folder = sys.argv[1:]
    Path(folder).mkdir()
    Path(folder, "log").touch()
    tls = certify()
    servers = [
        *(Server((address, port), Api).secured(tls) for port in (443, 8443)),
        *(Server((address, port), Api) for port in (80, HOOK_PORT)),
        Server((address, PROXY_PORT), HttpProxy),
        Server((address, SOCKS_PORT), Socks),
        Server((address, TLS_SOCKS_PORT), Socks).secured(tls),
        socketserver.UDPServer((address, 53), Dns),
    ]
    for server in servers:
        threading.Thread(target=server.serve_forever).start()
    print("ready", flush=True)
