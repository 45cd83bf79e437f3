"""The model's hold on one worker: it connects, asks, notices a loss, and takes the worker back."""

from __future__ import annotations

import logging
import secrets
import socket
import threading
from collections.abc import Callable

import torch

from ....support.card_names import Address, worker_key
from ....support.errors import DeviceError, StrataError
from ....support.quoting import one_line
from ....support.signals import deferred_interrupt
from ...planner.cards import Card
from .. import transport
from .channel import GREETING_SECONDS, MODEL, Channel, ChannelError, Message, Transfer, field
from .process import WorkerProcess
from .protocol import Answer, Question, read_offer

_log = logging.getLogger(__name__)

_START_SECONDS = 180.0  # for a worker to import torch and open its card, on a slow disk
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_TO_START = 1.0, 4.0, 60.0  # seconds between two tries to get one back


class Reply:
    """A request that is under way."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.transfer = channel, Transfer(channel)

    def wait(self, is_valid: Callable[[Answer], bool] = lambda _: True) -> Answer | None:
        """Return the reply's head once its payload is there, or None if the worker is lost."""
        try:
            answer = Answer.read(self.transfer.wait(transport.PATIENCE))
            if not is_valid(answer):
                raise ChannelError("has sent a reply of the wrong size")
        except ChannelError as error:
            self.channel.close(str(error))
            return None
        return answer


class WorkerClient:
    """Its life is `start`, `connect`, `assign`, `wait_until_ready`, any number of `ask`, and `close`."""

    def __init__(self, name: str, greeting: Message, source: Address | Callable[[], WorkerProcess]) -> None:
        """`source` is where the worker listens, or starts its process."""
        self.name, self._source, self.is_remote = name, source, isinstance(source, Address)
        self._greeting = greeting | {"client": secrets.token_hex(8)}
        self.process: WorkerProcess | None = None
        self.ready: Channel | None = None  # while the worker serves
        self._channel: Channel | None = None  # from its first line on
        self._terms: Message = {}
        self._last: Reply | None = None
        self._closed, self._changing = threading.Event(), threading.Lock()
        self._keeper: threading.Thread | None = None

    def refusal(self, error: ChannelError) -> DeviceError:
        remedy = "" if "; " in str(error) else "; see what it has logged, or load the model without it"
        return DeviceError(f"peer {self.name} {error}{remedy}")

    def start(self) -> None:
        with self._changing, deferred_interrupt():
            if not (isinstance(self._source, Address) or self._closed.is_set()):
                self.process = self._source()

    def connect(self) -> Card:
        """Prove the key, agree on the model, and return the worker's offer."""
        address = self.process.address() if self.process else self._source
        if not isinstance(address, Address):
            raise ChannelError("has been let go")
        try:
            connection = socket.create_connection(address, GREETING_SECONDS)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ChannelError(
                f"cannot be reached ({cause}); start strata-triton worker there, with that --host and --port"
            ) from None
        self._channel = channel = Channel(connection, MODEL)
        if self._closed.is_set():
            channel.close()
        channel.prove(*(self.process.key, _START_SECONDS) if self.process else (worker_key(), GREETING_SECONDS))
        channel.say(**self._greeting)
        offer = channel.hear(_START_SECONDS)
        return read_offer(offer, self.name, channel.join(), self.is_remote)

    def request(self, **message: object) -> Message:
        """Exchange a message between the offer and the terms."""
        assert self._channel
        self._channel.say(**message)
        return self._channel.hear(transport.PATIENCE)

    def assign(self, terms: Message) -> None:
        """Have the worker load its share. It is given the same terms whenever it comes back."""
        assert self._channel
        self._terms = terms
        self._channel.say(**terms)

    def wait_until_ready(self) -> None:
        assert self._channel
        for warning in field(self._channel.hear(None), "warnings", list):  # a load has no time limit
            _log.warning("peer %s: %s", self.name, one_line(str(warning)))
        self.ready = self._channel
        if self._keeper is None:
            with deferred_interrupt():
                self._keeper = threading.Thread(target=self._keep, name="strata_triton-peer", daemon=True)
                self._keeper.start()

    def ask(self, question: Question, payload: torch.Tensor, room: torch.Tensor) -> Reply | None:
        """Send a request, whose reply lands in `room`. Return None if the worker is lost. One thread at a time may."""
        if (channel := self.ready) is None:
            return None
        self._last = reply = Reply(channel)
        try:
            reply.transfer.start(question, payload, room)
        except ChannelError as error:
            channel.close(str(error))
            return None
        channel.round_trips += 1
        channel.sent_bytes += payload.shape[0]
        return reply

    def drain(self) -> None:
        """Wait for the last reply, which an interrupt may have left under way."""
        if last := self._last:
            last.wait()

    def _keep(self) -> None:
        while channel := self.ready:
            channel.watch()
            self.ready = None
            if self._closed.is_set():
                return
            _log.warning(
                "peer %s %s; until it is back, the main card computes its experts, which is slower",
                *(self.name, channel.fault),
            )
            self._take_back()

    def _take_back(self) -> None:
        pause, said = _FIRST_PAUSE, ""
        self._let_go()
        while not self._closed.wait(pause):
            try:
                self.start()
                self.connect()
                self.assign(self._terms)
                self.wait_until_ready()
                _log.warning("peer %s is back", self.name)
                return
            except (ChannelError, StrataError) as error:
                self._let_go()
                if said != (said := str(error)) and not self._closed.is_set():
                    _log.warning("peer %s is not back yet: it %s", self.name, error)
            pause = min(2 * pause, _LONGEST_PAUSE if self.is_remote else _LONGEST_PAUSE_TO_START)

    def _let_go(self) -> None:
        with self._changing:
            if self._channel:
                self._channel.close()
            if self.process:
                self.process.end()
            self._channel = self.process = self._last = None

    def close(self) -> None:
        self._closed.set()
        self._let_go()
        if self._keeper and self._keeper is not threading.current_thread():
            self._keeper.join(1.0)  # it may be trying to connect, and then ends by itself
