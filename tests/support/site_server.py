"""A site for browsers, on a guest's loopback. Its pages are whatever their URLs say."""

import socket
import socketserver
import time
from urllib.parse import parse_qsl, urlsplit


class Site(socketserver.StreamRequestHandler):
    def handle(self):
        if not (request := self.rfile.readline().decode()):
            return
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        target = request.split()[1]
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        time.sleep(float(query.pop("delay", 0)))
        body = {
            "/who": f"{socket.gethostname()} {self.client_address[0]}",
            "/cookie": headers.get("cookie", ""),
            "/target": target,
        }.get(path, query.pop("body", "")) * int(query.pop("times", 1))
        fields = {"Content-Type": "text/html", "Content-Length": len(body.encode()), **query}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"HTTP/1.0 200 OK\r\n{head}\r\n{body}".encode())


socketserver.ThreadingTCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer.handle_error = lambda *_: None
with socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Site) as server:
    print("ready", flush=True)
    server.serve_forever()
