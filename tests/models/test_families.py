"""Every family and form against transformers. Where a test names no device, it runs on the GPU if there is one."""

import numpy as np
import pytest
import torch

import strata_triton as st
from tests.support.blocks import relative_error
from tests.support.checkpoints import VOCABULARY
from tests.support.families import FAMILIES, FORMS, WINDOW
from tests.support.families.architectures import HEAD_SIZE, LATENT, ROTARY, deepseek2
from tests.support.families.rewriting import with_all_experts_chosen, with_keys
from tests.support.internals import plan_of, prefill_then_decode, runner_of

IDS = np.random.default_rng(0).integers(VOCABULARY, size=420).tolist()
TOLERANCE = 5e-5
EIGHT_BITS = 4e-2  # in the worst row, where keys and values or activations are rounded to them
WINDOWED = ["inkling2_loop-small", "gemma4", "gpt-oss"]


def expected_logits(model, length):
    return model(torch.tensor([IDS[:length]]), use_cache=False).logits[0]


def exact_error(tiny, length, steps=0, **options):
    """The last `steps` tokens are decoded one at a time."""
    with st.load(tiny.gguf, precision="exact", threads=1, context=max(length + 1, 64), **options) as llm:
        found = prefill_then_decode(llm, IDS[:length], steps) if steps else llm.logits(IDS[:length])
    return (found - expected_logits(tiny.reference, length)).abs().max()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("prefill", "steps"), [(None, 0), (WINDOW + 7, 0), (None, 43)], ids=["prompt", "chunks", "token by token"]
)
def test_exact_logits_match_transformers(form, prefill, steps, tiny_models):
    assert exact_error(tiny_models(form), 44, steps, prefill=prefill) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("prefill", [2, WINDOW - 1, WINDOW, WINDOW + 1])
def test_chunks_around_the_windows_length(family, prefill, tiny_models):
    """Two tokens are also fewer than a convolution's history."""
    assert exact_error(tiny_models(family), 40, 3, prefill=prefill) < TOLERANCE


@pytest.mark.parametrize("form", WINDOWED)
@pytest.mark.parametrize(
    ("length", "prefill", "steps"),
    [(300, 50, 5), (420, 200, 5), (270, 64, 150)],
    ids=["in short chunks", "in chunks longer than it", "in steps"],
)
def test_a_text_goes_round_the_ring_of_a_window(form, length, prefill, steps, tiny_models):
    assert exact_error(tiny_models(form), length, steps, prefill=prefill) < TOLERANCE


def test_a_latent_cache_goes_on_into_another_page(tiny_models):
    assert exact_error(tiny_models("deepseek2-v3"), 270, 20, prefill=100) < TOLERANCE


@pytest.mark.parametrize("form", ["inkling2_loop-small", *FAMILIES[1:]])
def test_the_triton_kernels_match_transformers(form, triton_device, tiny_models):
    """A chunk that is longer than the window, a short prefill and a step."""
    assert exact_error(tiny_models(form), WINDOW + 5, 1, prefill=WINDOW + 2, device=str(triton_device)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_the_triton_kernels_match_transformers_in_every_form(form, triton_device, tiny_models):
    assert exact_error(tiny_models(form), 32, 2, prefill=WINDOW + 2, device=str(triton_device)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("form", WINDOWED)
def test_the_triton_kernels_go_round_the_ring(form, triton_device, tiny_models):
    assert exact_error(tiny_models(form), 258, 4, prefill=130, device=str(triton_device)) < TOLERANCE


def fast_errors(form, folder, length=135, steps=10, **options):
    """Those of each row of a prompt, and of each of the steps after it."""
    pair = FORMS[form]()
    model, contents = pair if form == "qwen35" else with_all_experts_chosen(pair)
    with st.load(contents.write(folder / "m.gguf"), threads=1, context=256, **options) as llm:
        found = prefill_then_decode(llm, IDS[:length], steps)
    errors = [relative_error(*rows) for rows in zip(found, expected_logits(model, length), strict=True)]
    return errors[:-steps], errors[-steps:]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kv", "tolerance"), [("f16", 3e-3), ("int8", EIGHT_BITS)])
def test_every_row_of_fast_precision_is_close(family, kv, tolerance, tmp_path):
    prompt, steps = fast_errors(family, tmp_path, kv=kv)
    assert max(prompt + steps) < tolerance


@pytest.mark.parametrize("form", ["inkling2_loop-nvfp4", "gpt-oss-mxfp4", "gemma4", "deepseek2", "minimax-m2"])
@pytest.mark.parametrize(("kv", "tolerance"), [("f16", 3e-3), ("int8", EIGHT_BITS)])
def test_the_triton_kernels_are_close_in_fast_precision(form, kv, tolerance, triton_device, tmp_path):
    prompt, steps = fast_errors(form, tmp_path, WINDOW + 8, 1, kv=kv, device=str(triton_device))
    assert max(prompt + steps) < tolerance


@pytest.mark.parametrize("form", ["inkling2_loop-nvfp4", "gpt-oss-mxfp4", "qwen3moe-scaled"])
def test_fast_precision_applies_scales_and_biases(form, tmp_path):
    """In a step, the CPU rounds the inputs of quantized experts to 8 bits."""
    prompt, steps = fast_errors(form, tmp_path)
    assert max(prompt) < 3e-3 and max(steps) < EIGHT_BITS


def test_the_forms_of_yarn_differ_by_far_more_than_the_tolerance(tiny_models):
    plain, truncated = (expected_logits(tiny_models(form).reference, 44) for form in ("gpt-oss", "gpt-oss-truncated"))
    assert (plain - truncated).abs().max() > 100 * TOLERANCE


def test_glm_flash_without_a_gating_key_routes_by_sigmoid(tmp_path):
    """llama.cpp knows it by its number of layers and its vocabulary."""
    sizes = {"num_hidden_layers": 47, "vocab_size": 154880, "hidden_size": 32}
    model, contents = with_keys(deepseek2(**sizes), {"expert_gating_func": None})
    with st.load(contents.write(tmp_path / "m.gguf"), precision="exact", threads=1, context=64) as llm:
        assert (llm.logits(IDS[:3]) - expected_logits(model, 3)).abs().max() < TOLERANCE


def test_a_scaling_type_of_none_overrides_a_factor(tmp_path):
    model, contents = with_keys(FORMS["minimax-m2"](), {"rope.scaling.type": "none", "rope.scaling.factor": 4.0})
    with st.load(contents.write(tmp_path / "m.gguf"), precision="exact", threads=1, context=64) as llm:
        assert (llm.logits(IDS[:20]) - expected_logits(model, 20)).abs().max() < TOLERANCE


def test_padding_rows_are_no_tokens(tiny_models):
    tiny = tiny_models("inkling2_loop-small")
    with st.load(tiny.gguf, precision="exact", threads=1, context=64) as llm:
        llm.tokenizer.end_tokens = set()
        tokens = llm.generate(IDS[:5], max_tokens=12, temperature=0).tokens
        with pytest.raises(st.StrataError):
            llm.logits([VOCABULARY])
    logits = tiny.reference(torch.tensor([IDS[:5] + tokens])).logits[0]
    assert tokens == logits[4:-1].argmax(1).tolist()


def cache_sizes(tiny, context):
    """The bytes of float16 cache for each position, and those of a sequence's state."""
    with st.load(tiny.gguf, context=context, prefill=64) as llm:
        return runner_of(llm).kv_cache.page(0).nbytes // 256, plan_of(llm).needs.layout.state_bytes


@pytest.mark.parametrize(
    ("family", "full_width", "windows", "convolved"),
    [
        ("gpt-oss", 2 * HEAD_SIZE, 1, 0),
        ("gemma4", 2 * HEAD_SIZE, 2, 0),
        ("inkling2_loop", 7 * 2 * HEAD_SIZE, 8, 15 * 4 * 64),  # each of its 15 visits has a cache of its own
    ],
)
def test_windowed_layers_keep_only_their_window(family, full_width, windows, convolved, tiny_models):
    """`full_width` sums the keys of the full layers, and `convolved` the channels whose last inputs are kept."""
    short, long = (cache_sizes(tiny_models(family), context) for context in (512, 2048))
    position_bytes, state_bytes = long
    assert short == long and position_bytes == 2 * 2 * full_width
    row_bytes = windows * 2 * 2 * 2 * HEAD_SIZE
    assert WINDOW * row_bytes <= state_bytes <= (WINDOW + 128) * row_bytes + 16 * 4 * convolved


@pytest.mark.parametrize(("form", "layers"), [("deepseek2", 2), ("deepseek2-v3-attn-kv-b", 3)])
def test_a_latent_cache_stays_latent(form, layers, tiny_models):
    assert cache_sizes(tiny_models(form), 512) == (layers * 2 * (LATENT + ROTARY), 0)
