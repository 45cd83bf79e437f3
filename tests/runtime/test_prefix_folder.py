"""Conversations that outlive the process."""

import json
import stat
import sys

import numpy as np
import pytest

import strata_triton as st
from strata_triton.runtime import kv_cache, prefix_folder
from tests.support.files import Contents
from tests.support.internals import Stepper
from tests.support.placement import tokens

TALK = tokens(108)  # a recurrent model's turn ends 8 tokens earlier


@pytest.fixture(autouse=True)
def _small_pages_and_pieces(monkeypatch):
    monkeypatch.setattr(kv_cache, "PAGE", 16)
    monkeypatch.setattr(prefix_folder, "_PIECE_BYTES", 3000)


@pytest.fixture
def flash(tiny_models):
    return tiny_models("qwen4exp").gguf


@pytest.fixture
def ask(tmp_path):
    def run(model, prompt, **options):
        options = {"context": 256, "precision": "exact", "prefix_cache_dir": tmp_path / "kept"} | options
        return st.generate(model, prompt, max_tokens=5, temperature=0, **options)

    return run


def files(tmp_path, pattern="*"):
    return sorted((tmp_path / "kept/conversations").glob(pattern))


@pytest.mark.parametrize(("architecture", "cached"), [("qwen3moe", 108), ("qwen35moe", 100), ("qwen4exp", 100)])
def test_a_conversation_comes_back_after_a_restart(architecture, cached, ask, tiny_models, tmp_path, caplog):
    model = tiny_models(architecture).gguf
    ask(model, TALK)
    pages = {path: path.stat().st_mtime_ns for path in files(tmp_path, "*.page")[:]}
    again, fresh = ask(model, TALK + [1] * 40), ask(model, TALK + [1] * 40, prefix_cache_dir=None)
    assert (again.stats.cached_tokens, again.tokens) == (cached, fresh.tokens) and not caplog.text
    assert sum(path.stat().st_mtime_ns == pages.get(path) for path in files(tmp_path)) >= 6, "its pages are shared"
    assert ask(model, TALK + [1] * 40 + [2]).stats.cached_tokens == cached + 40
    if sys.platform != "win32":
        assert {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path)} == {0o600}
        assert stat.S_IMODE((tmp_path / "kept/conversations").stat().st_mode) == 0o700


def test_it_comes_back_with_its_bits(headed_models, tmp_path):
    rows = []
    for _ in range(2):
        with st.load(headed_models("qwen4exp").gguf, context=256, kv="int8", prefix_cache_dir=tmp_path) as llm:
            llm.generate(TALK, max_tokens=1)
            rows.append((stepper := Stepper(llm)).prefill(TALK[:100] + [1] * 20, 0))
            assert stepper.cached == 100
    assert np.array_equal(*rows)


def test_a_later_turn_replaces_the_earlier(flash, ask, tmp_path):
    for turn in range(3):
        ask(flash, TALK + [1] * 20 * turn)
        assert len(files(tmp_path, "*.entry")) == 1


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def rewrite_header(path, **fields):
    line, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(json.dumps(json.loads(line) | fields).encode() + b"\n" + rest)


DAMAGES = {
    "a bit of a page": lambda entry, pages: flip_a_bit(pages[2], 100),
    "a bit of the ids": lambda entry, pages: flip_a_bit(entry, 300),
    "a bit of the state": lambda entry, pages: flip_a_bit(entry, 5000),
    "a short entry": lambda entry, pages: entry.write_bytes(entry.read_bytes()[:-9]),
    "an empty entry": lambda entry, pages: entry.write_bytes(b""),
    "a missing page": lambda entry, pages: pages[0].unlink(),
    "a page in another's place": lambda entry, pages: pages[0].write_bytes(pages[1].read_bytes()),
    "too many tokens": lambda entry, pages: rewrite_header(entry, tokens=2**40),
    "a later version": lambda entry, pages: rewrite_header(entry, version=2),
    "other JSON": lambda entry, pages: entry.write_bytes(b"[1]\n"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_dropped_with_a_warning_and_written_anew(damage, flash, ask, tmp_path, caplog):
    first = ask(flash, TALK)
    DAMAGES[damage](*files(tmp_path, "*.entry"), files(tmp_path, "*.page"))
    again = ask(flash, TALK)
    assert (again.stats.cached_tokens, again.tokens) == (0, first.tokens) and caplog.text.count("is dropped") == 1
    assert ask(flash, TALK).stats.cached_tokens == 100


@pytest.mark.parametrize("other", ["kv", "precision", "weights"])
def test_a_foreign_entry_is_dropped_with_a_warning(other, flash, ask, tmp_path, caplog):
    ask(flash, TALK)
    contents = Contents.read(flash)
    contents.tensors["blk.1.ffn_down_exps.weight"] *= 1 + (other == "weights")
    (tmp_path / "kept/conversations/notes.txt").write_text("mine")
    options = {"kv": {"kv": "int8"}, "precision": {"precision": "fast"}}.get(other, {})
    assert ask(contents.write(tmp_path / "m.gguf"), TALK, **options).stats.cached_tokens == 0
    assert "another model, kv or precision" in caplog.text and files(tmp_path, "notes.txt")


def test_a_copy_of_the_model_is_not_foreign(flash, ask, tmp_path):
    ask(flash, TALK)
    assert ask(Contents.read(flash).write(tmp_path / "m.gguf"), TALK, context=200).stats.cached_tokens == 100


def test_the_folder_is_bounded_and_forgets_the_least_recently_used(flash, ask, tmp_path, monkeypatch, caplog):
    ask(flash, TALK)
    size = sum(path.stat().st_size for path in files(tmp_path))
    monkeypatch.setattr(prefix_folder, "MOST_BYTES", most := 5 * size // 2)
    for prompt in (tokens(108, 1), TALK, tokens(108, 2)):
        ask(flash, prompt)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= most
    assert [ask(flash, prompt).stats.cached_tokens for prompt in (TALK, tokens(108, 1))] == [100, 0]
    monkeypatch.setattr(prefix_folder, "MOST_BYTES", size // 2)
    ask(flash, TALK)
    assert not files(tmp_path) and "larger than the folder may be" in caplog.text


def test_wrong_options(flash, ask, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(st.StrataError, match=r"cannot keep conversations in .*file.*give prefix_cache_dir a folder"):
        ask(flash, TALK, prefix_cache_dir=tmp_path / "file")
    with pytest.raises(st.StrataError, match="needs room for one checkpoint"):
        ask(flash, TALK, prefix_cache=0)
