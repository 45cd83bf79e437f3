"""The MTP head against transformers' layers, the files that it comes in, and those that are refused."""

import copy

import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.models.inputs import Tokens
from strata_triton.runtime import draft_vocabulary
from strata_triton.runtime.draft_chain import DraftChain
from strata_triton.runtime.draft_vocabulary import DraftVocabulary
from strata_triton.runtime.sequence import Sequence
from tests.support.command import run_command
from tests.support.files import Contents
from tests.support.graphs import pretend_graphs
from tests.support.hybrids import HYBRIDS, logits_and_states
from tests.support.internals import Stepper, plan_of, prefill_then_decode, runner_of

IDS = np.random.default_rng(3).integers(300, size=60).tolist()
EXACT = {"precision": "exact", "context": 64}


@pytest.fixture(params=[*HYBRIDS, "qwen35"])
def headed(request, headed_models):
    return headed_models(request.param)


@pytest.fixture
def flash(headed_models):
    return headed_models("qwen4exp")


def expected_chain(headed, known, length, head=None):
    """The head's logits after IDS[known:length], of which the trunk has read none."""
    states = logits_and_states(headed.tiny.reference, IDS[:known])[1]
    earlier, rows = torch.cat([torch.zeros_like(states[:1]), states]), []
    for end in range(known + 1, length + 1):
        logits, states_out = (head or headed.head).run(IDS[:end], earlier)
        earlier, rows = torch.cat([earlier, states_out[-1:]]), [*rows, logits[-1]]
    return torch.stack(rows)


@pytest.fixture(autouse=True)
def _keep_the_heads_logits(monkeypatch):
    """In a buffer that a graph fills too."""
    create, compute = DraftVocabulary.__init__, DraftVocabulary.logits

    def created(vocabulary, head):
        create(vocabulary, head)
        vocabulary.last_logits = torch.empty(len(vocabulary.embeddings), device=head.backend.device)

    def logits(vocabulary, *arguments):
        rows = compute(vocabulary, *arguments)
        vocabulary.last_logits.copy_(rows[0])
        return rows

    monkeypatch.setattr(DraftVocabulary, "__init__", created)
    monkeypatch.setattr(DraftVocabulary, "logits", logits)


def drafts_after(llm, ids, position, count):
    """Draft after the sequence that has run last, which must still have its memory."""
    runner, sequence, drafts = runner_of(llm), llm.engine.admission.running[-1], []
    run = Tokens(np.array(ids, np.int32), position, position + 1, sequence.memory.addresses)

    def links():
        drafts.extend((yield from runner.chain.draft([sequence], [run], count))[0].drafts)

    with runner.on_device(), runner.experts.working():
        for link in links():
            link()
    return drafts


def chain(llm, known, length):
    """The head's logits, when it is fed IDS in place of its own drafts."""
    rows = []
    for at in range(known, length):
        (best,) = drafts_after(llm, IDS, at, 1)
        rows.append(runner_of(llm).chain.vocabulary.last_logits.cpu().clone())
        assert best == rows[-1].argmax()
    return torch.stack(rows)


def test_chained_drafts_after_chunks_and_steps_match_transformers(headed, device):
    with st.load(headed.gguf, device=str(device), draft="mtp", prefill=24, **EXACT) as llm:
        prefill_then_decode(llm, IDS[:27], 1)
        assert (chain(llm, 27, 29) - expected_chain(headed, 27, 29)).abs().max() < 5e-5


@pytest.mark.parametrize("options", [{}, {"expert_cache": "40KiB", "cpu_share": 0.5}], ids=["resident", "cached"])
def test_the_head_goes_back_with_the_model(options, flash, monkeypatch):
    pretend_graphs(monkeypatch)
    with st.load(flash.gguf, draft="mtp", prefill=50, **EXACT, **options) as llm:
        stepper = Stepper(llm)
        stepper.prefill(IDS[:40] + [1] * 5, 40)
        llm.generate([9] * 30, max_tokens=8)
        stepper.prefill(IDS[:41], 0)
        assert stepper.cached == 40
        assert (chain(llm, 41, 48) - expected_chain(flash, 41, 48)).abs().max() < 5e-5


def test_links_that_feed_each_other_draft_what_the_host_would_feed_them(flash):
    with st.load(flash.gguf, draft="mtp", **EXACT) as llm:
        Stepper(llm).prefill(IDS[:6])
        ids = IDS[:7]
        for at in range(6, 9):  # the trail wraps round
            ids += drafts_after(llm, ids, at, 1)
        assert drafts_after(llm, IDS, 6, 3) == ids[7:]


def test_the_heads_vocabulary_follows_the_conversation(flash, device, monkeypatch):
    monkeypatch.setattr(draft_vocabulary, "HELD_PAGES", 2)
    with st.load(flash.gguf, device=str(device), draft="mtp", **EXACT) as llm:
        Stepper(llm).prefill(IDS[:8])
        vocabulary, expected = runner_of(llm).chain.vocabulary, expected_chain(flash, 8, 9)[0]
        table = runner_of(llm).chain.head.embedding.tensor.data[0]
        for news, pages in [([], [0, 1]), ([200, 201, 130], [0, 3]), ([130], [2, 3]), ([200, 5], [0, 3])]:
            vocabulary.follow(news)
            held = [token for page in pages for token in range(64 * page, 64 * page + 64)]
            (best,) = drafts_after(llm, IDS, 8, 1)
            assert vocabulary.pages.tolist() == pages and best == held[expected[held].argmax()]
            assert (vocabulary.last_logits.cpu() - expected[held]).abs().max() < 5e-5
            assert np.array_equal(vocabulary.embeddings.cpu(), table[held])
            assert [vocabulary.slots[page] for page in pages] == [0, 1] and (vocabulary.slots >= 0).sum() == 2


@pytest.mark.parametrize("pages", [512, 3], ids=["the whole vocabulary", "a part"])
def test_a_link_that_is_queued_behind_the_step_drafts_the_same(pages, flash, monkeypatch):
    """At a high temperature the model and a random head agree often, since they share their noise."""
    pretend_graphs(monkeypatch)
    monkeypatch.setattr(draft_vocabulary, "HELD_PAGES", pages)
    proposed, starts, has_started = [], [], DraftChain._has_started
    monkeypatch.setattr(Sequence, "replace_drafts", lambda sequence, drafts: proposed.append(drafts) or drafts)
    monkeypatch.setattr(DraftChain, "_has_started", lambda *given: starts.append(has_started(*given)) or starts[-1])

    def drafted():
        proposed.clear()
        with st.load(flash.gguf, draft="mtp", parallel=2, **EXACT) as llm:
            llm.tokenizer.end_tokens = set()
            replies = llm.generate_batch([IDS[:9], IDS[9:20]], max_tokens=40, temperature=3, seed=1)
        return [reply.tokens for reply in replies], proposed.copy(), [reply.stats.accepted for reply in replies]

    early = drafted()
    assert starts.count(True) > 3 and (pages == 512 or starts.count(False) > 3) and min(early[2]) > 3
    monkeypatch.setattr(DraftChain, "start", lambda *arguments: None)
    assert drafted() == early


def head_alone(headed, borrows):
    """As llama.cpp's converter writes it with --mtp."""
    whole = Contents.read(headed.gguf)
    kept = ("blk.2.",) if borrows else ("blk.2.", "token_embd", "output.")
    keys = {key: value for key, value in whole.keys.items() if ".ple." not in key}
    return Contents(keys, {name: data for name, data in whole.tensors.items() if name.startswith(kept)})


@pytest.mark.parametrize("form", ["borrowed", "own tables", "nextn tables"])
def test_a_head_in_a_file_of_its_own(form, headed, tmp_path):
    contents, head = head_alone(headed, form != "own tables"), headed.head
    if form != "borrowed":  # and they differ from the model's
        head = head._replace(model=copy.deepcopy(head.model))
        names = ("token_embd", "output") if form == "own tables" else ("embed_tokens", "shared_head_head")
        for name, table in zip(names, (head.model.model.embed_tokens, head.model.lm_head), strict=True):
            prefix = "" if form == "own tables" else "blk.2.nextn."
            contents.tensors[f"{prefix}{name}.weight"] = table.weight.copy_(table.weight.roll(1, 0)).numpy()
    with st.load(headed.tiny.gguf, draft=contents.write(tmp_path / "mtp-head.gguf"), **EXACT) as llm:
        Stepper(llm).prefill(IDS[:30])
        assert (chain(llm, 30, 32) - expected_chain(headed, 30, 32, head)).abs().max() < 5e-5
        assert llm.generate(IDS[:20], max_tokens=6, temperature=0).stats.drafted > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.keys.update({"qwen4exp.embedding_length": 96}), "embedding_length is 96, not 64"),
        (lambda file: file.keys.update({"qwen4exp.rope.freq_base": 9.0}), "freq_base is 9.0, not 500"),
        (lambda file: file.keys.update({"general.architecture": "qwen35moe"}), "is for qwen35moe, not qwen4exp"),
        (lambda file: file.keys["tokenizer.ggml.tokens"].reverse(), "another vocabulary"),
        (lambda file: file.tensors.update({"blk.1.nextn.enorm.weight": np.ones(64, np.float32)}), "follows 1 layers"),
        (lambda file: file.tensors.pop("blk.2.nextn.eh_proj.weight"), "eh_proj.weight' is missing"),
        (lambda file: file.tensors.update({"output.weight": np.ones((7, 64), np.float32)}), r"is \[7, 64\]"),
        (lambda file: file.tensors.update({"blk.2.attn_q.bias": np.ones(64, np.float32)}), "variant of the MTP head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(change, message, flash, tmp_path):
    change(contents := head_alone(flash, borrows=True))
    with pytest.raises(st.StrataError, match=rf"head\.gguf: .*{message}"):
        st.load(flash.tiny.gguf, draft=contents.write(tmp_path / "head.gguf"))


def test_a_model_without_a_head(flash, tiny):
    for model, draft, message in [
        (flash.tiny.gguf, "mtp", "holds no MTP head"),
        (flash.tiny.gguf, flash.tiny.gguf, "holds no MTP head"),
        (tiny.gguf, flash.gguf, "qwen3moe model takes no MTP head"),
    ]:
        with pytest.raises(st.StrataError, match=message):
            st.load(model, draft=draft)


def test_auto_takes_the_head_unless_it_is_damaged_or_too_large(flash, tmp_path, caplog):
    def planned(path, **options):
        with st.load(path, device="cpu", context=64, prefill=16, **options) as llm:
            return plan_of(llm)

    assert planned(flash.gguf).needs.draft_bytes > 0 == planned(flash.gguf, draft=None).needs.draft_bytes
    assert not caplog.text
    contents = Contents.read(flash.gguf)
    del contents.tensors["blk.2.nextn.enorm.weight"]
    assert planned(contents.write(tmp_path / "m.gguf")).needs.draft_bytes == 0 and "enorm" in caplog.text
    least = planned(flash.gguf, draft=None, expert_cache="13KiB")
    tight = {"vram": least.device_bytes, "expert_cache": "13KiB"}
    assert planned(flash.gguf, **tight).needs.draft_bytes == 0 and "head is left out" in caplog.messages[-1]
    with pytest.raises(st.StrataError, match="use draft None"):
        planned(flash.gguf, draft="mtp", **tight)


def test_the_commands_flags(flash):
    done = run_command(
        "generate", flash.gguf, "hi", "--raw", "--mtp", "--spec", "3", "--max-tokens", "6", "--seed", "1"
    )
    assert done.returncode == 0 and "drafts accepted" in done.stderr
    refused = run_command("plan", flash.gguf, "--mtp", "--draft", "none")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and "contradicts" in refused.stderr
