"""Builds the container image, with no container engine. `./dev package` runs this."""

import hashlib
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .host import BINARY, CHECKOUT, IMAGE_CACHE, bootstrap, images

MEDIA = "application/vnd.oci.image"
REPOSITORY = "localhost/sandboxd"


def pack(layer: Path, *sources: str | Path) -> Path:
    """Equal files give an equal layer, so a registry stores it once for many releases."""
    fixed = ["--sort=name", "--mtime=@0", "--numeric-owner"]
    subprocess.run(["tar", "--create", *fixed, "--file", layer, *sources], check=True)
    return layer


def write_archive(archive: Path, name: str, layers: Sequence[Path], config: dict[str, Any]) -> None:
    """Writes an OCI layout, as a tar that `docker load` takes too. Its layers are uncompressed."""
    with tarfile.open(archive, "w") as tar:

        def add(path: str, content: object) -> None:
            entry, data = tarfile.TarInfo(path), json.dumps(content).encode()
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))

        def add_blob(kind: str, content: object) -> dict[str, Any]:
            if isinstance(content, Path):
                with content.open("rb") as file:
                    digest, size = hashlib.file_digest(file, "sha256"), content.stat().st_size
                tar.add(content, f"blobs/sha256/{digest.hexdigest()}")
            else:
                data = json.dumps(content).encode()
                digest, size = hashlib.sha256(data), len(data)
                add(f"blobs/sha256/{digest.hexdigest()}", content)
            return {"mediaType": kind, "digest": f"sha256:{digest.hexdigest()}", "size": size}

        def path_of(blob: dict[str, Any]) -> str:
            return f"blobs/{blob['digest'].replace(':', '/')}"

        blobs = [add_blob(f"{MEDIA}.layer.v1.tar", layer) for layer in layers]
        files = {"type": "layers", "diff_ids": [blob["digest"] for blob in blobs]}
        image = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": files}
        settings, kind = add_blob(f"{MEDIA}.config.v1+json", image), f"{MEDIA}.manifest.v1+json"
        manifest = {"schemaVersion": 2, "mediaType": kind, "config": settings, "layers": blobs}
        tag = name.rsplit(":", 1)[1]
        names = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag}
        listed = add_blob(kind, manifest) | {"annotations": names}
        add("index.json", {"schemaVersion": 2, "manifests": [listed]})
        add("oci-layout", {"imageLayoutVersion": "1.0.0"})
        paths = [path_of(blob) for blob in blobs]
        add("manifest.json", [{"Config": path_of(settings), "RepoTags": [name], "Layers": paths}])


def system_layer() -> Path:
    """Debian, with the packages that the .deb needs or suggests. It is cached for a day."""
    control = (CHECKOUT / "packaging/debian/control").read_text()
    lists = re.findall(r"^(?:Depends: @LIBRARIES@,|Suggests:) (.*)", control, re.MULTILINE)
    packages = ",".join(lists).replace(" ", "")
    key = hashlib.sha256(f"{packages} {date.today()}".encode()).hexdigest()[:16]
    layer = IMAGE_CACHE / f"image-system-{key}.tar"
    if not layer.exists():
        for older in IMAGE_CACHE.glob("image-system-*.tar"):
            older.unlink()
        with TemporaryDirectory(prefix="image-build-", dir=IMAGE_CACHE) as name:
            tree = Path(name, "tree")
            bootstrap(tree, "--variant=minbase", f"--include={packages}")
            for of_this_host in ("etc/resolv.conf", "etc/hostname"):
                (tree / of_this_host).write_text("")
            pack(Path(name, "layer"), "-C", tree, "--exclude=./dev/*", ".").rename(layer)
    return layer


def cloud_hypervisor() -> Path | None:
    """The one on PATH, or else the official build."""
    if own := shutil.which("cloud-hypervisor"):
        return Path(own)
    fetch = [str(BINARY), "prepare", "--runtime=cloud-hypervisor", f"--cache-dir={IMAGE_CACHE}"]
    if subprocess.run(fetch, stdout=subprocess.DEVNULL).returncode != 0:
        print("The image lacks Cloud Hypervisor, so each pod will fetch it.", file=sys.stderr)
        return None
    releases = IMAGE_CACHE.glob("cloud-hypervisor-release-*/cloud-hypervisor")
    return max(releases, key=lambda path: path.stat().st_mtime)


def build(folder: Path, hypervisor: Path | None) -> Path:
    """Puts the image's archive in the folder, and returns its path."""
    version = subprocess.check_output([BINARY, "--version"], text=True).split()[1]
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / f"sandboxd-image-{version}.tar"
    with TemporaryDirectory(prefix="image-build-", dir=IMAGE_CACHE) as name:
        guest, own = Path(name, "guest"), Path(name, "own")
        (cache := guest / "var/cache/sandboxd").mkdir(parents=True)
        subprocess.run(["cp", "-al", *images().entries, cache], check=True)
        subprocess.run(["install", "-Ds", BINARY, own / "usr/bin/sandboxd"], check=True)
        copies = {
            "usr/local/bin/entrypoint": CHECKOUT / "packaging/entrypoint.sh",
            "usr/local/bin/cloud-hypervisor": hypervisor,
            "usr/share/doc/sandboxd/LICENSE": CHECKOUT / "LICENSE",
            "usr/share/doc/sandboxd/licenses.txt": CHECKOUT
            / "sandboxd/server/dashboard/licenses.txt",
        }
        for path, source in copies.items():
            if source:
                (own / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, own / path)
        layers = [pack(tree.with_suffix(".tar"), "-C", tree, ".") for tree in (guest, own)]
        config = {
            "Entrypoint": ["/usr/local/bin/entrypoint"],
            "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin"],
            "ExposedPorts": {"3000/tcp": {}},
            "Volumes": {"/var/lib/sandboxd": {}},
        }
        write_archive(archive, f"{REPOSITORY}:{version}", [system_layer(), *layers], config)
    return archive


if __name__ == "__main__":
    print(build(Path(sys.argv[1]).resolve(), cloud_hypervisor()))
