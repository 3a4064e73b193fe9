"""Short ways to use a sandbox, some of them below the SDK."""

import json
import shlex
import struct

import httpx

from devtools.host import wait_for

# Tests never race a clock, so commands get all the time that an emulated CPU may need.
TIMEOUT = 600


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=TIMEOUT, **options).stdout.strip()


def out(box, command, **options):
    """The same for a sandbox of our SDK."""
    done = box.run(command, timeout=1800, **options)
    assert done.exit_code == 0, done.stdout + done.stderr
    return done.stdout.strip()


def python(sandbox, program, **options):
    return run(sandbox, f"python -c {shlex.quote(program)}", **options)


def succeeds(sandbox, command, **options):
    """A program that is missing is an error, so `not succeeds(...)` can't pass for that reason."""
    on_missing = 'command_not_found_handle() { echo "$1 is missing" >&9; }'
    status = run(sandbox, f"{on_missing}; ({command}) 9>&1 >/dev/null 2>&1; echo $?", **options)
    if not status.isdigit() or status == "127":
        raise AssertionError(f"`{command}` could not run: {status}")
    return status == "0"


def background(sandbox, command, **options):
    return sandbox.commands.run(command, background=True, timeout=0, **options)


def wait_until(sandbox, command):
    wait_for(f"`{command}` to succeed", lambda: succeeds(sandbox, command), TIMEOUT)


def envd(daemon, sandbox, **headers):
    """An HTTP client of the sandbox's envd."""
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
    return httpx.Client(
        base_url=daemon.url, headers=routing | headers, timeout=TIMEOUT, trust_env=False
    )


def visit(daemon, sandbox, port, path="/", method="GET", headers=None, **options):
    """Requests `<port>-<id>.<domain>`, with no need for that name to resolve."""
    headers = {"Host": sandbox.get_host(port), **(headers or {})}
    return httpx.request(
        method, daemon.url + path, headers=headers, timeout=TIMEOUT, trust_env=False, **options
    )


STREAM = {"Content-Type": "application/connect+json"}


def frame(message):
    body = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(body)) + body


def messages(chunks):
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= 5 and len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
            yield json.loads(buffer[5:end])
            del buffer[:end]
    assert not buffer


def start_request(command, **fields):
    return frame({"process": {"cmd": "/bin/bash", "args": ["-c", command]}, **fields})


def wait_for_write_back(daemon, sandbox):
    """A snapshot makes a VM's disk write through, for a while. The kernel asks the device."""
    if daemon.has_vms:
        wait_until(sandbox, "grep back /sys/block/vda/cache_type")


def size_of(sandbox):
    """Its CPUs and GB of memory, as its agent finds them."""
    sample = sandbox.get_metrics()[-1]
    return sample.cpu_count, round(sample.mem_total / 1e9)
