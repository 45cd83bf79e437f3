"""Several dense matmuls with inputs of their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..matrices import Matrices
from .matmul import linear


def linear_each(
    inputs: Sequence[torch.Tensor], stacks: Sequence[Sequence[Matrices]], exact: bool, chunk: int = 0
) -> list[torch.Tensor]:
    return [linear(x, parts, exact, chunk) for x, parts in zip(inputs, stacks, strict=True)]
