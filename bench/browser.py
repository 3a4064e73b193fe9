"""What agents save by sharing a browser, and what the way through the pool adds."""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

from playwright.async_api import Browser, BrowserType, async_playwright

from devtools.daemon import Daemon
from devtools.host import Host, images

from . import shop
from .browsers import FULL, SHELL, Separate, Shared, Way, baseline_root
from .report import MIB, heading, line, percentile
from .stage import private_network
from .web import ADDRESS, SITE


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--agents", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--laps", type=int, default=2, help="products bought, and posts read")
    parser.add_argument("--wait", type=float, default=3, help="seconds that a model takes")


async def burst(
    chromium: BrowserType, way: Way, agents: int, laps: int, wait: float = 0
) -> tuple[list[float], float, int]:
    """All at once, each from asking for a browser to the end of its task."""
    began = time.monotonic()

    async def work(agent: int) -> tuple[Browser, float]:
        browser = await chromium.connect_over_cdp(await way.endpoint(agent), timeout=0)
        context = browser.contexts[0]
        context.set_default_timeout(0)
        page = context.pages[0] if context.pages else await context.wait_for_event("page")
        await shop.task(page, SITE, agent, laps, wait)
        return browser, time.monotonic() - began

    done = await asyncio.gather(*map(work, range(agents)))
    cost = way.cost()
    for browser, _ in done:
        await browser.close()
    return [seconds for _, seconds in done], *cost


async def with_waits(chromium: BrowserType, way: Way, agents: int, laps: int, wait: float) -> float:
    """The memory that a burst takes, in GiB seconds."""
    work = asyncio.create_task(burst(chromium, way, agents, laps, wait))
    total, last = 0.0, time.monotonic()
    while not (await asyncio.wait([work], timeout=1))[0]:
        memory, now = (await asyncio.to_thread(way.cost))[1], time.monotonic()
        total, last = total + memory * (now - last), now
    work.result()
    return total / (1 << 30)


async def alone(chromium: BrowserType, endpoint: str, laps: int) -> float:
    """In a browser that is running."""
    began = time.monotonic()
    browser = await chromium.connect_over_cdp(endpoint)
    await shop.task(await browser.new_page(), SITE, 0, laps)
    seconds = time.monotonic() - began
    await browser.close()
    return seconds


async def measure(daemon: Daemon, agents: int, rounds: int, laps: int, wait: float) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(agents))
    ways: dict[str, Callable[[], Way]] = {
        "separate headless shells": lambda: Separate(SHELL),
        "the pool": lambda: Shared(daemon, agents),
        "separate full Chromiums": lambda: Separate(FULL),
    }
    results: dict[str, list[tuple[list[float], float, int]]] = {name: [] for name in ways}
    async with async_playwright() as playwright:
        # The first round fills the page cache, and is not counted.
        for name in [*ways] * (rounds + 1):
            with closing(ways[name]()) as way:
                results[name].append(await burst(playwright.chromium, way, agents, laps))
        areas = []
        for name in [*ways][:2]:
            with closing(ways[name]()) as way:
                areas.append(await with_waits(playwright.chromium, way, agents, laps, wait))
        with closing(Separate(SHELL)) as direct, closing(Shared(daemon, 1)) as pool:
            endpoints = [await direct.endpoint(0), await pool.endpoint(0)]
            times = [await alone(playwright.chromium, it, laps) for it in endpoints * (4 * rounds)]

    first = None
    for name, (_, *counted) in results.items():
        tasks = [seconds for times_taken, _, _ in counted for seconds in times_taken]
        figures = {
            "memory (Pss), MiB": median(memory for _, _, memory in counted) / MIB,
            "CPU, s": median(cpu for _, cpu, _ in counted),
            "task P50, s": percentile(tasks, 50),
            "task P99, s": percentile(tasks, 99),
        }
        first = first or figures
        for label, value in figures.items():
            line(f"{agents} agents, {name}: {label}", f"{value:8.2f}{value / first[label]:7.2f}x")
    for name, area in zip(ways, areas, strict=False):
        line(f"with {wait:g} s waits, {name}: GiB s", f"{area:8.2f}{area / areas[0]:7.2f}x")
    straight, routed = median(times[0::2]), median(times[1::2])
    line("one agent, direct: task, s", f"{straight:8.3f}")
    line("one agent, through the pool: task, s", f"{routed:8.3f}{routed / straight - 1:+8.1%}")


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("the shared browser, which runs natively", host, runtime)
    if host.is_lab:
        line("skipped: the lab host would emulate the browsers too", "")
        return
    images("--browser")
    baseline_root()
    config = {
        "egress.deny": [],
        "egress.allow": [f"{ADDRESS}/32"],
        "start.standbys": 0,
        "browser.isolation": "jail",
        "browser.agents": options.agents,
        # So that each round starts its browser, as the separate ones must.
        "browser.retire_agents": options.agents,
        "browser.idle_seconds": 5,
    }
    with (
        private_network(host, f"{sys.executable} -m bench.shop"),
        Daemon(host, runtime, config) as daemon,
    ):
        asyncio.run(measure(daemon, options.agents, options.rounds, options.laps, options.wait))
