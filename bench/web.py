"""The server behind the benchmarks' sites. It needs only the standard library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

#: From a range that is reserved for documentation.
ADDRESS = "198.51.100.1"
SITE = f"http://{ADDRESS}"


@dataclass
class Request:
    path: str
    headers: Mapping[str, str]
    body: bytes


@dataclass
class Reply:
    kind: str
    text: str
    status: int = 200
    #: Whether a browser may keep it.
    lasts: bool = False


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_: object) -> None:
        """A browser that is killed resets its connections."""


def serve(respond: Callable[[Request], Reply]) -> None:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = 1 << 16

        def do_GET(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))
            reply = respond(Request(self.path, headers, body))
            content = reply.text.encode()
            self.send_response_only(reply.status)
            self.send_header("Content-Type", reply.kind)
            self.send_header("Content-Length", str(len(content)))
            if reply.lasts:
                self.send_header("Cache-Control", "max-age=3600")
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

    with Server((ADDRESS, 80), Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
