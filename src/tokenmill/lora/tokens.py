"""Whether an adapter with its own tables can do with the served model's tokenizer."""

import json
from contextlib import suppress
from pathlib import Path

from tokenmill.lora.base import TABLES
from tokenmill.lora.config import quoted
from tokenmill.lora.fit import Fit
from tokenmill.tokenizer.tokenizer import Tokenizer

_MAX_LIST_BYTES = 4 * 2**20


def why_not_batched(fit: Fit, served: Tokenizer | None) -> str | None:
    """Why an adapter cannot be one of many. It would share the `served` tokenizer."""
    return (served and _other_tokens(fit, served)) or fit.obstacle


def _other_tokens(fit: Fit, served: Tokenizer) -> str | None:
    """A token for padding is never read or written, so its rows can be left out."""
    tables = [fit.changes[each] for each in TABLES if each in fit.changes]
    if not tables:
        return None
    if (added := _added_tokens(fit.saved.folder)) is not None:
        new = (token for id_, token in added.items() if served.added_tokens.get(id_) != token)
        return next((f"adds the token {quoted(token)}" for token in new), None)
    num_new = (fit.vocab_size or 0) - served.vocab_size
    could_learn = any(each.factors or fit.saved.is_trained(each) for each in tables)
    trains_new = any(id_ >= served.vocab_size for each in tables for id_ in each.token_ids)
    return "adds tokens" if trains_new or num_new > (0 if could_learn else 1) else None


def _added_tokens(folder: Path) -> dict[int, str] | None:
    """Those that are not for padding alone. None if the folder does not say."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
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
        return {each["id"]: each["content"] for each in listed if each["content"] != padding}
    return None
