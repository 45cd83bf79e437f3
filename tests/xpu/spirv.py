"""Read SPIR-V, and take out a hint that the CPU runtime rejects. It changes no result."""

import numpy as np

_HEADER_WORDS = 5
_EXTENSION, _EXECUTION_MODE, _CAPABILITY, _TYPE_FLOAT, _CONSTANT, _BARRIER = 10, 16, 17, 22, 43, 224
_GLOBAL_MEMORY = 0x200  # among a barrier's semantics
_KERNEL_ATTRIBUTES, _MOST_WORK_ITEMS = 5892, 5893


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


def for_the_cpu_runtime(binary):
    kept = [word for opcode, words in instructions(binary) if not _is_hint(opcode, words) for word in words]
    return binary[: 4 * _HEADER_WORDS] + _bytes(kept)


def fences_global_memory(binary):
    """Return whether any barrier of a binary fences global memory."""
    constants = {words[2]: words[3] for opcode, words in instructions(binary) if opcode == _CONSTANT}
    return any(opcode == _BARRIER and constants[words[3]] & _GLOBAL_MEMORY for opcode, words in instructions(binary))


def uses_float64(binary):
    return any(opcode == _TYPE_FLOAT and words[2] == 64 for opcode, words in instructions(binary))
