"""Starts `guest_server.py` in a sandbox of E2B's client."""

from pathlib import Path

from .guest import background

SERVER = Path(__file__).with_name("guest_server.py").read_text()
EVERYWHERE, LOOPBACK, LOOPBACK_6 = 8000, 8001, 8002


def serve(sandbox):
    sandbox.files.write("server.py", SERVER)
    addresses = f"0.0.0.0:{EVERYWHERE} 127.0.0.1:{LOOPBACK} ::1:{LOOPBACK_6}"
    next(iter(background(sandbox, f"python server.py {addresses}")))
    return sandbox
