"""Runs `api_server.py`, and reads what has reached it."""

import contextlib
import json
import secrets
from pathlib import Path

from devtools.host import Process

from . import api_server


class StandIn:
    def __init__(self, host):
        self.host, self.folder = host, host.new_path("api")
        #: Goes before the command line of a daemon that is to trust it.
        self.trust = f"env SSL_CERT_FILE={self.folder}/ca.pem SSL_CERT_DIR=/etc/ssl/certs"

    @contextlib.contextmanager
    def running(self, enter, address):
        self.enter, self.address = enter, address
        self.host.write(script := f"{self.folder}.py", Path(api_server.__file__).read_text())
        process = Process(self.host, f"{enter} python3 {script} {address} {self.folder}")
        try:
            assert process.read_line().strip() == "ready"
            yield self
        finally:
            process.end()

    def take(self):
        """What has come since the last look."""
        lines = self.host.run(f"cd {self.folder} && touch log && mv log taken && cat taken")
        return [json.loads(line) for line in lines.splitlines()]

    def tokens(self):
        """The host and the Authorization header of each of those requests."""
        requests = [it["headers"] for it in self.take() if "headers" in it]
        return [(it["host"], it.get("authorization")) for it in requests]


def new_token():
    return f"tok_{secrets.token_hex(16)}"
