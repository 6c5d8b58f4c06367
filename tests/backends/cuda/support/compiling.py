"""Compiles, for a card that is not there, the very kernels that set-up would launch on it.

Run as `python -m tests.backends.cuda.support.compiling CAPABILITY...`. Prints JSON for each
kernel. Launches take Triton's own just-in-time path, so arguments are specialized as on a card.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.backends.cuda.support.cards import ATTENTION_8B, CARDS, MATRICES_8B
from tests.backends.cuda.support.simulated import SimulatedDevice
from tests.backends.cuda.support.slow import RUNS_SLOW
from tests.support.quantized import FORMATS, random_quantized
from tests.support.recurrent import random_spec
from tokenmill.backends.cuda import packed
from tokenmill.backends.cuda.backend import CudaBackend
from tokenmill.backends.cuda.card import sizes_for
from tokenmill.backends.cuda.device_weight import DeviceWeight
from tokenmill.backends.cuda.kernels.experts import grouped_matmul, route
from tokenmill.backends.cuda.linear import linear
from tokenmill.backends.cuda.packing import bucket_sizes
from tokenmill.backends.cuda.records import Groups
from tokenmill.backends.protocol import BackendOptions
from tokenmill.backends.recurrent_shape import shape_of
from tokenmill.backends.specs import (
    AttentionSpec,
    ClampedSwiglu,
    Expert,
    ExpertsSpec,
    LoraSpec,
    NormWeights,
    QkNormSpec,
    Rotary,
)
from tokenmill.backends.step import packed_batch
from tokenmill.weights.weight import Weight

_HIDDEN_SIZE, _VOCAB_SIZE, _CONTEXT_LENGTH = 4096, 151936, 2048
LATENT_PRODUCTS = ("attend_to_latents", "_multiply_heads")
_MIXERS = ("_attend", "_solve_chunks", "_recur_in_chunks", *LATENT_PRODUCTS)
PRODUCTS = ("_matmul", "_grouped_matmul", *_MIXERS)
PRODUCTS_ONLY = (80, 89)
"""Only the products differ much between cards, and the other four compile everything."""
PACKED_FORMATS = {75: "W4A16", 80: "IQ4_XS", 89: "AWQ", 90: "Q5_K", 100: "NVFP4", 120: "FP8-block"}
"""Between them, every kind of level and of factor. `--all-formats` tries each on each card."""
PAIRED_FORMATS = {"W4A16": 768, "FP8-block": 2048, "MXFP4": 2880}
"""With the depth of some real experts."""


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
        self.launched = set()
        self.wanted = None
        """The names of the only kernels to compile."""
        self.unwanted = ()

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.card.dtype)

    def matmul(self, *arguments):
        """Nothing is computed."""

    scaled_matmul = matmul

    def launch(self, kernel, grid, *arguments, **settings):
        if (
            kernel.__name__ not in (self.wanted or [kernel.__name__])
            or kernel.__name__ in self.unwanted
        ):
            return
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **settings)
        self.launched.add(compiled.hash)
        if compiled.hash not in self.kernels:
            assert self.runtime.recording is None, f"{compiled.name} was compiled in a capture"
            self.kernels[compiled.hash] = compiled, settings


def attention_specs(card):
    """Llama 3 8B's, Gemma 4's two, gpt-oss's, two odd ones, and Qwen 3.5 27B's.

    Attention is slow to compile. So one card takes them all, and the widest go to the cards
    whose shared memory they fill.
    """

    def rotary(pairs):
        return Rotary(*torch.zeros(2, _CONTEXT_LENGTH, pairs))

    norms = [NormWeights(torch.ones(256), 1e-6)] * 2
    turns = replace(rotary(128), axes=torch.zeros(128, dtype=torch.int32))
    specs = [
        replace(ATTENTION_8B, rotary=rotary(64)),
        AttentionSpec(16, 2, 512, 1.0, rotary(256), value_norm=NormWeights(torch.ones(512), 1e-6)),
        AttentionSpec(16, 8, 256, 0.1, turns, 1024, 50.0, *norms, is_bidirectional=True),
        AttentionSpec(64, 8, 64, 0.1, window=128, kv_cache_dtype=torch.int8, sinks=torch.ones(64)),
        AttentionSpec(28, 4, 80, 0.1, rotary(16), query_scales=torch.ones(_CONTEXT_LENGTH)),
        AttentionSpec(30, 15, 112, 0.1, rotary(56), 4096, 50.0, skips_first=True),
        AttentionSpec(24, 4, 256, 0.1, rotary(32)),
    ]
    return specs[: {90: 7, 75: 3, 89: 3, 80: 2}.get(card.capability, 1) if RUNS_SLOW else 1]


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


_RECURRENT = [("delta", 16, 32, 128, 128), ("mamba", 1, 128, 128, 64), ("short", 0, 1, 0, 2048, 3)]
"""Of Qwen 3.5, Granite 4 Small and LFM2."""


def _recurrent_layers(backend):
    layers = [backend.recurrent(random_spec(*each)) for each in _RECURRENT]
    empty = backend._device.empty
    return lambda x, step: [e(empty(len(x), shape_of(e.spec).width), step) for e in layers]


def _prepare_experts_states_and_adapters(device):
    """gpt-oss's experts, but narrow, recurrent layers, and GPTQ's shuffled columns."""
    backend, width = CudaBackend(device, BackendOptions(batch_invariant=True)), 2880
    table = backend.embedding(random_quantized("Q6_K", 16, width))
    embed = backend.lora_embedding(table, LoraSpec((width,), 8, 128))
    narrow, bias = random_quantized("MXFP4", 64, width), torch.zeros(64)
    expert = Expert(narrow, narrow, random_quantized("MXFP4", width, 64), bias, bias)
    routing = ExpertsSpec(torch.zeros(32, width), 4, ClampedSwiglu(1.702, 7.0), torch.zeros(32))
    experts = backend.experts(routing, [expert] * 32)
    experts = backend.lora_experts(
        experts, LoraSpec((32,), 8, 128), LoraSpec((64, 64, width), 8, 32)
    )
    # Nemotron's router in float32, with DeepSeek's groups.
    grouped = ExpertsSpec(device.empty(512, 0), 22, "relu2", scoring="sigmoid", num_groups=8)
    grouped = replace(grouped, selection_bias=device.upload(torch.zeros(512)), top_groups=4)
    recurrent = _recurrent_layers(backend)
    shuffled = backend.linear(random_quantized("GPTQ-desc_act", 96, width))
    adapted = backend.lora(shuffled, LoraSpec((64, 16, 16), 8, 128))
    kept = backend.hidden_states(width)
    across_heads = backend.qk_norm(
        QkNormSpec(torch.ones(7168), 1e-6, 6144, (0.1, 0.1)), lambda x: x
    )
    # The products of these small matrices would only repeat builds.
    device.unwanted = ("_matmul", "_add_splits")

    def forward(step):
        x = embed(step)
        kept.keep(x, step), kept.previous(step), across_heads(device.empty(len(x), 8192))
        backend.gate(backend.add(x, experts(x, x, step)), x, "sigmoid")
        route(device, grouped, device.empty(len(x), 1024, dtype=torch.float32), step.tags)
        recurrent(x, step), adapted(x, step)
        return device.empty(len(step.logit_rows), _VOCAB_SIZE, dtype=torch.float32)

    backend.compile(forward, 1, _CONTEXT_LENGTH)
    backend.close()
    device.unwanted = ()


def _prepare_mixer(device, make, width, **options):
    backend = CudaBackend(device, BackendOptions(**options))
    layer, wanted = make(backend), device.wanted

    def forward(step):
        layer(device.empty(len(step.rows), width), step)
        return device.empty(len(step.logit_rows), _VOCAB_SIZE, dtype=torch.float32)

    device.wanted = wanted or (*_MIXERS, "_cache_latent")
    backend.compile(forward, 1, _CONTEXT_LENGTH)
    backend.close()
    device.wanted = wanted


def _prepare_latents(device):
    """DeepSeek V3's heads on one rank of eight, and GLM-4.7-Flash's."""
    norm, rotary = NormWeights(torch.ones(512), 1e-6), Rotary(*torch.zeros(2, _CONTEXT_LENGTH, 32))

    def make(backend, count):
        absorb = backend.per_head_linear([Weight(torch.zeros(512, 128))] * count, 64, 576)
        spec = AttentionSpec(count, 1, 576, 0.1, rotary, value_norm=norm, latent_dim=512)
        attend = backend.attention(spec)
        return lambda x, step: attend(absorb(x, device.empty(len(x), 576)), step)

    for count in (16, 20)[: 1 + RUNS_SLOW]:
        _prepare_mixer(device, partial(make, count=count), count * 192)


def _untouched(device, kind, width, depth):
    """Its tensors take no memory."""
    if kind in ("float", "int8"):
        values = device.empty(width, depth, dtype=torch.int8 if kind == "int8" else None)
        scales = device.empty(width, dtype=torch.float32) if kind == "int8" else None
        return DeviceWeight(values, width, depth, scales)
    _, layout, _ = packed.lay_out(random_quantized(kind, 1, depth))
    values = device.empty(width, layout.row_bytes, dtype=torch.uint8)
    return DeviceWeight(values, width, depth, layout=layout, takes_fp8=layout.levels == "fp8")


def _multiply(device, weight, rows, batch_invariant):
    for num_rows in rows:
        out, x = device.empty(num_rows, weight.width), device.empty(num_rows, weight.depth)
        linear(device, out, x, weight, None, batch_invariant)


def _prepare_an_encoder(device):
    """Qwen3-Embedding's attention, with MPNet's bias, and BERT's activation."""
    backend, norm = CudaBackend(device, BackendOptions()), NormWeights(torch.ones(128), 1e-6)
    rotary, bias = Rotary(*torch.zeros(2, 8, 64)), torch.zeros(16, 17)
    spec = AttentionSpec(16, 8, 128, 0.1, rotary, None, None, norm, norm, distance_bias=bias)
    attend = backend.packed_attention(spec)
    gelu = backend.linear(Weight(torch.zeros(16, 2048)), activation="gelu")
    encode = backend.compile_encoder(lambda step: gelu(attend(device.empty(8, 4096), step)), 8)
    rows = [np.arange(8, dtype=np.int32)]
    encode(packed_batch(rows, rows, rows), lambda: None)


def _multiply_8b(device, kind, matrices):
    """Batch-invariant, for every size of step."""
    rows = dict(bucket_sizes(sizes_for(device.card).limits))
    for shape in matrices:
        _multiply(device, _untouched(device, kind, *shape), rows, batch_invariant=True)


def _multiply_quickly(device):
    """One row in a linear layer and in experts, for each format that has a budget. Then prompts."""
    counts, members = (device.empty(32, *more, dtype=torch.int32) for more in [(), (1,)])
    for kind, depth in PAIRED_FORMATS.items() if device.card.capability >= 80 else ():
        _multiply(
            device, _untouched(device, kind, 4096, 4096), [1, 16, 32][: 1 + 2 * RUNS_SLOW], False
        )
        out, x, experts = device.empty(4, 4096), device.empty(1, depth), Groups(counts, members, 4)
        grouped_matmul(device, out, x, 4, _untouched(device, kind, 4096, depth), experts, False)
    for kind in ("W4A16", "FP8-block"):
        _multiply(device, _untouched(device, kind, 4096, 4096), [2048, 64][: 1 + RUNS_SLOW], False)


def _disassembled(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def _loop_of(compiled):
    """The machine instructions of the longest loop."""
    lines = re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(.*);", _disassembled(compiled, "-sass")
    )
    places = [place for place, *_ in lines]
    jumps = (
        (places.index(f"{int(rest.split()[-1], 16):04x}"), end)
        for end, (_, name, rest) in enumerate(lines)
        if name == "BRA"
    )
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [name for _, name, _ in lines[start : end + 1]]


def _facts(compiled, settings):
    ptx, ttgir = compiled.asm["ptx"], compiled.asm["ttgir"]
    usage = _disassembled(compiled, "-res-usage")
    return {
        "name": compiled.name,
        "settings": {
            k: v if isinstance(v, int | float) else v and str(v) for k, v in settings.items()
        },
        "types": list(compiled.src.signature.values()),
        "shared_bytes": compiled.metadata.shared,
        "threads": 32 * compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "loop": Counter(_loop_of(compiled) if settings.get("METHOD") == "pairs" else ()),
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
        "flushes_products": "mul.rn.ftz" in ptx or "mul.ftz" in ptx,
        # Only a product or sum that names its rounding is safe from being fused.
        "may_fuse_products": bool(re.search(r"\b(?:mul|add|sub)(?:\.ftz)?\.f32", ptx)),
    }


def compile_for(card, formats):
    triton.runtime.driver.set_active(driver_for(card))
    device = CompilingDevice(card)
    if card.capability in PRODUCTS_ONLY:
        device.wanted = PRODUCTS
    for spec in attention_specs(card):
        _prepare_every_layer(device, spec)
    _prepare_mixer(device, _recurrent_layers, 1)
    _prepare_latents(device)
    _multiply_quickly(device)
    invariant = device.launched = set()
    for spec in attention_specs(card):
        width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
        make = partial(CudaBackend.attention, spec=spec)
        _prepare_mixer(device, make, width, batch_invariant=True)
    if card.capability not in PRODUCTS_ONLY:
        _prepare_experts_states_and_adapters(device)
        _prepare_an_encoder(device)
    _multiply_8b(device, "float", MATRICES_8B[1 : 3 if RUNS_SLOW else 2])
    for kind in formats:
        _multiply_8b(device, kind, MATRICES_8B[1:2])
    if card.capability == 90 and RUNS_SLOW:  # The others have had int8 in the output layer.
        _multiply_8b(device, "int8", MATRICES_8B[1:3])
    return [
        _facts(*build) | {"batch_invariant": key in invariant}
        for key, build in device.kernels.items()
    ]


if __name__ == "__main__":
    for capability in map(int, filter(str.isdigit, sys.argv[1:])):
        kinds = FORMATS if "--all-formats" in sys.argv else [PACKED_FORMATS[capability]]
        for facts in compile_for(CARDS[capability], kinds):
            print(json.dumps({"capability": capability, **facts}))
