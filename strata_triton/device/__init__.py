"""Everything that differs between XPU, CUDA, ROCm and the CPU. No other package names a vendor's torch API."""

from .bandwidth import bus_rate, matmul_rate, ram_rate, vram_rate
from .finding import check_age, gpus, resolve, unseen_kinds, why_none
from .graphs import EAGER, GraphBreaks, PiecewiseGraph, Work, has_graphs
from .memory import (
    check_allocation,
    free_bytes,
    is_out_of_memory,
    largest_allocation,
    release_cached,
    reserve,
    used_vram_bytes,
)
from .pinning import HostPages, host_buffer, pinned_size, release_pinned, send, upload, warn_of_pageable_buffers
from .report import capabilities
from .sharing import SharedBuffer, identity, may_share_directly, seeing_only
from .streams import Fence, Moment, SideStream, Stopwatch, stream_adopter, synchronize, using
from .traits import (
    describe,
    family,
    has_warp_products,
    is_integrated,
    is_intel,
    is_nvidia,
    name_and_driver,
    overlaps_kernels,
    reaches,
)
from .vendor import torch_build

__all__ = [
    "EAGER",
    "Fence",
    "GraphBreaks",
    "HostPages",
    "Moment",
    "PiecewiseGraph",
    "SharedBuffer",
    "SideStream",
    "Stopwatch",
    "Work",
    "bus_rate",
    "capabilities",
    "check_age",
    "check_allocation",
    "describe",
    "family",
    "free_bytes",
    "gpus",
    "has_graphs",
    "has_warp_products",
    "host_buffer",
    "identity",
    "is_integrated",
    "is_intel",
    "is_nvidia",
    "is_out_of_memory",
    "largest_allocation",
    "matmul_rate",
    "may_share_directly",
    "name_and_driver",
    "overlaps_kernels",
    "pinned_size",
    "ram_rate",
    "reaches",
    "release_cached",
    "release_pinned",
    "reserve",
    "resolve",
    "seeing_only",
    "send",
    "stream_adopter",
    "synchronize",
    "torch_build",
    "unseen_kinds",
    "upload",
    "used_vram_bytes",
    "using",
    "vram_rate",
    "warn_of_pageable_buffers",
    "why_none",
]
