"""Estimate a plan's decode speed from the bytes that a token reads, and the rates of the places that hold them.

The constants are fitted to the machines of docs/performance.md, which has the errors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ...models.base import CausalLM
from ...models.finder import FileTensor
from .needs import weight_bytes
from .plan import Plan

Rate = Callable[[str], float]  # bytes per second of "vram", "bus", "ram" or "disk"; or the number of "cores"

# What a block costs besides its bytes: launches on a GPU, Python on the CPU, and graph breaks for a CPU share.
GPU_BLOCK_SECONDS, _CPU_BLOCK_SECONDS, SHARED_BLOCK_SECONDS = 22e-6, 350e-6, 60e-6
# What decode's small reads reach of a long copy's rate.
VRAM_EFFICIENCY, BUS_EFFICIENCY, RAM_EFFICIENCY, DISK_EFFICIENCY = 0.7, 0.8, 0.75, 0.65
_AVX2_WEIGHTS, _AVX512_WEIGHTS = 11.5e9, 22e9  # that one core multiplies in a second
_CODEBOOK_COST = 2  # of a weight of IQ1, IQ2 or IQ3, over another's
CORE_SHARE_BYTES = 2.5e9  # of missing experts that one core computes in a second, beside a GPU
SKEW = 0.12  # tiers that hold a part p of the experts serve p ** SKEW of the routes


def held_parts(plan: Plan) -> dict[str, float]:
    """Return the part of the experts' bytes that lies in each tier. The CPU's RAM is the page cache."""
    sizes = {tier: plan.needs.raw_bytes(counts) for tier, counts in plan.tier_counts.items()}
    total = max(sum(sizes.values()), 1)
    if not plan.holds_experts:
        room = plan.machine.ram.free - plan.taken_ram + plan.prefix_cache - plan.weight_bytes
        sizes["file"] = min(max(sizes["ram"] - room, 0), sizes["ram"])
        sizes["ram"] -= sizes["file"]
    return {tier: size / total for tier, size in sizes.items()}


def decode_speed(model: CausalLM, plan: Plan, rate: Rate, has_avx512: bool = False) -> float | None:
    """Return the tokens per second of one short conversation, without drafts.

    There is no figure with further cards, or where the CPU stands in for a card.
    """
    if plan.cards or (plan.holds_experts and not plan.machine.on_gpu):
        return None
    model, needs, held = model.with_draft_head(None), plan.needs, held_parts(plan)
    # A looped block is listed, and read, once for each pass.
    in_blocks = [block.walk() for block in model.blocks]
    once = {layer for layers in in_blocks for layer in layers}
    groups = [*in_blocks, [layer for layer in model.walk() if layer not in once]]
    dense = sum(weight_bytes(layers, needs.repacked) for layers in groups)
    routed = needs.config.top_k * sum(needs.shapes[layer].raw_bytes for layer in needs.visits)

    def missed(part: float) -> float:
        """Return the bytes of a token's experts that lie outside the hottest `part`."""
        return routed * (1 - math.pow(min(part, 1), SKEW))

    seconds = missed(1 - held["file"]) / (DISK_EFFICIENCY * rate("disk")) if held["file"] else 0.0
    if not plan.machine.on_gpu:
        weights = _weights(tensor for layers in groups for layer in layers for tensor in layer.tensors)
        weights += sum(_weights(moe.experts) * moe.top_k / needs.config.experts for moe in model.moe_visits)
        multiplied = rate("cores") * (_AVX512_WEIGHTS if has_avx512 else _AVX2_WEIGHTS)
        work = max((dense + routed) / (RAM_EFFICIENCY * rate("ram")), weights / multiplied)
        return 1 / (seconds + len(in_blocks) * _CPU_BLOCK_SECONDS + work)

    seconds += len(in_blocks) * GPU_BLOCK_SECONDS + (dense + routed) / (VRAM_EFFICIENCY * rate("vram"))
    if plan.pools:
        size, bus = missed(held["vram"]), BUS_EFFICIENCY * rate("bus")
        ways = [size / bus]
        if plan.may_use_cpu and held["ram"]:
            both = min(bus + CORE_SHARE_BYTES * rate("cores"), rate("ram"))
            ways.append(len(in_blocks) * SHARED_BLOCK_SECONDS + size / both)
        seconds += min(ways)
    return 1 / seconds


def _weights(tensors: Iterable[FileTensor]) -> float:
    """Count weights, by what they cost a core."""
    total = 0.0
    for tensor in tensors:
        cost = _CODEBOOK_COST if tensor.kind.name.startswith(("IQ1", "IQ2", "IQ3")) else 1
        total += cost * math.prod(tensor.data.shape[:2]) * tensor.columns
    return total
