"""Functions in containers: started cold, restored by CRIU, and with memory templates."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from e2b import Template

from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .report import MIB, heading, line, percentile

CODE = Path(__file__).with_name("functions_code")
WORKLOADS = ["json", "templating", "pagerank", "rotation", "aes"]
FUNCTIONS = {
    **{f"python-{name}": f"python /opt/functions/server.py {name}" for name in WORKLOADS},
    **{f"node-{name}": f"node /opt/functions/server.js {name}" for name in WORKLOADS},
    "python-100mib": "python /opt/functions/server.py records",
}
#: Each ends when the server listens. The first starts it.
START = "exec 3< <({command}); read -r _ <&3"
READY = "ss -Hlnt | grep -q :8000"
CONFIG = {"start.standbys": 0, "limits.memory_overcommit": 1000}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--burst", type=int, default=10)
    parser.add_argument("--function", action="append", choices=FUNCTIONS, help="default: each")


class Way:
    def __init__(self, daemon: Daemon, is_warm: bool) -> None:
        self.daemon, self.is_warm = daemon, is_warm

    def build(self, name: str) -> None:
        self.daemon.use()
        files = Template(file_context_path=CODE).from_base_image().copy(".", "/opt/functions")
        warm = files.set_start_cmd(FUNCTIONS[name], READY) if self.is_warm else files
        Template.build(warm, f"{name}-{self.is_warm}".lower())

    def burst(self, name: str, count: int) -> list[tuple[Session, float, float, bytes]]:
        """Each with the seconds until it was ready and until it had answered, and its answer."""

        def invoke(session: Session) -> tuple[Session, float, float, bytes]:
            session.create(template=f"{name}-{self.is_warm}".lower())
            if not self.is_warm:
                session.run(START.format(command=f"{FUNCTIONS[name]} 2>/dev/null"))
            ready = time.perf_counter() - began
            answer = session.get(8000)
            return session, ready, time.perf_counter() - began, answer

        sessions = [Session(self.daemon.port, self.daemon.env["E2B_API_KEY"]) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            began = time.perf_counter()
            return list(threads.map(invoke, sessions))

    def held_mib(self, sessions: list[Session]) -> float:
        """Their own pages and page tables, and once the whole of the files that they share."""
        ids = [session.created["sandboxID"] for session in sessions]
        own = sum(it["privateBytes"] + it["pageTableBytes"] for it in map(self.daemon.memory, ids))
        pages = f"/proc/{self.daemon.vmm_pid(ids[0])}/root/template/pages"
        return (own + int(self.daemon.host.run(f"du -sB1 {pages}").split()[0])) / MIB


def compare(ways: dict[str, Way], name: str, rounds: int, burst: int) -> None:
    alone: dict[str, list[tuple[float, float]]] = {label: [] for label in ways}
    together: dict[str, list[float]] = {label: [] for label in ways}
    held, answers = {}, set()
    for way in ways.values():
        way.build(name)
    # The first round only warms the caches.
    for count in [0] + [1] * rounds + [burst] * max(rounds // 2, 1):
        for label, way in ways.items():
            # Cleaning up after one way would slow the next.
            for other in ways.values():
                other.daemon.settle()
            results = way.burst(name, count or 1)
            sessions = [result[0] for result in results]
            answers |= {result[3] for result in results}
            if count == 1:
                alone[label].append(results[0][1:3])
            elif count:
                together[label] += [result[2] for result in results]
                held[label] = way.held_mib(sessions)
            for session in sessions:
                session.kill()
    if len(answers) != 1:
        raise RuntimeError(f"{name} gave different answers: {answers}")

    line(f"\n{name}; ms", f"   ready  answered  {burst} at once, p95    MiB")
    ready = {label: median(times[0] for times in alone[label]) * 1000 for label in ways}
    for label in ways:
        answered = median(times[1] for times in alone[label]) * 1000
        cells = ready[label], answered, percentile(together[label], 95) * 1000, held[label]
        line(f"  {label}", "{:7.0f}{:10.0f}{:17.0f}{:7.0f}".format(*cells))
    speed = ready["plain CRIU"] / ready["memory templates"]
    memory = held["memory templates"] / held["plain CRIU"]
    line(
        "  memory templates against plain CRIU", f"{speed:.2f}x as fast, {memory:.2f} of the memory"
    )
    for way in ways.values():
        way.daemon.kill_all()


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("functions", host, runtime)
    with ExitStack() as stack:
        mapped = stack.enter_context(Daemon(host, runtime, CONFIG))
        copied = stack.enter_context(Daemon(host, runtime, {**CONFIG, "start.restore": "copy"}))
        ways = {
            "cold start": Way(mapped, is_warm=False),
            "plain CRIU": Way(copied, is_warm=True),
            "memory templates": Way(mapped, is_warm=True),
        }
        for name in options.function or FUNCTIONS:
            compare(ways, name, options.rounds, options.burst)
