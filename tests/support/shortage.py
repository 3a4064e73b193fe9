"""Guests that use up memory and disk, and what the host shows of them."""

from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

from devtools.host import wait_for

from .guest import background
from .internet import ALPHA

MIB = 1 << 20
#: It fills its memory with bytes that don't repeat, and checks them until its input ends. The
#: first block is random, and each of the others is that one at another offset.
FILLER = """
import os, select, sys, zlib
noise = os.urandom(2 << 20)
blocks = [noise[at * 257 :][: 1 << 20] for at in range(int(sys.argv[1]))]
sums = [zlib.adler32(block) for block in blocks]
print("full", flush=True)
while True:
    is_last = select.select([0], [], [], 0)[0]
    assert [zlib.adler32(block) for block in blocks] == sums
    if is_last:
        break
print("right")
"""


def fetch(path):
    """A command that waits as a client of a model does, with one long timeout."""
    reply = f"urlopen('http://{ALPHA}{path}', timeout=600)"
    return f'python -c "from urllib.request import urlopen; print({reply}.read())"'


def wait_until_asleep(daemon, count=1):
    wait_for(f"{count} to sleep", lambda: daemon.metrics()["asleep"] == count, 600)


def counter(daemon, folders, files, names):
    script = f"cat {folders}/{files} | awk '$1 ~ /^({names})$/ {{ n += $2 }} END {{ print n + 0 }}'"
    return int(float(daemon.host.attempt(script).stdout))


def held_mib(daemon, sandbox):
    """The anonymous and shared memory of its slot."""
    folders = daemon.cgroup_folders(daemon.slot_of(sandbox.sandbox_id))
    assert "shmem" in daemon.host.attempt(f"cat {folders}/memory.stat").stdout
    return counter(daemon, folders, "memory.stat", "anon|rss|shmem") / MIB


def oom_kills(daemon, own_cgroup):
    folders = f"{{{own_cgroup},{daemon.cgroup_folders('*')}}}"
    return counter(daemon, folders, "memory.{events,oom_control}", "oom_kill")


def fill_memory(count, mib, **options):
    """Returns the sandboxes and their commands, once each holds its memory and keeps reading it."""

    def fill(_):
        sandbox = Sandbox.create(timeout=3600, **options)
        sandbox.files.write("filler.py", FILLER, request_timeout=0)
        command = background(sandbox, f"python filler.py {mib}", stdin=True, request_timeout=0)
        assert next(iter(command))[0].startswith("full")
        return sandbox, command

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(fill, range(count)))


def finish_filling(filled):
    def finish(sandbox, command):
        sandbox.commands.send_stdin(command.pid, "end\n", request_timeout=0)
        return command.wait().stdout.split()

    with ThreadPoolExecutor(len(filled)) as threads:
        outputs = list(threads.map(finish, *zip(*filled, strict=True)))
    assert outputs == [["full", "right"]] * len(filled)
