"""A model's plan as plain data, without loading it."""

from __future__ import annotations

import functools
import sys
from dataclasses import replace
from typing import Any

from ..modelfile import ModelFile
from ..options import LoadOptions
from ..runtime.checking import read_checked
from ..runtime.experts.peer.workers import Workers
from ..runtime.experts.profile import ExpertProfiles
from ..runtime.planner.estimate import decode_speed, held_parts
from ..runtime.planner.layout import lay_out
from ..runtime.planner.plan import PeerPlan
from .target import Target


def plan_report(file: ModelFile, options: LoadOptions, target: Target | None = None) -> dict[str, Any]:
    """Given a `target`, the plan is for that machine, and has an estimate of its speed. Else it is for this one."""
    (model, _), machine = read_checked(file), (target or Target(options)).machine
    if file.is_downloaded:  # it refuses a profile of another model, which it knows by its weights
        ExpertProfiles(model, replace(options, save_expert_profile=None))
    (workers := Workers(model, options, machine.kind, starts_cards=False)).close()  # their offers are all it needs
    model, plan = lay_out(model, options, machine, workers.offers, loads=False)
    speed = decode_speed(model, plan, functools.partial(target.rate, file), target.has_avx512) if target else None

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
        "experts_in_a_layer": plan.needs.config.experts,
        "expert_parts": held_parts(plan),
        "estimated_decode_tok_s": speed,
        "expert_slots": sum(pool.slots for pool in plan.pools) if plan.pools else sum(plan.main_experts),
        "pinned_experts": plan.pinned_experts,
        "pageable_experts": sum(plan.pageable),
        "pin_limit": machine.ram.pinnable if machine.on_gpu and machine.ram.pinnable < sys.maxsize else None,
        "file_experts": plan.file_experts,
        "pools": [pool._asdict() for pool in plan.pools],
        "cards": [
            {"role": card.role, "device": card.machine.name, "vram_budget": card.budget}
            | {"vram_bytes": card.device_bytes, "vram": keyed(card.device_parts), "experts": sum(card.experts)}
            | (_duty(card) if isinstance(card, PeerPlan) else {})
            for card in plan.cards
        ],
        "idle_peers": [{"device": name, "why": why} for name, why in plan.idle_peers],
    }


def _duty(peer: PeerPlan) -> dict[str, Any]:
    network = {"round_trip_s": peer.network.round_trip, "bytes_per_s": peer.network.rate} if peer.network else None
    return {"takes_part_in": peer.duty, "why": peer.why, "ram_bytes": peer.ram_bytes, "network": network}
