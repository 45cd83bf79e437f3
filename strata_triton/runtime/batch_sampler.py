"""Sample a step's rows on the device. All that the host prepares for it is done while the step runs."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import device as devices
from ..kernels.sampling import MASK, NOT_FINITE, POSITION, REPLACEMENT, SETTINGS, mask_words
from ..models.inputs import Tokens
from ..models.layers.base import Backend
from ..support.errors import ArgumentError, NumericalError
from .results import Logprobs
from .sampler import GREEDY, Edits, Sampler
from .sequence import Row, Sampled, Sequence


class _Scores(NamedTuple):
    """The log-probabilities of some rows, on the host."""

    first: int  # row
    chosen: torch.Tensor  # [rows, 1]
    best: torch.Tensor  # [rows, alternatives]
    best_tokens: torch.Tensor


class BatchSampler:
    """After `launch` the caller must wait for the device, and then read `results`, before it launches again."""

    def __init__(self, backend: Backend, rows: int, vocabulary: int, not_finite: str) -> None:
        """`not_finite` is the message for a row that holds NaN or infinity."""
        self._kernels, self._device, self._not_finite = backend.kernels, backend.device, not_finite
        self.logits = torch.empty(rows, vocabulary, dtype=torch.float32, device=self._device)  # a step fills them
        self.drawn = torch.zeros(rows, 2, dtype=torch.int32, device=self._device)
        self._host_drawn = devices.host_buffer((rows, 2), torch.int32, self._device)
        self._tokens = self._host_drawn.numpy()[:, 0]
        self._host_logits: torch.Tensor | None = None  # only sequences without a sampler need it

        # The settings and the bitmasks share a buffer, so that one copy takes both.
        self._masks_start, self._words = rows * SETTINGS, mask_words(vocabulary)
        self._host_buffer = devices.host_buffer((rows * (SETTINGS + self._words),), torch.int32, self._device)
        self._buffer = torch.empty(len(self._host_buffer), dtype=torch.int32, device=self._device)
        self._settings, self._masks = self._parts(self._buffer)
        self._host_settings, self._host_masks = (part.numpy() for part in self._parts(self._host_buffer))

        self._rows = self._used_masks = 0
        self._unsampled: list[int] = []
        self._alternatives: dict[int, int] = {}  # by row, if it wants logprobs
        self._errors: dict[int, Exception] = {}  # by a sequence's first row
        self._scores: _Scores | None = None

    def _parts(self, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return buffer[: self._masks_start].view(-1, SETTINGS), buffer[self._masks_start :].view(-1, self._words)

    def dry_run(self) -> None:
        self._kernels.sample(self.logits[:1], self._settings, self._masks, self.drawn)

    def launch(self, sequences: Listed[Sequence], runs: Listed[Tokens]) -> None:
        """Queue the sampling of `logits`, which it changes, and the download of the results."""
        self._rows = self._used_masks = 0
        self._unsampled, self._alternatives, self._errors, self._scores = [], {}, {}, None
        edits: list[tuple[int, Edits]] = []
        for sequence, run in zip(sequences, runs, strict=True):
            rows = range(self._rows, self._rows + run.end - run.start)
            self._rows, self._host_settings[rows.start : rows.stop] = rows.stop, GREEDY
            if sequence.sampler is None:
                self._unsampled += rows
                continue
            try:
                edits += zip(rows, self._prepare(sequence.sampler, sequence.ids, run, rows), strict=False)
            except Exception as error:
                self._errors[rows.start] = error

        logits = self.logits[: self._rows]
        if self._unsampled:
            if self._host_logits is None:
                self._host_logits = devices.host_buffer(tuple(self.logits.shape), torch.float32, self._device)
            self._host_logits[: self._rows].copy_(logits, non_blocking=True)
        if len(self._unsampled) == self._rows:
            return
        end = self._masks_start + self._used_masks * self._words
        self._buffer[:end].copy_(self._host_buffer[:end], non_blocking=True)
        scored = slice(min(self._alternatives, default=0), max(self._alternatives, default=-1) + 1)
        logprobs = logits[scored].log_softmax(1) if self._alternatives else None  # before the edits and the masks
        if edits:
            self._edit(edits)
        self._kernels.sample(logits, self._settings, self._masks, self.drawn)
        self._host_drawn.copy_(self.drawn, non_blocking=True)
        if logprobs is not None:
            chosen = logprobs.gather(1, self.drawn[scored, :1].clamp(min=0).long())
            best = logprobs.topk(min(max(self._alternatives.values()), logits.shape[1]))
            self._scores = _Scores(scored.start, *map(self._download, (chosen, *best)))

    def _prepare(self, sampler: Sampler, ids: list[int], run: Tokens, rows: range) -> list[Edits]:
        """Fill a sequence's settings and bitmasks, and return its edits. A row counts the drafts before it as drawn."""
        settings, drafts = self._host_settings[rows.start : rows.stop], run.ids[run.start + 1 : run.end].tolist()
        settings[:] = sampler.settings
        settings[:, POSITION] = range(run.start, run.end)
        if replacements := sampler.script[run.start + 1 : run.end + 1]:
            settings[: len(replacements), REPLACEMENT] = replacements
        if sampler.matcher:
            first = self._used_masks
            self._used_masks += sampler.matcher.fill_masks(self._host_masks[first:], drafts)
            settings[: self._used_masks - first, MASK] = range(first, self._used_masks)
        if sampler.options.logprobs is not None:
            self._alternatives |= dict.fromkeys(rows, sampler.options.logprobs)
        return sampler.edits(ids, drafts)

    def _edit(self, edits: list[tuple[int, Edits]]) -> None:
        flat, vocabulary = self.logits.view(-1), self.logits.shape[1]
        places = np.concatenate([tokens + row * vocabulary for row, (tokens, _) in edits])
        if not len(places):  # a reply with penalties has no token yet
            return
        values = np.concatenate([values for _, (_, values) in edits])
        index = devices.send(places, self._device)
        if (values[:, 1] == 1).all() and not values[:, 2].any():
            flat.index_add_(0, index, self._upload(values[:, 0]))
            return
        bias, factor, penalty = self._upload(values.T)
        biased = flat[index] + bias
        flat.index_copy_(0, index, torch.where(biased > 0, biased / factor, biased * factor) - penalty)

    def _upload(self, values: NDArray[np.float32]) -> torch.Tensor:
        held = devices.host_buffer(values.shape, torch.float32, self._device)  # torch keeps it until it has been read
        np.copyto(held.numpy(), values)
        return held.to(self._device, non_blocking=True)

    def _download(self, values: torch.Tensor) -> torch.Tensor:
        return devices.host_buffer(tuple(values.shape), values.dtype, self._device).copy_(values, non_blocking=True)

    def results(self) -> list[Row | Exception]:
        """Return each row's outcome. A row after a rejected draft may hold anything, so errors are not raised here."""
        tokens = self._tokens[: self._rows].tolist()
        rows: list[Row | Exception] = [Sampled(token) if token >= 0 else self._fault(token) for token in tokens]
        for row, alternatives in self._alternatives.items():
            if tokens[row] >= 0:
                rows[row] = Sampled(tokens[row], self._logprobs(row, tokens[row], alternatives))
        for row in self._unsampled:
            assert self._host_logits is not None
            logits = self._host_logits.numpy()[row]
            rows[row] = logits if np.isfinite(logits).all() else self._fault(NOT_FINITE)
        for row, error in self._errors.items():
            rows[row] = error
        self._errors = {}  # their tracebacks hold the model
        return rows

    def _fault(self, code: int) -> Exception:
        if code == NOT_FINITE:
            return NumericalError(self._not_finite)
        return ArgumentError("the model has no token that goes on within the schema; loosen the schema")

    def _logprobs(self, row: int, token: int, alternatives: int) -> Logprobs:
        assert self._scores
        first, *tables = self._scores
        (chosen,), best, others = (table[row - first].tolist() for table in tables)
        ranked = sorted(zip(others, best, strict=True), key=lambda pair: (-pair[1], pair[0]))  # as argmax breaks ties
        return Logprobs(token, chosen, dict(ranked[:alternatives]))
