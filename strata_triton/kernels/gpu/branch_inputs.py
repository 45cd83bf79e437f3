"""The last step of the kernels that make several inputs of a branch: an RMS norm, stored with its fragments."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..matrices import STEP_ROWS
from ..scaled import FRAGMENT_RUN, FRAGMENT_STEP, LONGEST_STEP, CastRows
from ..tiles import uses_fragments
from .cast import attach_cast
from .fragments import store_fragments

_STEP_ROWS = tl.constexpr(STEP_ROWS)


class BranchInputs(NamedTuple):
    """Fragments have room for a whole decode step, so that each input's are as aligned as the first one's."""

    values: torch.Tensor  # [inputs, tokens, width]
    fragments: torch.Tensor | None  # [inputs, STEP_ROWS, width]
    scales: torch.Tensor | None  # [inputs, STEP_ROWS]

    @classmethod
    def empty(cls, inputs: int, tokens: int, width: int, device: torch.device) -> BranchInputs:
        values = torch.empty(inputs, tokens, width, dtype=torch.float32, device=device)
        if not uses_fragments(device) or width % LONGEST_STEP:
            return cls(values, None, None)
        fragments = values.new_empty(inputs, STEP_ROWS, width, dtype=torch.float16)
        return cls(values, fragments, values.new_empty(inputs, STEP_ROWS))

    def apart(self) -> list[torch.Tensor]:
        """Return each input, with its fragments if it is short enough to have them."""
        inputs, tokens = list(self.values), self.values.shape[1]
        if self.fragments is not None and self.scales is not None and tokens <= STEP_ROWS:
            for x, values, scales in zip(inputs, self.fragments, self.scales, strict=True):
                attach_cast(x, CastRows(values[:tokens], scales[:tokens], FRAGMENT_RUN), FRAGMENT_STEP)
        return inputs


@triton.jit
def store_input(
    out: tl.tensor,
    fragments: tl.tensor,
    scales: tl.tensor,
    which: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Normalise whole rows, which are zeros past WIDTH, and store them as one of the `BranchInputs`."""
    result = values * tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None] * gain
    tl.store(out + (which * tokens + token) * WIDTH + column, result, (token < tokens) & (column < WIDTH))
    is_cast = token < tl.where(tokens <= _STEP_ROWS, tokens, 0)
    store_fragments(fragments, scales, which * _STEP_ROWS + token, is_cast, column, column < WIDTH, result, WIDTH)
