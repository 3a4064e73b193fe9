"""One suite, run on each runtime, with real VMs and the stock E2B client."""

import contextlib
import random
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from e2b import Sandbox
from playwright.sync_api import sync_playwright
from support import internet
from support.browser import BROWSER_VMS, Cdp, cdp_url
from support.cluster import assert_all_is_collected, cluster_like, introduce
from support.dashboard import dashboard, sign_in
from support.guest import TIMEOUT
from support.images import Registry
from support.promises import assert_no_snapshot_left, assert_nothing_left, assert_slots_match

from devtools.cluster import Cluster
from devtools.daemon import Daemon
from devtools.host import RUNTIMES, Process, wait_for, why_not
from devtools.lab import host_for

# Standbys have tests of their own. Without them, a daemon is at rest sooner after each test.
QUIET = {"start.standbys": 0, "start.spare_slots": 4}


def pytest_addoption(parser):
    parser.addoption("--runtime", action="append", choices=RUNTIMES, help="default: each of them")
    parser.addoption("--lab", action="store_true", help="use the lab host, needed or not")
    parser.addoption("--cluster", action="store_true", help="make the shared daemon three nodes")
    parser.addoption("--browser-vms", action="store_true", help="also under emulation")


def pytest_configure(config):
    if config.getoption("browser_vms"):
        QUIET.update(BROWSER_VMS)


def pytest_generate_tests(metafunc):
    if "runtime" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("runtime") or RUNTIMES
        metafunc.parametrize("runtime", chosen, scope="session")


def pytest_runtest_setup(item):
    runtime = getattr(item, "callspec", None) and item.callspec.params.get("runtime")
    for mark in item.iter_markers("vm_only" if runtime == "container" else "container_only"):
        pytest.skip(mark.args[0])
    is_shared = "shared_daemon" in item.fixturenames and not hasattr(item.module, "shared_daemon")
    if item.config.getoption("cluster") and not is_shared:
        pytest.skip("it has daemons of its own, or none, so --cluster would change nothing")


def pytest_unconfigure(config):
    """Runs after pytest's own summary, so that this is the last line."""
    chosen = config.getoption("runtime") or RUNTIMES
    reason = "cloud-hypervisor" in chosen and why_not("cloud-hypervisor")
    if reason and not hasattr(config, "workerinput"):
        print(f"Cloud Hypervisor, the production runtime, was NOT tested: {reason}.")


@pytest.fixture(scope="session")
def host(runtime, pytestconfig):
    if reason := why_not(runtime):
        pytest.skip(reason)
    with host_for(runtime, force_lab=pytestconfig.getoption("lab")) as host:
        yield host


@pytest.fixture(scope="session")
def seed(host, runtime, pytestconfig):
    """A stopped daemon, whose template the others start with."""
    with Daemon(host, runtime, QUIET) as daemon:
        if pytestconfig.getoption("browser_vms"):
            daemon.use()
            cdp_url(daemon, Sandbox.create(timeout=1800))
            daemon.kill_all()
    assert_nothing_left(daemon)
    return daemon


@contextlib.contextmanager
def daemon_like(seed, config):
    daemon = Daemon(seed.host, seed.runtime, {**QUIET, **config})
    daemon.copy_state_from(seed)
    try:
        try:
            yield daemon
        finally:
            # A test that killed its daemon has left VMs, which only a daemon removes.
            if daemon.jailed_pids() and not daemon.process.is_running():
                daemon.start()
            daemon.close()
            print(daemon.logs()[-6000:] if daemon.process else "")
        if daemon.has_served:
            assert_nothing_left(daemon)
    finally:
        # Some tests give the data folder a disk of its own.
        seed.host.attempt(f"umount -l {daemon.data_dir}")
    seed.host.run(f"rm -r {daemon.data_dir}")


@contextlib.contextmanager
def connected_daemon(seed, config, wrapper=""):
    """A running daemon, in a namespace whose only neighbours are stand-in servers."""
    host = seed.host
    with daemon_like(seed, {"egress.deny": [], **config}) as daemon:
        script = host.new_path("internet")
        host.write(script, Path(internet.__file__).read_text())
        world = Process(host, f"python3 {script} {host.listen_ip} {daemon.port} {script}.files")
        try:
            namespace, daemon.servers_namespace = world.read_line().split()
            # Without this, the daemon would be on the real network.
            assert namespace.startswith(f"/proc/{world.pid}/fd/")
            daemon.internet_files = f"{script}.files"
            daemon.wrapper = f"{wrapper} nsenter --net={namespace}"
            daemon.listen = f"0.0.0.0:{internet.API_PORT}"
            daemon.start()
            names = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "SANDBOXD_URL"]
            daemon.env |= dict.fromkeys(names, daemon.url)
            yield daemon
            daemon.stop()
        finally:
            world.end()


def from_host(daemon, url):
    """Gets a page from a connected daemon's namespace."""
    program = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    return daemon.host.run(
        f"no_proxy='*' {daemon.wrapper} python3 -Sc '{program}' {shlex.quote(url)}"
    ).strip()


@pytest.fixture(scope="session")
def shared_daemon(seed, pytestconfig):
    if pytestconfig.getoption("cluster"):
        # Its tests' servers are on loopback, so it has no namespaces.
        with cluster_like(
            seed, QUIET | {"cluster.lease_seconds": 24}, is_isolated=False
        ) as cluster:
            yield cluster
        return
    with daemon_like(seed, {}) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(shared_daemon, request):
    """The daemon that most tests share. E2B's client points at it."""
    if isinstance(shared_daemon, Cluster):
        # Many tests are about what the sandboxes of one host share.
        shared_daemon.make_home(random.Random(request.node.name).choice(shared_daemon.nodes))
    shared_daemon.use()
    yield shared_daemon
    shared_daemon.kill_all()
    assert_slots_match(shared_daemon, sandboxes=0)
    assert_no_snapshot_left(shared_daemon)
    wait_for("every browser session to end", lambda: shared_daemon.metrics()["browser_agents"] == 0)


@pytest.fixture
def sandbox(daemon):
    return Sandbox.create(timeout=1800)


@pytest.fixture
def new_daemon(seed):
    """Makes daemons with settings of their own. E2B's client points at the last one started."""
    with contextlib.ExitStack() as stack:

        def make(config=None, start=True):
            daemon = stack.enter_context(daemon_like(seed, config or {}))
            if start:
                daemon.start().use()
            return daemon

        yield make


@pytest.fixture
def full_disk(new_daemon):
    """A `daemon` whose disk for snapshots has only 1 MiB, until `make_room()` is called."""
    daemon = new_daemon(start=False)
    host, folder = daemon.host, daemon.data_dir / "snapshots"
    host.run(f"mount -o X-mount.mkdir -t tmpfs -o size=1m full {folder}")
    try:
        daemon.start().use()
        yield SimpleNamespace(
            daemon=daemon, make_room=lambda: host.run(f"mount -o remount,size=200m {folder}")
        )
    finally:
        daemon.stop()
        host.run(f"umount -l {folder}")


@pytest.fixture(scope="module")
def module_cluster(seed, request):
    with cluster_like(
        seed, request.module.CONFIG, **getattr(request.module, "OPTIONS", {})
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_cluster):
    """Three nodes with the module's CONFIG. E2B's client points at a random one of them."""
    module_cluster.use()
    introduce(module_cluster)
    yield module_cluster
    try:
        module_cluster.kill_all()
        assert_all_is_collected(module_cluster)
    finally:
        print(module_cluster.logs())


@pytest.fixture
def cdp():
    """Connects a bare client to a sandbox's browser."""
    with contextlib.ExitStack() as stack:

        def connect(daemon, sandbox, **options):
            client = Cdp(cdp_url(daemon, sandbox), **options)
            stack.enter_context(client.socket)
            return client

        yield connect


@pytest.fixture
def playwright():
    """Connects Playwright to a sandbox's browser."""
    with sync_playwright() as driver:

        def connect(daemon, sandbox):
            browser = driver.chromium.connect_over_cdp(cdp_url(daemon, sandbox), timeout=0)
            browser.contexts[0].set_default_timeout(TIMEOUT * 1000)
            return browser

        yield connect


@pytest.fixture
def page(daemon, tmp_path):
    """The dashboard, in real Chromium."""
    with dashboard(daemon, tmp_path) as page:
        yield page


@pytest.fixture
def inside(daemon, page):
    """The same, signed in."""
    sign_in(page, daemon.env["SANDBOXD_API_KEY"])
    page.locator("#counts").wait_for()
    return page


@pytest.fixture(scope="module")
def registry(host, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry"), host) as registry:
        yield registry
