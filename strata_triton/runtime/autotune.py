"""Tune the expert products of a model, and keep the results."""

from __future__ import annotations

import logging
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import device as devices
from ..kernels.backend import kernels_for
from ..modelfile import ModelFile
from ..models.tensors import expert_products
from ..support import settings
from ..support.errors import ArgumentError
from ..support.progress import progress

if TYPE_CHECKING:
    from ..kernels.tuning.problems import Outcome, Problem

_log = logging.getLogger(__name__)


class Layers(NamedTuple):
    products: list[tuple[tuple[str, ...], int, int]]  # types, rows and columns; the most used first
    experts: int
    used: int


_FLASH_NEXT = Layers(
    [
        *[(("IQ3_XXS",) * 2, 640, 2560), (("IQ4_NL",), 2560, 640), (("IQ2_S",) * 2, 640, 2560), (("Q2_0",), 2560, 640)],
        *[((name, name), 640, 2560) for name in ("IQ3_S", "IQ4_XS")],
    ],
    experts=512,
    used=10,
)


def layers_of(file: ModelFile | None) -> Layers:
    if file is None:
        return _FLASH_NEXT
    products, experts, used = expert_products(file)
    return Layers([product for product, _ in Counter(products).most_common()], experts, used)


def autotune(layers: Layers, device_name: str, seconds: float, again: bool) -> dict[str, Any]:
    """Tune what has no stored result yet, or all of it `again`. Each result is saved as soon as it is known."""
    deadline, device = time.monotonic() + seconds, devices.resolve(device_name)
    if device.type == "cpu" and not settings.current().interpret:
        raise ArgumentError("the CPU kernels have nothing to tune; run this on a GPU")
    kernels_for(device)  # says what is wrong if Triton cannot run here
    from ..kernels.parity.preparing import warn_of_target
    from ..kernels.tuning import choosing, table
    from ..kernels.tuning.problems import BUCKETS, Problem, Product
    from ..kernels.tuning.tuner import Tuner

    warn_of_target(device)
    key = table.Key.of(device)
    problems = [Problem(Product(*product), bucket) for product in layers.products for bucket in BUCKETS]
    results = {} if again else table.stored(key)
    table.add(key, {})  # a folder that cannot be written is reported before the work
    waiting, status = [problem for problem in problems if not results.get(problem)], "complete"
    with devices.using(device), progress("Tuning", 2 * len(waiting), _log.isEnabledFor(logging.INFO)) as advance:
        tuner = Tuner(device, deadline, advance)
        try:
            for product in dict.fromkeys(problem.product for problem in waiting):
                buckets = [problem.bucket for problem in waiting if problem.product == product]
                for problem, outcome in tuner.tune(product, layers.experts, layers.used, buckets):
                    table.add(key, {problem: outcome})
                    results[problem] = outcome
        except TimeoutError:
            status = "time limit"
        except KeyboardInterrupt:
            status = "interrupted"
        finally:
            choosing.forget()
    return key._asdict() | {
        "file": str(key.path),
        "status": status,
        "results": [_report(problem, results[problem]) for problem in problems if problem in results],
        "untuned": sum(problem not in results for problem in problems),
        "skipped": [
            {"product": str(problem.product), "load": problem.bucket.name, "path": choice.path}
            | {"tile": choice.tile._asdict(), "reason": reason}
            for problem, choice, reason in tuner.skipped
        ],
    }


def _report(problem: Problem, outcome: Outcome) -> dict[str, Any]:
    from ..kernels.tuning.problems import fastest
    from ..kernels.tuning.table import as_record

    best = fastest(outcome) if outcome else None
    gain = outcome["onemkl"].microseconds / outcome[best].microseconds if best and "onemkl" in outcome else None
    return {"product": str(problem.product)} | as_record(problem, outcome) | {"best": best, "speedup": gain}
