"""Rankings of a model's experts, hottest first: our JSON files, and the `STRP` files of the C++ engine Strata."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...kernels.formats.samples import values_of
from ...kernels.slot_table import Integers
from ...models.base import CausalLM
from ...models.batch import ForwardBatch, Routes
from ...options import LoadOptions
from ...support import settings
from ...support.errors import ArgumentError
from ...support.files import read_small, replacing, user_path
from .usage import Floats, Usage

_log = logging.getLogger(__name__)

FORMAT, VERSION = "strata_triton expert profile", 1
_STRP = struct.Struct("<4s5I")  # version, layers, experts, slots, count
_SPARE_BYTES, _BYTES_PER_EXPERT = 2 << 20, 128  # what a file may hold; parsed JSON takes up to 30 times its size
_SIGNS, _AGREEING = 512, 0.8  # unrelated routers agree in half their signs


class ExpertProfiles:
    """Reads and writes a model's profiles, which it knows by the first router's signs: those survive quantization."""

    def __init__(self, model: CausalLM, options: LoadOptions, learns: bool = False) -> None:
        """Read `expert_profile` into `ranking`, and check that `save_expert_profile` can be written.

        If it `learns`, and no profile is named, one is kept in the user's cache. A model without experts has none.
        """
        layers = model.with_draft_head(None).moe_layers
        self._layers, self._experts = self.shape = len(layers), model.config.experts
        self.ranking = np.zeros(0, np.int64)
        self._target: Path | None = None
        self._learned: Path | None = None
        if not layers:
            return
        self._router = layers[0].router
        if options.expert_profile:
            self.ranking = self.read(options.expert_profile)
        if options.save_expert_profile:
            self._target = self._check_target(options.save_expert_profile)
        self._saved_header = self.header()  # by the end, the model's file may have changed
        if learns and not options.expert_profile:
            name = hashlib.sha256(json.dumps(self._saved_header).encode()).hexdigest()[:16]
            self._learned = settings.current().cache.expanduser() / "profiles" / f"{name}.json"

    @property
    def is_saved(self) -> bool:
        """Whether the routes must be counted, for `save`."""
        return self._target is not None

    def header(self) -> dict[str, Any]:
        """Return all that a profile of this model holds besides its ranking."""
        rows = np.array(self._router.data[0, : -(-_SIGNS // self._router.columns)])
        weights = values_of(self._router.kind.name, rows)[:, : self._router.columns].flatten()[:_SIGNS]
        signs = "".join("-" if weight < 0 else "+" for weight in weights.tolist())
        return {"format": FORMAT, "version": VERSION, "layers": self._layers, "experts": self._experts, "router": signs}

    def read(self, name: str | os.PathLike[str]) -> Integers:
        """Return a profile's ranking, with each expert as layer * experts + expert."""
        path = user_path(name)
        try:
            data = self._bytes_of(path)
            pairs = self._from_strata(data) if data.startswith(b"STRP") else self._from_json(data)
            if ((pairs < 0) | (pairs >= (self._layers, self._experts))).any():
                raise ValueError("it is damaged: it names an expert that the model lacks")
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ArgumentError(
                f"{path} cannot serve as an expert profile: {cause}; make one for this model with save_expert_profile"
            ) from error
        ranking = pairs[:, 0] * self._experts + pairs[:, 1]
        return ranking[np.sort(np.unique(ranking, return_index=True)[1])]

    def _bytes_of(self, path: Path) -> bytes:
        if not path.exists():
            raise ValueError("it does not exist")
        return read_small(path, _SPARE_BYTES + _BYTES_PER_EXPERT * self._layers * self._experts)

    def _check(self, version: object, layers: object, experts: object) -> None:
        if _is_count(version) and version != VERSION:
            raise ValueError(f"it has version {version}, and this release reads {VERSION}")
        if not all(map(_is_count, (version, layers, experts))):
            raise ValueError("it is damaged")
        if (layers, experts) != (self._layers, self._experts):
            raise ValueError(
                f"it is of another model, with {layers} layers of {experts} experts, "
                f"where this has {self._layers} of {self._experts}"
            )

    def _from_strata(self, data: bytes) -> Integers:
        _, version, layers, experts, _, count = _STRP.unpack_from(data.ljust(_STRP.size, b"\0"))
        if len(data) < _STRP.size + 4 * count:
            raise ValueError("it is cut short")
        self._check(version, layers, experts)
        return np.frombuffer(data, "<u2", 2 * count, _STRP.size).reshape(-1, 2).astype(np.int64)

    def _from_json(self, data: bytes) -> Integers:
        try:
            content = json.loads(data)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise ValueError("it is neither one of ours nor a STRP file, or it is damaged")
        self._check(content.get("version"), content.get("layers"), content.get("experts"))
        signs, ranking, ours = content.get("router"), content.get("ranking"), self.header()["router"]
        if not (isinstance(signs, str) and isinstance(ranking, list) and all(map(_is_pair, ranking))):
            raise ValueError("it is damaged")
        if len(signs) != len(ours) or sum(map(str.__eq__, signs, ours)) < _AGREEING * len(ours):
            raise ValueError("it is of another model, with the same sizes but other routers")
        return np.array(ranking, np.int64).reshape(-1, 2)

    def _check_target(self, name: str | os.PathLike[str]) -> Path:
        """Check that a profile can be saved there, and would replace nothing but an earlier one of this model."""
        path = user_path(name).absolute()
        if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):  # noqa: PTH112 - Path's may raise
            raise ArgumentError(f"cannot save an expert profile in {path.parent}; name a file in a writable folder")
        if os.path.lexists(path):
            try:
                self.read(path)
                self._from_json(self._bytes_of(path))
            except (OSError, ValueError) as error:
                raise ArgumentError(
                    f"{path} exists, and is not our expert profile of this model; give save_expert_profile another name"
                ) from error
        return path.resolve()

    def learned(self) -> Floats | None:
        """Return each expert's uses in earlier runs, a draft head's too. A damaged file is passed over."""
        if not (self._learned and os.path.exists(self._learned)):  # noqa: PTH110 - Path's may raise
            return None
        try:
            self._from_json(data := self._bytes_of(self._learned))
            uses = np.array(json.loads(data).get("uses"), np.float64)
            if not (uses.ndim == 2 and uses.shape[1] == self._experts and ((uses >= 0) & (uses < 2**32)).all()):
                raise ValueError("it is damaged")
        except (OSError, TypeError, ValueError, OverflowError) as error:
            _log.warning("the learned profile %s is not used, and will be replaced: %s", self._learned, error)
            return None
        return uses

    def learn_from(self, usage: Usage) -> None:
        """Keep what a run has used for the next start, as a profile with one more key. A failure is only reported."""
        if not (self._learned and usage.has_news):
            return
        ranking = usage.ranking()
        try:
            self._learned.parent.mkdir(parents=True, exist_ok=True)
            self._write(
                self._learned, ranking[ranking < self._layers * self._experts], uses=usage.uses.round(2).tolist()
            )
        except OSError as error:
            _log.warning("cannot save %s (%s), so the next start is slower at first", self._learned, error.strerror)

    def _write(self, path: Path, ranking: Integers, **more: Any) -> None:
        content = self._saved_header | {"ranking": np.stack(np.divmod(ranking, self._experts), 1).tolist()} | more
        with replacing(path) as partial:
            partial.write_text(json.dumps(content), encoding="utf-8")

    def save(self, counts: Integers) -> None:
        """Rank experts by their routes, and those without any as before. If none had any, the file is left alone."""
        if not (self._target and counts.any()):
            return
        routed = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        try:
            self._write(self._target, np.concatenate([routed, self.ranking[counts[self.ranking] == 0]]))
        except OSError as error:
            raise ArgumentError(
                f"cannot save {self._target}: {error.strerror}; free some space, or name another"
            ) from error


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _is_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(map(_is_count, item))


class RouteCounter:
    """Counts each expert's routes, at the cost of a launch in every layer, to save them as a profile."""

    def __init__(self, profiles: ExpertProfiles, device: torch.device) -> None:
        self._profiles, self._counts = profiles, torch.zeros(profiles.shape, dtype=torch.int64, device=device)
        self._one = self._counts.new_ones(1)

    def count(self, routes: Routes, batch: ForwardBatch) -> None:
        if routes.layer < len(self._counts):  # a profile leaves out the draft head
            batch.unpadded(self._add, 0)(routes.layer, routes.ids)

    def _add(self, layer: int, ids: torch.Tensor) -> torch.Tensor:
        counts = self._counts[layer]
        valid = ids.flatten().clamp(0, len(counts) - 1)  # a dry run's ids may be anything
        counts.index_add_(0, valid, self._one.expand(len(valid)))
        return ids[:, :0]

    def clear(self) -> None:
        self._counts.zero_()

    def save(self) -> None:
        self._profiles.save(self._counts.cpu().numpy().reshape(-1))
