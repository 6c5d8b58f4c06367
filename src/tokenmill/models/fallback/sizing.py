"""What set-up will keep of a model, told before there are any weights."""

import re
from collections import Counter
from contextlib import closing
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from tokenmill.backends.machine import compute_dtype
from tokenmill.models.fallback.loader import backend_for, read_shapes
from tokenmill.models.fallback.matrices import (
    Formats,
    Matrix,
    choose_formats,
    count_formats,
    weight_bytes,
)
from tokenmill.models.fallback.plan import Plan
from tokenmill.models.options import ModelOptions
from tokenmill.weights.formats.packings import Fp8
from tokenmill.weights.formats.schemes.scheme import Scheme
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.weight import WeightFormat


class Sizes(NamedTuple):
    formats: Counter[WeightFormat]
    weight_bytes: int
    bytes_per_token: int
    free_bytes: int


def size_up(
    plan: Plan, source: Checkpoint | Scheme | None, stored: Any, options: ModelOptions
) -> Sizes:
    """`source` is a GGUF file's header, or else the config's word for what is quantized."""
    device = options.backend.device
    dtype = compute_dtype(stored or torch.bfloat16, device)
    if isinstance(source, Checkpoint):
        module, formats = read_shapes(plan, source, options, has_weights=False)
    else:
        module = plan.empty_module(dtype)
        formats = _stated_formats(module, source, options)
    with closing(backend_for(formats, options)) as backend:
        on_kernels = backend.name == "cpu" and not plan.why_single
        per_token = plan.cached_per_token(on_kernels) * (2 if on_kernels else dtype.itemsize)
        needed = weight_bytes(module, formats, backend)
        return Sizes(count_formats(formats), needed, per_token, backend.free_bytes())


def _stated_formats(module: Any, scheme: Scheme | None, options: ModelOptions) -> Formats:
    renamings = [each.reverse_transform() for each in get_model_conversion_mapping(module)][::-1]
    head = module.get_output_embeddings()
    table = module.get_input_embeddings().weight

    def stored_as(matrix: Matrix) -> QuantizedFormat | None:
        is_head = matrix.weight is getattr(head, "weight", None) and matrix.weight is not table
        if scheme is None or not (is_head or matrix.role in ("linear", "stack")):
            return None
        # A config names modules as the files do, or as its tool's transformers did.
        in_files = matrix.name
        for each in renamings:
            in_files = each.rename_source_key(in_files)[0]
        names = [re.sub(r"\\|\.weight$", "", e).replace("*", "0") for e in (in_files, matrix.name)]
        names = [*filter(scheme.packing, names)]
        packing = scheme.packing(names[0]) if names and not any(map(scheme.skips, names)) else None
        scale_type = torch.float32 if isinstance(packing, Fp8) else torch.float16
        return packing.format(scale_type) if packing else None

    return choose_formats(module, stored_as, options.quantize, options.backend.device)
