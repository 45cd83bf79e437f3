"""The process's environment, which is read once. `options.py` says what each STRATA_ switch means."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

PATHS = ("onemkl", "xmx-staged", "xmx")  # in the order of STRATA_PF_XMX's values


@dataclass(frozen=True)
class Settings:
    interpret: bool  # run the Triton kernels on CPU tensors, in place of the numba ones
    cache: Path = Path("~/.cache/strata_triton")
    print_autotuning: bool = False
    switches: Mapping[str, str] = field(default_factory=dict)  # the STRATA_ variables that are not empty


def _triton_flag(name: str) -> bool:
    return os.environ.get(name, "0").lower() in ("1", "true", "on", "yes", "y")


def read() -> Settings:
    return Settings(
        interpret=_triton_flag("TRITON_INTERPRET"),
        cache=Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "strata_triton",
        print_autotuning=_triton_flag("TRITON_PRINT_AUTOTUNING"),
        switches={
            name: text.strip() for name, text in os.environ.items() if name.startswith("STRATA_") and text.strip()
        },
    )


current = functools.cache(read)
