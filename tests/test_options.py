"""The table of options, and the keywords, flags and switches that come of it."""

import dataclasses
import re

import pytest

import strata_triton as st
from strata_triton.cli.arguments import _flags_of
from strata_triton.options import LoadOptions, Sampling, option, options_of, parse
from strata_triton.support.kinds import integer
from tests.support.command import ROOT

RELEASED_FLAGS = """
    device context prefill threads precision prompt-path gate-up-max prefill-timing no-prefill-timing kv vram
    expert-cache ram vram-reserve-mib resident-experts no-resident-experts resident-headroom-gib short-read
    expert-profile save-expert-profile draft spec cpu-share verify-stepped no-verify-stepped verify-pipe no-verify-pipe
    pipe-helper-sibling no-pipe-helper-sibling helpers peers peer peer-device
    expert-parallel-device prefill-helper-source
    no-prefill-helper-source ep-prefill no-ep-prefill direct-copies no-direct-copies prefill-trace mtp think no-think
    chat-template-kwargs max-tokens temperature top-k top-p min-p repetition-penalty presence-penalty frequency-penalty
    seed stop
"""


def test_one_entry_gives_a_keyword_its_check_its_switch_and_its_flag(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Extended(LoadOptions):
        lanes: int = option(2, integer(1, 9), "Lanes of the bus.", "STRATA_LANES")

    assert parse(Extended, {}).lanes == 2
    monkeypatch.setenv("STRATA_LANES", "4")
    assert [parse(Extended, {"lanes": value}).lanes for value in (None, 8)] == [4, 8]
    with pytest.raises(st.StrataError, match="lanes must be an integer from 1 to 9, not 10"):
        parse(Extended, {"lanes": 10})
    flag = _flags_of(Extended)[-1]
    assert (flag.name, flag.default) == ("lanes", None)
    assert flag.annotation.__metadata__[0].help == "Lanes of the bus.  [default: 2]"


def test_every_released_flag_is_there(call):
    _, text, _ = call("generate", "--help")
    assert set(RELEASED_FLAGS.split()) <= set(re.findall(r"--([a-z-]+)", text))


def test_the_docs_name_every_keyword_and_switch():
    docs = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    for name, entry in (options_of(LoadOptions) | options_of(Sampling)).items():
        assert f"`{name}`" in docs and entry.switch in docs, name
