"""Kernels over quantized weights: Triton on a GPU, numba on the CPU."""

from .experts import expert_ffn
from .quant_tensor import QuantTensor

__all__ = ["QuantTensor", "expert_ffn"]
