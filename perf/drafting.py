"""Time drafts and the CPU's share on flash-next with an MTP head. Writes drafting.json and .md.

A random head drafts badly. So it runs, but its drafts are replaced, and each is accepted with a set chance.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from compare import Results, number, table
from synth_model import TOPIC_WORDS, TOPICS, token_ids

from strata_triton.api import Model
from strata_triton.models.inputs import Tokens
from strata_triton.options import LONGEST_SPEC, LoadOptions
from strata_triton.runtime.drafters import Drafter, MtpDrafter, Proposal
from strata_triton.runtime.engine import Engine
from strata_triton.runtime.forcing import ForcedSequence
from strata_triton.runtime.speculative import Speculator

CONTEXT, PROMPT, SETTLE, DECODE = 4352, 512, 128, 256
IDS = token_ids(PROMPT + SETTLE + DECODE + 64).tolist()
SHARES = ("auto", 0, 0.25, 0.5, 1)
SIZES = ["resident", "22.5", "11"]


class Replaced:
    """A wrong draft is another word of the topic, as a real one would be plausible: it has experts of its own."""

    def __init__(self, drafter: Drafter, chance: float) -> None:
        self._drafter = drafter
        self._rng, self._odds = np.random.default_rng(0), 1 / np.arange(1, TOPIC_WORDS + 1)
        # The chance is met in every stretch of 32, so that short runs compare.
        self._right = np.concatenate([self._rng.permutation(32) < 32 * chance for _ in range(len(IDS) // 32)])
        self._wrong = [self._other(token) for token in IDS]

    def _other(self, token: int) -> int:
        odds = self._odds * (np.arange(TOPIC_WORDS) != token // TOPICS)
        return int(self._rng.choice(TOPIC_WORDS, p=odds / odds.sum())) * TOPICS + token % TOPICS

    def propose(self, last: Tokens) -> Proposal | None:
        def write(count: int) -> None:
            real.write(count)
            right = True
            for at in range(last.end, last.end + count):
                right = right and self._right[at]
                last.ids[at] = IDS[at] if right else self._wrong[at]

        real = self._drafter.propose(last)
        return real and real._replace(write=write)


def decode(sequence: ForcedSequence, first: int, end: int) -> tuple[int, int]:
    """Teacher-forced, by whole verify batches. Returns the position that it reached, and the steps."""
    position, steps = first, 0
    while position < end:
        position, steps = position + len(sequence.decode(*IDS[position : position + LONGEST_SPEC + 1])), steps + 1
    return position, steps


def measure(engine: Engine) -> Results:
    experts, sequence = engine.runner.experts, ForcedSequence(engine, IDS[:PROMPT])
    with engine.runner.on_device(), experts.working():
        experts.reset()  # the cache is empty, as after a load
    sequence.prefill()
    first, _ = decode(sequence, PROMPT, PROMPT + SETTLE)
    before, began = engine.counters(), time.perf_counter()
    end, steps = decode(sequence, first, first + DECODE)
    seconds, counts = time.perf_counter() - began, engine.counters() - before
    used = {tokens: step.serving.name for tokens, step in sorted(engine.runner.decode_steps.items())}
    sequence.close()
    return {
        "decode_tok_s": round((end - first) / seconds, 1),
        "step_ms": round(1e3 * seconds / steps, 2),
        "tokens_per_step": round((end - first) / steps, 2),
        "drafts_per_step": round(counts.drafted / steps, 2),
        "hits": round(counts.expert_hits / counts.routes, 3),
        "serving": used,
    }


def reshare(engine: Engine, **options: Any) -> None:
    """Give the CPU another share, as a new load with these options would, which takes far longer."""
    runner = engine.runner
    engine.step()  # the last sequence leaves, since trials use its memory
    with runner.on_device(), runner.experts.in_trials(), runner.experts.working():
        runner.experts.catch_up()
        runner.decode_steps.clear()
        runner.experts.cached.set_cpu_share(LoadOptions(**options))
        runner.capture_decode_steps()


def redraft(engine: Engine, draft: str, chance: float, spec: int = 4) -> None:
    head = MtpDrafter(engine.runner.draft_step)
    engine.speculator = Speculator([Replaced(head, chance)], spec, engine.plan.step_sizes, draft == "auto")


def without_drafts(model: Path, **options: Any) -> Iterator[tuple[str, Results]]:
    with Model(model, LoadOptions(context=CONTEXT, draft=None, **options), learns=False) as llm:
        engine = llm.engine
        for share in SHARES if engine.plan.pools else ["auto"]:
            if share != "auto":  # which it was loaded with
                reshare(engine, cpu_share=share)
            yield f"share {share}", measure(engine)
        if engine.plan.pools:
            reshare(engine, cpu_share=0.5, verify_pipe=True)
            yield "share 0.5, verify_pipe", measure(engine)


def with_drafts(model: Path, **options: Any) -> Iterator[tuple[str, Results]]:
    with Model(model, LoadOptions(context=CONTEXT, **options), learns=False) as llm:
        for draft, chance in ("mtp", 0.75), ("auto", 0.75), ("auto", 0):
            redraft(engine := llm.engine, draft, chance)
            yield f"draft {draft}, {chance:.0%} accepted", measure(engine)


def report(results: Results) -> str:
    sections = ["Each draft is replaced by one that is accepted with the stated chance."]
    for vram, runs in results.items():
        plain = runs["share auto"]["decode_tok_s"]
        rows = [
            [name, number(speed := run["decode_tok_s"]), f"{speed / plain:.2f}"]
            + [str(run.get(key) or "") for key in ("step_ms", "tokens_per_step", "hits")]
            for name, run in runs.items()
        ]
        header = [vram, "Tokens/s", "/ share auto", "Step, ms", "Tokens a step", "Hits"]
        sections.append(table(header, rows))
    return "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="flash-next, from synth_model.py with --mtp")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--vram", nargs="+", choices=SIZES, default=SIZES, help="GiB")
    args, results = parser.parse_args(), Results()

    def keep(vram: str, name: str, run: Results) -> None:
        print(vram, name, json.dumps(run), file=sys.stderr, flush=True)
        results.setdefault(f"{vram} GiB" if vram != "resident" else vram, {})[name] = run
        (args.out / "drafting.json").write_text(json.dumps(results, indent=1))

    args.out.mkdir(parents=True, exist_ok=True)
    for vram in args.vram:
        options = {"vram": f"{vram}GiB"} if vram != "resident" else {}
        for name, run in itertools.chain(without_drafts(args.model, **options), with_drafts(args.model, **options)):
            keep(vram, name, run)
    (args.out / "drafting.md").write_text(report(results))
    print(report(results))


if __name__ == "__main__":
    main()
