"""SmolLM3: Llama with no positions in every fourth layer. Only those may have a window."""

from typing import Any

from tokenmill.models import llama
from tokenmill.models.layers.attention import FULL, ends_period
from tokenmill.models.layers.rotary import Rope
from tokenmill.weights.gguf.metadata import decoder_keys


class SmolLM3(llama.Llama):
    name, class_name = "SmolLM3", "SmolLM3ForCausalLM"
    defaults = llama.LLAMA_LIKE | {
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "sliding_window": None,
        "use_sliding_window": False,
        "layer_types": None,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    }

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self._rotates(index) else None

    def is_full(self, index: int) -> bool:
        return self._rotates(index)

    def _rotates(self, index: int) -> bool:
        if self.config["no_rope_layers"] is None:
            return not ends_period(index, self.config.size("no_rope_layer_interval"))
        return bool(self.config["no_rope_layers"][index])  # Despite the name, 1 rotates.


class Gguf(llama.Gguf):
    def read_config(self) -> dict[str, Any]:
        kinds = self.meta.layer_types("attention.rope_pattern", "rotary", 4)
        rotates = [int(kind != FULL) for kind in kinds]
        return decoder_keys(self.meta, "smollm3") | {"no_rope_layers": rotates}
