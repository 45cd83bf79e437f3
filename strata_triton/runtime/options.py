"""The keywords of `load` and `generate`, checked as soon as they are given."""

from __future__ import annotations

import dataclasses
import difflib
import logging
import math
import numbers
import os
import reprlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

from ..support import settings
from ..support.card_names import listed_cards, parse_card
from ..support.errors import ArgumentError
from ..support.files import is_path, user_path
from ..support.sizes import parse_size
from ..text.tools import Tool, checked_schema, checked_tools, forced_tools

_log = logging.getLogger(__name__)

DRAFTERS = ("auto", "mtp", "ngram")
LONGEST_SPEC = 8  # as many tokens as the decode kernels take
MOST_LOGPROBS = 20
SIZES = ("vram", "expert_cache", "ram")  # options that may be given as text
_FLAGS = (
    *("prefill_timing", "resident_experts", "verify_stepped", "verify_pipe", "pipe_helper_sibling"),
    *("prefill_helper_source", "ep_prefill", "direct_copies"),
)


class LoadKeywords(TypedDict, total=False):
    device: str
    context: int | None
    prefill: int | None
    threads: int | None
    precision: Literal["fast", "exact"]
    prompt_path: Literal["auto", "xmx", "xmx-staged", "onemkl"] | None
    gate_up_max: int | None
    prefill_timing: bool | None
    kv: Literal["f16", "int8"]
    vram: int | str | None
    expert_cache: int | str | None
    ram: int | str | None
    vram_reserve_mib: int | None
    resident_experts: bool
    resident_headroom_gib: float | None
    short_read: int | None
    expert_profile: str | os.PathLike[str] | None
    save_expert_profile: str | os.PathLike[str] | None
    draft: str | os.PathLike[str] | None
    spec: int
    cpu_share: float | Literal["auto"]
    verify_stepped: bool | None
    verify_pipe: bool | None
    pipe_helper_sibling: bool | None
    helpers: Sequence[str] | None
    peer: str | None
    prefill_helper_source: bool | None
    ep_prefill: bool | None
    direct_copies: bool | None
    prefill_trace: str | os.PathLike[str] | None


class SamplingKeywords(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None
    chat_template_kwargs: Mapping[str, Any] | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    json_schema: dict[str, Any] | None
    tools: Sequence[Tool] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    parse_special: bool
    cancel: threading.Event | None


class Keywords(LoadKeywords, SamplingKeywords, total=False):
    pass


def _check_number(options: Any, name: str, kind: type, least: float, most: float = math.inf) -> None:
    """Check a field, and store it as a plain int or float. None stands for its default."""
    value = getattr(options, name)
    if value is not None:
        object.__setattr__(options, name, _number(name, value, kind, least, most))


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    right_kind = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not (right_kind and least <= value <= most and (kind is int or abs(value) < 1e30)):
        limits = f" from {least} to {most}" if most < math.inf else f" of at least {least}" * (least > -math.inf)
        raise ArgumentError(f"{name} must be {'an integer' if kind is int else 'a number'}{limits}, not {value!r}")
    return kind(value)


def _check_flags(options: Any, *names: str) -> None:
    for name in names:
        if not isinstance(value := getattr(options, name), bool | None):
            raise ArgumentError(f"{name} must be True or False, not {value!r}")


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    context: int | None = None
    prefill: int | None = None
    threads: int | None = None
    precision: str = "fast"
    # None leaves these to the environment's switches.
    prompt_path: str | None = None
    gate_up_max: int | None = None
    prefill_timing: bool | None = None
    kv: str = "f16"
    vram: int | None = None
    expert_cache: int | None = None
    ram: int | None = None
    vram_reserve_mib: int | None = None
    resident_experts: bool = False
    resident_headroom_gib: float | None = None
    short_read: int | None = None
    expert_profile: str | None = None
    save_expert_profile: str | None = None
    draft: str | None = "auto"
    spec: int = 4
    cpu_share: float | str = "auto"
    verify_stepped: bool | None = None
    verify_pipe: bool | None = None
    pipe_helper_sibling: bool | None = None
    helpers: Sequence[str] = ()
    peer: str | None = None
    prefill_helper_source: bool | None = None
    ep_prefill: bool | None = None
    direct_copies: bool | None = None
    prefill_trace: str | None = None

    def __post_init__(self) -> None:
        for name in ("context", "prefill", "threads"):
            _check_number(self, name, int, 1, 2**31 - 1)
        if self.precision not in ("fast", "exact"):
            raise ArgumentError(f"precision must be 'fast' or 'exact', not {self.precision!r}")
        if self.kv not in ("f16", "int8"):
            raise ArgumentError(f"kv must be 'f16' or 'int8', not {self.kv!r}")
        if self.prompt_path is not None:
            settings.check_path("prompt_path", self.prompt_path)
        for name in ("gate_up_max", "vram_reserve_mib", "short_read"):
            _check_number(self, name, int, 0)
        _check_number(self, "resident_headroom_gib", float, 0)
        _check_flags(self, *_FLAGS)
        for name in SIZES:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse_size(name, value))
        for name in ("expert_profile", "save_expert_profile", "prefill_trace"):
            if (value := getattr(self, name)) is not None and not is_path(value):
                raise ArgumentError(f"{name} must be the path of a file, not {value!r}")
        self._check_decoding()
        object.__setattr__(self, "helpers", listed_cards("helpers", self.helpers))
        if self.peer is not None:
            parse_card("peer", self.peer)
        if settings.current().host_uncached:  # a wrong switch is reported here too, before a download or a long load
            _log.warning("STRATA_VERIFY_HOST_UNCACHED is ignored: no kernel here polls host memory")

    def _check_decoding(self) -> None:
        _check_number(self, "spec", int, 1, LONGEST_SPEC)
        if not (isinstance(self.cpu_share, str) and self.cpu_share == "auto"):
            try:
                if isinstance(self.cpu_share, str):
                    object.__setattr__(self, "cpu_share", float(self.cpu_share))
                _check_number(self, "cpu_share", float, 0, 1)
            except ValueError:
                raise ArgumentError(
                    f"cpu_share must be 'auto' or a number from 0 to 1, not {self.cpu_share!r}"
                ) from None
        if self.draft == "none":
            object.__setattr__(self, "draft", None)
        if self.draft not in (None, *DRAFTERS) and not _names_a_file(self.draft):
            raise ArgumentError(
                f"draft must be 'auto', 'mtp', 'ngram', None, or the path of an existing MTP GGUF, not {self.draft!r}"
            )

    def switch(self, name: str) -> Any:
        """The keyword, or else the environment's switch."""
        return getattr(settings.current(), name) if (value := getattr(self, name)) is None else value


def _names_a_file(name: Any) -> bool:
    from ..modelfile import hub  # late, since it brings in numpy

    return is_path(name) and (hub.is_hub_name(name) or os.path.exists(user_path(name)))  # noqa: PTH110 - Path's may raise


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    tools: tuple[Tool, ...] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    parse_special: bool = True
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k"):
            _check_number(self, name, int, 0)
        for name in ("top_p", "min_p"):
            _check_number(self, name, float, 0, 1)
        for name in ("presence_penalty", "frequency_penalty"):
            _check_number(self, name, float, -100, 100)
        _check_number(self, "temperature", float, 0)
        _check_number(self, "repetition_penalty", float, 0.001)
        _check_number(self, "seed", int, -math.inf)
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple | set) or not all(isinstance(stop, str) and stop for stop in stops):
            raise ArgumentError(f"stop must be a string or a list of strings, none of them empty, not {self.stop!r}")
        object.__setattr__(self, "stop", tuple(stops))
        arguments = self.chat_template_kwargs
        if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
            raise ArgumentError(
                f"chat_template_kwargs must be a dict such as {{'enable_thinking': False}}, not {arguments!r}"
            )
        _check_number(self, "logprobs", int, 0, MOST_LOGPROBS)
        _check_flags(self, "parallel_tool_calls", "parse_special")
        if not isinstance(self.logit_bias, Mapping):
            raise ArgumentError(
                f"logit_bias must be a dict of numbers by token id, not {reprlib.repr(self.logit_bias)}"
            )
        for bias in self.logit_bias.values():
            _number("a logit_bias", bias, float, -100, 100)
        if self.json_schema is not None:
            checked_schema("json_schema", self.json_schema)
        object.__setattr__(self, "tools", checked_tools(self.tools))
        forced_tools(self.tools, self.tool_choice)
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise ArgumentError(f"cancel must be a threading.Event, not {self.cancel!r}")


Options = TypeVar("Options", LoadOptions, Sampling)


def names_of(*kinds: type[LoadOptions | Sampling]) -> list[str]:
    return [field.name for kind in kinds for field in dataclasses.fields(kind)]


def refuse_unknown(keywords: Mapping[str, Any], known: list[str]) -> None:
    for name in keywords:
        if name not in known:
            guess = "".join(f" (did you mean {close!r}?)" for close in difflib.get_close_matches(name, known, 1))
            raise ArgumentError(f"unknown option {name!r}{guess}; the options are {', '.join(known)}")


def parse(kind: type[Options], keywords: Mapping[str, Any]) -> Options:
    """A keyword that is None keeps its default, except that `draft` is then off."""
    refuse_unknown(keywords, names_of(kind))
    return kind(**{name: value for name, value in keywords.items() if value is not None or name == "draft"})
