"""Run `strata-triton ARGS...` on a PCIe link that is K times slower: what crosses it, either way, crosses K times.

A preloaded library, built from slow_bus.c, repeats cudaMemcpy and cudaMemcpyAsync, through which torch copies. The
kernels that read or write pinned memory are launched K times. Repeats stay on their stream, and graphs capture them.
Copies and exchanges with the CPU of under 64 KiB are left as they are, since latency bounds them. A repeat costs its
launch as well, and a repeated copy of memory that is not pinned also repeats the driver's staging on the host.

`K --run COMMAND...` slows the copies of any program that links CUDA's runtime dynamically, but none of its kernels.

The rates that result are measured and printed first.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import gc
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:  # the script starts itself again, and should not import torch twice
    import torch

    from strata_triton.kernels.expert_shape import CopyList, Part

SOURCE = Path(__file__).resolve().with_suffix(".c")
LIBRARY = SOURCE.parents[1] / ".cache" / "slow_bus.so"
LARGE = 64 << 10  # as in slow_bus.c
DECOY_BYTES = 16 << 20  # far more than a mailbox has
EXPERT = (1184, 2560)  # 1.7 MB in Q4_0
PIECES = 64  # together larger than an L2 cache


def fail(message: str) -> NoReturn:
    sys.exit(f"slow_bus.py: {message}")


def build(library: Path) -> None:
    library.parent.mkdir(exist_ok=True)
    fresh = library.with_suffix(f".{os.getpid()}")  # a running process may have the old one mapped
    try:
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", SOURCE, "-o", fresh, "-ldl"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        fail(f"cannot build {SOURCE.name} with cc ({error}); install a C compiler")
    fresh.replace(library)


def preload(times: int) -> ctypes.c_int:
    """Start this script again with the library, unless it is there. Return the library's count of repeats."""
    preloaded = os.environ.get("LD_PRELOAD", "")
    if str(LIBRARY) not in preloaded or os.environ.get("SLOW_BUS") != str(times):
        build(LIBRARY)
        environment = os.environ | {"LD_PRELOAD": f"{LIBRARY} {preloaded}".strip(), "SLOW_BUS": str(times)}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(None), "slow_bus_times")
    except ValueError:
        fail(f"{LIBRARY} was not preloaded; its path may have no space or colon")


def slowed(kernels: Any, times: int, decoy_mailbox: torch.Tensor) -> dict[str, Callable[..., None]]:
    """Return replacements for those of a backend's operations that can cross the bus, by name.

    `decoy_mailbox` holds the address of pinned memory that nothing reads.
    """
    real = SimpleNamespace(**vars(kernels))

    def fetch(copy_list: CopyList, part: Part, from_host: bool, *rest: Any, **named: Any) -> None:
        for _ in range(times if from_host else 1):
            real.fetch(copy_list, part, from_host, *rest, **named)

    def copy_experts(copy_list: CopyList, size: int, from_host: bool) -> None:
        for _ in range(times if from_host else 1):
            real.copy_experts(copy_list, size, from_host)

    def write_back(copy_list: CopyList, part: Part, to_host: bool) -> None:
        for _ in range(times if to_host else 1):
            real.write_back(copy_list, part, to_host)

    def publish(x: torch.Tensor, *rest: Any) -> None:
        # The host spoils a row that it has read, and a second write would make it valid again.
        for _ in range(times - 1 if x.nbytes >= LARGE else 0):
            real.publish(x, *rest[:-1], decoy_mailbox)
        real.publish(x, *rest)

    def collect(routed: torch.Tensor, sums: torch.Tensor) -> None:
        for _ in range(times - 1 if routed.nbytes >= LARGE else 0):
            real.collect(routed.new_empty(routed.shape), sums)  # it adds, so the real rows get it once
        real.collect(routed, sums)

    return {operation.__name__: operation for operation in (fetch, copy_experts, write_back, publish, collect)}


def seconds_of(work: Callable[[], object]) -> float:
    """Return the device's time for the fastest of three runs."""
    import torch

    start, end, timings = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), []
    for _ in range(3):
        start.record()
        work()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1e3)
    return min(timings)


def measure(fetch: Callable[..., None] | None, device: torch.device) -> dict[str, float]:
    """Return the link's rates in GB/s, for experts that cross one at a time."""
    import torch

    from strata_triton import device as devices
    from strata_triton.kernels.expert_shape import CopyList, ExpertShape, addresses_in
    from strata_triton.support.ggml_types import BY_NAME

    shape = ExpertShape.of([(BY_NAME["Q4_0"], *EXPERT)], repacked=True)
    pages = devices.HostPages(PIECES * shape.raw_bytes, device)
    host = pages.lock().view(PIECES, -1)
    slots = torch.empty(PIECES, shape.slot_bytes, dtype=torch.uint8, device=device)
    on_host, on_device = list(host), list(slots[:, : shape.raw_bytes])
    seconds = {
        "copy to the device": seconds_of(lambda: torch._foreach_copy_(on_device, on_host, non_blocking=True)),
        "copy from the device": seconds_of(lambda: torch._foreach_copy_(on_host, on_device, non_blocking=True)),
    }
    if fetch:
        pairs = zip(addresses_in(host)[:, None], addresses_in(slots)[:, None], strict=True)
        copy_lists = [CopyList(*torch.from_numpy(CopyList.packed(*pair)).to(device)) for pair in pairs]

        def fetch_each(breaks: devices.GraphBreaks) -> None:
            for copy_list in copy_lists:
                fetch(copy_list, shape.parts[0], True)

        # A graph, as in a decode step, is where the L2 cache would most likely serve a repeat.
        graph = devices.PiecewiseGraph(fetch_each, device, "the measurement of the link")
        graph.capture(lambda run: run())
        seconds["kernel reading pinned memory"] = seconds_of(graph.run)
    return {name: host.nbytes / taken / 1e9 for name, taken in seconds.items()}


def report(times: int, real: dict[str, float], emulated: dict[str, float]) -> None:
    say = functools.partial(print, "slow_bus.py:", file=sys.stderr, flush=True)
    for name, rate in emulated.items():
        slowdown = real[name] / rate
        say(f"emulated {name}: {rate:.1f} GB/s ({real[name]:.1f} on the real link, {slowdown:.1f} times as fast)")
        if slowdown < 0.75 * times:
            say(f"warning: that is not {times} times; the repeats are missed, or a cache serves them")


def slow_the_link(times: int, with_kernels: bool) -> None:
    repeats = preload(times)

    import torch

    if not (torch.version.cuda and torch.cuda.is_available()):
        fail(f"torch {torch.__version__} sees no CUDA device, and only NVIDIA's link can be slowed")

    from strata_triton import device as devices
    from strata_triton.kernels.backend import kernels_for

    device = torch.device("cuda", torch.cuda.current_device())
    kernels = kernels_for(device) if with_kernels else None
    repeats.value = 1
    real = measure(kernels and kernels.fetch, device)
    repeats.value = times
    if kernels:
        decoy = torch.empty(DECOY_BYTES // 8, dtype=torch.int64, pin_memory=True)
        decoy[0] = decoy[16:].data_ptr()  # it holds its own address, so that it takes no VRAM and serves any card
        vars(kernels).update(slowed(kernels, times, decoy))
    report(times, real, measure(kernels and kernels.fetch, device))
    gc.collect()  # so that no cycle keeps the graph and its memory
    devices.release_cached(device)


def positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 31):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("times", metavar="K", type=positive, help="how many times slower the link is")
    parser.add_argument("words", metavar="ARGS", nargs=argparse.REMAINDER, help="strata-triton's, or --run COMMAND...")
    args = parser.parse_args()
    if args.words in ([], ["--run"]):
        parser.error("give strata-triton's arguments after K, or --run and a command")
    runs_another = args.words[0] == "--run"
    slow_the_link(args.times, with_kernels=not runs_another)
    if runs_another:
        try:
            os.execvp(args.words[1], args.words[1:])
        except OSError as error:
            fail(f"cannot run {args.words[1]} ({error.strerror})")

    from strata_triton import cli

    sys.argv = ["strata-triton", *args.words]
    cli.main()


if __name__ == "__main__":
    main()
