"""A back end that computes nothing, and lists what a model asks of it."""

import dataclasses
import hashlib

import torch

from tokenmill.backends.reference import ReferenceBackend


def fingerprint(value):
    """Equal for equal weights and specs."""
    if isinstance(value, torch.Tensor):
        data = value.contiguous().flatten().view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), hashlib.sha256(data).hexdigest()[:16]
    if dataclasses.is_dataclass(value):
        return [fingerprint(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple) or hasattr(value, "__next__"):
        return list(map(fingerprint, value))
    return getattr(value, "made_from", value)


class ListingBackend(ReferenceBackend):
    """An activation is the index of the operation that gave it."""

    def __init__(self):
        super().__init__()
        self.layers, self.operations = [], []

    def _run(self, *operation):
        self.operations.append(operation)
        return len(self.operations)

    def _layer(self, kind, *made_from):
        made_from = [kind, *map(fingerprint, made_from)]
        self.layers.append(made_from)

        def layer(*inputs):
            result = self._run(made_from, *inputs)
            return (result, -result) if kind == "norm" else result

        layer.made_from = made_from
        return layer

    def linear(self, weight, bias=None, activation=None):
        return self._layer("linear", weight, bias, activation)

    def gated_linear(self, gate, up, activation):
        return self._layer("gated_linear", gate, up, activation)

    def per_head_linear(self, weights, num_passed=0, num_after=0):
        return self._layer("per_head_linear", weights, num_passed, num_after)

    def lora(self, layer, spec):
        return self._layer("lora", layer, spec)

    def experts(self, spec, experts):
        return self._layer("experts", spec, experts)

    def lora_experts(self, layer, router, spec):
        adapted = self._layer("lora_experts", layer, router, spec)
        adapted.router = self._layer("lora", None, router)
        return adapted

    def head(self, weight, soft_cap=None):
        return self._layer("head", weight, soft_cap)

    def embedding(self, table, scale=1.0, positions=None, given_part=0):
        return self._layer("embedding", table, scale, positions, given_part)

    def norm(self, weights):
        return self._layer("norm", weights)

    def qk_norm(self, spec, add_up):
        return self._layer("qk_norm", spec)

    def attention(self, spec, shared=None):
        return self._layer("attention", spec, shared)

    def recurrent(self, spec):
        return self._layer("recurrent", spec)

    def add(self, x, y, scale=1.0):
        return self._run("add", x, y, scale)

    def gate(self, x, gates, activation):
        return self._run("gate", x, gates, activation)

    def logit_rows(self, x, step):
        return self._run("logit_rows", x)

    def collective(self, exchange, x, width):
        return self._run("collective", x, width)

    def cache_budget(self, forward, context_length):
        forward("step")
