"""A server on loopback that has one file, behind a redirect as a release's download is."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        status = {"latest": 302, "file": 200}.get(self.path.rsplit("/", 1)[1], 404)
        body = self.server.content if status == 200 else b""
        self.send_response(status)
        self.send_header("Location", "/file")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mirror(content):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.paths = content, []
        server.url = f"http://127.0.0.1:{server.server_port}/latest"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
