"""Short ways to mount volumes and to use them."""

import shlex

import pytest

from devtools.host import wait_for
from sandboxd import Sandbox

from .guest import out

needs_vm = pytest.mark.vm_only("a container can't mount a volume")


def mounting(volume, **options):
    """A sandbox that has this at /v."""
    return Sandbox.create(**{"timeout": 1800, "volumes": {"/v": volume}, **options})


def complaint(box, command, **options):
    done = box.run(command, timeout=1800, **options)
    assert done.exit_code != 0, done.stdout
    return done.stderr


class Python:
    """A Python process in a sandbox, which keeps its open files from one line to the next.

    It talks through files on the sandbox's own disk, so it needs no stream that a pause would end.
    """

    PROGRAM = """
import fcntl, mmap, os, sqlite3, time
while True:
    line = open("/tmp/ask").read()
    try:
        exec(line[:-1] if line.endswith(";") else f"_ = {line}")
        answer = "" if line.endswith(";") else _
    except Exception as error:
        answer = f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}"
    print(answer, file=open("/tmp/answer", "w"))
"""

    def __init__(self, box, is_running=False):
        self.box = box
        if not is_running:
            box.files.write("/tmp/program.py", self.PROGRAM)
            out(box, "cd /tmp; mkfifo ask answer; nohup python3 program.py >log 2>&1 &")

    def __call__(self, line):
        """Returns an expression's value or its error. A statement ends with a semicolon."""
        return out(self.box, f"printf %s {shlex.quote(line)} > /tmp/ask; cat /tmp/answer")

    def do(self, statement):
        error = self(f"{statement};")
        assert not error, error


def wait_for_size(volume, test):
    wait_for("the volume's size to be counted", lambda: test(volume.info().used_bytes))
