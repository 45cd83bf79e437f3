"""The model runner: it loads a model onto its device, warms it up, and runs the scheduler's batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .. import device as devices
from ..device import phases
from ..kernels import startup
from ..kernels.backend import kernels_for
from ..kernels.matrices import DECODE_ROWS, STEP_ROWS
from ..kernels.paths import PathRules
from ..models.base import CausalLM
from ..models.batch import ForwardBatch, Mode, Snapshot
from ..models.inputs import InputReader, Tokens
from ..models.layers.base import Backend
from ..options import LoadOptions
from ..support import copying
from ..support.errors import NumericalError
from .batch_sampler import BatchSampler
from .chunk_inputs import ChunkInputs
from .decode_step import DecodeStep, SavedState, StepBuffers, decode
from .draft_chain import DraftChain
from .experts.manager import ExpertManager
from .experts.peer.workers import Workers
from .experts.profile import ExpertProfiles
from .kv_cache import KVCache, cache_specs
from .micro_batches import StepSplitter, cut
from .planner.layout import lay_out
from .planner.machine import Machine
from .planner.needs import LOGIT_ROWS
from .prefill import prefill, prefill_group
from .prefill_graphs import LENGTHS, PrefillGraphs
from .scheduler import Batch, CancelledError, DecodeBatch, PrefillBatch
from .sequence import Row
from .timeline import Timeline


class Output(NamedTuple):
    """The result of a batch that has been queued on the device."""

    rows: Callable[[], list[Row | Exception]]  # it waits: for each row of a step, or for a prompt's last token
    logits: Iterator[torch.Tensor] = iter(())  # of a prompt, a few rows at a time
    last_hidden: torch.Tensor | None = None  # of a prompt's last token, on the host
    step: DecodeStep | None = None

    @property
    def is_queued(self) -> bool:
        """Whether it is a step that was launched as one graph, so that the host is free while it runs."""
        return self.step is not None and self.step.graph.pieces == 1


def _keep_logits(model: CausalLM, out: torch.Tensor, hidden: torch.Tensor, batch: ForwardBatch) -> None:
    """End a decode step. The graphs share their memory, so its logits must leave that."""
    out[: len(hidden)] = model.head(hidden, batch.chunk)


def _raise_if_cancelled(batch: PrefillBatch) -> None:
    if batch.sequence.stop_if_cancelled():
        raise CancelledError


def _borrow(experts: ExpertManager, size: int) -> None:
    experts.lend_to_kv_cache(experts.plan.kv_loan_for(size))


class Runner:
    """The constructor plans, and loads the weights. `warm_up` must follow it."""

    def __init__(self, model: CausalLM, options: LoadOptions, show_progress: bool, learns: bool = False) -> None:
        profiles, self._threads, self._show = ExpertProfiles(model, options, learns), options.threads, show_progress
        device, is_timed = devices.resolve(options.device), options.prefill_trace or options.prefill_timing
        self.timeline = Timeline(options.prefill_trace) if is_timed else None
        rules = PathRules(options.prompt_path, options.gate_up_max)
        self.backend = Backend(kernels_for(device), device, options.precision == "exact", rules)
        self._longest_chunk, self._workers = 0, Workers(model, options, device.type)

        with self.on_device(), contextlib.ExitStack() as on_failure:
            on_failure.callback(self._workers.close)
            self.model, self.plan = model, plan = lay_out(model, options, Machine.of(device), self._workers.offers)
            self._workers.keep_only([peer.number for peer in plan.peers])
            self.other_devices = [torch.device(card.machine.name) for card in plan.helpers]
            self.files = list({id(part.file): part.file for part in (model, model.draft_head) if part}.values())
            layers = model.moe_layers
            self.experts = ExpertManager(self.backend, plan, layers, options, profiles, self._workers, show_progress)
            on_failure.callback(self.experts.close)
            model.load_all(self.backend, plan.context)
            layout, borrow = plan.needs.layout, functools.partial(_borrow, self.experts)
            self.kv_cache = KVCache(cache_specs(model, options), layout, plan.most_drafts, self.backend, borrow)
            self.kv_cache.grow(plan.least_pages, 1)
            self._not_finite = (
                f"{model.file.metadata.path} gave non-finite logits (NaN or infinity); "
                "if it does so with precision 'exact' too, the file is damaged: download it again"
            )
            self.sampler = BatchSampler(self.backend, plan.step_rows, plan.needs.config.vocabulary, self._not_finite)
            frugal = plan.machine.on_gpu and bool(plan.pools) and not plan.maps_tables
            self.chain = None
            if head := model.draft_head:
                reader = InputReader(head, frugal, layout.page, plan.context)
                self.chain = DraftChain(head, reader, self.kv_cache, self.experts)
            on_failure.pop_all()
        self.counters = self.experts.counters
        self.reader = InputReader(model, frugal, layout.page, plan.context)
        self._keep_logits = functools.partial(_keep_logits, model, self.sampler.logits)
        for table in self.reader.tables if plan.maps_tables else ():
            copying.touch(table.tensor.mapped.data)
        self.prefill_graphs = PrefillGraphs(model, self.reader, self.kv_cache, self.experts)
        self._chunk_inputs = ChunkInputs(self.reader, self.prefill_graphs, device)
        self.decode_steps: dict[int, DecodeStep] = {}  # by their rows
        self._split_steps: dict[int, tuple[DecodeStep, StepSplitter]] = {}  # likewise

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Make this model's device the calling thread's."""
        if self.backend.device.type == "cpu":
            from ..kernels.cpu import workers  # late, since a GPU needs no numba

            workers.use(self._threads)
        with devices.using(self.backend.device):
            yield

    def warm_up(self) -> None:
        """Compile and check the kernels, capture the graphs, and then fill the expert cache afresh."""
        plan, device, experts = self.plan, self.backend.device, self.experts
        config = plan.needs.config
        sizes = plan.prefill, config.experts, max(config.top_k, 1)  # a dense model has no routes
        experts.open(functools.partial(startup.prepare, self.dry_run, *sizes, device, self._show))
        lengths = {min(length, plan.prefill) for length in LENGTHS if not self.timeline}  # graphs hide the phases
        lengths = {length for length in lengths if length > DECODE_ROWS and not experts.waits_for_host(length)}
        with experts.in_trials(), experts.working():
            self.capture_decode_steps()
            experts.catch_up()  # the last trial's background copies
            self.prefill_graphs.capture(list(lengths), device)
        experts.reset()
        devices.release_pinned(device)  # the buffers that the weights went through

    def dry_run(self, tokens: int) -> None:
        """Make the calls of a batch of so many tokens, on any inputs, for `startup.prepare` to see their kernels."""
        model, cache, plan = self.model, self.kv_cache.layers, self.plan

        def blank_batch(reader: InputReader, mode: Mode, tokens: int, first: int, end: int) -> ForwardBatch:
            is_step = mode is Mode.DECODE
            buffer = torch.empty(reader.buffer_bytes(tokens, is_step), dtype=torch.uint8, device=self.backend.device)
            return self.experts.batch(mode, reader.view(buffer, tokens, is_step), first, end)

        if tokens == 1:
            sizes = [rows for rows in plan.step_sizes if rows <= 2 or rows > STEP_ROWS]  # the others add no kernel
            for rows in sizes:
                batch = blank_batch(self.reader, Mode.DECODE, rows, 0, plan.context)
                decode(model, batch, cache, self._keep_logits, devices.EAGER)
            if chain := self.chain:
                for rows in chain.widths:
                    batch = blank_batch(chain.reader, Mode.DECODE, rows, 0, plan.context)
                    decode(chain.head, batch, cache, chain.finish, devices.EAGER)
            self.sampler.dry_run()
            self.kv_cache.accept_drafts(self.kv_cache.states[0], 0, plan.spec - 1)
            self.experts.dry_run()
        turns_sparse = plan.needs.scratch.scores and tokens in (1, plan.prefill)  # which takes other kernels
        for first in (0, plan.context - tokens) if turns_sparse else (0,):
            batch = blank_batch(self.reader, Mode.of_chunk(tokens), tokens, first, first + tokens)
            model.head(prefill(model, batch, cache)[:LOGIT_ROWS])

    def capture_decode_steps(self) -> None:
        plan, self.decode_steps, first, saved_state = self.plan, {}, None, None
        if plan.swaps and plan.pools:
            saved_state = SavedState(plan.needs.saved_spans, self.backend.device)
        buffers = StepBuffers(self._keep_logits, self.sampler.logits, plan.spec, saved_state)
        for rows in reversed(plan.step_sizes):  # so that the others fit into the first one's memory
            self.decode_steps[rows] = DecodeStep(self.model, self.reader, self.kv_cache, self.experts, buffers, rows)
            first = self.decode_steps[rows].capture(first)
            if plan.splits_steps and rows > 1:
                step = DecodeStep(self.model, self.reader, self.kv_cache, self.experts, buffers, rows, is_split=True)
                first, self._split_steps[rows] = step.capture(first), (step, StepSplitter())
        if self.chain:
            self.chain.capture(first)

    def check_files(self) -> None:
        """Raise if the model's file has changed. Call it before its mapped bytes are used."""
        for file in self.files:
            file.check()

    def working(self, batch: PrefillBatch) -> contextlib.AbstractContextManager[None]:
        """Surround a chunk's `run`, and the use of its output."""
        return self.experts.working(continues_prefill=not batch.is_first, prefill_goes_on=batch.next_end is not None)

    def run(self, batch: Batch) -> Output:
        """Queue a batch on the device. A decode step's sampling is prepared and queued while the step runs."""
        if isinstance(batch, DecodeBatch):
            step, splitter = self.decode_steps[rows := sum([run.end - run.start for run in batch.runs])], None
            if rows == len(batch.runs) and rows in self._split_steps:
                halved, splitter = self._split_steps[rows]
                step = halved if splitter.splits() else step
            step.upload(batch.runs)
            step.begin(batch.sequences[0].memory.state if len(batch.runs) == 1 else None)
            step.graph.run()
            step.end(functools.partial(self.sampler.launch, *batch))
            return Output(functools.partial(self._rows_of, step, splitter), step=step)
        if batch.cached_hidden is not None:
            return self._output_of(batch, [], batch.cached_hidden.to(self.backend.device), None)

        tokens, all_logits = batch.tokens.end - batch.tokens.start, batch.sequence.on_prompt_logits is not None
        forward_batch = self._prepare_chunk(batch, all_logits)
        with self._timed(f"prefill of {tokens} tokens at {batch.tokens.start}"):
            if batch.chunk:
                chunks = self.experts.group(cut(forward_batch, range(batch.chunk, tokens, batch.chunk)))
                check = functools.partial(_raise_if_cancelled, batch)
                hidden = prefill_group(self.model, chunks, self.kv_cache.layers, check)
            elif self.prefill_graphs.padded_length(tokens):
                self.prefill_graphs.graph_for(forward_batch).run()
                hidden = [self.prefill_graphs.hidden(tokens)]
            else:
                with self.experts.splitter.running(forward_batch) as micro_batches, self.experts.polling_peers():
                    hidden = [prefill(self.model, forward_batch, self.kv_cache.layers, micro_batches)]
        self.counters.routes += tokens * len(self.plan.needs.visits) * self.plan.needs.config.top_k
        if batch.mode is Mode.SHORT_PREFILL:
            self.experts.count_misses()
        if batch.next_end is not None:
            return Output(list, self._logits_of(hidden if all_logits else []))
        last = hidden[-1][-1:].clone()  # a copy, so that the others can be freed
        return self._output_of(batch, hidden if all_logits else [], last, last.cpu())

    def _rows_of(self, step: DecodeStep, splitter: StepSplitter | None) -> list[Row | Exception]:
        step.wait()
        if splitter:
            splitter.note(step.is_split, step.seconds)
        return self.sampler.results()

    def _output_of(
        self, batch: PrefillBatch, hidden: list[torch.Tensor], last: torch.Tensor, kept: torch.Tensor | None
    ) -> Output:
        """Make the output of a prompt's last chunk. A sequence without a sampler draws from the last of the logits."""
        if batch.sequence.sampler is None:
            return Output(list, self._logits_of(hidden or [last]), kept)
        self.sampler.logits[:1] = self.model.head(last)
        ids, _, end, addresses = batch.tokens
        self.sampler.launch(batch.sequences, [Tokens(ids, end - 1, end, addresses)])
        devices.synchronize(self.backend.device)
        return Output(self.sampler.results, self._logits_of(hidden), kept)

    def _prepare_chunk(self, batch: PrefillBatch, all_logits: bool) -> ForwardBatch:
        _, start, end, _ = batch.tokens
        if (tokens := batch.chunk or end - start) > self._longest_chunk:
            self._longest_chunk = tokens
            devices.release_cached(self.backend.device)  # or the buffers of ever longer prompts would pile up
        self._chunk_inputs.start(batch)
        self.experts.prepare_chunk(batch.mode, tokens, all_logits, -(-(end - start) // tokens), len(batch.sequence.ids))
        inputs, state = self._chunk_inputs.upload(batch), batch.sequence.memory.state
        snapshots = [Snapshot(position - start, state, copy) for position, copy in batch.snapshots]
        return self.experts.batch(batch.mode, inputs, start, end, snapshots)

    def _timed(self, label: str) -> contextlib.AbstractContextManager[None]:
        if self.timeline is None:
            return contextlib.nullcontext()
        return phases.timed(label, self.backend.device, self.other_devices, self.timeline.add)

    def _logits_of(self, chunks: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        """No matmul spans two chunks, since its number of rows chooses its kernel, and so its bits."""
        for rows in (rows for hidden in chunks for rows in hidden.split(LOGIT_ROWS)):
            yield self._checked(self.model.head(rows))

    def _checked(self, logits: torch.Tensor) -> torch.Tensor:
        if not (logits.amax().isfinite() and logits.amin().isfinite()):  # these need no memory, and pass NaN on
            raise NumericalError(self._not_finite)
        return logits

    def close(self) -> None:
        with devices.using(self.backend.device):
            try:
                self.experts.save_profile()
            finally:
                self.release()

    def release(self) -> None:
        """End the workers first, so that nothing waits for one that has stalled."""
        self._workers.close()
        self.experts.close()
