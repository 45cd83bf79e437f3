"""Wait for something that is due within microseconds, where waking a sleeping thread would take longer than that."""

from __future__ import annotations

import ctypes
import sys
import time
from collections.abc import Callable

_SPINNING = 10e-3  # seconds before the thread sleeps between two looks
# Unlike os.sched_yield, these let other Python threads run too.
_give_way = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined]


def spin_until(condition: Callable[[], object], seconds: float, meanwhile: Callable[[], object] = tuple) -> bool:
    """Return whether a condition comes to hold within so many seconds. `meanwhile` is called between the looks."""
    began = time.perf_counter()
    while not condition():
        if (waited := time.perf_counter() - began) > seconds:
            return bool(condition())  # this process may have been stopped, and not the other
        meanwhile()
        if waited > _SPINNING:
            time.sleep(1e-5)
        else:
            _give_way()
    return True
