"""The keys that say how a model routes, and the constants beside its FFN's matrices."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels.activation import CLAMPED, SILU
from strata_triton.kernels.epilogue import EpilogueForm
from strata_triton.modelfile import open_model
from strata_triton.modelfile.metadata import Metadata
from strata_triton.models import read_model
from strata_triton.models.layers.moe import Routing, read_routing
from strata_triton.tools.autotune import layers_of
from tests.support.files import Blocks, Contents


def routing_of(keys, **options):
    values = {"general.architecture": "a"} | {f"a.expert_{key}": value for key, value in keys.items()}
    return read_routing(Metadata(Path("m.gguf"), values), SimpleNamespace(experts=24, top_k=8), **options)


@pytest.mark.parametrize(
    ("keys", "options", "expected"),
    [
        ({}, {}, (False, False)),
        ({"gating_func": 0, "weights_scale": 0.0, "group_count": 0}, {"sigmoid_by_default": True}, (True, False)),
        ({"gating_func": 1, "weights_norm": False}, {"sigmoid_by_default": True, "always_normed": True}, (False, True)),
        ({"gating_func": 3}, {}, (False, True)),
        ({"gating_func": 2, "weights_norm": True, "weights_scale": 2.5}, {}, (True, True, 2.5)),
        ({"group_count": 8, "group_used_count": 3}, {}, (False, False, 1.0, 8, 3)),
        ({"group_count": 8, "group_used_count": 8}, {}, (False, False)),
    ],
)
def test_the_keys_and_their_defaults(keys, options, expected):
    assert routing_of(keys, **options) == Routing(*expected, takes_bias=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gating_func": 4}, "gating_func 4 is not supported; use a model that routes by softmax or sigmoid"),
        ({"group_count": 5, "group_used_count": 4}, "cannot be chosen from 4 of 5 equal groups"),
        ({"group_count": 8, "group_used_count": 2}, "8 of 24 experts cannot be chosen from 2 of 8"),
        ({"group_count": 24, "group_used_count": 12}, "groups of two or more"),
        ({"group_count": 8}, "group_used_count is missing"),
        ({"weights_scale": -1.0}, "weights_scale is -1.0, not positive"),
    ],
)
def test_senseless_keys_are_refused(keys, message):
    with pytest.raises(st.StrataError, match=message):
        routing_of(keys)


def test_a_model_that_routes_by_softmax_alone_refuses_a_bias_for_the_choice(contents, tmp_path):
    contents.tensors["blk.0.exp_probs_b.bias"] = np.zeros(contents.keys["qwen3moe.expert_count"], np.float32)
    with pytest.raises(st.StrataError, match=r"exp_probs_b\.bias' belongs to a variant"):
        read_model(open_model(contents.write(tmp_path / "m.gguf")))


def test_a_scale_must_be_a_plain_float(contents, tmp_path):
    contents.tensors["blk.0.ffn_gate_inp.scale"] = Blocks(43, (1,), np.zeros(1, np.uint8))
    with pytest.raises(st.StrataError, match=r"'blk\.0\.ffn_gate_inp\.scale' is F8_E4M3, not F32"):
        read_model(open_model(contents.write(tmp_path / "m.gguf")))


def test_biases_may_be_halves_and_lie_beside_a_fused_gate_and_up(tiny_models, tmp_path):
    contents = Contents.read(tiny_models("gpt-oss").gguf)
    tensors, expected = contents.tensors, []
    for suffix in ("weight", "bias"):
        expected = [tensors.pop(f"blk.0.ffn_{part}_exps.{suffix}").astype(np.float16) for part in ("gate", "up")]
        tensors[f"blk.0.ffn_gate_up_exps.{suffix}"] = np.concatenate(expected, 1)
    layer = read_model(open_model(contents.write(tmp_path / "m.gguf"))).moe_layers[0]
    found = layer.load_epilogue(torch.device("cpu")).biases[:2]
    assert [bias.tolist() for bias in found] == [bias.tolist() for bias in expected]


def test_autotune_times_the_models_own_epilogues(tiny_models):
    layers = layers_of(open_model(tiny_models("gpt-oss-scaled").gguf))
    both, first = (True, True), (True, False)
    assert [layers.forms[matmul] for matmul in layers.matmuls] == [
        EpilogueForm(CLAMPED, both, both),
        EpilogueForm(SILU, first, first),
    ]
