import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import strata_triton as st
from strata_triton.modelfile import iq4
from strata_triton.modelfile.convert import convert
from tests.support.blocks import relative_error
from tests.support.checkpoints import write_checkpoint
from tests.support.files import Contents

IDS = list(range(0, 300, 10))


@pytest.fixture
def checkpoint(tiny, tmp_path):
    return shutil.copytree(tiny.checkpoint, tmp_path / "checkpoint")


def median_error(path, reference):
    with st.load(path, device="cpu", precision="exact") as llm:
        rows = zip(llm.logits(IDS), reference(torch.tensor([IDS])).logits[0], strict=True)
    return np.median([relative_error(*pair) for pair in rows])


@pytest.mark.parametrize(("name", "limit"), [("IQ4_NL", 0.0759), ("IQ4_XS", 0.0765)])
def test_iq4_is_as_close_as_ggmls(name, limit):
    """The limits are the errors that ggml's own quantizers leave on these weights."""
    weights = np.random.default_rng(0).standard_normal((300, 512), np.float32) * np.float32(0.02)
    weights[0], weights[1, :32] = 0, 0
    back = gguf.dequantize(iq4.quantize(weights, name).reshape(300, -1), gguf.GGMLQuantizationType[name])
    assert np.linalg.norm(back - weights) / np.linalg.norm(weights) < limit
    assert not back[0].any() and not back[1, :32].any()


@pytest.mark.parametrize(
    ("experts", "gate", "down"),
    [("iq4_xs", "IQ4_XS", "IQ4_NL"), ("iq4_nl", "IQ4_NL", "IQ4_NL"), ("Q8_0", "Q8_0", "Q8_0")],
)
def test_quantized_conversions(experts, gate, down, tmp_path):
    write_checkpoint(tmp_path, "qwen3moe", hidden_size=256)
    convert(str(tmp_path), tmp_path / "f16.gguf", "f16")
    convert(str(tmp_path), path := tmp_path / "new/m.gguf", experts)
    tensors, plain = {t.name: t for t in gguf.GGUFReader(path).tensors}, Contents.read(tmp_path / "f16.gguf")
    names = ["ffn_gate_exps", "ffn_down_exps", "attn_q", "ffn_gate_inp", "attn_norm"]
    assert [tensors[f"blk.1.{name}.weight"].tensor_type.name for name in names] == [gate, down, "Q8_0", "F32", "F32"]

    limits = {"IQ4_XS": 0.0765, "IQ4_NL": 0.0759, "Q8_0": 0.006, "F32": 0}
    for name, tensor in tensors.items():
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert (
            relative_error(torch.tensor(values), torch.tensor(plain.tensors[name])) <= limits[tensor.tensor_type.name]
        )
        plain.tensors[name] = values
    expanded = plain.write(tmp_path / "expanded.gguf")
    with st.load(path, precision="exact") as ours, st.load(expanded, precision="exact") as oracle:
        assert (ours.logits(IDS) - oracle.logits(IDS)).abs().max() < 5e-5


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe"])
def test_sharded_checkpoints_in_transformers_own_form_with_odd_sizes(architecture, tmp_path):
    sizes = {"intermediate_size": 40} | ({"moe_intermediate_size": 40} if architecture == "qwen3moe" else {})
    reference = write_checkpoint(tmp_path, architecture, **sizes)
    (tmp_path / "model.safetensors").unlink()
    reference.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    convert(str(tmp_path), tmp_path / "m.gguf", "f16")
    assert median_error(tmp_path / "m.gguf", reference) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn' is not supported"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"hidden_size": 64}, "config.json implies"),
        ({"num_hidden_layers": 1_000_000}, "lacks the tensors of layer 2"),
    ],
)
def test_configurations_that_cannot_be_converted(changes, message, checkpoint, tmp_path):
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(st.StrataError, match=message):
        convert(str(checkpoint), tmp_path / "m.gguf", "f16")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_and_missing_files(name, checkpoint, tmp_path):
    for damage in (lambda path: path.write_bytes(path.read_bytes()[:-50]), lambda path: path.unlink()):
        damage(checkpoint / name)
        with pytest.raises(st.StrataError, match=name.removeprefix("model")):
            convert(str(checkpoint), tmp_path / "m.gguf", "f16")


def test_nothing_is_lost(checkpoint, tmp_path):
    (out := tmp_path / "m.gguf").write_text("precious")
    with pytest.raises(st.StrataError, match="--force"):
        convert(str(checkpoint), out, "f16")
    tensors = safetensors.torch.load((checkpoint / "model.safetensors").read_bytes())
    tensors["model.layers.1.self_attn.o_proj.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(st.StrataError, match=r"o_proj\.weight holds NaN"):
        convert(str(checkpoint), out, "f16", overwrite=True)
    assert out.read_text() == "precious"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "m.gguf"]
