"""Compiles, for a card that is not there, the very kernels that set-up would launch on it.

Run as `python -m tests.backends.cuda.support.compiling CAPABILITY...`. Prints JSON for each
kernel. Launches take Triton's own just-in-time path, so arguments are specialized as on a card.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.backends.cuda.support.cards import CARDS
from tests.backends.cuda.support.simulated import SimulatedDevice
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.protocol import AttentionSpec, BackendOptions, NormWeights, Rotary
from tokenmill.weights.weight import Weight

_HIDDEN_SIZE, _VOCAB_SIZE, _CONTEXT_LENGTH = 4096, 1024, 2048


class CompilingDevice(SimulatedDevice):
    def __init__(self, card):
        super().__init__(card)
        self.kernels = {}
        triton.runtime.driver.set_active(
            SimpleNamespace(
                # Triton keeps compiled kernels, and their target, for each device number.
                get_current_device=lambda: card.capability,
                get_current_stream=lambda device: 0,
                get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
            )
        )

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.card.dtype)

    def matmul(self, x, weight, bias, dtype):
        return self.empty(len(x), len(weight), dtype=dtype)

    def launch(self, kernel, grid, *arguments, **settings):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **settings)
        if compiled.hash not in self.kernels:
            assert self.runtime.recording is None, f"{compiled.name} was compiled in a capture"
            self.kernels[compiled.hash] = compiled, settings


def attention_specs(card):
    """Llama 3 8B's, Gemma 2's with Gemma 3's norms, GPT-2's, and an odd one.

    Attention is slow to compile, so one card takes the odd one, and sm_75, with its single tile,
    only the widest two.
    """

    def rotary(pairs):
        return Rotary(*torch.zeros(2, _CONTEXT_LENGTH, pairs))

    norm = NormWeights(torch.ones(256), 1e-6)
    return [
        AttentionSpec(32, 8, 128, 0.1, rotary(64)),
        AttentionSpec(16, 8, 256, 0.1, rotary(128), 1024, 50.0, norm, norm),
        AttentionSpec(12, 12, 64, 0.1),
        AttentionSpec(28, 4, 80, 0.1, rotary(16)),
    ][: {75: 2, 90: 4}.get(card.capability, 3)]


def _prepare_every_layer(backend, weight_format, specs):
    def weight(outputs):
        return Weight(torch.zeros(outputs, _HIDDEN_SIZE), weight_format)

    ones = torch.ones(_HIDDEN_SIZE)
    head = backend.head(weight(_VOCAB_SIZE), soft_cap=30.0)
    embed = backend.embedding(head, positions=weight(_CONTEXT_LENGTH).values)
    rms, centered = (backend.norm(NormWeights(ones, 1e-5, *more)) for more in [(), (ones, True)])
    gated = backend.gated_linear(weight(256), weight(256), "silu")
    plain = backend.linear(weight(256), activation="gelu_tanh")
    attentions = [(backend.attention(spec), spec) for spec in specs]

    def forward(step):
        x, residual = centered(*rms(embed(step), None))
        x, _ = rms(x, residual)
        gated(x), plain(x)
        for attend, spec in attentions:
            width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
            attend(torch.empty(len(x), width, dtype=x.dtype), step)
        return head(backend.logit_rows(x, step))

    backend.compile(forward, 1, _CONTEXT_LENGTH)
    backend.close()


def _facts(compiled, settings):
    ptx = compiled.asm["ptx"]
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
        "tensor_core": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\S+", ptx))),
        "has_wide_loads": bool(re.search(r"ld\.global\S*\.v4\.|cp\.async\.cg", ptx)),
        "loads_asynchronously": "cp.async.cg" in ptx,
        "loads_during_arithmetic": bool(re.search(r"cp\.async\.wait_group\s+[1-9]", ptx)),
        "fuses_products": bool(re.search(r"\bfma\.rn\.f32", ptx)),
    }


def compile_for(card):
    device = CompilingDevice(card)
    for options, weight_format, specs in [
        (BackendOptions(batch_invariant=True), "float", attention_specs(card)),
        (BackendOptions(), "int8", []),
    ]:
        _prepare_every_layer(CudaBackend(device, options), weight_format, specs)
    return [_facts(*each) for each in device.kernels.values()]


if __name__ == "__main__":
    for capability in map(int, sys.argv[1:]):
        for facts in compile_for(CARDS[capability]):
            print(json.dumps({"capability": capability, **facts}))
