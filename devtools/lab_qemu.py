"""The QEMU that emulates the lab host: that of Debian's testing, with one fault taken out.

When KVM injects an interrupt into a guest, QEMU's `helper_vmrun` notes the vector as the CPU's
pending exception, delivers the interrupt, and leaves that note. If another thread then kicks the
CPU, it gets the vector a second time, even with interrupts off, and the guest resets or hangs.
Nothing needs the note, so our copy goes without the instruction that stores it, which spares a
build of QEMU.
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from .host import IMAGE_CACHE, bootstrap, loader_of

PROGRAM = "usr/bin/qemu-system-x86_64"
NOP = b"\x90"
# The exception's number is the only field there that lies before the CPU's registers in memory.
STORE = re.compile(
    r"^ *(?P<address>[0-9a-f]+):\t(?P<code>[0-9a-f ]+)\tmov +%\w+,-0x\w+\(%r\w+\)\n"
    r"(?:(?!.*\t(?:call|jmp|ret)).*\n){0,10}.*\tcall .*<do_interrupt_x86_hardirq[@>]",
    re.MULTILINE,
)


def command() -> list[str]:
    """The words that run it. It is fetched once, and cached."""
    tree = IMAGE_CACHE / "lab-qemu-forky"
    if not tree.exists():
        print("lab: fetching its QEMU (once; it is cached)", file=sys.stderr)
        with TemporaryDirectory(prefix="lab-build-", dir=IMAGE_CACHE) as name:
            unpacked = Path(name, "tree")
            bootstrap(unpacked, "--variant=extract", "--include=qemu-system-x86", suite="forky")
            remove_fault(unpacked / PROGRAM)
            unpacked.rename(tree)
    firmware = ["-L", tree / "usr/share/qemu", "-L", tree / "usr/share/seabios"]
    return [str(word) for word in (*loader_of(tree), tree / PROGRAM, *firmware)]


def remove_fault(path: Path) -> None:
    disassemble = ["objdump", "--disassemble=helper_vmrun", "--insn-width=16", str(path)]
    store = STORE.search(subprocess.check_output(disassemble, text=True))
    if not store:
        print("lab: this QEMU's code is not as expected, so it may lose guests", file=sys.stderr)
        return
    program, code = bytearray(path.read_bytes()), bytes.fromhex(store["code"])
    place = slice(start := int(store["address"], 16), start + len(code))
    assert program[place] == code, "its code's addresses are not its offsets"
    program[place] = NOP * len(code)
    path.write_bytes(program)
