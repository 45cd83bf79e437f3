"""The step loop: schedule a batch, run it, and update its sequences."""

from __future__ import annotations

import contextlib
import logging
import time
import traceback
from dataclasses import dataclass, field

from .. import device as devices
from ..kernels import startup
from ..models.base import CausalLM
from ..models.inputs import Tokens
from ..options import LoadOptions
from ..support.errors import ArgumentError, NumericalError, PromptTooLongError
from ..support.progress import progress
from .counters import Counters, Throughput
from .drafters import NgramDrafter
from .prefix_cache import PrefixCache
from .prefix_folder import PrefixFolder, identity_of
from .runner import Output, Runner
from .scheduler import Batch, CancelledError, DecodeBatch, PrefillBatch, Scheduler
from .sequence import Row, Sequence
from .speculative import Round, Speculator

_log = logging.getLogger(__name__)


@dataclass
class _Step:
    """A decode step, from its launch until its sequences have been told of it."""

    batch: DecodeBatch
    output: Output
    proposed: Round
    began: float  # when the host started on it, by the engine's clock
    before: Counters

    # The rest is known once its tokens have arrived.
    after: Counters = field(default_factory=Counters)
    drawn: list[list[int | None]] = field(default_factory=list)  # by sequence; a last None has ended it
    arrived: float = 0.0
    seconds: float = 0.0  # without any time for which the device has waited for a caller
    miss_seconds: float = 0.0
    may_run_ahead: bool = False  # the next step may be launched before this one is reported


def _draw(sequence: Sequence, run: Tokens, rows: list[Row | Exception]) -> list[int | None] | Exception:
    """Take a token from each of a sequence's rows, for as long as the token drawn is the next row's draft.

    Every token comes from the model's own logits, so drafts change neither its odds nor a seed's reply.
    """
    drawn: list[int | None] = []
    try:
        for position, row in enumerate(rows, run.start + 1):
            if isinstance(row, Exception):
                return row
            drawn.append(token := sequence.draw(row))
            if position == run.end or token != run.ids.item(position) or sequence.has_new_rules:
                break
    except Exception as error:
        return error
    return drawn


class Engine:
    """A loaded model, and the sequences that it serves. One thread at a time may call `step`."""

    def __init__(self, model: CausalLM, options: LoadOptions, learns: bool = True) -> None:
        """Unless it `learns`, the engine neither reads nor writes the profile in the user's cache."""
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        self.runner = runner = Runner(model, options, self._shows_progress, learns)
        self.plan, self.device = runner.plan, runner.backend.device
        with contextlib.ExitStack() as on_failure, runner.on_device():
            on_failure.callback(runner.release)
            folder, layout = None, self.plan.needs.layout
            if options.prefix_cache_dir:
                identity = identity_of(runner.files, options, layout)
                folder = PrefixFolder(options.prefix_cache_dir, identity, layout, self.device)
                folder.read_ahead(self.plan.prefix_cache)
            prefix_cache = PrefixCache(runner.kv_cache, self.plan, folder)  # now, so that its threads work meanwhile
            on_failure.callback(prefix_cache.close)
            runner.warm_up()
            on_failure.pop_all()
        self.scheduler = Scheduler(self.plan, prefix_cache)
        self.admission = self.scheduler.admission
        drafters = [NgramDrafter()] if options.draft in ("auto", "ngram") and self.plan.spec > 1 else []
        self.speculator = Speculator(drafters, runner.chain, self.plan, adaptive=options.draft == "auto")
        self.drafters = ("mtp",) * bool(runner.chain) + ("ngram",) * len(drafters)
        self.throughput = Throughput()
        self._compile_clock = startup.compile_clock(self.device)
        self._running: _Step | None = None  # it has been launched, and not waited for
        self._progress = contextlib.ExitStack()  # it holds a progress bar from a prompt's first chunk to its last
        self._progress_of: Sequence | None = None

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise ArgumentError("the prompt is empty; give at least one token")
        if tokens > self.plan.context:
            raise PromptTooLongError(tokens, self.plan.context)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence until it finishes or is dropped. Any thread may call this."""
        self.admission.arrivals.append(sequence)

    def step(self) -> None:
        """Run a decode step, a prefill chunk or a group of them. An error ends only the sequence that it belongs to.

        Where it can, it launches the next decode step before it reports one. The next call then finishes that.
        """
        began, before, ended = self._clock(), self.counters(), None
        batch: Batch | None = self._running.batch if self._running else None
        try:
            with self.runner.on_device():
                # The callers of those that have ended should not wait for another's batch.
                if batch is None and (self._remove_ended() or (batch := self.scheduler.schedule()) is None):
                    return
                self.runner.check_files()
                if isinstance(batch, PrefillBatch):
                    with self.runner.working(batch):
                        self._show_progress(batch)
                        self._finish_chunk(batch, self.runner.run(batch), began)
                    seconds = self._clock() - began
                    self.throughput.prompt_tokens += batch.tokens.end - batch.tokens.start
                    self.throughput.prompt_seconds += seconds
                    self._report(batch, self.runner.counters - before, seconds)
                    return
                # The device is idle from a step's end to the next one's launch, so all else comes after that.
                while isinstance(batch, DecodeBatch):
                    if self._running is None:
                        self.runner.experts.begin_work()
                        for link in self.speculator.propose(batch):
                            link()
                        self._running = _Step(batch, self.runner.run(batch), self.speculator.round, began, before)
                        self.speculator.prepare(batch, self.runner.sampler.drawn, self._running.output.is_queued)
                    if ended:
                        break
                    ended, batch = self._finish_step(self._running), None
                    if ended.may_run_ahead:
                        began, before = ended.arrived, ended.after
                        batch = self.scheduler.schedule(decode_only=True)
                unreported, ended = ended, None
                self._report_step(unreported)
        except BaseException as error:
            with self.runner.on_device():
                self._running = None
                try:
                    self._report_step(ended)  # its tokens are sound
                finally:
                    self._recover(batch.sequences if batch else self.admission.running, error)
            if not isinstance(error, Exception):
                raise

    def _clock(self) -> float:
        """Return the time by a clock that stands still while kernels compile."""
        return time.perf_counter() - self._compile_clock()

    def _remove_ended(self) -> bool:
        """Remove the sequences that were cancelled or dropped, and return whether there were any."""
        ended = [sequence for sequence in self.admission.sequences() if sequence.stop_if_cancelled()]
        for sequence in ended:
            self._end_progress(sequence)
            sequence.on_step_end(0.0)
            self.admission.remove(sequence)
        return bool(ended)

    def _finish_step(self, step: _Step) -> _Step:
        """Wait for a step's tokens, keep the drafts that they confirm, and do only what the next step depends on."""
        batch, admission, timed = step.batch, self.admission, step.output.step
        assert timed
        for sequence in batch.sequences:
            sequence.on_device_busy()
        may_run_ahead = step.output.is_queued and all(sequence.sampler for sequence in batch.sequences)
        may_run_ahead &= not any(sequence.is_ending for sequence in admission.waiting)

        rows, first, failures = step.output.rows(), 0, []
        step.arrived, step.miss_seconds = self._clock(), timed.miss_seconds
        finished = timed.stopwatch.began + timed.seconds - self._compile_clock()  # by the engine's clock too
        step.seconds = finished - step.began
        for sequence, run in zip(batch.sequences, batch.runs, strict=True):
            end = first + run.end - run.start
            drawn = _draw(sequence, run, rows[first:end]) if sequence.table else []  # it may have failed meanwhile
            if isinstance(drawn, Exception):
                failures.append((sequence, drawn))
                drawn = []
            elif len(drawn) > 1:
                self.runner.kv_cache.accept_drafts(sequence.memory.state, first, len(drawn) - 1)
            if sequence.has_new_rules and self.runner.chain:  # the device may have gone on from a later draft
                self.runner.chain.forget_start()
            step.drawn.append(drawn)
            first = end
        self.scheduler.after_step(batch, list(map(len, step.drawn)), step.seconds)
        for sequence, error in failures:
            admission.fail(sequence, error)
        self.runner.experts.end_work()
        self._running, step.after = None, self.counters()
        if may_run_ahead and not (failures or admission.arrivals):
            step.may_run_ahead = not any(sequence.is_ending for sequence in admission.running)
        return step

    def _report_step(self, step: _Step | None) -> None:
        if step is None:
            return
        self.speculator.update(step.batch, step.proposed, step.drawn, step.seconds, step.miss_seconds)
        for sequence, run, tokens in zip(step.batch.sequences, step.batch.runs, step.drawn, strict=True):
            for counters in (self.runner.counters, sequence.counters):
                counters.drafted += run.end - run.start - 1
                counters.accepted += max(len(tokens) - 1, 0)
        self.throughput.decode_tokens += sum(map(len, step.drawn))
        self.throughput.decode_seconds += step.seconds
        self._report(step.batch, step.after - step.before, step.seconds)

    def _finish_chunk(self, batch: PrefillBatch, output: Output, began: float) -> None:
        """Keep a prefill chunk's checkpoints, and draw the first token if it was the last chunk."""
        sequence, position, rows = batch.sequence, batch.tokens.start, output.rows()
        for logits in output.logits:
            rows = rows if sequence.sampler else [logits[-1].cpu().numpy()]
            if sequence.on_prompt_logits:
                sequence.on_prompt_logits(position, logits)
                position += len(logits)
            del logits  # the plan has room for one such tensor
        if rows and isinstance(rows[0], NumericalError):  # so that no checkpoint is kept
            raise NumericalError(*rows[0].args)
        if batch.holds_up_others:  # its time decides the next one's length
            devices.synchronize(self.device)
        self.scheduler.after_chunk(batch, output.last_hidden, self._clock() - began)
        if sequence is self._progress_of:
            self._advance_progress(batch.tokens.end - batch.tokens.start)
        if batch.next_end is not None:
            return
        self._end_progress(sequence)
        if sequence.stop_if_cancelled():
            return
        if isinstance(rows[0], Exception):
            self.admission.fail(sequence, rows[0])
        else:
            sequence.draw(rows[0])

    def _show_progress(self, batch: PrefillBatch) -> None:
        if self._progress_of is None:
            tokens, self._progress_of = len(batch.sequence.ids) - batch.tokens.start, batch.sequence
            bar = progress("Reading the prompt", tokens, self._shows_progress)
            self._advance_progress = self._progress.enter_context(bar)

    def _end_progress(self, sequence: Sequence) -> None:
        if sequence is self._progress_of:
            self._progress_of = None
            self._progress.close()

    def _recover(self, affected: list[Sequence], error: BaseException) -> None:
        """Keep the engine usable whatever a step has raised. The recurrent states of some may be half written."""
        if self.plan.borrowed_bytes:  # the buffers in those frames stand where the cache's slots must go again
            traceback.clear_frames(error.__traceback__)
        self.scheduler.interrupt()
        sequences = [sequence for sequence in affected if sequence.table]
        if not sequences and isinstance(error, Exception):  # none could be told, and the next step may fail alike
            sequences = self.admission.sequences()[:1]
        for sequence in sequences:
            self._end_progress(sequence)
            if isinstance(error, CancelledError):  # it has written only later rows, so the earlier ones stay
                sequence.on_step_end(0.0)
                self.admission.remove(sequence, keep=not self.plan.needs.layout.state_bytes)
            elif isinstance(error, Exception) and (len(sequences) == 1 or sequence.runs_alone):
                self.admission.fail(sequence, error)
            else:  # each goes on from its last checkpoint, and the one at fault then fails alone
                self.admission.restart(sequence)
                sequence.runs_alone = isinstance(error, Exception)

    def _report(self, batch: Batch, counts: Counters, seconds: float) -> None:
        """Tell a batch's sequences how it went. They share its counts by their rows, since the device keeps one sum."""
        counts.drafted = counts.accepted = 0  # each has counted its own
        rows = [1] if isinstance(batch, PrefillBatch) else [run.end - run.start for run in batch.runs]
        for sequence, part in zip(batch.sequences, counts.divided(rows), strict=True):
            sequence.counters += part
            try:
                sequence.on_step_end(seconds)
            except Exception as error:  # in its parser or its listener
                self.admission.fail(sequence, error)
        for sequence in batch.sequences:
            if sequence.is_finished:
                self.admission.remove(sequence)

    def counters(self) -> Counters:
        """Return the counts since the load."""
        return Counters(*vars(self.runner.counters).values())

    def close(self) -> None:
        """Fail the sequences that have not ended, and finish writing the conversations."""
        self._progress.close()
        try:
            with self.runner.on_device():
                if self._running:  # until then, its sequences' states are ahead of their lengths
                    self._finish_step(self._running)
                for sequence in self.admission.sequences():
                    self.admission.remove(sequence, keep=sequence.is_dropped)
        finally:
            self.scheduler.prefix_cache.close()
            self.runner.close()
