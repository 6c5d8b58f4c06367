"""Trials of what has no matrix: norms, sums, gates, the choice of rows and the sampler."""

from functools import partial
from typing import Literal

from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.rowwise import add, add_and_normalize, gate, gather, narrowed
from tokenmill.backends.cuda.kernels.sampling import sample_tokens
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.cuda.trials.kinds import RowwiseTrial, SamplerTrial, Trial
from tokenmill.backends.protocol import Activation, Norm, NormWeights
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.backends.reference.rows import ACTIVATIONS


def of_norm(weights: NormWeights) -> Trial:
    def with_each_residual(norm: Norm, x: Tensor) -> list[Tensor]:
        """There is none at first, then one in 16 bits, and from then on one in float32."""
        first, residual = norm(x, None)
        second, residual = norm(x, residual)
        return [first, second, *norm(x, residual)]

    return RowwiseTrial(
        f"the norm of {len(weights.weight)} numbers",
        (weights.eps, weights.centered, weights.bias is None),
        len(weights.weight),
        lambda device, x, step: with_each_residual(partial(add_and_normalize, device, weights), x),
        lambda x, batch: with_each_residual(ReferenceBackend(x.device).norm(weights), x),
    )


def of_wide_norm(weights: NormWeights, has_residual: bool) -> Trial:
    def run(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
        return norm(x.float(), x.float() if has_residual else None)

    return RowwiseTrial(
        f"the norm of {len(weights.weight)} numbers in float32",
        (weights.eps, weights.centered, weights.bias is None, has_residual),
        len(weights.weight),
        lambda device, x, step: run(partial(add_and_normalize, device, weights), x),
        lambda x, batch: run(ReferenceBackend(x.device).norm(weights), x),
    )


def of_add(first: Tensor, second: Tensor | None) -> Trial:
    """With the rounding that a float32 sum gets on its way into a product."""
    first_type, second_type = first.dtype, None if second is None else second.dtype

    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        y = None if second_type is None else x.flip(1).to(second_type)
        total = add(device, x.to(first_type), y, 0.5)
        return [total, narrowed(device, total)]

    return RowwiseTrial(
        f"the sum of {first.shape[1]} numbers",
        (first_type, second_type),
        first.shape[1],
        launch,
        lambda x, batch: [(x if second_type is None else x + x.flip(1)) / 2] * 2,
    )


def of_gate(values: Tensor, gates: Tensor, activation: Activation | Literal["sigmoid"]) -> Trial:
    values_type, gates_type, num_gates = values.dtype, gates.dtype, gates.shape[1]

    def gates_in(x: Tensor) -> Tensor:
        return x.flip(1)[:, :num_gates].to(gates_type).contiguous()

    return RowwiseTrial(
        f"the gate on {values.shape[1]} numbers",
        (values_type, gates_type, num_gates, activation),
        values.shape[1],
        lambda device, x, step: [gate(device, x.to(values_type), gates_in(x), activation)],
        lambda x, batch: [x * ACTIVATIONS[activation](gates_in(x).float())],
    )


def of_logit_rows(width: int) -> Trial:
    return RowwiseTrial(
        f"the choice of logit rows of {width} numbers",
        None,
        width,
        lambda device, x, step: [gather(device, each, step.logit_rows) for each in (x, x.float())],
        lambda x, batch: [x[: len(batch.logit_rows)]] * 2,
    )


def of_sampler(vocab_size: int, stride: int) -> Trial:
    def launch(device: Device, x: Tensor, step: Step) -> list[Tensor]:
        sample_tokens(device, x[: len(step.logit_rows)].float()[:, :vocab_size], step)
        return [step.results]

    return SamplerTrial(f"sampling from {vocab_size} tokens", None, stride, launch, vocab_size)
