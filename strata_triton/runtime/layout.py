"""From a model's file and the options to what will be loaded, with or without a draft head, and its plan."""

from __future__ import annotations

import logging
from dataclasses import replace

from ..modelfile import ModelFile, open_model
from ..models.config import Config
from ..models.head_file import with_head
from ..models.memory import Footprint
from ..models.tensors import ModelTensors
from ..support.errors import DeviceError, ModelFileError
from .cards.offers import Offers
from .cards.planning import plan_with_cards
from .machine import Machine
from .needs import Needs
from .options import DRAFTERS, LoadOptions
from .plan import Plan

_log = logging.getLogger(__name__)


def lay_out(
    file: ModelFile, config: Config, tensors: ModelTensors, options: LoadOptions, machine: Machine
) -> tuple[ModelTensors, Plan]:
    """With draft "auto", what drafting needs gives way to the model itself."""
    offers = Offers.of(options, machine)

    def planned(config: Config, tensors: ModelTensors, options: LoadOptions) -> tuple[ModelTensors, Plan]:
        footprint = Footprint(config, options.precision == "exact", options.kv == "int8")
        return tensors, plan_with_cards(Needs.of(footprint, tensors, machine.repacked), options, machine, offers)

    if options.draft not in (None, "auto", "ngram"):
        headed = with_head(file, config, tensors, file if options.draft in DRAFTERS else open_model(options.draft))
        return planned(*(headed if options.spec > 1 else (config, tensors)), options)
    if options.draft != "auto" or options.spec == 1:
        return planned(config, tensors, options)

    fault = None
    if config.draft_layers:
        try:
            return planned(*with_head(file, config, tensors, file), options)
        except (ModelFileError, DeviceError) as error:
            fault = error
    try:
        result, loss = planned(config, tensors, options), "the MTP head is left out, so only n-grams draft"
    except DeviceError as error:
        result, loss, fault = planned(config, tensors, replace(options, draft=None)), "nothing is drafted", error
    if fault:
        _log.warning("%s, which is slower: %s", loss, fault)
    return result
