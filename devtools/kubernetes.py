"""Real Kubernetes with one machine. A kubelet changes its host's settings, so that runs in the lab
host. The control plane runs here, on loopback."""

import json
import secrets
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from . import oci_image
from .host import DEV_CACHE, IMAGE_CACHE, Host, Process, free_ports, wait_for
from .lab import Lab, lab_host

PROGRAMS = DEV_CACHE / "kubernetes/bin"
PACKAGES = ["kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd"]
MACHINE, PODS, SERVICES = "10.0.2.15", "10.88.0.0/24", "10.96.0.0/24"
PAUSE_IMAGE = "localhost/pause:1"
CONTAINERD = f"""
version = 2
root = "/lab/scratch/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }}
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}


def why_no_kubernetes() -> str | None:
    """Installs Kubernetes, if it can."""
    if not (PROGRAMS / "kubelet").exists():
        if not shutil.which("micromamba"):
            return "micromamba, which installs Kubernetes, is not on PATH"
        create = ["micromamba", "create", "-yq", "-p", str(PROGRAMS.parent), "-c", "conda-forge"]
        subprocess.run([*create, *PACKAGES], check=True)
    return None if shutil.which("helm") else "Helm is not on PATH; with micromamba, ./dev has it"


class Kubernetes:
    def __init__(self, lab: Lab, folder: Path, stack: ExitStack) -> None:
        self.lab, self.here, self._stack = lab, Host(folder), stack
        self.port, self.kubelet_port = free_ports(2)
        self.token, self.config = secrets.token_hex(16), folder / "kubeconfig"
        server = {"server": f"https://127.0.0.1:{self.port}", "insecure-skip-tls-verify": True}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "current-context": "lab",
        }
        self.config.touch(0o600)
        self.config.write_text(json.dumps(config))

    def _start(self, host: Host, program: Path | str, flags: str = "") -> None:
        log = host.scratch / f"{Path(program).name}.log"
        self._stack.callback(Process(host, f"{program} {flags}", log).end, "KILL")

    def start_control_plane(self) -> None:
        here, folder = self.here, self.here.scratch
        client, peer = (f"http://127.0.0.1:{port}" for port in free_ports(2))
        self._start(
            here,
            PROGRAMS / "etcd",
            f"--data-dir={folder}/etcd --listen-client-urls={client} --listen-peer-urls={peer} "
            f"--advertise-client-urls={client} --initial-advertise-peer-urls={peer} "
            f"--initial-cluster=default={peer}",
        )
        here.write(folder / "tokens", f"{self.token},admin,1,system:masters\n")
        here.run(f"openssl genrsa -out {folder}/accounts.key 2048")
        self._start(
            here,
            PROGRAMS / "kube-apiserver",
            f"--etcd-servers={client} --bind-address=127.0.0.1 --secure-port={self.port} "
            "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
            f"--cert-dir={folder}/certificates --token-auth-file={folder}/tokens "
            f"--service-account-key-file={folder}/accounts.key --service-account-issuer=lab "
            f"--service-account-signing-key-file={folder}/accounts.key --authorization-mode=RBAC "
            f"--service-cluster-ip-range={SERVICES} --allow-privileged "
            "--kubelet-preferred-address-types=Hostname",
        )
        ask = f"{PROGRAMS}/kubectl --kubeconfig={self.config} get --raw=/readyz"
        wait_for("the API server", lambda: here.attempt(f"{ask} || ! sleep 1").returncode == 0)
        common = f"--kubeconfig={self.config} --secure-port=0 --leader-elect=false"
        # An emulated kubelet is slow, not dead.
        patient = "--node-monitor-grace-period=30m --node-startup-grace-period=30m"
        self._start(here, PROGRAMS / "kube-controller-manager", f"{common} {patient}")
        self._start(here, PROGRAMS / "kube-scheduler", common)

    def start_containerd(self) -> None:
        lab = self.lab
        lab.run("install -Dm644 /dev/stdin /etc/containerd/config.toml", CONTAINERD)
        lab.run("install -Dm644 /dev/stdin /etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
        lab.run(f"mount --make-rshared / && ip route add {SERVICES} dev eth0 && modprobe fuse")
        self._start(lab, "containerd")
        wait_for("containerd", lambda: lab.attempt("ctr version").returncode == 0)

    def import_image(self, archive: Path) -> None:
        self.lab.run(f"ctr --namespace=k8s.io images import {archive}")

    def start_kubelet(self, programs: Path) -> None:
        lab = self.lab
        lab.share_port(self.port)
        lab.forward(self.kubelet_port, f"127.0.0.1:{self.kubelet_port}")
        lab.write(config := lab.scratch / "kubeconfig", self.config.read_text())
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": "127.0.0.1",
            "port": self.kubelet_port,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "runtimeRequestTimeout": "15m",
            "localStorageCapacityIsolation": False,
        }
        lab.write(file := lab.scratch / "kubelet.json", json.dumps(settings))
        common = f"--kubeconfig={config} --hostname-override=localhost"
        self._start(
            lab,
            programs / "kubelet",
            f"{common} --config={file} --root-dir={lab.scratch}/kubelet --node-ip={MACHINE} "
            "--housekeeping-interval=5m",
        )
        self._start(
            lab,
            programs / "kube-proxy",
            f"{common} --proxy-mode=nftables --conntrack-max-per-core=0",
        )

    def kubectl(self, arguments: str, stdin: str = "") -> str:
        return self.here.run(f"{PROGRAMS}/kubectl --kubeconfig={self.config} {arguments}", stdin)

    def get(self, name: str) -> Any:
        return json.loads(self.kubectl(f"get {name} --output=json"))

    def helm(self, arguments: str, values: object) -> str:
        """Returns when the pods are ready."""
        flags = f"--kubeconfig={self.config} --values=- --wait --timeout=30m"
        return self.here.run(f"helm {arguments} {flags}", json.dumps(values))

    def add_disk(self) -> None:
        """Makes a persistent volume, for one claim to take."""
        path = self.lab.new_path("disk")
        spec = {
            "capacity": {"storage": "200Gi"},
            "accessModes": ["ReadWriteOnce"],
            "hostPath": {"path": str(path), "type": "DirectoryOrCreate"},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": path.name}}
        self.kubectl("create --filename=-", json.dumps(volume | {"spec": spec}))

    def reach(self, service: str) -> str:
        """Returns a URL of our loopback that leads to the Service's own address."""
        spec, (port,) = self.get(f"service/{service}")["spec"], free_ports(1)
        self.lab.forward(port, f"{spec['clusterIP']}:{spec['ports'][0]['port']}")
        return f"http://127.0.0.1:{port}"

    def share_with_pods(self, url: str) -> str:
        """Returns where pods reach a server on our loopback."""
        port = urlsplit(url).port
        assert port
        self.lab.share_port(port)
        self.lab.run(
            "echo 1 > /proc/sys/net/ipv4/conf/all/route_localnet && nft --file -",
            f"table ip port-{port} {{ chain in {{ type nat hook prerouting priority dstnat; "
            f"ip daddr {MACHINE} tcp dport {port} dnat to 127.0.0.1; }}; }}\n",
        )
        return url.replace("127.0.0.1", MACHINE)

    def diagnosis(self) -> str:
        kubectl = f"{PROGRAMS}/kubectl --kubeconfig={self.config}"
        asked = f"{kubectl} get pods,events; {kubectl} logs --tail=60 -l app.kubernetes.io/name"
        kubelet = shlex.quote(f"{self.lab.scratch}/kubelet.log")
        return self.here.attempt(asked).stdout + self.lab.attempt(f"tail -20 {kubelet}").stdout


def pause_image(folder: Path) -> Path:
    """Each pod's first container only holds its namespaces."""
    layer = oci_image.pack(folder / "pause-layer", "-C/bin", "busybox")
    config = {"Entrypoint": ["/busybox", "sleep", "1000d"]}
    oci_image.write_archive(archive := folder / "pause.tar", PAUSE_IMAGE, [layer], config)
    return archive


@contextmanager
def kubernetes() -> Iterator[Kubernetes]:
    """Its machine has sandboxd's image already."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="k8s-", dir=IMAGE_CACHE)))
        hypervisor = shutil.which("cloud-hypervisor")
        images = [
            pause_image(folder),
            oci_image.build(folder, Path(hypervisor) if hypervisor else None),
        ]
        programs = [PROGRAMS / "kubelet", PROGRAMS / "kube-proxy"]
        lab = stack.enter_context(lab_host(files=[*images, *programs]))
        cluster = Kubernetes(lab, folder, stack)
        cluster.start_control_plane()
        cluster.start_containerd()
        for image in images:
            cluster.import_image(lab.files / image.name)
        cluster.start_kubelet(lab.files)
        yield cluster
