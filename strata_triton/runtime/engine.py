"""A model on a device: token ids in, logits on the host out."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from .. import device as devices
from .. import phases, settings
from ..errors import ArgumentError, NumericalError
from ..kernels.backend import backend_for
from ..kernels.matrices import WINDOW
from ..kernels.paths import PathRules
from ..modelfile import ModelFile
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.layers import Target
from ..models.lookup import Ids, Lookup, Packet
from ..models.memory import Footprint, Mark, Memory, Span
from ..models.tensors import find_tensors
from ..progress import progress
from .experts import ResidentExperts
from .history import History
from .options import LoadOptions
from .plan import make_plan
from .segments import LENGTHS, SegmentedChunks
from .step import DecodeStep, Logits

_log = logging.getLogger(__name__)

_LOGIT_ROWS = 256  # computed at a time: a whole chunk's could take gigabytes


class Engine:
    """Holds one sequence, and checkpoints of earlier ones. It is not thread-safe."""

    def __init__(self, file: ModelFile, config: Config, options: LoadOptions) -> None:
        self.config = config
        tensors = find_tensors(file, config)
        self.device = device = devices.resolve(options.device)
        self._path, self._threads = file.metadata.path, options.threads
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        self._timing = settings.current().prefill_timing if options.prefill_timing is None else options.prefill_timing
        rules = PathRules.given(options.prompt_path, options.gate_up_max)
        target = Target(backend_for(device), device, options.precision == "exact")

        weight_bytes, on_gpu = sum(map(target.bytes_for, tensors.on_device)), device.type != "cpu"
        footprint = Footprint(config, target.exact, options.kv == "int8")
        self.plan = make_plan(footprint, options, weight_bytes, on_gpu, devices.largest_allocation(device))
        self.plan.check_fits(devices.free_bytes(device), str(device))

        with self._running(), progress("Loading", config.layers, self._shows_progress) as advance:
            devices.reserve(weight_bytes + self.plan.cache_bytes, device)
            experts = []
            for layer in tensors.layers:
                experts.append(ResidentExperts(target, layer, rules))
                advance(1)
            memory = Memory(footprint, self.plan.context, device)
            self._model, self._lookup = Decoder(target, config, tensors, experts, memory), Lookup(config, tensors)
            self._history = History(memory, device)
        with self._running():
            target.backend.prepare(
                self._rehearse, self.plan.prefill, config.experts, config.experts_used, device, self._shows_progress
            )
            self._step = DecodeStep(self._model, self._lookup, config.vocabulary, self.plan.context, device)
            lengths = [
                length
                for length in sorted({min(length, self.plan.prefill) for length in LENGTHS})
                if length > WINDOW and not any(layer.waits_for_host(length, config.experts_used) for layer in experts)
            ]
            # Graphs hide the phases from the timer.
            self._short = SegmentedChunks(self._model, self._lookup, [] if self._timing else lengths, device)
        self._longest_chunk = 0

    def _rehearse(self, tokens: int) -> None:
        """The launches of a chunk and its logits."""
        buffer = torch.empty(self._lookup.packet_bytes(tokens), dtype=torch.uint8, device=self.device)
        packet, late = self._lookup.view(buffer, tokens), self.config.indexer and tokens in (1, self.plan.prefill)
        for first in (0, self.plan.context - tokens) if late else (0,):  # attention turns sparse further on
            self._model.logits(self._model.hidden(packet, Span(packet.start, first, first + tokens))[:_LOGIT_ROWS])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self.device.type == "cpu":
            from ..kernels.cpu import workers

            workers.use(self._threads)
        with devices.using(self.device):
            yield

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._running():
                yield
        except BaseException as error:
            self._history.abandon(poisoned=isinstance(error, NumericalError))
            raise

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise ArgumentError("the prompt is empty; give at least one token")
        if tokens > self.plan.context:
            raise ArgumentError(
                f"the prompt has {tokens} tokens but the context holds {self.plan.context}; "
                "shorten it, or load the model with a larger context"
            )

    def _checked_ids(self, ids: Sequence[int]) -> Ids:
        self.check_length(len(ids))
        return np.array(ids, np.int32)

    def _fetch(self, first: int, end: int) -> Callable[[], Packet]:
        """Start looking up a chunk's rows. The result waits for them, and sends them to the device."""
        tokens = min(self.plan.prefill, end - first)
        padded = self._short.padded(tokens)
        buffer = devices.host_buffer((self._lookup.packet_bytes(padded or tokens),), torch.uint8, self.device)
        if padded:
            buffer.numpy().fill(0)
        host = self._lookup.view(buffer, padded or tokens)
        waiting = self._lookup.fill(host, self._history.ids[: first + tokens], first)

        def packet() -> Packet:
            for rows in waiting:
                rows.result()
            if padded:
                return self._lookup.view(self._short.buffer[: len(buffer)].copy_(buffer, non_blocking=True), padded)
            return self._lookup.view(buffer.to(self.device, non_blocking=True), tokens)

        return packet

    def _chunks(self, end: int, stops: Sequence[int] = ()) -> Iterator[tuple[int, torch.Tensor]]:
        """Read the history's ids up to `end`, with checkpoints at `stops`. Yields each chunk's start and states."""
        history, prefill = self._history, self.plan.prefill
        if (longest := min(end - history.length, prefill)) > self._longest_chunk:
            self._longest_chunk = longest
            devices.release_cached(self.device)  # or the buffers of ever longer prompts would pile up
        ahead = self._fetch(history.length, end)
        with progress("Reading the prompt", end - history.length, self._shows_progress) as advance:
            for first in range(history.length, end, prefill):
                packet, last = ahead(), min(first + prefill, end)
                if last < end:
                    ahead = self._fetch(last, end)
                inside = [stop - first for stop in stops if first < stop < last]
                states = history.reserve(len(inside))
                marks = [Mark(at, packet.start + at, state) for at, state in zip(inside, states, strict=True)]
                with phases.timed(f"prefill of {last - first} tokens at {first}", self.device, self._timing):
                    span, is_short = Span(packet.start, first, last, marks), self._short.padded(last - first)
                    hidden = self._short.hidden(span) if is_short else self._model.hidden(packet, span)
                history.length = last
                for mark in marks:
                    history.add(first + mark.tokens, mark.kept, None)
                if last in stops:
                    history.keep(None, at_turn=False)
                yield first, hidden
                del hidden
                advance(last - first)

    def _last_state(self, end: int, stops: Sequence[int] = ()) -> torch.Tensor:
        for _, hidden in self._chunks(end, stops):
            last = hidden[-1:].clone()
            del hidden  # before the next chunk needs the room
        return last

    def _logits(self, hidden: torch.Tensor) -> Logits:
        return self._checked(self._model.logits(hidden).cpu().numpy())

    def read(self, ids: Sequence[int]) -> Logits:
        """Start afresh with a prompt, and return the logits after its last token."""
        checked = self._checked_ids(ids)
        with self._writing():
            self._history.restart(checked)
            return self._logits(self._last_state(len(ids)))[0]

    def resume(self, ids: Sequence[int], turn: int) -> tuple[Logits, int]:
        """As `read`, but from the longest start that is kept, and for later prompts that follow `ids` up to `turn`.

        Also returns how many tokens that saved. The last one never counts, since its logits are worked out anew.
        """
        checked = self._checked_ids(ids)
        with self._writing():
            position, last, stops = self._history.rewind(checked, turn)
            if last is None:
                self._history.keep(last := self._last_state(len(ids), stops))
            return self._logits(last)[0], min(position, len(ids) - 1)

    def read_all(self, ids: Sequence[int], use: Callable[[int, Logits], None]) -> None:
        """As `read`, but hand every position's logits to `use`, some rows at a time with the first one's index."""
        checked = self._checked_ids(ids)
        with self._writing():
            self._history.restart(checked)
            for position, hidden in self._chunks(len(ids)):
                for first in range(0, len(hidden), _LOGIT_ROWS):
                    use(position + first, self._logits(hidden[first : first + _LOGIT_ROWS]))

    def all_logits(self, ids: Sequence[int]) -> torch.Tensor:
        self.check_length(len(ids))
        with devices.using(torch.device("cpu")):
            out = np.empty((len(ids), self.config.vocabulary), np.float32)
        self.read_all(ids, lambda first, logits: np.copyto(out[first : first + len(logits)], logits))
        return torch.from_numpy(out)

    def step(self, token: int) -> Logits:
        """Append one token. The result is overwritten by the next step."""
        history, position = self._history, self._history.length
        self.check_length(position + 1)
        with self._writing():
            history.make_way(position, position + 1)
            history.ids[position] = token
            logits, total = self._step(history.ids, position)
            self._checked(total)
            history.stepped()
        return logits

    def _checked(self, logits: Logits) -> Logits:
        if not np.isfinite(logits).all():
            raise NumericalError(
                f"{self._path} gave non-finite logits (NaN or infinity); "
                "if it does so with precision 'exact' too, the file is damaged: download it again"
            )
        return logits
