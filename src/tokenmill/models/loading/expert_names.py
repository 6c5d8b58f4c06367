"""One name for each expert's matrices, however a checkpoint stores them."""

import re

from tokenmill.errors import SetupError
from tokenmill.weights.protocol import Checkpoint
from tokenmill.weights.side_files import DOWNLOAD_AGAIN
from tokenmill.weights.weight import AnyWeight, Weight

EXPERT_NAME = re.compile(
    r"(.*\.\d+\.)(?:\w+\.)?experts\.(\d+)\.(gate_proj|up_proj|down_proj)\.(weight|bias)"
)
"""What blocks ask a `WeightSource` for, as `[out, in]`: a layer, an expert and its tensor."""

_BLOCKS = ("mlp.", "block_sparse_moe.", "mixer.", "feed_forward.", "", "moe.")
_PARENTS = (*(f"{block}experts." for block in _BLOCKS), "moe.")
_MIXTRAL = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_GRANITE = {"gate_up_proj": "input_linear", "down_proj": "output_linear"}
_LISTED = {each: f".experts.{each}s." for each in ("gate_up_proj", "down_proj")}
"""For bitsandbytes, Unsloth turns each of gpt-oss's stacks into a list of linear layers."""


class ExpertReader:
    def __init__(self, checkpoint: Checkpoint, interleaves: bool = False) -> None:
        self._checkpoint, self._interleaves = checkpoint, interleaves
        self._waiting: dict[tuple[str, int], AnyWeight] = {}
        """A gate and up that were unpacked together, until the second is asked for."""

    def read(self, name: str, shape: tuple[int, ...]) -> tuple[str, AnyWeight]:
        """Gives the stored name too. `name` has the checkpoint's prefix."""
        match = EXPERT_NAME.fullmatch(name)
        assert match
        layer, index, projection, kind = match.groups()
        for parent in _PARENTS:
            for module in (projection, _MIXTRAL[projection]):
                if self._has(own := f"{layer}{parent}{index}.{module}.{kind}"):
                    return own, self._checkpoint.read_weight(own, shape)
            # Experts with no gate have a stack of ups.
            for module in (f"{projection}.{kind}", projection + "_bias" * (kind == "bias")):
                if self._has(stack := layer + parent + module):
                    return stack, self._entry(stack, int(index), shape)
        module = "down_proj" if projection == "down_proj" else "gate_up_proj"
        listed = f"{layer}mlp{_LISTED[module]}{index}.{kind}"
        stored = listed if self._has(listed) else self._stack(layer, module, kind)
        if stored is None:
            raise SetupError(
                f"The checkpoint has no {projection} {kind} for expert {index} of {layer[:-1]}, "
                f"which its config.json calls for. It may be incomplete. {DOWNLOAD_AGAIN}"
            )
        if projection == "down_proj":
            return stored, self._entry(stored, int(index), shape)
        size, half = shape[0], int(projection == "up_proj")
        if (both := self._waiting.pop((stored, int(index)), None)) is None:
            both = self._entry(stored, int(index), (2 * size, *shape[1:]))
            self._waiting = {(stored, int(index)): both}
        if self._interleaves:
            return stored, both.rows(range(half, 2 * size, 2))
        return stored, both.rows(range(half * size, (half + 1) * size))

    def _has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def _stack(self, layer: str, module: str, kind: str) -> str | None:
        names = [layer + parent + module + "_bias" * (kind == "bias") for parent in _PARENTS]
        names.append(f"{layer}block_sparse_moe.{_GRANITE[module]}.{kind}")
        return next(filter(self._has, names), None)

    def _entry(self, name: str, index: int, shape: tuple[int, ...]) -> AnyWeight:
        if any(each in name for each in _LISTED.values()):
            return self._checkpoint.read_weight(name, shape)
        count = max([index + 1, *self._checkpoint.tensors[name].shape[:1]])
        if not self._is_transposed(name):
            return self._checkpoint.read_weight(name, (count, *shape), index)
        weight = self._checkpoint.read_weight(name, (count, *shape[::-1]), index)
        assert isinstance(weight, Weight)
        return weight.transposed()

    def _is_transposed(self, name: str) -> bool:
        """gpt-oss and Qwen3-VL stack floats as `[in, out]`. One matrix alone may be square."""
        parent, tensors = name.rpartition(".")[0], self._checkpoint.tensors
        first, second = (tensors.get(f"{parent}.{each}") for each in ("gate_up_proj", "down_proj"))
        if not (first and second) or tensors[name].format or len(tensors[name].shape) != 3:
            return False
        return first.shape[1:] == (second.shape[-1], 2 * second.shape[-2])
