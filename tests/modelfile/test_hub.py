"""hf: names, through the real client against a small hub on loopback."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from strata_triton import StrataError
from strata_triton.modelfile import hub as hub_models
from strata_triton.modelfile import open_model
from strata_triton.modelfile.names import models_among, with_quantization
from tests.support.command import ROOT, run_command
from tests.support.headers import RawHeader
from tests.support.processes import PATIENCE


class Stall:
    """Once armed, the next download stops halfway until it is released."""

    def __init__(self):
        self.armed = False
        self.reached, self.asked_again, self.released = (threading.Event() for _ in range(3))


@pytest.fixture
def stall():
    yield (stall := Stall())
    stall.released.set()


@pytest.fixture
def hub(tmp_path, stall):
    """The files of the repository some/model, and the environment that points to it."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            body = files.get(path.split("/", 5)[-1]) if path.startswith("/some/model/resolve/") else None
            if path == "/api/models/some/model/tree/main":
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()
                ]
                body = json.dumps(listing).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            if stall.reached.is_set() and "/resolve/" in path:
                stall.asked_again.set()
            if stall.armed and self.command == "GET" and "/resolve/" in path:
                stall.armed = False
                self.wfile.write(body[: len(body) // 2])
                stall.reached.set()
                stall.released.wait(PATIENCE)
                return
            self.wfile.write(body or b"" if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield files, {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
        }  # fmt: skip
        server.shutdown()


def test_all_shards_of_the_chosen_model_are_fetched_and_then_serve_offline(hub, contents, tmp_path):
    files, environment = hub
    contents.write(tmp_path / "m-F16.gguf", per_shard=10)
    files |= {f"F16/{path.name}": path.read_bytes() for path in tmp_path.glob("m-F16-*")}
    files |= {"m-BF16.gguf": b"other", "mmproj-F16.gguf": b"other"}
    for offline in "01":
        done = run_command("inspect", "hf:some/model:f16", "--json", **environment | {"HF_HUB_OFFLINE": offline})
        assert len(json.loads(done.stdout)["tensors"]) == len(contents.tensors)
    assert len(list(tmp_path.glob("home/**/*.gguf"))) == 3


def test_a_second_download_spares_a_live_one_and_clears_it_up_once_it_is_killed(hub, stall, tmp_path):
    files, environment = hub
    files["m.gguf"], stall.armed = RawHeader.of("qwen3-30b").write(tmp_path / "m").read_bytes(), True
    blobs = tmp_path / "home/hub/models--some--model/blobs"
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
        hub_models.download_gguf("hf:some/model")


def test_a_checkpoints_weights_are_fetched_last(tmp_path, monkeypatch):
    listed, fetched = ["config.json", "model.safetensors", "tokenizer_config.json"], []
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo: listed)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file: fetched.append(file) or tmp_path / file)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert hub_models.download_checkpoint("hf:some/model", (".json", ".safetensors")) == tmp_path
    assert fetched == ["config.json", "tokenizer_config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:some/model", "matches several models; write hf:some/model:QUANT to pick one of m-Q4_0"),
        ("hf:some/model:Q5_K", "matches no model"),
        ("hf:some/model:Q8_0", "missing shard m-Q8_0-00002-of-00002.gguf"),
        ("hf:some/other", "cannot download hf:some/other"),
        ("hf:model", "hf:owner/repo"),
    ],
)
def test_names_that_pick_no_single_model(name, message, hub):
    files, environment = hub
    files |= {"m-Q4_0.gguf": b"", "m-Q8_0-00001-of-00002.gguf": b""}
    done = run_command("inspect", name, **environment)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


UNSLOTHS = [
    *["m-Q8_0.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "mmproj-BF16.gguf", "MTP/README.md"],
    *(f"MTP/mtp-m{form}-{kind}.gguf" for form in ("", "-shared") for kind in ("BF16", "Q8_0", "Q4_K_M")),
]


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """Return a function that downloads from a repository of the listed files, and tells which ones it asked for."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def download(name, listed, head):
        asked = []
        monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo: listed)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file: asked.append(file) or tmp_path / file)
        assert hub_models.download_gguf(f"hf:some/model{name}", head) == tmp_path / asked[0]
        return asked

    return download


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


def test_a_repositorys_head_drafts_and_then_serves_offline(hub, headed_models, tmp_path):
    (files, environment), headed = hub, headed_models("qwen35moe")
    files |= {"m-Q8_0.gguf": b"the whole model", "MTP/mtp-m-Q8_0.gguf": headed.gguf.read_bytes()}
    for offline in "01":
        arguments = "plan", headed.tiny.gguf, "--draft", "hf:some/model:Q8_0", "--device", "cpu"
        done = run_command(*arguments, **environment | {"HF_HUB_OFFLINE": offline})
        assert "draft head" in done.stdout, done.stderr
    assert [path.name for path in tmp_path.glob("home/**/*.gguf")] == ["mtp-m-Q8_0.gguf"]


def test_convert_fetches_a_checkpoint(hub, tiny, tmp_path):
    files, environment = hub
    files |= {path.name: path.read_bytes() for path in tiny.checkpoint.iterdir()}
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
