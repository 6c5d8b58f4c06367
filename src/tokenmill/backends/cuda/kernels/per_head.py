"""A product in which each head has a matrix of its own. One tile serves every size of step."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.device import Device

_ROWS, _OUTPUTS = 64, 64


def multiply_heads(
    device: Device, weights: Tensor, num_passed: int, x: Tensor, after: Tensor | None
) -> Tensor:
    """As `Backend.per_head_linear`, for `weights` of `[head, out, in]`."""
    num_heads, width, depth = weights.shape
    num_after = 0 if after is None else after.shape[1]
    out = device.empty(len(x), num_heads * (num_passed + width) + num_after)
    has_tensor_cores = device.card.capability >= 80
    device.launch(
        _multiply_heads,
        (triton.cdiv(width, _OUTPUTS), triton.cdiv(len(x), _ROWS), num_heads),
        *(out, x, weights, after, len(x)),
        NUM_HEADS=num_heads,
        WIDTH=width,
        DEPTH=depth,
        NUM_PASSED=num_passed,
        NUM_AFTER=num_after,
        BLOCK_ROWS=_ROWS,
        BLOCK_OUTPUTS=_OUTPUTS,
        BLOCK_DEPTH=64 if has_tensor_cores else 16,
        num_warps=4 if has_tensor_cores else 8,
        num_stages=4 if has_tensor_cores else 1,
    )
    return out


@triton.jit
def _copy(
    target: tl.tensor,
    source: tl.tensor,
    live: tl.tensor,
    part: tl.tensor,
    num_parts: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for first in range(part * BLOCK, WIDTH, num_parts * BLOCK):
        columns = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (columns < WIDTH)
        tl.store(target + columns, tl.load(source + columns, wanted), wanted)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply_heads(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    after: tl.tensor,
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    NUM_PASSED: tl.constexpr,
    NUM_AFTER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    part, num_parts, head = tl.program_id(0), tl.num_programs(0), tl.program_id(2)
    rows = (tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    live, outputs = rows < num_rows, part * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    inputs = x + (rows * NUM_HEADS + head) * (NUM_PASSED + DEPTH)
    results = out + rows * (NUM_HEADS * (NUM_PASSED + WIDTH) + NUM_AFTER)
    results += head * (NUM_PASSED + WIDTH)
    weights += (head * WIDTH + outputs) * DEPTH
    total = tl.full([BLOCK_ROWS, BLOCK_OUTPUTS], 0.0, tl.float32)
    for done in range(0, DEPTH, BLOCK_DEPTH):
        columns = done + tl.arange(0, BLOCK_DEPTH)
        left = tl.load(
            inputs + NUM_PASSED + columns[None, :], live & (columns < DEPTH)[None, :], 0.0
        )
        right = tl.load(
            weights + columns[:, None], (outputs < WIDTH) & (columns < DEPTH)[:, None], 0.0
        )
        total = tl.dot(left, right, total)
    tl.store(results + NUM_PASSED + outputs, total, live & (outputs < WIDTH))
    _copy(results, inputs, live, part, num_parts, NUM_PASSED, BLOCK_OUTPUTS)
    if after is not None:  # noqa: SIM102
        if head == NUM_HEADS - 1:
            results += NUM_PASSED + WIDTH
            _copy(
                results, after + rows * NUM_AFTER, live, part, num_parts, NUM_AFTER, BLOCK_OUTPUTS
            )
