"""A small template in each family's format, its tags, and replies as the family's documentation spells them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from strata_triton.kernels.sampling import mask_words
from strata_triton.modelfile.metadata import Metadata
from strata_triton.options import Filters, Sampling
from strata_triton.runtime.request import RequestMaker
from strata_triton.text.chat import ChatTemplate
from strata_triton.text.replies import Parts
from strata_triton.text.tokenizer import Tokenizer

CONTROL, TAG = 3, 4  # token types


class Family(NamedTuple):
    template: str
    tags: dict[str, int]
    end: str  # the token that ends a turn
    opened: str  # what a reply has before its thinking's text
    closed: str  # and after it
    answer: str  # an answer, with {} for its text
    weather: str  # a call with the city "1984", 3 days, and metric true
    both: str | None  # that call, and then one to the clock
    call_start: str  # up to a call's name

    def thought(self, text):
        return self.opened + text + self.closed


def _types(control, tags=""):
    return dict.fromkeys(control.split(), CONTROL) | dict.fromkeys(tags.split(), TAG)


def _deepseek(text):
    """Write `[tool sep]` for one of its tokens."""
    for words in ("tool calls begin", "tool calls end", "tool call begin", "tool call end", "tool sep", "User", "AI"):
        text = text.replace(f"[{words}]", f"<｜{words.replace(' ', '▁')}｜>")
    return text.replace("[end]", "<｜end▁of▁sentence｜>")


_EACH_CALL, _EACH_ARGUMENT = "{% for c in m.tool_calls %}", "{% for k, v in c.function.arguments | items %}"
_BARE = "{{ v if v is string else v | tojson }}"
_JSON = '{"city": "1984", "days": 3, "metric": true}'

_HARMONY = Family(
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{% for t in tools %}{{ '//' + t.function.description + t.function.name }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}<|start|>assistant",
    _types("<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"),
    "<|return|>",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>{}",
    '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"1984","days":3,"metric":true}',
    None,
    "<|channel|>commentary to=",
)

_INKLING_CALL = '<|content_invoke_tool_json|>{"name":"weather","args":{"city":"1984","days":3,"metric":true}}'
_INKLING = Family(
    "<|message_system|>effort {{ reasoning_effort | default(0.9) }}{{ tools | tojson if tools }}<|end_message|>"
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.reasoning_content %}<|message_model|><|content_thinking|>{{ m.reasoning_content }}<|end_message|>"
    "{% endif %}{% if m.content %}<|message_model|><|content_text|>{{ m.content }}<|end_message|>{% endif %}"
    + _EACH_CALL
    + "<|message_model|><|content_invoke_tool_json|>{{ c.function | tojson }}<|end_message|>{% endfor %}"
    "<|content_model_end_sampling|>"
    "{% else %}<|message_user|>{{ m.name }}<|content_text|>{{ m.content }}<|end_message|>{% endif %}{% endfor %}",
    _types(
        "<|message_system|> <|message_user|> <|message_model|> <|content_thinking|> <|content_text|> "
        "<|content_invoke_tool_json|> <|end_message|> <|content_model_end_sampling|>"
    ),
    "<|content_model_end_sampling|>",
    "<|message_model|><|content_thinking|>",
    "<|end_message|>",
    "<|message_model|><|content_text|>{}<|end_message|>",
    f"<|message_model|>weather{_INKLING_CALL}<|end_message|>",
    f"<|message_model|>weather{_INKLING_CALL}<|end_message|>"
    '<|message_model|><|content_invoke_tool_json|>{"name":"clock","args":{}}<|end_message|>',
    '<|message_model|><|content_invoke_tool_json|>{"name":"',
)

_GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>1984<|"|>,days:3,metric:true}<tool_call|>'
_GEMMA = Family(
    "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>\n{% endif %}"
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.name }}{{ m.reasoning_content }}{{ m.content }}"
    + _EACH_CALL
    + "<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}<tool_call|>{% endfor %}<turn|>\n{% endfor %}"
    "<|turn>model\n{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}",
    _types("<|turn> <turn|>", '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|>'),
    "<turn|>",
    "<|channel>thought\n",
    "\n<channel|>",
    "{}",
    _GEMMA_CALL,
    _GEMMA_CALL + "<|tool_call>call:clock{}<tool_call|>",
    "<|tool_call>call:",
)

_GLM_CALL = (
    "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>1984</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>3</arg_value>\n<arg_key>metric</arg_key>\n<arg_value>true</arg_value>\n</tool_call>"
)
_GLM = Family(
    "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>{{ m.reasoning_content }}{{ m.content }}"
    + (_EACH_CALL + "<tool_call>{{ c.function.name }}" + _EACH_ARGUMENT)
    + ("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>{% endfor %}</tool_call>{% endfor %}")
    + "{% endfor %}<|assistant|>{{ '<think></think>' if enable_thinking is false }}",
    _types(
        "<|user|> <|assistant|> <|observation|>",
        "</think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "<|observation|>",
    "\n<think>",
    "</think>\n",
    "{}",
    _GLM_CALL,
    _GLM_CALL + "\n<tool_call>clock\n</tool_call>",
    "<tool_call>",
)

_INVOKE = (
    '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">1984</parameter>\n'
    '<parameter name="days">3</parameter>\n<parameter name="metric">true</parameter>\n</invoke>\n'
)
_MINIMAX = Family(
    "{{ tools | tojson if tools }}{% for m in messages %}]~b]{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    + (_EACH_CALL + '<minimax:tool_call><invoke name="{{ c.function.name }}">' + _EACH_ARGUMENT)
    + ('<parameter name="{{ k }}">' + _BARE + "</parameter>{% endfor %}</invoke></minimax:tool_call>{% endfor %}")
    + "[e~[\n{% endfor %}]~b]ai\n{{ '<think>\n' }}",
    _types("]~b] [e~[", "</think> <minimax:tool_call> </minimax:tool_call>"),
    "[e~[",
    "",
    "\n</think>\n\n",
    "{}",
    _INVOKE + "</minimax:tool_call>",
    _INVOKE + '<invoke name="clock">\n</invoke>\n</minimax:tool_call>',
    '<minimax:tool_call>\n<invoke name="',
)

_DEEPSEEK_CALL = f"[tool calls begin][tool call begin]weather[tool sep]{_JSON}[tool call end]"
_DEEPSEEK = Family(
    _deepseek(
        "{% for m in messages %}{{ '[User]' if m.role == 'user' }}{{ m.reasoning_content }}{{ m.content }}"
        + _EACH_CALL
        + "{{ '[tool call begin]' + c.function.name + '[tool sep]' + c.function.arguments }}[tool call end]"
        "{% endfor %}{{ '[end]' if m.role == 'assistant' }}{% endfor %}"
        "[AI]<think>{{ '</think>' if enable_thinking is false }}"
    ),
    _types(
        _deepseek("[User] [AI] [end] [tool calls begin] [tool calls end] [tool call begin] [tool call end] [tool sep]"),
        "</think>",
    ),
    _deepseek("[end]"),
    "",
    "</think>",
    "{}",
    _deepseek(_DEEPSEEK_CALL + "[tool calls end]"),
    _deepseek(_DEEPSEEK_CALL + "[tool call begin]clock[tool sep]{}[tool call end][tool calls end]"),
    _deepseek("[tool calls begin][tool call begin]"),
)

FAMILIES = {
    "harmony": _HARMONY,
    "inkling": _INKLING,
    "gemma": _GEMMA,
    "glm": _GLM,
    "minimax": _MINIMAX,
    "deepseek": _DEEPSEEK,
}


class TextSide:
    """A model's tokenizer, template and grammars, without its weights."""

    def __init__(self, keys, template, tags=()):
        tokens, types = list(keys["tokenizer.ggml.tokens"]), list(keys["tokenizer.ggml.token_type"])
        added = {tag: kind for tag, kind in dict(tags).items() if tag not in tokens}
        changes = {"tokens": tokens + list(added), "token_type": np.int32(types + list(added.values()))}
        metadata = Metadata(Path("m.gguf"), keys | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
        self.tokenizer = Tokenizer(metadata)
        self.template = ChatTemplate(metadata, self.tokenizer, template)
        self._maker = RequestMaker(self.tokenizer, self.template, Filters(), len(self.tokenizer), 1 << 20)

    def request(self, messages, **options):
        return self._maker.make(messages, Sampling(**options))[0]

    def allowed(self, matcher):
        masks = np.zeros((1, mask_words(len(self.tokenizer))), np.int32)
        assert matcher.fill_masks(masks, []) == 1
        return np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))

    def follow(self, matcher, text):
        """Pass a text through a matcher, which must allow each of its tokens."""
        for at, token in enumerate(tokens := self.tokenizer.encode(text)):
            assert token in self.allowed(matcher), self.tokenizer.decode(tokens[: at + 1])
            matcher.accept(token)

    def wander(self, matcher, rng):
        """Return the text of tokens that are drawn at random from those that a matcher allows."""
        tokens = []
        while not matcher.is_complete:
            if (token := int(rng.choice(self.allowed(matcher)))) in self.tokenizer.end_tokens:
                break
            matcher.accept(token)
            tokens.append(token)
            assert len(tokens) < 5000, self.tokenizer.decode(tokens)
        return self.tokenizer.decode(tokens)


def parsed(parser, pieces):
    """Return a reply's thinking, content and calls."""
    parts = Parts.of([delta for piece in pieces for delta in parser.deltas(piece)] + parser.deltas("", last=True))
    return parts.reasoning, parts.content, [(call.name, call.arguments) for call in parts.tool_calls]
