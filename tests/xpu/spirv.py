"""Read SPIR-V, and take out the hints that the older readers of this check reject. None changes a result."""

import numpy as np

_HEADER_WORDS = 5
_EXTENSION, _EXECUTION_MODE, _CAPABILITY, _TYPE_FLOAT, _DECORATE = 10, 16, 17, 22, 71
_KERNEL_ATTRIBUTES, _MOST_WORK_ITEMS = 5892, 5893
_UNUSED_POINTER = [38, 7]  # FuncParamAttr NoReadWrite


def instructions(binary):
    """Yield the opcode and all the words of each."""
    words, at = np.frombuffer(binary, "<u4").tolist(), _HEADER_WORDS
    while at < len(words):
        yield words[at] & 0xFFFF, words[at : at + (words[at] >> 16)]
        at += words[at] >> 16


def _bytes(words):
    return np.array(words, "<u4").tobytes()


def _is_hint(opcode, words):
    return (
        (opcode == _EXTENSION and b"SPV_INTEL_kernel_attributes" in _bytes(words))
        or (opcode == _CAPABILITY and words[1] == _KERNEL_ATTRIBUTES)
        or (opcode == _EXECUTION_MODE and words[2] == _MOST_WORK_ITEMS)
    )


def _without(binary, unwanted):
    kept = [word for opcode, words in instructions(binary) if not unwanted(opcode, words) for word in words]
    return binary[: 4 * _HEADER_WORDS] + _bytes(kept)


def for_the_cpu_runtime(binary):
    return _without(binary, _is_hint)


def for_igc(binary):
    return _without(binary, lambda opcode, words: opcode == _DECORATE and words[2:] == _UNUSED_POINTER)


def uses_float64(binary):
    return any(opcode == _TYPE_FLOAT and words[2] == 64 for opcode, words in instructions(binary))
