"""What the mat-vecs' inner loops spend on each byte of weights, counted in Battlemage's native code. It is no speed."""

import re
from collections import Counter
from typing import NamedTuple

from strata_triton.kernels.formats.layouts import STRIP, layout_of
from strata_triton.kernels.parity import suites
from strata_triton.support.ggml_types import BY_NAME

from . import driver, native
from .cards import CARDS
from .judge import CPU, Finding

DENSE_TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS", "BF16")
ROLES = ("dense", "gate/up", "down")
# A B580 issues about 15 lane-instructions in the time that its memory delivers a byte.
_DENSE_LIMIT, _EXPERT_LIMIT = 15, 24
_LOAD = re.compile(r"\bload\.ugm\.d(\d+)(?:u32)?(?:x(\d+))?")  # the bits of an element, and the elements of a lane


class Cost(NamedTuple):
    kind: str
    role: str
    per_byte: float  # instructions, each with all its lanes
    loads: Counter  # of weights, scales and codebook entries, by their bytes a lane
    further: float  # what each further token that shares the weights adds, as a part of the first one's cost


def loops_in(listing):
    """The instructions of the longest loop: those outside the loops in it, and those inside them."""
    lines, labels, loops = listing.splitlines(), {}, []
    for number, line in enumerate(lines):
        if label := re.match(r"(L\d+):", line):
            labels[label[1]] = number
        elif (jump := re.search(r"\b(?:jmpi|goto|while)\b.*\b(L\d+)", line)) and jump[1] in labels:
            loops.append(range(labels[jump[1]], number + 1))
    longest = max(loops, key=len, default=range(0))
    nested = {number for loop in loops if loop.start > longest.start and loop.stop < longest.stop for number in loop}
    parts = [], []
    for number in longest:
        if not re.match(r"L\d+:", lines[number]):
            parts[number in nested].append(lines[number])
    return parts


def slots_of(lines):
    return len(lines) + sum("(32|" in line for line in lines)  # an instruction of 32 lanes takes two


def limit_of(kind, role):
    if role == "dense":
        return _DENSE_LIMIT if kind in DENSE_TYPES else None
    return _EXPERT_LIMIT if kind.startswith("IQ") or kind == "Q2_0" else None


def measure(kind, role, check):
    card, layout = CARDS["battlemage"], layout_of(kind)
    variant = check.variants(CPU)[-1]
    binary, options = variant.compile(CPU), dict(variant.options)
    loop, further = loops_in(native.build(binary.kernel, binary.name, binary.metadata.build_flags, card).listing)
    matrices = 2 if role == "gate/up" else 1
    cells = options["TILE_ROWS"] * options["STEP"] // options["LANES"] * matrices
    cell_bytes = layout.strip_bytes(layout.block_groups) / (STRIP * layout.block_groups)
    loads = Counter(int(load[1]) // 8 * int(load[2] or 1) for load in map(_LOAD.search, loop) if load)
    loads[16] -= 8 if role == "dense" or BY_NAME[kind].is_float else 4  # the activations', in float32 or float16
    cost = Cost(kind, role, slots_of(loop) / (cells * cell_bytes), +loads, slots_of(further) / slots_of(loop))

    faults, words = [], cells * (layout.record_bytes // 4)
    if not loop or 4 * loads[16] > words + cells * (layout.head_bytes // 4):
        faults.append("its loop is unrolled, and cannot be counted")
    if limit := limit_of(kind, role):
        if cost.per_byte > limit:
            faults.append(f"it takes over {limit} instructions a byte")
        if 4 * loads[16] < words:
            faults.append("it loads weights under 16 bytes at a time")
    return Finding(f"inner loop of {role} {kind}", faults, cost=cost)


def of_type(kind, roles=ROLES):
    driver.pretend(card := CARDS["battlemage"])
    shapes, findings = suites.FLASH_NEXT, []
    for role in roles:
        if role == "dense":
            check = suites.dense_checks(kind, 5120, shapes.width, CPU)[0]
        else:
            check = suites.expert_checks(kind, shapes, CPU, gated=role == "gate/up")[0]
        findings.append((card, (kind, role), measure(kind, role, check)))
    return findings
