"""Keeps a caller's spelling of a control token from becoming that token.

A template and the text inside it must be tokenized together, or the tokens at the seams would
differ from those that the model was trained on. So the text is quoted before it enters the
template: the first character of each control spelling becomes a marker that no caller can guess.
Whatever spellings the filled template then holds are its own.
"""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import cast

import tokenizers

# Digits pass unchanged through a template's JSON and case filters.
_SECRET = str(secrets.randbelow(9 * 10**23) + 10**23)
_QUOTED = f"{_SECRET}0"
_QUOTED_CHARACTER = re.compile(_QUOTED + r"(\d{7})")


def encode_off_the_gil(pipeline: tokenizers.Tokenizer, text: str) -> list[int]:
    """Only the batch call lets other threads run."""
    ids: list[int] = pipeline.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


class ControlTokens:
    def __init__(self, pipeline: tokenizers.Tokenizer, control_ids: Iterable[int]) -> None:
        self._pipeline = pipeline
        self._added = pipeline.get_added_tokens_decoder()
        self._ids = frozenset(control_ids)
        self._id_of = {self._added[token_id].content: token_id for token_id in self._ids}
        self._spelling = re.compile(_longest_of(sorted(self._id_of)) if self._id_of else "(?!)")
        self._beginnings = {s[:end] for s in self._id_of for end in range(1, len(s))}
        self._longest = max(map(len, self._id_of), default=0)

    def quote(self, text: str) -> str:
        starts = set()
        match = self._spelling.search(text)
        while match:
            starts.add(match.start())
            match = self._spelling.search(text, match.start() + 1)
        # The next piece of text could complete a spelling that this one begins.
        end = len(text.rstrip())
        tail = range(max(0, end - self._longest), end)
        starts.update(start for start in tail if text[start:end] in self._beginnings)
        pieces, done = [], 0
        for start in sorted(starts):
            pieces += [text[done:start], f"{_QUOTED}{ord(text[start]):07d}"]
            done = start + 1
        return "".join(pieces) + text[done:]

    @staticmethod
    def unquote(text: str) -> str:
        if _QUOTED not in text:
            return text
        return _QUOTED_CHARACTER.sub(lambda match: chr(int(match[1])), text)

    def encode(self, text: str) -> list[int]:
        """Quoted spellings become ordinary tokens, and the others control tokens."""
        if _QUOTED not in text:
            ids = encode_off_the_gil(self._pipeline, text)
            # A normalizer can turn a look-alike into the real spelling.
            if sum(map(self._ids.__contains__, ids)) <= len(self._spelling.findall(text)):
                return ids
        pipeline, real_ids = self._renamed
        text = self._spelling.sub(lambda match: _stand_in(self._id_of[match[0]]), text)
        ids = encode_off_the_gil(pipeline, self.unquote(text))
        return [real for token_id in ids for real in real_ids.get(token_id, (token_id,))]

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A pipeline that knows control tokens only by secret names, and what its ids stand for."""
        original = self._pipeline
        pipeline = tokenizers.Tokenizer(original.model)  # Shares the vocabulary.
        pipeline.normalizer = original.normalizer
        pipeline.pre_tokenizer = original.pre_tokenizer
        tokens: dict[int, tokenizers.AddedToken] = {}
        real_ids: dict[int, list[int]] = {}
        for token_id, token in self._added.items():
            tokens[token_id] = token
            if token_id in self._ids:
                tokens[token_id] = tokenizers.AddedToken(
                    _stand_in(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                # Some vocabularies can reach a control token by merging ordinary pieces.
                real_ids[token_id] = [
                    piece.id
                    for letter in token.content
                    for piece in original.model.tokenize(letter)
                ]
        pipeline.add_tokens(list(tokens.values()))
        for token_id, token in tokens.items():
            real_ids[cast(int, pipeline.token_to_id(token.content))] = [token_id]
        return pipeline, real_ids


def _longest_of(sorted_texts: list[str]) -> str:
    """A pattern shaped like a trie. A flat one would try thousands of tokens at each `<`."""
    branches = [
        re.escape(first) + _longest_of([text[1:] for text in texts]) if first else ""
        for first, texts in groupby(sorted_texts, lambda text: text[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"


def _stand_in(token_id: int) -> str:
    return f"<{_SECRET}1{token_id}>"
