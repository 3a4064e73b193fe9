"""The least HTTP that starts a sandbox and runs a command, so that no SDK's time is counted."""

import json
import struct
import time
from http.client import HTTPConnection
from typing import Any


def call(
    connection: HTTPConnection, method: str, path: str, body: bytes = b"", **headers: str
) -> bytes:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, {"content-type": "application/json"} | named)
    reply = connection.getresponse()
    content = reply.read()
    if reply.status >= 300:
        raise RuntimeError(f"{method} {path}: {reply.status} {content!r}")
    return content


def run_command(
    connection: HTTPConnection, command: str, shell: bool = True, **headers: str
) -> None:
    """E2B's SDKs go through a login shell."""
    process = {"cmd": "/bin/bash", "args": ["-l", "-c", command]} if shell else {"cmd": command}
    message = json.dumps({"process": process, "stdin": False}).encode()
    frame = struct.pack(">BI", 0, len(message)) + message
    headers["content_type"] = "application/connect+json"
    reply = call(connection, "POST", "/process.Process/Start", frame, **headers)
    if b'"exitCode":0' not in reply:
        raise RuntimeError(f"`{command}` failed: {reply!r}")


class Session:
    """One sandbox of a daemon on this machine."""

    def __init__(self, port: int, key: str, memory_mib: int | None = None) -> None:
        self.connection = HTTPConnection("127.0.0.1", port)
        self.connection.connect()
        self.key, self.memory_mib = key, memory_mib
        self.created: dict[str, Any] = {}

    def create(self, memory_mib: int | None = None, template: str = "base", **more: object) -> None:
        body = json.dumps(
            {
                "templateID": template,
                "timeout": 86400,
                "memoryMB": memory_mib or self.memory_mib,
                **more,
            }
        ).encode()
        reply = call(self.connection, "POST", "/v2/sandboxes", body, x_api_key=self.key)
        self.created = json.loads(reply)

    def run(self, command: str, shell: bool = True) -> None:
        sandbox, token = self.created["sandboxID"], self.created["envdAccessToken"]
        run_command(self.connection, command, shell, e2b_sandbox_id=sandbox, x_access_token=token)

    def get(self, port: int, path: str = "/") -> bytes:
        sandbox = self.created["sandboxID"]
        return call(
            self.connection, "GET", path, e2b_sandbox_id=sandbox, e2b_sandbox_port=str(port)
        )

    def run_cell(self, code: str) -> None:
        headers = {
            "e2b_sandbox_id": self.created["sandboxID"],
            "e2b_sandbox_port": "49999",
            "x_access_token": self.created["envdAccessToken"],
        }
        body = json.dumps({"code": code}).encode()
        reply = call(self.connection, "POST", "/execute", body, **headers)
        if any(json.loads(line)["type"] == "error" for line in reply.splitlines()):
            raise RuntimeError(f"`{code}` failed: {reply!r}")

    def post(self, route: str, prefix: str = "", /, **body: object) -> bytes:
        path = f"{prefix}/sandboxes/{self.created['sandboxID']}/{route}"
        return call(self.connection, "POST", path, json.dumps(body).encode(), x_api_key=self.key)

    def kill(self) -> None:
        path = f"/sandboxes/{self.created['sandboxID']}"
        call(self.connection, "DELETE", path, x_api_key=self.key)

    def settle(self, standbys: int) -> None:
        """Waits until the daemon has no work of its own under way, and no browser."""
        while True:
            reply = call(self.connection, "GET", "/metrics", x_api_key=self.key)
            lines = reply.decode().splitlines()
            now = dict(line.removeprefix("sandboxd_").rsplit(" ", 1) for line in lines)
            at_rest = sum(int(now[name]) for name in ("ready_slots", "standbys", "sandboxes"))
            if [int(now[it]) for it in ("slots", "standbys", "browsers")] == [at_rest, standbys, 0]:
                return
            time.sleep(0.1)
