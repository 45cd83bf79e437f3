"""Work out a plan from byte counts before anything is allocated: on Arc, too much hangs the host."""

from __future__ import annotations

import logging
from collections import defaultdict
from dataclasses import replace

from ..kernels.paths import PathRules
from ..support.errors import ArgumentError, DeviceError
from ..support.sizes import GIB, MIB, size_text
from .machine import Machine
from .needs import Needs
from .options import LoadOptions
from .plan import Plan, Pool

_log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 8192
SHORT_READ = 16  # tokens; on an H100 two windows beat a chunk, and three lose to it
_GPU_PREFILL, _CPU_PREFILL, _LEAST_PREFILL = 4096, 512, 64
_LIBRARY_BYTES = 256 * MIB  # an allowance for the vendor's GEMM, with its code and workspace
_LEAST_HEADROOM, _HEADROOM_SHARE = 4 * GIB, 0.1


def make_plan(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """For one card. Raises if the model cannot fit."""
    return pin(fit(needs, options, machine), options)


def fit(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """The card's part."""
    context = options.context or min(DEFAULT_CONTEXT, needs.config.trained_context)
    if context > needs.config.trained_context:
        _log.warning("the model was trained on %d tokens, so text may be poor past that", needs.config.trained_context)
    if context > (longest := needs.longest_context(machine.largest_allocation)):
        raise DeviceError(
            f"a layer's cache for {context} tokens passes the card's limit for one allocation; "
            f"lower context to {longest}"
        )
    prefill = min(options.prefill or (_GPU_PREFILL if machine.on_gpu else _CPU_PREFILL), context)
    if prefill > (most := needs.longest_chunk(machine.largest_allocation)):
        _log.warning("prefill is lowered to %d, or a buffer would pass the card's limit for one allocation", most)
        prefill = most

    budget, reserve = _budget(options, machine)
    may_use_library = machine.on_gpu and PathRules.given(options.prompt_path).path in ("onemkl", "xmx-staged")
    spec = min(options.spec, context) if options.draft else 1
    plan = Plan(needs, machine, context, prefill, budget, reserve, _LIBRARY_BYTES * may_use_library, spec=spec)
    may_share = options.switch("verify_stepped") and (
        machine.on_gpu if options.cpu_share == "auto" else options.cpu_share
    )
    plan = place(replace(plan, may_share=bool(may_share)), options)
    while _shortfall(plan, options) and options.prefill is None and plan.prefill > _LEAST_PREFILL:
        plan = place(replace(plan, prefill=plan.prefill // 2), options)
    if _shortfall(plan, options):
        raise _refusal(plan, options)
    if plan.prefill < prefill:
        _log.warning(
            "prefill is lowered to %d to fit, so prompts are slower; a shorter context leaves more", plan.prefill
        )
    usual = SHORT_READ if plan.pools and machine.on_gpu else 0
    return replace(plan, short_read=usual if options.short_read is None else options.short_read)


def _budget(options: LoadOptions, machine: Machine) -> tuple[int, int]:
    """And the reserve. One that is asked for comes out of `vram` too; the usual one only out of what is free."""
    limit = machine.vram if options.vram is None else min(options.vram, machine.vram)
    if options.vram_reserve_mib is not None:
        return max(limit - options.vram_reserve_mib * MIB, 0), options.vram_reserve_mib * MIB
    return max(min(limit, machine.vram - machine.usual_reserve), 0), machine.usual_reserve


def spare_bytes(plan: Plan, options: LoadOptions) -> int:
    """Of the budget. With `vram`, the CPU stands in for a card, and its mapped weights count."""
    return plan.budget - plan.device_bytes + (plan.mapped_bytes if options.vram is None else 0)


def _shortfall(plan: Plan, options: LoadOptions) -> int:
    return max(-spare_bytes(plan, options), 0)


def place(plan: Plan, options: LoadOptions) -> Plan:
    """All resident if that fits. Otherwise a cache, whose slots lend a prompt what the card lacks."""
    resident, wanted = replace(plan, pools=(), borrowed_bytes=0), options.expert_cache
    if (wanted is None or wanted >= resident.expert_bytes) and not _shortfall(resident, options):
        return resident
    if wanted is not None and wanted < (least := min(shape.file_bytes for shape in plan.needs.shapes)):
        raise ArgumentError(f"expert_cache is {wanted} bytes, which holds no expert; raise it to {least} or more")

    def with_slots(size: int) -> Plan:
        cached = replace(resident, pools=_allot(plan.needs, size))
        lent = min(_shortfall(cached, options), cached.expert_bytes, cached.prompt_bytes(plan.prefill))
        return replace(cached, borrowed_bytes=lent)

    if wanted is not None:
        return with_slots(wanted)
    # Slots that a prompt borrows cost nothing. Above those, spare slots make the total uneven: hence the search.
    high = resident.expert_bytes
    low = min(with_slots(0).prompt_bytes(plan.prefill), high)
    while high - low > 1:
        middle = (low + high + 1) // 2
        low, high = (low, middle) if _shortfall(with_slots(middle), options) else (middle, high)
    return with_slots(low)


def _allot(needs: Needs, size: int) -> tuple[Pool, ...]:
    """Each pool gets the same share of its experts, and what is left goes to those that rounding took most from."""
    layers = defaultdict(list)
    for layer, shape in enumerate(needs.shapes):
        layers[shape.slot_bytes].append(layer)
    experts = {slot: len(own) * needs.config.experts for slot, own in layers.items()}
    whole = sum(slot * count for slot, count in experts.items())
    slots = {slot: min(count * size // whole, count) for slot, count in experts.items()}
    left = size - sum(slot * count for slot, count in slots.items())
    for slot in sorted(slots, key=lambda slot: -(experts[slot] * size % whole)):
        if slot <= left and slots[slot] < experts[slot]:
            slots[slot], left = slots[slot] + 1, left - slot
    return tuple(Pool(slot, tuple(own), slots[slot]) for slot, own in layers.items())


def _refusal(plan: Plan, options: LoadOptions) -> DeviceError:
    short, machine, parts = _shortfall(plan, options), plan.machine, plan.device_parts
    remedies = []
    if limited := options.vram is not None and options.vram <= machine.vram - plan.reserve:
        remedies.append(f"raise vram to {-(-((options.vram or 0) + short) // MIB)}MiB")
    elif machine.on_gpu:
        remedies.append("close what else uses the card")
    if plan.reserve >= short and (options.vram_reserve_mib or not limited):
        remedies.append(f"lower vram_reserve_mib to {(plan.reserve - short) // MIB}")
    if options.expert_cache is not None and plan.expert_bytes > short:
        remedies.append("lower expert_cache")
    if plan.needs.draft_bytes:
        remedies.append("use draft None")
    if plan.cache_bytes > short:
        remedies.append("lower context")
    if options.prefill and plan.prompt_bytes(plan.prefill) > short:
        remedies.append("lower prefill")
    remedies.append("use a smaller quantization" + " or device 'cpu'" * machine.on_gpu)
    listed = ", ".join(f"{name} {size_text(size)}" for name, size in parts.items() if size)
    have = f"vram allows {size_text(plan.budget)}" if limited else f"{size_text(plan.budget)} are free"
    return DeviceError(
        f"the model needs {size_text(plan.budget + short)} on {machine.name} with a context of {plan.context}, "
        f"but {have}, which is {size_text(short)} short ({listed}); {', or '.join(remedies)}"
    )


def pin(plan: Plan, options: LoadOptions) -> Plan:
    """Whole layers come first: the host must step in at each layer that has an expert only in the file."""
    machine, given = plan.machine, options.switch("resident_headroom_gib")
    usual = max(_LEAST_HEADROOM, int(_HEADROOM_SHARE * machine.ram.total))
    plan = replace(plan, headroom=usual if given is None else int(given * GIB))
    free = machine.ram.free if machine.on_gpu else machine.vram
    if (taken := plan.taken_ram) > free and machine.present:
        raise DeviceError(
            f"the model needs {size_text(taken)} of RAM before any expert is pinned, but {size_text(free)} are free, "
            f"which is {size_text(taken - free)} short; lower context, close other programs, or raise the "
            "container's memory limit"
        )
    if not plan.pools:
        return plan

    room, whole = plan.spare_ram, plan.needs.raw_bytes(plan.own_experts)
    wanted = options.ram if options.ram is not None else whole * (machine.on_gpu or options.resident_experts)
    if options.resident_experts and min(room, wanted) < whole:
        limit, remedy = ("ram allows", "raise ram") if wanted < room else ("RAM has room for", "free some")
        raise DeviceError(
            f"resident_experts pins {size_text(whole)}, but {limit} {size_text(min(room, wanted))}, which is "
            f"{size_text(whole - min(room, wanted))} short; {remedy}, lower STRATA_RESIDENT_HEADROOM_GIB "
            f"(now {plan.headroom / GIB:.1f}), or leave out resident_experts to read the rest from the file"
        )
    lacks_ram = room < min(wanted, whole) and machine.present
    if lacks_ram and not options.helpers:
        _log.warning(
            "RAM has room for %s of the experts' %s, so the rest are read from the file, which is slower; "
            "STRATA_RESIDENT_HEADROOM_GIB leaves %.1f free",
            *(size_text(room), size_text(whole), plan.headroom / GIB),
        )
    left, pinned = min(room, wanted), 0
    for shape, own in zip(plan.needs.shapes, plan.own_experts, strict=True):
        count = min(left // shape.raw_bytes, own)
        pinned, left = pinned + count, left - count * shape.raw_bytes
        if count < own:
            break
    return replace(plan, pinned_experts=pinned, lacks_ram=lacks_ram)
