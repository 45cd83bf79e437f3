"""The Triton backend: one source for XPU, CUDA and Triton's interpreter.

A kernel's reference is beside it, or in `reference/`.
"""

from .admission import admit
from .attention import attend
from .convolution import convolve
from .delta import accept_drafts, delta_rule
from .dequantize import dequantize_rows, expand
from .exchange import collect, publish
from .fetching import copy_experts, fetch, fetch_scratch, write_back
from .hyper import gate_ngrams, hyper_connection
from .indexer import choose_blocks, index_tokens
from .joining import join_states
from .matmul import cast_for, expert_ffn, expert_rows, experts_wait_for_host, linear
from .norm import add_norm
from .repack import store
from .rope import rotate_and_cache
from .routing import choose_experts, combine, route_with_shared
from .sampling import advance_chain, sample
from .shared_expert import add_shared_expert

__all__ = [
    "accept_drafts",
    "add_norm",
    "add_shared_expert",
    "admit",
    "advance_chain",
    "attend",
    "cast_for",
    "choose_blocks",
    "choose_experts",
    "collect",
    "combine",
    "convolve",
    "copy_experts",
    "delta_rule",
    "dequantize_rows",
    "expand",
    "expert_ffn",
    "expert_rows",
    "experts_wait_for_host",
    "fetch",
    "fetch_scratch",
    "gate_ngrams",
    "hyper_connection",
    "index_tokens",
    "join_states",
    "linear",
    "publish",
    "rotate_and_cache",
    "route_with_shared",
    "sample",
    "store",
    "write_back",
]
