import subprocess
import sys

import pytest
from support.clients import from_pypi

pytestmark = pytest.mark.any_runtime

SCRIPT = """
from importlib.metadata import version
from e2b import Sandbox

sandbox = Sandbox.create()
sandbox.files.write("note", "hello")
again = Sandbox.connect(sandbox.sandbox_id)
print(version("e2b"), again.commands.run("cat note").stdout, len(Sandbox.list().next_items()))
print(sandbox.kill(), sandbox.is_running())
"""


@pytest.mark.parametrize("version", ["2.31.0", "2.45.1"])
def test_create_run_and_kill(daemon, version):
    env = daemon.env | {"PYTHONPATH": str(from_pypi("e2b", version))}
    done = subprocess.run([sys.executable, "-Sc", SCRIPT], env=env, capture_output=True, text=True)
    assert done.stdout == f"{version} hello 1\nTrue False\n", done.stderr
