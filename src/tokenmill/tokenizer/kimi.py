"""Reads Kimi's vocabulary. Its checkpoints keep the rest of their tokenizer in Python code."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenmill.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.tokenizer.token_bytes import ALPHABET

_FILE = "tiktoken.model"
_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")


def read_kimi(folder: Path, settings: dict[str, Any]) -> Tokenizer | None:
    """None for any other tokenizer. `settings` are those of tokenizer_config.json."""
    code = str(settings.get("auto_map"))
    if not any(each in code for each in _CLASSES) or not (folder / _FILE).is_file():
        return None
    letters = {byte: letter for letter, byte in ALPHABET.items()}
    lines = (line.split() for line in (folder / _FILE).read_bytes().splitlines() if line)
    vocab = {b64decode(e).decode("latin-1").translate(letters): int(rank) for e, rank in lines}
    added = {int(id_): each for id_, each in settings["added_tokens_decoder"].items()}
    if list(vocab.values()) != list(range(min(added))):
        raise ValueError(f"{_FILE} has {len(vocab)} of {min(added)} tokens")
    # tiktoken joins the two neighbours that make the earliest token.
    halves = ((token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    pipeline = PRE_TOKENIZERS["kimi-k2"].pipeline(vocab, merges)
    # The library numbers them as they come.
    for id_ in range(len(vocab), max(added) + 1):
        token = added.get(id_, {"content": f"<|reserved_token_{id_}|>"})
        is_special = token.get("special", True)
        pipeline.add_tokens([AddedToken(token["content"], normalized=False, special=is_special)])
    return pipeline
