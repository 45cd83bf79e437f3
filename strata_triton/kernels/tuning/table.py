"""Tuning results on disk: one JSON file for each device, driver and Triton version."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from ... import device as devices
from ...support import settings
from ...support.errors import ArgumentError
from ...support.files import read_small, replacing, taking_turns, user_path
from ..tiles import Tile
from .problems import BUCKETS, MATVEC, Measurement, Outcome, Problem, Product

_log = logging.getLogger(__name__)

FORMAT, VERSION = "strata_triton tuning", 1
SHIPPED = Path(__file__).parent / "shipped"
_LARGEST_FILE = 4 << 20  # some 7,000 results
_MOST_SUMS = 8192  # of a warp: they would fill all its registers
_BUCKETS = {bucket.name: bucket for bucket in BUCKETS}

Table = dict[Problem, Outcome]


class Key(NamedTuple):
    device: str
    driver: str
    triton: str

    @classmethod
    def of(cls, device: torch.device) -> Key:
        return cls(*devices.name_and_driver(device), triton.__version__)

    @property
    def slug(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", self.device.lower()).strip("-")

    @property
    def path(self) -> Path:
        return self.cache_file("tuning", self)

    def cache_file(self, folder: str, identity: object) -> Path:
        """Return a path named after the device, with a digest of all that the file's contents depend on."""
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:10]
        return user_path(settings.current().cache) / folder / f"{self.slug}-{digest}.json"


def shipped(key: Key) -> Table:
    """What we measured on a card of this name, whatever its driver and Triton."""
    path = SHIPPED / f"{key.slug}.json"
    try:
        return _read(path)[1] if path.exists() else {}
    except (OSError, ValueError) as error:
        _log.warning("ignoring %s: %s; install the package again", path, error)
        return {}


def stored(key: Key) -> Table:
    """The user's results. A file that cannot be used counts as empty."""
    try:
        return _read_stored(key)
    except ValueError as error:
        _log.warning("ignoring %s: %s; strata-triton autotune makes a new one", key.path, error)
        return {}


def _read_stored(key: Key) -> Table:
    try:
        written_for, table = _read(key.path)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ValueError(error.strerror) from error
    if written_for != key:
        raise ValueError("it is for {}, driver {}, Triton {}".format(*map(_excerpt, written_for)))
    return table


def _excerpt(text: str) -> str:
    return ascii(text[:80])[1:-1][:80]


def add(key: Key, results: Table) -> None:
    """Merge into the user's file, atomically. One that cannot be used is set aside, not overwritten."""
    path = key.path
    try:
        with taking_turns(path.parent):
            try:
                table = _read_stored(key)
            except ValueError:
                _log.warning("kept the old file as %s", path.rename(_spare_name(path)))
                table = {}
            with replacing(path) as partial:
                partial.write_text(as_text(key, table | results), encoding="utf-8")
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME to another folder") from error


def _spare_name(path: Path) -> Path:
    names = (path.with_suffix(f".{number}.bak") for number in range(1 << 30))
    return next(name for name in names if not os.path.lexists(name))


def as_record(problem: Problem, outcome: Outcome) -> dict[str, Any]:
    paths = {path: best._asdict() | {"tile": best.tile._asdict()} for path, best in outcome.items()}
    return problem.product._asdict() | {"load": problem.bucket.name, "paths": paths}


def as_text(key: Key, table: Table) -> str:
    """Return the file's text, with a line for each result."""
    head = json.dumps({"format": FORMAT, "version": VERSION} | key._asdict())
    return (
        head[:-1] + ', "results": [\n' + ",\n".join(json.dumps(as_record(*item)) for item in table.items()) + "\n]}\n"
    )


def _read(path: Path) -> tuple[Key, Table]:
    data = read_small(path, _LARGEST_FILE)
    try:
        content = json.loads(data)
        if (content["format"], content["version"]) == (FORMAT, VERSION):
            key = Key(*(_typed(content[name], str) for name in Key._fields))
            return key, dict(map(_entry, _typed(content["results"], list)))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"it is damaged ({type(error).__name__}: {_excerpt(str(error))})") from error
    raise ValueError(f"it is not a tuning file of version {VERSION}")


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"{type(value).__name__} in place of {kinds[0].__name__}")
    return value


def _entry(record: dict[str, Any]) -> tuple[Problem, Outcome]:
    types = tuple(_typed(name, str) for name in _typed(record["types"], list))
    product = Product(types, _typed(record["rows"], int), _typed(record["columns"], int))
    if len(types) not in (1, 2) or not all(0 < size < 2**31 for size in product[1:]):
        raise ValueError(f"no matmul is {product}")
    problem, outcome = Problem(product, _BUCKETS[record["load"]]), {}
    for path, best in record["paths"].items():
        microseconds, error = (float(_typed(best[name], float, int)) for name in ("microseconds", "error"))
        outcome[path] = found = Measurement(Tile(**best["tile"]), microseconds, error)
        right_path = path in problem.bucket.paths
        if not (right_path and _can_run(found.tile, path) and 0 < microseconds < math.inf and 0 <= error < 1):
            raise ValueError(f"{path} cannot have {found}")
    return problem, outcome


def _can_run(tile: Tile, path: str) -> bool:
    """Return whether the kernels take this tile. It need not be one of today's candidates."""
    heights = {MATVEC: (1, 8), "xmx": (16, 32, 48, 64, 96, 128, 192, 256)}.get(path, (16, 32, 64, 128, 256))
    return (
        all(type(value) is int for value in tile)
        and tile.tokens in heights
        and tile.rows in (8, 16, 32, 64, 128, 256)[path != MATVEC :]
        and tile.groups in (1, 2, 4, 8, 16, 32)
        and tile.warps in (1, 2, 4, 8, 16, 32)
        and (tile.tokens != 8 or tile.warps == (tile.rows // 16) * (tile.groups // 4))
        and tile.tokens * tile.rows <= _MOST_SUMS * tile.warps
        and 1 <= tile.stages <= 8
        and (tile.registers == 0 or 32 <= tile.registers <= 256)
    )
