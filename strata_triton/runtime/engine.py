"""The step loop: schedule a batch, run it, and update its sequence."""

from __future__ import annotations

import contextlib
import logging
import time
import traceback
from collections.abc import Iterator

from ..models.base import CausalLM
from ..models.batch import Mode
from ..options import LoadOptions
from ..support.errors import ArgumentError, NumericalError, PromptTooLongError
from ..support.progress import progress
from .counters import Counters
from .drafters import Drafter, MtpDrafter, NgramDrafter
from .prefix_cache import PrefixCache
from .runner import Output, Runner
from .scheduler import Batch, CancelledError, Scheduler, Sequence
from .speculative import Speculator

_log = logging.getLogger(__name__)


class Engine:
    """A loaded model, and the sequences that wait for it. One thread at a time may call `step`."""

    def __init__(self, model: CausalLM, options: LoadOptions, learns: bool = True) -> None:
        """Unless it `learns`, the engine neither reads nor writes the profile in the user's cache."""
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        self.runner = runner = Runner(model, options, self._shows_progress, learns)
        self.plan, self.device = runner.plan, runner.backend.device
        with contextlib.ExitStack() as on_failure, runner.on_device():
            on_failure.callback(runner.experts.close)
            runner.warm_up()
            # The prefix cache pins its host memory only now, once the compilers have gone.
            self.scheduler = Scheduler(self.plan, PrefixCache(runner.kv_cache))
            on_failure.pop_all()
        drafters: list[Drafter] = [MtpDrafter(runner.draft_step)] if runner.draft_step else []
        if options.draft in ("auto", "ngram") and self.plan.spec > 1:
            drafters.append(NgramDrafter())
        self.speculator = Speculator(drafters, self.plan.spec, adaptive=options.draft == "auto")
        self._charged: tuple[Sequence, Counters] | None = None  # the last sequence to run, and the counts before it
        self._progress = contextlib.ExitStack()  # it holds a progress bar from a prompt's first chunk to its last

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise ArgumentError("the prompt is empty; give at least one token")
        if tokens > self.plan.context:
            raise PromptTooLongError(tokens, self.plan.context)

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence until it finishes or is removed. Any thread may call this."""
        self.scheduler.queue.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of the queue. It may be added again, and then goes on."""
        self.scheduler.remove(sequence)

    def step(self) -> None:
        """Run a decode step, a prefill chunk or a group of them. An error ends only the sequence that it belongs to."""
        if (sequence := self.scheduler.next_sequence()) is None:
            return
        with self._stepping(sequence):
            if sequence.is_finished:
                return
            self._turn_to(sequence)
            batch = self.scheduler.schedule(sequence)
            with self.runner.working(batch):
                if batch.mode is Mode.DECODE:
                    for proposal, count in self.speculator.propose(batch.ids, batch.start, sequence.room):
                        proposal.write(count)
                    batch, began = batch._replace(end=batch.end + self.speculator.drafts), time.perf_counter()
                    self._verify(batch, self.runner.run(batch), began)
                else:
                    self._show_progress(batch)
                    self._finish_chunk(batch, self.runner.run(batch))

    def _verify(self, batch: Batch, output: Output, began: float) -> None:
        """Draw a token from each row of a decode step, for as long as the token drawn is the next row's draft.

        Every token comes from the model's own logits, in order, so drafts change neither its odds nor a seed's reply.
        """
        batch.sequence.on_device_busy()
        logits, seconds = next(output.logits), time.perf_counter() - began
        drafts, drawn = batch.ids[batch.start + 1 : batch.end].tolist(), [batch.sequence.draw(logits[0])]
        while len(drawn) <= len(drafts) and drawn[-1] == drafts[len(drawn) - 1]:
            drawn.append(batch.sequence.draw(next(output.logits)[0]))
        self.speculator.update(drawn, seconds)
        self.runner.kv_cache.accept_drafts(len(drawn) - 1)
        self.scheduler.prefix_cache.extend(len(drawn))
        self.runner.counters.drafted += len(drafts)
        self.runner.counters.accepted += len(drawn) - 1

    def _finish_chunk(self, batch: Batch, output: Output) -> None:
        """Keep a prefill chunk's checkpoints, and draw the first token if it was the last chunk."""
        sequence, position = batch.sequence, batch.start
        self.scheduler.finish_chunk(batch, output.last_hidden)
        for logits in output.logits:
            if sequence.on_prompt_logits:
                sequence.on_prompt_logits(position, logits)
                position += len(logits)
        self._advance_progress(batch.end - batch.start)
        if batch.next_end is not None:
            return
        self._progress.close()
        if not sequence.stop_if_cancelled():
            sequence.draw(logits[-1])

    def _show_progress(self, batch: Batch) -> None:
        if batch.is_first:
            bar = progress("Reading the prompt", len(batch.sequence.ids) - batch.start, self._shows_progress)
            self._advance_progress = self._progress.enter_context(bar)

    @contextlib.contextmanager
    def _stepping(self, sequence: Sequence) -> Iterator[None]:
        """Tell a sequence how its step went, and keep the engine usable whatever was raised."""
        began = time.perf_counter()
        try:
            with self.runner.on_device():
                yield
                if sequence.is_finished:
                    self.remove(sequence)
                    if self._charged and self._charged[0] is sequence:
                        self._turn_to(None)
            sequence.on_step_end(time.perf_counter() - began)
        except BaseException as error:
            self._progress.close()
            if self.plan.borrowed_bytes:  # the buffers in those frames stand where the cache's slots must go again
                traceback.clear_frames(error.__traceback__)
            self.scheduler.abandon(isinstance(error, NumericalError), cancelled=isinstance(error, CancelledError))
            if not isinstance(error, Exception):
                raise
            self.remove(sequence)
            if isinstance(error, CancelledError):
                self._turn_to(None)
                sequence.on_step_end(time.perf_counter() - began)
            else:
                sequence.fail(error)

    def _turn_to(self, sequence: Sequence | None) -> None:
        """Settle the last sequence's counters. Reading them waits for the device, so that is not done at each step."""
        if self._charged and self._charged[0] is sequence:
            return
        self._progress.close()
        now = self.counters()
        if self._charged:
            self._charged[0].counters += now - self._charged[1]
        self._charged = (sequence, now) if sequence else None
        if sequence:
            sequence.on_start()

    def counters(self) -> Counters:
        """Return the counts since the load."""
        return self.runner.counters + Counters(expert_misses=self.runner.experts.decode_misses())

    def close(self) -> None:
        self._progress.close()
        self.runner.close()
