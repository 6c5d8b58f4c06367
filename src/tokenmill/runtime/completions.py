"""A prediction's answers as OpenAI's `chat.completion` and `text_completion` objects."""

import secrets
import time
from array import array
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from itertools import accumulate, starmap
from typing import Any

from tokenmill.output.delta import Delta, ToolCallDelta
from tokenmill.output.logprobs import spelled
from tokenmill.processing.processor import ValidatedRequest

Json = dict[str, Any]

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "tool_call": "tool_calls"}
"""Every other end cuts the answer short, which OpenAI calls `length`."""
_OWN_FIELDS = (
    "seed",
    "prompt_logprobs",
    "rendered_prompt",
    "prompt_token_ids",
    "unenforced_keywords",
)
"""Metrics that go into the object too, since a pushed model's caller gets nothing else."""


class CompletionWriter:
    """Give it each answer's deltas in order: to `chunks` for a stream, or to `whole`."""

    def __init__(self, validated: ValidatedRequest, model: str) -> None:
        self._validated = validated
        self._is_chat = not validated.is_raw
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._offsets: dict[int, int] = {}
        """For each answer that has begun, the characters of its tokens so far."""
        self._byte_lists: dict[bytes, tuple[int, ...]] = {}
        """Shared tuples save memory, and keep a long reply out of the garbage collector's walk."""
        self._not_empty: set[int] = set()
        self._echoes: dict[int, tuple[str, Json]] = {}

    def echo(self, indices: range, text: str, first_id: int, scored: list[Json]) -> None:
        """Has these answers begin with their prompt. `scored` is from its second token on."""
        token = spelled(self._validated.output.token_bytes[first_id])
        entries = [{"token": token, "id": first_id, "logprob": None, "top": []}, *scored]
        lengths = [self._length(entry["id"]) for entry in entries]
        # Counted from the end, because a tokenizer may put a start token or a space before a text.
        offsets = [max(0, at) for at in accumulate(lengths, initial=len(text) - sum(lengths))]
        self._echoes |= dict.fromkeys(indices, (text, _columns(entries, offsets[:-1])))

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        choices = []
        fields = self._fields(index, delta)
        if self._is_chat:
            if not self._offsets:
                # The `openai` package's stream helper needs each answer opened, bare and in order.
                opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
                choices = [{"index": i} | opening for i in range(len(self._validated.requests))]
            if delta.content or fields:
                self._not_empty.add(index)
            # As in the whole answer, `content` is "" only where there is nothing else.
            has_words = delta.content or (delta.finish_reason and index not in self._not_empty)
            fields = {"delta": ({"content": delta.content} if has_words else {}) | fields}
        choices.append(self._choice(index, delta, fields))
        return [self._head | {"choices": [choice]} for choice in choices]

    def last_chunk(self, metrics: Mapping[str, Any]) -> Json:
        return self._head | {"choices": []} | _summary(metrics)

    def whole(self, deltas: Iterable[tuple[int, Delta]], metrics: Mapping[str, Any]) -> Json:
        """`metrics` is read once `deltas` has ended."""
        answers: dict[int, list[Delta]] = {}
        for index, delta in deltas:
            answers.setdefault(index, []).append(delta)
        choices = [self._whole_choice(i, _joined(answers[i])) for i in sorted(answers)]
        kind = {"object": "chat.completion"} if self._is_chat else {}
        return self._head | kind | {"choices": choices} | _summary(metrics)

    def _whole_choice(self, index: int, answer: Delta) -> Json:
        fields = self._fields(index, answer)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        if self._is_chat:
            content = answer.content or (None if fields else "")
            fields = {
                "message": {
                    "role": "assistant",
                    "content": content,
                    "refusal": None,
                    "annotations": [],
                }
                | fields
            }
        return self._choice(index, answer, fields)

    def _fields(self, index: int, delta: Delta) -> Json:
        # A completion goes on from its prompt, and its clients read `text` alone.
        fields: Json = {} if self._is_chat else {"text": delta.text}
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [self._call(index, call) for call in delta.tool_calls]
        return fields

    def _choice(self, index: int, delta: Delta, fields: Json) -> Json:
        prompt, before = self._echoes.pop(index, ("", {}))
        offset = self._offsets.setdefault(index, len(prompt))
        logprobs: Json | None = None
        if self._validated.output.logprobs and self._is_chat:
            logprobs = {
                "content": list(starmap(self._chat_logprob, delta.content_logprobs)),
                "refusal": None,
            }
        elif self._validated.output.logprobs:
            hidden = self._validated.output.hidden_ids
            lengths = (0 if e["id"] in hidden else self._length(e["id"]) for e in delta.logprobs)
            *offsets, self._offsets[index] = accumulate(lengths, initial=offset)
            logprobs = _columns(delta.logprobs, offsets)
            if prompt:
                logprobs = {name: before[name] + column for name, column in logprobs.items()}
        if prompt:
            fields["text"] = prompt + fields["text"]
        reason = delta.finish_reason and _FINISH_REASONS.get(delta.finish_reason, "length")
        if delta.is_cut:
            reason = "length"
        stop = {"stop_reason": delta.stop} if delta.stop else {}
        return {"index": index} | fields | {"logprobs": logprobs, "finish_reason": reason} | stop

    def _length(self, token_id: int) -> int:
        """The characters that begin in a token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._validated.output.token_bytes[token_id])

    def _chat_logprob(self, entry: Json, in_content: bytes) -> Json:
        token_bytes = self._validated.output.token_bytes
        top = [self._describe(token_bytes[other["id"]], other) for other in entry["top"]]
        return self._describe(in_content, entry) | {"top_logprobs": top}

    def _describe(self, data: bytes, entry: Json) -> Json:
        numbers = self._byte_lists.get(data) or self._byte_lists.setdefault(data, tuple(data))
        return {"token": spelled(data), "logprob": entry["logprob"], "bytes": numbers}

    def _call(self, index: int, call: ToolCallDelta) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        # Templates print the id, so a seeded conversation needs it to be the same each time.
        request = self._validated.requests[index]
        digest = blake2b(array("i", request.token_ids), digest_size=12)
        digest.update(b"%d %d" % (request.seed, call.index))
        return {
            "index": call.index,
            "id": f"call_{digest.hexdigest()}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


def _columns(entries: list[Json], offsets: list[int]) -> Json:
    """Log probabilities as a `text_completion` has them."""

    def top(entry: Json) -> dict[str, float]:
        # Where two tokens are spelled alike, the likelier one stays.
        likeliest: dict[str, float] = {}
        for token in (*entry["top"], entry):
            likeliest.setdefault(token["token"], token["logprob"])
        return likeliest

    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [None if entry["logprob"] is None else top(entry) for entry in entries],
        "text_offset": offsets,
    }


def _summary(metrics: Mapping[str, Any]) -> Json:
    usage = {
        "prompt_tokens": metrics["input_token_count"],
        "completion_tokens": metrics["output_token_count"],
        "total_tokens": metrics["input_token_count"] + metrics["output_token_count"],
        "prompt_tokens_details": {"cached_tokens": metrics["cached_token_count"]},
        "completion_tokens_details": {"reasoning_tokens": metrics["reasoning_token_count"]},
    }
    return {"usage": usage} | {name: metrics[name] for name in _OWN_FIELDS if name in metrics}


def _joined(deltas: list[Delta]) -> Delta:
    calls: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        for call in delta.tool_calls:
            calls.setdefault(call.index, []).append(call)
    return Delta(
        text="".join(delta.text for delta in deltas),
        content="".join(delta.content for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=[
            ToolCallDelta(index, parts[0].name, "".join(part.arguments for part in parts))
            for index, parts in calls.items()
        ],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        content_logprobs=[each for delta in deltas for each in delta.content_logprobs],
        finish_reason=deltas[-1].finish_reason,
        stop=deltas[-1].stop,
        is_cut=deltas[-1].is_cut,
    )
