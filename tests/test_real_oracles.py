"""Against llama.cpp itself and real Granite weights. `make test-slow` builds the one and downloads the other."""

import ctypes
import os
import sys

import numpy as np
import pytest
import torch
import transformers

import strata_triton as st
from strata_triton.kernels.formats.samples import random_weights, values_of
from strata_triton.modelfile import open_model
from strata_triton.modelfile.convert import convert
from strata_triton.options import Sampling
from strata_triton.support.ggml_types import BY_NAME
from strata_triton.text.tokenizer import Tokenizer
from tests.support.blocks import TYPES, relative_error
from tests.support.checkpoints import write_checkpoint
from tests.support.command import ROOT
from tests.support.serving import serving

pytestmark = pytest.mark.slow
LLAMA = ROOT / ".cache/llama"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def llama():
    sys.path.append(str(ROOT / "perf"))
    from llama_peer import load_bindings

    api = load_bindings(LLAMA / "cpu", LLAMA / "cpu")
    api.llama_backend_init()
    return api


def llama_logits(api, path, ids):
    model = api.llama_model_load_from_file(os.fsencode(path), api.llama_model_default_params())
    assert model
    context = api.llama_init_from_model(model, api.llama_context_default_params())
    batch = api.llama_batch_ext_init(context)
    for position, token in enumerate(ids):
        row = api.llama_batch_ext_add_token(batch, 0, token)
        api.llama_batch_ext_set_pos(batch, row, (ctypes.c_int32 * 4)(position))
        api.llama_batch_ext_set_output_logits(batch, row, True)
    assert api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    width = (api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)),)
    rows = np.stack([np.ctypeslib.as_array(api.llama_get_logits_ith(context, i), width) for i in range(len(ids))])
    api.llama_batch_ext_free(batch)
    api.llama_free(context)
    api.llama_model_free(model)
    return torch.from_numpy(rows)


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "refact"])
def test_llama_cpps_tokenizer_vectors(name):
    path = LLAMA / f"vocab/ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(open_model(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", [name for name in TYPES if not BY_NAME[name].is_float])
def test_the_dequantize_twin_is_ggmls(name):
    raw, out = random_weights(name, (64, 512), np.random.default_rng(0)), np.empty((64, 512), np.float32)
    function = getattr(ctypes.CDLL(LLAMA / "cpu/libggml-base.so"), "dequantize_row_" + name.lower().replace("_k", "_K"))
    function(raw.ctypes, out.ctypes, ctypes.c_int64(out.size))
    assert relative_error(values_of(name, raw), torch.from_numpy(out)) < 1e-7


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe"])
@pytest.mark.parametrize(("experts", "limit"), [("f16", 3e-3), ("q8_0", 4e-2), ("iq4_nl", 4e-2), ("iq4_xs", 4e-2)])
def test_llama_cpp_reads_our_conversions_as_we_do(architecture, experts, limit, llama, tmp_path):
    """It rounds activations to 8 bits beside quantized weights."""
    write_checkpoint(tmp_path, architecture, hidden_size=256, num_attention_heads=4)
    convert(str(tmp_path), tmp_path / "m.gguf", experts)
    ids = list(range(0, 300, 10))
    with st.load(tmp_path / "m.gguf", precision="exact") as llm:
        rows = zip(llama_logits(llama, tmp_path / "m.gguf", ids), llm.logits(ids), strict=True)
    assert np.median([relative_error(*pair) for pair in rows]) < limit


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    convert(f"hf:{GRANITE}", path := tmp_path_factory.mktemp("granite") / "f16.gguf", "f16")
    return path


def test_granite_calls_a_tool_through_the_server_and_reads_its_result(granite):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    function = {"name": "get_weather", "description": "Get the weather forecast for a city", "parameters": parameters}
    messages = [{"role": "user", "content": "What is the weather in Paris for the next 3 days?"}]
    request = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": function}]}
    with st.load(granite) as llm, serving(llm, Sampling(max_tokens=40, temperature=0)) as served:
        message = served.openai.chat.completions.create(**request).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("get_weather", '{"city": "Paris", "days": 3}')
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": '{"forecast": "rain, 11 C"}'}]
        assert "11" in served.openai.chat.completions.create(**request).choices[0].message.content


def test_granite_replies_as_in_transformers(granite):
    messages = [{"role": "user", "content": "Name three rivers, en français."}]
    inputs = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    out = st.generate(granite, messages, precision="exact", temperature=0, max_tokens=16)
    assert out.tokens == expected.tolist()
