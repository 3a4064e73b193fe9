"""Runs in a guest, and holds numbered pages in three areas: its memory, /dev/shm and the disk.

It does what a line from the pipe `ask` says, and writes each area's checksum to the pipe `answer`.
"""

import mmap
import os
import zlib

PAGE, PAGES = 4096, 512
AREAS = "memory", "shm", "disk"


def content(number):
    """Page 0 is all zeros, which a snapshot doesn't store."""
    return number.to_bytes(8, "little") * (PAGE // 8)


def main():
    memory = mmap.mmap(-1, PAGES * PAGE, mmap.MAP_PRIVATE)
    buffer = mmap.mmap(-1, PAGES * PAGE)
    shm, disk = (os.open(it, os.O_RDWR | os.O_CREAT) for it in ("/dev/shm/pages", "pages"))
    direct = os.open("pages", os.O_RDWR | os.O_DIRECT)
    for file in shm, disk:
        os.ftruncate(file, PAGES * PAGE)
    os.mkfifo("answer")
    os.mkfifo("ask")
    while True:
        with open("ask") as ask:
            verb, *numbers = ask.read().split()
        first, *numbers = map(int, numbers)
        data, start = b"".join(map(content, numbers)), first * PAGE
        end = start + len(data)
        match verb:
            case "memory":
                memory[start:end] = data
            case "shm" | "disk":
                os.pwrite(shm if verb == "shm" else disk, data, start)
            case "direct-write":
                buffer[: len(data)] = data
                os.pwrite(direct, memoryview(buffer)[: len(data)], start)
            case "direct-read":
                # The disk's device writes to this memory, and the guest's CPU doesn't.
                os.preadv(direct, [memoryview(memory)[start:end]], start)
            case "discard":
                memory.madvise(mmap.MADV_DONTNEED, start, len(data))
            case "evict":
                os.fsync(disk)
                os.posix_fadvise(disk, 0, 0, os.POSIX_FADV_DONTNEED)
        areas = memory, *(os.pread(file, PAGES * PAGE, 0) for file in (shm, disk))
        with open("answer", "w") as answer:
            print(*map(zlib.crc32, areas), file=answer)


if __name__ == "__main__":
    main()
