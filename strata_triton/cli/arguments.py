"""Arguments that several commands take."""

from __future__ import annotations

import codecs
import functools
import inspect
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from ..runtime.options import SIZES, LoadOptions, Sampling
from ..support.errors import ArgumentError
from ..support.files import user_path

ModelName = Annotated[str, Argument(help="A GGUF file (any shard), its folder, or hf:owner/repo:quant.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_TEXTS = (*SIZES, "cpu_share")  # which `LoadOptions` parses
_LOADING_HELP = {
    "device": "auto, cpu, xpu:N or cuda:N.",
    "context": "Tokens of context.",
    "prefill": "Tokens per prompt chunk.",
    "threads": "Workers on the CPU.",
    "precision": "fast, or exact for float32 throughout.",
    "prompt_path": "auto, xmx, xmx-staged or onemkl: how a GPU reads prompts.",
    "gate_up_max": "Tokens per expert above which staged gate and up go to onemkl.",
    "prefill_timing": "Print each chunk's phases.",
    "kv": "f16, or int8 for a cache of about half the size.",
    "vram": "All that may be used on the card, such as 12GiB. By default, what is free.",
    "expert_cache": "The expert cache's size alone.",
    "ram": "Most host memory to pin for experts; the rest are read from the file.",
    "vram_reserve_mib": "VRAM to leave free.",
    "resident_experts": "Pin all the experts, or fail.",
    "resident_headroom_gib": "RAM to leave free when pinning.",
    "short_read": "Prompts up to this many tokens go through decode windows.",
    "expert_profile": "A file that ranks experts, to fill the cache at the start.",
    "save_expert_profile": "Write such a file at the end.",
    "draft": "auto, mtp, ngram, none, or the path of an MTP GGUF: what guesses the next tokens.",
    "spec": "Most tokens in a verify window.",
    "cpu_share": "Share of decode's missing experts that the CPU computes: auto, or 0 to 1.",
    "verify_stepped": "Off fetches every miss, whatever the CPU's share.",
    "verify_pipe": "A helper thread starts the card's experts in a stepped window.",
    "pipe_helper_sibling": "Pin that thread to the SMT sibling of the main one.",
    "helpers": "A card that lends its memory, such as xpu:1 or xpu:1@14GiB. May be repeated.",
    "peer": "A card that computes its own experts, named likewise or by its number.",
    "prefill_helper_source": "Off keeps the helpers out of prompts.",
    "ep_prefill": "Off keeps the peer out of prompts.",
    "direct_copies": "Off sends every copy between cards through the host.",
    "prefill_trace": "Write the chunks' phases to this file, for Perfetto.",
}
_TYPES = dict.fromkeys(_TEXTS, str | None) | {"helpers": list[str] | None}
_NAMES = {"peer": ("--peer", "--peer-device", "--expert-parallel-device")}  # with Strata's
_LOADING_FLAGS = [
    field.replace(
        annotation=Annotated[
            _TYPES.get(name, field.annotation),
            Option(*_NAMES.get(name, ()), help=_LOADING_HELP[name]),
        ],
        default=None if name == "helpers" else field.default,
    )
    for name, field in inspect.signature(LoadOptions, eval_str=True).parameters.items()
]
_MTP_FLAG = _LOADING_FLAGS[-1].replace(
    name="mtp",
    default=False,
    annotation=Annotated[bool, Option("--mtp", help="As --draft mtp.")],
)


def with_loading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer a flag for each field of `LoadOptions`, in place of the command's closing `**loading`."""

    @functools.wraps(command)
    def run(*arguments: Any, mtp: bool = False, **flags: Any) -> None:
        if mtp and flags["draft"] in ("ngram", "none"):
            raise ArgumentError(f"--mtp contradicts --draft {flags['draft']}; leave one of them out")
        command(*arguments, **flags | ({"draft": "mtp"} if mtp and flags["draft"] == "auto" else {}))

    signature = inspect.signature(command, eval_str=True)
    *own, _ = signature.parameters.values()
    run.__signature__ = signature.replace(parameters=[*own, *_LOADING_FLAGS, _MTP_FLAG])  # type: ignore[attr-defined]
    return run


def _sampling_flags(
    think: Annotated[bool | None, Option(help="Set the template's enable_thinking.", show_default=False)] = None,
    chat_template_kwargs: Annotated[str, Option(help="More variables of the template, as JSON.")] = "{}",
    max_tokens: Annotated[int | None, Option(help="Longest reply. By default, until the context is full.")] = None,
    temperature: Annotated[float, Option(help="0 always takes the best token.")] = Sampling.temperature,
    top_k: Annotated[int, Option(help="Keep this many tokens; 0 keeps all.")] = Sampling.top_k,
    top_p: Annotated[float, Option(help="Keep the best tokens up to this probability.")] = Sampling.top_p,
    min_p: Annotated[float, Option(help="Drop tokens under this share of the best odds.")] = Sampling.min_p,
    repetition_penalty: Annotated[float, Option(help="For tokens seen so far.")] = Sampling.repetition_penalty,
    presence_penalty: Annotated[float, Option(help="Once, for tokens in the reply.")] = Sampling.presence_penalty,
    frequency_penalty: Annotated[float, Option(help="For each use in the reply.")] = Sampling.frequency_penalty,
    seed: Annotated[int | None, Option(help="Repeats a reply.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the reply before this text. May be repeated.")] = None,
) -> Sampling:
    variables = json_object("--chat-template-kwargs", chat_template_kwargs)
    return Sampling(
        max_tokens, temperature, top_k, top_p, min_p,
        repetition_penalty, presence_penalty, frequency_penalty, seed, stop or (),
        variables if think is None else variables | {"enable_thinking": think},
    )  # fmt: skip


_SAMPLING_FLAGS = inspect.signature(_sampling_flags, eval_str=True).parameters


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the sampling flags, in place of the command's `sampling`. It goes inside `with_loading_flags`."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        sampling = _sampling_flags(**{name: flags.pop(name) for name in _SAMPLING_FLAGS})
        command(sampling=sampling, **flags)

    signature = inspect.signature(command, eval_str=True)
    *own, loading = (parameter for parameter in signature.parameters.values() if parameter.name != "sampling")
    run.__signature__ = signature.replace(parameters=[*own, *_SAMPLING_FLAGS.values(), loading])  # type: ignore[attr-defined]
    return run


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ArgumentError(f"""{flag} must be a JSON object such as '{{"name": 1}}', not {text!r}""")
    return value


def read_text(name: str) -> str:
    """A text file, or standard input for "-". UTF-8, or UTF-16 with its mark, as Windows tools write it."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else user_path(name).read_bytes()
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"cannot read {name}: {error.strerror}; name a text file") from error
    except UnicodeDecodeError as error:
        raise ArgumentError(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from error
