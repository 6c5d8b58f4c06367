"""A config's keys, as one family reads them."""

from collections.abc import Mapping
from typing import Any

from tokenmill.backends.specs import Activation

Config = Mapping[str, Any]

NEUTRAL: Config = {
    "add_cross_attention": False,
    "attention_bias": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "is_causal": True,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
"""Features, switched off. One that is on, in a family that does not read it, is unsupported."""

_ACTIVATIONS: Mapping[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    "gelu": "gelu",
    "relu2": "relu2",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}
_SYNONYMS = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}


class UnsupportedError(Exception):
    """No tuned family can run this config. The text completes "because ..."."""


class FamilyConfig(dict[str, Any]):
    """Every key that the family reads, under Llama's names, with defaults filled in."""

    def __init__(
        self, written: Config, outer: Config, defaults: Config, spellings: Config, fixed: Config
    ) -> None:
        self.written, self.defaults, self._spellings = written, defaults, spellings
        self.outer = outer
        """The whole of config.json, which may wrap the language model."""
        unread = {key: value for key, value in NEUTRAL.items() if key not in defaults}
        for key, neutral in {**unread, **fixed}.items():
            value = written.get(key)
            if _ACTIVATIONS.get(str(value), value) not in (None, neutral):
                raise UnsupportedError(f"its config sets {key}")
        self.update(NEUTRAL)
        self.update({key: self._stated(key, default) for key, default in defaults.items()})

    def __missing__(self, key: str) -> Any:
        """A size, which a saved config seldom leaves out. Only then is transformers imported."""
        if (value := self._stated(key, ...)) is ...:
            from transformers import CONFIG_MAPPING

            usual = CONFIG_MAPPING[self.written["model_type"]]()
            value = getattr(usual, self._spellings.get(key, key))
        return self.setdefault(key, value)

    def _stated(self, key: str, default: Any) -> Any:
        own: str = self._spellings.get(key, key)
        return self.written.get(own, self.written.get(_SYNONYMS.get(own, own), default))

    def size(self, key: str, when_unset: int | None = None) -> int:
        value = when_unset if when_unset and self.get(key) is None else self[key]
        return positive(self._spellings.get(key, key), value)

    @property
    def activation(self) -> Activation:
        if self["hidden_act"] not in _ACTIVATIONS:
            raise UnsupportedError(f"its activation is {self['hidden_act']!r}")
        return _ACTIVATIONS[self["hidden_act"]]


def positive(key: str, value: object) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} is {value!r}")
    return value


def remote_class(config: Config) -> str | None:
    """The name of the class that the checkpoint's own Python files offer, if any."""
    offered = config.get("auto_map") or {}
    path = offered.get("AutoModelForCausalLM") or offered.get("AutoModel")
    return str(path).rpartition(".")[2] if path else None
