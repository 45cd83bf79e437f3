"""llama.cpp's spellings, the help, and what a load says."""

import re

import pytest

import strata_triton as st
from strata_triton.options import LoadOptions, Sampling, options_of


@pytest.mark.parametrize(
    "line",
    [
        "-m MODEL -p hi -c 64 --temp 0 --kv q8_0",
        "hi --ctx-size=64 --temp=0 --kv Q8_0 --model=MODEL",
        "--stop -m --stop -ngl -hf some/model:F16 hi -c64 --temp 0 --kv q8_0",
        "-c 64 --temp 0 --kv q8_0 --hf-repo hf:some/model -- hi",
    ],
)
def test_llama_cpps_spellings(line, call, tiny, hub):
    hub.files["m-F16.gguf"] = tiny.gguf
    words = [word.replace("MODEL", str(tiny.gguf)) for word in line.split()]
    code, out, err = call("generate", "--max-tokens", 5, "--repeat-penalty", 1.5, *words)
    options = {"kv": "int8", "temperature": 0, "max_tokens": 5, "repetition_penalty": 1.5}
    assert (code, out) == (0, st.generate(tiny.gguf, [{"role": "user", "content": "hi"}], **options).text + "\n")
    assert "context   64 tokens" in err and "sampling  temperature 0, repetition_penalty 1.5\n" in err


def test_a_context_of_0_is_the_models_own(call, tiny):
    assert call("plan", tiny.gguf, "-c", 0)[1].splitlines()[0] == call("plan", tiny.gguf)[1].splitlines()[0]


def test_the_help_has_few_flags_first_and_every_default(call):
    groups = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", call("serve", "--help")[1], re.MULTILINE))
    assert list(groups)[:5] == ["Arguments", "Options", "Access", "Sampling", "Conversations"]
    first = re.findall(r"^  (?:-\w, )?--([\w-]+)", groups["Options"], re.MULTILINE)
    assert {"host", "port", "api-key", "context", "vram", "temperature"} <= set(first) and len(first) <= 12
    entries = [" ".join(entry.split()) for entry in re.split(r"^  (?=-)", "".join(groups.values()), flags=re.M)]
    for name, option in (options_of(LoadOptions) | options_of(Sampling)).items():
        found = [entry for entry in entries if re.match(rf"(-\w, )?--{name.replace('_', '-')}[ ,]", entry)]
        assert not option.help or ["[default: " in entry for entry in found] == [True], name


def test_a_load_ends_with_what_it_chose(call, headed_models):
    flags = "--device", "cpu", "-c", "1k", "--parallel", 2, "--max-tokens", 1, "--top-k", 5, "--raw"
    *lines, _ = call("generate", headed_models("qwen35moe").gguf, "hi", *flags)[2].splitlines()[-6:]
    assert re.fullmatch(r"experts   100% in RAM \([\d.]+ [KM]iB\)", lines.pop(2))
    assert lines == [
        "device    cpu",
        "context   1,024 tokens; up to 2 requests at once",
        "sampling  temperature 0.7, top_k 5",
        "drafts    the MTP head and n-grams",
    ]
