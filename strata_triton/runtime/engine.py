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
from ..kernels.paths import PathRules
from ..modelfile import ModelFile
from ..models.config import Config
from ..models.decoder import Decoder
from ..models.layers import Target
from ..models.tensors import find_tensors
from ..progress import progress
from .experts import ResidentExperts
from .options import LoadOptions
from .plan import make_plan
from .step import DecodeStep, Logits

_log = logging.getLogger(__name__)

_LOGIT_ROWS = 256  # computed at a time: a whole chunk's could take gigabytes


class Engine:
    """Holds one sequence. It is not thread-safe."""

    def __init__(self, file: ModelFile, config: Config, options: LoadOptions) -> None:
        self.config = config
        tensors = find_tensors(file, config)
        self.device = device = devices.resolve(options.device)
        self._path, self._threads = file.metadata.path, options.threads
        self._shows_progress = _log.isEnabledFor(logging.INFO)
        self._timing = settings.current().prefill_timing if options.prefill_timing is None else options.prefill_timing
        rules = PathRules.given(options.prompt_path, options.gate_up_max)
        target = Target(backend_for(device), device, options.precision == "exact")

        weight_bytes, on_gpu = sum(map(target.bytes_for, tensors.every)), device.type != "cpu"
        self.plan = make_plan(config, options, weight_bytes, on_gpu, devices.largest_allocation(device))
        self.plan.check_fits(devices.free_bytes(device), str(device))

        with self._running(), progress("Loading", config.layers, self._shows_progress) as advance:
            experts = []
            for layer in tensors.layers:
                experts.append(ResidentExperts(target, layer, rules))
                advance(1)
            self._model = Decoder(target, config, tensors, experts, self.plan.context)
        with self._running():
            target.backend.prepare(
                self._rehearse, self.plan.prefill, config.experts, config.experts_used, device, self._shows_progress
            )
            self._step = DecodeStep(self._model, config.vocabulary, self.plan.context, device)
        self.position = self._longest_chunk = 0

    def _rehearse(self, tokens: int) -> None:
        """The launches of a chunk and its logits."""
        ids, start = (torch.empty(size, dtype=torch.int32, device=self.device) for size in (tokens, 1))
        self._model.logits(self._model.hidden(ids, start)[:_LOGIT_ROWS])

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self.device.type == "cpu":
            from ..kernels.cpu import workers

            workers.use(self._threads)
        with devices.using(self.device):
            yield

    def check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise ArgumentError("the prompt is empty; give at least one token")
        if tokens > self.plan.context:
            raise ArgumentError(
                f"the prompt has {tokens} tokens but the context holds {self.plan.context}; "
                "shorten it, or load the model with a larger context"
            )

    def _chunks(self, ids: Sequence[int]) -> Iterator[torch.Tensor]:
        """Read `ids` into an empty cache, and yield each chunk's final states."""
        self.check_length(len(ids))
        self.position = 0
        if (longest := min(len(ids), self.plan.prefill)) > self._longest_chunk:
            self._longest_chunk = longest
            devices.release_cached(self.device)  # or the buffers of ever longer prompts would pile up
        with progress("Reading the prompt", len(ids), self._shows_progress) as advance:
            for chunk in torch.from_numpy(np.array(ids, np.int32)).split(self.plan.prefill):
                start = torch.tensor([self.position], dtype=torch.int32, device=self.device)
                with phases.timed(f"prefill of {len(chunk)} tokens at {self.position}", self.device, self._timing):
                    hidden = self._model.hidden(chunk.to(self.device), start)
                yield hidden
                self.position += len(chunk)
                advance(len(chunk))

    def read(self, ids: Sequence[int]) -> Logits:
        """Start afresh with a prompt, and return the logits after its last token."""
        with self._running():
            for hidden in self._chunks(ids):
                last = hidden[-1:].clone()
            return self._checked(self._model.logits(last)[0].cpu().numpy())

    def read_all(self, ids: Sequence[int], use: Callable[[int, Logits], None]) -> None:
        """As `read`, but hand every position's logits to `use`, some rows at a time with the first one's index."""
        with self._running():
            for hidden in self._chunks(ids):
                for first in range(0, len(hidden), _LOGIT_ROWS):
                    logits = self._model.logits(hidden[first : first + _LOGIT_ROWS])
                    use(self.position + first, self._checked(logits.cpu().numpy()))

    def all_logits(self, ids: Sequence[int]) -> torch.Tensor:
        self.check_length(len(ids))
        with devices.using(torch.device("cpu")):
            out = np.empty((len(ids), self.config.vocabulary), np.float32)
        self.read_all(ids, lambda first, logits: np.copyto(out[first : first + len(logits)], logits))
        return torch.from_numpy(out)

    def step(self, token: int) -> Logits:
        """Append one token. The result is overwritten by the next step."""
        self.check_length(self.position + 1)
        with self._running():
            logits = self._step(token, self.position)
        self.position += 1
        return self._checked(logits)

    def _checked(self, logits: Logits) -> Logits:
        if not np.isfinite(logits).all():
            raise NumericalError(
                f"{self._path} gave non-finite logits (NaN or infinity); "
                "if it does so with precision 'exact' too, the file is damaged: download it again"
            )
        return logits
