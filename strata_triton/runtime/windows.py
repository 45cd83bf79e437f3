"""The steps that a reply takes: a verify window of each length, and the draft head's."""

from __future__ import annotations

import torch

from ..models.decoder import Decoder
from ..models.layers import Target
from ..models.lookup import Ids, Lookup, Packet
from ..models.memory import Memory, Sequencer, Span
from ..models.tensors import ModelTensors
from .experts import Placement
from .plan import Plan
from .step import DecodeStep, Logits


class Windows:
    """Until `capture` they can only be rehearsed."""

    def __init__(
        self, target: Target, plan: Plan, tensors: ModelTensors, model: Decoder, memory: Memory, lookup: Lookup
    ) -> None:
        self._target, self._plan, self._model, self._lookup, self._drafted = target, plan, model, lookup, memory.drafted
        embedding = tensors.head.embedding if tensors.head else tensors.embedding
        self._head_lookup = lookup.of_table(embedding)
        self._steps: list[DecodeStep] = []
        self.guesses = 0

    def dry_run(self) -> None:
        device, context, head = self._target.device, self._plan.context, self._model.head
        for tokens in range(1, self._plan.spec + 1):
            packet = self._lookup.blank(tokens, device)
            self._model.logits(self._model.hidden(packet, Span(packet.start, 0, context, decodes=True)))
        self.accept(self._plan.spec - 1)
        if head:
            packet = self._head_lookup.blank(1, device)
            head.logits(packet, Span(packet.start, 0, context, decodes=True))

    def capture(self, experts: Placement) -> None:
        plan, model, head = self._plan, self._model, self._model.head
        self.head_logits = head_logits = torch.empty(
            1 if head else 0, plan.needs.config.vocabulary, dtype=torch.float32, device=self._target.device
        )

        def verify(packet: Packet, sequencer: Sequencer, out: torch.Tensor) -> None:
            out[:, :-1] = logits = model.logits(model.hidden(packet, sequencer))
            torch.sum(logits, 1, out=out[:, -1])

        def guess(packet: Packet, sequencer: Sequencer, out: torch.Tensor) -> None:
            assert head
            out[:, 1], out[:, 0] = head_logits.copy_(head.logits(packet, sequencer)).max(1)

        place, columns = (experts, plan.context, self._target.device), plan.needs.config.vocabulary + 1
        self._steps = [
            DecodeStep(verify, (tokens, columns), self._lookup, *place) for tokens in range(1, plan.spec + 1)
        ]
        if head:
            self._guess = DecodeStep(guess, (1, 2), self._head_lookup, *place)

    def verify(self, ids: Ids, position: int, tokens: int) -> tuple[Logits, Logits]:
        """The logits after each token from ids[position] on, and their sums, which spare the host a search for NaN.

        All but the first are drafts. What they wrote is overwritten in time, unless they are accepted.
        """
        answer = self._steps[tokens - 1](ids, position)
        return answer[:, :-1], answer[:, -1]

    def accept(self, drafts: int) -> None:
        if drafts and len(self._drafted.offsets):
            self._target.backend.accept_drafts(self._drafted, drafts)

    def guess(self, ids: Ids, position: int) -> int:
        """The head's best token after ids[position]."""
        self.guesses += 1
        best, _ = self._guess(ids, position)[0].tolist()
        return int(best)
