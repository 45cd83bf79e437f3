"""The mix over a token's states and the short convolution of a branch, in plain torch."""

from __future__ import annotations

import torch

from ..hybrids import Convolution
from ..matrices import DECODE_ROWS
from ..reference import state_mix as reference
from ..scaled import Branch
from ..sequences import Sequences
from ..state_mix import Mix, Slots, States
from .tokenwise import each_run, summed


def convolve_branch(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    return each_run(lambda run: reference.convolve_run(x[run.rows], convolution, run), sequences, len(x))


def mix_states(
    states: States,
    branch: Branch,
    convolution: Convolution | None,
    mix: Mix,
    slots: Slots,
    sequences: Sequences,
    chunk: int = 0,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    added = summed(branch)
    if convolution:
        added = convolve_branch(added, convolution, sequences)

    def of_rows(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        part = States(states.stored[:, rows], None if states.open is None else states.open[rows])
        return reference.add_and_mix(part, added[rows], mix, slots)

    if len(added) == 1 or (chunk or len(added)) > DECODE_ROWS:
        x, inputs = of_rows(slice(None))
    else:  # as in `each_token`
        sums, mixes = zip(*(of_rows(slice(token, token + 1)) for token in range(len(added))), strict=True)
        x, inputs = torch.cat(sums), torch.cat(mixes, 1)
    return x, list(inputs.contiguous())
