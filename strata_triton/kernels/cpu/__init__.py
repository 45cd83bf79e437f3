"""The CPU backend: numba with explicit SIMD, on weights in the file's layout. It shares the twins in `gpu`."""

from ..plain.admission import admit
from ..plain.indexer import choose_blocks, index_tokens
from ..plain.recurrent import convolve
from ..plain.streams import gate_ngrams
from .attention import attend, rotate_and_cache
from .compiling import prepare
from .fetching import copy_experts, fetch, reads_host_memory
from .hybrids import add_shared_expert, delta_rule, read_streams
from .products import dequantize_rows, expand, expert_ffn, expert_ffn_in_passes, experts_wait_for_host, linear, store
from .tokenwise import add_norm, choose_experts

__all__ = [
    "add_norm",
    "add_shared_expert",
    "admit",
    "attend",
    "choose_blocks",
    "choose_experts",
    "convolve",
    "copy_experts",
    "delta_rule",
    "dequantize_rows",
    "expand",
    "expert_ffn",
    "expert_ffn_in_passes",
    "experts_wait_for_host",
    "fetch",
    "gate_ngrams",
    "index_tokens",
    "linear",
    "prepare",
    "read_streams",
    "reads_host_memory",
    "rotate_and_cache",
    "store",
]
