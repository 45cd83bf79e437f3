"""Host memory that a model shares with the worker of one of its machine's cards, with counts that say what is filled.

Each side looks at the other's count while it waits, as it would at a card's fence. A message for each layer would have
to wake four threads, which takes several times as long as a decode step's layer. Gloo wakes an idle worker.
"""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable

import torch

from .... import device as devices
from ....models.config import Config
from ....support.waiting import spin_until
from .. import transport
from .channel import FOR_EVER, Channel, ChannelError, Transfer
from .protocol import MOST_UNDER_WAY, Answer, Form, Question, Wire, carve, room_for

# Each count has one writer, and a cache line to itself.
_ASKED, _ANSWERED, _LANDED, _SLEEPS, _WAKES, _COUNTS = range(0, 48, 8)
_MOST_NUMBERS, _MOST_LANDED = 1 << 28, 1 << 35  # a request and its landed bytes share a count, to change at once
_QUESTION, _ANSWER, _HEAD_BYTES = struct.Struct("5i"), struct.Struct("5i"), 64
_IDLE_SECONDS = 0.2  # after which a worker stops looking, and sleeps


class Mirrored:
    """A part of a mailbox that a graph copies to or from. Where it cannot, the graph uses a pinned mirror."""

    def __init__(self, shared: torch.Tensor, has_mirror: bool, device: torch.device) -> None:
        self.for_card = devices.host_buffer(shared.shape, shared.dtype, device).zero_() if has_mirror else shared
        self._both = (shared.numpy(), self.for_card.numpy()) if has_mirror else None

    def publish(self, count: int) -> None:
        if self._both:
            self._both[0][:count] = self._both[1][:count]

    def fetch(self, count: int) -> None:
        if self._both:
            self._both[1][:count] = self._both[0][:count]


def _forms(config: Config, rows: int, prefill: int) -> list[Form]:
    return [
        ((_COUNTS,), torch.int64),
        ((2 * MOST_UNDER_WAY * _HEAD_BYTES,), torch.uint8),
        ((Wire(config, False).step_bytes(rows),), torch.uint8),
        ((rows * config.top_k, config.width), torch.float32),
        ((prefill, config.top_k), torch.int32),
    ]


class Mailbox:
    """It holds a decode step's layer, and a chunk's ids. Its state is in the shared bytes, for any new worker too."""

    def __init__(
        self,
        buffer: devices.SharedBuffer,
        config: Config,
        rows: int,
        prefill: int,
        device: torch.device,
        mirrors: bool = False,
    ) -> None:
        """A worker always `mirrors`, since one that returns makes its trials while the model uses these bytes."""
        counts, heads, request, step_rows, self.chunk_ids = carve(buffer.bytes, _forms(config, rows, prefill)).tensors
        self.buffer, self._counts, self._heads = buffer, counts.numpy().data, heads.numpy().data
        self.step_request, self.step_rows = (
            Mirrored(part, mirrors or not buffer.is_pinned, device) for part in (request, step_rows)
        )
        self._wakes = deque[Transfer](maxlen=4)  # gloo needs each until it has left

    @staticmethod
    def size(config: Config, rows: int, prefill: int) -> int:
        return room_for(_forms(config, rows, prefill))

    # The model's side

    def post(self, question: Question) -> int:
        """Ask for what the buffers now hold, and return the request's number."""
        number = self._counts[_ASKED] + 1
        _QUESTION.pack_into(self._heads, number % MOST_UNDER_WAY * _HEAD_BYTES, *question)
        self._counts[_ASKED] = number
        return number

    def is_settled(self, number: int, channel: Channel) -> bool:
        """Return whether a request is answered, or its worker lost. Wake the worker if it sleeps."""
        counts = self._counts
        if counts[_ANSWERED] >= number or channel.fault:
            return True
        if counts[_WAKES] != (sleeps := counts[_SLEEPS]):
            self._wakes.append(wake := Transfer(channel))
            try:
                wake.start(payload=torch.zeros(1, dtype=torch.uint8, device="cpu"))
            except ChannelError as error:
                channel.close(str(error))
            counts[_WAKES] = sleeps
        return False

    def landed_bytes(self, number: int) -> int:
        """Return how many of a reply's bytes are in the shared buffer already."""
        request, size = divmod(self._counts[_LANDED], _MOST_LANDED)
        return size if request == number % _MOST_NUMBERS else 0

    def wait(self, number: int, channel: Channel, meanwhile: Callable[[], object] = tuple) -> Answer | None:
        """Return a request's answer, or None if the worker is lost."""
        if not spin_until(lambda: self.is_settled(number, channel), transport.PATIENCE, meanwhile):
            channel.close(f"has not answered for {transport.PATIENCE:g} seconds")
        place = (MOST_UNDER_WAY + number % MOST_UNDER_WAY) * _HEAD_BYTES
        return None if channel.fault else Answer.read(_ANSWER.unpack_from(self._heads, place))

    def drain(self, channel: Channel) -> None:
        """Wait for any request that an interrupt has left under way."""
        self.wait(self._counts[_ASKED], channel)

    # The worker's side

    def forget_requests(self) -> None:
        """Pass over whatever the last worker has left."""
        self._counts[_ANSWERED], self._counts[_SLEEPS] = self._counts[_ASKED], self._counts[_WAKES]

    def next_question(self, channel: Channel) -> Question:
        counts, number = self._counts, self._counts[_ANSWERED] + 1
        while not spin_until(lambda: counts[_ASKED] >= number, _IDLE_SECONDS):
            (wake := Transfer(channel)).start(room=torch.zeros(1, dtype=torch.uint8, device="cpu"))
            counts[_SLEEPS] += 1
            wake.wait(FOR_EVER)
        return Question(*_QUESTION.unpack_from(self._heads, number % MOST_UNDER_WAY * _HEAD_BYTES))

    def note_landed(self, size: int) -> None:
        self._counts[_LANDED] = (self._counts[_ANSWERED] + 1) % _MOST_NUMBERS * _MOST_LANDED + size

    def answer(self, answer: Answer) -> None:
        number = self._counts[_ANSWERED] + 1
        _ANSWER.pack_into(self._heads, (MOST_UNDER_WAY + number % MOST_UNDER_WAY) * _HEAD_BYTES, *answer.numbers())
        self._counts[_ANSWERED] = number
