# mypy: disable-error-code="no-untyped-def"
"""Turns a tile of packed rows into floats, inside the kernels that read weights.

Each weight is computed in float32, as its format defines it, and rounded once. Codes become floats
by their bits, because a card converts integers at a fraction of the rate at which it reads them.
"""

import triton
import triton.language as tl

_CELL = tl.constexpr(8)
"""The columns whose bits in a plane are read as one integer, which stays in one thread."""


@triton.jit
def dequantize(
    rows: tl.tensor,
    first_column: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`[len(rows), BLOCK_DEPTH]`, from a pointer to each row. Columns past the end are zeros.

    `first_column` is a multiple of `BLOCK_DEPTH`.
    """
    GROUP: tl.constexpr = min(LAYOUT.group, BLOCK_DEPTH)
    HAS_TAIL: tl.constexpr = LAYOUT.depth // BLOCK_DEPTH * BLOCK_DEPTH < LAYOUT.depth
    # Tensors are `[row, group, cell]`, so that a group's factors are read and multiplied once.
    rows = rows[:, None, None]
    groups = tl.arange(0, BLOCK_DEPTH // GROUP)[None, :, None]
    cells = groups * (GROUP // _CELL) + tl.arange(0, GROUP // _CELL)[None, None, :]
    cells += tl.multiple_of(first_column // _CELL, BLOCK_DEPTH // _CELL)

    low = _load_plane(rows, cells, LAYOUT, HAS_TAIL, 0)
    high = low
    if len(LAYOUT.planes) > 1:
        high = _load_plane(rows, cells, LAYOUT, HAS_TAIL, 1)
    NUM_SCALES: tl.constexpr = len(LAYOUT.scales)
    scale = load_factor(rows, first_column, groups, LAYOUT, HAS_TAIL, GROUP, 0)
    if NUM_SCALES > 1:
        scale *= load_factor(rows, first_column, groups, LAYOUT, HAS_TAIL, GROUP, 1)
    least = scale
    if len(LAYOUT.mins) > 0:
        least = load_factor(rows, first_column, groups, LAYOUT, HAS_TAIL, GROUP, NUM_SCALES)
        if LAYOUT.has_zero_point:
            least *= scale
        if len(LAYOUT.mins) > 1:
            LAST: tl.constexpr = NUM_SCALES + 1
            least *= load_factor(rows, first_column, groups, LAYOUT, HAS_TAIL, GROUP, LAST)
        least = -least
    weights = _columns(low, high, scale, least, LAYOUT, DTYPE, 0, 1)
    return tl.reshape(weights, [rows.shape[0], BLOCK_DEPTH])


@triton.jit
def _load_plane(
    rows: tl.tensor,
    cells: tl.tensor,
    LAYOUT: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    NTH: tl.constexpr,
) -> tl.tensor:
    PLANE: tl.constexpr = LAYOUT.planes[NTH]
    places = rows + PLANE.at
    if PLANE.bits == 8:
        places = places.to(tl.pointer_type(tl.int64))
    elif PLANE.bits == 4:
        places = places.to(tl.pointer_type(tl.int32))
    elif PLANE.bits == 2:
        places = places.to(tl.pointer_type(tl.int16))
    if HAS_TAIL:
        words = tl.load(places + cells, cells < LAYOUT.depth // _CELL, 0)
    else:
        words = tl.load(places + cells)
    return words


@triton.jit
def load_factor(
    rows: tl.tensor,
    first_column: tl.tensor,
    groups: tl.tensor,
    LAYOUT: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    GROUP: tl.constexpr,
    NTH: tl.constexpr,
) -> tl.tensor:
    """A scale or min in float32, for each group of the tile, or for all if they share it."""
    FACTOR: tl.constexpr = LAYOUT.factors[NTH]
    COUNT: tl.constexpr = (LAYOUT.depth + FACTOR.group - 1) // FACTOR.group
    NUM_GROUPS: tl.constexpr = groups.shape[1]
    nths = first_column // FACTOR.group
    if FACTOR.group == GROUP:
        nths = tl.multiple_of(nths, NUM_GROUPS) + groups
    elif FACTOR.group < NUM_GROUPS * GROUP:
        nths += groups // (FACTOR.group // GROUP)
    places = rows + FACTOR.at
    if FACTOR.dtype == "float32":
        places = places.to(tl.pointer_type(tl.float32))
    elif FACTOR.dtype == "float16":
        places = places.to(tl.pointer_type(tl.float16))
    elif FACTOR.dtype == "bfloat16":
        # As its bits, since the oldest cards lack the type.
        places = places.to(tl.pointer_type(tl.int16))
    elif FACTOR.dtype == "int8":
        places = places.to(tl.pointer_type(tl.int8))
    values = tl.load(places + nths, nths < COUNT, 0) if HAS_TAIL else tl.load(places + nths)
    if FACTOR.dtype == "bfloat16":
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "float8_e8m0fnu":
        values = (values.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FACTOR.dtype == "float8_e4m3fn":
        values = _small_float(values.to(tl.int32) << 24, 4, 3)
    return values.to(tl.float32)


@triton.jit
def _small_float(top: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Reads an FP8 or FP4 number from the top bits of an int32. Moved to their places in a float32,
    they only have the wrong bias. Subnormal numbers stay so, and the card multiplies those exactly.
    """
    KEPT: tl.constexpr = (((1 << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA)) - (1 << 31)
    tiny = ((top >> (8 - EXPONENT)) & KEPT).to(tl.float32, bitcast=True)
    return tiny * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def _columns(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Every `STRIDE`th column of each cell. `tl.join` keeps its two sides in one thread."""
    if STRIDE < _CELL:
        weights = tl.join(
            _columns(low, high, scale, shift, LAYOUT, DTYPE, FIRST, 2 * STRIDE),
            _columns(low, high, scale, shift, LAYOUT, DTYPE, FIRST + STRIDE, 2 * STRIDE),
        )
    elif len(LAYOUT.mins) > 0:
        level = _level(low, high, LAYOUT, FIRST)
        weights = tl.fma(level, scale, shift).to(DTYPE)
    else:
        weights = (_level(low, high, LAYOUT, FIRST) * scale).to(DTYPE)
    return weights


@triton.jit
def _level(low: tl.tensor, high: tl.tensor, LAYOUT: tl.constexpr, NTH: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = LAYOUT.planes[0].bits
    AT: tl.constexpr = NTH * BITS % 16
    word = (low >> (NTH * BITS - AT)).to(tl.int32)
    if LAYOUT.levels == "fp8":
        level = _small_float(word << (24 - AT), 4, 3)
    elif LAYOUT.levels == "fp4":
        level = _small_float(word << (28 - AT), 2, 1)
    else:
        bits = word & (((1 << BITS) - 1) << AT)
        MORE: tl.constexpr = LAYOUT.code_bits - BITS
        if MORE > 0:
            bits |= ((high.to(tl.int32) >> (NTH * MORE)) & ((1 << MORE) - 1)) << (AT + BITS)
        if LAYOUT.levels == "integer":
            level = from_bits(bits, AT, LAYOUT.offset)
        elif LAYOUT.levels == "floats":
            level = _choose(bits >> AT, LAYOUT, 0, 1 << LAYOUT.code_bits)
        else:
            level = from_bits(_table_byte(bits >> AT, LAYOUT), LAYOUT.table[2], LAYOUT.offset)
    return level


@triton.jit
def _table_byte(code: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT.code_bits == 4:
        entries = tl.where(code & 8 == 0, LAYOUT.table[0], LAYOUT.table[1]).to(tl.int64)
    elif LAYOUT.code_bits == 3:
        entries = tl.full(code.shape, LAYOUT.table[0], tl.int64)
    else:
        entries = tl.full(code.shape, LAYOUT.table[0] & 0xFFFFFFFF, tl.uint32)
    return (entries >> ((code & 7) << 3).to(entries.dtype)).to(tl.int32) & 255


@triton.jit
def _choose(
    code: tl.tensor, LAYOUT: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """One of `COUNT` floats of the table, by a tree of selections, which reads no memory."""
    if COUNT == 1:
        level = tl.full(code.shape, LAYOUT.table[FIRST], tl.float32)
    else:
        HALF: tl.constexpr = COUNT // 2
        low, high = _choose(code, LAYOUT, FIRST, HALF), _choose(code, LAYOUT, FIRST + HALF, HALF)
        level = tl.where(code & HALF == 0, low, high)
    return level


@triton.jit
def from_bits(bits: tl.tensor, AT: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    """`(bits >> AT) - OFFSET`, as the mantissa of a float in which bit `AT` counts one."""
    return (bits | ((150 - AT) << 23)).to(tl.float32, bitcast=True) - (2.0 ** (23 - AT) + OFFSET)
