import io
import re
import signal
import sys
import threading

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from strata_triton.cli import terminal
from strata_triton.runtime.results import Chunk
from strata_triton.runtime.speculative import Speculator
from strata_triton.text.chat import ChatTemplate
from tests.support.talking import make_say


@pytest.fixture
def chat(call, talkers, monkeypatch):
    """Types the lines to a model that says "yes". Also returns the texts of the messages that it last got."""
    llm, seen, render = talkers("granite"), [], ChatTemplate.render
    make_say(monkeypatch, llm, "<think>hm</think>yes")
    monkeypatch.setattr(
        ChatTemplate, "render", lambda self, given, *rest: seen.append(given) or render(self, given, *rest)
    )

    def run(lines, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        code, out, err = call("chat", llm.path, "--device", "cpu", "--draft", "none", *flags)
        assert code == 0
        return out, err, [message["content"] for message in seen[-1]]

    return run


def test_a_chat_keeps_its_history_and_shows_speeds(chat):
    out, err, messages = chat(["a", "/clear", "b", "", "c", "/undo", "/what", "d", "/exit", "e"], "--system", "s")
    assert (out, messages) == ("yes\n" * 4, ["s", "b", "yes", "d"])
    assert len(re.findall(r"hm\[stop\] prompt: .* reply: \d+ tokens, [\d.]+/s", err)) == 4


def test_ctrl_c_stops_the_reply_only(chat, monkeypatch):
    steps, propose = iter([False] * 4 + [True]), Speculator.propose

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


def test_lines_can_be_edited_and_recalled(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    left, up, ctrl_c, ctrl_d, paste = "\x1b[D", "\x1b[A", "\x03", "\x04", "\x1b[200~1\n2\x1b[201~"
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        lines = terminal.lines_typed()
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
