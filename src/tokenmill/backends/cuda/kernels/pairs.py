"""Widens 4-bit and FP8 codes to bfloat16 two at a time, for steps whose pace they would set.

Triton's own arithmetic takes a weight at a time, so this is PTX. Unlike `dequantize`, it rounds a
scale to bfloat16 before it multiplies.
"""

import triton
import triton.language as tl

from tokenmill.backends.cuda.packed import WHOLE_ROW, RowLayout

HEADROOM = tl.constexpr(64)
"""Small floats are widened 2**64 times too small. Else one multiplier could not hold both their
scale and the difference between their exponent's bias and that of bfloat16."""


def has_pairs(layout: RowLayout, block_depth: int) -> bool:
    """Triton keeps widened weights in registers only if it can fetch all else ahead, and it
    fetches no less than four bytes."""
    is_known = (layout.levels, layout.code_bits) in (("integer", 4), ("fp4", 4), ("fp8", 8))
    has_zero_point = layout.has_zero_point and layout.levels == "integer"
    return (
        is_known
        and [each.dtype for each in layout.factors[1:]] == ["uint8"] * has_zero_point
        and layout.scales[0].dtype in ("float32", "float16", "bfloat16", "float8_e8m0fnu")
        and all(
            each.group == WHOLE_ROW or max(1, block_depth // each.group) * each.bits >= 32
            for each in layout.factors
        )
        and all(each.group == layout.group for each in layout.factors)
    )


def _assembly(start: str, step: str, selectors: list[int]) -> tl.constexpr:
    """PTX that makes words of two weights from a word of codes `q`, a scale `s` and a zero `z`.

    `step` makes each word `w`. Its `prmt` takes a byte for each nibble of the selector, or spreads
    that byte's sign if the nibble has 8 set.
    """
    count = len(selectors)
    lines = [
        "{ .reg .b32 q, s, z, t, half, nil, w;",
        f"mov.b32 q, ${count}; mov.b32 s, {{${count + 1}, ${count + 1}}};",
        f"mov.b32 z, {{${count + 2}, ${count + 2}}};",
        f"mov.b32 half, 0x3F003F00; mov.b32 nil, 0x80008000; {start}",
        *(f"{step % each} fma.rn.bf16x2 ${n}, w, s, nil;" for n, each in enumerate(selectors)),
        "}",
    ]
    return tl.constexpr("\n".join(lines))


# The `lop3` is `w & 0x000F000F | 0x43804380`, which is twice 128 + code. With a factor of one in
# place of a half, the assembler for sm_80 would build that constant anew for most products.
_INTEGERS = _assembly(
    "shr.u32 t, q, 4;",
    "prmt.b32 w, q, t, %d; lop3.b32 w, w, 0x000F000F, 0x43804380, 0xEA; "
    "fma.rn.bf16x2 w, w, half, z;",
    [0x0400, 0x0501, 0x0602, 0x0703],
)
# Moved to their places in a bfloat16, a small float's bits only have the wrong bias. Subnormal
# numbers stay so, and the card multiplies those exactly.
_FP4 = _assembly(
    "shl.b32 t, q, 4;",
    "prmt.b32 w, t, q, %d; shl.b32 w, w, 2; and.b32 w, w, 0x81C081C0;",
    [0xC480, 0xD591, 0xE6A2, 0xF7B3],
)
_FP8 = _assembly(
    "", "prmt.b32 w, q, q, %d; shl.b32 w, w, 4; and.b32 w, w, 0x87F087F0;", [0x9180, 0xB3A2]
)


@triton.jit
def widen_pairs(
    rows: tl.tensor, first_column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    """As `dequantize`, but for `HEADROOM`."""
    NUM_GROUPS: tl.constexpr = max(1, BLOCK_DEPTH // LAYOUT.group)
    rows = rows[:, None]
    codes = _load(rows, first_column, LAYOUT, BLOCK_DEPTH, 0)
    codes = tl.reshape(codes, [rows.shape[0], NUM_GROUPS, codes.shape[1] // NUM_GROUPS])
    scale = _multipliers(rows, first_column, LAYOUT, BLOCK_DEPTH)
    # The bits of -(128 + offset).
    ZERO: tl.constexpr = 0xC300 + LAYOUT.offset
    zero = tl.full(codes.shape, ZERO, tl.uint16)
    if LAYOUT.has_zero_point:
        words = _load(rows, first_column, LAYOUT, BLOCK_DEPTH, 2)
        zero = _by_group(_bytes(words, 1, ZERO, NUM_GROUPS), NUM_GROUPS)
    inputs = [codes, scale.to(tl.uint16, bitcast=True), zero]
    if LAYOUT.levels == "fp8":
        a, b = tl.inline_asm_elementwise(
            _FP8, "=r,=r,r,h,h", inputs, (tl.uint32, tl.uint32), True, 1
        )
        pairs = tl.join(a, b)
    else:
        TEXT: tl.constexpr = _FP4 if LAYOUT.levels == "fp4" else _INTEGERS
        a, b, c, d = tl.inline_asm_elementwise(
            TEXT, "=r,=r,=r,=r,r,h,h", inputs, (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1
        )
        pairs = tl.join(tl.join(a, c), tl.join(b, d))
    weights = _halves(pairs, 2).to(tl.bfloat16, bitcast=True)
    return tl.reshape(weights, [rows.shape[0], BLOCK_DEPTH])


@triton.jit
def in_order_of_use(x: tl.tensor) -> tl.tensor:
    """Reorders the columns of an operand, so that a thread's share is eight neighbours, which it
    gives to the tensor core in turn. Then no register has to be moved."""
    split = tl.reshape(x, [x.shape[0], x.shape[1] // 32, 4, 2, 2, 2])
    return tl.reshape(tl.permute(split, [0, 1, 4, 2, 3, 5]), x.shape)


@triton.jit
def _load(
    rows: tl.tensor,
    first_column: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    NTH: tl.constexpr,
) -> tl.tensor:
    """What a tile needs of a section, as `[row, word]`. Past the last column there are zeros."""
    SECTION: tl.constexpr = LAYOUT.sections[NTH]
    COLUMNS: tl.constexpr = SECTION.group * 32 // SECTION.bits
    COUNT: tl.constexpr = max(1, BLOCK_DEPTH // COLUMNS)
    # No int32 holds the columns of a word of factors that are for the whole row.
    nths = (
        tl.multiple_of(first_column // min(COLUMNS, 1 << 30), COUNT) + tl.arange(0, COUNT)[None, :]
    )
    cells = (rows + SECTION.at).to(tl.pointer_type(tl.uint32)) + nths
    if LAYOUT.depth // BLOCK_DEPTH * BLOCK_DEPTH < LAYOUT.depth:
        words = tl.load(cells, nths < (LAYOUT.depth + COLUMNS - 1) // COLUMNS, 0)
    else:
        words = tl.load(cells)
    return words


@triton.jit
def _multipliers(
    rows: tl.tensor, first_column: tl.tensor, LAYOUT: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    NUM_GROUPS: tl.constexpr = max(1, BLOCK_DEPTH // LAYOUT.group)
    BIAS: tl.constexpr = 120 if LAYOUT.levels == "fp8" else 126
    EXPONENT: tl.constexpr = 0 if LAYOUT.levels == "integer" else BIAS - HEADROOM
    DTYPE: tl.constexpr = LAYOUT.scales[0].dtype
    words = _load(rows, first_column, LAYOUT, BLOCK_DEPTH, 1)
    if DTYPE == "float8_e8m0fnu":
        scales = _bytes(words, 128, 128 * EXPONENT, NUM_GROUPS).to(tl.bfloat16, bitcast=True)
    else:
        if DTYPE == "float32":
            scales = words.to(tl.float32, bitcast=True)
        else:
            HALF: tl.constexpr = tl.float16 if DTYPE == "float16" else tl.bfloat16
            scales = _halves(words, NUM_GROUPS).to(HALF, bitcast=True)
        if EXPONENT != 0:
            scales = scales.to(tl.float32) * 2.0**EXPONENT
        scales = scales.to(tl.float32).to(tl.bfloat16)
    return _by_group(scales, NUM_GROUPS)


@triton.jit
def _halves(words: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Both halves of each word along a new axis, unless only one value is wanted."""
    low = words.to(tl.uint16)
    return low if COUNT == 1 else tl.join(low, (words >> 16).to(tl.uint16))


@triton.jit
def _bytes(
    words: tl.tensor, FACTOR: tl.constexpr, TERM: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """As `_halves`, `byte * FACTOR + TERM` in 16 bits. Two bytes are worked on at once."""
    even = _halves((words & 0x00FF00FF) * FACTOR + TERM * 0x10001, COUNT)
    odd = _halves((words >> 8 & 0x00FF00FF) * FACTOR + TERM * 0x10001, COUNT)
    return even if COUNT == 1 else tl.join(even, odd)


@triton.jit
def _by_group(x: tl.tensor, NUM_GROUPS: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, [x.shape[0], NUM_GROUPS, 1])
