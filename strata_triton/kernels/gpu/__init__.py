"""The Triton backend: one source for XPU, CUDA and Triton's interpreter.

A kernel's reference is beside it, or in `reference/`.
"""

from .admission import admit
from .attention import attend
from .clipped_heads import clip_and_cache
from .columns import norm_ranges, scale_and_bias
from .convolution import convolve
from .delta import accept_drafts, delta_rule
from .dequantize import dequantize_rows, expand
from .exchange import collect, publish
from .fetching import copy_experts, fetch, fetch_scratch, write_back
from .ffn import dense_ffn
from .hyper import gate_ngrams, hyper_connection
from .indexer import choose_blocks, index_tokens
from .joining import join_states
from .latent import head_matmul, rotate_and_cache_latent
from .matmul import cast_for_peers, expert_ffn, expert_rows, experts_wait_for_host, linear, reorder_for
from .norm import add_norm
from .projections import linear_each
from .repack import store
from .rope import rotate_and_cache
from .routing import choose_experts, combine, route_with_shared
from .sampling import advance_chain, sample
from .sandwich import sandwich_norm
from .shared_expert import add_shared_expert
from .short_convolution import convolve_branch
from .state_mix import mix_states
from .window import copy_window

__all__ = [
    "accept_drafts",
    "add_norm",
    "add_shared_expert",
    "admit",
    "advance_chain",
    "attend",
    "cast_for_peers",
    "choose_blocks",
    "choose_experts",
    "clip_and_cache",
    "collect",
    "combine",
    "convolve",
    "convolve_branch",
    "copy_experts",
    "copy_window",
    "delta_rule",
    "dense_ffn",
    "dequantize_rows",
    "expand",
    "expert_ffn",
    "expert_rows",
    "experts_wait_for_host",
    "fetch",
    "fetch_scratch",
    "gate_ngrams",
    "head_matmul",
    "hyper_connection",
    "index_tokens",
    "join_states",
    "linear",
    "linear_each",
    "mix_states",
    "norm_ranges",
    "publish",
    "reorder_for",
    "rotate_and_cache",
    "rotate_and_cache_latent",
    "route_with_shared",
    "sample",
    "sandwich_norm",
    "scale_and_bias",
    "store",
    "write_back",
]
