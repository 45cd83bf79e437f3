"""Rankings of a model's experts, hottest first: our JSON files, and the `STRP` files of the C++ engine Strata."""

from __future__ import annotations

import json
import os
import struct
from pathlib import Path

import numpy as np
import torch

from ..kernels.formats.samples import values_of
from ..kernels.matrices import DECODE_ROWS
from ..kernels.slot_table import Integers
from ..models.config import Config
from ..models.layers import Later, RoutedExperts
from ..models.memory import Sequencer, Span
from ..models.tensors import ModelTensors
from ..support.errors import ArgumentError
from ..support.files import read_small, replacing, user_path

FORMAT, VERSION = "strata_triton expert profile", 1
_STRP = struct.Struct("<4s5I")  # version, layers, experts, slots, count
_SPARE_BYTES, _BYTES_PER_EXPERT = 2 << 20, 128  # what a file may hold; parsed JSON takes up to 30 times its size
_SIGNS, _AGREEING = 512, 0.8  # unrelated routers agree in half their signs


class Profiles:
    """Of one model, which is known by its sizes and its first router's signs. Those survive quantization."""

    def __init__(self, config: Config, tensors: ModelTensors) -> None:
        self._layers, self._experts, self._router = config.layers, config.experts, tensors.layers[0].router

    def _signs(self) -> str:
        rows = np.array(self._router.data[0, : -(-_SIGNS // self._router.columns)])
        weights = values_of(self._router.kind.name, rows)[:, : self._router.columns].flatten()[:_SIGNS]
        return "".join("-" if weight < 0 else "+" for weight in weights.tolist())

    def read(self, name: str | os.PathLike[str]) -> Integers:
        """Experts counted through the layers."""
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
        signs, ranking, own = content.get("router"), content.get("ranking"), self._signs()
        if not (isinstance(signs, str) and isinstance(ranking, list) and all(map(_is_pair, ranking))):
            raise ValueError("it is damaged")
        if len(signs) != len(own) or sum(map(str.__eq__, signs, own)) < _AGREEING * len(own):
            raise ValueError("it is of another model, with the same sizes but other routers")
        return np.array(ranking, np.int64).reshape(-1, 2)

    def check_target(self, name: str | os.PathLike[str]) -> Path:
        """That a profile can be saved there, and would replace nothing but an earlier one of this model."""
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

    def head(self) -> dict[str, object]:
        sizes = {"layers": self._layers, "experts": self._experts}
        return {"format": FORMAT, "version": VERSION, **sizes, "router": self._signs()}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**32


def _is_pair(item: object) -> bool:
    return isinstance(item, list) and len(item) == 2 and all(map(_is_count, item))


class Tally:
    """Counts each expert's routes, at the cost of a launch in every layer, to save them as a profile."""

    def __init__(self, profiles: Profiles, name: str | os.PathLike[str], config: Config, device: torch.device) -> None:
        self._path, self._head = profiles.check_target(name), profiles.head()
        self._routes = torch.zeros(config.layers, config.experts, dtype=torch.int64, device=device)
        self._one = self._routes.new_ones(1)

    def around(self, layer: int, experts: RoutedExperts) -> RoutedExperts:
        routes, one = self._routes[layer], self._one

        def count(x: torch.Tensor, span: Span | None, ids: torch.Tensor) -> torch.Tensor:
            routes.index_add_(
                0, ids.flatten().clamp(0, len(routes) - 1), one.expand(ids.numel())
            )  # a rehearsal's are any
            return x

        def counted(
            x: torch.Tensor, ids: torch.Tensor, routing_weights: torch.Tensor, sequencer: Sequencer
        ) -> torch.Tensor | Later:
            if len(x) <= DECODE_ROWS:
                count(routing_weights, None, ids)
            else:  # where a chunk's padding is left out
                sequencer.apply(count, routing_weights, routing_weights.shape[1], ids)
            return experts(x, ids, routing_weights, sequencer)

        return counted

    def clear(self) -> None:
        self._routes.zero_()

    def save(self, earlier: Integers) -> None:
        """Experts that had no route follow in the order of `earlier`. If none had any, the file is left as it is."""
        routes = self._routes.cpu().numpy().reshape(-1)
        if not routes.any():
            return
        used = np.argsort(-routes, kind="stable")[: np.count_nonzero(routes)]
        pairs = np.divmod(np.concatenate([used, earlier[routes[earlier] == 0]]), self._routes.shape[1])
        try:
            with replacing(self._path) as partial:
                partial.write_text(json.dumps(self._head | {"ranking": np.stack(pairs, 1).tolist()}), encoding="utf-8")
        except OSError as error:
            raise ArgumentError(
                f"cannot save {self._path}: {error.strerror}; free some space, or name another"
            ) from error
