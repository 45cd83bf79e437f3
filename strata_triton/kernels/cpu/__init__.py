"""The CPU backend: numba with explicit SIMD, on weights in the file's layout. Both backends share references."""

from ..reference.admission import admit
from ..reference.exchange import collect, publish
from ..reference.recurrent import join_states
from ..reference.sampling import advance_chain, sample
from .attention import attend, rotate_and_cache
from .fetching import copy_experts, fetch, fetch_scratch, write_back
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
from .matmul import (
    cast_for,
    dequantize_rows,
    expand,
    expert_ffn,
    expert_rows,
    experts_wait_for_host,
    linear,
    store,
)
from .tokenwise import add_norm, choose_experts, combine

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
