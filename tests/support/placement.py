"""A small quantized model whose experts have three sizes, and ways to watch and interrupt its runs."""

import contextlib
import struct
import sys
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch

import strata_triton
from perf import synth_model
from strata_triton.kernels.backend import kernels_for

_WATCHED = tuple(
    str(Path(strata_triton.__file__).parent / part)
    for part in ("runtime/experts", "runtime/micro_batches.py", "kernels/reference/admission.py")
)
LAYERS, EXPERTS, USED = 4, 16, 3
SPEC = synth_model.MODELS["qwen3-30b"]._replace(
    layers=LAYERS, width=256, vocab=320, first_special=300, attention=(2, 1, 32), moe=(EXPERTS, USED, 64),
    gate_up={"IQ3_S": 1, "IQ2_XS": 3}, down={"IQ4_NL": 2, "Q2_0": 2}, dense=("Q8_0",), head="Q8_0",
)  # fmt: skip


def write_mixed(path, seed=0, spec=SPEC):
    synth_model.write(path, spec, spec.layers, seed=seed)
    return path


def expert_sizes():
    """Bytes of one expert in each layer, by `gguf`'s table. Q2_0 has 18 for 64 weights."""

    def size(name):
        weights, size = (64, 18) if name == "Q2_0" else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        return 256 * 64 // weights * size

    kinds = zip(synth_model.interleave(SPEC.gate_up), synth_model.interleave(SPEC.down), strict=True)
    return [2 * size(gate) + size(down) for gate, down in kinds]


WHOLE = EXPERTS * sum(expert_sizes())


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(300, size=count).tolist()


def write_strp(path, pairs, layers=LAYERS, experts=EXPERTS, version=1):
    ranks = np.full((layers, experts), -1, "<i4")
    head = b"STRP" + struct.pack("<5I", version, layers, experts, len(pairs), len(pairs))
    path.write_bytes(head + np.array(pairs, "<u2").tobytes() + ranks.tobytes())
    return path


@contextlib.contextmanager
def routes_seen(monkeypatch):
    """By layer, the ids of each chunk or step on the CPU."""
    backend, seen, calls = kernels_for(torch.device("cpu")), defaultdict(list), iter(range(10**6))
    choose = backend.choose_experts

    def noting(*arguments):
        ids, routing_weights = choose(*arguments)
        seen[next(calls) % LAYERS].append(ids.flatten().tolist())
        return ids, routing_weights

    with monkeypatch.context() as patch:
        patch.setattr(backend, "choose_experts", noting)
        yield seen


@contextlib.contextmanager
def interrupted_at(line):
    """Ctrl-C after so many lines of the cache's code."""
    left = iter(range(line))

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(_WATCHED):
            return None
        if event == "line" and next(left, None) is None:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(previous)
