"""Warm a share up, and then answer a model's requests from it, in their order."""

from __future__ import annotations

import functools
import logging
from collections import deque

import torch

from ... import device as devices
from ...kernels import startup
from ...kernels.matrices import DECODE_ROWS
from ..experts.peer.channel import FOR_EVER, Channel, ChannelError, Transfer
from ..experts.peer.protocol import MOST_UNDER_WAY, Answer, Question, Terms
from .chunks import ChunkService
from .share import Share
from .steps import StepService

_log = logging.getLogger(__name__)


class Service:
    """The constructor loads the share and compiles all that it needs, since a late compile would pass for a stall."""

    def __init__(self, share: Share, terms: Terms, buffer: devices.SharedBuffer | None) -> None:
        self._share, self._prefill, self._device = share, terms.prefill, share.backend.device
        self.steps, self.chunks = StepService(share, terms), ChunkService(share, terms, buffer)
        config, show = share.needs.config, _log.isEnabledFor(logging.INFO)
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

    def answer(self, question: Question, request: torch.Tensor, reply: torch.Tensor) -> tuple[Answer, torch.Tensor]:
        """Check and compute a request. Return the head of its reply, and the part of `reply` that is its payload."""
        layer, tokens, chunk, first, _ = question
        if not chunk and (layer, tokens) in self.steps.graphs:
            return self.steps.answer(layer, tokens, request, reply)
        fits = DECODE_ROWS < chunk <= self._prefill and 0 <= first < first + tokens <= self._prefill
        if not (fits and layer in self._share.needs.visits):
            raise ChannelError("has been asked for a layer or a size outside its terms")
        return self.chunks.answer(question, request, reply)

    def answer_all(self, channel: Channel) -> None:
        """Serve until the channel closes. One request arrives, and one reply leaves, while another is computed."""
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
            answer, payload = self.answer(question, request, reply)
            sent.append(Transfer(channel))
            sent[-1].start(answer.numbers(), payload)
            expect(request, reply)
