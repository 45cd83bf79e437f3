"""The record of checks: the errors that they gave on one device with one set of software, so each runs once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
from pathlib import Path

import torch

from ...support import ipex
from ...support.files import read_small, replacing, taking_turns
from ..tuning.table import Key
from .check import Check, Verdict

_log = logging.getLogger(__name__)

FORMAT, VERSION = "strata_triton checks", 1
_WORST = 1e30  # stands for infinity and NaN, which JSON lacks
_LARGEST_FILE = 4 << 20


class Ledger:
    def __init__(self, device: torch.device) -> None:
        key = Key.of(device)
        software = {"torch": str(torch.__version__), "ipex": ipex.in_use(), "kernels": _digest_of_the_kernels()}
        self._head = {"format": FORMAT, "version": VERSION} | key._asdict() | software
        self.path = key.cache_file("checks", self._head)
        self._stored = self._read()

    def _read(self) -> dict[str, float]:
        """A file that cannot be used counts as empty: the checks just run again."""
        try:
            content = json.loads(read_small(self.path, _LARGEST_FILE))
            errors = content.pop("errors")
            is_sound = all(type(error) in (int, float) and 0 <= error <= _WORST for error in errors.values())
            return errors if is_sound and content == self._head else {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
            return {}

    def erase(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    def get(self, check: Check) -> Verdict | None:
        error = self._stored.get(repr(check))
        return None if error is None else check.judge(error)

    def add(self, verdicts: dict[Check, Verdict]) -> None:
        """A kernel that did not run is left out, since installing something may be all that it needs."""
        new = {repr(check): min(_WORST, error) for check, (error, _) in verdicts.items() if error is not None}
        if not new:
            return
        self._stored |= new
        try:
            with taking_turns(self.path.parent), replacing(self.path) as partial:
                self._stored |= self._read() | new
                partial.write_text(json.dumps(self._head | {"errors": self._stored}, indent=0), encoding="utf-8")
        except OSError as error:
            _log.warning(
                "cannot write %s (%s), so the next load checks the kernels again; set XDG_CACHE_HOME to another folder",
                self.path,
                error.strerror,
            )


@functools.cache
def _digest_of_the_kernels() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]
