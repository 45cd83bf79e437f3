"""How far our fast logits and llama.cpp's are from our exact ones, as mean KL divergence on the same ids."""

import argparse
import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llama_peer import load_bindings

import strata_triton as st


def our_logits(args: argparse.Namespace, ids: list[int], precision: str, chunk: int) -> torch.Tensor:
    with st.load(args.model, device=args.device, precision=precision, context=len(ids), prefill=chunk) as llm:
        return llm.logits(ids)


def peer_logits(api: Any, model: Any, ids: list[int], chunk: int) -> torch.Tensor:
    params = api.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = len(ids)
    params.swa_full = False  # as llama-server
    params.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = api.llama_init_from_model(model, params) or sys.exit("llama.cpp cannot create the context")
    batch, vocabulary = api.llama_batch_ext_init(context), api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    logits = np.empty((len(ids), vocabulary), np.float32)
    for start in range(0, len(ids), chunk):
        positions = range(start, min(start + chunk, len(ids)))
        api.llama_batch_ext_clear(batch)
        for position in positions:
            row = api.llama_batch_ext_add_token(batch, 0, ids[position])
            api.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(position))
            api.llama_batch_ext_set_output_logits(batch, row, True)
        if status := api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch):
            sys.exit(f"llama_process returned {status}")
        for row, position in enumerate(positions):
            logits[position] = np.ctypeslib.as_array(api.llama_get_logits_ith(context, row), (vocabulary,))
    api.llama_batch_ext_free(batch)
    api.llama_free(context)
    return torch.from_numpy(logits)


def mean_kl(exact: torch.Tensor, found: torch.Tensor) -> float:
    """A few rows at a time: all of them in float64 would take gigabytes."""
    total = 0.0
    for pair in zip(exact.split(4), found.split(4), strict=True):
        expected, actual = (logits.double().log_softmax(1) for logits in pair)
        total += float((expected.exp() * (expected - actual)).sum())
    return total / len(exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ids", type=Path, required=True, help="a .npy file of token ids")
    parser.add_argument("--tokens", type=int, default=512, help="how many of them to use")
    parser.add_argument("--lib", type=Path, required=True, help="the folder that llama_build.sh made")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    ids = np.load(args.ids)[: args.tokens].tolist()
    api = load_bindings(args.lib.resolve(), args.lib.resolve())
    api.llama_backend_init()
    params = api.llama_model_default_params()
    params.n_gpu_layers = -1
    model = api.llama_model_load_from_file(os.fsencode(args.model), params) or sys.exit(f"cannot load {args.model}")
    exact = our_logits(args, ids, "exact", len(ids))
    results = {
        name: {
            "strata_triton": mean_kl(exact, our_logits(args, ids, "fast", chunk)),
            "llama.cpp": mean_kl(exact, peer_logits(api, model, ids, chunk)),
        }
        for name, chunk in [("as a prompt", len(ids)), ("token by token", 1)]
    }
    print(
        json.dumps(
            {"model": args.model.name, "tokens": len(ids), "peer_gpu": api.llama_supports_gpu_offload()} | results
        )
    )
    api.llama_model_free(model)


if __name__ == "__main__":
    main()
