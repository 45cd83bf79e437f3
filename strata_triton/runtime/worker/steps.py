"""A worker's answers to decode steps. Each layer, with each number of tokens, is a graph."""

from __future__ import annotations

import functools

import numpy as np
import torch

from ... import device as devices
from ...models.batch import Routes
from ..experts.peer.mailbox import Mailbox
from ..experts.peer.protocol import Answer, Terms, Wire
from .share import HeldShare, Share, check_ids, made_up_ids


def _compute(
    share: Share,
    sums: bool,
    layer: int,
    tokens: int,
    request: torch.Tensor,
    out: torch.Tensor,
    breaks: devices.GraphBreaks,
) -> None:
    """Compute from and to the host's buffers. The routes that are another's get zeros."""
    on_device = request.to(share.backend.device, non_blocking=True, copy=True)
    ids, weights, x = Wire(share.needs.config, False).step(on_device, tokens).tensors
    if sums:
        results = share.step_sums(Routes(layer, x, ids, weights, 1), breaks)
    else:
        assert isinstance(share, HeldShare)
        results = share.experts.rows(layer, 1, x, ids).values
    out[: len(results)].copy_(results, non_blocking=True)


class StepService:
    """It returns rows through a `mailbox`, and else sums. A message has only the tokens that need this worker."""

    def __init__(self, share: Share, terms: Terms, mailbox: Mailbox | None) -> None:
        config, self.device, wire = share.needs.config, share.backend.device, Wire(share.needs.config, False)
        self._share, self.message_bytes = share, wire.step_bytes(terms.rows)
        if mailbox:
            request, out = mailbox.step_request.for_card, mailbox.step_rows.for_card
        else:
            request = devices.host_buffer((self.message_bytes,), torch.uint8, self.device).zero_()
            out = devices.host_buffer((terms.rows, config.width), torch.float32, self.device).zero_()
        self.rows, self._top_k = out.numpy(), config.top_k
        self._inputs: dict[int, list[np.ndarray]] = {}  # by tokens: the payload, and its ids, weights and activations
        self.graphs: dict[tuple[int, int], devices.PiecewiseGraph] = {}  # by layer and tokens, the largest first
        for tokens in range(terms.rows, 0, -1):
            parts, payload = wire.step(request, tokens)
            self._inputs[tokens] = [part.numpy() for part in (payload, *parts)]
            for layer in np.flatnonzero(share.held.any(1)).tolist():
                work = functools.partial(_compute, share, terms.sums, layer, tokens, payload, out)
                self.graphs[layer, tokens] = devices.PiecewiseGraph(work, self.device, "decoding")

    def dry_run(self) -> None:
        for (_, tokens), graph in self.graphs.items():
            if tokens <= 2:  # the others add no kernel
                graph.run()

    def warm_up(self) -> None:
        """Capture the graphs. The CPU has none, and instead compiles its kernels now."""
        first = None
        for (layer, tokens), graph in self.graphs.items():
            self.make_up(layer, tokens)
            if graph.capture(self._trial, memory_of=first):
                first = first or graph
            elif graph.fault:  # it has warned, and the others would fail alike
                break
        for layer in self._share.layers_to_compile() if self.graphs else ():
            self.make_up(layer, 1)
            self.graphs[layer, 1].run()

    def make_up(self, layer: int, tokens: int) -> None:
        """Give a graph the inputs of a trial."""
        devices.synchronize(self.device)
        _, ids, weights, x = self._inputs[tokens]
        ids[:], weights[:] = made_up_ids(self._share, layer, tokens), 0.5
        x[:] = np.linspace(-1, 1, x.size).reshape(x.shape)

    def _trial(self, run: devices.Work) -> bytes:
        devices.synchronize(self.device)
        self.rows.fill(0)
        run()
        devices.synchronize(self.device)
        return self.rows.tobytes()

    def _run(self, layer: int, tokens: int) -> None:
        self._share.before_step(layer)
        self.graphs[layer, tokens].run()
        devices.synchronize(self.device)

    def answer_in(self, mailbox: Mailbox, layer: int, tokens: int) -> Answer:
        mailbox.step_request.fetch(len(self._inputs[tokens][0]))
        self._run(layer, tokens)
        mailbox.step_rows.publish(tokens * self._top_k)
        return Answer(tokens * self._top_k)

    def answer(
        self, layer: int, tokens: int, request: torch.Tensor, reply: torch.Tensor
    ) -> tuple[Answer, torch.Tensor]:
        (payload, ids, _, _), sums = self._inputs[tokens], self.rows[:tokens].reshape(-1).view(np.uint8)
        payload[:] = request.numpy()[: len(payload)]
        check_ids(self._share, ids)
        self._run(layer, tokens)
        returned = reply[: len(sums)]
        returned.numpy()[:] = sums
        return Answer(tokens), returned
