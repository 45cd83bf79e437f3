"""The kinds of value that an option may take: how each is checked as a keyword, and read from a switch."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .errors import ArgumentError
from .files import is_path
from .sizes import parse_size


class Kind(NamedTuple):
    check: Callable[[str, Any], Any]  # gets the option's name and value, and returns the value in its stored form
    flag_type: Any = str  # what the command line makes of the flag's text
    read_switch: Callable[[str, str], Any] | None = None  # gets an environment variable's name and text


def refuse(name: str, expected: str, value: Any) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, not {value!r}")


def _refuse_switch(name: str, expected: str, text: str) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, or unset; it is {text!r}")


def _limits(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of at least {least}" if least > -math.inf else ""


def integer(least: float = -math.inf, most: float = math.inf) -> Kind:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            raise refuse(name, f"an integer{_limits(least, most)}", value)
        return int(value)

    def read_switch(name: str, text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise _refuse_switch(name, "a whole number, 0 or more", text)
        return check(name, int(text))

    return Kind(check, int, read_switch)


def number(least: float, most: float = math.inf) -> Kind:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and least <= value <= most and abs(value) < 1e30):
            raise refuse(name, f"a number{_limits(least, most)}", value)
        return float(value)

    def read_switch(name: str, text: str) -> float:
        if not re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", text):
            raise _refuse_switch(name, "a number such as 6 or 1.5", text)
        return check(name, float(text))

    return Kind(check, float, read_switch)


def one_of(*choices: str, numbered: Sequence[str] = ()) -> Kind:
    """A switch gives one of the `numbered` choices by its index."""

    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise refuse(name, _either([repr(choice) for choice in choices]), value)
        return value

    return Kind(check, str, lambda name, text: numbered[_read_index(name, text, numbered)])


def _either(words: Sequence[str]) -> str:
    return " or ".join(words) if len(words) == 2 else f"one of {', '.join(words)}"


def _read_index(name: str, text: str, meanings: Sequence[str]) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) >= len(meanings):
        *others, last = (f"{index} ({meaning})" for index, meaning in enumerate(meanings))
        raise _refuse_switch(name, f"{', '.join(others)} or {last}", text)
    return int(text)


def _check_boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, "True or False", value)
    return value


def _check_path(name: str, value: Any) -> Any:
    if not is_path(value):
        raise refuse(name, "the path of a file", value)
    return value


BOOLEAN = Kind(_check_boolean, bool, lambda name, text: bool(_read_index(name, text, ("off", "on"))))
PATH = Kind(_check_path, str, lambda name, text: None if text == "0" else text)
SIZE = Kind(parse_size)
ANYTHING = Kind(lambda name, value: value)  # for an option that is checked where it is used
