"""Time drafts on a benchmark model with an MTP head, in one load for each size. Writes drafting.json and .md.

A random head drafts badly. So where a chance is stated, it runs, but its drafts are replaced.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from compare import Results, number, table
from synth_model import token_ids

from strata_triton.api import Model
from strata_triton.options import LEAST_PARALLEL, LoadOptions
from strata_triton.runtime.speculative import Speculator
from strata_triton.tools.benchmark import decode_speed

CONTEXT, PROMPT, SETTLE, DECODE = 4352, 512, 128, 256
SIZES = ["resident", "22.5", "11"]
PLAIN = "no drafts"
# Each setting's drafters, as the option `draft` names them, and the chance of its replaced drafts.
SETTINGS: dict[str, tuple[str | None, float | None]] = {
    PLAIN: (None, None),
    "defaults": ("auto", None),
    "replaced, 75% accepted": ("auto", 0.75),
    "replaced, 0% accepted": ("auto", 0.0),
    "replaced, 75% accepted, always spec": ("mtp", 0.75),
}


def measure(llm: Model, draft: str | None, chance: float | None, sequences: int = 1, decode: int = DECODE) -> Results:
    """Time one setting as `bench` does, from the state after a load. Without drafts, the head still reads the text."""
    engine, length = llm.engine, PROMPT + SETTLE + decode
    loaded, experts, ids = engine.speculator, engine.runner.experts, token_ids(sequences * length).tolist()
    engine.step()  # the last sequences leave
    with engine.runner.on_device(), experts.working():
        experts.reset()
    drafters, chain = loaded.drafters if draft == "auto" else [], loaded.chain if draft else None
    engine.speculator = Speculator(drafters, chain, engine.plan, adaptive=draft == "auto")
    try:
        texts = [ids[first : first + length] for first in range(0, len(ids), length)]
        result = decode_speed(llm, texts, PROMPT, SETTLE, decode, chance)
    finally:
        engine.speculator = loaded
    steps = decode - result["accepted"] / sequences
    return result | {
        "step_ms": round(1e3 * sequences * decode / result["decode_tok_s"] / steps, 2),
        "tokens_per_step": round(decode / steps, 2),
        "drafts_per_step": round(result["drafted"] / sequences / steps, 2),
    }


def settings(llm: Model, sequences: int = 1, decode: int = DECODE) -> Iterator[tuple[str, Results]]:
    """Time each setting on a model that was loaded with the default drafting. Replaced drafts need a head."""
    for name, (draft, chance) in SETTINGS.items():
        if chance is None or llm.engine.speculator.chain:
            yield name, measure(llm, draft, chance, sequences, decode)


def report(results: Results) -> str:
    sections = ["Where drafts are replaced, each is accepted with the stated chance."]
    for vram, runs in results.items():
        plain = runs[PLAIN]["decode_tok_s"]
        rows = [
            [name, number(speed := run["decode_tok_s"]), f"{speed / plain:.2f}"]
            + [str(run[key]) for key in ("step_ms", "tokens_per_step", "drafts_per_step", "decode_hits")]
            for name, run in runs.items()
        ]
        header = [vram, "Tokens/s", f"/ {PLAIN}", "Step, ms", "Tokens a step", "Drafts a step", "Hits"]
        sections.append(table(header, rows))
    return "\n\n".join(sections) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a hybrid, from synth_model.py with --mtp")
    parser.add_argument("--out", type=Path, default=Path())
    parser.add_argument("--vram", nargs="+", choices=SIZES, default=SIZES, help="GiB")
    parser.add_argument("--sequences", type=int, default=1)
    args, results = parser.parse_args(), Results()

    def keep(vram: str, name: str, run: Results) -> None:
        print(vram, name, json.dumps(run), file=sys.stderr, flush=True)
        results.setdefault(f"{vram} GiB" if vram != "resident" else vram, {})[name] = run
        (args.out / "drafting.json").write_text(json.dumps(results, indent=1))

    args.out.mkdir(parents=True, exist_ok=True)
    for vram in args.vram:
        size, parallel = None if vram == "resident" else f"{vram}GiB", max(args.sequences, LEAST_PARALLEL)
        with Model(args.model, LoadOptions(context=CONTEXT, vram=size, parallel=parallel), learns=False) as llm:
            for name, run in settings(llm, args.sequences):
                keep(vram, name, run)
    (args.out / "drafting.md").write_text(report(results))
    print(report(results))


if __name__ == "__main__":
    main()
