"""No guest is lost while many are busy at once."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxException
from support.guest import python

COUNT = int(os.environ.get("SANDBOXD_BUSY_GUESTS", "100"))
AT_ONCE = 4
# As an agent does, it touches pages that are new to it, starts processes, and uses its disk.
WORK = """
import asyncio, hashlib, json, os, subprocess
data = bytes(range(256)) * 65536
for round in range(3):
    with open("file", "wb") as file:
        file.write(data[: 1 << 20])
        os.fsync(file.fileno())
    subprocess.run(["cksum", "file"], check=True, capture_output=True)
    json.loads(json.dumps([{"number": number} for number in range(5000)]))
print(hashlib.md5(data).hexdigest() == hashlib.md5(bytes(bytearray(data))).hexdigest())
"""


def work(_):
    try:
        with Sandbox.create(timeout=3600, request_timeout=600) as sandbox:
            return python(sandbox, WORK)
    except SandboxException as error:
        print(error, flush=True)
        return str(error)


@pytest.mark.timeout(2 * 3600)
def test_each_finishes(daemon):
    with ThreadPoolExecutor(AT_ONCE) as threads:
        outcomes = list(threads.map(work, range(COUNT)))
    assert [it for it in outcomes if it != "True"] == []
