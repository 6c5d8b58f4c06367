"""From the inputs of an embedding or a reranking to the texts that the engine takes."""

import math
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tokenmill.backends.step import Ints
from tokenmill.errors import Code, RequestError
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.schema import TEXT_INPUTS, Inputs, read_inputs
from tokenmill.models.protocol import Floats, Text

if TYPE_CHECKING:
    from tokenmill.models.pooling.recipe import Recipe
    from tokenmill.tokenizer.texts import TextTokenizer

MAX_TEXTS = 2048
MAX_CHARACTERS = 8_000_000
MAX_TOKENS = 1 << 20
MAX_NUMBERS = 1 << 22
"""These four are for all of a request's texts, and for all of its results."""
CHARACTERS_PER_TOKEN = 32
"""A text with more for each token of the context is too long without being tokenized."""

_CHARACTERS_AT_ONCE = 1 << 17
_SPARE_TOKENS = 100
"""A cut through a word changes its tokens, and WordPiece gives a word at most this many."""
_LEAST_LENGTH = 1e-12
_HARMLESS = {"truncate", "cache_salt", "seed", "output_format"}
_PROMPT_SYNONYMS = ({"query", "search_query"}, {"document", "search_document", "passage", "corpus"})


@dataclass(frozen=True, slots=True)
class TextRequest:
    texts: list[str]
    query: str | None
    prompt: str
    truncate: str
    dimensions: int | None
    is_limited: bool


class TextProcessor:
    """Safe on any thread. Raises `RequestError`."""

    def __init__(
        self, tokenizer: "TextTokenizer", recipe: "Recipe", max_tokens: int, width: int
    ) -> None:
        self._tokenizer, self._recipe, self._width = tokenizer, recipe, width
        self.max_tokens = max_tokens
        self.max_texts = min(MAX_TEXTS, MAX_NUMBERS // width)
        self.max_characters = CHARACTERS_PER_TOKEN * max_tokens
        self._widest = self.max_characters + _CHARACTERS_AT_ONCE
        self._room = max_tokens - tokenizer.num_special

    def validate(self, given: Mapping[str, object], is_limited: bool) -> TextRequest:
        if is_limited and isinstance(texts := given.get("texts"), list):
            self._check_count(texts)  # Before each one is looked at.
        if given.get("truncate") is True:
            given = {**given, "truncate": self._tokenizer.truncation_side}
        inputs = read_inputs(given)
        _refuse_others(inputs)
        if is_limited:
            self._check_size(inputs.texts)
        if self._recipe.task == "rerank" and inputs.query is None:
            raise RequestError(
                Code.PROMPT_REQUIRED, "query is empty. Say what to rank the texts for."
            )
        if inputs.dimensions and self._recipe.task == "rerank":
            raise invalid(
                "dimensions is for embeddings, and a reranker gives scores. Leave it out."
            )
        if (inputs.dimensions or 0) > self._width:
            raise invalid(
                f"dimensions should be at most {self._width}, which the model's vectors have."
            )
        prompt = self._prompt(inputs.prompt_name)
        return TextRequest(
            inputs.texts, inputs.query, prompt, inputs.truncate, inputs.dimensions, is_limited
        )

    def tokenize(
        self, request: TextRequest, tokens_per_text: int | None = None
    ) -> Iterator[list[Text]]:
        """In parts, which bounds the tokenizer's memory and lets other requests take a turn."""
        tokenizer, prompt, query = self._tokenizer, request.prompt, None
        num_tokens = num_characters = 0
        num_prompt = len(tokenizer.encode(prompt)) if prompt else 0
        if request.query is not None:
            (query,), _ = self._encode(request, prompt, {"query": request.query})
            prompt = ""
        skips = num_prompt and not self._recipe.includes_prompt
        num_skipped = len(tokenizer.start_ids) + num_prompt if skips else 0
        for indices in _parts(request.texts, self._widest):
            named = {f"texts[{index}]": request.texts[index] for index in indices}
            encoded, num_widened = self._encode(request, prompt, named)
            num_characters += num_widened
            if request.is_limited:
                _check_characters(num_characters)
            texts = []
            for ids, name in zip(encoded, named, strict=True):
                parts = [ids] if query is None else [query, ids[:tokens_per_text]]
                parts = self._fit(request, parts, name, num_prompt)
                texts.append(Text(*tokenizer.framed(*parts), num_skipped))
                if not len(texts[-1].token_ids):
                    raise RequestError(Code.PROMPT_REQUIRED, f"{name} has no tokens. Leave it out.")
                num_tokens += len(texts[-1].token_ids)
                if request.is_limited and num_tokens > MAX_TOKENS:
                    raise invalid(f"texts has more than {MAX_TOKENS} tokens. Split the request.")
            yield texts

    def finish(self, request: TextRequest, results: Floats) -> Floats:
        """Gives the scores, or the vectors. Only the model's own cut comes after normalizing."""
        if self._recipe.task == "rerank":
            return results[:, 0]
        vectors = np.ascontiguousarray(results[:, : request.dimensions])
        if self._recipe.normalizes:
            for vector in vectors:
                vector /= max(math.sqrt(np.square(vector).sum()), _LEAST_LENGTH)
        return np.ascontiguousarray(vectors[:, : request.dimensions or self._recipe.dimensions])

    def _check_count(self, texts: Sized) -> None:
        if len(texts) > self.max_texts:
            raise invalid(f"texts has more than {self.max_texts} items. Split the request.")

    def _check_size(self, texts: list[str]) -> None:
        self._check_count(texts)
        if not texts:
            raise RequestError(Code.PROMPT_REQUIRED, "texts is empty. Give at least one text.")
        _check_characters(sum(min(len(text), self.max_characters) for text in texts))

    def _prompt(self, name: str | None) -> str:
        """A query or a document for which the model has no prompt gets none."""
        prompts = self._recipe.prompts
        if name is None:
            return self._recipe.default_prompt
        synonyms = next((each for each in _PROMPT_SYNONYMS if name in each), set())
        if name not in prompts and not synonyms:
            known = ", ".join(dict.fromkeys(["query", "document", *prompts]))
            raise invalid(f"prompt_name should be one of this model's: {known}.")
        return next(filter(None, map(prompts.get, [name, *sorted(synonyms)])), "")

    def _encode(
        self, request: TextRequest, prompt: str, named: dict[str, str]
    ) -> tuple[list[Ints], int]:
        """Reads further where a cut leaves too few tokens, and counts the characters of those."""
        most, enough, num_widened = self.max_characters, self._room + _SPARE_TOKENS, 0
        short = [prompt + self._short(request, text, name, most) for name, text in named.items()]
        encoded = self._tokenizer.encode_all(short)
        for index, (name, text) in enumerate(named.items()):
            if len(text) > most and len(encoded[index]) < enough:
                wide = self._short(request, text, name, self._widest)
                (encoded[index],) = self._tokenizer.encode_all([prompt + wide])
                num_widened += len(wide)
                if len(wide) < len(text) and len(encoded[index]) < enough:
                    raise RequestError(
                        Code.PROMPT_TOO_LONG,
                        f"{name} has too few tokens in {len(wide)} characters to be truncated. "
                        "Shorten it, or take out its padding.",
                    )
        return encoded, num_widened

    def _short(self, request: TextRequest, text: str, name: str, most: int) -> str:
        if len(text) > most and request.truncate == "off":
            raise _too_long(f"{name} has {len(text)} characters, and the limit is {most}")
        return text[-most:] if request.truncate == "left" else text[:most]

    def _fit(
        self, request: TextRequest, parts: list[Ints], name: str, num_prompt: int
    ) -> list[Ints]:
        if (length := sum(map(len, parts))) <= self._room:
            return parts
        if request.truncate == "off":
            subject = name if len(parts) == 1 else f"{name}, with the query,"
            total = length + self._tokenizer.num_special
            raise _too_long(f"{subject} has {total} tokens, and the limit is {self.max_tokens}")
        sizes = _longest_first([len(ids) for ids in parts], self._room)
        if request.truncate != "left":
            return [ids[:size] for ids, size in zip(parts, sizes, strict=True)]
        # A model that itself cuts on the left loses its prompt in sentence-transformers too.
        kept = [0 if self._tokenizer.truncation_side == "left" else min(num_prompt, sizes[0]), 0]
        return [
            np.delete(ids, slice(start, start + len(ids) - size))
            for ids, size, start in zip(parts, sizes, kept, strict=False)
        ]


def _check_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise invalid(f"texts has more than {MAX_CHARACTERS} characters. Split the request.")


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """As the tokenizers library cuts a pair: the longer, until both have half of the room."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def _parts(texts: list[str], longest: int) -> Iterator[range]:
    start = size = 0
    for index, text in enumerate(texts, 1):
        size += min(len(text), longest)
        if size >= _CHARACTERS_AT_ONCE or index == len(texts):
            yield range(start, index)
            start, size = index, 0


def _refuse_others(inputs: Inputs) -> None:
    """A web form sends every default, so only another value counts as given."""
    for name in sorted(inputs.model_fields_set - TEXT_INPUTS - _HARMLESS):
        if getattr(inputs, name) != Inputs.model_fields[name].get_default(
            call_default_factory=True
        ):
            raise invalid(f"{name} is for generating, and cannot go with texts. Leave it out.")


def _too_long(fact: str) -> RequestError:
    return RequestError(Code.PROMPT_TOO_LONG, f"{fact}. Shorten it, or set truncate to right.")
