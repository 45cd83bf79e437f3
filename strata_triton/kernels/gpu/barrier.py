"""The barrier across which a program's threads may pass data through global memory."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.backends import backends

from ..tiles import triton_version

# Up to 3.7.0, Intel's `tl.debug_barrier()` fences shared memory only.
_NEEDS_FENCE = tl.constexpr("intel" in backends and triton_version() < (3, 7, 1))


@triton.jit
def barrier() -> None:
    """Every thread's earlier loads and stores come before any thread's later ones. Kernels use no other barrier."""
    tl.debug_barrier()
    if _NEEDS_FENCE:
        # Those versions put a barrier with a global fence before an atomic whose result is unused, even a masked one.
        nowhere = tl.zeros((), tl.int64).to(tl.pointer_type(tl.int32))
        tl.atomic_or(nowhere, 0, mask=tl.zeros((), tl.int1), sem="relaxed")
