"""`strata-triton generate`."""

from __future__ import annotations

import dataclasses
import sys
from typing import Annotated, Any

import typer

from ..api import Prompt
from ..options import LoadOptions, Sampling
from ..support.errors import ArgumentError
from .arguments import ModelName, json_object, with_loading_flags, with_sampling_flags
from .loading import loaded
from .texts import read_text


@with_loading_flags
@with_sampling_flags
def generate(
    model: ModelName,
    sampling: Sampling,
    text: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without it, standard input is read.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    json_schema: Annotated[str | None, typer.Option(help="A JSON schema that the reply must follow.")] = None,
    **loading: Any,
) -> None:
    """Stream the model's reply to a prompt."""
    if raw and (system is not None or sampling.chat_template_kwargs):
        flag = "--system" if system is not None else "--think, --no-think or --chat-template-kwargs"
        raise ArgumentError(f"--raw uses no chat template, so it has no place for {flag}; leave one of them out")
    if json_schema is not None:
        sampling = dataclasses.replace(sampling, json_schema=json_object("--json-schema", json_schema))
    content = _prompt_text(text, prompt)
    with loaded(model, LoadOptions(**loading), sampling) as llm:
        request: Prompt = content
        if system is not None:
            request = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        elif sampling.chat_template_kwargs or (not raw and llm.template.present):
            request = [{"role": "user", "content": content}]
        for chunk in llm.stream(request, **vars(sampling)):
            print(chunk.text, end="", flush=True)
            if chunk.stats:
                print(flush=True)
                print(f"[{chunk.finish_reason}] {chunk.stats.summary()}", file=sys.stderr)


def _prompt_text(argument: str | None, option: str | None) -> str:
    if argument is not None and option is not None:
        raise ArgumentError("the prompt is given twice; use the argument or --prompt")
    text = option if argument is None else argument
    if text == "-" or (text is None and not sys.stdin.isatty()):
        text = read_text("-")
    if not text:
        raise ArgumentError("the prompt is empty; give it after the model, or on standard input")
    return text
