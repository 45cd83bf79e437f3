"""Draft with the MTP head. Each run of it, a link, picks a token and feeds it to the next on the device."""

from __future__ import annotations

import bisect
import functools
import weakref
from collections.abc import Generator, Iterable

import numpy as np
import torch

from .. import device as devices
from ..kernels.matrices import STEP_ROWS
from ..kernels.sampling import POSITION, SETTINGS, TRAIL, UNSET, Chain
from ..models.base import DraftHead
from ..models.batch import ForwardBatch, Inputs
from ..models.inputs import InputReader, Tokens
from .decode_step import DecodeStep, StepBuffers
from .draft_vocabulary import DraftVocabulary
from .drafters import Proposal
from .experts.manager import ExpertManager
from .kv_cache import KVCache
from .sampler import GREEDY
from .sequence import Sequence

HEAD = "head"
_CONFIDENCES = np.array([0.3, 0.55, 0.8], np.float32).view(np.int32).tolist()  # positive floats sort as their bits do
_GRADES = [f"{HEAD} {grade}" for grade in range(len(_CONFIDENCES) + 1)]


class DraftChain:
    """The head samples with its sequence's settings and noise, so it draws the model's token where their odds agree."""

    def __init__(self, head: DraftHead, reader: InputReader, cache: KVCache, experts: ExpertManager) -> None:
        self.head, self.reader, self._cache, self._experts = head, reader, cache, experts
        plan, device = experts.plan, cache.device
        self.vocabulary, self._kernels = DraftVocabulary(head), head.backend.kernels
        most = min(plan.parallel, min(plan.step_rows, STEP_ROWS) // 2)  # each needs two rows of the step
        self.widths = [rows for rows in plan.step_sizes if rows <= max(most, 1)]  # the numbers of sequences in a link
        self._links: dict[int, DecodeStep] = {}

        # One copy takes the sequences' settings, and their runs in the step that is being verified.
        rows = self.widths[-1]
        self._host_buffer = devices.host_buffer((rows * (SETTINGS + TRAIL),), torch.int32, device)
        self._host_settings = self._host_buffer.numpy()[: rows * SETTINGS].reshape(rows, -1)
        self._host_runs = self._host_buffer.numpy()[rows * SETTINGS :].reshape(rows, -1)
        self._host_settings[:], self._host_runs[:] = GREEDY, UNSET
        self._host_runs[:, 0] = range(rows)
        self._buffer = self._host_buffer.to(device, copy=True)
        settings, runs = self._buffer.split([rows * SETTINGS, rows * TRAIL])
        self._settings, self._verified_runs = settings.view(rows, -1), runs.view(rows, -1)
        self._own_runs = self._verified_runs.clone()  # of a link, which has one row for each and no drafts

        self._drawn = torch.zeros(rows, 2, dtype=torch.int32, device=device)
        self._trail = torch.zeros(rows, TRAIL, 2, dtype=torch.int32, device=device)
        self._host_trail = devices.host_buffer((rows, TRAIL, 2), torch.int32, device)
        self._trail_numbers, self._copied = self._host_trail.numpy(), devices.Fence(device)
        self._started: list[Tokens] = []  # the runs after which a first link has been queued

    def capture(self, first: devices.PiecewiseGraph | None) -> None:
        """Make a link for each width. Their graphs share the memory of the `first`."""
        finish = functools.partial(DraftChain.finish, weakref.proxy(self))  # a cycle would delay freeing the model
        buffers = StepBuffers(finish, self._drawn, longest_run=1)
        for width in reversed(self.widths):
            self._links[width] = DecodeStep(self.head, self.reader, self._cache, self._experts, buffers, width)
            first = self._links[width].capture(first)

    def finish(self, hidden: torch.Tensor, batch: ForwardBatch) -> None:
        """End a link: draw the drafts, and make them the next link's inputs."""
        logits = self.vocabulary.logits(hidden, batch.chunk)
        self._kernels.sample(logits, self._settings, self._settings, self._drawn, self.vocabulary.pages)  # no masks
        self._kernels.advance_chain(self._drawn, self._own_runs[: len(hidden)], self._chain_of(batch.inputs))

    def _chain_of(self, inputs: Inputs) -> Chain:
        rows, held = inputs.rows[self.head.embedding.tensor], self.vocabulary
        last = self._experts.plan.context - 1
        return Chain(inputs.sequences.table, self._settings, rows, self._trail, held.slots, held.embeddings, last)

    def _is_queued(self, link: DecodeStep) -> bool:
        """Return whether the host may run ahead of this link. A cold miss may need it after each."""
        cached = self._experts.cached
        return link.graph.pieces == 1 and not (cached and cached.decode.may_be_cold)

    def _upload(self, link: DecodeStep, sequences: list[Sequence], runs: list[Tokens], rows: Iterable[int]) -> None:
        self._copied.synchronize()  # a link that nobody has waited for may still have to read these buffers
        for index, (sequence, run, row) in enumerate(zip(sequences, runs, rows, strict=False)):
            self._host_settings[index] = sequence.sampler.settings if sequence.sampler else GREEDY
            self._host_settings[index, POSITION] = run.start
            drafts = run.ids[run.start + 1 : run.end].tolist()
            self._host_runs[index] = [row, *drafts] + [UNSET] * (TRAIL - 1 - len(drafts))
        self._buffer.copy_(self._host_buffer, non_blocking=True)
        link.upload([run._replace(end=run.start + 1) for run in runs])

    def follow(self, sequences: list[Sequence]) -> None:
        """Let the head's vocabulary follow the tokens that these sequences have gained."""
        self.vocabulary.follow([token for sequence in sequences for token in sequence.ids[sequence.followed_tokens :]])
        for sequence in sequences:
            sequence.followed_tokens = len(sequence.ids)

    def start(self, sequences: list[Sequence], runs: list[Tokens], rows: list[int], drawn: torch.Tensor) -> None:
        """Queue the first link behind a step, whose `drawn` tokens for these runs will begin at these `rows`.

        The host then has that link's time to read the tokens, and to queue the others if they are still wanted.
        """
        link, page = self._links[len(runs)], self._cache.layout.page
        has_room = all(run.end < min(len(run.ids), page * (len(run.addresses) - 1)) for run in runs)
        if has_room and self._is_queued(link):
            self._upload(link, sequences, runs, rows)
            self._copied.renew()
            self._kernels.advance_chain(drawn, self._verified_runs[: len(runs)], self._chain_of(link.inputs))
            link.graph.run()
            self._experts.counters.routes += link.routes
            self._started = runs

    def forget_start(self) -> None:
        self._started = []

    def _has_started(self, runs: list[Tokens]) -> bool:
        """Return whether the link that `start` has queued was for these tokens, and had their embeddings."""
        return len(self._started) == len(runs) and all(
            run.addresses is earlier.addresses and self.vocabulary.holds(run.ids.item(run.start))
            for run, earlier in zip(runs, self._started, strict=True)
        )

    def draft(
        self, sequences: list[Sequence], runs: list[Tokens], length: int
    ) -> Generator[devices.Work, None, list[Proposal]]:
        """Yield links for the caller to run, and return so many drafts after each run's token."""
        link, done = self._links[len(runs)], int(self._has_started(runs))
        if not done:
            self._upload(link, sequences, runs, range(len(runs)))
        for _ in range(done, length):
            if self._is_queued(link):
                yield link.graph.run
                self._experts.counters.routes += link.routes
            else:
                link.begin()
                yield link.graph.run
                link.end()
                link.wait()
        self._host_trail.copy_(self._trail, non_blocking=True)
        self._copied.renew()
        self._copied.synchronize()

        proposals = []
        for sequence, run, trail in zip(sequences, runs, self._trail_numbers[: len(runs)].tolist(), strict=True):
            drafts, grades = [], []
            for position in range(run.end, run.end + length):
                token, confidence = trail[position % TRAIL]
                if token < 0:  # its logits were not finite
                    break
                drafts.append(token)
                grades.append(_GRADES[bisect.bisect(_CONFIDENCES, confidence)])
            proposals.append(Proposal(HEAD, sequence.replace_drafts(drafts), grades))
        return proposals
