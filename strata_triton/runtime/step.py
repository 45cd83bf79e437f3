"""The decode step."""

from __future__ import annotations

import logging

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..models.decoder import Decoder

_log = logging.getLogger(__name__)

Logits = NDArray[np.float32]


class DecodeStep:
    """One token through the model. On a GPU it is a graph, which reads its token and position from a buffer."""

    def __init__(self, model: Decoder, vocabulary: int, context: int, device: torch.device) -> None:
        self._device = device
        self._request = devices.host_buffer((8,), torch.int32, device).zero_()
        self._answer = devices.host_buffer((vocabulary,), torch.float32, device)
        self._inputs = inputs = torch.zeros(8, dtype=torch.int32, device=device)
        self._logits = logits = torch.empty(vocabulary, dtype=torch.float32, device=device)

        def step() -> None:
            # 16 bytes apart, as aligned as a prompt's tensors, so that Triton compiles no second variant
            logits.copy_(model.logits(model.hidden(inputs[:1], inputs[4:5]))[0])

        def matches_eager(replay: devices.Work) -> bool:
            """On other inputs than those captured. The replay goes first, so it must fill the cache by itself."""
            requests = [(vocabulary * (turn + 1) // 3, min(turn, context - 1)) for turn in range(2)]
            replayed, eager = ([self._feed(run, *request).tobytes() for request in requests] for run in (replay, step))
            return replayed == eager

        self._run, fault = devices.capture(step, device, matches_eager)
        if fault:
            _log.warning("decoding on %s runs eagerly, which is slower: %s", device, fault)

    def __call__(self, token: int, position: int) -> Logits:
        return self._feed(self._run, token, position)

    def _feed(self, run: devices.Work, token: int, position: int) -> Logits:
        self._request.numpy()[::4] = token, position
        self._inputs.copy_(self._request, non_blocking=True)
        run()
        self._answer.copy_(self._logits, non_blocking=True)
        devices.synchronize(self._device)
        return self._answer.numpy()
