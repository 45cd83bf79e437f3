"""Seeded damage to bytes and to nested values, and a judge of what a parser does with it.

FUZZ_SCALE=100 makes every fuzz test a hundred times as long.
"""

import contextlib
import os
import random
import struct
import tracemalloc
from collections import Counter

from strata_triton import StrataError

LONGEST_MESSAGE = 1000
_EDGES = [0, 1, 2, 3, 31, 33, 255, 256, *(2**bits + step for bits in (16, 22, 31, 32, 40, 63) for step in (-1, 0))]
ODD_NUMBERS = [*_EDGES, 2**64 - 1, -1, -(2**63), 0.5, 1e-300, 1e300, float("inf"), float("-inf"), float("nan")]
ODD_TEXTS = ["", "1", "a\nb\x1b[2J\0", "long " * 2000, "\U0001f600"]
ODD_JSON = [*ODD_NUMBERS, *ODD_TEXTS, 10**400, "\ud800", None, True, False, [], {}, [[]], [0] * 2000, {"a": {"b": 1}}]


def seeds(count):
    return range(count * int(os.environ.get("FUZZ_SCALE", "1")))


def mutate_bytes(data, rng, within=None):
    """One to three changes among the first `within` bytes."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        at, length = rng.randrange(min(within or len(data), len(data)) or 1), rng.choice((1, 2, 4, 8, 64))
        start, end, new = rng.choice(
            [
                (at, at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])),
                (at, at + length, rng.randbytes(length)),
                (at, at + min(length, 8), struct.pack("<Q", rng.choice(_EDGES))[:length]),
                (at, at, data[at : at + length] * rng.choice((1, 1000))),
                (at, at + length, b""),
                (at, len(data), b""),
            ]
        )
        data[start:end] = new
    return bytes(data)


def mutate_value(value, rng, odd=ODD_JSON):
    """A copy of nested dicts and lists in which one part is lost, doubled, nudged, or replaced with one of `odd`."""
    if isinstance(value, dict | list) and value and rng.random() < 0.95:
        copy, place = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if (chance := rng.random()) < 0.07:
            del copy[place]
        elif chance < 0.14 and isinstance(copy, list):
            copy.insert(place, copy[place])
        else:
            copy[place] = mutate_value(value[place], rng, odd)
        return copy
    if type(value) is int and rng.random() < 0.4:
        return rng.choice((value - 1, value + 1, value * 2, value // 2))
    return rng.choice(odd)


@contextlib.contextmanager
def allocating_under(limit):
    """Of Python's and NumPy's memory. Unlike a time limit, it does not depend on the machine's load."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < limit, f"{peak} bytes were allocated"


def assert_one_line(message):
    assert message.isprintable() and len(message) <= LONGEST_MESSAGE, ascii(message[:LONGEST_MESSAGE])


def fuzz(attempt, count, memory):
    """Call `attempt(rng)` with each seed, and count what it returns. A StrataError of one line counts as "refused"."""
    outcomes = Counter()
    for seed in seeds(count):
        try:
            with allocating_under(memory):
                try:
                    outcomes[attempt(random.Random(seed))] += 1
                except StrataError as error:
                    assert_one_line(str(error))
                    outcomes["refused"] += 1
        except Exception as error:
            raise AssertionError(f"with seed {seed}: {error!r:.300}") from error
    return outcomes
