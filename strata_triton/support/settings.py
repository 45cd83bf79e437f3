"""Environment switches, read once."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import ArgumentError

PATHS = ("onemkl", "xmx-staged", "xmx")  # in the order of STRATA_PF_XMX's values


@dataclass(frozen=True)
class Settings:
    interpret: bool  # run the Triton kernels on CPU tensors, in place of the numba ones
    cache: Path = Path("~/.cache/strata_triton")
    prompt_path: str = "auto"
    gate_up_max: int | None = None
    prefill_timing: bool = False
    print_autotuning: bool = False
    resident_headroom_gib: float | None = None
    verify_stepped: bool = True
    verify_pipe: bool = True
    pipe_helper_sibling: bool = True
    prefill_helper_source: bool = True
    ep_prefill: bool = True
    direct_copies: bool = True
    prefill_trace: str | None = None
    host_uncached: bool = False  # only for a notice


def check_path(name: str, value: object) -> None:
    known = ("auto", *reversed(PATHS))
    if not isinstance(value, str) or value not in known:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, known))}, not {value!r}")


def _triton_flag(name: str) -> bool:
    return os.environ.get(name, "0").lower() in ("1", "true", "on", "yes", "y")


def _number(name: str, limit: int, expected: str) -> int | None:
    """A whole number below `limit`, or None if the switch is unset or empty."""
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19 and int(text) < limit):
        raise ArgumentError(f"{name} must be {expected}, or unset; it is {text!r}")
    return int(text)


def _switch(name: str, default: bool) -> bool:
    value = _number(name, 2, "0 (off) or 1 (on)")
    return default if value is None else bool(value)


def _gibibytes(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    if not re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", text):
        raise ArgumentError(f"{name} must be a number of GiB such as 6 or 1.5, or unset; it is {text!r}")
    return float(text)


def read() -> Settings:
    path = _number("STRATA_PF_XMX", len(PATHS), "0 (onemkl), 1 (xmx-staged) or 2 (xmx)")
    return Settings(
        interpret=_triton_flag("TRITON_INTERPRET"),
        cache=Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "strata_triton",
        prompt_path="auto" if path is None else PATHS[path],
        gate_up_max=_number("STRATA_PF_XMX_GU_MAX", 2**63, "a whole number of tokens per expert, 0 or more"),
        prefill_timing=_switch("STRATA_PREFILL_TIMING", False),
        print_autotuning=_triton_flag("TRITON_PRINT_AUTOTUNING"),
        resident_headroom_gib=_gibibytes("STRATA_RESIDENT_HEADROOM_GIB"),
        verify_stepped=_switch("STRATA_VERIFY_STEPPED", True),
        verify_pipe=_switch("STRATA_VERIFY_PIPE", True),
        pipe_helper_sibling=_switch("STRATA_PIPE_HELPER_SIBLING", True),
        prefill_helper_source=_switch("STRATA_PREFILL_HELPER_SOURCE", True),
        ep_prefill=_switch("STRATA_EP_PREFILL", True),
        direct_copies=_switch("STRATA_DIRECT_COPIES", True),
        prefill_trace=None if (trace := os.environ.get("STRATA_PREFILL_TRACE", "").strip()) in ("", "0") else trace,
        host_uncached=bool(os.environ.get("STRATA_VERIFY_HOST_UNCACHED", "").strip()),
    )


current = functools.cache(read)
