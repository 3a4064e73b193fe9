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
    env = daemon.env | {"PYTHONPATH": str(from_pypi(f"e2b=={version}"))}
    done = subprocess.run([sys.executable, "-Sc", SCRIPT], env=env, capture_output=True, text=True)
    assert done.stdout == f"{version} hello 1\nTrue False\n", done.stderr


def test_the_interpreters_client_that_openai_agents_pins_runs_a_cell(daemon):
    """It reaches the kernel by HTTPS, whatever E2B_SANDBOX_URL says."""
    if daemon.host.is_lab:
        pytest.skip("the files that `sandboxd env` names are on the lab host")
    daemon.prepare("code-interpreter-v1")
    path = {"PYTHONPATH": str(from_pypi("e2b-code-interpreter==2.8.1", "e2b==2.31.0"))}
    script = "import e2b_code_interpreter as it; print(it.Sandbox.create().run_code('6 * 7').text)"
    env = daemon.env | daemon.nodes[0].trust | path
    done = subprocess.run([sys.executable, "-Sc", script], env=env, capture_output=True, text=True)
    assert done.stdout == "42\n", done.stderr
