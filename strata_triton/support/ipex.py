"""Intel Extension for PyTorch, which is optional. Beside another torch its import ends the process."""

from __future__ import annotations

import functools
import importlib
import logging
import os
import sys
from importlib import metadata

_log = logging.getLogger(__name__)

DISTRIBUTION, _MODULE = "intel-extension-for-pytorch", "intel_extension_for_pytorch"


def mismatch() -> str | None:
    """Why the installed IPEX must not be imported, from metadata alone. None if it fits, or if there is none."""
    try:
        installed = metadata.version(DISTRIBUTION) or "unknown"
        torch = str(getattr(sys.modules.get("torch"), "__version__", "") or metadata.version("torch"))
    except metadata.PackageNotFoundError:
        return None
    if installed.split(".")[:2] != torch.split(".")[:2]:
        return f"IPEX {installed} needs torch {'.'.join(installed.split('.')[:2])}, but torch is {torch}"
    if ("+xpu" in installed) != ("+xpu" in torch):
        return f"of IPEX {installed} and torch {torch}, only one is an XPU build"
    return None


def keep_torch_from_importing_a_mismatch() -> None:
    """Torch imports every package that registers itself as a device backend."""
    if "torch" not in sys.modules and mismatch():
        entries = metadata.distribution(DISTRIBUTION).entry_points
        if any(entry.group == "torch.backends" for entry in entries):
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


@functools.cache
def activate() -> None:
    """Import IPEX if it fits. Its operators then stand behind torch's, among them the GEMMs of the `onemkl` path."""
    try:
        version = metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return
    if mismatch():
        return
    try:
        importlib.import_module(_MODULE)
    except (Exception, SystemExit) as error:
        _log.warning("IPEX %s does not import (%s), so torch's own operators are used; uninstall it", version, error)


def in_use() -> str | None:
    """Return IPEX's version, if anyone has imported it."""
    module = sys.modules.get(_MODULE)
    return None if module is None else str(getattr(module, "__version__", "unknown"))
