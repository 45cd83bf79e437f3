"""The connection between a model and a worker. Tensors go through torch.distributed's gloo.

A socket beside it carries a few lines of JSON: the proof of the key, gloo's rendezvous, and the terms. Torch's own
store would do the last two, but it serves whoever connects.
"""

from __future__ import annotations

import base64
import contextlib
import datetime
import hashlib
import hmac
import json
import operator
import re
import secrets
import socket
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed

from ....support.card_names import WORKER_KEY
from ....support.errors import reason_for
from ....support.quoting import one_line
from ....support.sizes import MIB
from ...planner.speeds import Network

MODEL, WORKER = 0, 1  # the ranks
GREETING_SECONDS = 10.0  # for each line until the key is proved
FOR_EVER = 1e9  # seconds; gloo has no wait without a limit

_HEAD, _PAYLOAD, _TRIAL, _NEVER_SENT = range(4)  # gloo's tags
_HEAD_NUMBERS = 8
_LONGEST_GREETING, _LONGEST_LINE = 256, 16 * MIB
_GLOO_SECONDS = 3.0  # to connect; the side that listens waits five times as long
# The system gives up on a silent machine after 4 + 5 x 1 seconds, and on data that it does not confirm as soon.
_KEEPALIVE = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 9000, "TCP_NODELAY": 1}
_PINGS, _TIMED_BYTES = 21, 4 * MIB
_TIMED_OUT = re.compile("Timed out waiting|Application timeout")  # gloo's, for that wait and for any other
_PAUSE_SECONDS = 1e-3  # between two pings, since threads fall asleep between two layers too
_CALL = operator.methodcaller("__call__")

Message = dict[str, Any]
_Value = TypeVar("_Value")


class ChannelError(Exception):
    """The other side is gone, or has broken the protocol. The message goes on from its name."""


class ClosedError(ChannelError):
    """The connection has ended, or has fallen silent."""


class WrongKeyError(ChannelError):
    """The other side has not proved the key."""


def field(message: Message, name: str, kind: type[_Value], most: float = 2**63) -> _Value:
    """Return a message's value, if it has this type. A number must lie from 0 to `most`."""
    value = message.get(name)
    if type(value) is not kind or (isinstance(value, int | float) and not 0 <= value <= most):
        raise ChannelError(f"has sent no valid {name!r}")
    return value


class _Rendezvous(torch.distributed.Store):
    """A store for two ranks that each set one key, and get the other's."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._values = channel, dict[str, bytes]()

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        self._channel.say(gloo=base64.b64encode(value).decode())

    def get(self, key: str) -> bytes:
        if key not in self._values:
            self._values[key] = base64.b64decode(field(self._channel.hear(GREETING_SECONDS), "gloo", str))
        return self._values[key]

    def wait(self, *arguments: Any) -> None:
        """`get` does the waiting."""


class Transfer:
    """Gloo's work for a message that goes out, for one that comes in, or for both.

    A message is a payload and then a head of a few numbers. Gloo does not wake a thread that waits for a payload of
    which a part has arrived, so only the head is waited for.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._works, self._head = channel, list[Any](), np.zeros(_HEAD_NUMBERS, np.int32)

    def start(
        self, head: Sequence[int] = (), payload: torch.Tensor | None = None, room: torch.Tensor | None = None
    ) -> None:
        """Send a head with its payload of bytes, and make `room` for the payload that comes in."""
        group, other, calls = self._channel.group, self._channel.other, []
        if payload is not None:
            numbers = torch.from_numpy(np.array([*head, *[0] * (_HEAD_NUMBERS - len(head))], np.int32))
            calls += [partial(group.send, [payload], other, _PAYLOAD), partial(group.send, [numbers], other, _HEAD)]
        if room is not None:
            numbers = torch.from_numpy(self._head)
            calls += [partial(group.recv, [room], other, _PAYLOAD), partial(group.recv, [numbers], other, _HEAD)]
        try:
            self._works.extend(map(_CALL, calls))  # with no Python between the calls, Ctrl-C cannot part them
        except RuntimeError as error:
            raise self._channel.failure(error) from None

    def wait(self, seconds: float) -> list[int]:
        """Return the head that has come in. This may be called again, as after an interrupt."""
        try:
            for work in self._works[:-3:-1]:
                if not work.is_completed():
                    work.wait(datetime.timedelta(seconds=seconds))
        except RuntimeError as error:
            raise self._channel.failure(error, seconds) from None
        return self._head.tolist()  # type: ignore[no-any-return]


class Channel:
    """One end of a connection. Any thread may close it, which ends every wait on it."""

    def __init__(self, connection: socket.socket, rank: int) -> None:
        self._socket, self._lines, self._rank, self.other = connection, connection.makefile("rb"), rank, 1 - rank
        self.group: Any = None
        self.fault = ""  # why it has closed
        self.sent_bytes = self.received_bytes = self.round_trips = 0  # of payloads
        self._secret, self._closing = b"", threading.Lock()
        with contextlib.suppress(OSError):  # it has been reset already, which the first read will find
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @property
    def is_proved(self) -> bool:
        return bool(self._secret)

    def failure(self, error: Exception, seconds: float | None = None) -> ChannelError:
        """Describe an error of the socket's or of gloo's."""
        is_timeout = _TIMED_OUT.search(str(error)) or (isinstance(error, TimeoutError) and not error.errno)
        if seconds and is_timeout:
            return ClosedError(self.fault or f"has not answered for {seconds:g} seconds")
        cause = error.strerror if isinstance(error, OSError) and error.strerror else None
        return ClosedError(self.fault or (f"is cut off ({cause})" if cause else "has closed the connection"))

    def say(self, **message: Any) -> None:
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            raise self.failure(error) from None

    def hear(self, seconds: float | None) -> Message:
        """Return the next message. One that holds an `error` is raised."""
        try:
            self._socket.settimeout(seconds)
            line = self._lines.readline(_LONGEST_LINE if self._secret else _LONGEST_GREETING)
        except (OSError, ValueError) as error:
            raise self.failure(error, seconds) from None
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            message = None
        if not line:
            raise ClosedError(self.fault or "has closed the connection")
        if not isinstance(message, dict):
            raise ChannelError("does not speak a worker's protocol; name the port of strata-triton worker")
        if "error" in message:
            raise ChannelError(one_line(field(message, "error", str)))
        return message

    def prove(self, key: str, seconds: float = GREETING_SECONDS) -> None:
        """Show that both sides have the key, by digests of two fresh numbers. A worker answers only to a good one."""
        nonces = ["", ""]
        nonces[self._rank] = secrets.token_hex(16)
        if self._rank == MODEL:
            self.say(nonce=nonces[MODEL])
        nonces[self.other] = field(self.hear(seconds), "nonce", str)

        def digest(purpose: object) -> str:
            text = json.dumps([purpose, *nonces]).encode()
            return hmac.new(key.encode(errors="surrogateescape"), text, hashlib.sha256).hexdigest()

        self.say(**{"proof": digest(MODEL)} if self._rank == MODEL else {"nonce": nonces[WORKER]})
        proof = field(self.hear(seconds), "proof", str)
        if not (proof.isascii() and hmac.compare_digest(proof, digest(self.other))):
            raise WrongKeyError(f"has another key; give both sides the same {WORKER_KEY}")
        if self._rank == WORKER:
            self.say(proof=digest(WORKER))
        self._secret = bytes.fromhex(digest("gloo"))

    def join(self) -> Network:
        """Connect gloo, and time it. Its port on each side is bound to the address that the socket has there."""
        gloo: Any = torch.distributed.ProcessGroupGloo
        with self._reporting_gloo():
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname=self._socket.getsockname()[0])]
            options._threads, options._timeout = 1, datetime.timedelta(seconds=_GLOO_SECONDS)
            self.group = gloo(_store := _Rendezvous(self), self._rank, 2, options)

            # A stranger could have reached gloo's port first, so each side shows its half of the secret.
            halves = torch.frombuffer(bytearray(self._secret), dtype=torch.uint8).chunk(2)
            heard = torch.zeros_like(halves[0])
            times = []
            for _ in range(_PINGS):
                time.sleep(_PAUSE_SECONDS * (self._rank == MODEL))
                times.append(self._swap(halves[self._rank], heard))
            if not hmac.compare_digest(heard.numpy().tobytes(), halves[self.other].numpy().tobytes()):
                raise ChannelError("is not the one that gloo has connected to; try again")
            large = torch.zeros(2, _TIMED_BYTES, dtype=torch.uint8, device="cpu")
            round_trip, seconds = statistics.median(times), min(self._swap(*large) for _ in range(2))
        return Network(round_trip, 2 * _TIMED_BYTES / max(seconds - round_trip, seconds / 2))

    @contextlib.contextmanager
    def _reporting_gloo(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise ChannelError(
                self.fault
                or f"cannot be reached by gloo, which opens a port of its own on each side "
                f"({reason_for(error)}); let each machine reach the other, as a VPN does and a forwarded port does not"
            ) from None

    def _swap(self, sent: torch.Tensor, room: torch.Tensor) -> float:
        """Make a round trip, which the model's side starts, and return its seconds."""
        limit, began = datetime.timedelta(seconds=3 * GREETING_SECONDS), time.perf_counter()
        receiving = self.group.recv([room], self.other, _TRIAL)
        if self._rank == WORKER:
            receiving.wait(limit)
        self.group.send([sent], self.other, _TRIAL).wait(limit)
        if self._rank == MODEL:
            receiving.wait(limit)
        return time.perf_counter() - began

    def watch(self) -> None:
        """Wait until the connection ends, and close this side. No more messages are due."""
        try:
            self.hear(None)
            self.close("has sent a message out of turn")
        except ChannelError as error:
            self.close(str(error))

    def close(self, fault: str = "has been let go") -> None:
        with self._closing:
            if self.fault:
                return
            self.fault = fault
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self.group:  # a wait that runs out is the only way to make gloo close its connection
            with contextlib.suppress(RuntimeError):
                nothing = torch.zeros(1, device="cpu")
                self.group.recv([nothing], self.other, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))
        self._lines.close()
        self._socket.close()
