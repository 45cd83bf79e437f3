"""Environment switches, read once."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    interpret: bool  # run the Triton kernels on CPU tensors, in place of the numba ones


@functools.cache
def current() -> Settings:
    return Settings(interpret=os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y"))
