"""Plan each quantization of a repository from its headers, and recommend one."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..modelfile import ModelFile, hub
from ..modelfile.shards import open_on_hub
from ..options import LoadOptions
from ..support.errors import DeviceError, ModelFileError
from ..support.progress import progress
from .plan_report import plan_report
from .target import Target

Entry = dict[str, Any]

_MOST_BITS = 9  # for each weight; more than Q8_0 has gives no better text
_AMPLE_SPEED, _SLOW_SPEED = 30, 10  # tokens per second
_LEAST_OF_THE_FASTEST = 2 / 3  # between those two, a more precise file may cost so much of the speed


def compare(repository: hub.Repository, options: LoadOptions, target: Target) -> dict[str, Any]:
    """Return the models, smallest first, and the name of the recommended one."""
    models, entries = repository.models(), []
    with progress("Reading headers", len(models)) as advance:
        for name, first_shard in models.items():
            entries.append({"model": name} | _entry(repository, first_shard, options, target))
            advance(1)
    entries.sort(key=lambda entry: entry["bytes"] or 0)
    _mark_variants(entries)
    machine = target.machine
    return {
        "device": machine.name,
        "free_vram": (options.vram or machine.vram) if machine.on_gpu else None,
        "free_ram": options.ram if machine.ram.free == sys.maxsize else machine.ram.free,
        "quantizations": entries,
        "recommended": recommend(entries),
    }


def _entry(repository: hub.Repository, first_shard: str, options: LoadOptions, target: Target) -> Entry:
    """A fault of one file becomes its `problem`. One of the hub's, which all would have, is raised."""
    entry: Entry = dict.fromkeys(["bytes", "bits_per_weight", "plan", "problem"]) | {"missing_disk_bytes": 0}
    try:
        shards = repository.shards_of(first_shard)
        entry |= {"bytes": sum(shard.size for shard in shards), "missing_disk_bytes": hub.missing_space(shards)}
        file = open_on_hub(shards)
        with _without_warnings():
            entry |= {"bits_per_weight": _bits_per_weight(file), "plan": plan_report(file, options, target)}
    except hub.HubError:
        raise
    except (ModelFileError, DeviceError) as error:
        entry["problem"] = str(error)
    return entry


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The planner's warnings are about a load, and would not say of which file."""
    logs = [logging.getLogger(f"strata_triton.{name}") for name in ("runtime", "models")]
    with contextlib.ExitStack() as stack:
        for log in logs:
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


def _bits_per_weight(file: ModelFile) -> float:
    """Count the experts alone if there are any, since a large look-up table would hide them."""
    tensors = [tensor for name, tensor in file.tensors.items() if "_exps" in name] or list(file.tensors.values())
    return 8 * sum(tensor.data.size for tensor in tensors) / max(sum(math.prod(tensor.shape) for tensor in tensors), 1)


def _mark_variants(entries: list[Entry]) -> None:
    """A file with another number of experts than most have is another model, such as a pruned one."""
    counts = Counter(entry["plan"]["experts_in_a_layer"] for entry in entries if entry["plan"])
    usual = max(counts, key=lambda experts: (counts[experts], experts), default=None)
    for entry in entries:
        entry["is_variant"] = bool(entry["plan"]) and entry["plan"]["experts_in_a_layer"] != usual


def recommend(entries: list[Entry]) -> str | None:
    """Name the model with the most bits that runs, fits the disk, and is fast enough. If none is, name the fastest."""
    usable = [entry for entry in entries if entry["plan"] and not entry["missing_disk_bytes"]]
    if not usable:
        return None
    usable = [entry for entry in usable if not entry["is_variant"]] or usable
    usable = [entry for entry in usable if entry["bits_per_weight"] <= _MOST_BITS] or usable

    def speed(entry: Entry) -> float:
        return float(entry["plan"]["estimated_decode_tok_s"] or 0)

    fastest = max(map(speed, usable))
    least = min(max(_LEAST_OF_THE_FASTEST * fastest, _SLOW_SPEED), _AMPLE_SPEED, fastest)
    fast_enough = [entry for entry in usable if speed(entry) >= least]
    return str(max(fast_enough, key=lambda entry: (entry["bits_per_weight"], entry["bytes"]))["model"])
