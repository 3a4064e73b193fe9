"""Local folders to tar and back."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

from ._errors import GuestError
from ._guest import CHUNK_BYTES


def pack(path: Path, name: str, with_times: bool = True) -> Iterator[bytes]:
    """A tar in which `path` is called `name`. It has no owners, and links stay links."""
    with tarfile.open(fileobj=BytesIO(), mode="w") as describer:
        yield from _entries(describer, path, name, with_times)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entries(
    describer: tarfile.TarFile, path: Path, name: str, with_times: bool
) -> Iterator[bytes]:
    entry = describer.gettarinfo(path, name)
    # Sockets and devices mean nothing on another machine.
    if entry is None or entry.isdev():
        return
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mtime = int(entry.mtime) if with_times else 0
    yield entry.tobuf(tarfile.GNU_FORMAT)
    if entry.isdir():
        for child in sorted(path.iterdir()):
            yield from _entries(describer, child, f"{name}/{child.name}", with_times)
    elif entry.isfile():
        with path.open("rb") as file:
            left = entry.size
            while left:
                if not (chunk := file.read(min(left, CHUNK_BYTES))):
                    raise OSError(f"{path} shrank while it was read")
                left -= len(chunk)
                yield chunk
        yield bytes(-entry.size % tarfile.BLOCKSIZE)


def batched(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Joins small chunks, each of which would cost a call."""
    batch = bytearray()
    for chunk in chunks:
        batch += chunk
        if len(batch) >= CHUNK_BYTES:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)


def unpack(archive: IO[bytes], folder: Path) -> None:
    """The sandbox wrote the archive. Nothing outside `folder` is written, or linked hard.

    `tarfile`'s own filters are missing from Debian 12's Python, and refuse a venv's links.
    """
    folder.mkdir(parents=True, exist_ok=True)
    root = folder.resolve()

    def place(name: str) -> Path:
        path = root / name
        path = Path(os.path.realpath(path.parent)) / path.name
        if path.name == ".." or root not in path.parents:
            raise GuestError(f"the sandbox sent {name!r}, which leads out of {folder}")
        return path

    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for entry in tar:
                if Path(entry.name) != Path() and not entry.isdev():
                    source = place(entry.linkname) if entry.islnk() else None
                    _create(tar, entry, place(entry.name), source)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise GuestError(f"the sandbox sent a damaged archive: {error}") from error


def _create(tar: tarfile.TarFile, entry: tarfile.TarInfo, path: Path, source: Path | None) -> None:
    if entry.issparse():
        raise GuestError(f"the sandbox sent {entry.name!r} as a sparse file, unasked")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink() or path.is_file():
        path.unlink()
    if entry.isdir():
        path.mkdir(exist_ok=True)
    elif entry.issym():
        path.symlink_to(entry.linkname)
    elif source:
        os.link(source, path, follow_symlinks=False)
    elif content := tar.extractfile(entry):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(entry.mode & 0o755 | 0o600)
        os.utime(path, (entry.mtime, entry.mtime))
