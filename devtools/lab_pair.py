"""A cluster of two lab hosts, each with a kernel of its own. They have one link for TCP, one for
Soft-RoCE, and the same emulated memory device."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .daemon import Daemon
from .host import IMAGE_CACHE, Host, wait_for
from .lab import Lab, lab_host
from .network import Place
from .services import Postgres

DEVICE_GIB = 4
SET_UP = """
set -e
modprobe --all virtio_pmem nd_pmem rdma_rxe ib_uverbs fuse
for link in 1 2; do
    ip link set eth$link mtu 9000 up
    ip address add 10.$link.0.{number}/24 dev eth$link
done
rdma link add rxe0 type rxe netdev eth2
until [ -b /dev/pmem0 ]; do sleep 0.1; done
"""


class LabNode(Daemon):
    def __init__(self, lab: Lab, number: int, database: Postgres, key: str) -> None:
        self.lab, self.name = lab, f"host-{number}"
        lab.run(SET_UP.format(number=number))
        lab.share_port(database.port)
        lab.write(key_file := lab.new_path("key"), key)
        config = {
            "start.standbys": 0,
            "start.spare_slots": 2,
            "database_url": database.url,
            "encryption_key_file": str(key_file),
            # An upload would take an emulated host minutes, so the bucket is down.
            "s3.bucket": "none",
            "s3.endpoint": "http://127.0.0.1:1",
            "s3.access_key_id": "none",
            "s3.secret_access_key": "none",
            "cluster.name": self.name,
            "cluster.advertise": f"10.1.0.{number}",
            "cluster.fill_after_seconds": 86400,
            "cluster.shared_device": "/dev/pmem0",
            "cluster.rdma_device": "rxe0",
        }
        super().__init__(lab, "cloud-hypervisor", config)

    def cli(self, arguments: str) -> str:
        return self.host.run(self.command(f"{arguments} --config {self.config_file()}"))

    def fetched(self, source: str) -> float:
        return self.metrics()[f'fetched_bytes_total{{source="{source}"}}']

    def rdma_packets(self) -> int:
        """Those that it has received, by the device's own counter."""
        return int(self.host.read("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"))

    def set_rdma_link(self, is_up: bool) -> None:
        self.host.run(f"ip link set eth2 {'up' if is_up else 'down'}")
        state = "/sys/class/infiniband/rxe0/ports/1/state"
        wait_for("the port", lambda: ("ACTIVE" in self.host.read(state)) == is_up)


@dataclass
class Pair:
    one: LabNode
    two: LabNode
    database: Postgres


def devices_of(number: int, folder: Path) -> list[str]:
    memory = f"memory-backend-file,id=shared,share=on,size={DEVICE_GIB}G,mem-path={folder}/memory"
    options = ["-object", memory, "-device", "virtio-pmem-pci,memdev=shared"]
    for link in (1, 2):
        cable = f"addr.type=unix,addr.path={folder}/link-{link}"
        options += [
            "-netdev",
            f"stream,id=link{link},server={'on' if number == 1 else 'off'},{cable}",
        ]
        card = f"netdev=link{link},romfile=,mac=52:54:00:00:0{link}:0{number}"
        options += ["-device", f"virtio-net-pci,{card}"]
    return options


@contextmanager
def lab_pair() -> Iterator[Pair]:
    """The first node has put `base` on the device before the second starts."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="pair-", dir=IMAGE_CACHE)))
        database, key = Postgres(Place(Host(folder))), secrets.token_hex(32)
        stack.callback(database.stop)

        def boot(number: int) -> LabNode:
            lab = stack.enter_context(lab_host(devices=devices_of(number, folder)))
            node = LabNode(lab, number, database, key)
            stack.callback(node.api.close)
            return node

        one = boot(1)
        one.cli("node format-device")
        one.launch()
        two = boot(2)
        one.wait_until_ready()
        written = "SELECT 1 FROM device_extents WHERE is_written HAVING COUNT(*) >= 2"
        wait_for("base to be on the device", lambda: database.query(written), seconds=900)
        two.host.run(f"install -Dm600 /dev/stdin {two.data_dir}/api-key", one.env["E2B_API_KEY"])
        two.start()
        yield Pair(one, two, database)
