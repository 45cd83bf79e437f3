"""The expert that every token uses."""

from __future__ import annotations

import torch
from torch.nn import functional


def shared_hidden(projected: torch.Tensor, inner: int) -> torch.Tensor:
    """`projected` starts with the columns gate | up | the logit of the expert's weight."""
    gate, up, logit = projected[:, : 2 * inner + 1].split([inner, inner, 1], 1)
    return functional.silu(gate) * up * logit.sigmoid()
