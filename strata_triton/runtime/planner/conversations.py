"""The defaults of `context`, `parallel` and `prefix_cache`, which follow from the memory that the experts leave."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable
from dataclasses import replace

from ...kernels.matrices import DECODE_ROWS, STEP_ROWS
from ...options import LoadOptions
from ...support.errors import ArgumentError
from ...support.sizes import GIB, size_text
from .plan import Plan, spare_bytes

_log = logging.getLogger(__name__)

FIRST_CONTEXT = 8192  # a plan is made for this, and the context is then lengthened where that costs no speed
_AGENT_CONTEXT, _LONGEST_CONTEXT, _CONTEXT_STEP = 32768, 131072, 1024
_USUAL_POSITIONS = 4096  # of each sequence, when `parallel` is chosen
_MOST_PARALLEL = 32  # by default
# Before the experts get any RAM, the prefix cache gets enough for an agent's conversation and its side request.
_LEAST_STATES, _LEAST_POSITIONS, _MOST_OF_THE_LEAST = 4, 40960, 3 * GIB // 2
_SHARE_OF_THE_REST = 4  # one in so many bytes; the page cache wants the others, for the file


def least_prefix_cache(plan: Plan, options: LoadOptions) -> int:
    """Return the prefix cache's size before the experts are placed."""
    layout = plan.needs.layout
    if options.prefix_cache is None:
        wanted = _LEAST_STATES * layout.state_bytes + layout.pages_for(_LEAST_POSITIONS) * layout.page_bytes
        return min(wanted, _MOST_OF_THE_LEAST, plan.machine.ram.free // 8)
    if options.prefix_cache_dir and options.prefix_cache < layout.state_bytes:
        raise ArgumentError(
            f"prefix_cache_dir needs room for one checkpoint of {size_text(layout.state_bytes)}, "
            f"but prefix_cache is {size_text(options.prefix_cache)}; raise it"
        )
    return options.prefix_cache


def longest_context(plan: Plan, fits: Callable[[int], bool]) -> int:
    """Return the longest default context that `fits`, or else the plan's own."""
    needs = plan.needs
    most = min(needs.config.trained_context, _LONGEST_CONTEXT, needs.longest_context(plan.machine.largest_allocation))
    contexts = [*range(plan.context, most, _CONTEXT_STEP), most]
    return most if fits(most) else contexts[bisect.bisect(contexts, False, 1, key=lambda size: not fits(size)) - 1]


def _unused_ram(plan: Plan) -> int:
    """Return the RAM that neither the plan nor the mapped weights need."""
    return max(plan.spare_ram - plan.mapped_bytes, 0)


def has_ram_for(larger: Plan, plan: Plan) -> bool:
    """Where the device's memory is the host's, the KV cache may grow by half of what is unused."""
    return not plan.machine.shares_ram or 2 * (larger.kv_bytes - plan.kv_bytes) <= _unused_ram(plan)


def use_what_is_left(plan: Plan, options: LoadOptions) -> Plan:
    """Finish a plan whose experts have been placed."""
    others = sum(card.device_bytes for card in plan.cards if card.machine.name == plan.machine.name)

    def spare(plan: Plan) -> int:
        unnamed = plan.machine.vram - plan.reserve - plan.device_bytes + plan.mapped_bytes - others
        return min(spare_bytes(plan, options), unnamed)

    def fits(context: int) -> bool:
        longer = replace(plan, context=context)
        return spare(longer) >= 0 and has_ram_for(longer, plan)

    def with_room_for(parallel: int) -> Plan:
        wider = replace(plan, parallel=parallel)
        wanted = parallel * plan.needs.layout.bytes_for_context(plan.context) - wider.kv_bytes
        room = min(spare(wider), _unused_ram(wider) // 2) if plan.machine.shares_ram else spare(wider)
        return replace(wider, kv_spare=max(min(wanted, room), 0))

    if options.context is None and not plan.pools:
        plan = replace(plan, context=longest_context(plan, fits))
    if options.context is None and plan.context < min(_AGENT_CONTEXT, plan.needs.config.trained_context):
        _log.warning("context is %d, since no more fits; for an agent, set it, and experts make way", plan.context)

    each = plan.needs.layout.bytes_for_context(min(plan.context, _USUAL_POSITIONS))
    most = DECODE_ROWS if plan.pools or plan.peers else _MOST_PARALLEL if plan.machine.on_gpu else STEP_ROWS
    plan = with_room_for(plan.parallel)
    while options.parallel is None and plan.parallel < most:
        wider = with_room_for(2 * plan.parallel)
        if spare(wider) < 0 or wider.kv_limit < wider.parallel * each:
            break
        plan = wider

    if options.prefix_cache is None and plan.machine.present:
        unused = _unused_ram(plan) - plan.kv_spare * plan.machine.shares_ram
        plan = replace(plan, prefix_cache=plan.prefix_cache + unused // _SHARE_OF_THE_REST)
    return replace(plan, pins_prefix_cache=sum(plan.host_parts.values()) <= plan.machine.ram.pinnable)
