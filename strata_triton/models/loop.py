"""The order in which a looped model visits its layers, and the states that each visit mixes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..kernels.state_mix import Slots


class Visit(NamedTuple):
    layer: int
    attention: Slots
    moe: Slots


class Loop(NamedTuple):
    """Every `span` layers, the open state is stored and a new one begins. The loop starts and ends at such a layer.

    Each pass restarts from the states that entered the loop, and reads those that the pass before it has added, with
    its last open one, as messages. So the passes take turns in two ranges of slots, and the last pass has the first.
    """

    layers: int
    span: int
    start: int
    end: int
    passes: int

    @property
    def _shared(self) -> int:
        """The number of stored states that all passes have in common."""
        return self.start // self.span + 1

    @property
    def _per_pass(self) -> int:
        return (self.end - self.start) // self.span

    @property
    def output(self) -> Slots:
        """The states that the output layer mixes."""
        return Slots(-(-self.layers // self.span))

    @property
    def slots(self) -> int:
        return max(self.output.stored, self._shared + 2 * self._per_pass)

    def visits(self) -> Iterator[Visit]:
        yield from (self._visit(layer, Slots(0)) for layer in range(self.start))
        for number in range(self.passes):
            gap = (self.passes - 1 - number) % 2 * self._per_pass
            slots = Slots(0, self._shared, gap)
            if number:
                slots = slots._replace(first_message=self._shared + self._per_pass - gap, messages=self._per_pass)
            yield from (self._visit(layer, slots) for layer in range(self.start, self.end))
        yield from (self._visit(layer, Slots(0)) for layer in range(self.end, self.layers))

    def _visit(self, layer: int, of_pass: Slots) -> Visit:
        moe = of_pass._replace(stored=layer // self.span + 1)
        if layer % self.span:
            return Visit(layer, moe, moe)
        if layer == self.start and moe.messages:  # the state that this layer would store is there already
            last = moe.messages - 1
            return Visit(layer, moe._replace(messages=last, restarts=True, keep=moe.first_message + last), moe)
        return Visit(layer, moe._replace(stored=moe.stored - 1, keep=moe.mixed[-1]), moe)
