"""`strata-triton generate`."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

from ..api import Model
from ..errors import ArgumentError
from ..runtime.options import LoadOptions, Sampling
from ..sizes import size_text
from ..text.prompt import Prompt
from .arguments import ModelName, read_text, with_loading_flags


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


@with_loading_flags
def generate(
    model: ModelName,
    text: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="Without it, standard input is read.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="The prompt, as an option.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
    think: Annotated[bool | None, typer.Option(help="Set the template's enable_thinking.", show_default=False)] = None,
    chat_template_kwargs: Annotated[str, typer.Option(help="More variables of the template, as JSON.")] = "{}",
    max_tokens: Annotated[int | None, _sampling("Longest reply. By default, until the context is full.")] = None,
    temperature: Annotated[float, _sampling("0 always takes the best token.")] = Sampling.temperature,
    top_k: Annotated[int, _sampling("Keep this many tokens; 0 keeps all.")] = Sampling.top_k,
    top_p: Annotated[float, _sampling("Keep the best tokens that hold this probability.")] = Sampling.top_p,
    min_p: Annotated[float, _sampling("Drop tokens under this share of the best one's odds.")] = Sampling.min_p,
    repetition_penalty: Annotated[float, _sampling("For tokens seen so far.")] = Sampling.repetition_penalty,
    presence_penalty: Annotated[float, _sampling("Once, for tokens in the reply.")] = Sampling.presence_penalty,
    frequency_penalty: Annotated[float, _sampling("For each use in the reply.")] = Sampling.frequency_penalty,
    seed: Annotated[int | None, _sampling("Repeats a reply.")] = None,
    stop: Annotated[list[str] | None, _sampling("End the reply before this text. May be repeated.")] = None,
    **loading: Any,
) -> None:
    """Stream the model's reply to a prompt."""
    sampling = Sampling(
        max_tokens, temperature, top_k, top_p, min_p,
        repetition_penalty, presence_penalty, frequency_penalty, seed, stop or (),
        _template_arguments(chat_template_kwargs, think),
    )  # fmt: skip
    if raw and (system is not None or sampling.chat_template_kwargs):
        flag = "--system" if system is not None else "--think, --no-think or --chat-template-kwargs"
        raise ArgumentError(f"--raw uses no chat template, so it has no place for {flag}; leave one of them out")
    content = _prompt_text(text, prompt)
    with Model(model, LoadOptions(**loading)) as llm:
        request: Prompt = content
        if system is not None:
            request = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        elif sampling.chat_template_kwargs or (not raw and llm._template.present):
            request = [{"role": "user", "content": content}]
        for chunk in llm.stream(request, **vars(sampling)):
            print(chunk.text, end="", flush=True)
            if stats := chunk.stats:
                print(flush=True)
                hits = f"; expert hits: {stats.expert_hits / (stats.expert_hits + stats.expert_misses or 1):.0%}"
                drafts = f"; drafts accepted: {stats.accepted} of {stats.drafted}"
                lent, rows = f"; from helpers: {size_text(stats.helper_bytes)}", f"; peer rows: {stats.peer_rows}"
                print(
                    f"[{chunk.finish_reason}] prompt: {stats.prompt_tokens} tokens, {stats.prompt_tok_s:.1f}/s; "
                    f"reply: {stats.completion_tokens} tokens, {stats.decode_tok_s:.1f}/s"
                    + hits * bool(stats.expert_misses)
                    + drafts * bool(stats.drafted)
                    + lent * bool(stats.helper_bytes)
                    + rows * bool(stats.peer_rows),
                    file=sys.stderr,
                )


def _template_arguments(text: str, think: bool | None) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ArgumentError(f"""--chat-template-kwargs must be a JSON object such as '{{"name": 1}}', not {text!r}""")
    return arguments if think is None else arguments | {"enable_thinking": think}


def _prompt_text(argument: str | None, option: str | None) -> str:
    if argument is not None and option is not None:
        raise ArgumentError("the prompt is given twice; use the argument or --prompt")
    text = option if argument is None else argument
    if text == "-" or (text is None and not sys.stdin.isatty()):
        text = read_text("-")
    if not text:
        raise ArgumentError("the prompt is empty; give it after the model, or on standard input")
    return text
