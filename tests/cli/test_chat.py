import io
import itertools
import json
import re
import signal
import sys
import threading

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from strata_triton.api import Model
from strata_triton.cli import terminal
from strata_triton.runtime.results import Chunk
from strata_triton.runtime.speculative import Speculator
from tests.support.talking import make_say


@pytest.fixture
def chat(call, talkers, monkeypatch):
    """Types the lines to a model that says "yes". Also returns the texts of the messages that it last got."""
    llm, seen, make = talkers("granite"), [], Model.make_request
    make_say(monkeypatch, llm, "<think>hm</think>yes")
    monkeypatch.setattr(Model, "make_request", lambda self, *given: seen.append(given) or make(self, *given))

    def run(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        code, out, err = call("chat", llm.path, "--device", "cpu", "--draft", "none", *flags)
        assert code == 0
        return out, err, [message["content"] for message in seen[-1][0]]

    run.requests = seen
    return run


def test_a_chat_keeps_its_history_and_shows_speeds(chat):
    out, err, messages = chat(["a", "/clear", "b", "", "c", "/undo", "/what", "d", "/exit", "e"], "--system", "s")
    assert (out, messages) == ("yes\n" * 4, ["s", "b", "yes", "d"])
    assert len(re.findall(r"hm\[stop\] prompt: .* reply: \d+ tokens, [\d.]+/s", err)) == 4


def test_ctrl_c_stops_the_reply_only(chat, monkeypatch):
    steps, propose = iter([False] * 5 + [True]), Speculator.propose  # the load runs one

    def interrupted(*arguments):
        if next(steps, False):
            signal.raise_signal(signal.SIGINT)
        return propose(*arguments)

    monkeypatch.setattr(Speculator, "propose", interrupted)
    out, err, messages = chat(["a", "b"])
    assert (out, messages, re.findall(r"\[(\w+)\]", err)) == ("ye\nyes\n", ["a", "ye", "b"], ["cancelled", "stop"])


def test_a_full_context_forgets_the_oldest_turns_but_none_for_a_question_that_cannot_fit(chat):
    _, err, messages = chat(["a", "b", "c", "?" * 200, "d"], "--context", 80)
    assert messages == ["c", "yes", "d"]
    assert "turns are forgotten" in err and "the context holds 80" in err


def test_a_full_context_forgets_half_at_once_so_that_later_turns_stay_cached(chat, tmp_path):
    _, err, messages = chat([*"abcdefghijklmnopqrstuvwx", f"/save {tmp_path}/c"], "--context", 400, "--system", "s")
    used = list(map(int, re.findall(r"; context: (\d+) of 400", err)))
    drops = [(before, after) for before, after in itertools.pairwise(used) if after < before]
    assert 1 <= len(drops) == err.count("forgotten") <= 4 and all(
        0.4 < after / before < 0.65 for before, after in drops
    )
    read = [int(whole) - int(cached or 0) for whole, cached in re.findall(r"prompt: (\d+) tokens(?: \((\d+))?", err)]
    assert sum(count > 50 for count in read) == len(drops) and messages[0] == "s"
    assert len(json.loads((tmp_path / "c").read_text())["messages"]) == 1 + 2 * 24


def test_no_command_reaches_the_model_but_a_path_does(chat):
    commands = [
        "/sett temp 0",
        " /Nope",
        "/",
        "/no_think",
        "/undo 2",
        "/save",
        "/set temp",
        "/set heat 1",
        "/set top_p 2",
    ]
    _, err, messages = chat(["/etc/hosts?", *commands, "/HELP", "// a comment"])
    assert messages == ["/etc/hosts?", "yes", "// a comment"]
    assert err.count("error: ") == len(commands) and "/load FILE" in err


def test_set_and_system_hold_for_the_next_replies(chat):
    lines = ["/set temp 0.25", "/set top-k=3", "/set think off", "/set seed default", "/set stop THE END", "/system t"]
    _, err, messages = chat([*lines, "/set", "/system", "a", "/system off", "b"], "--system", "s", "--seed", 1)
    (first, options), _ = chat.requests
    assert (options.temperature, options.top_k, options.seed, options.stop) == (0.25, 3, None, ("THE END",))
    assert options.chat_template_kwargs == {"enable_thinking": False} and re.search(r"\ntemperature +0.25\n", err)
    assert (first[0], messages) == ({"role": "system", "content": "t"}, ["a", "yes", "b"]) and "\nt\n" in err


def test_a_saved_chat_goes_on_where_it_was(chat, tmp_path):
    path = tmp_path / "my chat.json"
    chat([f"/save {path}", "café", f"/save '{path}'"], "--system", "s")
    assert chat(["other", f"/load {path}", "b"])[2] == ["s", "café", "yes", "b"]
    assert chat.requests[-1][0][2]["reasoning_content"] == "hm"


@pytest.mark.parametrize("content", ['{"format": "strata_triton chat", "version": 1, "messages": LIST}', "LIST"])
def test_version_1_and_a_plain_list_load(content, chat, tmp_path):
    (path := tmp_path / "c").write_text(content.replace("LIST", '[{"role": "user", "content": "a"}]'), "utf-8-sig")
    assert chat([f"/load {path}", "b"])[2] == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "Expecting value"),
        ('{"format": "strata_triton chat", "version": 2}', "it has version 2"),
        ('[{"role": "user", "content": 1}]', "message 0 is no text"),
        ("[" * 100_000, "recursion"),
    ],
    ids=range(4),
)
def test_a_file_that_is_no_chat_is_neither_loaded_nor_replaced(content, message, chat, tmp_path):
    (path := tmp_path / "c").write_text(content)
    _, err, messages = chat(["a", f"/load {path}", f"/save {path}", f"/save {tmp_path}/absent/c", "b"])
    assert message in err and "is no saved chat" in err and "cannot write" in err
    assert (messages, path.read_text()) == (["a", "yes", "b"], content)


def test_lines_can_be_edited_and_recalled(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    left, up, ctrl_c, ctrl_d, paste = "\x1b[D", "\x1b[A", "\x03", "\x04", "\x1b[200~1\n2\x1b[201~"
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        lines = terminal.lines_typed(lambda: "> ")
        for typed, expected in [(f"fx{left}o", "fox"), (f"{up}!", "fox!"), (f"no{ctrl_c}{paste}\x1b\r3", "1\n2\n3")]:
            threading.Timer(0.3, keys.send_text, [typed + "\r"]).start()  # the history loads once the prompt is up
            assert next(lines) == expected
        keys.send_text(ctrl_d)
        assert list(lines) == []


def test_markdown_is_drawn_and_a_reply_cannot_steer_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with terminal.showing() as show:
        for parts in ({"reasoning": "hm"}, {"content": "**bo"}, {"content": "ld** List<T> \x1b]0;title\x07"}):
            show(Chunk("", [], **parts))
    out = capsys.readouterr().out
    assert "\x1b[2mhm" in out and "\x1b[1mbold\x1b[0m List<T>" in out and "\x1b]" not in out
