"""A GGUF file's metadata, as the config.json that it was converted from."""

import re

from tokenmill.errors import SetupError
from tokenmill.weights.gguf.header import DOWNLOAD_AGAIN
from tokenmill.weights.gguf.metadata import Config, Metadata
from tokenmill.weights.gguf.reader import Readers
from tokenmill.weights.gguf.untuned import UNTUNED

_CHANGES_ANSWERS = re.compile(r"(?:scale|softcapping|clamp_kqv|alibi_bias|window|\.attn_factor)$")
"""Keys that alter a forward pass, unless they are 0 or 1."""


def config_of(meta: Metadata, readers: Readers) -> Config:
    """Raises `SetupError`."""
    path, name = meta.header.file, meta.architecture
    _refuse_other_uses(meta, sorted({*readers, *UNTUNED}))
    try:
        config = readers[name](meta).config if name in readers else UNTUNED[name](meta)
        config |= {
            "vocab_size": meta.shape("token_embd.weight")[0],
            "tie_word_embeddings": not meta.has("output.weight"),
            "bos_token_id": meta.header.metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": meta.header.metadata.get("tokenizer.ggml.eos_token_id"),
            "pad_token_id": None,
        }
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise SetupError(
            f"The metadata of {path} does not describe a working model ({error}). {DOWNLOAD_AGAIN}"
        ) from error
    for key in sorted(filter(_CHANGES_ANSWERS.search, meta.unread)):
        if meta(key) not in (0, 1):
            raise SetupError(
                f"{path} sets {name}.{key}, which Tokenmill does not apply in this family, so the "
                "answers would be wrong. Use the model's safetensors checkpoint."
            )
    return config


def _refuse_other_uses(meta: Metadata, known: list[str]) -> None:
    metadata = meta.header.metadata
    kind = metadata.get("general.type", "model")
    if meta.architecture == "clip":
        problem = "holds a vision tower (mmproj), and no language model"
    elif kind != "model":
        problem = f"is of the type {kind!r}, and not a whole model"
    elif meta("pooling_type", 0) or meta("attention.causal", True) is False:
        problem = "holds an embedding model, which does not generate text"
    elif meta.architecture not in known:
        raise SetupError(
            f"{meta.header.file} has the architecture {meta.architecture!r}. From GGUF, Tokenmill "
            f"reads {', '.join(known)}. Use the model's safetensors checkpoint."
        )
    elif any(name.startswith(("v.", "mm.")) for name in meta.header.tensors):
        problem = "also holds a vision tower, in a form that only Ollama reads"
    elif any(key.startswith("prism.hadamard.") for key in metadata):
        problem = "holds weights with a Hadamard rotation, which Tokenmill does not undo"
    else:
        return
    raise SetupError(f"{meta.header.file} {problem}. Choose another file.")
