"""Runs scripts that use our command, as a shell's user would."""

import os
import subprocess

from devtools.host import BINARY


def sh(script, **options):
    env = {**os.environ, "PATH": f"{BINARY.parent}:{os.environ['PATH']}", **options.pop("env", {})}
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, env=env, input="", capture_output=True, text=True, **options)


def out(script, **options):
    done = sh(script, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
