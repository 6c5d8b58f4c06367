"""The files of made-up repositories."""

import json
import random

_SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
CONFIG = json.dumps(
    {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **_SIZES}
).encode()
WEIGHTS = random.Random(0).randbytes(2**20)
SINGLE = {"config.json": CONFIG, "tokenizer.json": b"[1]", "model.safetensors": WEIGHTS}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()
SHARDED = {"config.json": CONFIG + b" ", "tokenizer.json": b"[2]", "chat_template.jinja": b"chat"}
SHARDED |= {"additional_chat_templates/tool_use.jinja": b"tools"}
SHARDED |= {"model.safetensors.index.json": INDEX, SHARDS[0]: b"one", SHARDS[1]: b"two"}
UNNEEDED = {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "modeling.py": b"x"}


def contents(folder):
    paths = [*folder.glob("[!.]*"), *folder.glob("[!.]*/*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}
