"""Latent attention's `kv_b_proj`, which adapters target and a GGUF file stores as two matrices."""

import torch

from tokenmill.weights.protocol import Checkpoint, TensorInfo
from tokenmill.weights.weight import AnyWeight, Weight

JOINED, SPLIT_KEY = "kv_b_proj.weight", "splits_kv_b_proj"
_KEYS, _VALUES = "k_b_proj.weight", "v_b_proj.weight"


def with_kv_b_proj(stored: Checkpoint) -> Checkpoint:
    return _Joined(stored) if stored.config.get(SPLIT_KEY) else stored


class _Joined(Checkpoint):
    """Gives the matrix in floats, since the keys' half is stored transposed."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored, self.notes = stored, stored.notes
        self.config = config = stored.config | {SPLIT_KEY: False}
        height = config["num_attention_heads"] * (config["qk_nope_head_dim"] + config["v_head_dim"])
        width = config["kv_lora_rank"]
        info, tensors = TensorInfo((height, width), "BF16", 2 * height * width), stored.tensors
        self.tensors = {n: e for n, e in tensors.items() if not n.endswith((_KEYS, _VALUES))} | {
            name.replace(_KEYS, JOINED): info for name in tensors if name.endswith(_KEYS)
        }

    def load(self, name: str, expert: int | None = None) -> AnyWeight:
        self._stored.maps_floats = self.maps_floats
        if not name.endswith(JOINED):
            return self._stored.load(name, expert)
        heads, rank = self.config["num_attention_heads"], self.config["kv_lora_rank"]
        keys, values = (
            self._stored.read(name.replace(JOINED, half), shape).float().unflatten(0, (heads, -1))
            for half, shape in (
                (_KEYS, (heads * rank, self.config["qk_nope_head_dim"])),
                (_VALUES, (heads * self.config["v_head_dim"], rank)),
            )
        )
        return Weight(torch.cat([keys.mT, values], dim=1).flatten(0, 1))

    def check_all_read(self) -> None:
        self._stored.check_all_read()
