"""Which of a model's weights a back end keeps, in which format, and what they all take."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn

from tokenmill.backends.protocol import Backend
from tokenmill.models.fallback.experts import find_stacks
from tokenmill.models.loading.source import format_at_load
from tokenmill.weights.quantized import QuantizedFormat
from tokenmill.weights.weight import Quantization, WeightFormat

_ROUTER = re.compile(r"Router$|Gate$|Gating$")
_PRECISE = re.compile(r"rout|[._]gate\.|\.(?:dt_proj|x_proj|in_proj_(?:a|b|ba)|weights_proj)\.")
"""Routers and the gates of recurrent layers, which `QUANTIZE` leaves alone."""
_SMALL_TABLE = re.compile(r"pos|wpe|type|bias")


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    name: str
    weight: Tensor
    """As `[out, in]`, or `[count, out, in]`."""
    role: Literal["linear", "router", "table", "stack"]


Formats = dict[Matrix, WeightFormat]


def find_matrices(module: Any) -> list[Matrix]:
    """One for each parameter, however many layers share it. Tables come first."""
    found: dict[int, Matrix] = {}
    head = module.get_output_embeddings()

    def add(name: str, role: Any, view: Any = lambda each: each) -> None:
        weight = module.get_parameter(name)
        found.setdefault(id(weight), Matrix(name, view(weight), role))

    for path, layer in text_layers(module):
        name, weight = f"{path}.weight", layer._parameters.get("weight")
        if stacks := find_stacks(layer):
            for own, view in stacks.views.items():
                add(f"{path}.{own}", "stack", view)
        elif weight is None or weight.dim() != 2:
            continue
        elif layer is head or (isinstance(layer, nn.Embedding) and not _SMALL_TABLE.search(path)):
            add(name, "table")
        elif _ROUTER.search(type(layer).__name__):
            add(name, "router")
        elif isinstance(layer, nn.Linear):
            add(name, "router" if _PRECISE.search(name) else "linear")
        elif isinstance(layer, transformers.Conv1D):
            add(name, "linear", torch.t)
    return sorted(found.values(), key=lambda each: each.role != "table")


def is_plain_linear(layer: Any) -> bool:
    plain = nn.Linear.forward, transformers.Conv1D.forward
    return type(layer).forward in plain or type(layer).__name__ == "FalconLinear"


def text_layers(module: Any) -> Iterator[tuple[str, Any]]:
    """All but the towers for images and sound, which are never run, and so never read."""
    table, config = module.get_input_embeddings(), module.config.get_text_config(decoder=True)
    towers: tuple[str, ...] = ()
    for path, layer in module.named_modules():
        is_other = isinstance(layer, transformers.PreTrainedModel) and layer.config is not config
        if is_other and table not in layer.modules():
            towers += (f"{path}.",)
        if not f"{path}.".startswith(towers):
            yield path, layer


def choose_formats(
    module: Any,
    stored_as: Callable[[Matrix], QuantizedFormat | None],
    quantize: Quantization | None,
    device: torch.device,
) -> Formats:
    """What is left out stays torch's. On a GPU, torch launches a product in 16 bits sooner."""
    formats: Formats = {}
    for each in find_matrices(module):
        asked = None if each.role == "router" else quantize
        format = stored_as(each) or format_at_load(asked, each.role == "table")
        if format != "float" or each.role == "stack" or device.type == "cpu":
            formats[each] = format
    return formats


def count_formats(formats: Formats) -> Counter[WeightFormat]:
    counts: Counter[WeightFormat] = Counter()
    for each, format in formats.items():
        counts[format] += each.weight.numel()
    return counts


def weight_bytes(module: Any, formats: Formats, backend: Backend) -> int:
    own = {id(e): e for _, layer in text_layers(module) for e in layer.parameters(recurse=False)}
    for each in formats:
        del own[id(module.get_parameter(each.name))]
    bits = sum(backend.layout(each).bits * count for each, count in count_formats(formats).items())
    return round(bits / 8) + sum(each.numel() * each.element_size() for each in own.values())
