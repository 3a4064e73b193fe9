"""Keeps a bounded part of a stream that may be endless."""

#: Of each stream, unless a call says otherwise.
MAX_OUTPUT = 32 << 20


class Capture:
    """Keeps the start and the end, where a program says most."""

    def __init__(self, limit: int) -> None:
        self._limit, self._kept, self._left_out = limit, bytearray(), 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if len(self._kept) > 2 * self._limit:
            self._cut()

    def _cut(self) -> None:
        middle, excess = self._limit // 2, max(0, len(self._kept) - self._limit)
        del self._kept[middle : middle + excess]
        self._left_out += excess

    @property
    def is_truncated(self) -> bool:
        return self._left_out + len(self._kept) > self._limit

    def text(self) -> str:
        self._cut()
        middle = self._limit // 2
        note = f"\n[{self._left_out} bytes left out]\n".encode() if self._left_out else b""
        return (self._kept[:middle] + note + self._kept[middle:]).decode(errors="replace")
