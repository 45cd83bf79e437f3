"""A card's facts, for `doctor`."""

from __future__ import annotations

from typing import Any

import torch

from . import vendor
from .graphs import graph_class
from .memory import reported_memory
from .traits import family, is_integrated, name_and_driver, pci_id


def capabilities(device: torch.device) -> dict[str, Any]:
    """What a bug report should say of a GPU."""
    properties, (name, driver) = vendor.properties(device), name_and_driver(device)
    memory = reported_memory(device)
    facts = {
        "device": str(device), "name": name, "driver": driver, "family": family(device),
        "integrated": is_integrated(device), "vram_mib": properties.total_memory >> 20,
        "free_mib": memory and memory[0] >> 20, "graphs": graph_class(device) is not None,
    }  # fmt: skip
    if family(device) == "rocm":
        return facts | {"architecture": properties.gcnArchName}
    if device.type != "xpu":
        return facts | {"compute_capability": f"{properties.major}.{properties.minor}"}
    device_id = pci_id(device)
    return facts | {
        "pci_id": device_id and f"{device_id:04x}",
        "matrix_unit": properties.has_subgroup_matrix_multiply_accumulate or family(device) == "battlemage",
        "block_loads": properties.has_subgroup_2d_block_io,
        "float64": properties.has_fp64,
        "sub_group_sizes": list(properties.sub_group_sizes),
    }
