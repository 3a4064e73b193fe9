"""OCI images that are made here, and Debian's docker-registry to serve them on loopback."""

import base64
import contextlib
import gzip
import hashlib
import io
import json
import subprocess
import tarfile
import threading
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from devtools.host import IMAGE_CACHE, bootstrap, free_ports, wait_for

OCI = "application/vnd.oci.image"
USER, PASSWORD = "reader", "open sesame"
BCRYPT = "$2b$04$opBHZ1.qMNs/rc24PJSD.O9R8k6dS7F515vcCJGIngc7hqlOyIwsK"
MTIME = 1_600_000_000


def entry(name, content=b"", kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime, info.mode = kind, len(content), MTIME, 0o755
    for key, value in fields.items():
        setattr(info, key, value)
    return info, io.BytesIO(content)


def folder(name):
    return entry(name, kind=tarfile.DIRTYPE)


def symlink(name, target):
    return entry(name, kind=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, kind=tarfile.LNKTYPE, linkname=str(target))


def tar(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for info, content in entries:
            archive.addfile(info, content)
    return packed.getvalue()


@cache
def busybox():
    applets = subprocess.check_output(["busybox", "--list"], text=True).split()
    links = (hard_link(f"bin/{name}", "bin/busybox") for name in applets if name != "busybox")
    return tar(entry("bin/busybox", Path("/bin/busybox").read_bytes()), *links)


def debian(*packages):
    cached = IMAGE_CACHE / f"test-image-{'-'.join(['trixie-apt', *packages])}.tar"
    if not cached.exists():
        partial = cached.with_suffix(".partial.tar")
        bootstrap(partial, "--variant=apt", *(f"--include={name}" for name in packages))
        partial.rename(cached)
    return cached.read_bytes()


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def compress(content, how):
    if how == "zstd":
        return subprocess.run(["zstd"], input=content, capture_output=True, check=True).stdout
    return gzip.compress(content, 1, mtime=0)


@dataclass
class Image:
    """Its layers are compressed with gzip and zstd in turn."""

    layers: list
    settings: dict = field(default_factory=dict)
    architecture: str = "amd64"

    def __post_init__(self):
        self.blobs = {}
        self.platform = {"os": "linux", "architecture": self.architecture}
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]}
        self.config = json.dumps(
            self.platform | {"config": self.settings, "rootfs": rootfs}
        ).encode()
        ways = zip(self.layers, ["gzip", "zstd"] * len(self.layers), strict=False)
        self.manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": self.add("config.v1+json", self.config),
            "layers": [self.add(f"layer.v1.tar+{how}", compress(it, how)) for it, how in ways],
        }
        self.described = self.add("manifest.v1+json", json.dumps(self.manifest).encode())

    def add(self, kind, content):
        self.blobs[digest(content)] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(content), "size": len(content)}

    def oci_archive(self):
        index = json.dumps({"schemaVersion": 2, "manifests": [self.described]}).encode()
        blobs = (entry("blobs/" + name.replace(":", "/"), it) for name, it in self.blobs.items())
        return tar(entry("index.json", index), *blobs)

    def docker_archive(self):
        layers = {f"{number}/layer.tar": layer for number, layer in enumerate(self.layers)}
        listing = json.dumps([{"Config": "config.json", "Layers": list(layers)}]).encode()
        files = layers | {"manifest.json": listing, "config.json": self.config}
        return tar(*(entry(name, content) for name, content in files.items()))


class Tokens(BaseHTTPRequestHandler):
    def do_GET(self):
        expected = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        is_known = self.headers["Authorization"] == expected and "%3Apull" in self.path
        self.send_response(200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b'{"token": "granted"}')

    def log_message(self, *_):
        pass


class Registry(contextlib.ExitStack):
    """One store behind three doors: an open one, one with passwords and one with tokens."""

    def __init__(self, storage, host):
        super().__init__()
        self.storage = storage
        tokens = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Tokens))
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        self.callback(tokens.shutdown)
        host.share_port(tokens.server_port)
        (storage / "passwords").write_text(f"{USER}:{BCRYPT}\n")
        doors = {
            "docker.io": {},
            "passwords.test": {"htpasswd": {"realm": "test", "path": str(storage / "passwords")}},
            "tokens.test": {
                "silly": {"realm": f"http://127.0.0.1:{tokens.server_port}", "service": "test"}
            },
        }
        *ports, closed = free_ports(len(doors) + 1)
        self.mirrors = {"down.test": f"http://127.0.0.1:{closed}"}
        for (name, auth), port in zip(doors.items(), ports, strict=True):
            self.mirrors[name] = self.serve(port, auth)
            host.share_port(port)
        self.http = self.enter_context(
            httpx.Client(base_url=self.mirrors["docker.io"], trust_env=False, timeout=120)
        )

    def serve(self, port, auth):
        config, url = self.storage / f"{port}.yml", f"http://127.0.0.1:{port}"
        files = {"filesystem": {"rootdirectory": str(self.storage)}}
        settings = {"version": 0.1, "storage": files, "http": {"addr": f"127.0.0.1:{port}"}}
        config.write_text(json.dumps(settings | ({"auth": auth} if auth else {})))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = self.enter_context(
            subprocess.Popen(["docker-registry", "serve", config], **quiet)
        )
        self.callback(process.kill)

        def answers():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(url, trust_env=False)

        wait_for("the registry", answers)
        return url

    def push(self, name, tag, *images):
        """Several images go in as one index."""
        for image in images:
            for blob, content in image.blobs.items():
                place = self.http.post(f"/v2/{name}/blobs/uploads/").headers["Location"]
                self.http.put(f"{place}&digest={blob}", content=content).raise_for_status()
            self.put_manifest(name, tag, image.manifest)
        if len(images) > 1:
            listed = [image.described | {"platform": image.platform} for image in images]
            self.put_manifest(
                name,
                tag,
                {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": listed},
            )

    def put_manifest(self, name, tag, manifest):
        headers, url = {"Content-Type": manifest["mediaType"]}, f"/v2/{name}/manifests/{tag}"
        self.http.put(url, content=json.dumps(manifest), headers=headers).raise_for_status()

    def damage(self, blob):
        number = blob.removeprefix("sha256:")
        file = self.storage / f"docker/registry/v2/blobs/sha256/{number[:2]}/{number}/data"
        content = bytearray(file.read_bytes())
        content[5] ^= 1
        file.write_bytes(content)
