"""Serves one function on port 8000. Each loads its data once, and returns its handler."""

import ctypes
import hashlib
import html
import json
import random
import string
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer

Handler = Callable[[], bytes]
dice = random.Random(1)


def json_round_trip() -> Handler:
    orders = [{"id": n, "price": dice.random(), "tags": ["a", str(n)]} for n in range(5000)]
    text = json.dumps(orders)
    return lambda: json.dumps(json.loads(text), indent=1).encode()


def templating() -> Handler:
    cell = string.Template("<td>$value</td>")
    table = [[f"<{dice.random():.3f}>" for _ in range(50)] for _ in range(200)]

    def render() -> bytes:
        rows = ("".join(cell.substitute(value=html.escape(it)) for it in row) for row in table)
        return "".join(f"<tr>{row}</tr>" for row in rows).encode()

    return render


def pagerank() -> Handler:
    count = 5000
    links = [dice.sample(range(count), 8) for _ in range(count)]

    def rank() -> bytes:
        ranks = [1 / count] * count
        for _ in range(10):
            following = [0.15 / count] * count
            for page, targets in enumerate(links):
                for target in targets:
                    following[target] += 0.85 * ranks[page] / len(targets)
            ranks = following
        return repr(max(ranks)).encode()

    return rank


def rotation() -> Handler:
    width, height = 1600, 1200
    pixels = memoryview(dice.randbytes(4 * width * height)).cast("I")
    return lambda: b"".join(pixels[x::width][::-1].tobytes() for x in range(width))


def aes() -> Handler:
    """Python has no cipher of its own, so this calls the OpenSSL that it links to."""
    crypto, message = ctypes.CDLL("libcrypto.so.3"), dice.randbytes(4 << 20)
    crypto.EVP_CIPHER_CTX_new.restype = crypto.EVP_aes_256_ctr.restype = ctypes.c_void_p
    key = dice.randbytes(32)

    def encrypt() -> bytes:
        context, cipher = map(
            ctypes.c_void_p, (crypto.EVP_CIPHER_CTX_new(), crypto.EVP_aes_256_ctr())
        )
        out, length = ctypes.create_string_buffer(len(message)), ctypes.c_int()
        crypto.EVP_EncryptInit_ex(context, cipher, None, key, bytes(16))
        crypto.EVP_EncryptUpdate(context, out, ctypes.byref(length), message, len(message))
        crypto.EVP_CIPHER_CTX_free(context)
        return out.raw[: length.value]

    return encrypt


def records() -> Handler:
    """100 MiB of objects. A request reads a tenth of them, which writes their reference counts."""
    rows = [dice.randbytes(1000) for _ in range(100_000)]
    return lambda: bytes(row[500] for row in rows[40_000:50_000])


FUNCTIONS = {
    "json": json_round_trip,
    "templating": templating,
    "pagerank": pagerank,
    "rotation": rotation,
    "aes": aes,
    "records": records,
}


def main() -> None:
    handle = FUNCTIONS[sys.argv[1]]()

    class Request(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            answer = hashlib.sha256(handle()).hexdigest().encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    server = HTTPServer(("", 8000), Request)
    print("listening", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
