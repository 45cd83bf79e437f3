import json
import re

import numba
import numpy as np
import pytest
import torch

import strata_triton as st
from strata_triton.kernels.cpu import watching
from strata_triton.support import progress
from tests.support.command import run_command, run_python

TEXT = "the quick brown fox naps in the café, and the lazy dog jumps"


def test_generate_mirrors_the_library(call, tiny):
    keywords = {"max_tokens": 9, "temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 3}
    keywords |= {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3, "stop": "zz"}
    flags = [part for name, value in keywords.items() for part in (f"--{name.replace('_', '-')}", value)]
    user, system = {"role": "user", "content": "hi"}, {"role": "system", "content": "be brief"}
    for extra, prompt in [([], [user]), (["--raw"], "hi"), (["--system", "be brief"], [system, user])]:
        code, out, err = call("generate", tiny.gguf, "hi", *flags, *extra)
        assert (code, out) == (0, st.generate(tiny.gguf, prompt, **keywords).text + "\n")
        assert "reply:" in err


def test_thinking_and_the_cache_type_mirror_the_library(call, contents, tmp_path):
    contents.keys["tokenizer.chat_template"] = "{{ messages[0].content }} {{ enable_thinking }} {{ animal }}"
    path, options = contents.write(tmp_path / "m.gguf"), {"kv": "int8", "max_tokens": 5, "temperature": 0}
    for flags, text in [
        (["--think"], "hi True "),
        (["--no-think", "--chat-template-kwargs", '{"animal": "fox", "enable_thinking": true}'], "hi False fox"),
    ]:
        code, out, err = call("generate", path, "hi", "--kv", "int8", "--max-tokens", 5, "--temperature", 0, *flags)
        expected = st.generate(path, text, **options)
        assert (code, out) == (0, expected.text + "\n") and f"prompt: {expected.stats.prompt_tokens} tokens" in err


def test_a_process_reads_its_prompt_from_stdin_and_exits_cleanly_without_triton(tiny):
    code = "import sys; sys.modules['triton'] = None; from strata_triton.cli import main; main()"
    flags = ["--raw", "--temperature", "0", "--max-tokens", "5", "--device", "cpu"]
    done = run_python("-c", code, "generate", tiny.gguf, *flags, stdin=TEXT)
    assert done.returncode == 0, done.stderr
    assert done.stdout == st.generate(tiny.gguf, TEXT, device="cpu", temperature=0, max_tokens=5).text + "\n"


def test_inspect(call, tiny):
    report = json.loads(call("inspect", tiny.gguf, "--json")[1])
    assert (report["architecture"], report["experts"], report["vocabulary"]) == ("qwen3moe", 5, 331)
    assert report["parameters"] == tiny.reference.num_parameters()
    assert report["expert_bytes"] == 2 * 5 * 3 * 64 * 96 * 2
    assert "blk.1.ffn_down_exps.weight" in call("inspect", tiny.gguf, "--tensors")[1]


def test_inspect_shows_the_defaults_the_template_and_the_draft_head(call, contents, headed_models, tmp_path):
    contents.keys |= {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95, "general.name": "a\x1b[2J"}
    contents.keys["tokenizer.chat_template"] = "<function=<parameter="
    out = call("inspect", contents.write(tmp_path / "m.gguf"))[1]
    assert "sampling      temperature 0.6, top_p 0.95 (from the file)\n" in out and "\x1b" not in out
    assert "template      21 characters; replies are read as QwenXml\ndraft head    none\nruns          yes" in out
    assert "draft head    an MTP head\n" in call("inspect", headed_models("qwen4exp").gguf)[1]


@pytest.mark.parametrize(("context", "encoding"), [(100, "utf-8"), (10, "utf-8-sig"), (10, "utf-16")])
def test_perplexity_matches_transformers(context, encoding, call, tiny, tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding=encoding)
    with st.load(tiny.gguf) as llm:
        ids = torch.tensor(llm.tokenizer.encode(TEXT))
    logits = torch.cat([tiny.reference(window[None]).logits[0] for window in ids[:-1].split(context)])
    out = call("perplexity", tiny.gguf, path, "--precision", "exact", "--context", context, "--prefill", 7)[1]
    assert float(out.split()[1]) == pytest.approx(float(torch.nn.functional.cross_entropy(logits, ids[1:]).exp()), 1e-4)


def test_bench_prints_the_peers_keys(call, tiny, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(700) % 300)
    result = json.loads(
        call("bench", tiny.gguf, "--ids", tmp_path / "ids.npy", "--prompt", "16,40", "--decode", 4, "--json")[1]
    )
    assert list(result["prompt_tok_s"]) == ["16", "40"]
    assert min(result["decode_tok_s"], *result["prompt_tok_s"].values()) > 0
    assert (result["vram_mib"] is None) == (result["device"] == "cpu")
    assert "prompt 16" in call("bench", tiny.gguf, "--prompt", "16", "--decode", 0, "--settle", 0)[1]


def test_bench_replaces_the_heads_drafts_and_says_so(call, headed_models):
    model, flags = headed_models("qwen35moe").gguf, ["--prompt", 9, "--settle", 0, "--decode", 64, "--mtp"]
    result = json.loads(call("bench", model, *flags, "--draft-acceptance", 0.75, "--sequences", 2, "--json")[1])
    tokens_per_step = 128 / (128 - result["accepted"])
    assert result["draft_acceptance"] == 0.75 and tokens_per_step == pytest.approx(1 + 0.75 + 0.75**2 + 0.75**3, 0.1)
    out = call("bench", model, *flags, "--decode", 4, "--draft-acceptance", 0)[1]
    assert "with drafts replaced so that 0% are accepted" in out and "0 of 6 accepted" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate absent.gguf hi", "absent.gguf does not exist"),
        ("inspect ~draft.gguf", "~draft.gguf does not exist"),
        ("generate MODEL hi --top-p 2", "top_p must be"),
        ("generate MODEL hi --max-tokens many", "--max-tokens"),
        ("generate MODEL hi --colour", "--colour"),
        ("generate MODEL hi --context 3", "the context holds 3"),
        ("generate MODEL hi --raw --system x", "--system"),
        ("generate MODEL hi --raw --no-think", "--no-think"),
        ("generate MODEL hi --chat-template-kwargs [1]", "JSON object"),
        ("generate MODEL hi --kv q4", "'f16' or 'int8'"),
        ("generate MODEL hi --prompt there", "twice"),
        ("generate MODEL hi --json-schema []", "JSON object"),
        ("serve absent.gguf --port 0", "absent.gguf does not exist"),
        ("serve MODEL --port 70000", "--port must be"),
        ("serve MODEL --api-key=", "--api-key must be"),
        ("serve MODEL --allow-origin localhost", "like http://localhost:3000"),
        ("serve MODEL --allow-host box:80", "without scheme or port"),
        ("chat MODEL --top-k -1", "top_k must be"),
        ("bench MODEL --draft-acceptance 1.5", "from 0 to 1"),
        ("bench MODEL --prompt 9 --draft-acceptance 0.5", "none is loaded"),
        ("generate", "Missing argument"),
        ("perplexity MODEL absent.txt", "cannot read absent.txt"),
        ("perplexity MODEL MODEL", "not UTF-8"),
        ("bench MODEL --prompt 0", "--prompt must be"),
        ("bench MODEL --ids MODEL", "numpy.save"),
        ("bench MODEL --context 100", "context of 4096"),
        ("convert absent out.gguf", "not a folder"),
        ("convert absent out.gguf --type q3", "IQ4_XS, IQ4_NL, Q8_0, F16"),
        ("dance", "dance"),
        ("serve -m MODEL -ngl 99", "-ngl is a flag of llama.cpp's; leave it out"),
        ("serve -m MODEL -ctk q8_0", "use --kv q8_0"),
        ("serve -m MODEL -hf some/model", "the model is given twice"),
        ("serve -m", "-m needs a model"),
        ("serve MODEL --alias=", "--alias must be"),
        ("plan MODEL --machine-ram 32", "give a unit, as in 32GiB"),
        ("plan MODEL --rates bus=0", "--rates takes positive"),
        ("plan MODEL --rates pcie=16", "not 'pcie=16'"),
        ("inspect a\x1b[2J.gguf", "a\\x1b[2J.gguf does not exist"),
    ],
)
def test_a_mistake_is_one_line_and_code_2(line, message, call, tiny):
    code, out, err = call(*(tiny.gguf if word == "MODEL" else word for word in line.split()))
    lines = [line for line in err.splitlines() if not re.match(r"(device|context|experts|sampling|drafts)  ", line)]
    assert (code, out, len(lines)) == (2, "", 1)  # besides those of a load that has ended
    assert message in lines[0]


def test_help_and_version():
    assert "perplexity" in run_command().stdout
    assert run_command("--version").stdout == st.__version__ + "\n"


def test_only_long_work_shows_progress(monkeypatch, capsys):
    for quiet_seconds, expected in [(60, ""), (0, "Working: 25%\n")]:
        monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", quiet_seconds)
        with progress.progress("Working", 4) as advance:
            advance(1)
        assert capsys.readouterr() == ("", expected)


def test_a_first_compile_on_the_cpu_shows_progress(monkeypatch, capsys):
    def kernel():
        return 1

    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    kernel.__module__ = watching.__name__
    with watching.showing_progress():
        assert numba.njit(kernel)() == 1
    assert capsys.readouterr().err == "Compiling the CPU's kernels, once: 1\n"
