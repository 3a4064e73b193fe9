"""The smallest packages that pip, npm and apt will install."""

import hashlib
import io
import json
import tarfile
import zipfile


def tar(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", format=tarfile.GNU_FORMAT) as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def python_index():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        wheel.writestr("standin.py", "print('from pip')")
        info = "standin-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: standin\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return {"simple/standin/standin-1.0-py3-none-any.whl": packed.getvalue()}


def npm_registry(url):
    manifest = {"name": "standin", "version": "1.0.0"}
    files = {
        "package/package.json": json.dumps(manifest),
        "package/index.js": "console.log('from npm')",
    }
    release = manifest | {"dist": {"tarball": f"{url}/npm/standin.tgz"}}
    index = {"name": "standin", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    return {"npm/standin": json.dumps(index).encode(), "npm/standin.tgz": tar(files)}


def apt_repository():
    control = "Package: standin\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
    members = {
        "debian-binary": b"2.0\n",
        "control.tar.gz": tar({"./control": control}),
        "data.tar.gz": tar({"./opt/standin": "from apt"}),
    }
    deb = b"!<arch>\n"
    for name, data in members.items():
        deb += f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode()
        deb += data + b"\n" * (len(data) % 2)
    place = f"Filename: standin.deb\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    return {"apt/standin.deb": deb, "apt/Packages": (control + place).encode()}
