"""Tune the expert matmuls of a model, and keep the results."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import device as devices
from ..kernels.activation import SILU, Activation
from ..kernels.backend import kernels_for
from ..kernels.epilogue import PLAIN_FORM, EpilogueForm
from ..modelfile import ModelFile
from ..modelfile.metadata import ANOTHER_CONVERSION
from ..models import read_model
from ..models.finder import FileTensor, TensorFinder
from ..models.layers.moe import find_experts
from ..support import settings
from ..support.errors import ArgumentError, ModelFileError
from ..support.progress import progress

if TYPE_CHECKING:
    from ..kernels.tuning.problems import Outcome, Problem

_log = logging.getLogger(__name__)

Matmul = tuple[tuple[str, ...], int, int]  # types, rows and columns


class Layers(NamedTuple):
    matmuls: list[Matmul]  # the most used first
    experts: int
    top_k: int
    forms: Mapping[Matmul, EpilogueForm] = {}  # the epilogue that each is timed with, which is its most used


_FLASH_NEXT = Layers(
    [
        *[(("IQ3_XXS",) * 2, 640, 2560), (("IQ4_NL",), 2560, 640), (("IQ2_S",) * 2, 640, 2560), (("Q2_0",), 2560, 640)],
        *[((name, name), 640, 2560) for name in ("IQ3_S", "IQ4_XS")],
    ],
    experts=512,
    top_k=10,
)


def _activation_of(file: ModelFile) -> Activation:
    """Return the experts' activation. Only the architecture knows it, so a model that cannot run gets SwiGLU."""
    try:
        return next((layer.activation for layer in read_model(file).moe_layers), SILU)
    except ModelFileError:
        return SILU


def _matmul_of(parts: Sequence[FileTensor], activation: Activation) -> tuple[Matmul, EpilogueForm]:
    first, last, gated = parts[0], parts[-1], len(parts) == 2
    scaled, biased = (bool(first.scale), gated and bool(last.scale)), (bool(first.bias), gated and bool(last.bias))
    matmul = tuple(part.kind.name for part in parts), first.data.shape[1], first.columns
    return matmul, EpilogueForm(activation, scaled, biased)


def layers_of(file: ModelFile | None) -> Layers:
    """List a file's expert matmuls. All architectures name those tensors alike, so even an unsupported one will do."""
    if file is None:
        return _FLASH_NEXT
    keys, finder, experts, activation = file.metadata, TensorFinder(file), 0, _activation_of(file)
    prefix, found = keys.text("general.architecture"), list[tuple[Matmul, EpilogueForm]]()
    for name, tensor in file.tensors.items():
        if name.endswith(".ffn_down_exps.weight") and len(tensor.shape) == 3:
            block, (experts, width, inner) = name.removesuffix("ffn_down_exps.weight"), tensor.shape
            if not experts * width * inner:
                raise keys.error(f"tensor {name!r} is empty; {ANOTHER_CONVERSION}")
            gate, up, down = find_experts(finder, block, experts, width, inner, biased=True)
            found += [_matmul_of([gate, up], activation), _matmul_of([down], SILU)]
    if not found:
        raise keys.error("it has no routed experts, and only those are tuned; name a mixture-of-experts model")
    top_k = keys.largest(f"{prefix}.expert_used_count", most=experts)
    matmuls = [matmul for matmul, _ in Counter(matmul for matmul, _ in found).most_common()]
    return Layers(matmuls, experts, top_k, dict(pair for pair, _ in reversed(Counter(found).most_common())))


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
    problems = [Problem(Product(*product), bucket) for product in layers.matmuls for bucket in BUCKETS]
    results = {} if again else choosing.still_usable(device, table.stored(key))
    table.add(key, {})  # a folder that cannot be written is reported before the work
    waiting, status = [problem for problem in problems if not results.get(problem)], "complete"
    with devices.using(device), progress("Tuning", 2 * len(waiting), _log.isEnabledFor(logging.INFO)) as advance:
        tuner = Tuner(device, deadline, advance)
        try:
            for product in dict.fromkeys(problem.product for problem in waiting):
                buckets = [problem.bucket for problem in waiting if problem.product == product]
                form = layers.forms.get(product, PLAIN_FORM)
                for problem, outcome in tuner.tune(product, layers.experts, layers.top_k, buckets, form):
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
