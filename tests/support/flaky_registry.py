"""A door to a registry that notes each request, and fails when it is told to."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        door, kind = self.server, self.path.split("/")[-2]
        door.requests.append((self.command, kind, self.headers["Range"]))
        names = [name for name in ("Accept", "Range") if name in self.headers]
        reply = door.registry.http.request(
            self.command, self.path, headers={name: self.headers[name] for name in names}
        )
        is_layer = len(reply.content) > 100_000
        fault = door.faults.pop(0) if is_layer and door.faults else None
        if isinstance(fault, threading.Event):
            fault.wait()
        status, headers = fault if isinstance(fault, tuple) else (reply.status_code, reply.headers)
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if not isinstance(fault, tuple):
            self.wfile.write(reply.content[:fault] if isinstance(fault, int) else reply.content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class FlakyRegistry(ThreadingHTTPServer):
    """Each of `faults` applies to one request for a large layer. It is a status with headers, a
    number of bytes after which to hang up, or an event to wait for."""

    def __init__(self, registry, host):
        super().__init__(("127.0.0.1", 0), Handler)
        self.registry, self.requests, self.faults = registry, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        host.share_port(self.server_port)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
