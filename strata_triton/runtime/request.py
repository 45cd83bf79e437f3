"""Turn a prompt and its keywords into a request. That needs no engine, so it can run on any thread."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from ..options import Sampling
from ..text.chat import ChatTemplate
from ..text.grammar import Grammar
from ..text.matcher import GrammarCompiler, GrammarMatcher
from ..text.prompt import EncodedPrompt, PromptEncoder
from ..text.replies import ReplyParser
from ..text.tokenizer import Tokenizer, check_ids
from ..text.tools import Tool, forced_tools
from .prefix_cache import Marks


class Request(NamedTuple):
    """A tokenized prompt, with all that its reply needs."""

    ids: list[int]
    marks: Marks | None  # without them, the prefix cache is not used
    options: Sampling
    parser: ReplyParser | None  # for a reply to messages
    matcher: GrammarMatcher | None  # for a reply that must follow a schema or call a tool


class RequestMaker:
    """Renders the chat template, tokenizes, and compiles the grammar."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, context: int) -> None:
        self._tokenizer, self._form, self._vocabulary = tokenizer, template.form, vocabulary
        self._encode = PromptEncoder(tokenizer, template, vocabulary, context)
        self._compile = GrammarCompiler(tokenizer)

    def encode(self, prompt: Any, options: Sampling, reply_start: str = "") -> EncodedPrompt:
        return self._encode(prompt, options.chat_template_kwargs, _offered(options), options.parse_special, reply_start)

    def make(self, prompt: Any, options: Sampling, reply_start: str = "", choices: int = 1) -> list[Request]:
        """Make a request for each of a prompt's choices. They take consecutive seeds, or they would all be alike."""
        check_ids(list(options.logit_bias), self._vocabulary)
        encoded, requests = self.encode(prompt, options, reply_start), []
        marks = Marks(encoded.turn, encoded.system)
        for choice in range(choices):
            seeded = replace(options, seed=options.seed + choice) if choice and options.seed is not None else options
            parser = ReplyParser(_offered(options), encoded.thinking) if encoded.is_chat else None
            requests.append(Request(encoded.ids, marks, seeded, parser, self._matcher(encoded, options)))
        return requests

    def _matcher(self, prompt: EncodedPrompt, options: Sampling) -> GrammarMatcher | None:
        """Compile the reply's grammar. A forced call overrides a schema; beside a schema, a call is allowed too."""
        forced = forced_tools(options.tools, options.tool_choice)
        if not forced and options.json_schema is None:
            return None
        lark = Grammar(self._tokenizer, self._form).lark(
            None if forced else options.json_schema,
            forced or _offered(options),
            many=bool(options.parallel_tool_calls),
            after_thinking=prompt.thinking or prompt.may_think,
        )
        return self._compile(lark, prompt.thinking, prompt.may_think)


def _offered(options: Sampling) -> tuple[Tool, ...]:
    return () if options.tool_choice == "none" else options.tools
