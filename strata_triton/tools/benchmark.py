"""Speed and perplexity."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .. import device as devices
from ..runtime.engine import Engine
from ..runtime.forcing import ForcedSequence
from ..runtime.scheduler import Logits
from ..support.progress import progress

_PROMPT_RUNS = 3


def benchmark(
    engine: Engine, ids: list[int], prompts: Sequence[int], depth: int, settle: int, decode: int
) -> dict[str, Any]:
    """Follow the protocol of perf/llama_peer.py, and decode after `depth` tokens. A timing ends with the logits."""
    with progress("Measuring", 2 + settle + decode + _PROMPT_RUNS * len(prompts)) as advance:

        def timed(work: Callable[..., object], *arguments: int) -> float:
            began = time.perf_counter()
            work(*arguments)
            seconds = time.perf_counter() - began
            advance(1)
            return seconds

        def prefill(tokens: int) -> None:
            ForcedSequence(engine, ids[:tokens]).prefill()

        timed(prefill, max(prompts))  # warm-up
        sequence = ForcedSequence(engine, ids[:depth])
        timed(sequence.prefill)
        for token in ids[depth : depth + settle]:
            timed(sequence.decode, token)
        before = engine.counters()
        steps = [timed(sequence.decode, token) for token in ids[depth + settle : depth + settle + decode]]
        counts = engine.counters() - before
        speeds = {n: round(n / statistics.median(timed(prefill, n) for _ in range(_PROMPT_RUNS)), 1) for n in prompts}
    vram = devices.used_vram_bytes(engine.device)
    return {
        "device": devices.describe(engine.device),
        "prompt_tok_s": speeds,
        "decode_tok_s": round(len(steps) / sum(steps), 2) if steps else None,
        "decode_hits": round(counts.expert_hits / counts.routes, 4) if steps else None,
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

            ForcedSequence(engine, ids[start : min(start + context, len(ids) - 1)]).prefill(score)
    return float(np.exp(math.fsum(losses) / (len(ids) - 1)))
