"""`sandboxd ssh`, `ssh-config` and `port-forward`, with OpenSSH's own clients."""

import contextlib
import os
import socket
import subprocess

import pytest
from e2b import Sandbox
from support.builds import cli, context
from support.guest import TIMEOUT, background, run, succeeds, wait_until
from support.images import Image, busybox
from support.quotas import operate, remove_key
from support.shell import out, sh

from devtools.host import BINARY, free_ports

#: It listens only on loopback, speaks first, and answers once its client has said all.
SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        client.sendall(b"hello ")
        client.sendall(client.makefile("rb").read().upper())
"""


def start_server(sandbox):
    sandbox.files.write("server.py", SERVER)
    background(sandbox, "python3 server.py")
    wait_until(sandbox, "ss -ltn | grep :7000")


def talk(port, text):
    with socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT) as client:
        reply = client.makefile("rb")
        greeting = reply.read(6)
        client.sendall(text)
        client.shutdown(socket.SHUT_WR)
        return greeting + reply.read()


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def config(daemon, tmp_path):
    """A file of ssh's settings, at an awkward path, which `ssh-config` has added to."""
    folder = tmp_path / "it's 100% mine"
    folder.mkdir()
    (folder / "real").write_bytes(b"Host *\r\n    ForwardAgent yes\r\n    User me\r\n")
    (folder / "config").symlink_to("real")
    for _ in range(2):
        out('sandboxd ssh-config -F "$F"', env={"F": str(folder / "config")})
    return folder / "config"


def test_it_logs_in_with_the_sandboxs_variables_and_wakes_it(daemon):
    sandbox = Sandbox.create(timeout=1800, envs={"NOTE": "it's\n$here"})
    name = sandbox.sandbox_id
    sandbox.pause()
    done = sh(f"""echo in | sandboxd ssh {name[:8]} 'cat; echo $USER $PWD "$NOTE"; exit 7'""")
    assert (done.stdout, done.stderr) == ("in\nuser /home/user it's\n$here\n", "")
    assert done.returncode == 7

    leave = "nohup sleep 999 >/dev/null 2>&1 &"
    assert out(f"sandboxd ssh root@{name} -tt 'tty; id -u; {leave} sleep 1'").split() == [
        "/dev/pts/0",
        "0",
    ]
    wait_until(sandbox, "! pgrep -f '[b]in/sshd' && [ -z \"$(ls /dev/shm)\" ]")
    assert succeeds(sandbox, "pgrep -x sleep")
    assert "no such account" in sh(f"sandboxd ssh missing@{name} true").stderr


@pytest.mark.slow_on_qemu
def test_the_stock_tools_reach_it_with_no_variables(daemon, sandbox, config, tmp_path):
    assert config.is_symlink()
    assert config.read_bytes().count(b"Include") == 1
    assert config.read_bytes().endswith(b"\n\nHost *\r\n    ForwardAgent yes\r\n    User me\r\n")
    assert (config.parent / "sandboxd/credentials.json").stat().st_mode & 0o077 == 0
    host, data = f"{sandbox.sandbox_id}.sandboxd", os.urandom(5 << 20)
    (tmp_path / "data").write_bytes(data)
    env = {"F": str(config), "H": host, "SANDBOXD_URL": "", "SANDBOXD_API_KEY": ""}
    script = """
        printf '#!/bin/sh\\nexec ssh -F "$F" "$@"' > ssh; chmod +x ssh
        ./ssh -G $H | grep ^forwardagent
        scp -F "$F" data $H:copy
        echo 'get copy by-sftp' | sftp -F "$F" -b - $H > /dev/null
        rsync -e ./ssh $H:copy by-rsync
        ./ssh $H 'git init -q repo && git -C repo commit -q --allow-empty -m inside'
        GIT_SSH=$PWD/ssh git clone -q $H:repo && git -C repo log --format=%s
    """
    assert out(script, env=env, cwd=tmp_path).splitlines() == ["forwardagent no", "inside"]
    assert [(tmp_path / name).read_bytes() == data for name in ("by-sftp", "by-rsync")] == [
        True
    ] * 2

    start_server(sandbox)
    (port,) = free_ports(1)
    forwards = ["-L", f"{port}:localhost:7000", "-R", f"7001:127.0.0.1:{daemon.nodes[0].port}"]
    with running("ssh", "-F", config, *forwards, host, "echo up; sleep 999") as ssh:
        assert ssh.stdout.readline() == "up\n"
        assert talk(port, b"there") == b"hello THERE"
        assert run(sandbox, "curl -s localhost:7001/health") == "Health check successful"


@pytest.mark.slow_on_qemu
def test_it_works_in_an_image_that_has_only_busybox(daemon, config):
    files = {"Dockerfile": "FROM oci-archive:image\n", "image": Image([busybox()]).oci_archive()}
    done = cli(daemon, f"build tiny {context(daemon, files)} --memory 256")
    assert done.returncode == 0, done.stderr
    sandbox = Sandbox.create("tiny", timeout=1800)
    env = {"F": str(config), "H": f"{sandbox.sandbox_id}.sandboxd"}
    assert out('ssh -F "$F" root@$H id -u; ssh -F "$F" $H whoami', env=env) == "0\nuser"
    out('scp -F "$F" /etc/os-release $H:', env=env)
    assert succeeds(sandbox, "grep ^ID= os-release")


def test_port_forward_passes_plain_tcp_until_its_key_is_removed(daemon, sandbox):
    start_server(sandbox)
    sandbox.pause()
    key = operate(daemon, "key create").strip()
    command = [BINARY, "port-forward", sandbox.sandbox_id[:8], "0:7000", "0:7001", "0:49982"]
    env = os.environ | {"SANDBOXD_API_KEY": key}
    with running(*command, env=env, stderr=subprocess.PIPE) as forward:
        port, *closed = (int(forward.stdout.readline().split()[0].split(":")[1]) for _ in range(3))
        assert talk(port, b"x" * 3_000_000) == b"hello " + b"X" * 3_000_000
        for other, inside in zip(closed, (7001, 49982), strict=True):
            with socket.create_connection(("127.0.0.1", other), timeout=TIMEOUT) as client:
                assert client.recv(1) == b""
            assert f"port {inside} of sandbox" in forward.stderr.readline()

        with socket.create_connection(("127.0.0.1", port), timeout=TIMEOUT) as client:
            reply = client.makefile("rb")
            assert reply.read(6) == b"hello "
            remove_key(daemon, key)
            assert reply.read() == b""


def test_another_team_and_a_plain_request_are_refused(daemon, sandbox):
    path = f"/sandboxd/v1/sandboxes/{sandbox.sandbox_id}"
    key = operate(daemon, "key create --team outsider").strip()
    theirs = {"X-API-Key": key, "Connection": "upgrade", "Upgrade": "tcp"}
    assert daemon.api.get(f"{path}/tunnel?port=49983", headers=theirs).status_code == 404
    assert daemon.api.post(f"{path}/ssh-server", headers={"X-API-Key": key}).status_code == 404
    assert "Upgrade: tcp" in daemon.api.get(f"{path}/tunnel?port=49983").json()["message"]
    assert "not --team" in sh("sandboxd ssh-config -F /dev/null/config --team outsider").stderr
    assert "from 1 to 65535" in sh(f"sandboxd port-forward {sandbox.sandbox_id} 80:0").stderr
