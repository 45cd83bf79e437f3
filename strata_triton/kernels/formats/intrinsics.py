"""Small steps that have a faster form in NVIDIA's PTX. `PTX` chooses it at compile time.

Intel's compiler drops inline assembly without an error, so no other module may hold any.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _word(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full((), VALUE, tl.int32)


@triton.jit
def split_halves(words: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """The two float16 in each int32. Given shifts, LLVM would redo the preceding logic on each half."""
    if PTX:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.float16, tl.float16), True, 1
        )
    else:
        low = words.to(tl.int16).to(tl.float16, bitcast=True)
        high = (words >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return low, high


@triton.jit
def _add_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def dot_pairs(first: tl.tensor, second: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The products of two [a, b, c, pairs, 2], summed along the pairs in their own precision: [a, b, c, 2].

    Sums run in chains of eight, which round less than longer ones. Left to itself, LLVM may put
    other float16 together in a register, and shuffle to do so.
    """
    A: tl.constexpr = first.shape[0]
    B: tl.constexpr = first.shape[1]
    C: tl.constexpr = first.shape[2]
    CHAINS: tl.constexpr = first.shape[3] // 8
    if PTX and first.dtype == tl.float16:
        first_low, first_high = tl.split(first)
        second_low, second_high = tl.split(second)
        products = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b; mov.b32 a, {$1, $2}; mov.b32 b, {$3, $4}; mul.f16x2 $0, a, b; }",
            "=r,h,h,h,h", [first_low, first_high, second_low, second_high], tl.int32, True, 1,
        )  # fmt: skip
        chains = tl.reduce(tl.reshape(products, (A, B, C, CHAINS, 8)), 4, _add_pairs)
        low, high = split_halves(tl.reduce(chains, 3, _add_pairs), PTX)
        sums = tl.join(low, high)
    else:  # left to itself, Intel's compiler would not fuse them, and NVIDIA's would do so differently for each token
        left, right = _links(first), _links(second)
        chains = left[0] * right[0]
        for link in tl.static_range(1, 8):
            chains = tl.fma(left[link], tl.broadcast_to(right[link], chains.shape), chains)
        sums = tl.sum(chains, 3)
    return sums


@triton.jit
def _links(pairs: tl.tensor) -> tl.tuple:
    """[a, b, c, 8 * chains, 2] as eight [a, b, c, chains, 2], one for each link of the chains."""
    links = tl.reshape(pairs, (pairs.shape[0], pairs.shape[1], pairs.shape[2], pairs.shape[3] // 8, 2, 2, 2, 2))
    items: tl.tuple = (tl.permute(links, (0, 1, 2, 3, 7, 4, 5, 6)),)
    for _ in tl.static_range(3):
        evens: tl.tuple = ()
        odds: tl.tuple = ()
        for i in tl.static_range(len(items)):
            even, odd = tl.split(items[i])
            evens, odds = evens + (even,), odds + (odd,)
        items = evens + odds
    return items


@triton.jit
def _words_of(halves: tl.tensor) -> tl.tuple:
    """float16 [lanes, words, 2] as a tuple of int32 [lanes]."""
    LANES: tl.constexpr = halves.shape[0]
    COUNT: tl.constexpr = halves.shape[1]
    low, high = tl.split(halves)
    items: tl.tuple = (tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, 1),)
    for level in tl.static_range(1, 6):
        if (COUNT >> level) > 0:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for i in tl.static_range(len(items)):
                if (COUNT >> level) == 1:
                    even, odd = tl.split(items[i])
                else:
                    even, odd = tl.split(tl.reshape(items[i], (LANES, COUNT >> level, 2)))
                evens, odds = evens + (even,), odds + (odd,)
            items = evens + odds
    return items


@triton.jit
def dot_fragments(weights: tl.tensor, inputs: tl.tuple, sums: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """Each warp multiplies 16 rows by 8 tokens over 4 groups, which `tl.dot` cannot do without shared memory.

    Lane 4r + g has group g of rows r and r + 8 in `weights` [2, lanes, 32], and that of token r in four `inputs`
    [lanes, 8]. Its `sums` are those of row r and then row r + 8, each with tokens 2g and 2g + 1.
    """
    LANES: tl.constexpr = weights.shape[1]
    if PTX:
        rows = _words_of(tl.reshape(tl.permute(tl.reshape(weights, (2, LANES, 16, 2)), (1, 2, 0, 3)), (LANES, 32, 2)))
        for run in tl.static_range(4):
            x = _words_of(tl.reshape(inputs[run], (LANES, 4, 2)))
            for half in tl.static_range(2):
                a, b, c, d = tl.inline_asm_elementwise(
                    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
                    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
                    "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
                    [
                        rows[8 * run + 4 * half], rows[8 * run + 4 * half + 1], rows[8 * run + 4 * half + 2],
                        rows[8 * run + 4 * half + 3], x[2 * half], x[2 * half + 1], sums[0], sums[1], sums[2], sums[3],
                    ],
                    (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
                )  # fmt: skip
                sums = (a, b, c, d)
    else:
        x = tl.join(tl.join(inputs[0], inputs[2]), tl.join(inputs[1], inputs[3]))
        x = tl.reshape(tl.permute(tl.reshape(x, (LANES, 8, 4)), (0, 2, 1)), (1, LANES // 32, 1, 8, 128))
        terms = tl.sum(tl.reshape(weights, (2, LANES // 32, 8, 1, 128)).to(tl.float32) * x.to(tl.float32), 4)
        even, odd = tl.split(tl.permute(tl.reshape(terms, (2, LANES, 2)), (1, 0, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        sums = (sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d)
    return sums


@triton.jit
def mask_and_set(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        operands = [words, _word(MASK), _word(BITS)]
        result = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        result = (words & MASK) | BITS
    return result


@triton.jit
def to_shared_memory(table: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Copy a constant table, and return its address there, which `gather` takes in the table's place. PTX only.

    A warp's gather from the L1 cache takes a turn for each line that it touches, and here only for each bank conflict.
    """
    return tl.inline_asm_elementwise(
        f"{{ .shared .align 16 .b8 held[{BYTES}]; .reg .b32 at, each, to; .reg .b64 from; .reg .pred p;"
        " mov.u32 $0, held; mov.u32 at, %tid.x; mov.u32 each, %ntid.x; shl.b32 at, at, 4; shl.b32 each, each, 4;"
        f" next: setp.lt.u32 p, at, {BYTES}; cvt.u64.u32 from, at; add.u64 from, from, $1; add.u32 to, $0, at;"
        " @p cp.async.ca.shared.global [to], [from], 16; add.u32 at, at, each;"
        f" setp.lt.u32 p, at, {BYTES}; @p bra next; cp.async.wait_all; bar.sync 0; }}",
        "=&r,l", [table.to(tl.int64)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def _gather_shared(address: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    if WORDS == 1:
        words: tl.tuple = (tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [address], tl.int32, True, 1),)
    else:
        first, second = tl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [address], (tl.int32, tl.int32), True, 1
        )
        words = (first, second)
    return words


@triton.jit
def gather(table: tl.tensor, offset: tl.tensor, MASK: tl.constexpr, WORDS: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """One or two int32 from byte `offset & MASK` of a table that is aligned to its size, or is in shared memory.

    Triton's pipeliner does not see the PTX form, and so does not route it through shared memory.
    """
    if table.dtype == tl.int32:
        words: tl.tuple = _gather_shared(table + (offset & MASK), WORDS)
    elif PTX and WORDS == 1:
        word = tl.inline_asm_elementwise(
            "{ .reg .b32 l, h; .reg .b64 a; mov.b64 {l, h}, $1; lop3.b32 l, $2, $3, l, 0xEA; mov.b64 a, {l, h};"
            " ld.global.nc.b32 $0, [a]; }",
            "=r,l,r,r", [table.to(tl.int64), offset, _word(MASK)], tl.int32, True, 1,
        )  # fmt: skip
        words = (word,)
    elif PTX:
        first, second = tl.inline_asm_elementwise(
            "{ .reg .b32 l, h; .reg .b64 a; mov.b64 {l, h}, $2; lop3.b32 l, $3, $4, l, 0xEA; mov.b64 a, {l, h};"
            " ld.global.nc.v2.b32 {$0, $1}, [a]; }",
            "=r,=r,l,r,r", [table.to(tl.int64), offset, _word(MASK)], (tl.int32, tl.int32), True, 1,
        )  # fmt: skip
        words = (first, second)
    elif WORDS == 1:
        words = (tl.load((table + (offset & MASK)).to(tl.pointer_type(tl.int32))),)
    else:
        both = tl.load((table + (offset & MASK)).to(tl.pointer_type(tl.int64)))
        words = (both.to(tl.int32), (both >> 32).to(tl.int32))
    return words


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four low nibbles picks one of eight bytes; with bit 3 set, that byte's sign.

    PTX only. Its one caller, `unpack.iq4_levels`, gathers from a table elsewhere.
    """
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """With OVERLAP a kernel starts early, and may read only constants until this has waited for the one before it.

    The next kernel may start only then. Any sooner, its programs would crowd onto the few cores that have room.
    """
    if OVERLAP:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def load_constants(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Load weights, with zeros where not `live`. No kernel writes them, so this may come before `await_inputs`."""
    return tl.load(pointers, live, other=0.0)


@triton.jit
def drain_matmuls(DRAINS: tl.constexpr) -> None:
    """With DRAINS, wait for all the matmuls that Hopper's matrix unit has in flight for these warps."""
    if DRAINS:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Have the L2 cache fetch about `size` bytes. A hint, on the same cards as `await_inputs`."""
    if OVERLAP:
        whole = tl.maximum(tl.full((), -16, tl.int32) & size, 16)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r", [start.to(tl.int64) & -16, whole], tl.int32, False, 1,
        )  # fmt: skip
