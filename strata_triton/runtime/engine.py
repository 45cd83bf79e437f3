"""The step loop: schedule a batch, run it, and update its sequences."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import time
import traceback
from collections.abc import Callable

from .. import device as devices
from ..models.base import CausalLM
from ..models.inputs import Tokens
from ..options import LoadOptions
from ..support import copying
from ..support.errors import ArgumentError, PromptTooLongError
from ..support.progress import progress
from .counters import Counters
from .drafters import Drafter, MtpDrafter, NgramDrafter
from .prefix_cache import PrefixCache
from .prefix_folder import PrefixFolder, identity_of
from .runner import Output, Runner
from .scheduler import Batch, CancelledError, DecodeBatch, PrefillBatch, Scheduler
from .sequence import Logits, Sequence
from .speculative import Speculator

_log = logging.getLogger(__name__)

_WORTH_A_THREAD = 150e-6  # seconds that one sequence takes to draw
_DRAWING_THREADS = 8

Drawn = list[int | None] | Exception  # a sequence's tokens of one step, of which a last None has ended it


def _call_all(draws: list[Callable[[], Drawn]]) -> list[Drawn]:
    """Return each call's result. If the first is slow, threads make the others: NumPy frees the interpreter lock."""
    began = time.perf_counter()
    results, rest = [draws[0]()], draws[1:]
    if len(rest) < 2 or time.perf_counter() - began < _WORTH_A_THREAD:
        return results + [draw() for draw in rest]
    size = -(-len(rest) // _DRAWING_THREADS)
    parts = [(draw() for draw in rest[first : first + size]) for first in range(0, len(rest), size)]
    tasks = [copying.start(list[Drawn], part) for part in parts]
    try:
        return results + [result for task in tasks for result in task.result()]
    finally:
        concurrent.futures.wait(tasks)  # after an interrupt too, since they change their sequences


class Engine:
    """A loaded model, and the sequences that it serves. One thread at a time may call `step`."""

    def __init__(self, model: CausalLM, options: LoadOptions, learns: bool = True) -> None:
        """Unless it `learns`, the engine neither reads nor writes the profile in the user's cache."""
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        self.runner = runner = Runner(model, options, self._shows_progress, learns)
        self.plan, self.device = runner.plan, runner.backend.device
        with contextlib.ExitStack() as on_failure, runner.on_device():
            on_failure.callback(runner.experts.close)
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
        drafters: list[Drafter] = [MtpDrafter(runner.draft_step)] if runner.draft_step else []
        if options.draft in ("auto", "ngram") and self.plan.spec > 1:
            drafters.append(NgramDrafter())
        self.speculator = Speculator(drafters, self.plan.spec, self.plan.step_sizes, adaptive=options.draft == "auto")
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
        """Run a decode step, a prefill chunk or a group of them. An error ends only the sequence that it belongs to."""
        began, before, batch = time.perf_counter(), self.counters(), None
        try:
            with self.runner.on_device():
                # The callers of those that have ended should not wait for another's batch.
                if self._remove_ended() or (batch := self.scheduler.schedule()) is None:
                    return
                with self.runner.working(batch):
                    if isinstance(batch, PrefillBatch):
                        self._show_progress(batch)
                        self._finish_chunk(batch, self.runner.run(batch), began)
                    else:
                        for proposal, count in self.speculator.propose(batch):
                            proposal.write(count)
                        launched = time.perf_counter()
                        self._verify(batch, self.runner.run(batch), began, launched)
                self._report(batch, self.runner.counters - before, time.perf_counter() - began)
        except BaseException as error:
            with self.runner.on_device():
                self._recover(batch.sequences if batch else self.admission.running, error)
            if not isinstance(error, Exception):
                raise

    def _remove_ended(self) -> bool:
        """Remove the sequences that were cancelled or dropped, and return whether there were any."""
        ended = [sequence for sequence in self.admission.sequences() if sequence.stop_if_cancelled()]
        for sequence in ended:
            self._end_progress(sequence)
            sequence.on_step_end(0.0)
            self.admission.remove(sequence)
        return bool(ended)

    def _verify(self, batch: DecodeBatch, output: Output, began: float, launched: float) -> None:
        """Draw each sequence's tokens from a decode step's logits, and keep the drafts that they confirm."""
        for sequence in batch.sequences:
            sequence.on_device_busy()
        edges = list(itertools.accumulate([run.end - run.start for run in batch.runs], initial=0))
        logits, seconds = next(output.logits), time.perf_counter() - launched
        draws: list[Callable[[], Drawn]] = [
            functools.partial(self._draw, sequence, run, logits[first:end])
            for sequence, run, first, end in zip(batch.sequences, batch.runs, edges, edges[1:], strict=False)
        ]
        results = _call_all(draws)
        drawn = [[] if isinstance(result, Exception) else result for result in results]
        self.speculator.update(batch, drawn, seconds)
        for sequence, tokens, first, end in zip(batch.sequences, drawn, edges, edges[1:], strict=False):
            if drafts := end - first - 1:
                accepted = max(len(tokens) - 1, 0)
                self.runner.kv_cache.accept_drafts(sequence.memory.state, first, accepted)
                for counters in (self.runner.counters, sequence.counters):
                    counters.drafted, counters.accepted = counters.drafted + drafts, counters.accepted + accepted
        self.scheduler.after_step(batch, list(map(len, drawn)), time.perf_counter() - began)
        for sequence, result in zip(batch.sequences, results, strict=True):
            if isinstance(result, Exception):
                self.admission.fail(sequence, result)

    def _draw(self, sequence: Sequence, run: Tokens, rows: Logits) -> Drawn:
        """Draw a token from each of a sequence's rows, for as long as the token drawn is the next row's draft.

        Every token comes from the model's own logits, in order, so drafts change neither its odds nor a seed's reply.
        """
        try:
            drawn = [sequence.draw(self.runner.checked(rows[0]))]
            while len(drawn) < len(rows) and drawn[-1] == run.ids[run.start + len(drawn)]:
                drawn.append(sequence.draw(self.runner.checked(rows[len(drawn)])))
        except Exception as error:
            return error
        return drawn

    def _finish_chunk(self, batch: PrefillBatch, output: Output, began: float) -> None:
        """Keep a prefill chunk's checkpoints, and draw the first token if it was the last chunk."""
        sequence, position = batch.sequence, batch.tokens.start
        for logits in output.logits:
            if sequence.on_prompt_logits:
                sequence.on_prompt_logits(position, logits)
                position += len(logits)
        if batch.holds_up_others:  # its time decides the next one's length
            devices.synchronize(self.device)
        self.scheduler.after_chunk(batch, output.last_hidden, time.perf_counter() - began)
        if sequence is self._progress_of:
            self._advance_progress(batch.tokens.end - batch.tokens.start)
        if batch.next_end is not None:
            return
        self._end_progress(sequence)
        if not sequence.stop_if_cancelled():
            sequence.draw(logits[-1])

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
            sequence.on_step_end(seconds)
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
                for sequence in self.admission.sequences():
                    self.admission.remove(sequence, keep=sequence.is_dropped)
        finally:
            self.scheduler.prefix_cache.close()
            self.runner.close()
