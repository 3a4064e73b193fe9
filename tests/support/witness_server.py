"""Runs in a guest. Each request answers with digests of its state, before and after changing it."""

import hashlib
import os
import socket

PAGE = 4096
memory = bytearray(os.urandom(512 * PAGE))
file = os.open("/home/user/witness", os.O_RDWR | os.O_CREAT)


def digest():
    # What has reached the disk is read from there.
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    return hashlib.md5(memory + os.pread(file, 1 << 20, 0)).hexdigest()


with socket.create_server(("127.0.0.1", 8000)) as server:
    while True:
        with server.accept()[0] as client:
            client.recv(PAGE)
            before = digest()
            for number in os.urandom(16):
                fill = os.urandom if number % 4 else bytes
                memory[number * 2 * PAGE : (number + 1) * 2 * PAGE] = fill(2 * PAGE)
            os.pwrite(file, os.urandom(3 * PAGE), os.urandom(1)[0] * PAGE)
            client.sendall(f"HTTP/1.0 200 OK\r\n\r\n{before} {digest()}".encode())
