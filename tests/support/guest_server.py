"""Runs in a guest: an HTTP and WebSocket server on each `address:port` that it is given."""

import base64
import hashlib
import json
import os
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/socket":
            return self.echo_frames()
        if self.path == "/script":
            return self.reply(b"void 0")
        if self.path == "/once":
            return self.answer_once()
        if self.path == "/events":
            return self.send_events()
        self.reply(json.dumps({"path": self.path, "headers": dict(self.headers)}).encode())

    def do_POST(self):
        if self.path == "/refuse":
            return self.refuse_unread()
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Set-Cookie", "session=from-the-guest")
        self.send_header("Content-Security-Policy", "default-src *")
        self.end_headers()
        self.wfile.write(body)

    def refuse_unread(self):
        """Hangs up without notice, and only once the next request could be on its way."""
        self.send_response(403)
        self.send_header("Content-Length", "0")
        self.end_headers()
        time.sleep(3)
        self.close_connection = True

    def answer_once(self):
        """Closes the connection, as if for idleness, just as the next request arrives on it."""
        self.reply(b"once")
        self.rfile.readline()
        self.close_connection = True

    def send_events(self):
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"first\n")
        while not os.path.exists("go"):
            time.sleep(0.1)
        self.wfile.write(b"second\n")

    def echo_frames(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        self.send_header("Sec-WebSocket-Accept", accept.decode())
        self.end_headers()
        # Frames of under 126 bytes, which is all that the tests send.
        while head := self.rfile.read(6):
            length, mask = head[1] & 0x7F, head[2:]
            payload = bytes(b ^ mask[i % 4] for i, b in enumerate(self.rfile.read(length)))
            self.wfile.write(bytes([head[0], length]) + payload)


class Server(ThreadingHTTPServer):
    def __init__(self, address, port):
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, int(port)), Handler)


for argument in sys.argv[1:]:
    threading.Thread(target=Server(*argument.rsplit(":", 1)).serve_forever).start()
print("listening", flush=True)
