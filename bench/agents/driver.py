"""Runs agents as they arrive, and watches the host's memory. It runs on the daemon's host, with
the standard library alone. It reads a job as JSON, and prints what it has measured."""

import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from typing import Any

from ..client import Session, call
from ..web import ADDRESS
from .guest.serve import PORT
from .traces import answer_of, template_of

#: The page cache counts, so a file that is cached twice counts twice.
IN_USE = "AnonPages Cached Buffers PageTables SecPageTables KernelStack SUnreclaim".split()  # noqa: SIM905
SAMPLE_SECONDS = 0.1


def memory() -> int:
    rows = (row.split() for row in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(kib) << 10 for name, kib, *_ in rows if name[:-1] in IN_USE)


def cpu_seconds() -> float:
    user, nice, system, _, _, interrupts, soft = Path("/proc/stat").read_text().split()[1:8]
    return sum(map(int, (user, nice, system, interrupts, soft))) / 100


def ask_world(path: str) -> bytes:
    with closing(HTTPConnection(ADDRESS)) as world:
        return call(world, "GET", path)


def run_agent(job: dict[str, Any], agent: str, due: float, scale: float) -> dict[str, Any]:
    """Times count from when it was due."""
    time.sleep(max(0, due - time.monotonic()))
    try:
        session, run = Session(job["port"], job["key"]), uuid.uuid4().hex
        session.create(template=template_of(agent, job["scale"]))
        try:
            created = time.monotonic()
            answer = session.get(PORT, f"/{agent}/{scale}/{run}").decode()
            ended = time.monotonic()
        finally:
            session.connection.close()
            session.kill()
        if answer != answer_of(agent):
            raise RuntimeError(f"its answer was {answer!r}")
        called = json.loads(ask_world(f"/first-call/{run}"))
    except (RuntimeError, OSError, HTTPException) as error:
        return {"agent": agent, "failure": repr(error)}
    return {"agent": agent, "create": created - due, "start": called - due, "end": ended - due}


def main() -> None:
    job = json.load(sys.stdin)

    def settle() -> None:
        Session(job["port"], job["key"]).settle(0)

    setrlimit(RLIMIT_NOFILE, (getrlimit(RLIMIT_NOFILE)[1],) * 2)
    # The world writes it when it is first asked.
    ask_world(f"/{job['scale']}/report")
    settle()
    # What is cached from here on is due to the agents.
    Path("/proc/sys/vm/drop_caches").write_text("3")
    zero = memory()
    for agent in job["warm_up"]:
        run_agent(job, agent, 0, 0)
    settle()
    idle = memory() - zero

    began, cpu_before, runs, samples = time.monotonic(), cpu_seconds(), [], []
    with ThreadPoolExecutor(len(job["arrivals"])) as threads:
        for _ in range(job["rounds"]):
            settle()
            now = time.monotonic()
            for delay, agent in job["arrivals"]:
                runs.append(threads.submit(run_agent, job, agent, now + delay, job["scale"]))
            while wait(runs, SAMPLE_SECONDS).not_done:
                samples.append((time.monotonic() - began, memory() - zero))
    found = {"runs": [it.result() for it in runs], "memory": samples, "idle": idle}
    json.dump(found | {"cpu": cpu_seconds() - cpu_before}, sys.stdout)
    # Another daemon's turn may be next.
    settle()


if __name__ == "__main__":
    main()
