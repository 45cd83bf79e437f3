"""Accept connections, and serve one model at a time: prove the key, make an offer, load a share, and answer."""

from __future__ import annotations

import contextlib
import errno
import logging
import socket
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator

import torch

from ... import device as devices
from ...modelfile import ModelFile
from ...models import read_model
from ...options import LoadOptions
from ...support.errors import ArgumentError, StrataError, reason_for
from ...support.signals import deferred_interrupt
from ..experts.peer.channel import (
    GREETING_SECONDS,
    WORKER,
    Channel,
    ChannelError,
    ClosedError,
    Message,
    WrongKeyError,
    field,
)
from ..experts.peer.protocol import Terms, check_greeting, greeting, offer_of
from ..planner.worker_plan import measure_card
from .service import Service
from .share import load_share

_log = logging.getLogger(__name__)

_MOST_UNPROVED = 64  # connections; one more closes the oldest
_HANDOVER_SECONDS = 5.0  # for the last model's share to be freed


class _Warnings(logging.Handler):
    """Collects this thread's warnings, for the model's side to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages, self._thread = list[str](), threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    log, handler = logging.getLogger("strata_triton"), _Warnings()
    log.addHandler(handler)
    try:
        yield handler.messages
    finally:
        log.removeHandler(handler)


def _start(target: Callable[..., None], *arguments: object) -> None:
    with deferred_interrupt():
        threading.Thread(target=target, args=arguments, name="strata_triton-worker", daemon=True).start()


class WorkerServer:
    """It holds nothing between two models. Only one that `is_local`, which a model has started, shares memory."""

    def __init__(self, file: ModelFile, options: LoadOptions, key: str, is_local: bool = False) -> None:
        self._model, self._options, self._key, self._is_local = read_model(file), options, key, is_local
        if not self._model.moe_layers:
            raise ArgumentError(f"{file.paths[0]} has no experts, so a worker would have nothing to compute")
        self.device, self._greeting = devices.resolve(options.device), greeting(file)
        self._unproved, self._busy = deque[Channel](), threading.Lock()
        self._served: tuple[str, Channel] | None = None  # the model's side, by the name that it has made up

    def serve(self, listener: socket.socket) -> None:
        """Accept connections until an interrupt, or until the listener is shut down."""
        try:
            while True:
                try:
                    connection, (host, *_) = listener.accept()
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    time.sleep(0.1)  # it has no descriptor left, or that connection has failed
                    continue
                self._unproved.append(channel := Channel(connection, WORKER))
                with contextlib.suppress(IndexError):  # its thread may have taken it out meanwhile
                    if len(self._unproved) > _MOST_UNPROVED:
                        self._unproved.popleft().close()
                _start(self._meet, channel, host)
        finally:
            for channel in [*self._unproved.copy(), *(self._served or ())[1:]]:
                channel.close("has been stopped")
            if self._busy.acquire(timeout=_HANDOVER_SECONDS):  # a thread inside gloo would abort the exit
                self._busy.release()

    def _meet(self, channel: Channel, host: str) -> None:
        try:
            try:
                channel.prove(self._key)
            finally:
                with contextlib.suppress(ValueError):
                    self._unproved.remove(channel)
            hello = channel.hear(GREETING_SECONDS)
            check_greeting(hello, self._greeting)
            with self._turn(field(hello, "client", str), channel), devices.using(self.device):
                self._serve_model(channel, host)
        except Exception as error:
            cause = str(error) if isinstance(error, StrataError) else reason_for(error)
            fault = str(error) if isinstance(error, ChannelError) else f"has failed: {cause}"
            if isinstance(error, WrongKeyError):
                _log.warning("%s is refused, since it has another key", host)
            elif channel.is_proved and not (self._is_local or isinstance(error, ClosedError)):
                _log.warning("%s is told that this worker %s", host, fault)
            with contextlib.suppress(ChannelError):
                channel.say(error=fault)
        finally:
            channel.close()

    @contextlib.contextmanager
    def _turn(self, client: str, channel: Channel) -> Iterator[None]:
        """Take the worker for one model. After a partition, that may be back before its old connection has ended."""
        if (served := self._served) and served[0] == client:
            served[1].close()
        if not self._busy.acquire(timeout=_HANDOVER_SECONDS):
            raise ChannelError("is serving another model; close that, or start one more worker")
        try:
            self._served = client, channel
            yield
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the share
            raise
        finally:
            self._served = None
            try:
                devices.release_cached(self.device)
                devices.release_pinned(self.device)
            finally:
                self._busy.release()

    def _serve_model(self, channel: Channel, host: str) -> None:
        model = self._model
        model.file.check()
        if self.device.type == "cpu":
            from ...kernels.cpu import workers  # late, since a GPU needs no numba

            workers.use(self._options.threads)
        with _collected_warnings() as warnings, contextlib.ExitStack() as held:
            card = measure_card(self.device, self._options, with_ram=not self._is_local)
            channel.say(**offer_of(card))
            channel.join()
            while "invert" in (message := channel.hear(None)):
                channel.say(fault=self._invert(message))
            terms = Terms.read(message, len(model.moe_layers) * model.config.experts)
            names = [] if terms.sums else ["mailbox", "buffer"] if terms.prefill else ["mailbox"]
            shared = {name: self._shared_buffer(message, name) for name in names}
            _start(channel.watch)
            _log.info("loading %d experts for %s", len(terms.experts), host)
            share = held.enter_context(contextlib.closing(load_share(model, self.device, self._options, card, terms)))
            service = Service(share, terms, shared)
            channel.say(warnings=warnings)
            _log.info("serving %s", host)
            try:
                service.answer_all(channel)
            finally:
                _log.info("no longer serving %s", host)

    def _shared_buffer(self, message: Message, name: str) -> devices.SharedBuffer:
        if not self._is_local:
            raise ChannelError("shares no memory with a model that has not started it")
        return devices.SharedBuffer.opened(field(message, name, dict), self.device)

    def _invert(self, message: Message) -> str:
        """Invert some bytes of the main card's, as a test of direct copies. Return what has gone wrong."""
        try:
            buffer = self._shared_buffer(message, "buffer")
            theirs = buffer.bytes[: field(message, "invert", int)]
            theirs.copy_(~torch.empty_like(theirs).copy_(theirs))
            devices.synchronize(self.device)
        except RuntimeError as error:
            return reason_for(error)
        return ""
