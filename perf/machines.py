"""Run strata_triton and llama.cpp on the PCs that people own, as one big machine can stand in for them.

A small PC has 28 GiB of RAM left, and starts with none of the file in the page cache. The narrow PC has eight cores
and an emulated link of a third of the speed. Prints a JSON line for each run, and then a table.

llama.cpp's settings suit one model. They are for flash-next, except on gpt-oss-11: gpt-oss-120b with --layers 24.
"""

import argparse
import json
import mmap
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from compare import number, table

HERE = Path(__file__).parent
Results = dict[str, Any]
_BLOCK, _BLOCKS = 4 << 20, 1024  # of the disk's own test


class Machine(NamedTuple):
    vram: str
    peer_runs: list[str]  # llama.cpp's best settings for that VRAM; each figure is taken from the best of them
    is_small: bool = False
    is_narrow: bool = False
    prompts: str = "512,4096"
    sequences: int = 1


def _pinned(cache_mib: int, cpu_layers: int, share: float = 0) -> list[str]:
    decode = f"--no-mmap --cpu-moe 48 --moe-cache-mib {cache_mib} --cpu-share {share} --runs 0"
    return [decode, f"--no-mmap --cpu-moe {cpu_layers} --decode 0 --settle 0"]


MACHINES = {
    "small-22": Machine("22.5GiB", ["--cpu-moe 29 --runs 1 --prompt 512"], is_small=True),
    "small-11": Machine("11GiB", ["--cpu-moe 43 --runs 1 --prompt 512 --patience 45"], is_small=True),
    "narrow": Machine("11GiB", _pinned(4900, 43, share=0.7), is_narrow=True),
    "ample-22": Machine("22.5GiB", _pinned(16700, 29)),
    "ample-11": Machine("11GiB", _pinned(4900, 43)),
    "long-11": Machine("11GiB", [], prompts="32768"),
    "small-11-four": Machine("11GiB", [], is_small=True, prompts="64", sequences=4),
    "narrow-four": Machine("11GiB", [], is_narrow=True, prompts="64", sequences=4),
}
_FOR_FLASH_NEXT = list(MACHINES)
# A layer's experts take 1,614 MiB. Passes of 512 tokens leave the most VRAM to them, and so decode fastest.
MACHINES["gpt-oss-11"] = Machine(
    "11GiB",
    [
        "--no-mmap --ubatch 512 --cpu-moe 24 --moe-cache-mib 8400 --cpu-share 0,0.5 --runs 0",
        "--ubatch 512 --cpu-moe 19 --runs 0 --patience 3",
    ],
)


def disk_rate(path: Path) -> float:
    """Return the gigabytes that direct reads of 4 MiB, 16 at a time, get from the file's disk in a second."""
    descriptor, stride = os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size // _BLOCKS // 4096 * 4096
    os.fsync(descriptor)

    def read(first: int) -> int:
        room = mmap.mmap(-1, _BLOCK, flags=mmap.MAP_PRIVATE)
        room.madvise(mmap.MADV_HUGEPAGE)
        return sum(os.preadv(descriptor, [room], block * stride) for block in range(first, _BLOCKS, 16))

    began = time.perf_counter()
    with ThreadPoolExecutor(16) as threads:
        size = sum(threads.map(read, range(16)))
    os.close(descriptor)
    return round(size / (time.perf_counter() - began) / 1e9, 2)


def run(machine: Machine, model: Path, words: list[object]) -> list[Results]:
    """Run a Python program on a machine. Return its lines of JSON, each with the most memory that it has held."""
    command, environment = [sys.executable, *words], dict(os.environ)
    if machine.is_narrow:
        command = ["taskset", "-c", "0-7", *command]
    if machine.is_small:
        command = [sys.executable, HERE / "balloon.py", "--drop", model, 28, *command]
        environment["STRATA_RESIDENT_HEADROOM_GIB"] = "4"  # the default with 32 GB
    began, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        while process.poll() is None:
            try:
                engines = process.children() if machine.is_small else [process]
                peak = max([peak, *(engine.memory_info().rss for engine in engines)])
            except psutil.NoSuchProcess:
                break
            time.sleep(0.25)
        output = process.communicate()[0]
    # Each object starts a line, and plan's goes on over several.
    results = [json.JSONDecoder().raw_decode(output, found.start())[0] for found in re.finditer(r"^\{", output, re.M)]
    if process.returncode or not results:
        results.append({"error": process.returncode})
    return [result | {"peak_rss_mib": peak >> 20, "seconds": round(time.perf_counter() - began)} for result in results]


def ours(machine: Machine, args: argparse.Namespace) -> Results:
    start = [HERE / "slow_bus.py", 3] if machine.is_narrow else ["-m", "strata_triton"]
    flags = ["--ids", args.ids, "--vram", machine.vram, "--prompt", machine.prompts]
    flags += ["--sequences", machine.sequences, "--json"]
    result = run(machine, args.model, [*start, "bench", args.model, *flags])[-1]
    if machine.sequences == 1:
        plan = run(machine, args.model, [*start, "plan", args.model, "--vram", machine.vram, "--json"])[-1]
        result |= {name: plan.get(name) for name in ("estimated_decode_tok_s", "rates")}
    return result


def peer(machine: Machine, args: argparse.Namespace, flags: str) -> list[Results]:
    start = [HERE / "slow_bus.py", 3, "--run", sys.executable] if machine.is_narrow else []
    shared = [args.model, "--lib", args.lib, "--bindings", args.lib, "--ids", args.ids]
    return run(machine, args.model, [*start, HERE / "llama_peer.py", *shared, *flags.split()])


def figures(result: Results) -> dict[str, float]:
    speeds = {"Decode": result.get("decode_tok_s"), "First 128": result.get("settle_tok_s")}
    speeds["plan's estimate"] = result.get("estimated_decode_tok_s")
    speeds |= {f"Prompt {int(tokens):,}": speed for tokens, speed in result.get("prompt_tok_s", {}).items()}
    return {name: speed for name, speed in speeds.items() if speed}


def fits(result: Results, machine: Machine) -> bool:
    """Return whether a run of llama.cpp stayed within the machine's VRAM, give or take a hundredth."""
    return (result.get("vram_mib") or 0) <= 1.01 * 1024 * float(machine.vram.removesuffix("GiB"))


def report(results: dict[str, list[Results]]) -> str:
    columns, rows = list({name: 0 for runs in results.values() for name in figures(runs[0])}), []
    for name, (first, *others) in results.items():
        rows.append([name])
        others = [run for run in others if fits(run, MACHINES[name])]
        for column in columns:
            speed, best = figures(first).get(column), max((figures(run).get(column, 0) for run in others), default=0)
            rows[-1].append(
                number(speed) + ((best and f" / {number(best)} = **{speed / best:.2f}x**") or "") if speed else ""
            )
    return table(["Tokens per second, ours / llama.cpp's", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="from synth_model.py; on a disk for the small PCs")
    parser.add_argument("--ids", type=Path, required=True, help="the ids that synth_model.py has saved")
    parser.add_argument("--lib", type=Path, help="the folder that llama_build.sh made; without it, only ours runs")
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=_FOR_FLASH_NEXT)
    args, results = parser.parse_args(), dict[str, list[Results]]()
    if any(MACHINES[name].is_small for name in args.machines):
        print(json.dumps({"disk_gb_s": disk_rate(args.model)}), flush=True)
    for name in args.machines:
        machine, results[name] = MACHINES[name], []
        for flags in [None, *(machine.peer_runs if args.lib else ())]:
            for result in peer(machine, args, flags) if flags else [ours(machine, args)]:
                results[name].append(result)
                print(json.dumps({"machine": name, "llama.cpp": flags} | result), flush=True)
    print(report(results))


if __name__ == "__main__":
    main()
