"""Run a command on a machine that has only GIB of RAM left, page cache included.

The rest is held as touched anonymous memory, so the machine must have no swap. A 32 GB desktop has about 28 GiB free.
"""

import argparse
import math
import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

GIB = 1 << 30
PIECE = 1 << 28


def meminfo(key: str) -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields[key].split()[0]) << 10


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # dirty pages would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def touched_piece(_: int) -> mmap.mmap:
    piece = mmap.mmap(-1, PIECE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    piece.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(piece, np.uint8)[:: mmap.PAGESIZE] = 1
    return piece


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--drop", metavar="FILE", type=Path, action="append", default=[], help="first evict it from the page cache"
    )
    parser.add_argument("gib", metavar="GIB", type=float, help="the RAM to leave")
    parser.add_argument("command", metavar="COMMAND", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not 0 < args.gib < math.inf:
        parser.error(f"GIB must be a positive number, not {args.gib}")
    if not args.command or args.command[0].startswith("-"):
        parser.error("a command must follow GIB; options come before it")
    if meminfo("SwapTotal"):
        sys.exit("balloon.py: this machine has swap, which would take the balloon; turn it off")
    try:
        for path in args.drop:
            evict(path)
        pieces = int(meminfo("MemAvailable") - args.gib * GIB) // PIECE
        with ThreadPoolExecutor(16) as threads:
            held = list(threads.map(touched_piece, range(pieces)))
        taken, left = len(held) * PIECE / GIB, meminfo("MemAvailable") / GIB
        print(f"balloon.py: {taken:.1f} GiB are held, and {left:.1f} GiB are left", file=sys.stderr, flush=True)
        code = subprocess.run(args.command).returncode
    except OSError as error:
        sys.exit(f"balloon.py: {error}")
    sys.exit(code if code >= 0 else 128 - code)  # as a shell reports a signal


if __name__ == "__main__":
    main()
