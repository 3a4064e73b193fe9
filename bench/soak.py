"""Whether anything fails, leaks or slows down in a long run of mixed work, below capacity."""

import argparse
import math
import random
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from websockets.sync.client import connect

import sandboxd
from devtools.daemon import Daemon
from devtools.host import Host

from . import shop
from .agents.guest.browsers import Browser
from .churn import holdings
from .density import own_memory
from .report import MIB, heading, line
from .stage import private_network
from .web import ADDRESS, SITE

CONFIG = {"egress.deny": [], "egress.allow": [f"{ADDRESS}/32"], "browser.idle_seconds": 30}
WINDOWS = 6
CHECK = "cksum /dev/shm/data data"
#: A time, and a value.
Sample = tuple[float, float]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--workers", type=int, help="default: two for each core")


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"found {found!r}, and not {wanted!r}")


def pace() -> float:
    """The milliseconds of CPU that a fixed piece of work takes."""
    began = time.thread_time()
    sorted(map(str, range(100_000)))
    return (time.thread_time() - began) * 1000


class Life:
    """One sandbox, which has data in its memory and on its disk. Each step checks its result."""

    def __init__(self, sandbox: sandboxd.Sandbox) -> None:
        self.sandbox, self.sums = sandbox, ""

    def write(self) -> None:
        script = f"head -c 2M /dev/urandom | tee data >/dev/shm/data; {CHECK}"
        self.sums = self.sandbox.run(script, check=True).stdout

    def transfer(self) -> None:
        content = random.randbytes(200_000)
        self.sandbox.files.write("upload", content)
        expect(self.sandbox.files.read_bytes("upload") == content, True)

    def download(self) -> None:
        page = self.sandbox.run(f"curl -fsS {SITE}/post/2", check=True).stdout
        expect(page, shop.respond("/post/2")[1])

    def pause(self) -> None:
        self.sandbox.pause()
        self.sandbox.resume()
        expect(self.sandbox.run(CHECK).stdout, self.sums)

    def fork(self) -> None:
        for child in self.sandbox.fork(2):
            with child:
                expect(child.run(CHECK).stdout, self.sums)

    def browse(self) -> None:
        with connect(self.sandbox.browser_url(), open_timeout=600, proxy=None) as socket:
            browser = Browser(socket, SITE)
            browser.open("product/3")
            expect(f"Lamp 3 ${shop.price(3)}" in browser.look()[0]["text"], True)  # type: ignore[operator]


STEPS: list[Callable[[Life], None]] = [
    Life.write,
    Life.transfer,
    Life.download,
    Life.pause,
    Life.fork,
    Life.browse,
]


class Soak:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        #: When each step ended, and how long it took, by its name.
        self.done: dict[str, list[Sample]] = defaultdict(list)
        self.failures: list[str] = []
        #: The daemon's, in MiB, as each life ended.
        self.memory: list[Sample] = []
        #: The machine's own pace then. A shared host's may change by more than the daemon's.
        self.paces: list[Sample] = []

    def live(self, chance: random.Random) -> None:
        """Every life has the same steps, so that any two spans of time can be compared."""
        try:
            with sandboxd.Sandbox.create(timeout=1800, daemon=self.daemon.for_sdk) as sandbox:
                life = Life(sandbox)
                for step in [Life.write, *chance.sample(STEPS, len(STEPS))]:
                    began = time.monotonic()
                    step(life)
                    self.done[step.__name__].append((now := time.monotonic(), now - began))
        except Exception:
            self.failures.append(traceback.format_exc(limit=3))
        self.memory.append((time.monotonic(), own_memory(self.daemon) / MIB))
        self.paces.append((time.monotonic(), pace()))

    def work(self, workers: int, seconds: float = 0, seed: int = 0) -> float:
        """Each worker lives at least once. Returns the seconds that it all took."""
        began = time.monotonic()

        def keep_living(number: int) -> None:
            self.live(chance := random.Random(f"{seed} {number}"))
            while time.monotonic() < began + seconds:
                self.live(chance)

        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(keep_living, range(workers)))
        return time.monotonic() - began


def race(worn: Soak, fresh: Soak, workers: int, turns: int) -> float:
    """The change in throughput. They take turns, so that the machine's own drift cancels out."""
    spent = {worn: 0.0, fresh: 0.0}
    # Its browser has closed meanwhile.
    fresh.work(workers)
    for seed in range(turns):
        for soak in (worn, fresh) if seed % 2 else (fresh, worn):
            spent[soak] += soak.work(workers, seed=seed)
    return spent[fresh] / spent[worn] - 1


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"a soak of {options.minutes:g} minutes", host, runtime)
    if host.is_lab:
        return line("skipped: the lab host would emulate the browsers too", "")
    workers, seconds = options.workers or 2 * int(host.run("nproc")), options.minutes * 60
    daemon, control = Daemon(host, runtime, CONFIG), Daemon(host, runtime, CONFIG)
    daemon.fetch("--browser")
    with private_network(host, f"{sys.executable} -m bench.shop"), daemon, control:
        soak, fresh = Soak(daemon), Soak(control)
        # The daemon's buffers and caches fill meanwhile.
        soak.work(workers, seconds / 30)
        before, began = holdings(daemon), time.monotonic()
        soak.work(workers, seconds)
        wear = race(soak, fresh, workers, math.ceil(options.minutes / 3))
        after, failures = holdings(daemon), soak.failures + fresh.failures
        complaints = [row for row in daemon.logs().splitlines() if " INFO " not in row]

    def show(label: str, samples: list[Sample], figure: Callable[[list[float]], float]) -> float:
        """Returns the change from the first sixth to the last."""
        windows = defaultdict(list)
        for at, value in samples:
            windows[(at - began) * WINDOWS // seconds].append(value)
        # The warm-up's samples lie before the first, and the race's after the last.
        figures = [figure(windows[n]) if n in windows else math.nan for n in range(WINDOWS)]
        line(label, "".join(f"{it:8.4g}" for it in figures))
        return figures[-1] / figures[0] - 1

    steps = [sample for samples in soak.done.values() for sample in samples]
    change = show(f"steps in each sixth, by {workers} workers", steps, len)
    for name, samples in soak.done.items():
        show(f"  {name}, median s", samples, lambda seconds: round(median(seconds), 2))
    show("the daemon's median memory, MiB", soak.memory, median)
    show("a fixed task outside it, median CPU ms", soak.paces, median)
    line("steps in the last sixth against the first", f"{change:+.1%}")
    line("its throughput then, against an unused daemon's", f"{wear:+.1%}")
    line("failed", str(len(failures)))
    for failure, count in Counter(failures).most_common(5):
        line(f"  {count} of them", failure)
    line("warnings in the daemon's log", "\n".join([str(len(complaints)), *complaints[:5]]))
    for name in before:
        line(name, f"{before[name]} -> {after[name]}")
    if failures:
        raise RuntimeError("some steps have failed")
