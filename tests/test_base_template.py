import socket

import pytest
from support.guest import python, run, succeeds


@pytest.mark.slow_on_qemu
def test_it_has_what_e2b_users_expect(sandbox):
    done = sandbox.commands.run("sudo whoami", timeout=600)
    assert (done.stdout, done.stderr) == ("root\n", "")
    assert run(sandbox, "python3 -c 'print(1)'; node -e 'console.log(2)'") == "1\n2"
    assert succeeds(sandbox, "git init repo && curl --version && which npm pip make ss pgrep")
    compiled = "echo 'int main(){return 5;}' | cc -xc - && ./a.out; echo $?"
    assert run(sandbox, compiled) == "5"


def test_it_has_the_tools_of_a_days_work_and_git_can_commit(sandbox):
    assert succeeds(sandbox, "which rg jq uv rsync tmux less nano vi && uv venv --offline")
    commit = "git init -q repo && cd repo && touch a && git add a && git commit -qm first"
    done = sandbox.commands.run(f"{commit} && git log --format=%s", timeout=600)
    assert (done.stdout, done.stderr) == ("first\n", "")


def test_pythons_bytecode_is_valid_so_no_clone_compiles_its_own(sandbox):
    python(sandbox, "import asyncio, csv, email.parser, pip, statistics", user="root")
    assert run(sandbox, "find /usr/lib/python3* -name '*.pyc' -mtime -1") == ""


def test_nothing_of_the_build_host_is_in_it(sandbox):
    assert run(sandbox, "cat /etc/resolv.conf") == "nameserver 169.254.0.22"
    assert not succeeds(sandbox, f"grep -w {socket.gethostname()} /etc/hosts /etc/hostname")
    assert not succeeds(sandbox, "ls /host-certificates")
    assert not succeeds(sandbox, "env | grep -iE 'proxy|cert|index|mirror'")
    assert not succeeds(sandbox, "apt-config dump | grep -iE 'proxy|check-valid|check-date'")
    assert not succeeds(sandbox, "grep -riE 'index|cert|proxy|unsafe' /etc/pip.conf /etc/dpkg/*.d")
    # The only sources are the ones that Debian's apt package ships as its example.
    sources = "cat /etc/apt/sources.list /etc/apt/sources.list.d/* 2>/dev/null | md5sum"
    stock = "grep examples/debian.sources /var/lib/dpkg/info/apt.md5sums"
    assert run(sandbox, sources)[:32] == run(sandbox, stock)[:32]
    certificates = "grep -c BEGIN /etc/ssl/certs/ca-certificates.crt"
    assert run(sandbox, certificates) == run(sandbox, "ls /usr/share/ca-certificates/*/* | wc -l")
