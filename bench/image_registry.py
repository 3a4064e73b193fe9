"""Images that share their lower layers as SWE-bench's do, and a registry for them on loopback."""

import gzip
import hashlib
import io
import json
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from devtools.host import IMAGE_CACHE, bootstrap

OCI = "application/vnd.oci.image"
MANIFEST = f"{OCI}.manifest.v1+json"
BLOCK = 4096
ENVIRONMENTS = 10


def digest(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def debian_with_python() -> bytes:
    cached = IMAGE_CACHE / "bench-image-python.tar"
    if not cached.exists():
        partial = cached.with_suffix(".partial.tar")
        bootstrap(partial, "--variant=apt", "--include=python3")
        partial.rename(cached)
    return cached.read_bytes()


def sources(folder: str, count: int, seed: int) -> bytes:
    """A layer of text files with 1 to 30 kB each, twenty to a folder."""
    generator, packed = random.Random(seed), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for number in range(count):
            text = generator.randbytes(generator.randint(500, 15_000)).hex().encode()
            entry = tarfile.TarInfo(f"{folder}/{number // 20}/{number}.txt")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    server: "Registry"
    protocol_version = "HTTP/1.1"

    def do_HEAD(self) -> bytes:
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        if content and "/manifests/" in self.path:
            self.send_header("Content-Type", MANIFEST)
            self.send_header("Docker-Content-Digest", digest(content))
        self.end_headers()
        return content or b""

    def do_GET(self) -> None:
        self.wfile.write(self.do_HEAD())

    def log_message(self, format: str, *args: object) -> None:
        pass


class Registry(ThreadingHTTPServer):
    """The tag n has Debian with Python, one of ten environments, and a repository of its own."""

    def __init__(self, count: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        #: By their tags or digests.
        self.files = {"": b""}
        #: What all distinct layers would take on a file system.
        self.unpacked_bytes = 0
        base = self.add_layer(debian_with_python())
        shared = [self.add_layer(sources("opt/env", 1000, -1 - n)) for n in range(ENVIRONMENTS)]
        for number in range(count):
            own = self.add_layer(sources("testbed", 200, number))
            self.add_image(str(number), [base, shared[number % ENVIRONMENTS], own])
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def add_blob(self, kind: str, content: bytes) -> dict[str, object]:
        self.files[digest(content)] = content
        return {"mediaType": f"{OCI}.{kind}", "digest": digest(content), "size": len(content)}

    def add_layer(self, tar: bytes) -> tuple[str, dict[str, object]]:
        with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
            sizes = (BLOCK if entry.isdir() else entry.size for entry in archive)
            self.unpacked_bytes += sum(-(-size // BLOCK) * BLOCK for size in sizes)
        return digest(tar), self.add_blob("layer.v1.tar+gzip", gzip.compress(tar, 1))

    def add_image(self, tag: str, layers: list[tuple[str, dict[str, object]]]) -> None:
        config = {
            "os": "linux",
            "architecture": "amd64",
            "config": {"WorkingDir": "/testbed"},
            "rootfs": {"type": "layers", "diff_ids": [diff_id for diff_id, _ in layers]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.add_blob("config.v1+json", json.dumps(config).encode()),
            "layers": [blob for _, blob in layers],
        }
        self.files[tag] = json.dumps(manifest).encode()
