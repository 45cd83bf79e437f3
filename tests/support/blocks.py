"""Random tensors of every type."""

from strata_triton.kernels import QuantTensor
from strata_triton.kernels.formats.samples import random_weights, values_of
from strata_triton.support.ggml_types import BY_NAME

TYPES = [
    *["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"],
    *["Q1_0", "Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"],
    *["MXFP4", "NVFP4", "F8_E4M3", "F16", "BF16", "F32"],
]


def random_tensor(name, shape, device, rng, gain=1.0):
    """A QuantTensor and its float64 values."""
    raw = random_weights(name, shape, rng, gain)
    return QuantTensor.from_bytes(raw, BY_NAME[name].number, shape, device), values_of(name, raw).double()


def relative_error(found, expected):
    return float((found.cpu().double() - expected).norm() / expected.double().norm())
