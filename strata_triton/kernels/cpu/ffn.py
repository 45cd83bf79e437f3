"""A dense FFN: plain torch between the CPU's matmuls."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..activation import Glu
from ..matrices import Matrices
from .matmul import linear
from .tokenwise import each_token


def dense_ffn(
    x: torch.Tensor, gate_and_up: Sequence[Matrices], down: Matrices, glu: Glu, exact: bool, chunk: int = 0
) -> torch.Tensor:
    projected = linear(x, gate_and_up, exact, chunk)
    hidden = each_token(lambda rows: glu.reference(projected[rows], down.columns), len(x), chunk)
    return linear(hidden, [down], exact, chunk)
