"""The `sandboxd` that has no daemon in it, as a laptop would build it."""

import os
import subprocess

from devtools.host import CHECKOUT, DEV_CACHE


def test_it_runs_a_command_on_a_server(daemon):
    # Its binary has the same name as the daemon's, so it gets a folder of its own.
    target = DEV_CACHE / "client-target"
    build = ["cargo", "build", "--locked", "--package=sandboxd-cli", f"--target-dir={target}"]
    subprocess.run(build, cwd=os.environ.get("SANDBOXD_SOURCES", CHECKOUT), check=True)

    def client(words, env):
        command = [target / "debug/sandboxd", *words.split()]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    assert client("run --rm base expr 6 * 7", daemon.env).stdout == "42\n"
    assert "base" in client("template ls", daemon.env).stdout
    assert "set SANDBOXD_URL and SANDBOXD_API_KEY" in client("ls", {}).stderr
    assert "unrecognized subcommand" in client("serve", daemon.env).stderr
