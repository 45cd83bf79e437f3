"""Plan for one card and its host. This comes before any allocation, since an overfilled Arc hangs the host."""

from __future__ import annotations

import logging
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...options import LEAST_PARALLEL, LoadOptions
from ...support.errors import ArgumentError, DeviceError
from ...support.sizes import GIB, MIB, size_text
from .conversations import FIRST_CONTEXT, has_ram_for, least_prefix_cache, longest_context
from .machine import Machine
from .needs import Needs
from .plan import Plan, Pool, spare_bytes
from .spreading import spread

_log = logging.getLogger(__name__)

SHORT_READ = 16  # tokens; on an H100 two batches through the decode kernels beat a chunk, and three lose to it
_GPU_PREFILL, _CPU_PREFILL, _LEAST_PREFILL = 4096, 512, 64
_LIBRARY_BYTES = 256 * MIB  # an allowance for the vendor's GEMM, with its code and workspace
# A default context beyond this length may cost only such a part of the slots, in RoPE tables and spare slots.
_AMPLE_CONTEXT, _MOST_LOSS = 65536, 0.04
_LEAST_HEADROOM, _HEADROOM_SHARE = 4 * GIB, 0.1


def make_plan(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """Plan the card's memory and then the host's. Raise if the model cannot fit."""
    return fill_ram(with_groups(fit(needs, options, machine), options), options)


def fit(needs: Needs, options: LoadOptions, machine: Machine) -> Plan:
    """Fit the model into the card's budget, with shorter prefill chunks if it must."""
    context = options.context or min(FIRST_CONTEXT, needs.config.trained_context)
    if context > needs.config.trained_context:
        _log.warning("the model was trained on %d tokens, so text may be poor past that", needs.config.trained_context)
    if context > (longest := needs.longest_context(machine.largest_allocation)):
        raise DeviceError(
            f"the RoPE table for {context} tokens passes the card's limit for one allocation; "
            f"lower context to {longest}"
        )
    prefill = min(options.prefill or (_GPU_PREFILL if machine.on_gpu else _CPU_PREFILL), context)
    if prefill > (most := needs.longest_chunk(machine.largest_allocation)):
        _log.warning("prefill is lowered to %d, or a buffer would pass the card's limit for one allocation", most)
        prefill = most

    budget, reserve = budget_of(options, machine)
    may_use_library = machine.on_gpu and options.prompt_path in ("onemkl", "xmx-staged")
    spec = min(options.spec, context) if options.draft else 1
    wants_cpu = machine.on_gpu and not needs.exact if options.cpu_share == "auto" else options.cpu_share != 0
    plan = Plan(needs, machine, context, prefill, budget, reserve, _LIBRARY_BYTES if may_use_library else 0, spec=spec)
    plan = replace(plan, may_use_cpu=wants_cpu and options.verify_stepped, headroom=headroom_of(options, machine))
    plan = replace(plan, parallel=options.parallel or LEAST_PARALLEL)
    plan = place(replace(plan, prefix_cache=least_prefix_cache(plan, options)), options)
    if plan.pools and 0 < min(plan.spare_ram, wanted_ram(plan, options)) < needs.raw_bytes(plan.main_experts):
        plan = place(replace(plan, swaps=True), options)
    while _shortfall(plan, options) and options.prefill is None and plan.prefill > _LEAST_PREFILL:
        plan = place(replace(plan, prefill=plan.prefill // 2), options)
    if _shortfall(plan, options):
        raise _refusal(plan, options)
    if plan.prefill < prefill:
        _log.warning(
            "prefill is lowered to %d to fit, so prompts are slower; a shorter context leaves more", plan.prefill
        )
    if plan.pools and options.context is None:
        plan = with_borrowed_context(plan, options)
    usual = SHORT_READ if plan.pools and machine.on_gpu else 0
    return replace(plan, short_read=usual if options.short_read is None else options.short_read)


def with_borrowed_context(plan: Plan, options: LoadOptions) -> Plan:
    """Lengthen the context as far as the KV cache can borrow slots for it, or use what `expert_cache` leaves."""

    def placed(context: int) -> Plan:
        return place(replace(plan, context=context), options)

    def fits(context: int) -> bool:
        longer = placed(context)
        if options.expert_cache is None:
            is_dear = context > _AMPLE_CONTEXT and longer.expert_bytes < (1 - _MOST_LOSS) * plan.expert_bytes
            takes_slots = longer.kv_bytes > plan.kv_bytes or is_dear
        else:
            takes_slots = longer.borrowed_bytes > 0 and not plan.borrowed_bytes
        return not (_shortfall(longer, options) or takes_slots) and has_ram_for(longer, plan)

    return placed(longest_context(plan, fits))


def budget_of(options: LoadOptions, machine: Machine) -> tuple[int, int]:
    """Return the VRAM that the plan may use, and the reserve. Only one that the user names comes out of `vram`."""
    limit = machine.vram if options.vram is None else min(options.vram, machine.vram)
    if options.vram_reserve_mib is not None:
        return max(limit - options.vram_reserve_mib * MIB, 0), options.vram_reserve_mib * MIB
    return max(min(limit, machine.vram - machine.usual_reserve), 0), machine.usual_reserve


def headroom_of(options: LoadOptions, machine: Machine) -> int:
    if options.resident_headroom_gib is None:
        return max(_LEAST_HEADROOM, int(_HEADROOM_SHARE * machine.ram.total))
    return int(options.resident_headroom_gib * GIB)


def wanted_ram(plan: Plan, options: LoadOptions) -> int:
    """Return the bytes of experts that the options allow in RAM."""
    if options.ram is not None:
        return options.ram
    return plan.needs.raw_bytes(plan.main_experts) if plan.machine.on_gpu or options.resident_experts else 0


def with_groups(plan: Plan, options: LoadOptions) -> Plan:
    """Set aside for groups of chunks what the budget has left, as it has if `expert_cache` limits the slots."""
    if not plan.pools or plan.peers_prefill or options.expert_cache is None:
        return plan
    wanted = plan.prompt_bytes(plan.prefill, chunks=plan.most_chunks) - plan.prompt_bytes(plan.prefill)
    spare = spare_bytes(plan, options)
    return replace(plan, group_bytes=min(wanted, spare, plan.spare_ram if plan.machine.shares_ram else spare))


def _shortfall(plan: Plan, options: LoadOptions) -> int:
    return max(-spare_bytes(plan, options), 0)


def place(plan: Plan, options: LoadOptions) -> Plan:
    """Keep all experts resident if they fit. Otherwise plan a cache, which lends prefill the room that it lacks."""
    resident, wanted = replace(plan, pools=(), borrowed_bytes=0), options.expert_cache
    if not plan.needs.layers:
        return resident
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
    """Divide a cache into pools. Each layer brings its pool the same fraction of its experts, once for each pass."""
    layers = defaultdict(list)
    for layer, shape in enumerate(needs.shapes):
        layers[shape.slot_bytes, shape.raw_bytes].append(layer)
    alike = Counter((sizes, needs.passes[layer]) for sizes, members in layers.items() for layer in members)
    limits, slots = [count * needs.config.experts for count in alike.values()], Counter[tuple[int, int]]()
    counts = spread(limits, [slot_bytes for (slot_bytes, _), _ in alike], size, [passes for _, passes in alike])
    for (sizes, _), count in zip(alike, counts, strict=True):
        slots[sizes] += count
    return tuple(Pool(sizes[0], tuple(members), slots[sizes]) for sizes, members in layers.items())


def _refusal(plan: Plan, options: LoadOptions) -> DeviceError:
    """Explain why a plan does not fit."""
    short, machine = _shortfall(plan, options), plan.machine
    limited = options.vram is not None and options.vram <= machine.vram - plan.reserve
    listed = ", ".join(f"{name} {size_text(size)}" for name, size in plan.device_parts.items() if size)
    have = f"vram allows {size_text(plan.budget)}" if limited else f"{size_text(plan.budget)} are free"
    why = "" if plan.needs.layers else ", and it has no experts that could stay in RAM"
    remedies = ", or ".join(_remedies(plan, options, limited))
    return DeviceError(
        f"the model needs {size_text(plan.budget + short)} on {machine.name} with a context of {plan.context}, "
        f"but {have}, which is {size_text(short)} short ({listed}){why}; {remedies}"
    )


def _remedies(plan: Plan, options: LoadOptions, limited: bool) -> Iterator[str]:
    """Yield each change that could make up the shortfall. The budget may be `limited` by `vram`."""
    short, machine, needs = _shortfall(plan, options), plan.machine, plan.needs
    beyond_free = plan.budget + short + plan.reserve - machine.vram
    raise_vram = f"raise vram to {-(-((options.vram or 0) + short) // MIB)}MiB"
    if limited and (beyond_free <= 0 or not machine.present):
        yield raise_vram
    elif machine.on_gpu and beyond_free <= machine.taken:
        yield "close what else uses the card" + (f" and {raise_vram}" if limited else "")
    if plan.reserve >= short and (options.vram_reserve_mib or not limited):
        yield f"lower vram_reserve_mib to {(plan.reserve - short) // MIB}"
    if options.expert_cache is not None and plan.expert_bytes > short:
        yield "lower expert_cache"
    with_head = needs.draft_bytes + needs.step_bytes(plan.step_rows, plan.most_drafts) + plan.cache_bytes  # at most
    if needs.draft_bytes and with_head > short:
        yield "use draft None"
    if plan.cache_bytes - needs.layout.state_bytes > short:
        yield "lower context"
    if options.prefill and plan.prompt_bytes(plan.prefill) > short:
        yield "lower prefill"
    yield "use a smaller quantization" + (" or device 'cpu'" if machine.on_gpu else "")


def fill_ram(plan: Plan, options: LoadOptions) -> Plan:
    """Choose how many experts RAM holds, and how many of those are pinned."""
    machine, needs = plan.machine, plan.needs
    free = machine.ram.free if machine.on_gpu else machine.vram
    if (taken := plan.taken_ram) > free and machine.present:
        raise DeviceError(
            f"the model needs {size_text(taken)} of RAM before any expert is pinned, but {size_text(free)} are free, "
            f"which is {size_text(taken - free)} short; lower {'prefix_cache' if options.prefix_cache else 'context'}, "
            "close other programs, or raise the container's memory limit"
        )
    if not plan.pools:
        return plan

    room, wanted, whole = plan.spare_ram, wanted_ram(plan, options), needs.raw_bytes(plan.main_experts)
    if options.resident_experts and min(room, wanted) < whole:
        limit, remedy = ("ram allows", "raise ram") if wanted < room else ("RAM has room for", "free some")
        raise DeviceError(
            f"resident_experts pins {size_text(whole)}, but {limit} {size_text(min(room, wanted))}, which is "
            f"{size_text(whole - min(room, wanted))} short; {remedy}, lower STRATA_RESIDENT_HEADROOM_GIB "
            f"(now {plan.headroom / GIB:.1f}), or leave out resident_experts to read the rest from the file"
        )

    # First come as many as the slots have no room for, and then copies of the others.
    sizes, size = [shape.raw_bytes for shape in needs.shapes], min(room, wanted)
    cached = [min(counts) for counts in zip(plan.slot_counts, plan.main_experts, strict=True)]
    uncached = [count - slots for count, slots in zip(plan.main_experts, cached, strict=True)]
    first = spread(uncached, sizes, size, needs.passes)
    counts = tuple(map(operator.add, first, spread(cached, sizes, size - needs.raw_bytes(first))))
    plan = replace(plan, ram_counts=counts, lacks_ram=room < min(wanted, whole) and machine.present)
    if plan.lacks_ram and plan.file_experts and not options.helpers:
        _log.warning(
            "the card and RAM have no room for %s of the experts' %s, so those are read from the file, which is "
            "slower; STRATA_RESIDENT_HEADROOM_GIB leaves %.1f free",
            *(size_text(needs.raw_bytes(plan.file_counts)), size_text(whole), plan.headroom / GIB),
        )
    if not machine.on_gpu or sum(plan.host_parts.values()) - plan.prefix_cache <= machine.ram.pinnable:
        return plan
    pinned = spread(counts, sizes, machine.ram.pinnable - sum(replace(plan, ram_counts=()).host_buffers.values()))
    return replace(plan, pageable_counts=tuple(map(operator.sub, counts, pinned)))
