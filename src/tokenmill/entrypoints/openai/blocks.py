"""What the APIs share that are a chat underneath, and give its answer as a list of blocks."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.errors import ApiError, bad_field
from tokenmill.entrypoints.openai.spellings import refuse_others
from tokenmill.inputs.messages import UNREAD_CONTENT
from tokenmill.runtime.completions import Json

_NOT_IN_BLOCKS = {"n", "logprobs", "top_logprobs", "prompt_logprobs", "dry_run"}
_CONTENT_KEYS = frozenset(
    {
        *UNREAD_CONTENT,
        *("content", "images", "refusal", "reasoning", "reasoning_content", "thinking", "source"),
        *("tool_calls", "function_call", "arguments", "args", "input", "parameters", "output"),
    }
)
"""Keys under which one API or another puts what the model is to see. Others are only labels."""


@dataclass(frozen=True, slots=True)
class Chat:
    body: Json
    """For the chat route, which judges its values and refuses the fields that it does not know."""
    field_names: dict[str, str]
    """The caller's name for each input, or item of one, that it calls otherwise."""


def with_one_answer(fields: Json) -> Json:
    """Refuses the chat's fields whose results have no place in blocks, and asks for the usage."""
    refuse_others(fields, fields.keys() - _NOT_IN_BLOCKS)
    for name in ("max_tokens", "max_output_tokens"):
        if fields.get(name) == 0:  # A chat's error would advise prompt_logprobs.
            raise bad_field(name, f"{name} should be at least 1. Raise it.")
    return fields | {"stream_options": {"include_usage": True}}


def refuse_unread(given: object, place: str, read: str) -> None:
    """For a message or a block whose content is under the key `read`. A copy of it is no loss."""
    if isinstance(given, dict):
        for key in sorted(_CONTENT_KEYS.intersection(given) - {read}):
            if given[key] and given[key] != given.get(read):
                advice = f"Put it in {read}, or in a block or an item of its own."
                raise bad_field(place, f"{place} has {key}, which is not read there. {advice}")


def content_of(parts: list[Json]) -> object:
    """Some templates print a list otherwise than a string, and agents switch between the two."""
    match parts:
        case [{"type": "text", "text": text}]:
            return text
    return parts


@dataclass(slots=True)
class Block:
    index: int
    kind: Literal["thinking", "text", "call"]
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)
    """They join to the text, or to a call's arguments."""
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Reads a completion that has started, once: as `events` or as a `whole`.

    One block is open at a time. A subclass gives its API's events for each change.
    """

    def __init__(self, completion: Completion) -> None:
        self._completion = completion
        self._blocks: list[Block] = []
        self._choice: Json = {}
        """The last one, which says how the answer ended."""

    async def whole(self) -> Json:
        reply = await self._completion.whole()
        [choice] = reply["choices"]
        for _ in (*self._read(choice["message"], choice), *self._finish(reply)):
            pass
        return self._result()

    async def events(self, chunks: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        async with aclosing(chunks):
            for event in self._begin():
                yield event
            async for chunk in chunks:
                choice = chunk["choices"] and chunk["choices"][0]
                for event in self._read(choice["delta"], choice) if choice else self._finish(chunk):
                    yield event

    def _read(self, said: Json, choice: Json) -> Iterator[Json]:
        self._choice = choice
        calls = said.get("tool_calls", [])
        if calls and "id" not in calls[0]:  # The open call ends before any held-back text comes.
            yield from self._grow(calls[0]["function"]["arguments"])
            calls = calls[1:]
        if thinking := said.get("reasoning_content"):
            yield from self._say("thinking", thinking, [])
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        if said.get("content") or logprobs:
            yield from self._say("text", said.get("content") or "", logprobs)
        for call in calls:
            function = call["function"]
            yield from self._open(Block(len(self._blocks), "call", function["name"], call["id"]))
            yield from self._grow(function["arguments"])

    def _say(
        self, kind: Literal["thinking", "text"], piece: str, logprobs: list[Json]
    ) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(Block(len(self._blocks), kind))
        yield from self._grow(piece, logprobs)

    def _open(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1], is_cut=False)
        self._blocks.append(block)
        yield from self._opened(block)

    def _grow(self, piece: str, logprobs: list[Json] | None = None) -> Iterator[Json]:
        if piece or logprobs:
            block = self._blocks[-1]
            block.pieces.append(piece)
            block.logprobs += logprobs or []
            yield self._grown(block, piece, logprobs or [])

    def _finish(self, summary: Json) -> Iterator[Json]:
        if not self._blocks:  # Clients take the first block without looking.
            yield from self._open(Block(0, "text"))
        yield from self._closed(self._blocks[-1], self._choice["finish_reason"] == "length")
        yield from self._end(summary["usage"])

    @abstractmethod
    def failure(self, error: ApiError) -> Iterator[Json]:
        """The last events of a stream that has failed."""

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, piece: str, logprobs: list[Json]) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block, is_cut: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, usage: Json) -> Iterator[Json]:
        """`usage` is the chat's."""

    @abstractmethod
    def _result(self) -> Json: ...
