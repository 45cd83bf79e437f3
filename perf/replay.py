"""Record a model's routes on the CPU, and replay them token by token through caches with different policies."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from synth_model import token_ids

import strata_triton as st
from strata_triton.kernels import cpu
from strata_triton.kernels.slot_table import FIRST_TICK, HALF_LIFE, TICKS, warmed
from strata_triton.runtime.forcing import prefill_afresh

UNSCORED, TEXT_TOKENS, BENCHMARK_TOKENS = 512, 1024, 2048


def record(model: Path, texts: list[Path]) -> np.ndarray:
    """[tokens, layers, top_k] experts, counted through the layers."""
    seen, compute = [], cpu.expert_rows

    def noting(x: torch.Tensor, passes: Any, ids: torch.Tensor, *rest: Any) -> Any:
        seen.append(ids.numpy().copy())
        return compute(x, passes, ids, *rest)

    with st.load(model, device="cpu", context=max(TEXT_TOKENS * len(texts), BENCHMARK_TOKENS)) as llm:
        ids = [token for text in texts for token in llm.tokenizer.encode(text.read_text())[:TEXT_TOKENS]]
        with mock.patch.object(cpu, "expert_rows", noting):
            prefill_afresh(llm.engine, ids or token_ids(BENCHMARK_TOKENS).tolist())
        layers, experts = llm.engine.plan.needs.model_layers, llm.engine.plan.needs.config.experts
    return np.stack([np.concatenate(seen[layer::layers]) + layer * experts for layer in range(layers)], 1)


def hit_rate(routes: np.ndarray, slots: int, worth: Callable[[np.ndarray, int, int], np.ndarray | int]) -> float:
    """`worth(old, token, layer)` revalues the experts that are used. The least leaves, unless it is in use."""
    values, held, misses = np.zeros(routes.max() + 1, np.int64), np.zeros(routes.max() + 1, bool), 0
    for token, layer in np.ndindex(routes.shape[:2]):
        used = routes[token, layer]
        misses += np.count_nonzero(~held[used]) * (token >= UNSCORED)
        held[used] = False
        others = np.flatnonzero(held)
        if (excess := len(others) + len(used) - slots) > 0:
            held[others[np.argpartition(values[others], excess - 1)[:excess]]] = False
        held[used], values[used] = True, worth(values[used], token, layer)
    return 1 - misses / routes[UNSCORED:].size


def next_uses(routes: np.ndarray) -> np.ndarray:
    upcoming, found = np.full(routes.max() + 1, routes.size), np.empty(routes.shape, np.int64)
    for step, place in reversed(list(enumerate(np.ndindex(routes.shape[:2])))):
        found[place], upcoming[routes[place]] = upcoming[routes[place]], step
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "texts", type=Path, nargs="*", help="the start of each is read; by default, the benchmark's ids"
    )
    parser.add_argument("--shares", type=float, nargs="+", default=[0.15, 0.45], help="of the experts, in the cache")
    args = parser.parse_args()
    routes = record(args.model, args.texts)
    future, layers = next_uses(routes), routes.shape[1]
    policies = {"LRU": lambda old, token, layer: token * layers + layer, "LFU": lambda old, token, layer: old + 1}
    for ticks in (HALF_LIFE // 4, HALF_LIFE, HALF_LIFE * 4):
        policies[f"half-life {ticks // TICKS}"] = lambda old, token, layer, ticks=ticks: warmed(
            old, FIRST_TICK + TICKS * token, ticks
        )
    policies["optimum"] = lambda old, token, layer: -future[token, layer]
    for name, worth in policies.items():
        rates = [hit_rate(routes, round(share * (routes.max() + 1)), worth) for share in args.shares]
        print(f"{name:14}", *(f"{rate:7.1%}" for rate in rates), flush=True)


if __name__ == "__main__":
    main()
