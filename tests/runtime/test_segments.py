"""Short chunks as padded graphs."""

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import device as devices
from tests.support.graphs import pretend_graphs

IDS = np.random.default_rng(2).integers(300, size=120).tolist()


@pytest.fixture
def flash(tiny_models, monkeypatch):
    pretend_graphs(monkeypatch)
    return tiny_models("qwen4exp")


def test_padding_reaches_neither_the_logits_nor_the_checkpoints(flash, caplog):
    expected = flash.reference(torch.tensor([IDS])).logits[0].numpy()
    with st.load(flash.gguf, precision="exact", prefill=70, context=120) as llm:
        engine = llm._shared.engine
        assert [engine._short.padded(tokens) for tokens in (8, 9, 33, 65, 71)] == [None, 32, 64, 70, None]
        assert np.abs(llm.logits(IDS).numpy() - expected).max() < 5e-5  # the last chunk's padding passes the context
        engine.resume(IDS[:40] + [1] * 5, 40)
        logits, cached = engine.resume(IDS[:75], 0)
        assert cached == 40 and np.abs(logits - expected[74]).max() < 5e-5
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("fault", ["a graph cannot be captured", "differ from an eager run"])
def test_graphs_that_fail_are_left_out_with_a_warning(fault, flash, monkeypatch, caplog):
    record = devices.SegmentRecorder.record

    def broken(recorder, work):
        graphs, _ = record(recorder, work)
        return ([], fault) if "captured" in fault else ([lambda: None] * len(graphs), "")

    monkeypatch.setattr(devices.SegmentRecorder, "record", broken)
    with st.load(flash.gguf, precision="exact", prefill=32) as llm:
        assert (llm.logits(IDS[:20]) - flash.reference(torch.tensor([IDS[:20]])).logits[0]).abs().max() < 5e-5
    assert "read eagerly" in caplog.text and fault in caplog.text
