"""A process, a terminal, an unsynced file and a listening port, which must all live on."""

import copy
from pathlib import Path

from e2b import PtySize

from devtools.host import wait_for

from .guest import background, visit, wait_until


class Witness:
    def __init__(self, daemon, sandbox):
        self.daemon, self.sandbox = daemon, sandbox
        sandbox.files.write("server.py", Path(__file__).with_name("witness_server.py").read_text())
        background(sandbox, "exec python -S server.py").disconnect()
        self.digest = wait_for("the witness", self.ask, 600)[1]
        self.terminal = None

    def ask(self):
        reply = visit(self.daemon, self.sandbox, 8000)
        return reply.text.split() if reply.is_success else None

    def check(self):
        """Its memory and its file are as the last check left them. It then changes both."""
        before, after = self.ask()
        assert before == self.digest
        self.digest = after

    def copy(self, sandbox=None):
        """For a clone of the sandbox as it is now."""
        other = copy.copy(self)
        other.sandbox = sandbox or self.sandbox
        return other

    def open_terminal(self):
        terminal = self.sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0)
        self.terminal = terminal.pid
        self.sandbox.pty.send_stdin(terminal.pid, b"kept=42; touch ready\n")
        wait_until(self.sandbox, "test -e ready")
        terminal.disconnect()

    def check_terminal(self):
        terminal = self.sandbox.pty.connect(self.terminal, timeout=0)
        self.sandbox.pty.send_stdin(self.terminal, b"echo is-$kept; exit\n")
        output = []
        terminal.wait(on_pty=output.append)
        assert b"is-42" in b"".join(output)
