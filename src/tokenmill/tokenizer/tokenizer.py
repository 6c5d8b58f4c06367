"""A checkpoint's tokenizer: text to token ids, token ids to bytes, and the tokens with a role."""

from copy import copy
from datetime import date
from pathlib import Path
from typing import Self

from tokenmill.tokenizer.control_tokens import ControlTokens, encode_off_the_gil
from tokenmill.tokenizer.gguf import read_gguf_tokenizer
from tokenmill.tokenizer.pretrained import TokenizerFiles, read_tokenizer_files
from tokenmill.tokenizer.token_bytes import Decoding, TokenBytes
from tokenmill.weights.gguf.header import is_gguf


class Tokenizer:
    """Safe on any thread."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._pipeline = pipeline = files.pipeline
        # The cache of words takes up to 4.6 MiB on each thread, to save a tenth of the time.
        if resize_cache := getattr(pipeline.model, "_resize_cache", None):
            resize_cache(0)
        self.named_tokens = files.named_tokens
        self.chat_templates = files.chat_templates
        self.template_date: date | None = None
        """What a chat template gets as today's date, if the operator has fixed it."""
        self.starts_chats = files.starts_chats
        self.token_bytes = TokenBytes(pipeline)
        self.vocab_size: int = pipeline.get_vocab_size()
        """May be less than the model's, whose embedding table is often padded."""

        added = pipeline.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)

        own_end = pipeline.token_to_id(files.named_tokens.get("eos_token", ""))
        end_ids = [*files.configured_end_ids, *([] if own_end is None else [own_end])]
        self.end_ids = tuple(dict.fromkeys(i for i in end_ids if i >= 0))

        sample = pipeline.encode("a")
        self.start_ids = tuple(sample.ids[: sample.special_tokens_mask.index(0)])
        """What the tokenizer puts before a text. What it puts after is no part of a prompt."""

    def with_templates(self, chat_templates: dict[str, str]) -> Self:
        """A copy that shares the vocabulary."""
        other = copy(self)
        other.chat_templates = chat_templates
        return other

    def encode(self, text: str) -> list[int]:
        """Control tokens are real, and none is added."""
        return encode_off_the_gil(self._pipeline, text)

    def decode(self, ids: list[int]) -> str:
        """Control tokens are spelled out."""
        if self.token_bytes.decoding is Decoding.BYTE_LEVEL:
            return b"".join(map(self.token_bytes.__getitem__, ids)).decode(errors="replace")
        return str(self._pipeline.decode(ids, skip_special_tokens=False))

    def with_start(self, ids: list[int]) -> list[int]:
        has_start = tuple(ids[: len(self.start_ids)]) == self.start_ids
        return ids if has_start else [*self.start_ids, *ids]

    def control_tokens(self, template_text: str = "") -> ControlTokens:
        """The special tokens, and the added tokens that a template uses to mark turns."""
        markers = {
            token_id
            for token_id, spelling in self.added_tokens.items()
            if len(spelling.strip()) > 2 and spelling in template_text
        }
        return ControlTokens(self._pipeline, self.special_ids | markers)


def load_tokenizer(model: Path) -> Tokenizer:
    """Raises `SetupError`. Never runs code from the checkpoint."""
    return Tokenizer(read_gguf_tokenizer(model) if is_gguf(model) else read_tokenizer_files(model))
