"""What every command has besides Typer's own: llama.cpp's ways to name a model, and flags in groups."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

from ..options import GROUPS
from ..support.errors import ArgumentError

_MODEL_FLAGS = {"-m": "", "--model": "", "-hf": "hf:", "--hf-repo": "hf:"}  # each with the prefix of its value
# Flags of llama.cpp's that people paste, and that have no use or another name here.
_REMEDIES = {
    **dict.fromkeys(
        ["-ngl", "--n-gpu-layers", "--gpu-layers", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-ot"],
        "leave it out, since the model is placed by itself; --vram and --ram set limits",
    ),
    **dict.fromkeys(["--jinja", "-fa", "--flash-attn"], "leave it out, since that is always on"),
    **dict.fromkeys(["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "use --kv q8_0, for keys and values alike"),
    **dict.fromkeys(["-n", "--n-predict"], "use --max-tokens"),
    "-np": "use --parallel",
    "-t": "use --threads",
}


class Command(TyperCommand):
    """The types of the context and the formatter depend on Typer's version."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_model = any(parameter.name == "model" for parameter in self.params)
        return super().parse_args(ctx, self._with_the_model_first(args) if has_model else args)

    def _with_the_model_first(self, words: list[str]) -> list[str]:
        """Turn -m FILE and -hf REPO into the first argument. Another flag's value is left alone, whatever it is."""
        takes_value = {name for flag in self.params if not getattr(flag, "is_flag", True) for name in flag.opts}
        models, others, rest = [], [], iter(words)
        for word in rest:
            name, has_value, value = word.partition("=")
            if name in _REMEDIES:
                raise ArgumentError(f"{name} is a flag of llama.cpp's; {_REMEDIES[name]}")
            if name in _MODEL_FLAGS:
                if not (value := value if has_value else next(rest, "")):
                    raise ArgumentError(f"{name} needs a model after it")
                models.append(_MODEL_FLAGS[name] + value.removeprefix(_MODEL_FLAGS[name]))
                continue
            others.append(word)
            if word == "--":
                others += rest
            elif word in takes_value and (following := next(rest, None)) is not None:
                others.append(following)
        if len(models) > 1:
            raise ArgumentError("the model is given twice; name one")
        return models + others

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                group = getattr(parameter, "rich_help_panel", None) or ("Arguments" if is_argument else "Options")
                groups[group].append(record)
        # A command's own groups come before those of the table of options.
        for group in sorted(groups, key=lambda name: (name != "Arguments", name != "Options", _rank(name))):
            with formatter.section(group):
                formatter.write_dl(groups[group])


def _rank(group: str) -> int:
    return GROUPS.index(group) if group in GROUPS else -1
