"""A whole model on Intel's compiler and the CPU."""

import torch

import strata_triton as st

from . import driver
from .judge import Finding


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
