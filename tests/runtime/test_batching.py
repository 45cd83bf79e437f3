"""Continuous batching: neighbours change a reply's speed alone, and none waits long for another."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.runtime import admission, kv_cache, scheduler
from strata_triton.runtime.sampler import Sampler
from strata_triton.runtime.turns import Turns
from tests.support.batching import check_bits_together_and_alone, recite, steps_in, watch_batches
from tests.support.files import Contents
from tests.support.graphs import pretend_graphs
from tests.support.hybrids import HYBRIDS
from tests.support.internals import plan_of, prefix_cache_of, runner_of
from tests.support.placement import WHOLE, tokens
from tests.support.serving import wait_until
from tests.support.talking import replied

EXACT = {"precision": "exact", "context": 256, "prefill": 32}
ENDLESS = {"temperature": 0, "logit_bias": {5: 100}}


@pytest.mark.parametrize("architecture", ["granitemoe", "qwen3moe", *HYBRIDS])
def test_a_row_keeps_its_bits_beside_15_others(architecture, tiny_models, monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    check_bits_together_and_alone(tiny_models(architecture).gguf, monkeypatch, 16, length=30)


@pytest.mark.parametrize(
    "options",
    [
        {"kv": "int8"},
        {"expert_cache": WHOLE // 5, "ram": WHOLE},
        {"expert_cache": WHOLE // 5, "ram": WHOLE // 2},
        {"expert_cache": WHOLE // 8, "ram": 0, "helpers": ["cpu@1GiB"], "device": "cpu"},
        {"expert_cache": WHOLE // 8, "ram": 0, "peer": "cpu@1GiB", "device": "cpu"},
    ],
    ids=["8 bits", "RAM", "the file", "a helper", "a peer"],
)
@pytest.mark.parametrize("sequences", [3, 12])
def test_and_in_every_placement(sequences, options, mixed, monkeypatch):
    pretend_graphs(monkeypatch)
    check_bits_together_and_alone(mixed, monkeypatch, sequences, length=20, **options)


def test_and_on_the_triton_kernels(headed_models, triton_device, monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    options = {"device": str(triton_device), "draft": "mtp", "spec": 3}
    check_bits_together_and_alone(headed_models("qwen4exp").gguf, monkeypatch, 2, length=20, start=14, **options)


@pytest.mark.parametrize(
    ("options", "widths"),
    [({}, {21}), ({"expert_cache": "40KiB", "cpu_share": 0.5}, {21}), ({"peer": "cpu@1MiB", "device": "cpu"}, {16})],
    ids=["resident", "cached", "a peer"],
)
def test_larger_steps_match_transformers(options, widths, tiny_models, monkeypatch):
    tiny, texts = tiny_models("qwen4exp"), [tokens(14, seed) for seed in range(21)]
    with st.load(tiny.gguf, parallel=21, draft=None, **EXACT, **options) as llm:
        batches = watch_batches(llm, monkeypatch)
        found = recite(llm, texts, 9)
    assert {max(map(len, steps_in(batches)))} == widths
    for rows, text in zip(found, texts, strict=True):
        expected = tiny.reference(torch.tensor([text[:-1]])).logits[0, -len(rows) :].numpy()
        assert np.abs(rows - expected).max() < 5e-5


@pytest.fixture
def flash(headed_models):
    return headed_models("qwen4exp").gguf


def test_a_batch_gives_what_each_prompt_gives_alone(flash, monkeypatch):
    monkeypatch.setattr(scheduler, "_DECODE_SHARE", 0)  # or the clock would decide how many decode at once
    prompts, sampling = [tokens(length, length) for length in (70, 3, 20, 45, 9, 33)], {"max_tokens": 12, "seed": 3}
    with st.load(flash, parallel=4, draft="mtp", **EXACT) as llm:
        batches = watch_batches(llm, monkeypatch)
        together = llm.generate_batch(iter(prompts), **sampling)
        assert max(map(len, steps_in(batches))) == 4 and llm.generate_batch([]) == []
        alone = [llm.generate(prompt, **sampling) for prompt in prompts]
        top_k, layers = plan_of(llm).needs.config.top_k, plan_of(llm).needs.model_layers
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]
    for reply, prompt in zip(together, prompts, strict=True):
        stats = reply.stats
        assert (stats.prompt_tokens, stats.completion_tokens) == (len(prompt), len(reply.tokens))
        assert stats.accepted <= stats.drafted and stats.expert_hits >= len(prompt) * top_k * layers


@pytest.mark.parametrize(
    ("prompts", "message"), [("text", "a list of prompts, not str"), (3, "not int"), ([[1], []], "prompt 1: .*empty")]
)
def test_a_wrong_batch(prompts, message, talkers):
    with pytest.raises(st.StrataError, match=message):
        talkers("granite").generate_batch(prompts)


def test_threads_keep_their_own_sampling_and_grammar(talkers):
    llm, messages = talkers("granite"), [{"role": "user", "content": "hello"}]
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
    kinds = [{"seed": 1}, {"seed": 2, "top_k": 3}, {"temperature": 0, "stop": "e"}, {"seed": 1, "json_schema": schema}]

    def reply(kind):
        return llm.generate(messages, max_tokens=30, logprobs=1, **kind).text

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, kinds * 4)) == list(map(reply, kinds)) * 4


def test_two_open_streams_share_steps_and_read_their_prompts_once(flash, monkeypatch):
    with st.load(flash, draft=None, **EXACT) as llm:
        batches = watch_batches(llm, monkeypatch)
        streams = [llm.stream(tokens(60, seed), max_tokens=20, **ENDLESS) for seed in (1, 2)]
        assert len(list(zip(*streams, strict=True))) == 20
    assert sum(batch for batch in batches if isinstance(batch, int)) == 120 and batches.count([1, 1]) >= 5


def test_a_stream_that_nobody_reads_pauses_and_makes_way(flash):
    with st.load(flash, parallel=2, draft=None, **EXACT) as llm:
        expected = [llm.generate(tokens(9, seed), max_tokens=90, seed=seed).tokens for seed in range(3)]
        streams = [llm.stream(tokens(9, seed), max_tokens=90, seed=seed) for seed in range(3)]
        firsts = [next(stream) for stream in streams]
        llm.generate([7], max_tokens=100, **ENDLESS)
        longest = 9 + 33 + plan_of(llm).machine.on_gpu  # a GPU has its next step under way by then
        assert all(len(sequence.ids) <= longest for sequence in llm.engine.admission.sequences())
        found = [
            [token for chunk in (first, *rest) for token in chunk.tokens]
            for first, rest in zip(firsts, streams, strict=True)
        ]
    assert found == expected


@pytest.mark.parametrize("options", [{}, {"expert_cache": "40KiB", "cpu_share": 0}], ids=["resident", "cached"])
def test_decoding_goes_on_between_chunks_and_a_short_prompt_passes_a_long_one(options, flash, monkeypatch):
    monkeypatch.setattr(scheduler, "_DECODE_SHARE", 1e-9)  # one step after each chunk, however long that has taken
    with st.load(flash, draft=None, **EXACT, **options) as llm:
        stream, batches = llm.stream([7], max_tokens=30, **ENDLESS), watch_batches(llm, monkeypatch)
        next(stream)
        long, short = llm.generate_batch([tokens(200), tokens(5, 1)], max_tokens=1, **ENDLESS)
    assert batches.index(5) <= 4 and (len(long.tokens), len(short.tokens)) == (1, 1)
    assert not any(isinstance(one, int) and isinstance(other, int) for one, other in itertools.pairwise(batches[1:9]))


@pytest.mark.parametrize("prefix_cache", [None, 0], ids=["swapped", "prefilled again"])
def test_a_short_request_does_not_wait_for_long_ones_to_end(prefix_cache, flash, monkeypatch):
    with st.load(flash, parallel=2, prefix_cache=prefix_cache, draft=None, **EXACT) as llm:
        llm.tokenizer.end_tokens = set()
        expected = [llm.generate(tokens(9, seed), max_tokens=150, seed=seed).tokens for seed in (1, 2)]
        batches = watch_batches(llm, monkeypatch)
        with ThreadPoolExecutor(2) as pool:
            long = [pool.submit(llm.generate, tokens(9, seed), max_tokens=150, seed=seed) for seed in (1, 2)]
            wait_until(lambda: [1, 1] in batches)
            llm.generate([7], max_tokens=3, **ENDLESS)
            steps = len(steps_in(batches))
    assert steps < 2 * admission.QUANTUM and [reply.result().tokens for reply in long] == expected


def test_a_reply_that_fails_or_is_cancelled_takes_no_other_with_it(flash, tmp_path, monkeypatch):
    contents, edits, cancel = Contents.read(flash), Sampler.edits, threading.Event()
    contents.tensors["token_embd.weight"][301] = np.inf

    def failing(sampler, ids, drafts):
        if replied(sampler, ids) == 4 and sampler.options.seed == 13:
            raise st.StrataError("broken")
        if replied(sampler, ids) == 6 and sampler.options.cancel:
            cancel.set()
        return edits(sampler, ids, drafts)

    with st.load(contents.write(tmp_path / "inf.gguf"), draft=None, **EXACT) as llm:
        sampling = {"max_tokens": 25, "temperature": 0, "logit_bias": {301: -100}}
        expected = llm.generate(tokens(9), **sampling).tokens
        monkeypatch.setattr(Sampler, "edits", failing)
        kinds = [sampling, sampling | {"seed": 13}, sampling | {"cancel": cancel}, {"logit_bias": {301: 100}}]
        sound, broken, cancelled, infinite = streams = [llm.stream(tokens(9), **kind) for kind in kinds]
        first, *_ = map(next, streams)
        assert [token for chunk in (first, *sound) for token in chunk.tokens] == expected
        assert list(cancelled)[-1].finish_reason == "cancelled"
        for stream, message in [(broken, "broken"), (infinite, "non-finite")]:
            with pytest.raises(st.StrataError, match=message):
                list(stream)


@pytest.mark.parametrize("error", [st.StrataError("broken"), KeyboardInterrupt()], ids=repr)
def test_a_step_that_fails_on_the_device_costs_only_the_sequence_at_fault(error, flash, monkeypatch):
    with st.load(flash, draft=None, **EXACT) as llm:
        sampling, run = {"max_tokens": 20, "temperature": 0}, runner_of(llm).run
        expected = llm.generate(tokens(9), **sampling).tokens

        def failing(batch):
            output = run(batch)
            if any(sequence.ids == [7, 5, 5, 5] for sequence in batch.sequences):
                raise error
            return output

        monkeypatch.setattr(runner_of(llm), "run", failing)
        first = next(stream := llm.stream(tokens(9), **sampling))
        with pytest.raises(type(error)):
            llm.generate([7], **ENDLESS)
        assert [token for chunk in (first, *stream) for token in chunk.tokens] == expected


def test_asyncio(talkers):
    llm, sampling = talkers("granite"), {"max_tokens": 15, "seed": 4}

    async def streamed(prompt):
        return "".join([chunk.text async for chunk in llm.astream(prompt, **sampling)])

    async def cancelled(coroutine):
        wait_until(lambda: not llm.engine.admission.running)  # a reply leaves just after its last chunk
        task = asyncio.create_task(coroutine)
        while not llm.engine.admission.running:
            await asyncio.sleep(0.001)
        (sequence,) = llm.engine.admission.running
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        wait_until(lambda: not (llm.engine.admission.running or prefix_cache_of(llm).pager.running))
        return task.cancelled() and sequence.room > 0

    async def read_on():
        return [chunk async for chunk in llm.astream([7], **ENDLESS)]

    async def main():
        whole, *texts = await asyncio.gather(llm.agenerate("a", **sampling), streamed("b"), streamed("c"))
        with pytest.raises(st.StrataError, match="empty"):
            await llm.agenerate([])
        assert (await llm.agenerate("a", max_tokens=0)).finish_reason == "length"
        assert await cancelled(llm.agenerate([7], **ENDLESS)) and await cancelled(read_on())
        return [whole.text, *texts]

    assert asyncio.run(main()) == [llm.generate(prompt, **sampling).text for prompt in "abc"]


@pytest.mark.parametrize(("seconds_of_four", "best"), [(2.0, 4), (8.0, 1)])
def test_sequences_take_turns_where_a_batch_is_slower(seconds_of_four, best):
    turns, widths = Turns(), []
    for _ in range(3000):
        widths.append(width := turns.width(4))
        turns.note(width, seconds_of_four if width == 4 else 1.0)
    assert 0.9 < widths.count(best) / len(widths) < 1


def test_in_turns_every_sequence_gets_its_own(flash, monkeypatch):
    monkeypatch.setattr(Turns, "_choose", lambda turns, sequences: 1)
    with st.load(flash, draft=None, expert_cache="40KiB", cpu_share=0, **EXACT) as llm:
        order, run = [], runner_of(llm).run
        monkeypatch.setattr(runner_of(llm), "run", lambda batch: order.append(batch.sequences[0].ids[0]) or run(batch))
        llm.generate_batch([[7], [8]], max_tokens=100, **ENDLESS)
    assert 16 < max(len(list(turn)) for _, turn in itertools.groupby(order)) <= 40
