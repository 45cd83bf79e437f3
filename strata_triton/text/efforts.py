"""Fit the two switches of a model's thinking, `enable_thinking` and `reasoning_effort`, to what its template takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def fitted(variables: Mapping[str, Any], template: str, takes: Callable[[str], bool]) -> dict[str, Any]:
    """Return the variables with an effort that the template `takes`: the nearest, and of two the higher.

    Each switch stands in for the other where a template has only one.
    """
    variables, has_switch = dict(variables), "enable_thinking" in template
    if has_switch and variables.get("reasoning_effort") == "none":
        del variables["reasoning_effort"]
        variables.setdefault("enable_thinking", False)
    elif not has_switch and variables.get("enable_thinking") is False:
        variables.setdefault("reasoning_effort", "none")
    if (effort := variables.get("reasoning_effort")) in EFFORTS and "reasoning_effort" in template:
        wanted = EFFORTS.index(effort)
        nearest = sorted(EFFORTS, key=lambda other: abs(EFFORTS.index(other) - wanted - 0.1))  # ties go upwards
        variables["reasoning_effort"] = next(filter(takes, nearest), effort)
    return variables
