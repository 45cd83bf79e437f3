"""Files of the further families that are sound but not supported, or whose keys and tensors do not fit together."""

import dataclasses
import re

import numpy as np
import pytest

import strata_triton as st
from strata_triton.modelfile import open_model
from strata_triton.models import read_model
from tests.support.families import FAMILIES, FORMS
from tests.support.families.rewriting import with_keys
from tests.support.fuzzing import assert_one_line


def refusal(contents, folder):
    """The message, which names the file. A second download would bring the same bytes, so none is advised."""
    with pytest.raises(st.StrataError, match=r"m\.gguf: ") as raised:
        st.load(contents.write(folder / "m.gguf"))
    message = str(raised.value).partition("m.gguf: ")[2]
    assert "download" not in message and "; " in message
    return message


@pytest.mark.parametrize(
    ("form", "key", "value"),
    [
        ("gemma4", "attention.shared_kv_layers", 1),
        ("gemma4", "embedding_length_per_layer_input", 16),
        ("gemma4", "expert_count", None),
        ("inkling2_loop-small", "loop.varying", True),
        ("glm4moe", "expert_gating_func", 4),
        ("deepseek2-v3", "expert_group_count", 5),
        ("deepseek2-v3", "rope.scaling.attn_factor", 1.2),
        ("gpt-oss", "rope.scaling.attn_factor", 0.8),
        ("qwen35", "rope.scaling.type", "longrope"),
        ("qwen35moe-ollama", "ssm.v_head_reordered", "yes"),
    ],
)
def test_a_variant_that_is_not_supported_is_refused_by_its_key(form, key, value, tmp_path):
    assert key in refusal(with_keys(FORMS[form](), {key: value}).contents, tmp_path)


@pytest.mark.parametrize("form", ["inkling2_loop-small", *FAMILIES[1:]])
def test_an_absurd_number_of_blocks_is_refused_before_they_are_listed(form, tmp_path):
    contents = with_keys(FORMS[form](), {"block_count": 5_000_000}).contents
    assert "block_count is 5000000" in refusal(contents, tmp_path)


@pytest.mark.parametrize(
    ("architecture", "keys"), [("inkling2", {"inkling2.num_loops": 3}), ("inkling2", {}), ("deepseek4", {})]
)
def test_a_related_architecture_is_refused_by_name(architecture, keys, tmp_path):
    contents = FORMS["inkling2_loop-small"]().contents
    contents.keys = {key.replace("inkling2_loop", architecture): value for key, value in contents.keys.items()}
    contents.keys |= {"general.architecture": architecture} | keys
    message = refusal(contents, tmp_path)
    assert f"'{architecture}'" in message and "inkling2_loop" in message


@pytest.mark.parametrize(
    ("form", "name", "shape"),
    [
        ("qwen3moe-scaled", "blk.0.attn_q.scale", (192,)),
        ("qwen3moe-scaled", "blk.1.ffn_up_exps.scale", (4,)),
        ("gpt-oss", "blk.0.attn_sinks.weight", (5,)),
        ("gpt-oss", "blk.0.attn_q_norm.weight", (32,)),
        ("minimax-m2", "blk.0.attn_q_norm.weight", (32,)),
        ("deepseek2", "blk.0.attn_k_b.weight", (4, 48, 64)),
        ("gemma4", "rope_freqs.weight", (16,)),
        ("inkling2_loop-small", "blk.0.loop_msg_query.weight", (4, 64)),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(form, name, shape, tmp_path):
    contents = FORMS[form]().contents
    contents.tensors[name] = np.ones(shape, np.float32)
    assert name in refusal(contents, tmp_path)


def outcome(file, **changes):
    """The message with which a changed file is refused, or None. Any other exception fails the test."""
    try:
        read_model(dataclasses.replace(file, **changes))
    except st.StrataError as error:
        assert_one_line(str(error))
        assert "download" not in str(error)
        return str(error)
    return None


# Without these, the output is tied, a bias is 0, a scale is 1, the values are the keys, or an MTP block is incomplete.
OPTIONAL = {
    "gemma4": r".*(layer_output_scale\.weight|ffn_down_exps\.scale|attn_v\.weight)",
    "glm4moe": r"blk\.3\..*",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_missing_tensor_goes_unnoticed(family, tiny_models):
    file = open_model(tiny_models(family).gguf)
    missed = [
        name
        for name in file.tensors
        if not outcome(file, tensors={other: tensor for other, tensor in file.tensors.items() if other != name})
    ]
    optional = rf"output\.weight|.*(?<!ssm_dt)\.bias|{OPTIONAL.get(family, '')}"
    assert [name for name in missed if not re.fullmatch(optional, name)] == []


@pytest.mark.parametrize("form", ["inkling2_loop-small", *FAMILIES[1:], "deepseek2-v3-attn-kv-b"])
def test_any_value_of_any_key_is_read_or_refused_in_a_line(form, tiny_models):
    file = open_model(tiny_models(form).gguf)
    values, refused = file.metadata.values, set()
    for key in [key for key in values if not key.startswith(("general.", "tokenizer."))]:
        for value in [None, 0, 1, 3, -1, 10**6, float("nan"), "text", np.uint32([]), np.uint32([0, 7, 1])]:
            changed = {name: kept for name, kept in (values | {key: value}).items() if kept is not None}
            if outcome(file, metadata=dataclasses.replace(file.metadata, values=changed)):
                refused.add(key.partition(".")[2])
    assert {"block_count", "embedding_length", "attention.head_count"} <= refused
