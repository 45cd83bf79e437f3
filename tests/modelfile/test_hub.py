"""hf: names, through the real client against a small hub on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import strata_triton as st
from strata_triton import StrataError
from strata_triton.modelfile import hub as hub_models
from strata_triton.modelfile import open_headers, open_model
from strata_triton.modelfile.names import models_among, tag_of, with_quantization
from tests.support.command import ROOT, run_command
from tests.support.headers import RawHeader
from tests.support.processes import PATIENCE


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def leave_free(monkeypatch, size):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=size))


def test_all_shards_of_the_chosen_model_are_fetched_and_then_serve_offline(hub, contents, tmp_path, monkeypatch):
    contents.write(tmp_path / "m-F16.gguf", per_shard=10)
    hub.files |= {f"F16/{path.name}": path for path in tmp_path.glob("m-F16-*")}
    hub.files |= {"m-BF16.gguf": b"other", "mmproj-F16.gguf": b"other"}
    online = st.generate("hf:some/model:f16", "the", temperature=0, max_tokens=3).text
    assert len(hub.downloaded()) == 3
    hub.sent = 0
    assert open_headers("hf:some/model:f16").is_downloaded and hub.sent == 0
    go_offline(monkeypatch)
    assert st.generate("hf:some/model:f16", "the", temperature=0, max_tokens=3).text == online
    assert len(open_headers("hf:some/model:f16").tensors) == len(contents.tensors)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_headers_on_the_hub_read_as_the_files_do(has_ranges, hub, contents, tmp_path, call):
    contents.keys["padding"] = [f"word {index}" for index in range(70_000)]  # over several requests
    contents.keys["long"] = "x" * 1_500_000
    contents.write(tmp_path / "m.gguf", per_shard=10)
    hub.files, hub.has_ranges = {path.name: path for path in tmp_path.glob("m-*")}, has_ranges
    reports = [json.loads(call("inspect", name, "--json")[1]) for name in ("hf:some/model", tmp_path)]
    assert reports[0].pop("files") == [f"hf:some/model/m-0000{shard}-of-00003.gguf" for shard in (1, 2, 3)]
    assert len(reports[1].pop("files")) == 3 and reports[0] == reports[1] and reports[0]["runs"]
    assert hub.downloaded() == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is truncated: it has"),
        (lambda data: data[:100], "header runs past its 100 bytes"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<html>" + data, "is a web page"),
    ],
)
def test_a_damaged_file_on_the_hub_is_named(damage, message, hub, tiny):
    hub.files["m.gguf"] = damage(tiny.gguf.read_bytes())
    with pytest.raises(StrataError, match=f"hf:some/model/m.gguf .*{message}"):
        st.load("hf:some/model")
    assert hub.downloaded() == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "llama"}, "the architecture 'llama' is not supported"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "unheard-of"),
    ],
)
def test_a_model_that_cannot_run_is_not_downloaded(keys, message, hub, contents, tmp_path, call):
    contents.keys |= keys
    hub.files["m.gguf"] = contents.write(tmp_path / "m.gguf")
    for command in (["generate", "-hf", "some/model", "hi"], ["plan", "hf:some/model"]):
        code, _, err = call(*command)
        assert code == 2 and message in err
    code, out, _ = call("inspect", "hf:some/model")
    assert code == 0 and message in out.partition("\nruns          no: ")[2] and hub.downloaded() == []


def test_a_download_needs_room_for_the_shards_that_the_cache_lacks(hub, contents, tmp_path, monkeypatch, call):
    contents.write(tmp_path / "m.gguf", per_shard=10)
    hub.files = {path.name: path for path in sorted(tmp_path.glob("m-*"))}
    first, *others = (path.stat().st_size for path in hub.files.values())
    hub_models.download(hub_models.Repository("hf:some/model").picked()[:1])
    leave_free(monkeypatch, sum(others) - 7)
    with pytest.raises(StrataError, match=r"which is 7 B more than is free; make room, set HF_HUB_CACHE"):
        st.load("hf:some/model")
    assert "is 7 B too small" in call("plan", "hf:some/model")[1] and len(hub.downloaded()) == 1
    leave_free(monkeypatch, sum(others))
    st.load("hf:some/model").close()
    leave_free(monkeypatch, 0)
    assert open_model("hf:some/model").shards[0].size == first


def test_a_gated_repository_says_to_ask_for_access(hub, tiny, call, monkeypatch):
    hub.files, hub.token = {"m-F16.gguf": tiny.gguf, "m-Q8_0.gguf": tiny.gguf}, "hf_granted"
    for command in ("inspect hf:some/model:F16", "plan hf:some/model", "generate hf:some/model:F16 hi"):
        code, _, err = call(*command.split())
        assert code == 2 and f"is gated; ask for access at {hub.url}/some/model" in err
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert call("inspect", "hf:some/model:F16")[0] == 0


def test_a_second_download_spares_a_live_one_and_clears_it_up_once_it_is_killed(hub, tmp_path):
    files, environment, stall = hub.files, hub.environment, hub.stall
    files["m.gguf"], stall.armed = RawHeader.of("qwen3-30b").write(tmp_path / "m").read_bytes(), True
    blobs = hub.cache / "models--some--model/blobs"
    command = [sys.executable, "-c", "from strata_triton.modelfile import open_model; open_model('hf:some/model')"]
    with contextlib.ExitStack() as stack:
        processes = []
        for started in (stall.reached, stall.asked_again):
            processes.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=os.environ | environment)))
            stack.callback(processes[-1].kill)
            assert started.wait(PATIENCE)
        assert [path.suffix for path in blobs.iterdir()] == [".incomplete"]
        processes[0].kill()
        assert processes[1].wait(PATIENCE) == 0
    assert [path.read_bytes() == files["m.gguf"] for path in blobs.iterdir()] == [True]


def test_offline_an_unfinished_download_is_not_taken_for_the_repository(tmp_path, monkeypatch):
    def unreachable(repo):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.list_repo_files", unreachable)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--some--model/refs").mkdir(parents=True)
    (refs / "main").write_text("a" * 40)
    with pytest.raises(StrataError, match="cannot download hf:some/model: no network"):
        open_model("hf:some/model")


def test_a_checkpoints_weights_are_fetched_last(hub, monkeypatch):
    fetched = []
    hub.files = dict.fromkeys(["config.json", "model.safetensors", "tokenizer_config.json"], b"{}")
    monkeypatch.setattr(hub_models, "download", lambda files: fetched.extend(files) or [files[0].path])
    assert hub_models.download_checkpoint("hf:some/model", (".json", ".safetensors")).name == "a" * 40
    assert [file.name for file in fetched] == ["config.json", "tokenizer_config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:some/model", "matches several models; write hf:some/model:QUANT to pick one of Q4_0, Q8_0. `strata"),
        ("hf:some/model:Q5_K", "matches no model"),
        ("hf:some/model:Q8_0", "missing shard m-Q8_0-00002-of-00002.gguf"),
        ("hf:some/other", "hf:some/other does not exist, or is private"),
        ("hf:model", "hf:owner/repo"),
    ],
)
def test_names_that_pick_no_single_model(name, message, hub, call):
    hub.files |= {"m-Q4_0.gguf": b"", "m-Q8_0-00001-of-00002.gguf": b""}
    code, _, err = call("inspect", name)
    assert (code, len(err.splitlines())) == (2, 1) and message in err


UNSLOTHS = [
    *["m-Q8_0.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "mmproj-BF16.gguf", "MTP/README.md"],
    *(f"MTP/mtp-m{form}-{kind}.gguf" for form in ("", "-shared") for kind in ("BF16", "Q8_0", "Q4_K_M")),
]


@pytest.fixture
def fetched(hub):
    """Return a function that tells which files a name picks in a repository of the listed ones."""

    def find(name, listed, head):
        hub.files = dict.fromkeys(listed, b"")
        return [file.name for file in hub_models.Repository(f"hf:some/model{name}").picked(head)]

    return find


@pytest.mark.parametrize(
    ("name", "listed", "expected"),
    [
        ("", UNSLOTHS, ["MTP/mtp-m-shared-Q8_0.gguf"]),
        (":Q8_0", UNSLOTHS, ["MTP/mtp-m-shared-Q8_0.gguf"]),
        (":bf16", UNSLOTHS, ["MTP/mtp-m-shared-BF16.gguf"]),
        (":shared-Q4_K_M", UNSLOTHS, ["MTP/mtp-m-shared-Q4_K_M.gguf"]),
        (":mtp-m-Q8_0.gguf", UNSLOTHS, ["MTP/mtp-m-Q8_0.gguf"]),
        (":MTP/mtp-m-BF16.gguf", UNSLOTHS, ["MTP/mtp-m-BF16.gguf"]),
        ("", ["m-Q8_0.gguf", "MTP-m-F16.gguf"], ["MTP-m-F16.gguf"]),
        (":head.gguf", ["m-Q8_0.gguf", "head.gguf"], ["head.gguf"]),
        ("", [f"mtp-m-0000{n}-of-00002.gguf" for n in (2, 1)], [f"mtp-m-0000{n}-of-00002.gguf" for n in (1, 2)]),
    ],
)
def test_a_draft_fetches_only_the_head(name, listed, expected, fetched):
    assert fetched(name, listed, head=True) == expected


def test_a_model_is_never_a_head(fetched):
    assert fetched(":Q8_0", UNSLOTHS, head=False) == ["m-Q8_0.gguf"]
    with pytest.raises(StrataError, match="matches no model"):
        fetched(":Q4_K_M", UNSLOTHS, head=False)
    with pytest.raises(StrataError, match=r"has MTP heads but no model; .* this one as the draft"):
        fetched("", ["mtp-m-Q8_0.gguf"], head=False)


@pytest.mark.parametrize(
    ("name", "listed", "message"),
    [
        (":Q8_0", ["m-Q8_0.gguf", "m-MTP-Q8_0.gguf"], r"has no MTP head.* use draft 'mtp'.* hf:some/model:FILE\.gguf"),
        (":UD-Q4_K_XL", UNSLOTHS, r"matches no MTP head; .* one of MTP/mtp-m-BF16\.gguf, "),
        (":MTP/README.md", UNSLOTHS, "matches no MTP head"),
        ("", ["mtp-m-F16.gguf", "mtp-m-Q4_0.gguf"], r"several MTP heads; .* one of mtp-m-F16\.gguf, mtp-m-Q4_0\.gguf"),
        ("", ["mtp-m-00001-of-00002.gguf"], "missing shard mtp-m-00002-of-00002"),
    ],
)
def test_drafts_that_pick_no_single_head(name, listed, message, fetched):
    with pytest.raises(StrataError, match=message):
        fetched(name, listed, head=True)


def test_a_folder_stands_for_its_head_as_a_draft(tmp_path):
    for name in ("m.gguf", "mtp-m.gguf"):
        RawHeader.of("qwen3-30b").write(tmp_path / name)
    assert [open_model(tmp_path, head).paths[0].name for head in (False, True)] == ["m.gguf", "mtp-m.gguf"]
    RawHeader.of("qwen3-30b").write(tmp_path / "mtp-other.gguf")
    with pytest.raises(StrataError, match="several MTP heads; name one of them"):
        open_model(tmp_path, head=True)


def test_a_repositorys_head_drafts_and_then_serves_offline(hub, headed_models, call, monkeypatch):
    headed, draft = headed_models("qwen35moe"), "hf:some/model:Q8_0"
    hub.files |= {"m-Q8_0.gguf": b"the whole model", "MTP/mtp-m-Q8_0.gguf": headed.gguf}
    plan = json.loads(call("plan", headed.tiny.gguf, "--draft", draft, "--device", "cpu", "--json")[1])
    assert plan["vram"]["draft_head"] and hub.downloaded() == []
    with pytest.raises(StrataError, match="does not fit the model"):
        st.load(headed_models("qwen4exp").tiny.gguf, draft=draft)
    assert hub.downloaded() == []
    for _ in ("online", "offline"):
        with st.load(headed.tiny.gguf, draft=draft, device="cpu") as llm:
            assert llm.info.drafters == ("mtp",)
        go_offline(monkeypatch)
    assert hub.downloaded() == ["mtp-m-Q8_0.gguf"]


def test_convert_fetches_a_checkpoint(hub, tiny, tmp_path):
    environment = hub.environment
    hub.files |= {path.name: path for path in tiny.checkpoint.iterdir()}
    assert "strata-triton convert" in run_command("inspect", "hf:some/model", **environment).stderr
    assert run_command("convert", "hf:some/model", tmp_path / "m.gguf", "--type", "f16", **environment).returncode == 0
    assert (tmp_path / "m.gguf").read_bytes()[-100_000:] == tiny.gguf.read_bytes()[-100_000:]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ("q4_k", ["m-Q4_K.gguf"]),
        ("Q2_K", []),
        ("IQ4_XS", ["m.IQ4_XS.gguf"]),
        ("UD-IQ4_XS", ["UD-IQ4_XS/m-00001-of-00002.gguf"]),
        ("m-Q4_K_M.gguf", ["m-Q4_K_M.gguf"]),
    ],
)
def test_quantization_names_match_whole(quantization, expected):
    names = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-IQ2_K.gguf", "m.IQ4_XS.gguf", "mtp-m-Q4_K.gguf", "README.md"]
    names += [f"UD-IQ4_XS/m-0000{index}-of-00002.gguf" for index in (2, 1)]
    assert with_quantization(models_among(names), quantization) == expected


def test_each_model_gets_a_short_name_that_picks_it_alone():
    tags = {
        "Qwen3.8-Q2_0-00001-of-00002.gguf": "Q2_0",
        "UD-IQ4_XS/m-UD-IQ4_XS-00001-of-00003.gguf": "UD-IQ4_XS",
        "m.IQ4_XS.gguf": "IQ4_XS",
        "m-Coder-IQ1_M.gguf": "Coder-IQ1_M",
        "m-IQ1_M.gguf": "m-IQ1_M",
        "gpt-oss-120b-mxfp4.gguf": "mxfp4",
        "model.gguf": "model",
    }
    assert {model: tag_of(model, list(tags)) for model in tags} == tags
