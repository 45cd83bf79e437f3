"""Choose whether a model gets its draft head, and plan for the result."""

from __future__ import annotations

import logging
from dataclasses import replace

from ...modelfile import open_headers, open_model
from ...models.base import CausalLM
from ...options import DRAFTERS, LoadOptions
from ...support.errors import DeviceError, ModelFileError
from .cards import NO_OFFERS, Offers, find_cards
from .conversations import use_what_is_left
from .machine import Machine
from .more_cards import plan_with_cards
from .needs import Needs
from .plan import Plan

_log = logging.getLogger(__name__)

_FOR_EXPERTS = "expert_cache", "resident_experts", "expert_profile", "save_expert_profile", "helpers", "peer", "peers"


def lay_out(
    model: CausalLM, options: LoadOptions, machine: Machine, offers: Offers = NO_OFFERS, loads: bool = True
) -> tuple[CausalLM, Plan]:
    """Return the model as it will be loaded, and its plan. With draft "auto", drafting gives way if memory is short.

    Unless the caller then `loads` it, a draft head on the hub is not downloaded.
    """
    cards = find_cards(model, options, machine, offers)
    if not model.moe_layers and (idle := [name for name in _FOR_EXPERTS if getattr(options, name)]):
        _log.warning("the model has no experts, so these options do nothing: %s", ", ".join(idle))

    def planned(model: CausalLM, options: LoadOptions) -> tuple[CausalLM, Plan]:
        plan = plan_with_cards(Needs.of(model, options, machine.repacked), options, machine, cards)
        return model, use_what_is_left(plan, options)

    if options.draft not in (None, "auto", "ngram"):
        if options.draft in DRAFTERS:
            file = model.file
        elif loads:
            file = open_model(options.draft, head=True, check=model.read_draft_head)
        else:
            file = open_headers(options.draft, head=True)
        head = model.read_draft_head(file)
        return planned(model.with_draft_head(head if options.spec > 1 else None), options)
    if options.draft != "auto" or options.spec == 1:
        return planned(model, options)

    fault = None
    if model.file_has_draft_head:
        try:
            return planned(model.with_draft_head(model.read_draft_head(model.file)), options)
        except (ModelFileError, DeviceError) as error:
            fault = error
    try:
        result, loss = planned(model, options), "the MTP head is left out, so only n-grams draft"
    except DeviceError as error:
        result, loss, fault = planned(model, replace(options, draft=None)), "nothing is drafted", error
    if fault:
        _log.warning("%s, which is slower: %s", loss, fault)
    return result
