"""A model on a device: token ids in, logits on the host out."""

from __future__ import annotations

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from threading import Event
from typing import NamedTuple

import numpy as np
import torch

from .. import device as devices
from ..device import phases
from ..kernels.backend import kernels_for
from ..kernels.matrices import DECODE_ROWS
from ..kernels.paths import PathRules
from ..modelfile import ModelFile
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.layers import Target
from ..models.lookup import Ids, Lookup, Packet
from ..models.memory import Mark, Memory, Span
from ..models.tensors import ModelTensors, find_tensors
from ..support import copying
from ..support.errors import ArgumentError, NumericalError, PromptTooLongError
from ..support.progress import progress
from .cache import CachedExperts
from .cards.cutting import Cutter
from .cards.holding import HeldExperts
from .cards.peer import WithPeer
from .cards.seating import Seating
from .drafting import Speculator, Take
from .drafting.drafters import Drafter, HeadDrafter, NgramDrafter
from .experts import AllResident, Placement
from .history import History
from .layout import lay_out
from .machine import Machine
from .needs import LOGIT_ROWS
from .options import LoadOptions
from .profile import Profiles, Tally
from .segments import LENGTHS, SegmentedChunks
from .step import Logits
from .timeline import Timeline
from .windows import Windows

_log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """Since the load."""

    expert_hits: int
    expert_misses: int
    file_bytes: int
    drafted: int
    accepted: int
    helper_bytes: int
    peer_rows: int


class Engine:
    """Holds one sequence, and checkpoints of earlier ones. It is not thread-safe."""

    def __init__(self, file: ModelFile, config: Config, options: LoadOptions) -> None:
        tensors = find_tensors(file, config)
        profiles = Profiles(config, tensors)
        self._ranking = profiles.read(options.expert_profile) if options.expert_profile else np.zeros(0, np.int64)
        self.device = device = devices.resolve(options.device)
        self._threads, self._routes, self._longest_chunk = options.threads, 0, 0
        self._drafted = self._accepted = 0
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        trace = options.switch("prefill_trace")
        self._timeline = Timeline(trace) if trace or options.switch("prefill_timing") else None
        rules = PathRules.given(options.prompt_path, options.gate_up_max)
        target, machine = Target(kernels_for(device), device, options.precision == "exact"), Machine.of(device)
        tensors, plan = lay_out(file, config, tensors, options, machine)
        self.plan, self.config, self._file = plan, plan.needs.config, file
        self._cutter = Cutter(plan.cuts_chunks)
        self.other_devices = [torch.device(card.machine.name) for card in plan.cards]
        self._head_file = tensors.head.file if tensors.head and tensors.head.file is not file else None

        with self._running(), contextlib.ExitStack() as failure:
            saved = options.save_expert_profile
            self._tally = Tally(profiles, saved, config, device) if saved else None
            seating = Seating.of(plan, self._ranking)
            cache = CachedExperts(target, plan, tensors, rules, options, seating) if plan.pools else None
            if cache:
                failure.callback(cache.close)
            devices.reserve(plan.weight_bytes + plan.cache_bytes + (0 if cache else plan.expert_bytes), device)
            self._experts: Placement
            with progress("Loading", self.config.blocks, self._shows_progress) as advance:
                if plan.peer:
                    own = cache or HeldExperts(target, plan.needs, tensors, seating.main, rules)
                    self._experts = WithPeer(target, plan, tensors, rules, options, own, seating.peer, self._cutter)
                    failure.callback(self._experts.close)
                else:
                    self._experts = cache or AllResident(target, tensors, config.top_k, rules, advance)
                memory = self._load_dense(target, tensors)
            self._get_ready(target, seating)
            self._speculator = Speculator(self._drafters(options.draft), plan.spec, options.draft == "auto")
            self._history = History(memory, device)  # its host memory comes once the compilers have gone
            failure.pop_all()

    def _load_dense(self, target: Target, tensors: ModelTensors) -> Memory:
        experts = [self._experts.routed(layer) for layer in range(self.config.blocks)]
        if self._tally:
            experts[: self.config.layers] = map(self._tally.around, range(self.config.layers), experts)
        frugal = self.plan.machine.on_gpu and bool(self.plan.pools) and not self.plan.maps_tables
        memory = Memory(self.plan.needs.footprint, self.plan.context, self.device)
        self._model = Decoder(target, self.config, tensors, experts, memory)
        for table in tensors.tables if self.plan.maps_tables else ():
            copying.touch(table.mapped.data)
        self._lookup = Lookup(self.config, tensors, frugal)
        self._windows = Windows(target, self.plan, tensors, self._model, memory, self._lookup)
        return memory

    def _drafters(self, draft: str | None) -> list[Drafter]:
        heads: list[Drafter] = [HeadDrafter(self._windows.guess)] if self._model.head else []
        return heads + [NgramDrafter()] * (draft in ("auto", "ngram") and self.plan.spec > 1)

    def _get_ready(self, target: Target, seating: Seating) -> None:
        """Compile, capture the graphs, and forget what their trial runs did to the cache."""
        config, plan, experts, show = self.config, self.plan, self._experts, self._shows_progress
        sizes = plan.prefill, config.experts, config.top_k
        experts.open(lambda: target.backend.prepare(self._rehearse, *sizes, self.device, show), show)
        lengths = [
            length
            for length in sorted({min(length, plan.prefill) for length in LENGTHS})
            if length > DECODE_ROWS
            and not self._timeline
            and not experts.waits_for_host(length)  # graphs hide the phases
        ]
        with experts.working():
            self._windows.capture(experts)
            experts.catch_up()  # the trial runs' copies end before the next capture begins
            self._short = SegmentedChunks(self._model, self._lookup, lengths, self.device)
            if lengths and self._short.padded(lengths[0]):
                experts.make_room(lengths[0], all_logits=False)
                self._short.verify()
        experts.fill(seating.opening, show)
        if self._tally:
            self._tally.clear()
        devices.release_pinned(self.device)  # what the weights went through

    def close(self) -> None:
        with devices.using(self.device):
            try:
                if self._tally:
                    self._tally.save(self._ranking)
            finally:
                self._experts.close()

    def counts(self) -> Counts:
        misses, file_bytes, *cards = self._experts.traffic()
        routes = self._routes + self._windows.guesses * self.config.top_k
        return Counts(routes - misses, misses, file_bytes, self._drafted, self._accepted, *cards)

    def _count(self, tokens: int) -> None:
        self._routes += tokens * self.config.layers * self.config.top_k

    def _rehearse(self, tokens: int) -> None:
        """The launches of a chunk and its logits."""
        if tokens == 1:
            self._windows.dry_run()
        packet, late = self._lookup.blank(tokens, self.device), self.config.indexer and tokens in (1, self.plan.prefill)
        for first in (0, self.plan.context - tokens) if late else (0,):  # attention turns sparse further on
            self._model.logits(self._model.hidden(packet, Span(packet.start, first, first + tokens))[:LOGIT_ROWS])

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
            self._file.check()
            if self._head_file:
                self._head_file.check()
            with self._running(), self._experts.working():
                yield
        except BaseException as error:
            if self.plan.borrowed_bytes:  # the buffers in those frames stand where slots must go again
                traceback.clear_frames(error.__traceback__)
            self._history.abandon(poisoned=isinstance(error, NumericalError))
            raise

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise ArgumentError("the prompt is empty; give at least one token")
        if tokens > self.plan.context:
            raise PromptTooLongError(tokens, self.plan.context)

    def _checked_ids(self, ids: Sequence[int]) -> Ids:
        self.check_length(len(ids))
        return np.array(ids, np.int32)

    def _fetch(self, first: int, end: int) -> Callable[[], Packet]:
        """Start looking up a chunk's rows. The result waits for them, and sends them to the device."""
        self._file.check()
        tokens = end - first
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

    def _chunks(
        self, end: int, stops: Sequence[int] = (), all_logits: bool = False
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Read the history's ids up to `end`, with checkpoints at `stops`. Yields each chunk's start and states."""
        history, plan = self._history, self.plan
        size = min(plan.prefill, DECODE_ROWS) if end - history.length <= plan.short_read else plan.prefill
        if (longest := min(end - history.length, size)) > self._longest_chunk:
            self._longest_chunk = longest
            devices.release_cached(self.device)  # or the buffers of ever longer prompts would pile up
        ahead = self._fetch(history.length, min(history.length + size, end))
        with progress("Reading the prompt", end - history.length, self._shows_progress) as advance:
            for first in range(history.length, end, size):
                last = min(first + size, end)
                self._experts.make_room(last - first, all_logits)
                packet = ahead()
                if last < end:
                    ahead = self._fetch(last, min(last + size, end))
                inside = [stop - first for stop in stops if first < stop < last]
                states = history.reserve(len(inside))
                marks = [Mark(at, packet.start + at, state) for at, state in zip(inside, states, strict=True)]
                span = Span(packet.start, first, last, marks)
                with self._timed(f"prefill of {last - first} tokens at {first}"):
                    hidden = self._read_chunk(packet, span)
                history.length = last
                self._count(last - first)
                for mark in marks:
                    history.add(first + mark.tokens, mark.kept, None)
                if last in stops:
                    history.keep(None, at_turn=False)
                yield first, hidden
                del hidden, packet, span, marks  # before the next chunk needs the room
                advance(last - first)

    def _timed(self, label: str) -> contextlib.AbstractContextManager[None]:
        if self._timeline is None:
            return contextlib.nullcontext()
        return phases.timed(label, self.device, self.other_devices, self._timeline.add)

    def _read_chunk(self, packet: Packet, span: Span) -> torch.Tensor:
        if self._short.padded(span.end - span.first):
            return self._short.hidden(span)
        with self._cutter.reading(packet, span) as pieces:
            return self._model.hidden(packet, span, pieces)

    def _last_state(self, end: int, stops: Sequence[int] = (), cancel: Event | None = None) -> torch.Tensor:
        """Of the last token that it read: `cancel` stops it after a chunk."""
        for _, hidden in self._chunks(end, stops):
            last = hidden[-1:].clone()
            del hidden
            if cancel and cancel.is_set():
                break
        return last

    def _logits(self, hidden: torch.Tensor) -> Logits:
        return self._checked(self._model.logits(hidden).cpu().numpy())

    def read(self, ids: Sequence[int]) -> Logits:
        """Start afresh with a prompt, and return the logits after its last token."""
        checked = self._checked_ids(ids)
        with self._writing():
            self._history.restart(checked)
            return self._logits(self._last_state(len(ids)))[0]

    def resume(self, ids: Sequence[int], turn: int, cancel: Event | None = None) -> tuple[Logits, int]:
        """As `read`, but from the longest start that is kept, and for later prompts that follow `ids` up to `turn`.

        Also returns how many tokens that saved. The last one never counts, since its logits are worked out anew.
        If `cancel` is set meanwhile, the logits may be an earlier token's. What was read is kept for a second try.
        """
        checked = self._checked_ids(ids)
        with self._writing():
            position, last, stops = self._history.rewind(checked, turn)
            if last is None:
                self._history.keep(last := self._last_state(len(ids), stops, cancel))
            return self._logits(last)[0], min(position, len(ids) - 1)

    def read_all(self, ids: Sequence[int], use: Callable[[int, Logits], None]) -> None:
        """As `read`, but hand every position's logits to `use`, some rows at a time with the first one's index."""
        checked = self._checked_ids(ids)
        with self._writing():
            self._history.restart(checked)
            for position, hidden in self._chunks(len(ids), all_logits=True):
                for first in range(0, len(hidden), LOGIT_ROWS):
                    use(position + first, self._logits(hidden[first : first + LOGIT_ROWS]))
                del hidden

    def all_logits(self, ids: Sequence[int]) -> torch.Tensor:
        self.check_length(len(ids))
        with devices.using(torch.device("cpu")):
            out = np.empty((len(ids), self.config.vocabulary), np.float32)
        self.read_all(ids, lambda first, logits: np.copyto(out[first : first + len(logits)], logits))
        return torch.from_numpy(out)

    def step(self, token: int) -> Logits:
        """Append one token. The result is overwritten by the next step."""
        rows: list[Logits] = []
        self.advance(token, 1, rows.append)
        return rows[0]

    def advance(self, token: int, room: int, take: Take) -> None:
        """Append a token, and the drafts after it that `take` draws too. It is asked for at most `room` tokens."""
        history, position = self._history, self._history.length
        self.check_length(position + 1)

        def verify(tokens: int) -> Callable[[int], Logits]:
            logits, totals = self._windows.verify(history.ids, position, tokens)

            def row(index: int) -> Logits:
                self._checked(totals[index])  # only now: a rejected draft's logits may be anything
                return logits[index]

            return row

        with self._writing():
            history.make_way(position, min(position + min(room, self.plan.spec), self.plan.context))
            history.ids[position] = token
            drafts, accepted = self._speculator.run(history.ids, position, room, verify, take)
            self._windows.accept(accepted)
            history.stepped(1 + accepted)
            self._count(1 + drafts)
            self._drafted, self._accepted = self._drafted + drafts, self._accepted + accepted

    def _checked(self, logits: Logits) -> Logits:
        if not np.isfinite(logits).all():
            raise NumericalError(
                f"{self._file.metadata.path} gave non-finite logits (NaN or infinity); "
                "if it does so with precision 'exact' too, the file is damaged: download it again"
            )
        return logits
