"""Tiny models that take tools, and a way to put words in their mouths."""

import threading

import numpy as np

from strata_triton.runtime.sampler import Edits, Sampler
from tests.support.files import Contents
from tests.support.reply_formats import FAMILIES

_TURNS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_JSON_CALLS = "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
_XML_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for name, value in c.function.arguments | items %}<parameter={{ name }}>\n{{ value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}"
)
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
# As Qwen3 leaves thinking to the model, Qwen3.6 opens it, and Granite prints no calls.
TEMPLATES = {
    "json": _TURNS.replace("CALLS", _JSON_CALLS) + _NO_THINKING + "{% endif %}",
    "xml": _TURNS.replace("CALLS", _XML_CALLS) + _NO_THINKING + "{% else %}<think>\n{% endif %}",
    "granite": "{# <|tool_call|> #}" + _TURNS.replace("CALLS", ""),
}
_TAGS = {"</think>": 4, "<tool_call>": 4, "</tool_call>": 4, "<|tool_call|>": 3}  # with their token types

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "maxLength": 6},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
                "metric": {"type": "boolean"},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = {"city": "1984", "days": 3, "metric": True}
CALLS = {
    "json": '<tool_call>\n{"name": "weather", "arguments": {"city": "1984", "days": 3, "metric": true}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "xml": "<tool_call>\n<function=weather>\n<parameter=city>\n1984\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "granite": '<|tool_call|>[{"name": "weather", "arguments": {"city": 1984, "days": "3", "metric": true}}, '
    '{"name": "clock", "arguments": {}}]',
}
HELLO = [{"role": "user", "content": "hello"}]


def tool(name, required=(), **properties):
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def xml(name, **arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


AGENT_TOOLS = [
    tool("read", ["path"], path="string", lines="integer"),
    tool("write", ["path", "text"], path="string", text="string"),
    tool("plan", steps={"type": "array", "items": {"type": "object"}}, options="object", title="string"),
]


def write_talker(tiny, path, form):
    contents = Contents.read(tiny)
    tokens, types = contents.keys["tokenizer.ggml.tokens"], contents.keys["tokenizer.ggml.token_type"]
    template, tags = FAMILIES[form][:2] if form in FAMILIES else (TEMPLATES[form], _TAGS)
    tokens[-len(tags) :], types[-len(tags) :] = tags, tags.values()  # in place of padding
    contents.keys["tokenizer.chat_template"] = template
    return contents.write(path)


def make_say(monkeypatch, llm, text, ends=True):
    """Every reply is this text from now on, as far as a grammar allows it. Unless it `ends`, chance goes on."""
    script = llm.tokenizer.encode(text + "<|im_end|>" * ends)
    make_recite(monkeypatch, lambda sampler, ids: script)


def make_recite(monkeypatch, script_for):
    """`script_for` gives a reply's tokens, from its sampler and its tokens so far."""
    edits = Sampler.edits

    def recite(sampler, ids, drafts):
        script, rows = script_for(sampler, ids), []
        for said, row in enumerate(edits(sampler, ids, drafts) or [sampler._edits] * (1 + len(drafts))):
            values = dict(zip(row.tokens.tolist(), row.values, strict=True))
            for token in script[replied(sampler, ids) + said :][:1]:
                values[token] = values.get(token, np.float32([0, 1, 0])) + np.float32([1000, 0, 0])
            rows.append(Edits(np.fromiter(values, np.int64), np.float32(list(values.values())).reshape(-1, 3)))
        return rows

    monkeypatch.setattr(Sampler, "edits", recite)


def replied(sampler, ids):
    return len(ids) - sampler._prompt_tokens


class Gate:
    """Holds the model's thread at each call of a method, until it is let through."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self._passes, self._arrivals, method = (
            0,
            threading.Semaphore(0),
            threading.Semaphore(0),
            getattr(owner, name),
        )

        def held(*arguments, **keywords):
            self.calls += 1
            self._arrivals.release()
            assert self._passes.acquire(timeout=60)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, held)

    def wait_for_arrival(self):
        assert self._arrivals.acquire(timeout=60)

    def let_through(self, calls=10**5):
        self._passes.release(calls)
