"""The table of options. One entry gives an option's keyword, flag, environment switch, check and help."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import logging
import os
import re
import reprlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .support import settings
from .support.card_names import Address, CardName, listed, parse_card, parse_peer
from .support.errors import ArgumentError
from .support.files import is_path, user_path
from .support.kinds import ANYTHING, BOOLEAN, PATH, SIZE, Kind, integer, number, one_of, refuse
from .text.tools import Tool, checked_schema, checked_tools, chosen_tools

_log = logging.getLogger(__name__)

DRAFTERS = ("auto", "mtp", "ngram")
LONGEST_SPEC = 8  # as many tokens as the decode kernels take
LEAST_PARALLEL, MOST_PARALLEL = 4, 128  # by default, and at all
MOST_LOGPROBS = 20
PROMPT_PATH = one_of("auto", *reversed(settings.PATHS), numbered=settings.PATHS)
_COUNT = integer(1, 2**31 - 1)


class Option(NamedTuple):
    default: Any
    kind: Kind
    help: str  # the text of its flag; an option without one is a keyword only
    switch: str  # an environment variable that replaces the default
    aliases: tuple[str, ...]  # further names of its flag
    group: str  # its heading in --help; without one, it is among the first
    unset: str  # what --help gives as the default, if that is no plain value

    def value_if_unset(self) -> Any:
        if text := settings.current().switches.get(self.switch):
            assert self.kind.read_switch
            return self.kind.read_switch(self.switch, text)
        return self.default


def option(
    default: Any,
    kind: Kind,
    help: str = "",
    switch: str = "",
    aliases: tuple[str, ...] = (),
    group: str = "",
    unset: str = "",
) -> Any:
    """Declare a field of one of the tables below. One with a switch is None until that has been read."""
    entry = Option(default, kind, help, switch, aliases, group, unset)
    return dataclasses.field(default_factory=lambda: None if switch else default, metadata={"option": entry})


GROUPS = "Sampling", "Conversations", "Placement", "Drafts", "Kernels", "The CPU's share", "Further cards and machines"
_sampling, _conversations, _placement, _drafts, _kernels, _cpu, _cards = (
    functools.partial(option, group=group) for group in GROUPS
)


def options_of(table: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(table)}


def _resolve(options: Any) -> None:
    """Check each field, and fill in those that are None. A wrong switch is an error even if a keyword overrides it."""
    for name, entry in options_of(options).items():
        given, unset = getattr(options, name), entry.value_if_unset()
        is_unset = given is None and name != "draft"  # there None means that nothing drafts
        object.__setattr__(options, name, unset if is_unset else entry.kind.check(name, given))


def _check_draft(name: str, value: Any) -> Any:
    if value is None or value == "none":
        return None
    if value in DRAFTERS:
        return value
    from .modelfile import hub  # late, since it brings in numpy

    if not (is_path(value) and (hub.is_hub_name(value) or os.path.exists(user_path(value)))):  # noqa: PTH110 - Path's may raise
        raise refuse(name, "'auto', 'mtp', 'ngram', None, or the path of an existing MTP GGUF", value)
    return value


def _check_cpu_share(name: str, value: Any) -> float | str:
    if isinstance(value, str) and value == "auto":
        return value
    try:
        return number(0, 1).check(name, float(value) if isinstance(value, str) else value)
    except ValueError:
        raise refuse(name, "'auto' or a number from 0 to 1", value) from None


def _check_context(name: str, value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(-?[0-9]{1,18})([kK]?)\s*", value)):
        value = int(match[1]) * (1024 if match[2] else 1)
    if isinstance(value, str):
        raise refuse(name, "an integer, or text such as '32k'", value)
    return int(_COUNT.check(name, value))


def _check_kv(name: str, value: Any) -> str:
    is_llamas_name = isinstance(value, str) and value.lower() == "q8_0"
    return "int8" if is_llamas_name else one_of("f16", "int8").check(name, value)


def _check_folder(name: str, value: Any) -> Any:
    if not is_path(value):
        raise refuse(name, "the path of a folder", value)
    return value


def _check_peer(name: str, value: Any) -> Any:
    parse_peer(name, value)
    return value


def _check_stop(name: str, value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple | set) or not all(isinstance(stop, str) and stop for stop in stops):
        raise refuse(name, "a string or a list of strings, none of them empty", value)
    return tuple(stops)


def _check_variables(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise refuse(name, "a dict such as {'enable_thinking': False}", value)
    return value


def _check_logit_bias(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict of numbers by token id, not {reprlib.repr(value)}")
    for bias in value.values():
        number(-100, 100).check("a logit_bias", bias)
    return value


def _check_event(name: str, value: Any) -> Any:
    if not hasattr(value, "is_set"):
        raise refuse(name, "a threading.Event", value)
    return value


@dataclass(frozen=True)
class LoadOptions:
    """The keywords of `load`. Where the default is None, the load chooses a value."""

    device: str = option("auto", ANYTHING, "auto, cpu, xpu:N or cuda:N.")
    context: int | None = option(
        None,
        Kind(_check_context),
        "Most tokens of a request and its reply, such as 32k.",
        aliases=("-c", "--ctx-size"),
        unset="what fits, up to 128k",
    )
    vram: int | None = option(None, SIZE, "All that may be used on the card, such as 12GiB.", unset="what is free")

    parallel: int | None = _conversations(
        None, integer(1, MOST_PARALLEL), "Most sequences that decode in one step.", unset="what fits, at least 4"
    )
    kv: str = _conversations("f16", Kind(_check_kv), "f16, or int8 (also q8_0) for a KV cache of about half the size.")
    prefix_cache: int | None = _conversations(
        None, SIZE, "Most host memory for earlier conversations, such as 8GiB.", unset="a share of the free RAM"
    )
    prefix_cache_dir: str | None = _conversations(
        None, Kind(_check_folder), "A folder in which they outlive the process."
    )
    chat_template: str | None = _conversations(None, PATH, "A Jinja file of a chat template.", unset="the model's")

    prefill: int | None = _kernels(None, _COUNT, "Tokens per prompt chunk.", unset="4096, or 512 on the CPU")
    precision: str = _kernels("fast", one_of("fast", "exact"), "fast, or exact for float32 throughout.")
    prompt_path: str = _kernels("auto", PROMPT_PATH, "auto, xmx, xmx-staged or onemkl, for prefill.", "STRATA_PF_XMX")
    gate_up_max: int | None = _kernels(
        None,
        integer(0),
        "Tokens per expert above which staged gate and up go to onemkl.",
        "STRATA_PF_XMX_GU_MAX",
        unset="as tuned",
    )
    prefill_timing: bool = _kernels(False, BOOLEAN, "Print each chunk's phases.", "STRATA_PREFILL_TIMING")
    prefill_trace: str | None = _kernels(
        None, PATH, "Write the chunks' phases to this file, for Perfetto.", "STRATA_PREFILL_TRACE"
    )

    expert_cache: int | None = _placement(None, SIZE, "The expert cache's size alone.", unset="what is left of --vram")
    ram: int | None = _placement(
        None,
        SIZE,
        "Most host memory for experts. What neither it nor the card holds is in the file.",
        unset="what is free, less the headroom",
    )
    vram_reserve_mib: int | None = _placement(
        None, integer(0), "VRAM to leave free.", unset="1536 on Intel, 512 on others"
    )
    resident_experts: bool = _placement(False, BOOLEAN, "Hold all the experts in RAM, or fail.")
    resident_headroom_gib: float | None = _placement(
        None,
        number(0),
        "RAM to leave free beside the experts.",
        "STRATA_RESIDENT_HEADROOM_GIB",
        unset="a tenth, at least 4",
    )
    short_read: int | None = _placement(
        None, integer(0), "Prompts up to this many tokens go through the decode kernels.", unset="16 with a cache"
    )
    expert_profile: str | None = _placement(None, PATH, "A file that ranks experts.", unset="the learned one")
    save_expert_profile: str | None = _placement(None, PATH, "Write such a file at the end.")

    draft: str | None = _drafts(
        "auto", Kind(_check_draft), "auto, mtp, ngram, none, or the path of an MTP GGUF: what guesses the next tokens."
    )
    spec: int = _drafts(4, integer(1, LONGEST_SPEC), "Most tokens in a verify batch.")

    threads: int | None = _cpu(None, _COUNT, "Workers on the CPU.", unset="one for each core")
    cpu_share: float | str = _cpu(
        "auto", Kind(_check_cpu_share), "Share of the missing experts that the CPU computes: auto, or 0 to 1."
    )
    verify_stepped: bool = _cpu(
        True, BOOLEAN, "Off fetches every miss, whatever the CPU's share.", "STRATA_VERIFY_STEPPED"
    )
    verify_pipe: bool | None = _cpu(
        None,
        BOOLEAN,
        "A second thread launches the card's experts while the CPU computes.",
        "STRATA_VERIFY_PIPE",
        unset="on with SMT",
    )
    pipe_helper_sibling: bool = _cpu(
        True, BOOLEAN, "Pin that thread to the SMT sibling of the main one.", "STRATA_PIPE_HELPER_SIBLING"
    )

    helpers: Sequence[str] = _cards(
        (),
        Kind(functools.partial(listed, parse_card), list[str]),
        "A card that lends its memory, as xpu:1 or xpu:1@14GiB. May be repeated.",
    )
    peers: Sequence[str] = _cards(
        (),
        Kind(functools.partial(listed, parse_peer), list[str]),
        "A card, or a worker as tcp://host:port, that computes its own experts. May be repeated.",
    )
    peer: str | None = _cards(
        None,
        Kind(_check_peer),
        "As --peers, for one. A card may be given by its number.",
        aliases=("--peer-device", "--expert-parallel-device"),  # the C++ engine Strata's names
    )
    prefill_helper_source: bool = _cards(
        True, BOOLEAN, "Off keeps the helpers out of prompts.", "STRATA_PREFILL_HELPER_SOURCE"
    )
    ep_prefill: bool = _cards(True, BOOLEAN, "Off keeps the peers out of prompts.", "STRATA_EP_PREFILL")
    direct_copies: bool = _cards(
        True, BOOLEAN, "Off sends every copy between cards through the host.", "STRATA_DIRECT_COPIES"
    )

    def __post_init__(self) -> None:
        _resolve(self)
        if "STRATA_VERIFY_HOST_UNCACHED" in settings.current().switches:
            _log.warning("STRATA_VERIFY_HOST_UNCACHED is ignored: no kernel here polls host memory")
        workers = [name for name in self.peer_names if isinstance(name, Address)]
        if twice := [name for name in workers if workers.count(name) > 1]:
            raise ArgumentError(f"peers names {twice[0]} twice; name each worker once")

    @property
    def peer_names(self) -> list[CardName | Address]:
        """All that `peer` and `peers` name."""
        return [parse_peer("peers", name) for name in (self.peer, *self.peers) if name is not None]


@dataclass(frozen=True)
class Sampling:
    """The keywords of `generate` and `stream`. Those that `Filters` has are None until the model is known."""

    max_tokens: int | None = option(None, integer(0), "Longest reply.", unset="until the context is full")
    temperature: float | None = option(
        None, number(0), "0 always takes the best token.", aliases=("--temp",), unset="the file's, or 0.7"
    )
    thinking_budget: int | None = _sampling(None, integer(0), "Tokens of thinking, after which the model must answer.")
    top_k: int | None = _sampling(None, integer(0), "Keep this many tokens; 0 keeps all.", unset="the file's, or 0")
    top_p: float | None = _sampling(
        None, number(0, 1), "Keep the best tokens up to this probability.", unset="the file's, or 1"
    )
    min_p: float | None = _sampling(
        None, number(0, 1), "Drop tokens under this share of the best odds.", unset="the file's, or 0"
    )
    repetition_penalty: float | None = _sampling(
        None, number(0.001), "For tokens seen so far.", aliases=("--repeat-penalty",), unset="the file's, or 1"
    )
    presence_penalty: float = _sampling(0.0, number(-100, 100), "Once, for tokens in the reply.")
    frequency_penalty: float = _sampling(0.0, number(-100, 100), "For each use in the reply.")
    seed: int | None = _sampling(None, integer(), "Repeats a reply.", unset="random")
    stop: Sequence[str] = _sampling(
        (), Kind(_check_stop, list[str]), "End the reply before this text. May be repeated."
    )
    chat_template_kwargs: Mapping[str, Any] = option({}, Kind(_check_variables))
    logit_bias: Mapping[int, float] = option({}, Kind(_check_logit_bias))
    logprobs: int | None = option(None, integer(0, MOST_LOGPROBS))
    prompt_logprobs: int | None = option(None, integer(0, MOST_LOGPROBS))
    json_schema: dict[str, Any] | None = option(None, Kind(checked_schema))
    tools: tuple[Tool, ...] = option((), Kind(lambda name, tools: checked_tools(tools)))
    tool_choice: Any = option("auto", ANYTHING)
    parallel_tool_calls: bool | None = option(None, BOOLEAN)
    parse_special: bool = option(True, BOOLEAN)
    cancel: threading.Event | None = option(None, Kind(_check_event))

    def __post_init__(self) -> None:
        _resolve(self)
        chosen_tools(self.tools, self.tool_choice)  # it raises if the choice does not suit the tools


@dataclass(frozen=True)
class Filters:
    """The sampling settings for which a model's file may give defaults. These hold where it gives none."""

    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def summary(self) -> str:
        """Name the temperature, and those of the others that have an effect."""
        shown = {name: value for name, value in vars(self).items() if value != getattr(Filters, name)}
        return ", ".join(f"{name} {value:g}" for name, value in ({"temperature": self.temperature} | shown).items())

    def overridden_by(self, options: Sampling) -> Filters:
        given = {name: value for name in vars(self) if (value := getattr(options, name)) is not None}
        return dataclasses.replace(self, **given)


Options = TypeVar("Options", LoadOptions, Sampling)


def refuse_unknown(keywords: Mapping[str, Any], *tables: type[LoadOptions | Sampling]) -> None:
    known = [name for table in tables for name in options_of(table)]
    for name in keywords:
        if name not in known:
            guess = "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(name, known, 1))
            raise ArgumentError(f"unknown option {name!r}{guess}; the options are {', '.join(known)}")


def parse(table: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Check a caller's keywords. One that is None keeps its default, except that `draft` is then off."""
    refuse_unknown(keywords, table)
    return table(**keywords)
