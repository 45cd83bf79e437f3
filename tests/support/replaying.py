"""Let Triton's interpreter check and broadcast an operation's operands once for each set of types.

Those steps cost more than the arithmetic, and all they yield is a few calls of the builder, which depend on types
and constants alone. So the first use runs as ever and its calls are noted, and later ones only repeat the calls.
"""

import copy
import enum
from typing import NamedTuple

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_METHODS = [
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")),
    "to",
]
_FUNCTIONS = [
    *["load", "store", "arange", "full", "reshape", "permute", "trans", "join", "split"],
    *["where", "minimum", "maximum", "dot", "fma", "abs", "exp", "exp2", "rsqrt"],
]
_MOST_KEPT = 1024  # elements of a constant; a larger one is made again, to spare memory

tapes = {}


class _Tape(NamedTuple):
    """Values are numbered: first the operands' handles, then these constants, into which the calls' results go."""

    constants: list
    calls: list  # a method of the builder, its arguments' numbers, and its result's number or slice
    results: list  # each tensor's number and attributes

    def replay(self, values):
        values += self.constants
        for method, arguments, target in self.calls:
            values[target] = method(*[values[number] for number in arguments])
        tensors = []
        for number, attributes in self.results:
            tensors.append(tensor := object.__new__(tl.tensor))
            tensor.__dict__ = attributes | {"handle": values[number]}
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


class _Recorder:
    """It stands in for the builder."""

    def __init__(self, operands):
        self._operands, self._values, self._calls = len(operands), list(operands), []
        self._varying = {id(handle): number for number, handle in enumerate(operands)}

    def __getattr__(self, name):
        member = getattr(interpreter.interpreter_builder, name)
        return (lambda *arguments: self._call(member, arguments)) if callable(member) else member

    def _number(self, value):
        if id(value) in self._varying:
            return self._varying[id(value)]
        self._values.append(value)
        return len(self._values) - 1

    def _call(self, method, arguments):
        result = method(*arguments)
        is_large = isinstance(result, TensorHandle) and result.data.size > _MOST_KEPT
        if is_large or any(id(argument) in self._varying for argument in arguments):
            numbers, first = [self._number(argument) for argument in arguments], len(self._values)
            for part in result if isinstance(result, tuple) else [result]:
                if isinstance(part, TensorHandle):
                    self._varying[id(part)] = len(self._values)
                self._values.append(part)
            self._calls.append((method, numbers, slice(first, len(self._values)) if type(result) is tuple else first))
        return result

    def tape(self, result):
        tensors = result if isinstance(result, tuple) else [result]
        results = [(self._number(tensor.handle), vars(tensor) | {"handle": None}) for tensor in tensors]
        constants = [None if id(value) in self._varying else value for value in self._values[self._operands :]]
        return _Tape(constants, self._calls, results)


def _constant_key(value):
    """Python takes 1, 1.0 and True for one key, and so 0.0 and -0.0."""
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is tl.constexpr:
        return _constant_key(value.value)
    if kind is slice:
        return kind, *map(_constant_key, (value.start, value.stop, value.step))
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_constant_key, value)
    if isinstance(value, tl.dtype):
        return kind, value.name
    if isinstance(value, float | bool | str | enum.Enum):
        return kind, repr(value)
    raise TypeError(f"{kind} is no constant")


def _record(operation, arguments, options):
    def apart(value):
        """One tensor may be two operands now, but not the next time."""
        return tl.tensor(copy.copy(value.handle), value.type) if type(value) is tl.tensor else value

    arguments, options = [*map(apart, arguments)], {name: apart(value) for name, value in options.items()}
    recorder = _Recorder([value.handle for value in (*arguments, *options.values()) if type(value) is tl.tensor])
    semantic, truth = interpreter.interpreter_semantic, tl.tensor.__bool__
    # As in the compiler, `if other` must ask whether there is one, and not what it holds.
    semantic.builder, tl.tensor.__bool__ = recorder, lambda tensor: True
    try:
        result = operation(*arguments, **options)
    finally:
        semantic.builder, tl.tensor.__bool__ = interpreter.interpreter_builder, truth
    return result, recorder.tape(result)


def _replayed(operation):
    semantic, builder, tensor = interpreter.interpreter_semantic, interpreter.interpreter_builder, tl.tensor

    def run(*arguments, **options):
        if "_semantic" in options or semantic.builder is not builder:  # a part of another operation
            return operation(*arguments, **options)
        key, handles = [operation, *options], []
        for value in (*arguments, *options.values()) if options else arguments:
            if type(value) is tensor:
                key.append(value.type.name)
                handles.append(value.handle)
                continue
            try:
                key.append(_constant_key(value))
            except TypeError:  # a constant times a tensor, for one, is a tensor inside a constexpr
                return operation(*arguments, **options)
        if tape := tapes.get(key := tuple(key)):
            return tape.replay(handles)
        result, tapes[key] = _record(operation, arguments, options)
        return result

    return run


def install():
    """After the interpreter has patched the language."""
    for owner, names in [(tl.tensor, _METHODS), (tl, _FUNCTIONS), (tl.core, ["full"])]:
        for name in names:
            setattr(owner, name, _replayed(getattr(owner, name)))
