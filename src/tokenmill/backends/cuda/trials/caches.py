"""Trials of the layers that keep something of each sequence."""

from dataclasses import replace

from torch import Tensor

from tokenmill.backends.cuda.caches import GatedDelta, PagedAttention
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.gated_delta import shape_of
from tokenmill.backends.cuda.kernels.rotary import rotate_and_cache
from tokenmill.backends.cuda.packing import Needs
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.cuda.trials.kinds import AttentionTrial, GatedDeltaTrial, Trial


def of_attention(layer: PagedAttention) -> Trial:
    spec, rotary = layer.spec, layer.spec.rotary

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        if not layer.is_writer:
            # Stands in for the earlier layer.
            queries = x[:, : spec.num_heads * spec.head_dim].contiguous()
            rotate_and_cache(device, spec, layer.cache.cell, x, step, is_writer=True)
            x = queries
        return [replace(layer, device=device)(x, step)]

    window = f" in a window of {spec.window}" if spec.window else ""
    norms = tuple(norm and norm.eps for norm in (spec.query_norm, spec.key_norm, spec.value_norm))
    return AttentionTrial(
        f"attention with {spec.num_heads} heads of {spec.head_dim}{window}",
        (
            (spec.num_kv_heads, spec.scale, spec.soft_cap, norms, layer.cache.dtype),
            rotary and (rotary.cos.shape, rotary.axes is None),
            (spec.sinks is None, spec.query_scales is None, spec.sees_ahead, layer.is_writer),
        ),
        (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim,
        launch,
        layer,
        needs=Needs((layer.planner,), has_windows=bool(spec.window)),
    )


def of_gated_delta(layer: GatedDelta) -> Trial:
    shape = shape_of(layer.spec)
    return GatedDeltaTrial(
        f"the gated delta rule with {shape.value_heads} heads of {shape.value_dim}",
        (shape, layer.spec.norm.eps),
        shape.width,
        lambda device, x, step: [replace(layer, device=device)(x, step)],
        layer,
        needs=Needs(has_states=True),
    )
