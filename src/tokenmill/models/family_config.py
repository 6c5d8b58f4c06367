"""Finds a config's family, and reads its keys as that family does."""

from collections.abc import Mapping
from typing import Any

from tokenmill.backends.protocol import Activation
from tokenmill.models.families import FAMILIES, NEUTRAL, VISION_WRAPPERS, Family, UnsupportedError

Config = Mapping[str, Any]

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_SYNONYMS = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}


class FamilyConfig(dict[str, Any]):
    """Every key that the family reads, under Llama's names, with defaults filled in."""

    def __init__(self, config: Config) -> None:
        self.outer = config
        """The whole of config.json, which may wrap the language model."""
        self.family, self.written = _language_model(config)
        family, written = self.family, self.written
        unread = {key: value for key, value in NEUTRAL.items() if key not in family.defaults}
        for key, neutral in (unread | dict(family.fixed)).items():
            value = written.get(key)
            if _ACTIVATIONS.get(str(value), value) not in (None, neutral):
                raise UnsupportedError(f"its config sets {key}")
        self.update(NEUTRAL)
        for key, default in family.defaults.items():
            own = family.spellings.get(key, key)
            self[key] = written.get(own, written.get(_SYNONYMS.get(own, own), default))

    def size(self, key: str, when_unset: int | None = None) -> int:
        value = when_unset if self.get(key) is None else self[key]
        return positive(self.family.spellings.get(key, key), value)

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


def _language_model(config: Config) -> tuple[Family, Config]:
    model_type = str(config.get("model_type"))
    family = FAMILIES.get(model_type)
    if family is None and model_type not in VISION_WRAPPERS:
        raise UnsupportedError(f"{model_type!r} is not a tuned family")
    if remote_class(config) not in (None, family and family.class_name):
        raise UnsupportedError("it brings its own model code")
    if family:
        return family, config
    is_mistral3 = model_type == "mistral3"  # Its defaults are its own, and not Mistral's.
    if (is_mistral3 or "num_hidden_layers" in config) and not config.get("text_config"):
        raise UnsupportedError("its language model is not described in a text_config")
    inner = {"model_type": VISION_WRAPPERS[model_type], **(config.get("text_config") or {})}
    if config.get("tie_word_embeddings", is_mistral3):
        inner["tie_word_embeddings"] = True
    elif model_type == "qwen3_vl_moe" and "tie_word_embeddings" in config:
        inner.setdefault("tie_word_embeddings", False)  # The inner default says otherwise.
    return _language_model(inner)
