"""Cloud Hypervisor is fetched where none is on PATH. A stand-in on loopback serves it."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from support.mirror import mirror

from devtools.host import BINARY, free_ports, images

pytestmark = pytest.mark.any_runtime
PROGRAM = b"#!/bin/sh\necho cloud-hypervisor v53.0\n"
DIGEST = hashlib.sha256(PROGRAM).hexdigest()


@pytest.fixture
def prepare(host, tmp_path):
    if host.is_lab:
        pytest.skip("it runs on this machine")
    cache = host.new_path("cache")
    cache.mkdir()
    subprocess.run(["cp", "-al", *images().entries, cache], check=True)

    def run(url, sha256=DIGEST, **env):
        (config := tmp_path / "config").write_text(
            f'[cloud_hypervisor]\nurl = "{url}"\nsha256 = "{sha256}"\n'
        )
        flags = ["--runtime=cloud-hypervisor", f"--cache-dir={cache}", f"--config={config}"]
        env = {"PATH": "/usr/bin", **env}
        return subprocess.run([BINARY, "prepare", *flags], env=env, capture_output=True, text=True)

    return run


def program(done):
    assert done.returncode == 0, done.stderr
    return Path(json.loads(done.stdout)["vmm_command"][-1]).read_bytes()


def test_it_is_fetched_once_and_only_under_its_digest(prepare):
    with mirror(PROGRAM) as server:
        wrong = prepare(server.url, sha256="0" * 64)
        assert (wrong.returncode, f"its SHA-256 is {DIGEST}" in wrong.stderr) == (1, True)
        assert "404 Not Found" in prepare(f"{server.url}/missing").stderr
        assert program(prepare(server.url, sha256=DIGEST.upper())) == PROGRAM
    assert program(prepare(server.url)) == PROGRAM


def test_it_comes_through_the_operators_proxy(prepare):
    (closed,) = free_ports(1)
    with mirror(PROGRAM) as proxy:
        url = f"http://127.0.0.1:{closed}/latest"
        assert program(prepare(url, http_proxy=f"http://127.0.0.1:{proxy.server_port}")) == PROGRAM
        assert proxy.paths[0] == url


def test_one_on_path_wins_unless_it_is_too_old(prepare, tmp_path):
    own = tmp_path / "cloud-hypervisor"
    with mirror(PROGRAM) as server:
        for version, wins in [(b"v54.1", True), (b"v41.0", False)]:
            own.write_bytes(PROGRAM.replace(b"v53.0", version))
            own.chmod(0o755)
            chosen = program(prepare(server.url, PATH=f"{tmp_path}{os.pathsep}/usr/bin"))
            assert (version in chosen, not server.paths) == (wins, wins)


def test_with_no_network_it_says_how_to_supply_the_file(prepare):
    (closed,) = free_ports(1)
    done = prepare(f"http://user:hunter2@127.0.0.1:{closed}/file?token=hunter2")
    assert done.returncode == 1
    for words in ("could not be fetched", "Connection refused", "/usr/local/bin/cloud-hypervisor"):
        assert words in done.stderr
    assert "hunter2" not in done.stderr
