import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.runtime import kv_cache
from tests.support.files import Contents
from tests.support.internals import Stepper, plan_of, prefix_cache_of, runner_of

# As Qwen's: the reply is opened with the start of its thinking, and earlier turns lose theirs.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}"
)
IDS = np.random.default_rng(1).integers(300, size=400).tolist()


@pytest.fixture(params=["qwen3moe", "qwen35moe", "qwen4exp"])
def model(request, tiny_models, tmp_path):
    contents = Contents.read(tiny_models(request.param).gguf)
    contents.keys["tokenizer.chat_template"] = THINKING
    return contents.write(tmp_path / "m.gguf")


def loaded(model, **options):
    return st.load(model, **{"precision": "exact", "context": 800, "prefill": 128} | options)


def greedy(llm, prompt, **options):
    return llm.generate(prompt, **{"temperature": 0, "max_tokens": 6} | options)


def fresh(model, prompt, **options):
    with loaded(model) as llm:
        return greedy(llm, prompt, **options).tokens


def test_a_continued_reply_and_a_repeated_prompt(model):
    with loaded(model) as llm:
        first = greedy(llm, IDS[:50])
        longer = IDS[:50] + first.tokens + IDS[60:80]
        second, again, other = greedy(llm, longer), greedy(llm, IDS[:50]), greedy(llm, IDS[:70])
    assert [out.stats.cached_tokens for out in (first, second, again, other)] == [0, 55, 49, 50]
    assert [second.tokens, again.tokens, other.tokens] == [fresh(model, longer), first.tokens, fresh(model, IDS[:70])]


@pytest.mark.parametrize("thinks", [True, False])
def test_a_conversation_survives_dropped_thinking_and_side_requests(thinks, model):
    options, messages, settled = {"chat_template_kwargs": {"enable_thinking": thinks}}, [], 0
    with loaded(model) as llm:
        for turn in range(12):
            messages.append({"role": "user", "content": f"the quick brown fox {turn}"})
            out = greedy(llm, messages, **options)
            assert out.stats.cached_tokens >= settled
            text = llm.template.render(messages, options["chat_template_kwargs"])
            settled = len(llm.tokenizer.encode(text[: text.rindex("\n<|im_start|>")]))
            messages.append({"role": "assistant", "content": "hm</think>dog"})
            greedy(llm, [{"role": "system", "content": f"title {turn}"}])
            llm.logits(IDS[:20])
    assert settled > 300 and out.tokens == fresh(model, messages[:-1], **options)


def test_an_edit_goes_on_from_an_interval_and_a_shared_start_is_learned(model):
    prompts = [IDS[:250] + [token] * 90 for token in (1, 2, 3)]
    with loaded(model) as llm:
        outs = [greedy(llm, prompt) for prompt in prompts]
        is_recurrent = plan_of(llm).needs.layout.state_bytes > 0
    assert [out.stats.cached_tokens for out in outs] == [0, 200 if is_recurrent else 250, 250]
    assert [out.tokens for out in outs[1:]] == [fresh(model, prompt) for prompt in prompts[1:]]


def test_a_repeated_prompt_gives_the_same_bits_in_fast_precision(model):
    with loaded(model, precision="fast") as llm:
        stepper = Stepper(llm)
        runs = [[stepper.prefill(IDS[:90], 80), *(stepper.decode(token) for token in (4, 5))] for _ in range(2)]
    assert np.array_equal(*runs)


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_random_requests_with_little_room_match_a_fresh_start(kv, model, monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    rng, seen, saved = np.random.default_rng(0), [IDS[:30]], 0
    with (
        loaded(model, context=160, prefill=40, kv=kv, prefix_cache=600_000) as llm,
        loaded(model, context=160, kv=kv) as oracle,
    ):
        stepper, tolerance = Stepper(llm), 5e-5 if kv == "f16" else 2e-2  # a code may round the other way
        for _ in range(60):
            base = seen[-rng.integers(1, min(len(seen), 6) + 1)]
            kept = rng.choice([len(base), len(base), max(len(base) - 5, 1), rng.integers(len(base)) + 1, 1])
            ids = (base[:kept] + rng.integers(300, size=rng.choice([0, 3, 20, 50])).tolist())[:150]
            logits = stepper.prefill(ids, len(ids) - 5)
            seen, saved = [*seen, ids], saved + stepper.cached
            for token in rng.integers(300, size=rng.integers(4)).tolist():
                logits, seen[-1] = stepper.decode(token), [*seen[-1], token]
            assert np.abs(logits - Stepper(oracle).prefill(seen[-1])).max() < tolerance
            assert prefix_cache_of(llm).pager.swap.size <= 600_000
    assert saved > sum(map(len, seen)) / 3  # or the above would say little about reuse


def test_an_interrupt_loses_only_the_sequence_in_hand(model, monkeypatch):
    with loaded(model, prefill=8) as llm:
        greedy(llm, IDS[:60])
        runner = runner_of(llm)

        def interrupted(batch, run=runner.run):
            run(batch)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runner, "run", interrupted)
            greedy(llm, IDS[:90])
        out = greedy(llm, IDS[:90])
    assert (out.stats.cached_tokens, out.tokens) == (60, fresh(model, IDS[:90]))


def test_nothing_is_kept_of_a_request_that_gave_nan(model, tmp_path):
    contents = Contents.read(model)
    contents.tensors["token_embd.weight"][301] = np.inf
    with loaded(contents.write(tmp_path / "inf.gguf")) as llm:
        with pytest.raises(st.StrataError, match="non-finite"):
            greedy(llm, [*IDS[:40], 301])
        assert greedy(llm, IDS[:39]).tokens == fresh(model, IDS[:39])


def test_the_triton_kernels_stop_for_a_checkpoint_inside_a_chunk(tiny_models, triton_device):
    tiny, ids = tiny_models("qwen4exp"), IDS[:10] + IDS[100:102]
    with loaded(tiny.gguf, device=str(triton_device), context=400) as llm:
        stepper = Stepper(llm)
        stepper.prefill(IDS[:13], 10)
        logits = stepper.prefill(ids, 0)
    assert (
        stepper.cached == 10 and np.abs(logits - tiny.reference(torch.tensor([ids])).logits[0, -1].numpy()).max() < 5e-5
    )


def test_thinking_is_switched_through_the_template(model):
    messages, opening = [{"role": "user", "content": "hi"}], "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    with loaded(model) as llm:
        for switch, rest in [(None, "<think>\n"), (True, "<think>\n"), (False, "<think>\n\n</think>\n\n")]:
            out = greedy(llm, messages, chat_template_kwargs=None if switch is None else {"enable_thinking": switch})
            assert out.stats.prompt_tokens == len(llm.tokenizer.encode(opening + rest))
            assert out.tokens == greedy(llm, opening + rest).tokens
