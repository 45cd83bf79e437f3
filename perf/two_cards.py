"""One card alone, with a helper, with peers and with a worker, warm and cold. Writes two-cards.json and .md.

If all roles are on one card, it also emulates a peer that has a card of its own.
"""

import argparse
import contextlib
import gc
import io
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from balloon import evict
from compare import Results, table
from delayed_worker import replaying_rows
from synth_model import token_ids

import strata_triton as st
from strata_triton import device as devices
from strata_triton.device import phases
from strata_triton.options import LoadOptions
from strata_triton.runtime.engine import Engine
from strata_triton.runtime.experts.file import FileSource
from strata_triton.runtime.experts.peer import process
from strata_triton.runtime.forcing import prefill_afresh
from strata_triton.runtime.planner.plan import Plan
from strata_triton.runtime.timeline import Timeline
from strata_triton.support import copying
from strata_triton.support.sizes import parse_size

PROMPTS, REPLY = (627, 2441), 48
WAITING, EMULATED, WORKER = "wait for the peer", "peer, emulated", "a worker on loopback"
BLOCK, DISK_SAMPLE = 4 << 20, 8 << 30


def setups(second: str, lent: str) -> dict[str, tuple[Results, bool]]:
    """The options of each, and whether it also runs cold. Those come last, since they empty the page cache."""
    card, _, size = second.partition("@")
    halves = [f"{card}@{parse_size('--second', size) // 2}" if size else card] * 2
    return {
        "whole helper, staged": ({"helpers": [second], "direct_copies": False}, False),
        "whole helper": ({"helpers": [second]}, False),
        "worker": ({"peer": WORKER}, False),
        "two peers": ({"peers": halves}, False),
        EMULATED: ({"peer": second}, False),
        "peer, staged": ({"peer": second, "direct_copies": False}, False),
        "peer": ({"peer": second}, True),
        "peer, decode only": ({"peer": second, "ep_prefill": False}, True),
        "helper, staged": ({"helpers": [f"{card}@{lent}"], "direct_copies": False}, True),
        "alone": ({}, True),
    }


def prompt(length: int, turn: int) -> list[int]:
    """Each turn has other tokens, as requests would."""
    return token_ids(length * (turn + 1))[-length:].tolist()


def read_speed(path: Path, size: int) -> float:
    """GB/s for the file's first bytes, on as many threads as the engine reads with."""

    def read(share: slice) -> None:
        block = bytearray(BLOCK)
        with path.open("rb", buffering=0) as file:
            file.seek(share.start)
            for _ in range(share.start, share.stop, BLOCK):
                file.readinto(block)

    began = time.perf_counter()
    for task in [copying.start(read, share) for share in copying.split_evenly(size, size // BLOCK)]:
        task.result()
    return size / (time.perf_counter() - began) / 1e9


@contextlib.contextmanager
def reads_of_held_experts(engine: Engine) -> Iterator[list[int]]:
    """For each read from the file, how many of its experts a helper holds."""
    cached, read, counts = engine.runner.experts.cached, FileSource.read, []
    helpers = cached.store.helpers if cached else []

    def counted(source: FileSource, layer: int, experts: Any, *rest: Any) -> Any:
        counts.extend(int(helper.held[layer, experts].sum()) for helper in helpers)
        return read(source, layer, experts, *rest)

    with mock.patch.object(FileSource, "read", counted):
        yield counts


def median(runs: list[Results], key: str) -> Results:
    return sorted(runs, key=lambda run: run[key])[len(runs) // 2]


def timed_prompt(engine: Engine, length: int, turn: int, cold: Path | None = None) -> Results:
    if cold:
        evict(cold)
    ids, before, began = prompt(length, turn), engine.counters(), time.perf_counter()
    prefill_afresh(engine, ids)
    seconds, after = time.perf_counter() - began, engine.counters()
    moved = {name: getattr(after, name) - getattr(before, name) for name in ("file_bytes", "helper_bytes", "peer_rows")}
    return {"ms": round(1e3 * seconds, 1)} | moved


def replies(llm: st.Model) -> Results:
    runs = [llm.generate(prompt(length, 0), temperature=0, max_tokens=REPLY) for length in PROMPTS]
    return {"tokens": [run.tokens for run in runs], "decode_tok_s": round(runs[-1].stats.decode_tok_s, 1)}


def overlap(chunk: phases.TimedChunk) -> Results:
    """Milliseconds: the chunk, the main card's waits, the peer's work, and the part of that beside the main card's."""
    main = [phase for phase in chunk.phases if phase.lane == phases.MAIN]
    peer = [phase for phase in chunk.phases if phase.lane.startswith("peer")]
    waits = [phase for phase in main if phase.name == WAITING]
    unhidden = sum(
        max(min(a.start + a.length, b.start + b.length) - max(a.start, b.start), 0)
        for a, b in itertools.product(waits, peer)
    )
    whole, waited, busy = (sum(phase.length for phase in lane) for lane in (main, waits, peer))
    figures = {"chunk": whole, "main waits": waited, "peer works": busy, "both work": busy - unhidden}
    return {name: round(value, 1) for name, value in figures.items()}


def traced(engine: Engine, ids: list[int], trace: Path) -> Results:
    """The median of five runs. Only the waits are marked, since more marks would slow the host and so hide them."""
    for _ in range(5):  # an emulated peer records its rows, and the engine learns whether to split
        prefill_afresh(engine, ids)
    engine.runner.timeline, runs, mark = Timeline(trace), [], phases._mark

    def mark_some(name: str, path: str = "") -> None:
        if name in ("embedding", WAITING, "sum", ""):
            mark(name if name in (WAITING, "") else "work")

    with contextlib.redirect_stderr(io.StringIO()), mock.patch.object(phases, "_mark", mark_some):
        for _ in range(5):
            prefill_afresh(engine, ids)
            seconds = engine.runner.experts.splitter.seconds
            host = sum(seconds.values()) - seconds["waiting"]
            runs.append(overlap(engine.runner.timeline.chunks[-1]) | {"host works": round(1e3 * host, 1)})
    engine.runner.timeline = None
    return median(runs, "chunk")


def timelines(engine: Engine, name: str, lengths: Sequence[int], folder: Path) -> list[Results]:
    """Each length as the engine chooses, and then whole and split."""
    rows, splitter = [], engine.runner.experts.splitter
    for way, length in itertools.product(
        ("as shipped", "whole", "split"), lengths if engine.plan.splits_chunks else ()
    ):
        forced = mock.patch.multiple(splitter, shortest=0 if way == "split" else length + 1, _learn=lambda *_: None)
        with contextlib.nullcontext() if way == "as shipped" else forced:
            trace = folder / f"{name}-{length}-{way}.trace.json".replace(",", "").replace(" ", "-")
            rows.append({"setup": name, "tokens": length, "way": way} | traced(engine, prompt(length, 1), trace))
    return rows


def traffic(llm: st.Model) -> Results:
    """Round trips, and bytes out and back, for the first worker: of a whole chunk, and of each token after it."""
    channel, ids = llm.engine.runner.experts.peers.clients[0].ready, prompt(llm.engine.plan.prefill, 2)
    counts = [(channel.round_trips, channel.sent_bytes, channel.received_bytes)]
    for work in (lambda: prefill_afresh(llm.engine, ids), lambda: llm.generate(ids[:1], max_tokens=REPLY, seed=0)):
        result = work()
        counts.append((channel.round_trips, channel.sent_bytes, channel.received_bytes))
    chunk, reply = np.diff(counts, axis=0)
    return {"chunk": chunk.tolist(), "token": (reply / len(result.tokens)).round(1).tolist()}


@contextlib.contextmanager
def worker_on_loopback(args: argparse.Namespace) -> Iterator[str]:
    card, _, size = args.second.partition("@")
    flags = ["--port", "0", "--device", card, "--ram", "0", *(["--vram", size] if size else [])]
    command = [sys.executable, "-m", "strata_triton", "worker", args.model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as worker:
        try:
            yield next(line.split()[-1] for line in worker.stderr if line.startswith("listening on"))
        finally:
            worker.kill()


@contextlib.contextmanager
def loaded(args: argparse.Namespace, name: str, options: Results) -> Iterator[st.Model]:
    gc.collect()  # the last setup's memory
    devices.release_cached(devices.resolve(args.device))
    read_speed(args.model, args.model.stat().st_size)  # into the page cache
    fixed = {"device": args.device, "vram": args.vram, "ram": 0, "draft": None, "cpu_share": 0}
    with contextlib.ExitStack() as stack:
        if options.get("peer") == WORKER:
            options = options | {"peer": stack.enter_context(worker_on_loopback(args))}
        if name == EMULATED:
            start = process._START.replace("strata_triton.runtime.worker.local", "delayed_worker")
            stack.enter_context(mock.patch.object(process, "_START", start))
            stack.enter_context(mock.patch.object(Plan, "splits_chunks", True))  # as with a card of its own
            stack.enter_context(replaying_rows())
        yield stack.enter_context(st.Model(args.model, LoadOptions(**fixed, **options), learns=False))


def measure(args: argparse.Namespace, name: str, options: Results, runs_cold: bool) -> Results:
    with loaded(args, name, options) as llm, reads_of_held_experts(engine := llm.engine) as held:
        results = replies(llm) | {"experts": sum(sum(card.experts) for card in engine.plan.cards), "cold": []}
        slow = engine.counters().file_bytes > 0
        turns = [1] * 9 if name == EMULATED else range(1, 4 if slow else 10)  # it has recorded only a repeat
        results["warm"] = [median([timed_prompt(engine, n, turn) for turn in turns], "ms") for n in PROMPTS]
        for length in PROMPTS if runs_cold and not args.warm_only else ():
            runs = [timed_prompt(engine, length, turn, args.model) for turn in (turns[:1] if slow else turns)]
            results["cold"].append(median(runs, "ms"))
        results["held experts read"] = sum(held)
        results["timelines"] = timelines(engine, name, PROMPTS, args.out) if name.startswith("peer") else []
        if name == "worker" and engine.plan.peers:
            results["traffic"] = traffic(llm)
            results["network"] = str(engine.plan.peers[0].network)
    print(name, results | {"tokens": hash(str(results["tokens"]))}, file=sys.stderr, flush=True)
    return results


def long_chunk(args: argparse.Namespace, name: str) -> list[Results]:
    with loaded(args, name, {"peer": args.second, "prefill": args.long}) as llm:
        rows = timelines(llm.engine, name, [args.long], args.out)
    print(rows, file=sys.stderr, flush=True)
    return rows


def report(results: Results) -> str:
    runs, rows, waits = results["setups"], [], []
    for name, run in reversed(runs.items()):
        times = [f"{timing['ms']:,.0f}" for timing in run["warm"] + run["cold"]] + [""] * (
            len(PROMPTS) - len(run["cold"])
        )
        read = f"{run['warm'][-1]['file_bytes'] / 1e9:.1f}"
        rows.append([name, f"{run['experts']:,}", *times, read, f"{run['decode_tok_s']:.1f}"])
    for timing in itertools.chain(*(run["timelines"] for run in runs.values()), results["long chunk"]):
        waits.append([*map(str, timing.values()), f"{timing['main waits'] / timing['chunk']:.1%}"])
    columns = [f"{cache} {length}, ms" for cache in ("Warm", "Cold") for length in PROMPTS]
    figures = ["Chunk, ms", "Main waits", "Peer works", "Both work", "Host works", "Waiting"]
    texts = [run["tokens"] for name, run in runs.items() if name not in (EMULATED, "worker")]  # those keep no bits
    same, sent = all(text == texts[0] for text in texts), runs.get("worker", {}).get("traffic", {})
    return "\n\n".join([
        table(["Setup", "Its experts", *columns, f"GB read for {PROMPTS[-1]}", "Decode, tokens/s"], rows),
        table(["Setup", "Tokens", "Chunks", *figures], waits),
        table(["For a", "Round trips", "Bytes out", "Bytes back"], [[unit, *map(str, sent[unit])] for unit in sent]),
        f"The greedy replies {'are identical' if same else 'DIFFER'}. Helpers' experts that were read from the file: "
        f"{sum(run['held experts read'] for run in runs.values())}.",
        f"The disk reads {results['disk_gb_s']} GB/s.\n" if "disk_gb_s" in results else "",
    ])  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="on a disk")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--second", required=True, help="such as xpu:1, or cuda:0@44GiB for a part of the same card")
    parser.add_argument("--vram", default="11GiB")
    parser.add_argument("--lent", default="14GiB", help="the size of the smaller helper")
    parser.add_argument("--setups", nargs="+", choices=list(setups("", "")), metavar="NAME", help="default: all")
    parser.add_argument("--long", type=int, default=8192, help="a further chunk for the timelines; 0 leaves it out")
    parser.add_argument("--warm-only", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    chosen = {name: setup for name, setup in setups(args.second, args.lent).items() if name in (args.setups or [name])}
    is_one_card = devices.resolve(args.second.partition("@")[0]) == devices.resolve(args.device)
    chosen = {name: setup for name, setup in chosen.items() if is_one_card or name != EMULATED}
    results: Results = {"long chunk": long_chunk(args, EMULATED if is_one_card else "peer") if args.long else []}
    results["setups"] = {name: measure(args, name, *setup) for name, setup in chosen.items()}
    if not args.warm_only:
        evict(args.model)
        results["disk_gb_s"] = round(read_speed(args.model, min(args.model.stat().st_size, DISK_SAMPLE)), 2)
    (args.out / "two-cards.json").write_text(json.dumps(results))
    (args.out / "two-cards.md").write_text(text := report(results))
    print(text)


if __name__ == "__main__":
    main()
