"""What the engine launches, on models of real shapes."""

from unittest import mock

import torch

import strata_triton as st
from perf import synth_model
from strata_triton import device as devices
from strata_triton import models
from strata_triton.kernels.parity import selftest
from strata_triton.kernels.parity.suites import record
from strata_triton.runtime.engine import Engine
from strata_triton.runtime.options import LoadOptions

from . import driver
from .judge import Finding

BENCHMARKS = {name: spec for name, spec in synth_model.MODELS.items() if spec.arch in models._ARCHITECTURES}
DEMO = synth_model.MODELS["qwen3-30b"]._replace(
    width=1024, attention=(16, 8, 64), moe=(32, 8, 512), gate_up={"IQ4_XS": 48}, down={"IQ4_XS": 48},
    dense=("Q8_0",), head="Q8_0",
)  # fmt: skip


def launches(file, **options):
    """The checks that stand for a load and every length of prompt, and the names of all the kernels in them."""
    with (
        mock.patch.object(selftest, "compile_and_check", lambda work, device, show: work()),
        mock.patch.object(devices, "upload", lambda array, device: torch.empty(array.shape, dtype=torch.uint8)),
    ):
        config = models.read_config(file)
        checks, variants = record(lambda: Engine(file, config, LoadOptions(device="cpu", **options)))
    return checks, {variant.kernel.__name__ for variant in variants}


def whole_model(folder, card, architecture):
    """A real load, with its self-test, then a prompt and decode steps, against transformers."""
    from strata_triton.modelfile.convert import convert
    from tests.support.blocks import relative_error
    from tests.support.checkpoints import write_checkpoint
    from tests.support.hybrids import HYBRIDS, write_hybrid

    driver.pretend(card)
    (folder := folder / f"{card.family}-{architecture}").mkdir()
    if architecture in HYBRIDS:  # exact, since in float16 a near-tie between blocks may flip
        reference, precision, tolerance = write_hybrid(folder, architecture), "exact", 1e-5
    else:
        reference, precision, tolerance = write_checkpoint(folder / "checkpoint", architecture), "fast", 3e-3
        convert(str(folder / "checkpoint"), folder / "tiny.gguf", "f16")
    ids = list(range(40, 76))
    with st.load(folder / "tiny.gguf", device="cpu", prefill=16, precision=precision) as llm:
        found, reply = llm.logits(ids), llm.generate(ids, temperature=0, max_tokens=4).tokens
    expected = reference(torch.tensor([ids + reply])).logits[0]
    error = relative_error(found, expected[: len(ids)])
    faults = ["its logits differ from transformers'"] * (not error < tolerance)
    faults += ["its reply differs from transformers'"] * (reply != expected[len(ids) - 1 : -1].argmax(1).tolist())
    return [(card, architecture, Finding(f"a whole {architecture}", faults, error=error))]
