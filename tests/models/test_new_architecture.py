"""An architecture is one class and one line in the registry. This one has a recurrent layer of its own."""

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton import models
from strata_triton.models.batch import Ready, concatenated
from strata_triton.models.cache import CacheSpec
from strata_triton.models.layers.base import Layer
from strata_triton.models.qwen3moe import Qwen3Moe
from tests.support.graphs import pretend_graphs
from tests.support.internals import Stepper, plan_of, prefill_then_decode

IDS = np.random.default_rng(0).integers(300, size=60).tolist()


class RunningMean(Layer):
    """Adds the mean of all embeddings so far, times a weight. Their sum is its recurrent state."""

    def __init__(self, finder, config):
        self.tensors, self._width = [finder.one("output_mean", config.width)], config.width

    def cache_spec(self, form):
        return CacheSpec(states=[(self._width,)])

    def load(self, context):
        self._weight = self.backend.load_floats(*self.tensors)

    def forward(self, x, batch, cache):
        return x + self._weight * batch.unpadded(self._mean, self._width)(x, batch, cache)

    def _mean(self, x, batch, cache):
        means = []
        for part, sequences in batch.between_snapshots(x, cache[self]):
            for run in sequences.runs(len(part)):  # on a card, a kernel would read this table
                total = run.state(cache[self].states[0])
                sums = (total if run.start else 0) + part[run.rows].cumsum(0)
                means.append(sums / torch.arange(run.start + 1, run.end + 1)[:, None])
                total.copy_(sums[-1])
        return concatenated(means)


class Averaging(Qwen3Moe):
    def __init__(self, finder):
        super().__init__(finder)
        self.mean = RunningMean(finder, self.config)

    def embed(self, batch, cache):
        state = super().embed(batch, cache)
        state.pending = Ready(self.mean.forward(state.take_pending().wait(), batch, cache))
        return state


@pytest.mark.parametrize("options", [{}, {"expert_cache": "40KiB", "cpu_share": 0}], ids=["resident", "cached"])
def test_it_is_planned_captured_and_checkpointed_like_any_other(options, tiny, contents, tmp_path, monkeypatch, caplog):
    weight = torch.linspace(-1, 1, 96)
    contents.keys = {key.replace("qwen3moe", "averaging"): value for key, value in contents.keys.items()}
    contents.keys["general.architecture"], contents.tensors["output_mean.weight"] = "averaging", weight.numpy()
    embedded = tiny.reference.model.embed_tokens.weight[IDS]
    embedded = embedded + weight * embedded.cumsum(0) / torch.arange(1, len(IDS) + 1)[:, None]
    expected = tiny.reference(inputs_embeds=embedded[None]).logits[0]

    monkeypatch.setitem(models.ARCHITECTURES, "averaging", Averaging)
    pretend_graphs(monkeypatch)
    with st.load(
        contents.write(tmp_path / "m.gguf"), device="cpu", precision="exact", prefill=40, draft=None, **options
    ) as llm:
        assert plan_of(llm).needs.layout.state_bytes == 4 * 96
        assert (prefill_then_decode(llm, IDS, 5) - expected).abs().max() < 5e-5
        stepper = Stepper(llm)
        stepper.prefill(IDS[:20] + [1] * 10, 20)
        assert np.abs(stepper.prefill(IDS, 0) - expected[-1].numpy()).max() < 5e-5 and stepper.cached == 20
    assert not caplog.text
