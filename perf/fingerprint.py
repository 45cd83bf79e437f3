"""Print digests of what models compute under each placement, as JSON lines. Two versions agree if their lines do.

It uses only the documented API, so it runs on any release: put that release first on PYTHONPATH.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import strata_triton as st
from strata_triton.options import LoadOptions

CONTEXT, PREFILL, REPLY = 1024, 640, 24
PROMPTS = (5, 40, 300, 700)  # the decode kernels, two padded graphs, and two chunks
COUNTERS = ("cached_tokens", "expert_hits", "expert_misses", "file_bytes", "drafted", "accepted", "peer_rows")


def placements(expert_bytes: int, device: str) -> dict[str, dict[str, Any]]:
    cache, card = {"expert_cache": expert_bytes // 3}, f"{device}@{(1 << 30) + expert_bytes}"
    return {
        "resident": {},
        "exact": {"precision": "exact"},
        "int8": {"kv": "int8"},
        "pinned": cache | {"ram": 2 * expert_bytes},
        "half pinned": cache | {"ram": expert_bytes // 2},
        "file": cache | {"ram": 0},
        "cpu share": cache | {"ram": 2 * expert_bytes, "cpu_share": 0.5},
        "helper": cache | {"ram": 0, "helpers": [card]},
        "peer": cache | {"ram": 0, "peer": card},
        "peer in decode": cache | {"ram": 0, "peer": card, "ep_prefill": False},
    }


def digest(values: Any) -> str:
    return hashlib.sha256(np.asarray(values).tobytes()).hexdigest()[:16]


def fingerprint(llm: st.Model, vocabulary: int) -> dict[str, Any]:
    """Log-probabilities stand for the logits of the decode steps. The prompts repeat themselves, so n-grams draft."""
    ids = np.tile(np.random.default_rng(0).integers(vocabulary, size=90), 8).tolist()
    prompts = [ids[:length] for length in PROMPTS] + [ids[:310] + ids[:20], ids[:40]]
    replies = [llm.generate(prompt, temperature=0, max_tokens=REPLY, logprobs=20) for prompt in prompts]
    return {
        "logits": [digest(llm.logits(ids[:length])) for length in PROMPTS],
        "tokens": [digest(reply.tokens) for reply in replies],
        "logprobs": [digest([list(token.best.values()) for token in reply.logprobs]) for reply in replies],
        "counters": {name: sum(getattr(reply.stats, name) for reply in replies) for name in COUNTERS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for model in args.models:
        inspect = [sys.executable, "-m", "strata_triton", "inspect", str(model), "--json"]
        facts = json.loads(subprocess.check_output(inspect))
        has_head = any(".nextn." in tensor["name"] for tensor in facts["tensors"])
        usual = {"context": CONTEXT, "prefill": PREFILL, "cpu_share": 0, "draft": "mtp" if has_head else "ngram"}
        for name, options in placements(facts["expert_bytes"], args.device).items():
            try:
                with st.Model(model, LoadOptions(device=args.device, **usual | options), learns=False) as llm:
                    result = fingerprint(llm, facts["vocabulary"])
            except st.StrataError as error:  # not every model takes every option
                result = {"error": str(error)}
            print(json.dumps({"model": model.name, "placement": name} | result), flush=True)


if __name__ == "__main__":
    main()
