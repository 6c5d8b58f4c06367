"""Whether an adapter can do with the served model's tokenizer."""

import json
from contextlib import suppress
from pathlib import Path

from tokenmill.errors import SetupError
from tokenmill.lora.base import EMBEDDING, TABLES
from tokenmill.lora.config import quoted
from tokenmill.lora.fit import Fit
from tokenmill.tokenizer.pretrained import read_chat_templates
from tokenmill.tokenizer.tokenizer import Tokenizer

_MAX_LIST_BYTES = 4 * 2**20


def why_not_batched(fit: Fit, served: Tokenizer | None) -> str | None:
    """Why an adapter cannot be one of many. It would share the `served` tokenizer."""
    return (served and _other_tokens(fit, served)) or fit.obstacle


def _other_tokens(fit: Fit, served: Tokenizer) -> str | None:
    """A token for padding is never read or written, so its rows can be left out."""
    tables = [fit.changes[each] for each in TABLES if each in fit.changes]
    if (added := _added_tokens(fit.saved.folder)) is not None:
        new = {id_: e for id_, e in added.items() if not _is_known(id_, e, served)}
        info = fit.base.info(EMBEDDING) if tables else None
        num_rows, template = fit.vocab_size or (info.shape[0] if info else 0), _templates(fit)
        # With no table of its own, it may still have given a meaning to the base's spare rows.
        used = (token for id_, token in new.items() if id_ < num_rows or token in template)
        return next((f"adds the token {quoted(token)}" for token in used), None)
    num_new = (fit.vocab_size or 0) - served.vocab_size
    could_learn = any(each.factors or fit.saved.is_trained(each) for each in tables)
    trains_new = any(id_ >= served.vocab_size for each in tables for id_ in each.token_ids)
    return "adds tokens" if trains_new or num_new > (0 if could_learn else 1) else None


def _is_known(token_id: int, token: str, served: Tokenizer) -> bool:
    """A GGUF file spells SentencePiece's mark as a space, and may not list the token as added."""
    spellings = token, token.replace("\u2581", " ")
    if token_id in served.added_tokens:
        return served.added_tokens[token_id] in spellings
    return 0 <= token_id < served.vocab_size and served.decode([token_id]) in spellings


def _templates(fit: Fit) -> str:
    with suppress(SetupError):
        return "".join(read_chat_templates(fit.saved.folder).values())
    return ""


def _added_tokens(folder: Path) -> dict[int, str] | None:
    """The added tokens that are not for padding alone, or None if the folder does not say."""
    with suppress(
        OSError, ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError
    ):
        # The list comes first, and parsing the vocabulary after it would hold the GIL for long.
        with (folder / "tokenizer.json").open(encoding="utf-8") as file:
            text = file.read(_MAX_LIST_BYTES)
        listed, _ = json.JSONDecoder().raw_decode(
            text, text.index("[", text.index('"added_tokens"'))
        )
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        named = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token")
        }
        padding = named.pop("pad_token", None)
        padding = None if padding in named.values() else padding
        return {int(e["id"]): str(e["content"]) for e in listed if e["content"] != padding}
    return None
