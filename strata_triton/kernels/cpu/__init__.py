"""The CPU backend: numba with explicit SIMD, on weights in the file's layout. Both backends share references."""

from ..reference.admission import admit
from ..reference.exchange import collect, publish
from ..reference.latent import rotate_and_cache_latent
from ..reference.recurrent import join_states
from ..reference.sampling import advance_chain, sample
from ..reference.window import copy_window
from .attention import attend, rotate_and_cache
from .clipped_heads import clip_and_cache
from .fetching import copy_experts, fetch, fetch_scratch, write_back
from .ffn import dense_ffn
from .hybrids import (
    accept_drafts,
    add_shared_expert,
    choose_blocks,
    convolve,
    delta_rule,
    gate_ngrams,
    hyper_connection,
    index_tokens,
    route_with_shared,
)
from .latent import head_matmul
from .matmul import (
    cast_for_peers,
    dequantize_rows,
    expand,
    expert_ffn,
    expert_rows,
    experts_wait_for_host,
    linear,
    reorder_for,
    store,
)
from .norms import norm_ranges, sandwich_norm, scale_and_bias
from .projections import linear_each
from .state_mix import convolve_branch, mix_states
from .tokenwise import add_norm, choose_experts, combine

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
