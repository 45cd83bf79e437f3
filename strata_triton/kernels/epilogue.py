"""What follows an expert's matmuls: a scale for each expert, then a bias, and for gate and up the activation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from .activation import SILU, Activation
from .matrices import Matrices


class Epilogue(NamedTuple):
    """One layer's, on one device. It covers all the experts, so it stays there wherever their weights move."""

    activation: Activation = SILU
    scales: Sequence[torch.Tensor | None] = (None,) * 3  # of gate, up and down, as `Matrices` has them
    biases: Sequence[torch.Tensor | None] = (None,) * 3

    def attach(self, parts: Sequence[Matrices]) -> Sequence[Matrices]:
        """Return gate, up and down with this epilogue."""
        if self.activation == SILU and all(constant is None for constant in (*self.scales, *self.biases)):
            return parts
        return [
            replace(part, scales=scales, biases=biases, activation=self.activation)
            for part, scales, biases in zip(parts, self.scales, self.biases, strict=True)
        ]

    def reference(self, part: int, expert: int, products: torch.Tensor) -> torch.Tensor:
        """Scale and bias an expert's products with gate, up or down, which is part 0, 1 or 2."""
        scales, biases = self.scales[part], self.biases[part]
        return products * (1 if scales is None else scales[expert]) + (0 if biases is None else biases[expert])


NO_EPILOGUE = Epilogue()  # but for SwiGLU


class EpilogueForm(NamedTuple):
    """All that one matmul's binary depends on, of its epilogue."""

    activation: Activation = SILU  # down has none, and keeps this one
    scaled: tuple[bool, bool] = False, False  # gate and up, or else down and False
    biased: tuple[bool, bool] = False, False

    @classmethod
    def of(cls, parts: Sequence[Matrices]) -> EpilogueForm:
        first, last, gated = parts[0], parts[-1], len(parts) == 2
        return cls(
            first.activation if gated else SILU,
            (first.scales is not None, gated and last.scales is not None),
            (first.biases is not None, gated and last.biases is not None),
        )

    def __str__(self) -> str:
        """It is empty for the plain form."""
        has = {str(self.activation): self.activation != SILU, "scales": any(self.scaled), "biases": any(self.biased)}
        return "".join(f", {name}" for name, is_present in has.items() if is_present)


PLAIN_FORM = EpilogueForm()
