"""Turn a prompt and its keywords into a request. That needs no engine, so it can run on any thread."""

from __future__ import annotations

import functools
import json
import logging
from dataclasses import replace
from typing import Any, NamedTuple

from ..options import Filters, Sampling
from ..support.errors import ArgumentError
from ..text.chat import ChatTemplate
from ..text.formats.base import ReplyFormat
from ..text.framing import Framing, Parser, Start
from ..text.grammar import call_grammar, reply_grammar, text_grammar
from ..text.matcher import GrammarCompiler, GrammarMatcher
from ..text.prompt import EncodedPrompt, PromptEncoder
from ..text.tokenizer import Tokenizer, check_ids
from ..text.tools import Tool, chosen_tools, parameters_of
from .prefix_cache import Marks

_log = logging.getLogger(__name__)

_KEPT_CALL_GRAMMARS = 16  # an agent sends the same tools with every turn


class Request(NamedTuple):
    """A tokenized prompt, with all that its reply needs."""

    ids: list[int]
    marks: Marks | None  # without them, the prefix cache is not used
    options: Sampling
    framing: Framing
    start: Start  # where the prompt leaves the reply
    parser: Parser | None  # for a reply to messages
    matcher: GrammarMatcher | None  # for a reply that must follow a schema or call a tool
    call_matcher: GrammarMatcher | None  # for the calls of a reply that is free; other requests share it


class RequestMaker:
    """Renders the chat template, tokenizes, and compiles the grammar."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, filters: Filters, vocabulary: int, context: int
    ) -> None:
        """`filters` are the model's defaults."""
        self._format, self._filters, self._vocabulary = template.format, filters, vocabulary
        self._encode = PromptEncoder(tokenizer, template, vocabulary, context)
        self._compile = GrammarCompiler(tokenizer, self._format.control)
        compile_calls = functools.partial(_call_matcher, self._compile, self._format)
        self._call_matcher = functools.lru_cache(_KEPT_CALL_GRAMMARS)(compile_calls)

    def encode(self, prompt: Any, options: Sampling, reply_start: str = "", to_count: bool = False) -> EncodedPrompt:
        offered = () if options.tool_choice == "none" else options.tools
        return self._encode(prompt, options.chat_template_kwargs, offered, options.parse_special, reply_start, to_count)

    def make(self, prompt: Any, options: Sampling, reply_start: str = "", choices: int = 1) -> list[Request]:
        """Make a request for each of a prompt's choices. They take consecutive seeds, or they would all be alike."""
        check_ids(list(options.logit_bias), self._vocabulary)
        options = replace(options, **vars(self._filters.overridden_by(options)))
        tools, is_forced = chosen_tools(options.tools, options.tool_choice)
        is_free = not is_forced and options.json_schema is None
        if reply_start and not is_free:
            raise ArgumentError("a reply that is begun for the model cannot be held to a schema; end with the user")
        encoded, requests = self.encode(prompt, options, reply_start), []
        marks, framing, start = Marks(encoded.turn, encoded.system), self._format.framing, encoded.start
        call_matcher = self._call_matcher(json.dumps(list(map(_rules_of, tools)))) if is_free and tools else None
        for choice in range(choices):
            seeded = replace(options, seed=options.seed + choice) if choice and options.seed is not None else options
            parser = self._format.parser(parameters_of(tools), start) if encoded.is_chat else None
            matcher = None if is_free else self._matcher(encoded, options, tools, is_forced)
            requests.append(Request(encoded.ids, marks, seeded, framing, start, parser, matcher, call_matcher))
        return requests

    def _matcher(
        self, prompt: EncodedPrompt, options: Sampling, tools: tuple[Tool, ...], is_forced: bool
    ) -> GrammarMatcher:
        """Compile the reply's grammar. A forced call overrides a schema; beside a schema, a call is allowed too."""
        schema, many = None if is_forced else options.json_schema, bool(options.parallel_tool_calls)
        if schema is not None and not prompt.is_chat:
            return self._compile(text_grammar(schema), is_strict=True)
        lark = reply_grammar(self._compile.control, self._format, prompt.start, schema, tools, many)
        is_strict = schema is not None or any(tool["function"].get("strict") for tool in tools)
        return self._compile(lark, is_strict, self._format.framing.unmasked_thinking(prompt.start))


def _rules_of(tool: Tool) -> Tool:
    return {"function": {key: tool["function"].get(key) for key in ("name", "parameters", "strict")}}


def _call_matcher(compile_grammar: GrammarCompiler, reply_format: ReplyFormat, tools: str) -> GrammarMatcher | None:
    """The tools come as JSON, which a cache can take as its key."""
    try:
        return compile_grammar(call_grammar(compile_grammar.control, reply_format, json.loads(tools)), is_strict=False)
    except ArgumentError as error:
        _log.warning("calls to these tools are not held to their schemas: %s", error)
        return None
