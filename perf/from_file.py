"""Speed when RAM holds only some of the experts, with the file in the page cache and without. Prints JSON."""

import argparse
import json
import os
import resource
import time
from pathlib import Path

from synth_model import token_ids

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.engine import Engine

DEPTH, SETTLE, DECODE = 512, 64, 64


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(engine: Engine, cold: Path | None) -> dict[str, dict[str, float]]:
    """One run of each. If `cold`, that file is evicted before every one."""
    ids, results = token_ids(4096).tolist(), {}

    def timed(name: str, tokens: range, stepwise: bool) -> None:
        if cold:
            evict(cold)
        before, began = engine.counts().file_bytes, time.perf_counter()
        _ = [engine.step(ids[at]) for at in tokens] if stepwise else engine.read(ids[: len(tokens)])
        seconds, read = time.perf_counter() - began, engine.counts().file_bytes - before
        results[name] = {"tok_s": round(len(tokens) / seconds, 1), "file_gb_s": round(read / seconds / 1e9, 2)}

    timed("prompt 4096", range(4096), stepwise=False)
    timed("prompt 512", range(DEPTH), stepwise=False)
    for position in range(DEPTH, DEPTH + SETTLE):
        engine.step(ids[position])
    timed("decode", range(DEPTH + SETTLE, DEPTH + SETTLE + DECODE), stepwise=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="on a disk, and read or written just before")
    parser.add_argument("--vram", default="11GiB")
    parser.add_argument("--ram", default="20GiB")
    parser.add_argument("--cpu-share", default="0")
    args = parser.parse_args()
    with st.load(args.model, vram=args.vram, ram=args.ram, context=4352, draft=None, cpu_share=args.cpu_share) as llm:
        engine = llm._shared.engine
        measure(engine, None)  # warm-up
        results = {"warm": measure(engine, None), "cold": measure(engine, args.model)}
        vram, host = devices.used_vram_bytes(engine.device) or 0, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(results | {"vram_mib": vram >> 20, "peak_host_mib": host >> 10}))


if __name__ == "__main__":
    main()
