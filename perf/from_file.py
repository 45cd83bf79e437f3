"""Speed when RAM holds only some of the experts, with the file in the page cache and without. Prints JSON."""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path

from synth_model import token_ids

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.engine import Engine
from strata_triton.runtime.forcing import ForcedSequence

DEPTH, SETTLE, DECODE = 512, 64, 64


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(engine: Engine, cold: Path | None) -> dict[str, dict[str, float]]:
    """One run of each. If `cold`, that file is evicted before every one."""
    ids, results = token_ids(4096).tolist(), {}

    def timed(name: str, tokens: int, work: Callable[[], object]) -> None:
        if cold:
            evict(cold)
        before, began = engine.counters().file_bytes, time.perf_counter()
        work()
        seconds, read = time.perf_counter() - began, engine.counters().file_bytes - before
        results[name] = {"tok_s": round(tokens / seconds, 1), "file_gb_s": round(read / seconds / 1e9, 2)}

    sequence = ForcedSequence(engine, ids[:DEPTH])
    timed("prompt 4096", 4096, ForcedSequence(engine, ids).prefill)
    timed("prompt 512", DEPTH, sequence.prefill)
    for token in ids[DEPTH : DEPTH + SETTLE]:
        sequence.decode(token)
    timed("decode", DECODE, lambda: [sequence.decode(token) for token in ids[DEPTH + SETTLE :][:DECODE]])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="on a disk, and read or written just before")
    parser.add_argument("--vram", default="11GiB")
    parser.add_argument("--ram", default="20GiB")
    parser.add_argument("--cpu-share", default="0")
    args = parser.parse_args()
    with st.load(args.model, vram=args.vram, ram=args.ram, context=4352, draft=None, cpu_share=args.cpu_share) as llm:
        engine = llm.engine
        measure(engine, None)  # warm-up
        results = {"warm": measure(engine, None), "cold": measure(engine, args.model)}
        vram, host = devices.used_vram_bytes(engine.device) or 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(results | {"vram_mib": vram >> 20, "peak_host_mib": host >> 10}))


if __name__ == "__main__":
    main()
