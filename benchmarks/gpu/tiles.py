"""Times our matmul in each of many tiles, beside cuBLAS and torch's own quantized products."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import astuple
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from triton import OutOfResources
from triton.testing import do_bench

from benchmarks.gpu.contenders import as_stored, open_device
from benchmarks.gpu.figures import Record
from benchmarks.gpu.plan import W4A16_GROUP, Job, Plan
from benchmarks.gpu.weights import random_weight
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.matmul import Tile, matmul
from tokenmill.backends.cuda.precompile import DryDevice, building
from tokenmill.backends.machine import available_threads
from tokenmill.weights.weight import Weight

_TOLERANCE = 0.02
"""Of the result's length. Rounding to 16 bits costs about 0.003."""


def tiles_for(num_rows: int) -> list[Tile]:
    if num_rows <= 16:
        return [
            Tile(16, n, k, 4, stages) for n, k, stages in product((64, 128), (128, 256), (3, 5))
        ]
    if num_rows <= 64:
        return [Tile(64, n, k, 4, stages) for n, k, stages in product((64, 128), (64, 128), (3, 4))]
    sides = (64, 128), (128, 128), (128, 256), (256, 128)
    return [
        Tile(m, n, 64, 4 if m == 64 else 8, stages) for (m, n), stages in product(sides, (3, 4))
    ]


def seconds_of(work: Callable[[], object], device: Device) -> float:
    if device.where.type == "cuda":
        return do_bench(work, warmup=5, rep=25, return_mode="median") / 1e3
    start = time.perf_counter()
    work()
    device.record_event()()
    return time.perf_counter() - start


def sweep(job: Job, plan: Plan, where: torch.device) -> Iterator[Record]:
    device, shape, on_card = open_device(where), job.shape, where.type == "cuda"
    hidden, mlp = shape.hidden_size, shape.mlp_size
    # The interpreter gets one matrix and one tile.
    sizes = [(hidden, hidden), (2 * mlp, hidden), (hidden, mlp)][: None if on_card else 1]
    for size in sizes:
        with device.active():
            values = random_weight("matrix", size, where)
            weight = Weight(values) if job.contender == "bf16" else as_stored(values, job.contender)
            stored = DeviceWeight.like(device, weight, size[0])
            stored.load(device, 0, weight)
            for num_rows in plan.matmul_rows:
                x = random_weight("rows", (num_rows, size[1]), where) * size[1] ** 0.5
                tiles = [None, *tiles_for(num_rows)[: None if on_card else 1]]
                about = {"matrix": f"{size[1]} to {size[0]}", "rows": num_rows}
                for record in _time_tiles(device, x, stored, tiles):
                    yield about | record
                for name, prepare in _RIVALS[job.contender].items():
                    try:
                        # Without a card, torch can still check the arguments.
                        with (
                            nullcontext() if on_card else FakeTensorMode(allow_non_fake_inputs=True)
                        ):
                            result = {"seconds": seconds_of(prepare(x, values), device)}
                    except (RuntimeError, ValueError) as error:
                        result = {"unfit": str(error).partition("\n")[0]}
                    yield about | {"rival": name} | result


def _time_tiles(
    device: Device, x: Tensor, weight: DeviceWeight, tiles: list[Tile | None]
) -> Iterator[Record]:
    """No tile stands for the one that the back end chooses."""
    out, expected = device.empty(len(x), weight.width), weight.multiply_in_float32(x.float())
    if device.where.type == "cuda":
        with building(available_threads()):
            for tile in tiles:
                matmul(DryDevice(device.card), out, x, weight, None, False, tile)
    for tile in tiles:
        about = {"tile": "x".join(map(str, astuple(tile))) if tile else "chosen"}
        out.fill_(torch.nan)
        try:
            seconds = seconds_of(partial(matmul, device, out, x, weight, None, False, tile), device)
        except OutOfResources as error:
            yield about | {"unfit": str(error)}
            continue
        error = float((out - expected).norm() / expected.norm())
        wrong = {"error": f"{about['tile']} is off by {error:.3f}"}
        yield about | ({"seconds": seconds} if error <= _TOLERANCE else wrong)


def _cublas(x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    return partial(functional.linear, x, weight)


def _fp8(x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    """Its activations are in FP8 too, and rounding them is not timed."""
    left, right = x.to(torch.float8_e4m3fn), (weight * 64).to(torch.float8_e4m3fn)
    one = torch.ones((), device=x.device)
    return partial(torch._scaled_mm, left, right.T, one, one, out_dtype=x.dtype)


def _int4(x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    width, depth = weight.shape
    pairs = torch.randint(256, (width, depth // 2), dtype=torch.uint8, device=x.device)
    group = min(W4A16_GROUP, depth)
    codes = torch._convert_weight_to_int4pack(pairs, min(8, depth // 16))
    factors = x.new_ones(depth // group, width, 2)
    return partial(torch._weight_int4pack_mm, x, codes, group, factors)


_RIVALS = {
    "bf16": {"cuBLAS": _cublas},
    "W4A16": {"cuBLAS": _cublas, "_weight_int4pack_mm": _int4},
    "FP8": {"cuBLAS": _cublas, "_scaled_mm": _fp8},
}
