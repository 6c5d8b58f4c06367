"""Linear layers and embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.kernels.embedding import embed
from tokenmill.backends.cuda.kernels.rowwise import activate, cap_in_place
from tokenmill.backends.cuda.matrix import Matrix
from tokenmill.backends.cuda.records import Step
from tokenmill.backends.protocol import Activation


@dataclass(frozen=True, slots=True)
class Dense:
    device: Device
    matrix: Matrix
    activation: Activation | None
    gated: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        device = self.device
        return self.activate(device, self.matrix.multiply(device, x, device.card.dtype))

    def activate(self, device: Device, x: Tensor) -> Tensor:
        return activate(device, x, self.activation, self.gated) if self.activation else x


@dataclass(frozen=True, slots=True)
class Head:
    device: Device
    matrix: Matrix
    soft_cap: float | None

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.matrix.multiply(self.device, x, torch.float32)
        if self.soft_cap is not None:
            cap_in_place(self.device, logits, self.soft_cap)
        return logits[:, : self.matrix.num_outputs]


@dataclass(frozen=True, slots=True)
class TokenEmbedding:
    device: Device
    matrix: Matrix
    scale: float
    positions: Tensor | None
    given_part: int | None

    def __call__(self, step: Step) -> Tensor:
        matrix = self.matrix
        table = (matrix.parts[0], matrix.columns, matrix.num_outputs)
        return embed(self.device, step, *table, self.scale, self.positions, self.given_part)
