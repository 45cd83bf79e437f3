"""Run strata_triton and llama.cpp on flash-next with less VRAM than it needs. Writes placement.json, .md and .svg."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from compare import HERE, Results, number, table

# What llama.cpp takes for flash-next, in MiB: in all, for one layer's experts, and beside its expert cache.
PEER_WHOLE, PEER_LAYER, PEER_FIXED, LAYERS = 47187, 853, 6340, 48
FULL_CONTEXT = 32768
CACHE_ALONE = ("--cpu-share", 0, "--draft", "none")  # drafting.py measures those


def watched(*arguments: object) -> tuple[str, Results]:
    """A Python command's output, its peak resident memory, and the card's peak by the driver, every 50 ms."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-lms", "50"]
    with tempfile.TemporaryFile("w+") as samples:
        sampler = subprocess.Popen(query, stdout=samples) if shutil.which(query[0]) else None
        began = time.perf_counter()
        try:
            child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
            assert child.stdout
            output = child.stdout.read(1)
            first_output = time.perf_counter() - began
            output += child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        finally:
            if sampler:
                sampler.terminate()
                sampler.wait()
        if status:
            raise SystemExit(f"this failed: {' '.join(map(str, arguments))}")
        samples.seek(0)
        vram = max(map(int, samples.read().split()), default=None)
    peaks = {"peak_vram_mib": vram, "peak_host_mib": usage.ru_maxrss >> 10, "first_output_s": round(first_output, 1)}
    print(output.strip(), peaks, file=sys.stderr, flush=True)
    return output, peaks


def ours(model: Path, ids: Path, gib: float, *flags: object) -> Results:
    output, peaks = watched(
        "-m", "strata_triton", "bench", model, "--ids", ids, "--vram", f"{gib}GiB", "--json", *CACHE_ALONE, *flags
    )
    return json.loads(output) | peaks


def peer(args: argparse.Namespace) -> dict[float, list[Results]]:
    """Its expert cache at each size, and at the compared ones also as many whole layers as fit."""

    def runs(cpu_moe: list[int], cache_mib: list[int]) -> list[Results]:
        lists = ["--cpu-moe", ",".join(map(str, cpu_moe)), "--moe-cache-mib", ",".join(map(str, cache_mib))]
        where = [args.model, "--ids", args.ids, "--lib", args.lib, "--bindings", args.lib]
        return list(map(json.loads, watched(HERE / "llama_peer.py", *where, "--no-mmap", *lists)[0].splitlines()))

    cached = runs([LAYERS], [int(gib * 1024 - PEER_FIXED) // 100 * 100 for gib in args.sizes])
    results = {gib: [run] for gib, run in zip(args.sizes, cached, strict=True)}
    static = runs([math.ceil((PEER_WHOLE - gib * 1024) / PEER_LAYER) for gib in args.compared], [0])
    for gib, run in zip(args.compared, static, strict=True):
        results[gib].append(run)
    return results


def speeds(run: Results) -> list[float]:
    return [run["decode_tok_s"], *run["prompt_tok_s"].values()]


def best(runs: list[Results]) -> list[float]:
    return [max(column) for column in zip(*(speeds(run) for run in runs if "error" not in run), strict=True)]


def report(results: Results) -> str:
    rows = []
    for gib, run in results["ours"].items():
        pairs = zip(speeds(run), best(results["llama.cpp"][gib]), strict=True)
        ratios = [f"{number(speed)} / {number(theirs)} = **{speed / theirs:.2f}x**" for speed, theirs in pairs]
        peaks = [f"{run[name] or 0:,}" for name in ("peak_vram_mib", "peak_host_mib")]
        rows.append([f"{gib:g} GiB", *ratios, f"{run['decode_hits']:.0%}", *peaks])
    header = ["`vram`", "Decode", "Prompt 512", "Prompt 4,096", "Hits", "Peak VRAM, MiB", "Peak host, MiB"]
    full, start = results["full context"], results["start"]
    return (
        f"Tokens per second: ours / llama.cpp's best.\n\n{table(header, rows)}\n\n"
        f"A full context of {FULL_CONTEXT}: {full['peak_vram_mib']} MiB of VRAM, {full['peak_host_mib']} on the host.\n"
        f"The first token comes {start['first_output_s']} s after the start.\n"
    )


def plot(results: Results, path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, panel = plt.subplots(figsize=(7, 4), layout="constrained")
    sizes = list(results["ours"])
    panel.plot(sizes, [run["decode_tok_s"] for run in results["ours"].values()], "C0o-", label="strata_triton")
    panel.plot(sizes, [best(results["llama.cpp"][gib])[0] for gib in sizes], "C1s-", label="llama.cpp")
    device = results["ours"][sizes[0]]["device"].partition("(")[2].rstrip(")")
    panel.set(title=f"flash-next (48 GB) on {device}", xlabel="VRAM, GiB", ylabel="decoded tokens per second")
    panel.set(xticks=sizes, xlim=(0, None), ylim=(0, None))
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="flash-next, from synth_model.py")
    parser.add_argument("--ids", type=Path, required=True, help="from synth_model.py too")
    parser.add_argument("--lib", type=Path, required=True, help="the folder that llama_build.sh made")
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the three files")
    parser.add_argument("--compared", type=float, nargs="+", default=[11, 22.5], help="GiB, with both of its settings")
    parser.add_argument("--plotted", type=float, nargs="*", default=[8, 16], help="GiB, with its cache alone")
    args = parser.parse_args()
    args.sizes, least = sorted({*args.compared, *args.plotted}), min(args.compared)
    args.out.mkdir(parents=True, exist_ok=True)
    generate = ["generate", args.model, "Why is the sky blue?", "--max-tokens", 4, "--vram", f"{least}GiB"]
    full = ["--prompt", FULL_CONTEXT, "--context", FULL_CONTEXT, "--decode", 8, "--settle", 0]
    results: dict[str, Any] = {"ours": {gib: ours(args.model, args.ids, gib) for gib in args.sizes}}
    results["start"] = watched("-m", "strata_triton", *generate)[1]
    results |= {"full context": ours(args.model, args.ids, least, *full), "llama.cpp": peer(args)}
    (args.out / "placement.json").write_text(json.dumps(results, indent=1))
    (args.out / "placement.md").write_text(text := report(results))
    print(text)
    plot(results, args.out / "placement.svg")


if __name__ == "__main__":
    main()
