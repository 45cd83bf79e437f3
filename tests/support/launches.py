"""What the engine launches, on models of real shapes."""

from unittest import mock

import torch

from perf import synth_model
from strata_triton import device as devices
from strata_triton import models
from strata_triton.kernels.parity import selftest
from strata_triton.kernels.parity.suites import record
from strata_triton.options import LoadOptions
from strata_triton.runtime.engine import Engine
from tests.support.files import write_hollow

_BENCHMARKS = {name: spec for name, spec in synth_model.MODELS.items() if spec.arch in models.ARCHITECTURES}
_DEMO = synth_model.MODELS["qwen3-30b"]._replace(
    width=1024, attention=(16, 8, 64), moe=(32, 8, 512), gate_up={"IQ4_XS": 48}, down={"IQ4_XS": 48},
    dense=("Q8_0",), head="Q8_0",
)  # fmt: skip
# Options that bring kernels of their own.
CACHED = {"kv": "int8", "expert_cache": "16MiB", "ram": "8MiB", "cpu_share": 0.5}


def model_files(folder, with_demo):
    """A few layers of each benchmark model, without weights."""
    specs = _BENCHMARKS | ({"demo": _DEMO} if with_demo else {})
    return [
        write_hollow(folder / f"{name}.gguf", spec, 1 if spec.arch == "qwen3moe" else 4, mtp=bool(spec.gdn_heads))
        for name, spec in specs.items()
    ]


def launches(file, **options):
    """The checks that stand for a load and every length of prompt, and all the binaries in them."""
    with (
        mock.patch.object(selftest, "compile_and_check", lambda work, device, show: work()),
        mock.patch.object(devices, "upload", lambda array, device: torch.empty(array.shape, dtype=torch.uint8)),
    ):
        return record(lambda: Engine(models.read_model(file), LoadOptions(device="cpu", **options)))
