"""Serves the blobs in a folder as a read-only registry on loopback. It runs in a guest."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Registry(BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = Path(self.path.rsplit("/", 1)[1])
        body = file.read_bytes() if file.is_file() else b"{}"
        self.send_response(200 if file.is_file() or self.path == "/v2/" else 404)
        if "/manifests/" in self.path:
            self.send_header("Content-Type", json.loads(body).get("mediaType"))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


ThreadingHTTPServer(("127.0.0.1", 5000), Registry).serve_forever()
