"""Local folders to tar and back."""

import os
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO, Any, cast

from ._errors import GuestError
from ._guest import CHUNK_BYTES

_SIP_BYTES = 64 << 10


def pack(path: Path, name: str) -> Iterator[bytes]:
    """A tar in which `path` is called `name`."""
    return pack_files(walk(path, name))


def walk(
    path: Path, name: str, enters: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[Path, str]]:
    """Yields `path` and all below it, each with its name in a tar."""
    yield path, name
    if not path.is_symlink() and path.is_dir() and enters(name):
        for child in sorted(path.iterdir()):
            yield from walk(child, f"{name}/{child.name}", enters)


def pack_files(files: Iterable[tuple[Path, str]], with_times: bool = True) -> Iterator[bytes]:
    """A tar that has no owners, and in which links stay links."""
    with tarfile.open(fileobj=BytesIO(), mode="w") as describer:
        for file, called in files:
            yield from _entry(describer, file, called, with_times)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entry(describer: tarfile.TarFile, path: Path, name: str, with_times: bool) -> Iterator[bytes]:
    entry = describer.gettarinfo(path, name)
    # Sockets and devices mean nothing on another machine.
    if entry is None or entry.isdev():
        return
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    entry.mtime = int(entry.mtime) if with_times else 0
    # The folder that is unpacked into keeps its own mode.
    if name != ".":
        yield entry.tobuf(tarfile.GNU_FORMAT)
    if entry.isfile():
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


class _Sips:
    """`tarfile` reads a name or an attribute at once, however long it claims to be."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _SIP_BYTES:
            raise tarfile.ReadError("a header is too long")
        return self._file.read(size)


def unpack(archive: IO[bytes], folder: Path) -> None:
    """The sandbox wrote the archive. No link in `folder` is ever followed, so nothing outside it
    is written, or linked hard.

    `tarfile`'s own filters are missing from Debian 12's Python, and refuse a venv's links.
    """
    folder.mkdir(parents=True, exist_ok=True)

    def place(name: str) -> Path:
        path = Path(name)
        is_plain = path.parts and not path.anchor and ".." not in path.parts
        if not is_plain or any((folder / above).is_symlink() for above in path.parents[:-1]):
            raise GuestError(f"the sandbox sent {name!r}, which may lead out of {folder}")
        return folder / path

    try:
        with tarfile.open(fileobj=cast(IO[bytes], _Sips(archive)), mode="r:") as tar:
            while entry := tar.next():
                # It would remember every entry.
                cast(Any, tar).members.clear()
                if Path(entry.name).parts and not entry.isdev():
                    source = place(entry.linkname) if entry.islnk() else None
                    _create(tar, entry, place(entry.name), source)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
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
            shutil.copyfileobj(content, file, _SIP_BYTES)
        path.chmod(entry.mode & 0o755 | 0o600)
        os.utime(path, (entry.mtime, entry.mtime))
