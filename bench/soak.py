"""Whether anything fails, leaks or slows down in a long run of mixed work, below capacity."""

import argparse
import random
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from websockets.sync.client import connect

import sandboxd
from devtools.daemon import Daemon
from devtools.host import Host, images

from . import shop
from .agents.guest.browsers import Browser
from .churn import holdings
from .report import heading, line
from .stage import private_network
from .web import ADDRESS, SITE

CONFIG = {"egress.deny": [], "egress.allow": [f"{ADDRESS}/32"], "browser.idle_seconds": 30}
WINDOWS = 6
CHECK = "cksum /dev/shm/data data"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--workers", type=int, help="default: two for each core")


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"found {found!r}, and not {wanted!r}")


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
        self.at = sandboxd.Daemon(daemon.url, daemon.env["E2B_API_KEY"])
        #: When each step ended.
        self.done: list[float] = []
        self.failures: list[str] = []

    def live(self, chance: random.Random) -> None:
        """Every life has the same steps, so that any two spans of time can be compared."""
        try:
            with sandboxd.Sandbox.create(timeout=1800, daemon=self.at) as sandbox:
                life = Life(sandbox)
                for step in [Life.write, *chance.sample(STEPS, len(STEPS))]:
                    step(life)
                    self.done.append(time.monotonic())
        except Exception:
            self.failures.append(traceback.format_exc(limit=3))

    def work(self, workers: int, seconds: float) -> None:
        end = time.monotonic() + seconds

        def keep_living(number: int) -> None:
            chance = random.Random(number)
            while time.monotonic() < end:
                self.live(chance)

        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(keep_living, range(workers)))


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading(f"a soak of {options.minutes:g} minutes", host, runtime)
    if host.is_lab:
        return line("skipped: the lab host would emulate the browsers too", "")
    images("--browser")
    workers, seconds = options.workers or 2 * int(host.run("nproc")), options.minutes * 60
    # The first daemon fetches what the runtime needs, while there is a network.
    with Daemon(host, runtime, CONFIG) as first:
        pass
    with (
        private_network(host, f"{sys.executable} -m bench.shop"),
        Daemon(host, runtime, CONFIG, first.data_dir) as daemon,
    ):
        soak = Soak(daemon)
        # The daemon's buffers and caches fill meanwhile.
        soak.work(workers, seconds / 30)
        before, began, soak.done = holdings(daemon), time.monotonic(), []
        soak.work(workers, seconds)
        after = holdings(daemon)
        complaints = [row for row in daemon.logs().splitlines() if " INFO " not in row]
    counts = Counter(int((at - began) / seconds * WINDOWS) for at in soak.done)
    line(f"steps in each sixth, by {workers} workers", " ".join(str(counts[n]) for n in range(6)))
    line("the last sixth against the first", f"{counts[WINDOWS - 1] / counts[0] - 1:+.1%}")
    line("failed", str(len(soak.failures)))
    for failure, count in Counter(soak.failures).most_common(5):
        line(f"  {count} of them", failure)
    line("warnings in the daemon's log", "\n".join([str(len(complaints)), *complaints[:5]]))
    for name in before:
        line(name, f"{before[name]} -> {after[name]}")
    if soak.failures:
        raise RuntimeError("some steps have failed")
