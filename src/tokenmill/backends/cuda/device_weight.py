"""Rows of weights in one format on the card: 16-bit floats, int8, or packed codes."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tokenmill.backends.cuda import packed
from tokenmill.backends.cuda.device import Device
from tokenmill.backends.cuda.packed import RowLayout
from tokenmill.weights.quantized import QuantizedWeight
from tokenmill.weights.weight import AnyWeight, Weight

NUMBERS_AT_ONCE = 1 << 24
"""Bounds the temporaries of loading and of checking."""
SPARE_SCALES = 256
"""Torch's FP8 product has read a whole tile of scales, past the last row (pytorch#133334)."""


@dataclass(slots=True)
class DeviceWeight:
    """One or more matrices of `[width, depth]`, each below the last."""

    values: Tensor
    width: int
    depth: int
    scales: Tensor | None = None
    """An int8 weight has a scale for each row."""
    layout: RowLayout | None = None
    """Only packed rows have a layout."""
    orders: Tensor | None = None
    """Int32 `[matrix, layout.depth]`: the input that each packed column multiplies, or none."""
    bias: Tensor | None = None
    regular: tuple[QuantizedWeight, RowLayout] | None = None
    """No rows of a weight that needed no aligning, and its layout. A model may have thousands of
    experts with the same columns."""
    takes_fp8: bool = False
    """Whether the checkpoint has FP8 codes, and asks for activations in FP8 too."""
    row_scales: Tensor | None = None
    """A float32 copy of such a matrix's scales, if it has one for each row."""

    @classmethod
    def like(cls, device: Device, weight: AnyWeight, width: int, count: int = 1) -> Self:
        """Zeros, with room for `count` matrices in the format of `weight`."""
        height, depth = count * width, weight.shape[1]
        if isinstance(weight, QuantizedWeight):
            columns = weight.rows(torch.arange(0))
            aligned, layout, _ = packed.lay_out(columns)
            regular = (columns, layout) if aligned is columns else None
            values = device.empty(height, layout.row_bytes, dtype=torch.uint8)
            made = cls(values.zero_(), width, depth, layout=layout, regular=regular)
            made.takes_fp8 = weight.format.has_fp8_activations
            if made.takes_fp8 and not weight.format.group_size:
                room = device.empty(height + SPARE_SCALES, dtype=torch.float32).zero_()
                made.row_scales = room[:height].view(1, height)
            return made
        if weight.format != "int8":
            return cls(device.empty(height, depth).zero_(), width, depth)
        values = device.empty(height, depth, dtype=torch.int8).zero_()
        return cls(values, width, depth, device.empty(height, dtype=torch.float32).zero_())

    @property
    def kind(self) -> str:
        """The format's name in the table of choices."""
        if not self.layout:
            return "float" if self.scales is None else "int8"
        return f"{'fp' if self.layout.levels.startswith('fp') else 'packed'}{self.layout.code_bits}"

    @property
    def variant(self) -> tuple[object, ...]:
        """All that a kernel's build depends on."""
        has = (self.orders is not None, self.bias is not None, self.takes_fp8)
        return self.values.shape, self.values.dtype, self.depth, self.layout, has

    def load(
        self, device: Device, first_row: int, weight: AnyWeight, columns: Tensor | None = None
    ) -> None:
        """`columns` are the means and spreads to take out before rounding to int8."""
        height = weight.shape[0]
        size = max(1, NUMBERS_AT_ONCE // self.depth)
        for start in range(0, height, size):
            chunk = weight.rows(range(start, min(start + size, height)))
            rows = slice(first_row + start, first_row + start + chunk.shape[0])
            if isinstance(chunk, Weight):
                self._load_floats(rows, chunk.values.detach(), columns)
            else:
                self._load_codes(device, rows, chunk)

    def load_bias(self, device: Device, first_row: int, bias: Tensor | None) -> None:
        if bias is None:
            return
        if self.bias is None:
            self.bias = device.empty(len(self.values)).zero_()
        self.bias[first_row : first_row + len(bias)] = bias.detach()

    def matrix(self, index: int) -> Self:
        rows = slice(index * self.width, (index + 1) * self.width)
        scales, bias = (None if each is None else each[rows] for each in (self.scales, self.bias))
        orders = None if self.orders is None else self.orders[index, None]
        return replace(self, values=self.values[rows], scales=scales, orders=orders, bias=bias)

    def in_float32(self, rows: Tensor | slice) -> Tensor:
        """The weights that some rows of a single matrix stand for."""
        if self.layout:
            order = None if self.orders is None else self.orders[0]
            return packed.unpack(self.values[rows], self.layout, order, self.depth)
        weights = self.values[rows].float()
        return weights if self.scales is None else weights * self.scales[rows, None]

    def multiply_in_float32(self, x: Tensor) -> Tensor:
        """The product in plain torch, for checking our kernels."""
        size = max(1, NUMBERS_AT_ONCE // self.depth)
        chunks = (slice(first, first + size) for first in range(0, self.width, size))
        out = torch.cat([x @ self.in_float32(rows).T for rows in chunks], dim=1)
        return out if self.bias is None else out + self.bias

    def _load_floats(self, rows: slice, chunk: Tensor, columns: Tensor | None) -> None:
        # Sent as it is and converted there, which is far quicker than on the host.
        chunk = chunk.contiguous().to(self.values.device)
        if self.scales is not None:
            chunk = chunk.float()
            if columns is not None:
                chunk = (chunk - columns[0]) / columns[1]
            self.scales[rows] = chunk.abs().amax(dim=1).clamp(min=1e-30) / 127
            chunk = (chunk / self.scales[rows, None]).round()
        self.values[rows] = chunk

    def _load_codes(self, device: Device, rows: slice, chunk: QuantizedWeight) -> None:
        assert self.layout
        if self.regular and chunk.matches(self.regular[0]):
            layout, order = self.regular[1], None
        else:
            chunk, layout, order = packed.lay_out(chunk)
        if layout != self.layout:
            self._make_room(device, self.layout.merged(layout))
        if layout == self.layout:
            packed.pack(chunk, layout, self.values[rows])
        else:
            own = device.empty(chunk.shape[0], layout.row_bytes, dtype=torch.uint8)
            packed.pack(chunk, layout, own)
            packed.refit(own, layout, self.layout, self.values[rows])
        if self.row_scales is not None:
            self.row_scales[0, rows] = chunk.scales[0].values[:, 0].contiguous()
        if order is not None:
            if self.orders is None:
                plain = packed.padded_order(None, self.depth, self.layout.depth)
                count = len(self.values) // self.width
                self.orders = device.upload(plain.expand(count, -1), torch.int32)
            order = packed.padded_order(order, self.depth, self.layout.depth)
            self.orders[rows.start // self.width] = order

    def _make_room(self, device: Device, layout: RowLayout) -> None:
        assert self.layout
        if layout == self.layout:
            return
        values = device.empty(len(self.values), layout.row_bytes, dtype=torch.uint8)
        packed.refit(self.values, self.layout, layout, values)
        if self.orders is not None:
            orders = [packed.padded_order(each, self.depth, layout.depth) for each in self.orders]
            self.orders = torch.stack(orders)
        self.values, self.layout = values, layout
