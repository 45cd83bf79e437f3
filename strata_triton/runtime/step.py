"""The decode step."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..models.decoder import Decoder

Logits = NDArray[np.float32]


class DecodeStep:
    """One token through the model. On a GPU it is a graph, which reads its token and position from a buffer."""

    def __init__(self, model: Decoder, vocabulary: int, device: torch.device) -> None:
        self._device = device
        self._request = devices.host_buffer((8,), torch.int32, device).zero_()
        self._answer = devices.host_buffer((vocabulary,), torch.float32, device)
        self._inputs = inputs = torch.zeros(8, dtype=torch.int32, device=device)
        self._logits = logits = torch.empty(vocabulary, dtype=torch.float32, device=device)

        def step() -> None:
            # 16 bytes apart, as aligned as a prompt's tensors, so that Triton compiles no second variant
            logits.copy_(model.logits(model.hidden(inputs[:1], inputs[4:5]))[0])

        self._run = devices.capture(step, device)

    def __call__(self, token: int, position: int) -> Logits:
        self._request.numpy()[::4] = token, position
        self._inputs.copy_(self._request, non_blocking=True)
        self._run()
        self._answer.copy_(self._logits, non_blocking=True)
        devices.synchronize(self._device)
        return self._answer.numpy()
