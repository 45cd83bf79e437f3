import numpy as np
import pytest
import torch

import strata_triton as st
from tests.support.blocks import relative_error
from tests.support.checkpoints import VOCABULARY
from tests.support.internals import Stepper

IDS = np.random.default_rng(0).integers(VOCABULARY, size=44).tolist()
architectures = pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe"])


def expected_logits(tiny, ids=IDS):
    return tiny.reference(torch.tensor([ids])).logits[0]


@architectures
@pytest.mark.parametrize("prefill", [None, 21], ids=["whole", "two chunks and a short prefill"])
def test_exact_logits_match_transformers(architecture, prefill, device, tiny_models):
    tiny = tiny_models(architecture)
    with st.load(tiny.gguf, device=str(device), precision="exact", prefill=prefill) as llm:
        found = llm.logits(IDS)
    assert (found.dtype, found.device.type) == (torch.float32, "cpu")
    assert (found - expected_logits(tiny)).abs().max() < 5e-5


@architectures
def test_fast_logits_are_close(architecture, device, tiny_models):
    tiny = tiny_models(architecture)
    with st.load(tiny.gguf, device=str(device)) as llm:
        found = llm.logits(IDS)
    # A near-tie in the router may flip, which moves single rows far more.
    assert np.median([relative_error(*rows) for rows in zip(found, expected_logits(tiny), strict=True)]) < 3e-3


@architectures
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-5), ("fast", 3e-3)])
def test_decode_steps_match_transformers(architecture, precision, tolerance, device, tiny_models):
    """On a GPU this replays the graph, twice over, from different positions."""
    tiny = tiny_models(architecture)
    expected = expected_logits(tiny)
    with st.load(tiny.gguf, device=str(device), precision=precision) as llm:
        stepper = Stepper(llm)
        for start in (12, 1):
            found = [stepper.prefill(IDS[:start]), *(stepper.decode(token) for token in IDS[start : start + 2])]
            assert relative_error(torch.tensor(np.array(found)), expected[start - 1 : start + 2]) < tolerance


def test_merged_tensors(device, tiny, contents, tmp_path):
    for layer in ("blk.0.", "blk.1."):
        for merged, parts in [("attn_qkv", "attn_q attn_k attn_v"), ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps")]:
            arrays = [contents.tensors.pop(f"{layer}{part}.weight") for part in parts.split()]
            contents.tensors[f"{layer}{merged}.weight"] = np.concatenate(arrays, axis=-2)
    with st.load(contents.write(tmp_path / "merged.gguf"), device=str(device), precision="exact") as llm:
        assert (llm.logits(IDS) - expected_logits(tiny)).abs().max() < 5e-5


def test_projections_of_different_types(device, tiny, contents, tmp_path):
    for name in ("blk.0.attn_v.weight", "blk.1.attn_k.weight", "blk.1.ffn_up_exps.weight"):
        contents.tensors[name] = contents.tensors[name].astype(np.float32)
    with st.load(contents.write(tmp_path / "mixed.gguf"), device=str(device), precision="exact", prefill=41) as llm:
        assert (llm.logits(IDS) - expected_logits(tiny)).abs().max() < 5e-5


@pytest.mark.parametrize("name", ["blk.0.ffn_gate_inp.weight", "blk.1.ffn_down_exps.weight", "blk.0.attn_k.weight"])
@pytest.mark.parametrize("prompt", [IDS[:1], IDS[:12]], ids=["short prefill", "chunk"])
def test_non_finite_weights_are_an_error(name, prompt, device, contents, tmp_path):
    contents.tensors[name][..., 3, 5] = np.nan
    with st.load(contents.write(tmp_path / "nan.gguf"), device=str(device)) as llm:
        with pytest.raises(st.StrataError, match=r"nan\.gguf gave non-finite logits"):
            llm.generate(prompt, max_tokens=1)


def test_the_model_recovers_from_a_token_with_a_broken_embedding(device, tiny, contents, tmp_path):
    contents.tensors["token_embd.weight"][7] = np.inf
    with st.load(contents.write(tmp_path / "inf.gguf"), device=str(device), precision="exact") as llm:
        with pytest.raises(st.StrataError, match="non-finite"):
            llm.logits([7] * 20)
        assert (llm.logits(IDS[:10]) - expected_logits(tiny)[:10]).abs().max() < 5e-5
