"""Short chunks as padded graphs."""

import numpy as np
import pytest
import torch

import strata_triton as st
from tests.support.graphs import around_recording, pretend_graphs
from tests.support.internals import Stepper, runner_of

IDS = np.random.default_rng(2).integers(300, size=120).tolist()


@pytest.fixture
def flash(tiny_models, monkeypatch):
    pretend_graphs(monkeypatch)
    return tiny_models("qwen4exp")


def test_padding_reaches_neither_the_logits_nor_the_checkpoints(flash, caplog):
    expected = flash.reference(torch.tensor([IDS])).logits[0].numpy()
    with st.load(flash.gguf, precision="exact", prefill=70, context=120) as llm:
        stepper, graphs = Stepper(llm), runner_of(llm).prefill_graphs
        assert [graphs.padded_length(tokens) for tokens in (8, 9, 33, 65, 71)] == [None, 32, 64, 70, None]
        assert np.abs(llm.logits(IDS).numpy() - expected).max() < 5e-5  # the last chunk's padding passes the context
        stepper.prefill(IDS[:40] + [1] * 5, 40)
        logits = stepper.prefill(IDS[:75], 0)
        assert stepper.cached == 40 and np.abs(logits - expected[74]).max() < 5e-5
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("length", [32, 64, 70])
@pytest.mark.parametrize("fault", ["a graph cannot be captured", "differs from an eager run"])
def test_if_the_graph_of_any_length_fails_all_are_left_out_with_a_warning(fault, length, flash, monkeypatch, caplog):
    def broken(record, work):
        pieces, breaks = record()
        if work.args[1].inputs.tokens != length:
            return pieces, breaks
        if "captured" in fault:
            raise RuntimeError("it is refused")
        return [lambda: None] * len(pieces), breaks

    around_recording(monkeypatch, broken)
    expected = flash.reference(torch.tensor([IDS[:20]])).logits[0]
    caplog.clear()  # of what transformers has logged
    with st.load(flash.gguf, precision="exact", prefill=70, draft=None, parallel=4) as llm:  # no step has 32 rows
        assert not runner_of(llm).prefill_graphs.graphs
        assert (llm.logits(IDS[:20]) - expected).abs().max() < 5e-5
    warning, *others = caplog.messages
    assert not others
    assert "short prompts" in warning and "runs eagerly" in warning and fault in warning
