"""The CPU backend: numba with explicit SIMD, on weights in the file's layout. It shares the twins in `gpu`."""

from .attention import attend, rotate_and_cache
from .compiling import prepare
from .products import dequantize_rows, expert_ffn, linear, store, stored_bytes
from .tokenwise import add_norm, choose_experts

__all__ = [
    "add_norm",
    "attend",
    "choose_experts",
    "dequantize_rows",
    "expert_ffn",
    "linear",
    "prepare",
    "rotate_and_cache",
    "store",
    "stored_bytes",
]
