import struct

import numpy as np
import pytest

import strata_triton as st


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "llama", "architecture 'llama' is not supported"),
        ("qwen3moe.block_count", None, "qwen3moe.block_count is missing"),
        ("qwen3moe.block_count", "two", "block_count is 'two'"),
        ("qwen3moe.block_count", 2_000_000_000, "block_count is 2000000000"),
        ("qwen3moe.block_count", 1000, r"'blk\.2\.attn_\w+\.weight' is missing"),
        ("qwen3moe.block_count", 1, r"'blk\.1\..*not supported"),
        ("qwen3moe.expert_count", 2_000_000_000, "ffn_gate_inp"),
        ("qwen3moe.expert_used_count", 6, "not from 1 to 5"),
        ("qwen3moe.attention.head_count", 0, "head_count is 0"),
        ("qwen3moe.attention.head_count_kv", 4, "do not divide evenly"),
        ("qwen3moe.rope.freq_base", float("nan"), "freq_base is nan"),
        ("qwen3moe.rope.scaling.type", "longrope", "'longrope' is not supported"),
        ("qwen3moe.rope.scaling.attn_factor", 1.2, "attn_factor is not supported"),
        ("qwen3moe.rope.scaling.factor", -2.0, "factor is -2.0"),
        ("prism.hadamard.version", 1, "prism.hadamard"),
        ("tokenizer.ggml.pre", "llama-bpe", "'llama-bpe' is not supported"),
        ("tokenizer.ggml.eos_token_id", 9999, "eos_token_id is 9999"),
        ("tokenizer.ggml.token_type", [1, 1], "331 integers"),
    ],
)
def test_a_wrong_key_is_named(key, value, message, contents, tmp_path):
    contents.keys[key] = value
    contents.keys = {name: kept for name, kept in contents.keys.items() if kept is not None}
    with pytest.raises(st.StrataError, match=rf"m\.gguf: .*{message}") as refusal:
        st.load(contents.write(tmp_path / "m.gguf"))
    assert "download" not in str(refusal.value)  # it would bring the same bytes


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("token_embd.weight", None, "is missing"),
        ("blk.1.ffn_up_exps.weight", None, "is missing"),
        (
            "blk.0.attn_output.weight",
            np.zeros((192, 96), np.float32),
            r"is \[192, 96\], but its keys imply \[96, 192\]",
        ),
        ("blk.0.attn_q.bias", np.zeros(192, np.float32), "not supported"),
        ("output_norm.weight", np.zeros(96, np.int32), "unsupported type I32"),
    ],
)
def test_a_wrong_tensor_is_named(name, data, message, contents, tmp_path):
    contents.tensors[name] = data
    contents.tensors = {key: kept for key, kept in contents.tensors.items() if kept is not None}
    with pytest.raises(st.StrataError, match=rf"m\.gguf: tensor '{name}'.*{message}") as refusal:
        st.load(contents.write(tmp_path / "m.gguf"))
    assert "download" not in str(refusal.value)


def test_type_42_is_read_from_a_file(tiny, tmp_path):
    """`gguf` cannot write it, so an F16 tensor is relabelled. Its first bytes then count as Q2_0 blocks."""
    described = b"blk.0.ffn_down_exps.weight" + struct.pack("<I3Q", 3, 64, 96, 5)
    data = tiny.gguf.read_bytes()
    (path := tmp_path / "m.gguf").write_bytes(data.replace(described + b"\x01", described + b"\x2a"))
    with st.load(path) as relabelled, st.load(tiny.gguf) as original:
        assert not relabelled.logits([1, 2]).allclose(original.logits([1, 2]))
