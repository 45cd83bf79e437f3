"""Each agent looks at a picture and fixes a file. The model is a script that slips, and the server is as shipped."""

import json
import weakref

import matplotlib.image
import numpy as np
import pytest

import strata_triton as st
from tests.support.files import Contents
from tests.support.serving import serving
from tests.support.talking import make_recite, write_talker, xml

pytestmark = pytest.mark.clients

TASK, DONE = "Fix the typo in hello.txt", "The typo is fixed."


def codex(run, url):
    (run.home / ".codex").mkdir()
    (run.home / ".codex" / "config.toml").write_text(
        'model = "any"\nmodel_provider = "strata"\ncheck_for_update_on_startup = false\n'
        "analytics.enabled = false\nfeedback.enabled = false\n"
        f'[model_providers.strata]\nname = "strata"\nbase_url = "{url}/v1"\n'
    )
    return run("codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK)


def opencode(run, url):
    model = {"modalities": {"input": ["text", "image"], "output": ["text"]}}  # or it would keep the picture back
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"any": model}}
    settings = {"provider": {"strata": provider}, "model": "strata/any", "autoupdate": False, "share": "disabled"}
    (run.project / "opencode.json").write_text(json.dumps(settings))
    switches = {f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")}
    return run("opencode", "run", TASK, **switches)


def qwen_code(run, url):
    settings = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
    (run.home / ".qwen").mkdir()
    (run.home / ".qwen" / "settings.json").write_text(json.dumps(settings | {"telemetry": {"enabled": False}}))
    server = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused", "OPENAI_MODEL": "any"}
    return run("qwen", "--approval-mode", "auto-edit", "--prompt", TASK, **server)


def claude_code(run, url):
    server = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "unused"}
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    return run("claude", "--print", TASK, "--permission-mode", "acceptEdits", **server, **quiet)


def calls_for(agent, text, picture):
    """Return the calls that look at the picture, read the file and edit it."""
    if agent is codex:
        commands = [f"cat {text}", f"sed -i s/wrold/world/ {text}"]
        return [xml("view_image", path=picture), *(xml("exec_command", cmd=command) for command in commands)]
    read, path, old, new = {
        opencode: ("read", "filePath", "oldString", "newString"),
        qwen_code: ("read_file", "file_path", "old_string", "new_string"),
        claude_code: ("read", "file_path", "old_string", "new_string"),  # its names start with a capital
    }[agent]
    edit = xml("edit", **{path: text, old: "wrold", new: "world"})
    return [xml(read, **{path: picture}), xml(read, **{path: text}), edit]


@pytest.fixture(scope="module")
def model(tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    contents = Contents.read(write_talker(tiny_models("qwen3moe").gguf, folder / "short.gguf", "xml"))
    contents.keys["qwen3moe.context_length"] = 131072
    return contents.write(folder / "scripted.gguf")


@pytest.mark.parametrize("agent", [codex, opencode, qwen_code, claude_code])
def test_an_agent_fixes_a_file(agent, model, run_client, monkeypatch, caplog):
    (text := run_client.project / "hello.txt").write_text("hello wrold\n")
    matplotlib.image.imsave(picture := run_client.project / "screen.png", np.eye(32))
    look, read, edit = calls_for(agent, text, picture)
    turns = [
        f"A picture first.\n</think>\n\n{look}",
        f"The file should tell.\n\n{read}",  # the thinking is left open
        "There.\n</think>\n\nI will edit it.\n\n" + edit.removeprefix("<tool_call>\n") + "\n</tool_call>",
        f"Good.\n</think>\n\n{DONE}",
    ]
    scripts, prompts = weakref.WeakKeyDictionary(), []

    def script_for(sampler, ids):
        if sampler not in scripts:
            prompt = llm.tokenizer.decode(ids)
            turn = prompt.count("<|im_start|>tool\n")
            is_the_task = bool(sampler.options.tools) and turn < len(turns)
            said = turns[turn] if is_the_task else "</think>Typo"  # a title, or another side request
            scripts[sampler] = llm.tokenizer.encode(said + "<|im_end|>")
            prompts.extend([prompt] * is_the_task)
        return scripts[sampler]

    make_recite(monkeypatch, script_for)
    with st.load(model) as llm, serving(llm) as served:
        assert DONE in agent(run_client, served.url)
        assert served.metric("refusals_total", status="400") == served.metric("refusals_total", status="500") == 0
        assert served.metric("cached_tokens_total") > served.metric("prompt_tokens_total") / 2
    assert "not held" not in caplog.text and "broken call" not in caplog.text
    assert text.read_text() == "hello world\n"
    assert any("hello wrold" in prompt and "A picture first." in prompt for prompt in prompts)
    assert agent is qwen_code or "An image was left out" in prompts[-1]  # that one sends none to an unknown model
