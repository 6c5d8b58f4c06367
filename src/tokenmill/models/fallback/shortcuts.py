"""Runs the usual norms and gated MLPs in one call each, where torch would take up to eight."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaMLP

from tokenmill.backends.protocol import Backend, Eager
from tokenmill.backends.specs import NormWeights
from tokenmill.models.fallback.experts import activation_of
from tokenmill.models.fallback.matrices import is_plain_linear, text_layers


def take_shortcuts(module: Any, backend: Backend, eager: Eager) -> None:
    for _, layer in text_layers(module):
        if type(layer).__name__.endswith("RMSNorm"):
            _shorten_norm(layer, backend, eager)
        elif _code(type(layer).forward) == _code(LlamaMLP.forward):
            _shorten_mlp(layer, backend, eager)


def _code(function: Any) -> object:
    """Families copy each other's layers, and do not inherit them."""
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names)


def _shorten_norm(layer: Any, backend: Backend, eager: Eager) -> None:
    """Norms are written in many ways, so each is tried, on rows in which `eps` counts too."""
    weight = layer._parameters.get("weight")
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if weight is None or weight.dim() != 1 or not isinstance(eps, float):
        return
    width, stock = len(weight), layer.forward
    x = (torch.arange(width).sin() + 0.5) * torch.tensor([[[1e-3], [1.0], [1e3]]])
    if len(inspect.signature(stock).parameters) != 1:
        return
    try:
        expected = stock(x)
    except (RuntimeError, ValueError):
        return
    for gains in (weight, weight + 1):
        usual = torch.nn.functional.rms_norm(x, [width], gains, eps)
        if expected.shape == x.shape and torch.allclose(usual, expected, rtol=1e-5, atol=1e-6):
            break
    else:
        return
    norm = backend.norm(NormWeights(gains, eps))
    layer.forward = eager.function(lambda rows: norm(rows, None)[0], width)


def _shorten_mlp(layer: Any, backend: Backend, eager: Eager) -> None:
    parts = layer.gate_proj, layer.up_proj, layer.down_proj
    activation = activation_of(layer)
    if not (activation and all(is_plain_linear(each) and each.bias is None for each in parts)):
        return
    gate, up, down = (each.weight.layer for each in parts)
    width, stock = parts[0].in_features, layer.forward
    whole = eager.function(lambda x: down(backend.gate(up(x), gate(x), activation)), width)
    adapters = [each._forward_hooks for each in parts]

    def forward(x: Tensor) -> Any:
        return stock(x) if any(adapters) else whole(x)

    layer.forward = forward
