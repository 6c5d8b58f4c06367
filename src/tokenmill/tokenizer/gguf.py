"""Builds the tokenizer that a GGUF file's metadata describes."""

import logging
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tokenmill.errors import SetupError
from tokenmill.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tokenmill.tokenizer.pretrained import TokenizerFiles, read_template
from tokenmill.weights.gguf.companions import TEMPLATE, companions_of
from tokenmill.weights.gguf.header import Header, read_header
from tokenmill.weights.side_files import DOWNLOAD_AGAIN

_PREFIX = "tokenizer.ggml."
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_END_SPELLINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|end|>", "<|return|>", "<|call|>"),
    "[e~[",
}
"""A file has room for three end tokens, and most name one. llama.cpp too goes by spelling."""

log = logging.getLogger(__name__)


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_gguf_tokenizer(path: Path) -> TokenizerFiles:
    header = read_header(path)
    try:
        files = _Builder(header).build()
    except SetupError:
        raise
    except Exception as error:  # The Rust library raises plain Exceptions.
        raise SetupError(
            f"The tokenizer in {path} cannot be read ({error}). {DOWNLOAD_AGAIN}"
        ) from error
    folder, companions = companions_of(path)
    if name := companions.find(TEMPLATE):
        if companions.is_alone or not files.chat_templates:
            return replace(files, chat_templates={"default": read_template(folder / name)})
        log.warning(
            "%s is not used, since it may be another model's in that folder. To use it, name it in "
            "TOKENMILL_CHAT_TEMPLATE.",
            folder / name,
        )
    return files


def check_tokenizer(header: Header) -> None:
    """Refuses a kind that is not known, without reading the vocabulary."""
    model = header.metadata.get(f"{_PREFIX}model")
    splitting = header.metadata.get(f"{_PREFIX}pre") or "default"
    if model not in ("gpt2", "llama", "gemma4"):
        unknown = f"a tokenizer of the kind {model!r}" if model else "no tokenizer"
    elif model == "gpt2" and str(splitting) not in PRE_TOKENIZERS:
        is_named = splitting != "default"
        unknown = f"the pre-tokenizer {splitting!r}" if is_named else "no named pre-tokenizer"
    else:
        return
    raise SetupError(
        f"{header.file} has {unknown}, so Tokenmill cannot split text as the model expects. "
        "Convert the model again, or use its safetensors checkpoint."
    )


class _Builder:
    def __init__(self, header: Header) -> None:
        check_tokenizer(header)
        self._header = header
        tokens = header.array(f"{_PREFIX}tokens")
        self._tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens)]
        self._kinds = header.array(f"{_PREFIX}token_type") or [_Kind.NORMAL] * len(tokens)
        if len(self._kinds) != len(tokens) or _Kind.NORMAL not in self._kinds:
            raise ValueError("its tokens and their types do not match")
        self._named = {
            name: id_
            for name, key in (_NAMED | {"eot": "eot", "eom": "eom"}).items()
            if (id_ := self._get(f"{key}_token_id", -1)) in range(len(tokens))
        }
        # Fine-tunes often leave their end token marked as text.
        for name, id_ in self._named.items():
            if name != "pad" and self._tokens[id_].startswith("<"):
                self._kinds[id_] = _Kind.CONTROL
        # As in a tokenizer.json, the added tokens at the end stay out of the BPE model.
        size = len(tokens) - self._kinds[::-1].index(_Kind.NORMAL)
        while size < len(tokens) and self._kinds[size] == _Kind.BYTE:
            size += 1
        self._vocab = dict(zip(self._tokens, range(size), strict=False))
        if len(set(self._tokens)) < len(tokens):
            raise ValueError("it has the same token twice")

    def build(self) -> TokenizerFiles:
        is_byte_level = self._get("model") == "gpt2"
        pipeline, add_bos = self._byte_level() if is_byte_level else (self._sentencepiece(), True)
        added = self._added_tokens()
        pipeline.add_tokens(list(added.values()))
        if self._get("add_bos_token", add_bos) and "bos" in self._named:
            start = {"id": "bos", "ids": [self._named["bos"]], "tokens": ["bos"]}
            pipeline.post_processor = processors.TemplateProcessing(
                "bos $A", special_tokens=[start]
            )

        spelled = {token.content: id_ for id_, token in added.items()}
        # gpt-oss ends each message of a turn with <|end|>.
        spellings = _END_SPELLINGS - ({"<|end|>"} if "<|return|>" in spelled else set())
        end_ids = [self._named[name] for name in ("eos", "eot", "eom") if name in self._named]
        end_ids += sorted(spelled[spelling] for spelling in spellings & spelled.keys())
        keys = {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }
        metadata = self._header.metadata
        return TokenizerFiles(
            pipeline,
            {f"{name}_token": self._tokens[i] for name, i in self._named.items() if name in _NAMED},
            end_ids,
            {name: str(metadata[key]) for name, key in keys.items() if metadata.get(key)},
            # As in llama.cpp, which Unsloth counts on when it takes the token out of the template.
            starts_chats=True,
        )

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        rule = PRE_TOKENIZERS[self._get("pre")]
        pipeline = rule.pipeline(self._vocab, self._listed_merges())
        if self._get("normalizer.nfc", rule.nfc):
            pipeline.normalizer = normalizers.NFC()
        return pipeline, rule.add_bos

    def _sentencepiece(self) -> Tokenizer:
        has_merges = self._get("model") == "gemma4"
        merges = self._listed_merges() if has_merges else self._merges_by_score()
        unknown = self._tokens[self._named["unk"]] if "unk" in self._named else "<unk>"
        options = {"unk_token": unknown} if unknown in self._vocab else {}
        pipeline = Tokenizer(
            models.BPE(self._vocab, merges, fuse_unk=True, byte_fallback=True, **options)
        )
        has_prefix = self._get("add_space_prefix", not has_merges)
        scheme = self._get("metaspace.prepend_scheme", "always") if has_prefix else "never"
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        pipeline.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * has_prefix])
        return pipeline

    def _listed_merges(self) -> list[tuple[str, str]]:
        if not (listed := self._header.array(f"{_PREFIX}merges")):
            raise ValueError("it has no merges")
        # The converter respells some added tokens, and leaves their merges in.
        vocab, merges = self._vocab, (merge.partition(" ") for merge in listed)
        return [(a, b) for a, _, b in merges if a in vocab and b in vocab and a + b in vocab]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        scores = self._header.array(f"{_PREFIX}scores") or [0.0] * len(self._tokens)
        ids = [id_ for id_, kind in enumerate(self._kinds) if kind == _Kind.NORMAL]
        # Runs of spaces share one score. Longer left halves first then joins them from the left.
        pieces = (self._tokens[id_] for id_ in sorted(ids, key=lambda id_: -scores[id_]))
        vocab = self._vocab
        return [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in vocab and piece[cut:] in vocab
        ]

    def _added_tokens(self) -> dict[int, AddedToken]:
        """Gives them in the order of their ids, since the library numbers them as they come."""
        kinds, size = self._kinds, len(self._vocab)
        end = len(kinds)
        while kinds[end - 1] == _Kind.UNUSED:  # Padding, up to the embedding table's size.
            end -= 1
        marked = (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        # Phi-3's markers take the white space after them, which its file does not say.
        is_phi3 = self._header.metadata.get("general.architecture") == "phi3"
        strips = is_phi3 and self._get("model") == "llama"
        return {
            id_: AddedToken(
                self._tokens[id_],
                rstrip=strips and self._tokens[id_] not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=kinds[id_] != _Kind.USER_DEFINED,
            )
            for id_ in range(end)
            if id_ >= size or kinds[id_] in marked
        }

    def _get(self, key: str, default: Any = None) -> Any:
        return self._header.metadata.get(_PREFIX + key, default)
