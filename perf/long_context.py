"""Speed deep into a context, and what prefix reuse saves. Prints a JSON line for each."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from synth_model import token_ids

import strata_triton as st
from strata_triton.tools.benchmark import benchmark

SETTLE, DECODE, CHUNK = 128, 256, 4096
CONVERSATION, NEWS, TURNS = 16_000, 100, 5


def seconds_to_first_token(llm: st.Model, ids: list[int], cached: int) -> float:
    began = time.perf_counter()
    stats = llm.generate(ids, temperature=0, max_tokens=1).stats
    if stats.cached_tokens != cached:
        raise SystemExit(f"{stats.cached_tokens} tokens were reused, where the measurement needs {cached}")
    return time.perf_counter() - began


def at_depth(llm: st.Model, depth: int) -> dict[str, Any]:
    """A whole prompt of `depth` tokens, decoding after it, and its last chunk alone."""
    ids = token_ids(depth + SETTLE + DECODE).tolist()
    result = benchmark(llm, ids, [depth], depth, SETTLE, DECODE)
    seconds_to_first_token(llm, ids[: depth - CHUNK], cached=0)
    last = seconds_to_first_token(llm, ids[:depth], cached=depth - CHUNK)
    return result | {"prompt_tok_s": result["prompt_tok_s"][depth], "last_chunk_tok_s": round(CHUNK / last, 1)}


def follow_up(llm: st.Model) -> dict[str, float]:
    """Medians, in milliseconds. The conversation grows with each turn; a fresh read differs in its first token."""
    ids = token_ids(CONVERSATION + TURNS * NEWS, seed=1).tolist()
    fresh = [seconds_to_first_token(llm, [first, *ids[1 : CONVERSATION + NEWS]], cached=0) for first in range(3)]
    seconds_to_first_token(llm, ids[:CONVERSATION], cached=0)
    turns = [seconds_to_first_token(llm, ids[: end + NEWS], end) for end in range(CONVERSATION, len(ids), NEWS)]
    return {"fresh_ms": round(1e3 * statistics.median(fresh), 1), "turn_ms": round(1e3 * statistics.median(turns), 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--depths", type=int, nargs="+", default=[32768, 131072], help="each gets a load of its own")
    parser.add_argument("--kv", default="f16")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    if min(args.depths) <= CHUNK:
        parser.error(f"--depths must be above {CHUNK}; strata-triton bench measures shorter prompts")
    for depth in args.depths:
        began = time.perf_counter()
        with st.load(args.model, device=args.device, context=depth + SETTLE + DECODE, kv=args.kv) as llm:
            result = {"depth": depth, "kv": args.kv, "load_s": round(time.perf_counter() - began, 1)}
            result |= at_depth(llm, depth)
            if depth == args.depths[0] and depth >= CONVERSATION + TURNS * NEWS:
                result |= follow_up(llm)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
