"""What a model and a worker tell each other: the greeting, the offer, the terms, and the layout of each message."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ....kernels.matrices import STEP_ROWS
from ....kernels.scaled import Results
from ....kernels.slot_table import Integers
from ....modelfile import ModelFile
from ....models.config import Config
from ....support import host
from ....support.quoting import one_line
from ...planner.cards import Card
from ...planner.machine import Machine
from ...planner.speeds import Network, Speeds
from .channel import ChannelError, Message, field

VERSION = 1
MOST_UNDER_WAY = 2  # requests to one worker: the micro-batches of a chunk or of a step
_LONGEST_CHUNK = 1 << 17
_ALIGNMENT = 16
_KINDS = ("cpu", "cuda", "xpu")

Form = tuple[tuple[int, ...], torch.dtype]


def greeting(file: ModelFile) -> Message:
    """Name this protocol and this model. A file that is still on the hub has only its header to be known by."""
    file.check()
    kinds = {"header": False, "weights": True} if file.is_downloaded else {"header": False}
    digests = {name: hashlib.sha256(file.fingerprint(with_weights)).hexdigest() for name, with_weights in kinds.items()}
    return {"protocol": VERSION, "model": file.paths[0].name, **digests}


def check_greeting(theirs: Message, ours: Message) -> None:
    """Refuse another protocol or model. The error is the worker's, worded for the model's side."""
    if (version := field(theirs, "protocol", int)) != ours["protocol"]:
        raise ChannelError(
            f"speaks protocol {ours['protocol']}, and the model's side {version}; install one release on both machines"
        )
    if any(theirs.get(name, ours[name]) != ours[name] for name in ("header", "weights")) or "header" not in theirs:
        wanted = one_line(field(theirs, "model", str))
        raise ChannelError(
            f"serves {ours['model']}, which is another model or quantization than {wanted}; "
            "give both sides copies of one file"
        )


def offer_of(card: Card) -> Message:
    machine = card.machine
    sizes = {"vram": machine.vram, "size": machine.vram if card.size is None else card.size, "ram": card.ram}
    speeds = {name: float(value) for name, value in card.speeds._asdict().items()}
    return {"kind": machine.kind, "repacked": machine.repacked, "shares_ram": machine.shares_ram, **sizes, **speeds}


def read_offer(message: Message, name: str, network: Network, is_remote: bool) -> Card:
    speeds = Speeds(*(field(message, rate, float) for rate in Speeds._fields))
    if (kind := field(message, "kind", str)) not in _KINDS or not all(speeds[:3]):
        raise ChannelError("has sent no valid offer")
    shares_ram = field(message, "shares_ram", bool) and not is_remote
    machine = Machine(name, kind, field(message, "vram", int), host.ram(), field(message, "repacked", bool), shares_ram)
    size = field(message, "size", int) if is_remote else None
    return Card(machine, size, speeds, network, is_remote, field(message, "ram", int))


class Terms(NamedTuple):
    """A worker's share, and the work that it must be ready for."""

    experts: Integers  # as layer * experts + expert, the hottest first
    prefill: int  # the longest chunk, or 0 if it gets none
    rows: int  # of the largest decode step, likewise
    exact: bool
    halved: bool  # a chunk's rows cross as float16, each with a scale
    sums: bool  # it returns a sum for each token, and not a row for each route

    def message(self) -> Message:
        return self._asdict() | {"experts": self.experts.tolist()}

    @classmethod
    def read(cls, message: Message, experts: int) -> Terms:
        """Check the terms for a model of so many experts in all."""
        listed = field(message, "experts", list)
        if not all(type(expert) is int and 0 <= expert < experts for expert in listed):
            raise ChannelError("has been given experts that the model lacks")
        sizes = field(message, "prefill", int, _LONGEST_CHUNK), field(message, "rows", int, STEP_ROWS)
        exact, halved, sums = (field(message, name, bool) for name in ("exact", "halved", "sums"))
        return cls(np.array(list(dict.fromkeys(listed)), np.int64), *sizes, exact, halved, sums)


class Question(NamedTuple):
    """The head of a request for one layer's experts."""

    layer: int
    tokens: int  # that it holds
    chunk: int = 0  # as in `Routes`; 0 asks for the decode kernels
    first: int = 0  # its first token in the chunk, which gives its place in a shared buffer
    is_timed: int = 0


class Answer(NamedTuple):
    """The head of a reply."""

    rows: int
    span: int = 0  # as in `Results`
    microseconds: tuple[int, ...] = (0, 0, 0)  # of a chunk's copy in, experts and copy out; untimed, all is the second

    def numbers(self) -> list[int]:
        return [self.rows, self.span, *self.microseconds]

    @classmethod
    def read(cls, numbers: Sequence[int]) -> Answer:
        return cls(numbers[0], numbers[1], tuple(numbers[2:5]))


class Carved(NamedTuple):
    tensors: list[torch.Tensor]
    bytes: torch.Tensor  # that they span


def carve(buffer: torch.Tensor, forms: Sequence[Form]) -> Carved:
    """Cut tensors of these shapes and types from some bytes, each aligned."""
    tensors, end = [], 0
    for shape, dtype in forms:
        first = end + -end % _ALIGNMENT
        end = first + math.prod(shape) * dtype.itemsize
        tensors.append(buffer[first:end].view(dtype).view(shape))
    return Carved(tensors, buffer[:end])


def room_for(forms: Sequence[Form]) -> int:
    """Return how many bytes `carve` needs at most."""
    return sum(math.prod(shape) * dtype.itemsize + _ALIGNMENT for shape, dtype in forms)


@dataclass(frozen=True)
class Wire:
    """The layouts of the payloads and of the shared buffers. Both sides cut them from bytes in the same way."""

    config: Config
    halved: bool

    def _routes(self, tokens: int) -> list[Form]:
        return [((tokens, self.config.top_k), torch.int32), ((tokens, self.config.top_k), torch.float32)]

    def _cast(self, tokens: int) -> list[Form]:
        values = (tokens, self.config.width), torch.float16 if self.halved else torch.float32
        return [values, ((tokens,), torch.float32)]

    def _step(self, tokens: int) -> list[Form]:
        return [*self._routes(tokens), ((tokens, self.config.width), torch.float32)]

    def _chunk(self, tokens: int) -> list[Form]:
        return self._routes(tokens) + self._cast(tokens)

    def step(self, buffer: torch.Tensor, tokens: int) -> Carved:
        """Cut a decode step's ids, routing weights and activations."""
        return carve(buffer, self._step(tokens))

    def step_bytes(self, tokens: int) -> int:
        return room_for(self._step(tokens))

    def chunk(self, buffer: torch.Tensor, tokens: int) -> Carved:
        """Cut a chunk's ids, routing weights, activations and their scales."""
        return carve(buffer, self._chunk(tokens))

    def chunk_bytes(self, tokens: int) -> int:
        return room_for(self._chunk(tokens))

    def cast(self, buffer: torch.Tensor, tokens: int) -> Carved:
        """Cut a row and a scale for each token: the activations in a shared buffer, or the sums in a reply."""
        return carve(buffer, self._cast(tokens))

    def rows(self, buffer: torch.Tensor, rows: int, span: int) -> tuple[torch.Tensor, Results, torch.Tensor]:
        """Cut the routes that a peer has computed, and their rows. The bytes that those span come last."""
        width = self.config.width
        forms: list[Form] = [((rows,), torch.int64), ((rows, width), torch.float16 if span else torch.float32)]
        (routes, values, *scales), spanned = carve(
            buffer, forms + [((rows, -(-width // max(span, 1))), torch.float32)] * bool(span)
        )
        return routes, Results(values, scales[0] if scales else None, span), spanned


def lead_routes(mine: np.ndarray, weights: np.ndarray) -> tuple[Integers, np.ndarray]:
    """Choose for each token its heaviest route among `mine`, and return their places and all weights over theirs.

    A worker's sum by those weights then stands in for that route's row, and the main card weighs it like any other.
    """
    weights = weights * mine
    leads = np.where(mine, np.abs(weights), -1).argmax(1)
    heaviest = weights[np.arange(len(leads)), leads][:, None]
    return leads, weights / np.where(heaviest == 0, 1, heaviest)
