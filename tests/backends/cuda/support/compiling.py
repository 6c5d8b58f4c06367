"""Compiles, for a card that is not there, the very kernels that set-up would launch on it.

Run as `python -m tests.backends.cuda.support.compiling CAPABILITY...`. Prints JSON for each
kernel. Launches take Triton's own just-in-time path, so arguments are specialized as on a card.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.backends.cuda.support.cards import ATTENTION_8B, CARDS, MATRICES_8B
from tests.backends.cuda.support.simulated import SimulatedDevice
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.kernels.matmul import matmul
from tokenmill.backends.cuda.packing import bucket_sizes
from tokenmill.backends.protocol import AttentionSpec, BackendOptions, NormWeights, Rotary
from tokenmill.weights.weight import Weight

_HIDDEN_SIZE, _VOCAB_SIZE, _CONTEXT_LENGTH = 4096, 151936, 2048
PRODUCTS_ONLY = (80, 89)
"""Only the products differ much between cards, and the other four compile everything."""


def driver_for(card, number=None):
    """Triton keeps compiled kernels, and their target, for each device `number`."""
    return SimpleNamespace(
        get_current_device=lambda: number or card.capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
    )


class CompilingDevice(SimulatedDevice):
    def __init__(self, card):
        super().__init__(card)
        self.kernels = {}
        self.wanted = None
        """The names of the only kernels to compile."""

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.card.dtype)

    def matmul(self, x, weight, bias, dtype):
        return self.empty(len(x), len(weight), dtype=dtype)

    def launch(self, kernel, grid, *arguments, **settings):
        if self.wanted and kernel.__name__ not in self.wanted:
            return
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **settings)
        if compiled.hash not in self.kernels:
            assert self.runtime.recording is None, f"{compiled.name} was compiled in a capture"
            self.kernels[compiled.hash] = compiled, settings


def attention_specs(card):
    """Llama 3 8B's, Gemma 2's with Gemma 3's norms, GPT-2's, and an odd one.

    Attention is slow to compile. So one card takes them all, and the widest goes to the cards
    with least shared memory.
    """

    def rotary(pairs):
        return Rotary(*torch.zeros(2, _CONTEXT_LENGTH, pairs))

    norm = NormWeights(torch.ones(256), 1e-6)
    return [
        replace(ATTENTION_8B, rotary=rotary(64)),
        AttentionSpec(16, 8, 256, 0.1, rotary(128), 1024, 50.0, norm, norm),
        AttentionSpec(12, 12, 64, 0.1),
        AttentionSpec(28, 4, 80, 0.1, rotary(16)),
    ][: {90: 4, 75: 2, 89: 2}.get(card.capability, 1)]


def _prepare_every_layer(device, spec):
    def weight(outputs, weight_format="float"):
        return Weight(torch.zeros(outputs, _HIDDEN_SIZE), weight_format)

    backend, ones = CudaBackend(device, BackendOptions()), torch.ones(_HIDDEN_SIZE)
    head = backend.head(weight(1024, "int8"), soft_cap=30.0)
    embed = backend.embedding(head, positions=weight(_CONTEXT_LENGTH).values)
    rms, centered = (backend.norm(NormWeights(ones, 1e-5, *more)) for more in [(), (ones, True)])
    gated = backend.gated_linear(weight(256), weight(256), "silu")
    plain = backend.linear(weight(256), activation="gelu_tanh")
    attend = backend.attention(spec)

    def forward(step):
        x, residual = centered(*rms(embed(step), None))
        x, _ = rms(x, residual)
        gated(x), plain(x)
        attend(device.empty(len(x), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim), step)
        # The sampler's builds depend on the vocabulary, and a real table would be slow to load.
        logits = head(backend.logit_rows(x, step))
        return device.empty(len(logits), _VOCAB_SIZE, dtype=logits.dtype)

    backend.compile(forward, 1, _CONTEXT_LENGTH)
    backend.close()


def _multiply_8b(device, is_int8):
    """Batch-invariant, for every size of step. The tensors are never touched, so take no memory."""
    for width, depth in MATRICES_8B[1:3]:
        weight = device.empty(width, depth, dtype=torch.int8 if is_int8 else None)
        scales = device.empty(width, dtype=torch.float32) if is_int8 else None
        for num_rows in dict(bucket_sizes(sizes_for(device.card).limits)):
            x = device.empty(num_rows, depth)
            matmul(device, x, weight, scales, None, None, x.dtype, batch_invariant=True)


def _facts(compiled, settings):
    ptx, ttgir = compiled.asm["ptx"], compiled.asm["ttgir"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {
        "name": compiled.name,
        "settings": settings,
        "types": list(compiled.src.signature.values()),
        "shared_bytes": compiled.metadata.shared,
        "threads": 32 * compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_core": sorted(
            set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S+", ptx))
        ),
        # Which of a tile's products one instruction takes.
        "operand_layouts": sorted(set(re.findall(r"kWidth = \d+", ttgir))),
        "has_left_in_registers": bool(re.search(r"wgmma\.mma_async\S+ {[^}]*}, {", ptx)),
        "leaves_products_in_flight": bool(re.search(r"wgmma\.wait_group\S*\s+[1-9]", ptx)),
        "selects_sums": bool(re.search(r"arith\.select .*xf32, #mma", ttgir)),
        "branches_on_scores": bool(re.search(r"scf\.if .*xf32, #mma", ttgir)),
        "float_reductions": sorted(
            set(re.findall(r'"tt\.reduce".*\n.*f32.*\n.*= arith\.(\w+)', ttgir))
        ),
        "exponentials": sorted(set(re.findall(r"\b(?:ex2|lg2|tanh)\.\S+", ptx))),
        "has_wide_loads": bool(re.search(r"ld\.global\S*\.v4\.|cp\.async\.cg", ptx)),
        "loads_asynchronously": "cp.async.cg" in ptx,
        "loads_during_arithmetic": bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)),
        # Only a product or sum that names its rounding is safe from being fused.
        "may_fuse_products": bool(re.search(r"\b(?:mul|add|sub)(?:\.ftz)?\.f32", ptx)),
    }


def compile_for(card):
    triton.runtime.driver.set_active(driver_for(card))
    device = CompilingDevice(card)
    if card.capability in PRODUCTS_ONLY:
        device.wanted = ("_attend", "_matmul")
    for spec in attention_specs(card):
        _prepare_every_layer(device, spec)
    _multiply_8b(device, is_int8=False)
    if card.capability == 90:  # The others have had int8 in the output layer.
        _multiply_8b(device, is_int8=True)
    return [_facts(*each) for each in device.kernels.values()]


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        for facts in compile_for(CARDS[capability]):
            print(json.dumps({"capability": capability, **facts}))
