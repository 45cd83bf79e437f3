"""A model's plan as plain data, without loading it."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from .. import device as devices
from ..modelfile import ModelFile
from ..models import read_model
from ..options import LoadOptions
from ..runtime.experts.profile import ExpertProfiles
from ..runtime.planner.layout import lay_out
from ..runtime.planner.machine import Machine
from ..support.errors import DeviceError


def plan_report(file: ModelFile, options: LoadOptions) -> dict[str, Any]:
    model, machine = read_model(file), _machine(options)
    ExpertProfiles(model, replace(options, save_expert_profile=None))  # it refuses a profile of another model
    _, plan = lay_out(model, options, machine)

    def keyed(parts: dict[str, int]) -> dict[str, int]:
        return {name.lower().replace(" ", "_"): size for name, size in parts.items()}

    return {
        "device": machine.name,
        "present": machine.present,
        "context": plan.context,
        "parallel": plan.parallel,
        "kv_limit": plan.kv_limit,
        "prefill": plan.prefill,
        "short_read": plan.short_read,
        "vram_budget": plan.budget,
        "vram_reserve": plan.reserve,
        "vram_bytes": plan.device_bytes,
        "vram": keyed(plan.device_parts),
        "mapped_bytes": plan.mapped_bytes,
        "borrowed_bytes": plan.borrowed_bytes,
        "ram_headroom": plan.headroom,
        "ram_bytes": sum(plan.host_parts.values()),
        "ram": keyed(plan.host_parts),
        "file_bytes": plan.needs.raw_bytes(plan.file_counts),
        "experts": plan.all_experts,
        "expert_slots": sum(pool.slots for pool in plan.pools) if plan.pools else sum(plan.main_experts),
        "pinned_experts": plan.pinned_experts,
        "pageable_experts": sum(plan.pageable),
        "pin_limit": machine.ram.pinnable if machine.on_gpu and machine.ram.pinnable < sys.maxsize else None,
        "file_experts": plan.file_experts,
        "pools": [pool._asdict() for pool in plan.pools],
        "cards": [
            {"role": card.role, "device": card.machine.name, "vram_budget": card.budget}
            | {"vram_bytes": card.device_bytes, "vram": keyed(card.device_parts), "experts": sum(card.experts)}
            for card in plan.cards
        ],
    }


def _machine(options: LoadOptions) -> Machine:
    """Return this machine, unless `vram` is given for a card that it lacks."""
    asked = str(options.device).strip().lower()
    try:
        device = devices.resolve(options.device)
    except DeviceError as error:
        if options.vram is None:
            raise DeviceError(f"{error}; or give --vram to plan for a card that is not here") from error
        return Machine.imagined(asked.partition(":")[0], options.vram, options.ram)
    if options.vram is None or asked.startswith("cpu"):
        return Machine.of(device)
    if device.type == "cpu":
        return Machine.imagined("cuda", options.vram, options.ram)  # whose driver takes more
    if options.vram > 1.1 * devices.capabilities(device)["vram_mib"] * 2**20:  # a card has a little under its name
        return Machine.imagined(device.type, options.vram, options.ram)
    return Machine.of(device)
