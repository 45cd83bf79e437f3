"""The Triton backend: one source for XPU, CUDA and Triton's interpreter. Each kernel's torch twin is beside it."""

from .attention import attend
from .dequantize import dequantize_rows
from .norm import add_norm
from .preparing import prepare
from .products import expert_ffn, linear
from .repack import store, stored_bytes
from .rope import rotate_and_cache
from .routing import choose_experts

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
