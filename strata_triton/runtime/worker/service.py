"""Warm a share up, and then answer a model's requests from it, in their order."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Mapping

import torch

from ... import device as devices
from ...kernels import startup
from ...kernels.matrices import DECODE_ROWS
from ..experts.peer.channel import FOR_EVER, Channel, ChannelError, Transfer
from ..experts.peer.mailbox import Mailbox
from ..experts.peer.protocol import MOST_UNDER_WAY, Question, Terms
from .chunks import ChunkService
from .share import Share
from .steps import StepService

_log = logging.getLogger(__name__)


class Service:
    """The constructor loads the share and compiles all that it needs, since a late compile would pass for a stall."""

    def __init__(self, share: Share, terms: Terms, shared: Mapping[str, devices.SharedBuffer]) -> None:
        """Unless the terms ask for sums, `shared` has the mailbox, and for prompts the buffer."""
        self._share, self._prefill, self._device = share, terms.prefill, share.backend.device
        config, show, self._mailbox = share.needs.config, _log.isEnabledFor(logging.INFO), None
        if not terms.sums:
            self._mailbox = Mailbox(shared["mailbox"], config, terms.rows, terms.prefill, self._device, mirrors=True)
            self._mailbox.forget_requests()
        self.steps, self.chunks = (
            StepService(share, terms, self._mailbox),
            ChunkService(share, terms, shared.get("buffer")),
        )
        sizes = max(terms.prefill, 1), config.experts, config.top_k
        share.open(functools.partial(startup.prepare, self._dry_run, *sizes, self._device, show), show)
        with share.in_trials():
            self.steps.warm_up()
            self.chunks.warm_up()

    def _dry_run(self, tokens: int) -> None:
        """Make the kernel calls for a batch of so many tokens."""
        if tokens == 1:
            self._share.dry_run()
            self.steps.dry_run()
        elif tokens > DECODE_ROWS:
            self.chunks.dry_run(tokens)

    def is_step(self, question: Question) -> bool:
        """Check a request's sizes, and return whether it is of a decode step, and not of a chunk."""
        layer, tokens, chunk, first, _ = question
        if not chunk and (layer, tokens) in self.steps.graphs:
            return True
        fits = DECODE_ROWS < chunk <= self._prefill and 0 <= first < first + tokens <= self._prefill
        if not (fits and layer in self._share.needs.visits):
            raise ChannelError("has been asked for a layer or a size outside its terms")
        return False

    def answer_all(self, channel: Channel) -> None:
        """Serve until the channel closes."""
        if self._mailbox:
            self._answer_in(self._mailbox, channel)
        else:
            self._answer_messages(channel)

    def _answer_in(self, mailbox: Mailbox, channel: Channel) -> None:
        while True:
            if self.is_step(question := mailbox.next_question(channel)):
                mailbox.answer(self.steps.answer_in(mailbox, question.layer, question.tokens))
            else:
                mailbox.answer(self.chunks.answer_in(mailbox, question))

    def _answer_messages(self, channel: Channel) -> None:
        """One request arrives, and one reply leaves, while another is computed."""
        slots, sent = deque[tuple[Transfer, torch.Tensor, torch.Tensor]](), deque[Transfer](maxlen=2 * MOST_UNDER_WAY)

        def expect(request: torch.Tensor, reply: torch.Tensor) -> None:
            slots.append((transfer := Transfer(channel), request, reply))
            transfer.start(room=request)

        size = max(self.steps.message_bytes, self.chunks.message_bytes)
        for _ in range(MOST_UNDER_WAY):
            expect(*(devices.host_buffer((size,), torch.uint8, self._device).zero_() for _ in range(2)))
        while True:
            transfer, request, reply = slots.popleft()
            question = Question(*transfer.wait(FOR_EVER)[: len(Question._fields)])
            if self.is_step(question):
                answer, payload = self.steps.answer(question.layer, question.tokens, request, reply)
            else:
                answer, payload = self.chunks.answer(question, request, reply)
            sent.append(Transfer(channel))
            sent[-1].start(answer.numbers(), payload)
            expect(request, reply)
