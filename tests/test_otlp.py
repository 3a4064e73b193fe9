"""Traces and logs for an OpenTelemetry collector."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.guest import out

from sandboxd import Sandbox

pytestmark = pytest.mark.any_runtime
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def fields(message):
    """Reads protobuf's wire format, as a list of values for each field's number."""
    found, rest = {}, iter(message)

    def number():
        byte = next(rest)
        return byte & 127 | (number() << 7 if byte > 127 else 0)

    while True:
        try:
            tag = number()
        except StopIteration:
            return found
        length = {1: 8, 5: 4}.get(tag & 7) or number()
        value = bytes(next(rest) for _ in range(length)) if tag & 7 else length
        found.setdefault(tag >> 3, []).append(value)


def records(bodies):
    """Both kinds of request nest theirs alike: by resource, and then by scope."""
    for number in 1, 2, 2:
        bodies = [inner for body in bodies for inner in fields(body).get(number, [])]
    return bodies


def test_a_callers_trace_is_continued_and_events_come_without_commands(new_daemon, host):
    if host.is_lab:
        pytest.skip("the lab host can't reach this machine")
    received = {"/v1/traces": [], "/v1/logs": []}

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.headers["Authorization"] == "Bearer ours":
                received[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}/"
        daemon = new_daemon(
            {"otlp.endpoint": endpoint, "otlp.headers": {"Authorization": "Bearer ours"}}
        )
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        created = daemon.api.post("/v2/sandboxes", json={"templateID": "base"}, headers=headers)
        box = Sandbox.get(created.json()["sandboxID"])
        out(box, "echo hunter2")
        box.kill()
        daemon.stop()
        server.shutdown()

    spans = {fields(it)[5][0].decode(): it for it in records(received["/v1/traces"])}
    create = fields(spans["POST /v2/sandboxes"])
    assert [create[1][0].hex(), create[4][0].hex()] == [TRACE, PARENT]
    assert box.id.encode() in spans["POST /process.Process/Start"]
    assert b"default" in spans["DELETE /sandboxes/{id}"]
    logs = records(received["/v1/logs"])
    (started,) = [it for it in logs if b"sandbox.lifecycle.created" in it]
    assert fields(started)[9][0].hex() == TRACE
    assert any(b"sandbox.command.exited" in it for it in logs)
    assert b"hunter2" not in b"".join([*logs, *spans.values()])
