"""transformers' layers that hold stacks of matrices, and their forward passes on a back end's.

The router stays the model's own, and so does any unusual gate. `kernel` is a back end's `Stack`.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from tokenmill.backends.reference.eager import ReferenceEager
from tokenmill.backends.specs import Activation
from tokenmill.weights.weight import Weight

_ACTIVATIONS: dict[type, Activation] = {
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu_tanh",
}


class Stacks(NamedTuple):
    views: Mapping[str, Callable[[Tensor], Tensor]]
    """From each parameter, by its name in the layer, to `[count, out, in]`."""
    forward: Callable[..., Any]


def activation_of(layer: Any) -> Activation | None:
    return _ACTIVATIONS.get(type(getattr(layer, "act_fn", None)))


def find_stacks(layer: Any) -> Stacks | None:
    def same(weight: Tensor) -> Tensor:
        return weight

    def flipped(weight: Tensor) -> Tensor:
        return weight.mT

    def dbrx(weight: Tensor) -> Tensor:
        return weight.view(layer.num_experts, -1, layer.hidden_size)

    if _has_interface(layer) and not getattr(layer, "is_unusual", False):
        names = "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"
        views = dict.fromkeys(names, flipped if layer.is_transposed else same)
        is_usual = layer.has_gate and layer._apply_gate.__name__ == "_default_apply_gate"
        gate = activation_of(layer) if is_usual and not layer.has_bias else None
        return Stacks(views, partial(_experts, gate=gate))
    match type(layer).__name__:
        case "Llama4TextMoe":
            names = "experts.gate_up_proj", "experts.down_proj"
            return Stacks(dict.fromkeys(names, flipped), _llama4)
        case "DbrxExperts":
            return Stacks({"mlp.w1": dbrx, "mlp.v1": dbrx, "mlp.w2": lambda w: dbrx(w).mT}, _dbrx)
        case "JetMoeParallelExperts":
            return Stacks({"weight": same}, _jetmoe)
        case "DeepseekV4GroupedLinear":
            return Stacks({"weight": lambda w: w.view(layer.n_groups, -1, w.shape[1])}, _grouped)
    return None


def _project(experts: Any, name: str, x: Tensor, ids: Tensor) -> Any:
    out = getattr(experts, name).kernel(x, ids)
    if add_adapters := getattr(experts, "add_adapters", None):
        add_adapters(name, x, ids, out)
    return out


def mark_unusual_experts(module: Any) -> None:
    """Experts that compute something else than `_experts` stay transformers' own, in floats."""
    layers = [*filter(_has_interface, module.modules())]
    one_of_each = {type(each): each for each in layers}
    unusual = {kind for kind, each in one_of_each.items() if not _agrees(each)}
    for each in layers:
        each.is_unusual = type(each) in unusual


def _has_interface(layer: Any) -> bool:
    return hasattr(layer, "is_concatenated")


@torch.no_grad()
def _agrees(layer: Any) -> bool:
    """Both run one made-up expert, on a row large enough to be clamped and on a usual one."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    twin, stacks = copy.copy(layer), find_stacks(layer)
    assert stacks
    twin._parameters = dict(layer._parameters)
    for name, each in layer.named_parameters(recurse=False):
        one = random(1, *each.shape[1:]).mul_(max(each.shape[1:], default=1) ** -0.5)
        twin._parameters[name] = made_up = one.expand(each.shape)
        if view := stacks.views.get(name):
            vars(made_up)["kernel"] = ReferenceEager(one.device).stack([Weight(view(one)[0])], 1)
    x = random(2, stacks.views["down_proj"](twin.down_proj).shape[1]) * torch.tensor([[1], [100]])
    given = x, torch.zeros(2, 1, dtype=torch.long), torch.tensor([[0.3], [0.8]])
    expected = inspect.unwrap(type(layer).forward)(twin, *given)
    errors = (stacks.forward(twin, *given) - expected).norm(dim=1) / expected.norm(dim=1)
    return bool(errors.max() < 1e-4)


def _experts(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate: Activation | None,
) -> Any:
    """`gate` is its activation, if the kernels can apply that."""
    has_adapters = hasattr(self, "add_adapters")

    def project(name: str, x: Tensor) -> Any:
        out = _project(self, name, x, top_k_index)
        return out + getattr(self, f"{name}_bias")[top_k_index.flatten()] if self.has_bias else out

    if gate and not has_adapters:
        inner = self.gate_up_proj.kernel(hidden_states, top_k_index, gate=gate)
    elif self.has_gate:
        inner = self._apply_gate(project("gate_up_proj", hidden_states))
    else:
        inner = self.act_fn(project("up_proj", hidden_states))
    has_norm = getattr(self, "has_post_expert_norm", False)
    if not (has_norm or self.has_bias or has_adapters):
        return self.down_proj.kernel(inner, top_k_index, top_k_weights)
    results = project("down_proj", inner)
    if has_norm:
        results = self._apply_post_expert_norm(results, top_k_index.flatten())
    weighted = results.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
    return weighted.sum(dim=1).to(hidden_states.dtype)


def _llama4(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers runs every expert on every row. The scores weigh what goes in."""
    x, experts = hidden_states.reshape(-1, self.hidden_dim), self.experts
    scores, logits = self.router(x)
    ids = logits.topk(self.top_k).indices
    weighted = (x[:, None] * scores.gather(1, ids)[..., None]).flatten(0, 1)
    gate, up = _project(experts, "gate_up_proj", weighted, ids).chunk(2, dim=1)
    results = _project(experts, "down_proj", up * experts.act_fn(gate), ids)
    return self.shared_expert(x) + results.view(*ids.shape, -1).sum(dim=1), logits


def _dbrx(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    x, mlp, ids = hidden_states.reshape(-1, self.hidden_size), self.mlp, top_k_index
    inner = mlp.activation_fn(mlp.w1.kernel(x, ids)) * mlp.v1.kernel(x, ids)
    return mlp.w2.kernel(inner, ids, top_k_weights).view_as(hidden_states)


def _jetmoe(self: Any, inputs: Tensor, expert_size: list[int]) -> Any:
    """The rows come sorted by expert."""
    ids = torch.repeat_interleave(torch.tensor(expert_size, device=inputs.device))
    return self.weight.kernel(inputs, ids[:, None])


def _grouped(self: Any, x: Tensor) -> Any:
    """Each group of heads has its own rows of the weight."""
    rows = x.reshape(-1, x.shape[-1])
    ids = torch.arange(len(rows), device=x.device).view(-1, self.n_groups) % self.n_groups
    return self.weight.kernel(rows, ids).view(*x.shape[:-1], -1)
