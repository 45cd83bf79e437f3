"""Time drafts and the CPU's share on flash-next with an MTP head, beside llama.cpp. Writes drafting.json and .md.

A random head drafts badly. So it runs, but its drafts are replaced, and each is accepted with a set chance.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from compare import HERE, Results, number, table
from synth_model import TOPIC_WORDS, TOPICS, token_ids

import strata_triton as st
from strata_triton import device as devices
from strata_triton.runtime.cache import CachedExperts
from strata_triton.runtime.drafting import Speculator
from strata_triton.runtime.drafting.drafters import Drafter, Offer
from strata_triton.runtime.engine import Engine

CONTEXT, PROMPT, SETTLE, DECODE = 4352, 512, 128, 256
IDS = token_ids(PROMPT + SETTLE + DECODE + 64).tolist()
SHARES = ("auto", 0, 0.25, 0.5, 1)
PEER: dict[str, list[object]] = {
    "11": ["--cpu-moe", 48, "--moe-cache-mib", 4900, "--cpu-share", 0.5],
    "22.5": ["--cpu-moe", 29],
}
SIZES = ["resident", "22.5", "11"]


class Replaced:
    """A wrong draft is another word of the topic, as a real one would be plausible: it has experts of its own."""

    def __init__(self, drafter: Drafter, chance: float) -> None:
        self._drafter, self._chance, self.is_free = drafter, chance, drafter.is_free
        self._rng, self._odds = np.random.default_rng(0), 1 / np.arange(1, TOPIC_WORDS + 1)
        # The chance is met in every stretch of 32, so that short runs compare.
        self._right = np.concatenate([self._rng.permutation(32) < 32 * chance for _ in range(len(IDS) // 32)])
        self._wrong = [self._other(token) for token in IDS]

    def _other(self, token: int) -> int:
        odds = self._odds * (np.arange(TOPIC_WORDS) != token // TOPICS)
        return int(self._rng.choice(TOPIC_WORDS, p=odds / odds.sum())) * TOPICS + token % TOPICS

    def offer(self, ids: np.ndarray, position: int) -> Offer | None:
        def write(count: int) -> None:
            real.write(count)
            right = True
            for at in range(position + 1, position + 1 + count):
                right = right and self._right[at]
                ids[at] = IDS[at] if right else self._wrong[at]

        real = self._drafter.offer(ids, position)
        return real and real._replace(write=write)


def decode(engine: Engine, first: int, end: int) -> tuple[int, int]:
    """Teacher-forced, by whole windows. Returns the position that it reached, and the windows."""
    position, windows = first, 0

    def take(logits: np.ndarray) -> int:
        nonlocal position
        position += 1
        return IDS[position]

    while position < end:
        engine.advance(IDS[position], len(IDS), take)
        windows += 1
    return position, windows


def waiting_ms(engine: Engine, position: int, steps: int = 24) -> float | None:
    """The card's idle time between the graphs of a one-token window, by events around each."""
    graphs, moments = getattr(engine._windows._steps[0]._run, "args", [None])[0], []
    if graphs is None:
        return None

    def timed(graph: devices.Work) -> devices.Work:
        return lambda: (
            moments.append(devices.Moment(engine.device)),
            graph(),
            moments.append(devices.Moment(engine.device)),
        )

    graphs[:], total = map(timed, graphs), 0.0
    for token in IDS[position : position + steps]:
        moments.clear()
        engine.step(token)
        total += sum(end.milliseconds_to(start) for end, start in zip(moments[1::2], moments[2::2], strict=False))
    return round(total / steps, 2)


def measure(engine: Engine) -> Results:
    with engine._writing():
        engine._experts.fill(engine._ranking, show=False)  # empty, as after a load
    engine.read(IDS[:PROMPT])
    first, _ = decode(engine, PROMPT, PROMPT + SETTLE)
    before, began = engine.counts(), time.perf_counter()
    end, windows = decode(engine, first, first + DECODE)
    seconds = time.perf_counter() - began
    hits, misses, _, drafted, _ = (now - then for now, then in zip(engine.counts(), before, strict=True))
    splits = getattr(engine._experts, "_splits", {})
    return {
        "decode_tok_s": round((end - first) / seconds, 1),
        "window_ms": round(1e3 * seconds / windows, 2),
        "tokens_per_window": round((end - first) / windows, 2),
        "drafts_per_window": round(drafted / windows, 2),
        "hits": round(hits / (hits + misses), 3),
        "shares": {tokens: round(split.share / 1024, 2) for (_, tokens), split in splits.items()},
        "wait_ms": None if drafted else waiting_ms(engine, end),
    }


def reshare(engine: Engine, **options: Any) -> None:
    """As a new load with these options would, which takes far longer."""
    if isinstance(experts := engine._experts, CachedExperts):
        with engine._writing():
            experts.catch_up()
            engine._windows._steps.clear()
            experts.share(replace(experts._options, **options))
            engine._windows.capture(experts)


def redraft(engine: Engine, draft: str, chance: float, spec: int = 4) -> None:
    head = engine._drafters("mtp")[0]
    engine._speculator = Speculator([Replaced(head, chance)], spec, draft == "auto")


def without_drafts(model: Path, **options: Any) -> Iterator[tuple[str, Results]]:
    with st.load(model, context=CONTEXT, draft=None, **options) as llm:
        engine = llm._shared.engine
        for share in SHARES if engine.plan.pools else ["auto"]:
            if share != "auto":  # which it was loaded with
                reshare(engine, cpu_share=share)
            yield f"share {share}", measure(engine)
        if engine.plan.pools:
            reshare(engine, cpu_share=0.5, verify_pipe=False)
            yield "share 0.5, no helper", measure(engine)


def with_drafts(model: Path, **options: Any) -> Iterator[tuple[str, Results]]:
    with st.load(model, context=CONTEXT, **options) as llm:
        for draft, chance in ("mtp", 0.75), ("auto", 0.75), ("auto", 0):
            redraft(engine := llm._shared.engine, draft, chance)
            yield f"draft {draft}, {chance:.0%} accepted", measure(engine)


def peer(model: Path, lib: Path, flags: list[object]) -> Results:
    command = [sys.executable, HERE / "llama_peer.py", model, "--lib", lib, "--bindings", lib, "--no-mmap"]
    words = list(map(str, [*command, "--prompt", PROMPT, *flags]))
    return json.loads(subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout)


def report(results: Results) -> str:
    sections = ["Each draft is replaced by one that is accepted with the stated chance."]
    for vram, runs in results.items():
        own, theirs = runs["share auto"]["decode_tok_s"], runs.get("llama.cpp", {}).get("decode_tok_s")
        rows = [
            [
                name,
                number(speed := run["decode_tok_s"]),
                f"{speed / own:.2f}",
                f"{speed / theirs:.2f}" if theirs else "",
            ]
            + [str(run.get(key) or "") for key in ("window_ms", "wait_ms", "tokens_per_window", "hits")]
            for name, run in runs.items()
        ]
        header = [vram, "Tokens/s", "/ share auto", "/ llama.cpp", "Window, ms", "Wait, ms", "Tokens a window", "Hits"]
        sections.append(table(header, rows))
    return "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="flash-next, from synth_model.py with --mtp")
    parser.add_argument("--lib", type=Path, required=True, help="the folder that llama_build.sh made")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--vram", nargs="+", choices=SIZES, default=SIZES, help="GiB")
    args, results = parser.parse_args(), Results()

    def keep(vram: str, name: str, run: Results) -> None:
        print(vram, name, json.dumps(run), file=sys.stderr, flush=True)
        results.setdefault(f"{vram} GiB" if vram in PEER else vram, {})[name] = run
        (args.out / "drafting.json").write_text(json.dumps(results, indent=1))

    args.out.mkdir(parents=True, exist_ok=True)
    for vram in args.vram:
        options = {"vram": f"{vram}GiB"} if vram in PEER else {}
        for name, run in itertools.chain(without_drafts(args.model, **options), with_drafts(args.model, **options)):
            keep(vram, name, run)
    devices.release_cached(devices.resolve("auto"))  # or the peer's VRAM figure would count the closed engines
    for vram in args.vram:
        if vram in PEER:
            keep(vram, "llama.cpp", peer(args.model, args.lib, PEER[vram]))
    (args.out / "drafting.md").write_text(report(results))
    print(report(results))


if __name__ == "__main__":
    main()
