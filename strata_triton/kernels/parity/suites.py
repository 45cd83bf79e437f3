"""Which checks to run: those of the kernels that some work launches, or a fixed set that needs no model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...support.ggml_types import BY_NAME
from ...support.settings import PATHS
from ..activation import CLAMPED, GELU, SILU, capped
from ..epilogue import EpilogueForm
from ..gpu import (
    admission,
    attention,
    columns,
    convolution,
    delta,
    dense_rows,
    dequantize,
    exchange,
    fetching,
    ffn,
    hyper,
    hyper_decode,
    indexer,
    joining,
    latent,
    matmul,
    norm,
    rope,
    routing,
    sampling,
    sandwich,
    shared_expert,
    staged_dense,
    swiglu,
    window,
)
from ..gpu.launching import Variant, dry_run
from ..router import Routing
from ..tiles import dense_tile, gates_tile, uses_fragments
from ..tuning.choosing import on_path
from ..tuning.problems import DENSE_PATHS, MATVEC, Choice, Product
from . import hybrids, recurrent
from .activations import ActivateAndCast, Choose, Combine, Norm, Share, Sort
from .attention import Attend, ChooseBlocks, IndexTokens, Rope
from .caches import CopyWindow, HeadMatmul, LatentRope
from .check import Check
from .norms import NormRanges, SandwichNorm, ScaleAndBias
from .placement import Admit, Collect, CopyExperts, Fetch, Publish
from .sampling import AdvanceChain, Sample
from .state_mix import STATE_MIX_CHECK_OF, state_mix_checks
from .weights import Dense, Dequantize, Expand, Experts, Stacked
from .write_back import WriteBack

CHECK_OF: dict[object, type[Check]] = {
    dequantize.dequantize_rows: Dequantize,
    matmul.project: Dense,
    matmul.multiply: Experts,
    norm.add_norm: Norm,
    rope.rotate_and_cache: Rope,
    attention.attend: Attend,
    window.copy_window: CopyWindow,
    latent.head_matmul: HeadMatmul,
    latent.rotate_and_cache_latent: LatentRope,
    columns.scale_and_bias: ScaleAndBias,
    columns.norm_ranges: NormRanges,
    sandwich.sandwich_norm: SandwichNorm,
    routing.route: Choose,
    ffn.activate_and_cast: ActivateAndCast,
    routing.list_members: Share,
    routing.sort_routes: Sort,
    routing.combine: Combine,
    dequantize.expand: Expand,
    dense_rows.project_stacked: Stacked,
    indexer.index_tokens: IndexTokens,
    indexer.choose_blocks: ChooseBlocks,
    convolution.convolve: recurrent.Convolve,
    delta.delta_rule: recurrent.Delta,
    delta.accept_drafts: recurrent.AcceptDrafts,
    joining.join_states: recurrent.JoinStates,
    swiglu.activate: hybrids.Activate,
    shared_expert.add_in_decode: hybrids.SharedExpert,
    hyper.write_streams: hybrids.WriteStreams,
    hyper.mix_streams: hybrids.MixStreams,
    staged_dense.mix_by_gates: hybrids.MixByGates,
    hyper.gate_ngrams: hybrids.GateNgrams,
    hyper_decode.read_in_decode: hybrids.ReadStreams,
    admission.admit: Admit,
    exchange.publish: Publish,
    exchange.collect: Collect,
    fetching.fetch: Fetch,
    fetching.write_back: WriteBack,
    fetching.copy_experts: CopyExperts,
    sampling.sample: Sample,
    sampling.advance_chain: AdvanceChain,
    **STATE_MIX_CHECK_OF,
}


def record(work: Callable[[], object]) -> tuple[list[Check], list[Variant]]:
    """Make a dry run of `work`. Return the checks of what it would launch, and the binaries that it needs."""
    checks: dict[Check, None] = {}

    def note(operation: object, *arguments: Any) -> None:
        checks[CHECK_OF[operation].of(*arguments)] = None

    variants = dry_run(work, note)
    return list(checks), variants


class Shapes(NamedTuple):
    width: int
    expert_width: int
    experts: int
    top_k: int
    heads: tuple[int, int, int]  # of queries, of keys and values, and their size
    delta: tuple[int, int, int] = (16, 48, 128)  # likewise: of keys, and of values
    blocks: int = 512  # that sparse attention reads
    vocabulary: int = 248320
    latent: tuple[int, int, int] = (20, 512, 64)  # heads, and the sizes of the latent and of the rotary key
    window: int = 1024


MAIN_TYPES = ("IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL", "Q2_0", "Q5_0")  # of the experts in real files
FLASH_NEXT = Shapes(2560, 640, 512, 10, (24, 2, 256))
SMALL = Shapes(256, 32, 3, 2, (2, 1, 32), (1, 2, 32), 4, 5000, (3, 64, 32), 24)  # for Triton's interpreter


def expert_checks(
    name: str, shapes: Shapes, device: torch.device, gated: bool = True, loads: Iterable[float] = (math.inf,)
) -> list[Check]:
    """One type in one role, on the mat-vec and on each path. Down's rows are rounded up to whole blocks."""
    inner = shapes.expert_width + -shapes.expert_width % BY_NAME[name].block_weights
    product = (
        Product((name, name), shapes.expert_width, shapes.width) if gated else Product((name,), shapes.width, inner)
    )
    choices = [on_path(device, product, None, MATVEC)]
    choices += [on_path(device, product, load, path) for load in loads for path in PATHS[::-1]]
    fan_out = shapes.top_k if gated else 1
    return [Experts(product, choice, False, shapes.experts, fan_out) for choice in dict.fromkeys(choices)]


def dense_checks(name: str, rows: int, columns: int, device: torch.device, exact: bool = False) -> list[Check]:
    product = Product((name,), rows, columns)
    return [
        Dense(product, Choice(path, dense_tile(device, BY_NAME[name], rows, columns, tokens, exact)), exact, rows)
        for tokens, path in [(1, MATVEC), *((4096, path) for path in DENSE_PATHS)]
    ]


def other_checks(shapes: Shapes, dtype: torch.dtype = torch.float16) -> list[Check]:
    heads = (*shapes.heads, dtype, False)
    return [
        Norm(shapes.width),
        Norm(shapes.width, (shapes.experts, shapes.top_k)),
        Share(),
        Share(by_hits=True),
        Rope(*heads, pairs=shapes.heads[2] // 2, interleaved=False, normed=True),
        *(Attend(*heads, is_decode) for is_decode in (True, False)),
        Choose(shapes.experts, shapes.top_k),
        Sort(shapes.experts),
        Admit(shapes.experts, shapes.top_k),
        Publish(shapes.experts, shapes.top_k, shapes.width),
        Collect(),
        Sample(shapes.vocabulary, is_draft=False),
        CopyExperts(),
        Fetch("IQ3_XXS", shapes.width),
        WriteBack("IQ3_XXS", shapes.width),
        *(Combine(shapes.width, span, shapes.experts, shapes.top_k) for span in (0, 128)),
    ]


def hybrid_checks(shapes: Shapes, device: torch.device, dtype: torch.dtype = torch.float16) -> list[Check]:
    """The kernels that only the hybrids launch, and attention on a cache of 8 bits."""
    width, inner, exact, (heads, _, size) = shapes.width, shapes.expert_width, dtype == torch.float32, shapes.heads
    indexing, gate_stride = (4, shapes.delta[2], dtype, 4), 3 * heads * size
    in_float32 = exact or not uses_fragments(device)  # a decode step's matmuls
    checks: list[Check] = [
        Expand("IQ4_NL", 160),
        Stacked(
            (("Q4_K", inner), ("F32", 8), ("BF16", shapes.experts)), width, inner + 8 + shapes.experts, 0, in_float32
        ),
        Stacked((("Q4_K", 6 * width), ("BF16", 96)), width, 6 * width + 96, 0, in_float32),
        Rope(*shapes.heads, dtype, True, pairs=size // 8, interleaved=False, normed=True, gated=True),
        IndexTokens(*indexing, pairs=size // 8, stride=8 * shapes.delta[2]),
        recurrent.Convolve(width, 4, 3),
        Choose(shapes.experts, shapes.top_k, 2 * inner + 8, 0, inner, True, in_float32),
        hybrids.Activate(exact, inner, 3 * inner),
        hybrids.SharedExpert(in_float32, "IQ4_NL", width, inner, (shapes.experts, shapes.top_k)),
        hybrids.WriteStreams(True, 4, width, is_decode=True),
        hybrids.WriteStreams(exact, 4, width),
        hybrids.MixStreams(4, width, 4 * width, dtype),
        hybrids.ReadStreams(in_float32, 4, width, width // 8, (("BF16", width // 8 + 4),), "BF16"),
        hybrids.GateNgrams(4, width),
        recurrent.AcceptDrafts(*shapes.delta[1:]),
        recurrent.JoinStates(4, width),
        Sample(shapes.vocabulary // 8, is_draft=True),
        AdvanceChain(width),
    ]
    if tile := gates_tile(device, exact):
        checks.append(hybrids.MixByGates(4, width, width // 8, "BF16", tile))
    for is_decode in (True, False):
        checks += [
            Attend(*shapes.heads, dtype, True, is_decode, gate_stride, 4, shapes.blocks),
            ChooseBlocks(*indexing, shapes.blocks, is_decode),
            recurrent.Delta(*shapes.delta, 4, is_decode, is_decode, exact or is_decode),
        ]
    return checks


def attention_checks(shapes: Shapes, dtype: torch.dtype = torch.float16) -> list[Check]:
    """Windows, sinks, a relative bias and a latent cache, and the norms and biases that go with them."""
    (heads, kv_heads, size), (latent_heads, rank, rotary) = shapes.heads, shapes.latent
    width, exact, window = shapes.width, dtype == torch.float32, shapes.window
    plain, with_latent = (heads, kv_heads, size // 2, dtype, False), (latent_heads, 1, rank + rotary, dtype, False)
    checks: list[Check] = [
        Rope(*plain, size // 4, False, True, keys_as_values=True, norms_values=True, window=window),
        CopyWindow(2 * kv_heads * 64 * size),
        LatentRope(*with_latent, rank // 2, 3 * rank, 0, latent=rank),
        NormRanges(rank * 3 // 2, rank, 3 * rank, 0, True),
        ScaleAndBias(width, True, 0.0),
        ScaleAndBias(shapes.vocabulary, False, 30.0),
        SandwichNorm(width, 3, False),
        SandwichNorm(width, 1, True, (shapes.experts, shapes.top_k)),
    ]
    for is_decode in (True, False):
        checks += [
            Attend(*plain, is_decode, heads * size, gate_pitch=1, sink_offset=0, relative=(window, 16), window=window),
            Attend(*with_latent, is_decode, latent=rank),
            HeadMatmul("Q8_0", latent_heads, rank, rank // 2, rank, rank + rotary, dtype, exact, is_decode),
        ]
    return checks


def ffn_checks(shapes: Shapes, device: torch.device) -> list[Check]:
    """The other activations, the experts' scales and biases on every path, a dense FFN, and biased routing."""
    both, first, neither = (True, True), (True, False), (False, False)
    forms = [(True, EpilogueForm(CLAMPED, neither, both)), (True, EpilogueForm(capped(4, 25), both, neither))]
    checks: list[Check] = [
        replace(check, form=form)
        for gated, form in [*forms, (False, EpilogueForm(SILU, first, first))]
        for check in expert_checks("MXFP4", shapes, device, gated)
        if isinstance(check, Experts)
    ]
    inner, groups = shapes.expert_width, 8 if shapes.experts % 16 == 0 else 1
    grouped = Routing(True, True, 2.5, groups, -(-groups // 2))
    in_float32 = not uses_fragments(device)
    return [
        *checks,
        ActivateAndCast(4 * shapes.width, GELU, ffn.RowForm(torch.float16)),
        ActivateAndCast(4 * shapes.width, SILU, ffn.RowForm(torch.float32, scaled=False)),
        Choose(shapes.experts, shapes.top_k, biased=first),
        Choose(
            shapes.experts, shapes.top_k, 2 * inner, 0, inner, True, in_float32, grouped, (False, True), gated=False
        ),
    ]


def standard(names: Sequence[str], shapes: Shapes, device: torch.device) -> list[Check]:
    """These types on every path, and every other kernel once."""
    checks = (
        other_checks(shapes) + hybrid_checks(shapes, device) + dense_checks("Q6_K", shapes.width, shapes.width, device)
    )
    checks += state_mix_checks(shapes.width, shapes.heads, (shapes.experts, shapes.top_k), device)
    checks += attention_checks(shapes)
    for name in names:
        checks += [Dequantize(name, shapes.width), *expert_checks(name, shapes, device)]
    return checks + expert_checks("IQ4_NL", shapes, device, gated=False) + ffn_checks(shapes, device)
