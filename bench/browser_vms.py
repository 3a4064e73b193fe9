"""What a further browser's VM costs, and how much sooner a clone shows a page than a boot does."""

import argparse
import re
import time
from contextlib import suppress
from statistics import median

from playwright.sync_api import sync_playwright

from devtools.daemon import Daemon
from devtools.host import Host, images, wait_for
from sandboxd import ConflictError, Sandbox

from .images import GUEST_MAPPING
from .report import MIB, heading, kib_field, line


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)


def memory(daemon: Daemon) -> tuple[int, int]:
    """The Pss of all browsers' VMMs, and the part of it that is guests' memory and files."""
    pids = re.findall(r"started a browser pid=(\d+)", daemon.logs())
    maps = [daemon.host.attempt(f"cat /proc/{pid}/smaps").stdout for pid in pids]
    whole = sum(kib_field(row, "Pss") for it in maps for row in re.findall(r"\nPss:.*", it))
    return whole, sum(int(size) << 10 for it in maps for size in GUEST_MAPPING.findall(it))


def add_browser(daemon: Daemon, has_tab: bool) -> tuple[int, int]:
    box = Sandbox.create(timeout=1800)
    if not has_tab:
        # The browser refuses the sandbox before it opens a tab, and stays.
        box.files.write("/var/lib/sandboxd/browser.json", "no state", user="root")
    with suppress(ConflictError):
        box.browser_url()
    return memory(daemon)


def first_page() -> float:
    with Sandbox.create(timeout=1800) as box, sync_playwright() as playwright:
        began = time.monotonic()
        browser = playwright.chromium.connect_over_cdp(box.browser_url(), timeout=0)
        browser.contexts[0].pages[0].goto("data:text/html,<h1>a</h1><input>", timeout=0)
        return time.monotonic() - began


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("browsers in VMs", host, runtime)
    images("--browser")
    config = {
        "start.standbys": 0,
        "start.timeout_seconds": 300,
        "browser.isolation": "vm",
        "browser.retire_agents": 1,
    }
    daemon = Daemon(host, runtime, config)
    daemon.wrapper = "env SANDBOXD_LOG=info,sandboxd_templates::capture=debug"
    with daemon:
        daemon.use()
        first_page()
        # The last template that has booted is the browsers', and it is ready once it has a page.
        boot = int(re.findall(r"the guest is ready millis=(\d+)", daemon.logs())[-1]) / 1000
        clone = median(first_page() for _ in range(options.rounds))
        line("from a boot to a first page", f"{boot:.1f} s")
        line(
            "  from a clone, through Playwright", f"{clone:.1f} s, {boot / clone:.1f} times sooner"
        )

        for state, has_tab in [("no page", False), ("a blank tab", True)]:
            daemon.kill_all()
            wait_for("the browsers to stop", lambda: not daemon.metrics()["browsers"])
            daemon.settle()
            first, second = add_browser(daemon, has_tab), add_browser(daemon, has_tab)
            for label, one, both in zip(["the VMM", "the guest"], first, second, strict=True):
                line(f"a first VM with {state}: Pss of {label}", f"{one / MIB:.0f} MiB")
                added = both - one
                line("  a second one adds", f"{added / MIB:.0f} MiB, {added / one:.2f} times")
        daemon.kill_all()
