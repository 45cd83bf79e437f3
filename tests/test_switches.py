import re

import pytest
import torch

import strata_triton as st
from tests.support.blocks import relative_error
from tests.support.command import run_command


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("STRATA_PF_XMX", "3", r"0 \(onemkl\), 1 \(xmx-staged\) or 2 \(xmx\)"),
        ("STRATA_PF_XMX", "fused", "it is 'fused'"),
        ("STRATA_PF_XMX_GU_MAX", "-1", "0 or more"),
        ("STRATA_PF_XMX_GU_MAX", "2.5", "whole number"),
        ("STRATA_PREFILL_TIMING", "2", r"0 \(off\) or 1 \(on\)"),
        ("STRATA_EP_PREFILL", "off", r"0 \(off\) or 1 \(on\)"),
        ("STRATA_PREFILL_HELPER_SOURCE", "2", r"0 \(off\) or 1 \(on\)"),
        ("STRATA_DIRECT_COPIES", "yes", r"0 \(off\) or 1 \(on\)"),
    ],
)
def test_a_wrong_switch_lists_the_right_values_before_the_file_is_opened(name, value, message, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(st.StrataError, match=f"{name} must be .*{message}"):
        st.load("absent.gguf")


def test_the_command_reports_it_in_one_line(tiny):
    done = run_command("generate", tiny.gguf, "hi", STRATA_PF_XMX="7")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "2 (xmx)" in done.stderr


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [("prompt_path", 2, "'xmx-staged', 'onemkl'"), ("gate_up_max", -1, "at least 0"), ("prefill_timing", 1, "True or")],
)
def test_a_wrong_keyword(keyword, value, message):
    with pytest.raises(st.StrataError, match=f"{keyword} must be .*{message}"):
        st.load("absent.gguf", **{keyword: value})


def test_keywords_win_and_each_chunk_prints_its_phases(tiny, triton_device, monkeypatch, capsys):
    for name, value in [("STRATA_PF_XMX", "2"), ("STRATA_PF_XMX_GU_MAX", "1000"), ("STRATA_PREFILL_TIMING", "1")]:
        monkeypatch.setenv(name, value)
    ids = list(range(11))
    with st.load(tiny.gguf, device=str(triton_device), prefill=10, prompt_path="xmx-staged", gate_up_max=3) as llm:
        capsys.readouterr()
        found = llm.logits(ids)
    assert relative_error(found, tiny.reference(torch.tensor([ids])).logits[0].detach()) < 3e-3
    first, second = capsys.readouterr().err.splitlines()
    assert re.sub(r" \d+\.\d\d", "", first) == (
        "prefill of 10 tokens at 0: ms: embedding, attention, router, sort, gate/up (onemkl), down (xmx-staged), sum"
    )
    assert second.startswith("prefill of 1 tokens at 10") and "down (matvec)" in second
    total, *parts = map(float, re.findall(r"\d+\.\d\d", first))
    assert total > 0 and total == pytest.approx(sum(parts), abs=0.05)


def test_timing_on_the_cpu_and_switched_off_by_its_keyword(tiny, monkeypatch, capsys):
    monkeypatch.setenv("STRATA_PREFILL_TIMING", "1")
    for keyword, lines in [(None, 1), (False, 0)]:
        capsys.readouterr()
        st.generate(tiny.gguf, "the fox", device="cpu", max_tokens=3, prefill_timing=keyword)
        assert capsys.readouterr().err.count(", experts ") == lines
