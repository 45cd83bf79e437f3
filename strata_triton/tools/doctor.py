"""Find out whether this machine can run a model, and if not, why. It reports even when torch does not import."""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..options import LoadOptions
from ..support import installation, ipex, pci, settings
from ..support.errors import ArgumentError, StrataError, reason_for
from ..support.installation import Fault

if TYPE_CHECKING:
    import torch

_log = logging.getLogger(__name__)

# Not all of STRATA_: the report is meant to be published.
_SWITCHES = (
    "STRATA_PF_",
    "STRATA_PREFILL_",
    "STRATA_RESIDENT_",
    "TRITON_INTERPRET",
    "SYCL_",
    "TRITON_INTEL_",
    *installation.DEVICE_FILTERS,
)
_UPDATE = "mend any fault above, then update the GPU's driver and torch; if it persists, report it"


def examine(device_name: str, reply_on: Callable[[str], str] | None) -> dict[str, Any]:
    """`reply_on(device)` loads the user's model and returns some text. `ok` is whether all that was tried works."""
    LoadOptions()  # a wrong switch is the user's mistake, and no finding
    compiler = installation.cxx_compiler()
    report: dict[str, Any] = {
        "python": platform.python_version(),
        "system": platform.platform(),
        "packages": installation.versions(),
        "compiler": compiler and Path(compiler).name,
        "switches": {name: value for name, value in os.environ.items() if name.startswith(_SWITCHES)},
        "intel_gpus": list(map(str, pci.gpus(pci.INTEL))),
        "other_gpus": list(map(str, pci.gpus(pci.NVIDIA, pci.AMD))),
        "torch_build": None, "gpus": [], "device": None, "checks": [], "graph": None, "microseconds": {}, "reply": None,
    }  # fmt: skip
    # A suspect may do no harm: it does not make the machine unready by itself.
    blocking, suspects = list[Fault](), installation.ipex_faults()
    try:
        _examine_devices(report, device_name, reply_on, blocking, suspects)
    except ArgumentError:
        raise
    except StrataError as error:
        cause, _, remedy = str(error).partition("; ")
        blocking.append(Fault(cause, remedy or _UPDATE))
    except Exception as error:  # whatever broke is the finding
        remedy = _UPDATE if report["torch_build"] else "reinstall torch"
        blocking.append(Fault(f"the examination stopped at {reason_for(error)}", remedy))
    faults = [fault._asdict() for fault in dict.fromkeys(suspects + blocking)]  # causes before effects
    return report | {"ipex_in_use": ipex.in_use(), "faults": faults, "ok": not blocking}


def _examine_devices(
    report: dict[str, Any],
    device_name: str,
    reply_on: Callable[[str], str] | None,
    blocking: list[Fault],
    suspects: list[Fault],
) -> None:
    from .. import device as devices

    report["torch_build"] = devices.torch_build()
    report["gpus"] = [devices.capabilities(gpu) for gpu in devices.gpus()]
    asked = device_name.strip().lower()
    seen, unseen = {gpu.type for gpu in devices.gpus()}, devices.unseen_kinds()
    wanted = asked.partition(":")[0]
    if asked == "auto" and not seen:
        wanted = "xpu" if report["torch_build"] == "XPU" and not unseen else next(iter(unseen), "cpu")
    if wanted in ("xpu", "cuda") and wanted not in seen:
        blocking += devices.why_none(wanted)
        if wanted == "xpu":
            blocking += installation.toolchain_faults()
        return
    suspects += [fault for kind in unseen for fault in devices.why_none(kind)]
    if "xpu" in seen or report["torch_build"] == "XPU":
        suspects += installation.toolchain_faults()
    device = devices.resolve(device_name)
    report["device"] = str(device)
    if device.type != "cpu" or settings.current().interpret:
        with devices.using(device):
            blocking += _examine_kernels(report, device, forget=reply_on is not None)
    if reply_on:
        report["reply"] = reply_on(str(device))


def _examine_kernels(report: dict[str, Any], device: torch.device, forget: bool) -> list[Fault]:
    from ..kernels.backend import kernels_for

    kernels_for(device)  # says what is wrong if Triton cannot run here
    from ..kernels.parity import examination
    from ..kernels.parity.ledger import Ledger
    from ..kernels.parity.preparing import target_faults

    if forget:  # so that the model's own kernels are checked again
        Ledger(device).erase()
    report["checks"] = checks = examination.check_kernels(device, _log.isEnabledFor(logging.INFO))
    failed = [check for check in checks if check["fault"]]
    faults = target_faults(device)
    if failed:
        cause = f"{len(failed)} of {len(checks)} checks failed; the first, {failed[0]['name']}, {failed[0]['fault']}"
        faults.append(Fault(cause, _UPDATE))
    paths = {check["path"] for check in failed}
    if None not in paths:  # otherwise a kernel that every path needs is broken
        if device.type != "cpu":
            report["graph"] = examination.graph_fault(device) or "works"
        report["microseconds"] = examination.time_paths(device, paths)
    return faults
