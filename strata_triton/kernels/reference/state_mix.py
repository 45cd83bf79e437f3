"""The mix over a token's states, a loop's control of it, and the short convolution of a branch."""

from __future__ import annotations

import torch
from torch.nn import functional

from ..hybrids import Convolution
from ..sequences import Run, Sequences
from ..state_mix import STATE_EPSILON, LoopControl, Mix, Slots, States
from .recurrent import with_earlier


def convolve_run(x: torch.Tensor, convolution: Convolution, run: Run) -> torch.Tensor:
    rows = with_earlier(x, run.state(convolution.ring), run.start, len(convolution.taps) - 1)
    total = torch.zeros_like(x, memory_format=torch.contiguous_format)
    for index, tap in enumerate(convolution.taps):
        total.addcmul_(rows[index : index + len(x)], tap)
    return total


def convolve_branch(x: torch.Tensor, convolution: Convolution, sequences: Sequences) -> torch.Tensor:
    """Convolve `x` [tokens, channels], with no activation."""
    return torch.cat([convolve_run(x[run.rows], convolution, run) for run in sequences.runs(len(x))])


def _unit(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=STATE_EPSILON)


def _mixed(states: list[torch.Tensor], queries: torch.Tensor) -> torch.Tensor:
    """Return [queries, tokens, width]."""
    stacked = torch.stack([state.float() for state in states], 1)
    weights = (stacked @ queries.T * queries.shape[1] ** -0.5).softmax(1)
    return (weights.mT @ stacked).transpose(0, 1)


def _controlled(y: torch.Tensor, messages: torch.Tensor, control: LoopControl) -> torch.Tensor:
    low = torch.cat([_unit(y), _unit(messages)], 2) @ control.down.float()
    forget, gain = (low[:, None] @ control.up.float().mT).tanh_().unbind(1)
    return (1 - forget) * y + gain * messages


def add_and_mix(states: States, branch: torch.Tensor, mix: Mix, slots: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the open state with the branch added, and the next branch's inputs as [inputs, tokens, width]."""
    x = branch.clone() if states.open is None else states.open + branch
    y, unit = x[None], _unit(x)
    if mix.queries is not None:
        y = _mixed([states.stored[slot] for slot in slots.mixed] + [unit] * (not slots.restarts), mix.queries)
    if mix.control:
        earlier = list(states.stored[slots.first_message : slots.first_message + slots.messages])
        y = _controlled(y, _mixed(earlier + [unit] * slots.restarts, mix.control.queries), mix.control)
    if slots.keep >= 0:
        states.stored[slots.keep] = unit
    return x, functional.rms_norm(y, y.shape[-1:], eps=mix.epsilon) * mix.norms[:, None]
