"""Speed and perplexity."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import device as devices
from ..support.progress import progress
from .engine import Engine
from .step import Logits

_PROMPT_RUNS = 3


def benchmark(
    engine: Engine, ids: list[int], prompts: Sequence[int], depth: int, settle: int, decode: int
) -> dict[str, Any]:
    """The protocol of perf/llama_peer.py, decoding after `depth` tokens. A timing ends with logits on the host."""
    with progress("Measuring", 2 + settle + decode + _PROMPT_RUNS * len(prompts)) as advance:

        def feed(start: int, stop: int) -> float:
            began = time.perf_counter()
            engine.step(ids[start]) if start else engine.read(ids[:stop])
            seconds = time.perf_counter() - began
            advance(1)
            return seconds

        feed(0, max(prompts))  # warm-up
        feed(0, depth)
        for position in range(depth, depth + settle):
            feed(position, position + 1)
        before = engine.counts()
        steps = [feed(position, position + 1) for position in range(depth + settle, depth + settle + decode)]
        hits, misses, *_ = (now - then for now, then in zip(engine.counts(), before, strict=True))
        speeds = {n: round(n / statistics.median(feed(0, n) for _ in range(_PROMPT_RUNS)), 1) for n in prompts}
    vram = devices.used_vram_bytes(engine.device)
    return {
        "device": devices.describe(engine.device),
        "prompt_tok_s": speeds,
        "decode_tok_s": round(len(steps) / sum(steps), 2) if steps else None,
        "decode_hits": round(hits / (hits + misses), 4) if steps else None,
        "vram_mib": None if vram is None else vram >> 20,
    }


def perplexity(engine: Engine, ids: list[int]) -> float:
    """Every token but the first is scored once, in windows of the context that each start afresh."""
    context, losses = engine.plan.context, []
    with progress("Scoring", len(ids) - 1) as advance:
        for start in range(0, len(ids) - 1, context):

            def score(first: int, logits: Logits, start: int = start) -> None:
                following = torch.tensor(ids[start + first + 1 : start + first + 1 + len(logits)])
                losses.append(
                    torch.nn.functional.cross_entropy(torch.from_numpy(logits), following, reduction="sum").item()
                )
                advance(len(logits))

            engine.read_all(ids[start : min(start + context, len(ids) - 1)], score)
    return float(np.exp(math.fsum(losses) / (len(ids) - 1)))
