"""The errors that checks gave on one device with one set of software, so that each runs once."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
from pathlib import Path

import torch

from ... import ipex
from ...files import replacing
from ..tuning.table import Key
from .check import Check, Verdict

_log = logging.getLogger(__name__)

FORMAT, VERSION = "strata_triton checks", 1
_WORST = 1e30  # stands for infinity, which JSON lacks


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
            content = json.loads(self.path.read_bytes()) if self.path.is_file() else {}
            errors = content.pop("errors")
            return {name: float(error) for name, error in errors.items()} if content == self._head else {}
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
        new = {repr(check): min(error, _WORST) for check, (error, _) in verdicts.items() if error is not None}
        if not new:
            return
        self._stored |= self._read() | new
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as partial:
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
