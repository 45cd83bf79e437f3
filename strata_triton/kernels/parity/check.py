"""What a check is, and how one is run."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import device as devices
from ...support.errors import reason_for
from ..gpu.cast import Activations
from ..gpu.fragments import in_column_order
from ..gpu.launching import Variant, dry_run
from ..scaled import Results, WeightedRows
from .memory import SampleSequences

FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 1e-5, 1e-3
DECODE_TOKENS = 9  # the fewest that reach every part of a decode step's matmuls


class Case(NamedTuple):
    """A check's kernels and their reference. Both give the same tensors, and compute nothing until called."""

    kernels: Callable[[], Sequence[torch.Tensor]]
    reference: Callable[[], Sequence[torch.Tensor]]


class Verdict(NamedTuple):
    error: float | None  # relative, and infinite for NaN; None if the kernels did not run
    fault: str = ""  # empty if they passed


@dataclass(frozen=True)
class Check(ABC):
    """An operation on random inputs. The fields are all that its binaries depend on, so its repr identifies them."""

    @classmethod
    @abstractmethod
    def of(cls, *arguments: Any, **keywords: Any) -> Check:
        """The check for a call with these arguments, whose values must not be read."""

    @abstractmethod
    def case(self, device: torch.device, rng: np.random.Generator) -> Case: ...

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE

    @property
    def path(self) -> str | None:
        """The prompt path that it belongs to, which another could replace."""
        return None

    def _case(self, device: torch.device) -> Case:
        # A seed of its own: fresh memory may still hold another check's right answer.
        return self.case(device, np.random.default_rng(zlib.crc32(repr(self).encode())))

    def variants(self, device: torch.device) -> list[Variant]:
        return dry_run(lambda: self._case(device).kernels())

    def run(self, device: torch.device) -> Verdict:
        try:
            case = self._case(device)
            found = [_with_its_fragments(tensor) for tensor in case.kernels()]
        except Exception as failure:  # compilers and drivers raise all kinds
            if devices.is_out_of_memory(failure):
                raise
            return Verdict(None, f"does not run ({reason_for(failure)})")
        return self.judge(max(_error(*pair) for pair in zip(found, case.reference(), strict=True)))

    def judge(self, error: float) -> Verdict:
        return Verdict(
            error, "" if error <= self.tolerance else f"differs from its reference (relative error {error:.1e})"
        )


def _with_its_fragments(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a result to the host. Where fragments that were stored with it differ from it, the copy is NaN."""
    found = tensor.cpu()
    for values, scales, _ in Activations(tensor).casts.values():
        is_right = (in_column_order(values.cpu())[:, : found.shape[1]] == found.half()) & (scales.cpu()[:, None] == 1)
        found = found.where(is_right, torch.nan)
    return found


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape or not found.isfinite().all():
        return math.inf
    if not expected.is_floating_point():
        return float((found != expected).any())
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def normal(rng: np.random.Generator, *shape: int) -> torch.Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))


def strided(rng: np.random.Generator, rows: int, columns: int, stride: int) -> torch.Tensor:
    return normal(rng, rows, stride)[:, :columns]


def moved(value: Any, device: torch.device) -> Any:
    """Return `value` with a copy of every tensor in it. Strides are kept, since kernels are compiled for them."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(value)
    if isinstance(value, SampleSequences):
        return value.copied_to(device)
    if isinstance(value, WeightedRows | Results):
        return type(value)(*(moved(field, device) for field in value))
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: moved(field, device) for name, field in vars(value).items()})
    return value


def paired(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    device: torch.device,
    arguments: Sequence[Any],
    outcome: Callable[[Any, Sequence[Any]], Sequence[torch.Tensor]] = lambda result, given: [result],
) -> Case:
    """Make a case whose two sides each get a copy of the arguments.

    `outcome` picks what to compare from the result and that copy.
    """

    def run(function: Callable[..., Any], place: torch.device) -> Sequence[torch.Tensor]:
        given = [moved(argument, place) for argument in arguments]
        return outcome(function(*given), given)

    return Case(lambda: run(kernel, device), lambda: run(reference, torch.device("cpu")))
