"""The verbs for sandboxes, as a shell's user meets them."""

import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios

import pytest
from support.shell import out, sh

from devtools.host import BINARY, free_ports, wait_for

pytestmark = pytest.mark.any_runtime


def listed(flags=""):
    return json.loads(out(f"sandboxd ls --json {flags}"))


@pytest.fixture
def box(daemon):
    return out("sandboxd run -d base")


def test_run_passes_streams_and_exit_codes_through(daemon):
    done = sh("""echo in | B=b sandboxd run --rm -i -e A=a -e B -w /tmp -u root base \
        sh -c 'cat; echo $A $B $PWD $USER "$@"; echo err >&2; exit 7' sh --rm -e '$x'""")
    assert (done.stdout, done.stderr, done.returncode) == (
        "in\na b /tmp root --rm -e $x\n",
        "err\n",
        7,
    )
    assert out("echo 'echo $((6 * 7))' | sandboxd shell") == "42"
    missing = sh("sandboxd run nothing true")
    assert (missing.returncode, "'nothing'" in missing.stderr) == (125, True)
    assert (sh("sandboxd run -d base nothing").returncode, listed("-a")) == (127, [])

    out("sandboxd run -l job=one base -- touch kept")
    (stopped,) = listed("-a -l job=one")
    assert (stopped["state"], listed()) == ("paused", [])
    prefix = stopped["sandboxID"][:6]
    assert "is paused; run `sandboxd resume`" in sh(f"sandboxd exec {prefix} ls").stderr
    assert out(f"sandboxd resume {prefix} > /dev/null; sandboxd exec {prefix} ls") == "kept"


def test_exec_in_pipes(box, tmp_path):
    (tmp_path / "in").write_bytes(os.urandom(3 << 20))
    out(f"sandboxd exec -i {box} cat < in | cmp - in", cwd=tmp_path)
    commands = ["missing", "/etc/passwd", "sh -c 'kill -9 $$'", "yes | head -1", "cat"]
    codes = [sh(f"sandboxd exec {box} {command}").returncode for command in commands]
    assert codes == [127, 126, 137, 141, 0]
    assert out(f"(yes || true) | sandboxd exec -i {box} sh -c 'head -1; ! pgrep -x yes'") == "y"


@pytest.mark.parametrize("name", ["INT", "TERM", "USR1"])
def test_a_signal_reaches_the_command(box, name):
    script = f"trap 'echo got; exit 9' {name}; echo up; while :; do sleep 0.1; done"
    with subprocess.Popen([BINARY, "exec", box, "sh", "-c", script], stdout=subprocess.PIPE) as cli:
        assert cli.stdout.readline() == b"up\n"
        cli.send_signal(signal.Signals[f"SIG{name}"])
        assert (cli.stdout.read(), cli.wait()) == (b"got\n", 9)


def test_a_shell_on_a_terminal(box):
    ours, theirs = pty.openpty()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def answer(keys, wanted):
        os.write(ours, keys)
        seen = b""
        while wanted not in seen:
            seen += os.read(ours, 4096)

    resize(33, 99)
    before = termios.tcgetattr(theirs)
    command = ["setsid", "--ctty", BINARY, "shell", box]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as cli:
        answer(b"", b"$ ")
        answer(b"stty size\r", b"33 99")
        # Bash forgets a Ctrl-C that comes as its child ends, so the last one here never does.
        loop = b"until stty size | grep -q '20 70'; do sleep 0.1; done"
        answer(b"echo $((1 + 1))nd; " + loop + b"; stty size | cat - /dev/tty\r", b"2nd")
        resize(20, 70)
        answer(b"", b"20 70")
        answer(b"\x03", b"$ ")
        os.write(ours, b"exit 5\r")
    assert (cli.returncode, termios.tcgetattr(theirs)) == (5, before)
    os.close(ours)
    os.close(theirs)


def test_cp_follows_dockers_rules(box, tmp_path):
    listing = out(
        f"""mkdir -p src/empty; echo one > 'src/a b'; chmod 750 'src/a b'; ln -s /etc/hosts src/link
        sandboxd cp src {box}:new; sandboxd cp src {box}:new; sandboxd cp 'src/a b' {box}:new/c
        sandboxd cp src/. {box}:new/empty; echo piped | sandboxd cp - {box}:new/d
        sandboxd cp {box}:new back; sandboxd cp {box}:new/d back/src; sandboxd cp {box}:new/src/. .
        sandboxd cp {box}:new/d -; find 'a b' back -type f -printf '%p %m\\n' | sort
        readlink link""",
        cwd=tmp_path,
    )
    assert listing.splitlines() == [
        "piped",
        *(f"{name} 750" for name in ("a b", "back/a b", "back/c")),
        "back/d 644",
        "back/empty/a b 750",
        "back/src/a b 750",
        "back/src/d 644",
        "/etc/hosts",
    ]
    assert "does not exist" in sh(f"sandboxd cp {box}:missing .", cwd=tmp_path).stderr

    hostile = (
        "#!/bin/sh\ncd /tmp; ln -sf .. up; echo > x; /usr/bin/tar -c up --transform s,x,up/x, x"
    )
    out(
        f'echo "$TAR" | sandboxd exec -i {box} install /dev/stdin /usr/local/bin/tar',
        env={"TAR": hostile},
    )
    assert "outside" in sh(f"sandboxd cp {box}:new trap", cwd=tmp_path).stderr
    assert not (tmp_path / "x").exists()


def test_fork_snapshot_top_logs_and_rm(daemon):
    box = out(r"""sandboxd run -d -l $'note=\e[2Jx' base sh -c 'echo first; sleep 999'""")
    wait_for("its output", lambda: out(f"sandboxd logs {box}") == "first")
    children = json.loads(out(f"sandboxd fork -n 2 --json {box}"))
    assert out(f"sandboxd snapshot {box} saved") == "saved:default"
    assert out("sandboxd template ls").split()[-5:] == ["saved", "snapshot", "-", "-", "default"]
    assert out("sandboxd run --rm saved pgrep -c sleep") == "1"
    assert out(f"sandboxd stop {children[0]} {children[0]}").split() == [children[0]] * 2
    table = out("sandboxd ls -a")
    assert (len(table.splitlines()), r"note=\u{1b}[2Jx" in table) == (4, True)
    busy = {it["sandboxID"]: it for it in json.loads(out("sandboxd top --json"))}
    assert (set(busy), busy[children[1]]["parentID"]) == ({box, children[1]}, box)
    assert "2 running" in out("sandboxd top")

    follow = [BINARY, "logs", "-f", box]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as logs:
        assert logs.stdout.readline() == b"first\n"
        out(f"sandboxd exec -d -u root {box} echo second")
        assert logs.stdout.readline() == b"second\n"
        removed = sh("sandboxd rm gone $(sandboxd ls -aq)")
        events = logs.stderr.read().decode()
    assert (removed.returncode, len(removed.stdout.split()), listed("-a")) == (1, 3, [])
    assert (events.count("sandbox started"), "it was killed" in events, logs.returncode) == (
        1,
        True,
        0,
    )
    out(f"sandboxd rm -f {box}")


def test_each_mistake_gets_one_sentence_with_the_fix(daemon, tmp_path):
    (tmp_path / "config.toml").write_text("[limits]\nsandboxs = 1\n")
    expired = out("sandboxd run -d --rm --timeout 1 base")
    wait_for("its timeout", lambda: not listed())
    for script, words in {
        f"SANDBOXD_URL=http://127.0.0.1:{free_ports(1)[0]} sandboxd ls": "sandboxd serve",
        "SANDBOXD_API_KEY=e2b_00 sandboxd ls": "sandboxd env",
        "SANDBOXD_API_KEY=e2b_… sandboxd ls": "characters that no key has",
        f"SANDBOXD_URL=https://127.0.0.1:{daemon.port} sandboxd ls": "sandboxd env --https",
        "SANDBOXD_API_KEY= sandboxd ls": "SANDBOXD_API_KEY is not",
        f"sandboxd exec {expired} true": "its timeout passed; give the next one a longer timeout",
        "sandboxd serve --config config.toml": "line 2, below [limits]: unknown field `sandboxs`",
        "iconv -t UTF-16 config.toml | sandboxd serve --config /dev/stdin": "save it as UTF-8",
    }.items():
        (sentence,) = sh(script, cwd=tmp_path).stderr.splitlines()
        assert words in sentence


def test_a_size_may_be_written_as_for_docker(daemon):
    assert json.loads(out("sandboxd run -d --json -m 512M base"))["memoryMB"] == 512
    assert "limits.max_memory_mib" in sh("sandboxd run -m 4000g base").stderr
    assert "such as 512m or 2g" in sh("sandboxd run -m 1.5x base").stderr


def test_completions():
    script = 'eval "$(sandboxd completions bash)"; COMP_WORDS=(sandboxd sn) COMP_CWORD=1'
    assert out(f'{script}; _sandboxd sandboxd sn sandboxd; echo "$COMPREPLY"') == "snapshot"


def test_labels_snapshots_links_and_a_paused_sandboxs_files(box, tmp_path):
    out(f"sandboxd label {box} a=1 b=2 && sandboxd label {box[:8]} a-")
    child = out(f"sandboxd fork {box} -l c=3 -e V=v")
    assert [it["metadata"] for it in listed()] == [{"b": "2", "c": "3"}, {"b": "2"}]
    out(f"sandboxd exec {child} sh -c 'mkdir out; echo $V > out/a' && sandboxd pause {child}")
    assert out(f"sandboxd cp {child}:out {tmp_path} && cat {tmp_path}/out/a") == "v"

    out(f"sandboxd snapshot {box} saved -l step=1 --expires 7d")
    head, row = (line.split("  ") for line in out("sandboxd snapshots -l step=1").splitlines())
    cells = dict(zip(*([it.strip() for it in line if it] for line in (head, row)), strict=True))
    assert (cells["EXPIRES"], cells["SANDBOX"], cells["METADATA"]) == ("in 6d", box, "b=2,step=1")
    assert out(f"sandboxd url {box} 8000").startswith(f"http://8000-{box}.")
    private = out("sandboxd run -d --private base")
    assert "/?" in out(f"sandboxd url {private} 8000")
    assert "such as 30m" in sh(f"sandboxd url {box} 8000 --expires soon").stderr
