"""The files of a model's folder, and which of a repository's are needed."""

import json
from fnmatch import fnmatchcase

from tokenmill.errors import SetupError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE = "base"
"""The folder inside a downloaded adapter's that holds its base model."""
DRAFT = "draft"
"""The folder inside a downloaded model's that holds its draft model."""
EXTRA = "extra"
"""The folder inside a downloaded model's that has a folder for each of its `EXTRA_MODELS`."""
RECEIPT = ".download.json"
"""Names the model, its commit and its files: only these may be replaced by a later download."""
STAGING = ".partial"
"""The folder inside `weights/` that holds a download until all of it is there."""
OUTLINE = "tokenmill-outline-"
"""Starts the name of a scratch folder whose files of weights hold nothing but their headers."""
SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"

QUANTIZATION_CONFIGS = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]

TEKKEN = "tekken.json"
TOKENIZERS = ["tokenizer.json", "*.model", "vocab.json", "vocab.txt"]
_TOKEN_LISTS = ["special_tokens_map.json", "added_tokens.json", "merges.txt"]
TOKENIZER_FILES = [*TOKENIZERS, "tokenizer_config.json", *_TOKEN_LISTS]
_CONFIGS = [CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json"]
SMALL_FILES = [*_CONFIGS, *TOKENIZER_FILES, "chat_template.*", *QUANTIZATION_CONFIGS]
POOLING_CONFIGS = [
    "modules.json",
    "sentence_*_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_Pooling/config.json",
    "[0-9]*_Dense/config.json",
]
"""The files of sentence-transformers, which say how an embedder pools."""
_POOLING_WEIGHTS = f"[0-9]*_Dense/{SINGLE_FILE}"
_LICENCES = ["LICEN[CS]E*", "NOTICE*", "USE_POLICY*"]
"""An image that holds the weights passes them on, so it should hold their terms too."""
_WHOLE_WEIGHTS = ["model*.safetensors*", "pytorch_model.bin*", "pytorch_model-*"]
"""Not pytorch_model_fsdp*, which is a trainer's state."""
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"


def needed_files(names: list[str]) -> list[str]:
    """Gives a model's files but for its shards, without other formats, training state or code."""
    others = matching(names, [_MORE_TEMPLATES, *POOLING_CONFIGS, _POOLING_WEIGHTS])
    others = [name for name in others if name.count("/") <= 1]
    names = [name for name in names if "/" not in name]
    extras = [] if "tokenizer.json" in names else [TEKKEN]
    weights = matching(names, [SINGLE_FILE]) or matching(names, [SHARD_INDEX])
    return matching(names, SMALL_FILES + extras + _LICENCES) + others + weights


def shards_in(index: bytes, model: object) -> list[str]:
    try:
        return sorted({str(name) for name in json.loads(index)["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SetupError(f"The {SHARD_INDEX} of {model} is damaged.") from None


def is_bare_adapter(names: list[str]) -> bool:
    """Whether these files are an adapter with no whole model, which might hold it already."""
    is_whole = CONFIG in names and matching(names, _WHOLE_WEIGHTS)
    return ADAPTER_CONFIG in names and not is_whole


def adapter_files(names: list[str], model: object) -> list[str]:
    """Gives an adapter's files, with its config first and its weights last."""
    if ADAPTER_WEIGHTS not in names:
        raise SetupError(
            f"{model} holds an adapter, but no {ADAPTER_WEIGHTS}, and only safetensors are read. "
            "Load it with peft, and write it out with `save_pretrained`."
        )
    others = [name for name in needed_files(names) if name != CONFIG]
    return [ADAPTER_CONFIG, *others, ADAPTER_WEIGHTS]


def matching(names: list[str], patterns: list[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]
