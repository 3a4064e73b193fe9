"""Start time and local memory, for each kind of tier that a template can lie in."""

import argparse
from contextlib import ExitStack

from devtools.daemon import Daemon
from devtools.host import Host

from .client import Session
from .report import MIB, heading, kib_field, line
from .start import ON_DEMAND, Bench, variant

KINDS = ["disk", "tmpfs", "numa", "dax"]
SANDBOXES = 3
# It adds up what the kernel's `cachestat` says of the files that it is given.
CACHED = """
import ctypes, os, sys
whole, pages, total = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)(), 0
for path in sys.argv[1:]:
    assert ctypes.CDLL(None).syscall(451, os.open(path, os.O_RDONLY), whole, pages, 0) == 0
    total += pages[0] * 4096
print(total)
"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)


def run(host: Host, runtime: str, options: argparse.Namespace) -> None:
    heading("tiers", host, runtime)
    if not host.is_lab:
        line("skipped: it needs --lab, for fsdax and a NUMA node with no CPU", "")
        return
    with Daemon(host, runtime, ON_DEMAND) as seed:
        pass
    for kind in KINDS:
        with ExitStack() as stack:
            bench, before = Bench(host, runtime, stack), local_file_bytes(host, drop=True)
            tiers = [] if kind == "disk" else [host.tier(kind)]
            daemon = bench.daemon({**ON_DEMAND, "pool.tiers": tiers}, like=seed)
            folder = daemon.pool()["tiers"][0]["folder"]
            cold = variant(daemon, evict=[f"{daemon.data_dir}/templates", folder])
            bench.measure({f"{kind}, cold": cold, f"{kind}, warm": variant(daemon)}, options.rounds)

            local_file_bytes(host, drop=True)
            for _ in range(SANDBOXES):
                session = Session(daemon.port, daemon.env["E2B_API_KEY"])
                session.create()
                session.run("python -c 'import json'")
            files = f"{daemon.data_dir}/templates/*/{{memory,*.erofs}}"
            # On Linux 6.12, asking that of a DAX file kills the asker. The next figure covers it.
            files += "" if kind == "dax" else f" $(find {folder} -type f)"
            cached = int(host.run(f"python3 - {files}", CACHED))
            local = local_file_bytes(host, drop=False) - before
            line("  the template, in the page cache of any node", f"{cached / MIB:.0f} MiB")
            line("  all files in local DRAM, programs too", f"{local / MIB:.0f} MiB")
            daemon.kill_all()


def local_file_bytes(host: Host, drop: bool) -> int:
    if drop:
        host.run("sync; echo 1 > /proc/sys/vm/drop_caches")
    info = host.read("/sys/devices/system/node/node0/meminfo")
    return kib_field(info.replace("Node 0 ", ""), "FilePages")
