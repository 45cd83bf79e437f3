"""`strata-triton plan`."""

from __future__ import annotations

import json
import logging
import re
from typing import Annotated, Any

import typer

from ..options import LoadOptions
from ..support.errors import ArgumentError
from ..support.sizes import GIB, parse_size, size_text
from .arguments import Json, ModelName, with_loading_flags
from .plan_text import plan_table, quantizations_table

_log = logging.getLogger(__name__)

_RATE = re.compile(r"\s*(vram|bus|ram|disk|cores)\s*=\s*([0-9]{1,6}(?:\.[0-9]{0,9})?)\s*(?:gb/s)?\s*")
_RATES_EXAMPLE = "vram=450,bus=25,ram=60,disk=3,cores=8"
_RATES_HELP = f"GB/s and cores, as in {_RATES_EXAMPLE}.  [default: measured, or a mid-range PC's]"


@with_loading_flags
def plan(
    model: ModelName,
    machine_ram: Annotated[
        str | None, typer.Option(help="The whole RAM of the machine, such as 32GiB.  [default: this one's]")
    ] = None,
    rates: Annotated[str | None, typer.Option(help=_RATES_HELP)] = None,
    as_json: Json = False,
    **loading: Any,
) -> None:
    """Show where a model would go and estimate its speed, without loading or downloading it.

    With --vram, the card need not be here. For hf:owner/repo, it compares the quantizations and recommends one.
    """
    from ..modelfile import hub, open_model
    from ..modelfile.shards import open_on_hub

    options, total_ram, stated = LoadOptions(**loading), _machine_ram(machine_ram), _rates(rates)
    file, shards, repository = None, [], None
    if not hub.is_hub_name(model):
        file = open_model(model)
    elif not (repository := hub.Repository(model)).leaves_a_choice:
        file = open_on_hub(shards := repository.picked())
    from ..tools.plan_report import plan_report
    from ..tools.quantizations import compare
    from ..tools.target import Target

    target = Target(options, total_ram, stated)
    if options.ram and total_ram is None and not target.machine.present:
        _log.info("--ram limits the experts alone; --machine-ram plans for a PC with %s in all", size_text(options.ram))
    if file:
        report = plan_report(file, options, target) | {"missing_disk_bytes": hub.missing_space(shards)}
    else:
        assert repository
        report = compare(repository, options, target)
    report["rates"] = {name: vars(found) for name, found in target.rates.items()}
    print(json.dumps(report, indent=2) if as_json else plan_table(report) if file else quantizations_table(report))


def _machine_ram(text: str | None) -> int | None:
    size = None if text is None else parse_size("--machine-ram", text)
    if size is not None and size < GIB:
        raise ArgumentError(f"--machine-ram is {size_text(size)}, which no machine has; give a unit, as in 32GiB")
    return size


def _rates(text: str | None) -> dict[str, float]:
    rates = {}
    for part in text.lower().split(",") if text else ():
        if not (match := _RATE.fullmatch(part)) or not float(match[2]):
            raise ArgumentError(f"--rates takes positive GB/s and cores, as in {_RATES_EXAMPLE}, not {part!r}")
        rates[match[1]] = float(match[2]) * (1 if match[1] == "cores" else 1e9)
    return rates
