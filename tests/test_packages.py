"""What users install works with no checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from devtools.host import BINARY, CHECKOUT

pytestmark = pytest.mark.any_runtime

JOB = """
import importlib.util, sandboxd
assert "site-packages" in sandboxd.__file__ and not importlib.util.find_spec("e2b")
with sandboxd.Sandbox.create() as sandbox:
    print(sandbox.run("echo $((6 * 7))").stdout)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_sdk_runs_from_its_wheel(daemon, tmp_path):
    source = shutil.copytree(CHECKOUT / "sdk-python", tmp_path / "source")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.name.split("-")[1] == run(BINARY, "--version").split()[1]
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(
        sys.executable,
        "-Im",
        "pip",
        "--python",
        python,
        "install",
        "--quiet",
        "--no-compile",
        wheel,
    )
    assert run(python, "-Ic", JOB, cwd=tmp_path).strip() == "42"
    for extra in ("langchain", "deepagents"):
        bare = subprocess.run([python, "-Ic", f"import sandboxd.{extra}"], stderr=subprocess.PIPE)
        assert bare.stderr.decode().endswith(f"as `sandboxd[{extra}]`\n")
    shipped = {it.name for it in tmp_path.glob("env/lib/*/site-packages/sandboxd/**/*")}
    assert {"py.typed", "tools.json"} <= shipped


def test_the_client_alone_needs_no_crate_of_the_daemons_or_of_linux():
    tree = [
        "cargo",
        "tree",
        "--locked",
        "--package=sandboxd-cli",
        "--edges=normal",
        "--prefix=none",
    ]
    lines = run(*tree, "--target=aarch64-apple-darwin", cwd=CHECKOUT).splitlines()
    own = {line.split()[0] for line in lines if str(CHECKOUT) in line}
    assert own == {"sandboxd-cli", "sandboxd-client", "sandboxd-api", "guest-protocol"}
    linux = re.compile("linux|kvm|netlink|landlock|seccomp|fuser|procfs")
    assert [name for name, *_ in map(str.split, lines) if linux.search(name)] == []


def test_the_deb_serves_with_its_own_config(new_daemon, tmp_path, monkeypatch):
    daemon = new_daemon(start=False)
    if daemon.host.is_lab:
        pytest.skip("the lab host can't see this machine's files")
    deb = run(CHECKOUT / "packaging/deb.sh", BINARY, tmp_path).strip()
    run("dpkg-deb", "--extract", deb, root := tmp_path / "root")
    needed = re.findall(
        r'^    \(".+", "(.+)"\),', (CHECKOUT / "pmem-base/src/tool.rs").read_text(), re.M
    )
    # Debian always has coreutils and tar.
    assert {"libc6", "nftables", *needed} - {"coreutils", "tar"} <= set(
        re.split("[ ,\n]", run("dpkg-deb", "-f", deb, "Depends"))
    )
    links = [
        page.parent / link
        for page in root.glob("usr/share/doc/**/*.md")
        for link in re.findall(r"]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
    notices = (CHECKOUT / "sandboxd/server/dashboard/licenses.txt").read_text()
    assert notices in (root / "usr/share/doc/sandboxd/copyright").read_text()
    unit = (root / "lib/systemd/system/sandboxd.service").read_text()
    binary, config = re.search(r"ExecStart=/(\S+) serve --config /(\S+)", unit).groups()

    edited = (root / config).read_text().replace("#standbys = 2", "standbys = 0")
    (root / config).write_text(edited.replace("#deny = []", 'deny = ["0.0.0.0/0"]'))
    monkeypatch.setattr(daemon.host, "binary", root / binary)
    monkeypatch.setattr(daemon, "config_file", lambda: str(root / config))
    monkeypatch.chdir(tmp_path)
    daemon.start()
    assert run(root / binary, "run", "--rm", "base", "echo", "hi", env=daemon.env) == "hi\n"
    assert "<title>sandboxd" in daemon.api.get("/", follow_redirects=True).text
    assert daemon.api.get("/dashboard/licenses.txt").text == notices
