"""A residual of several states for each token, which every branch reads through a learned mix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...device import phases
from ...kernels.hybrids import Convolution, ring_slots
from ...kernels.state_mix import LoopControl, Mix, Slots, States
from ...support.ggml_types import BY_NAME
from ..batch import ForwardBatch, Pending, concatenated, wait_for_branch
from ..cache import Cache, CacheFormat, CacheSpec
from ..config import Config
from ..finder import FileTensor, TensorFinder
from .base import Backend, Layer


def state_dtype(backend: Backend) -> torch.dtype:
    """Return the dtype of stored states, and of the controls' matrices. Both are of a size that suits float16."""
    return torch.float32 if backend.exact or backend.device.type == "cpu" else torch.float16


def load_taps(backend: Backend, tensor: FileTensor, scale: float) -> torch.Tensor:
    """Return [taps, channels], the oldest first, with the convolution's own residual and its `scale` folded in."""
    taps = backend.load_floats(tensor).T.contiguous()
    taps[-1] += 1
    return taps.mul_(scale)


class BranchTaps(Layer):
    """The weights of a `BranchConvolution`."""

    def __init__(self, finder: TensorFinder, config: Config, name: str, taps: int) -> None:
        self.tensors, self.ring_shape = [finder.one(name, config.width, taps)], (ring_slots(taps - 1), config.width)

    def load(self, context: int) -> None:
        self.values = load_taps(self.backend, self.tensors[0], (self.tensors[0].columns + 1) ** -0.5)


class BranchConvolution(Layer):
    """The short convolution that a branch passes before it is added. Each visit to a layer has its own history."""

    def __init__(self, taps: BranchTaps) -> None:
        self.taps = taps

    def cache_spec(self, form: CacheFormat) -> CacheSpec:
        return CacheSpec(states=[self.taps.ring_shape], only_rings=True)

    def operands(self, cache: Cache) -> Convolution:
        return Convolution(self.taps.values, cache[self].states[0])

    def forward(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        return batch.unpadded(self._convolve, x.shape[1])(x, batch, cache)

    def _convolve(self, x: torch.Tensor, batch: ForwardBatch, cache: Cache) -> torch.Tensor:
        convolve, convolution = self.backend.kernels.convolve_branch, self.operands(cache)
        parts = batch.between_snapshots(x, cache[self])
        return concatenated([convolve(rows, convolution, sequences) for rows, sequences in parts])


@dataclass
class MixedResidual:
    states: States
    convolution: BranchConvolution | None = None  # of the branch that is added next

    @classmethod
    def empty(cls, slots: int, like: torch.Tensor, backend: Backend) -> MixedResidual:
        return cls(States(like.new_empty(slots, *like.shape, dtype=state_dtype(backend)), None))


class ControlTensors(NamedTuple):
    """The weights by which a loop's previous pass changes some of a layer's inputs, each list by input."""

    queries: FileTensor
    down: list[FileTensor]
    up: list[FileTensor]  # forget and gain in turn

    @classmethod
    def find(cls, finder: TensorFinder, stems: Sequence[str], rank: int, queries: FileTensor) -> ControlTensors:
        width = queries.columns
        down = [finder.one(f"{stem}_down", rank, 2 * width) for stem in stems]
        up = [finder.one(f"{stem}_{part}", width, rank) for stem in stems for part in ("forget", "gain")]
        return cls(queries, down, up)

    def declared(self) -> list[FileTensor]:
        """Converters do not quantize these, so they are held as floats. This gives their largest size."""
        return [replace(tensor, kind=BY_NAME["F32"]) for tensor in (self.queries, *self.down, *self.up)]

    def load(self, backend: Backend) -> LoopControl:
        down = backend.load_floats(*self.down).unflatten(0, (len(self.down), -1)).mT.contiguous()
        up = backend.load_floats(*self.up).unflatten(0, (len(self.down), 2, -1))
        return LoopControl(backend.load_floats(self.queries), *(part.to(state_dtype(backend)) for part in (down, up)))


class StateMix(Layer):
    """Adds the last branch to the open state, and makes the next branch's inputs: each a mix, and then a norm."""

    def __init__(
        self,
        finder: TensorFinder,
        config: Config,
        queries: str | None,
        norms: Sequence[str],
        control: ControlTensors | None = None,
    ) -> None:
        """There is a query for each norm. Without any, an input is the open state itself."""
        self._queries = finder.one(queries, len(norms), config.width) if queries else None
        self._norms, self._epsilon = [finder.one(name, config.width) for name in norms], config.epsilon
        self._control, control_tensors = control, control.declared() if control else []
        self.tensors = self._norms + ([self._queries] if self._queries else []) + control_tensors

    def load(self, context: int) -> None:
        queries = self.backend.load_floats(self._queries) if self._queries else None
        self._plain = Mix(queries, self.backend.load_floats(*self._norms), self._epsilon)
        if self._control and queries is not None:  # it makes inputs differ that have one query and one norm
            copies = len(self._control.down) // len(queries)
            queries, norms = queries.repeat(copies, 1), self._plain.norms.repeat(copies, 1)
            self._controlled = Mix(queries, norms, self._epsilon, self._control.load(self.backend))

    def forward(
        self, residual: MixedResidual, pending: Pending, slots: Slots, batch: ForwardBatch, cache: Cache
    ) -> list[torch.Tensor]:
        """A decode step convolves the branch in the same launch. A chunk stops at its snapshots for that."""
        sequences, convolution = batch.inputs.sequences, residual.convolution
        branch = wait_for_branch(pending) if sequences.is_step else pending.wait()
        phases.begin("state mix")
        fused = convolution.operands(cache) if convolution and sequences.is_step else None
        if convolution and not fused:
            assert isinstance(branch, torch.Tensor)
            branch = convolution.forward(branch, batch, cache)
        mix = self._controlled if slots.messages or slots.restarts else self._plain
        x, inputs = self.backend.kernels.mix_states(residual.states, branch, fused, mix, slots, sequences, batch.chunk)
        residual.states = States(residual.states.stored, x if slots.keep < 0 else None)
        return inputs
