"""A chat's answer as OpenAI's `response` object, and the events that build it."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from tokenmill.entrypoints.openai.blocks import Block, BlockWriter
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.entrypoints.responses.items import messages_of
from tokenmill.entrypoints.responses.store import Store
from tokenmill.entrypoints.responses.translation import ResponseRequest
from tokenmill.runtime.completions import Json

_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_EVENTS = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}
"""By the type of a part: its list in the item, and the names of its own events and its text's."""


class ResponseWriter(BlockWriter):
    def __init__(
        self, completion: Completion, request: ResponseRequest, store: Store, session: str = ""
    ) -> None:
        """`session` goes into the id, by which a router finds this server again."""
        super().__init__(completion)
        self._namespaced, self._store = request.namespaced, store
        self._token, self._numbers = secrets.token_hex(16), count()
        # Most clients show only a summary, and whoever asks for one gets the thinking there.
        has_summary = request.echo["reasoning"]["summary"] not in (None, "none")
        self._thinking_type = "summary_text" if has_summary else "reasoning_text"
        self._output: list[Json] = []
        first = completion.first_request
        self._head: Json = {
            "id": f"resp_{self._token}{session}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": completion.first_prediction.model_name,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            **{name: getattr(first.sampling, name) for name in _SAMPLING},
            "background": False,
            "service_tier": "default",
            "seed": first.seed,
        }
        self._echo = request.echo
        if request.echo["store"]:
            store.begin(self._head["id"], request.history, request.echo_bytes)

    def failure(self, error: ApiError) -> Iterator[Json]:
        fields = error.body["error"]
        # OpenAI's schema has these fields in the event, and that of Open Responses under `error`.
        yield fields | self._event("error", error=fields)
        self._head |= {"status": "failed", "error": {k: fields[k] for k in ("code", "message")}}
        yield self._event("response.failed", response=self._result())

    def _begin(self) -> Iterator[Json]:
        yield self._event("response.created", response=self._result())
        yield self._event("response.in_progress", response=self._result())

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            _, name, _ = _EVENTS[self._type_of(block)]
            yield self._about(block, f"{name}.added", part=self._part(block))

    def _grown(self, block: Block, piece: str, logprobs: list[Json]) -> Json:
        if block.kind == "call":
            return self._about(block, "function_call_arguments.delta", delta=piece)
        scores = {"logprobs": logprobs} if block.kind == "text" else {}
        return self._about(
            block, f"{_EVENTS[self._type_of(block)][2]}.delta", delta=piece, **scores
        )

    def _closed(self, block: Block, is_cut: bool) -> Iterator[Json]:
        item = self._item(block, "incomplete" if is_cut else "completed")
        if block.kind == "call":
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._about(block, "function_call_arguments.done", **call)
        else:
            part = self._part(block)
            key, name, text_name = _EVENTS[part["type"]]
            item[key] = [part]
            whole = {field: part[field] for field in ("text", "logprobs") if field in part}
            yield self._about(block, f"{text_name}.done", **whole)
            yield self._about(block, f"{name}.done", part=part)
        self._output.append(item)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _end(self, usage: Json) -> Iterator[Json]:
        if self._choice["finish_reason"] == "length":
            details = {"reason": "max_output_tokens"}
            self._head |= {"status": "incomplete", "incomplete_details": details}
        else:
            self._head |= {"status": "completed", "completed_at": int(time.time())}
        self._head["usage"] = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        if not self._store.finish(self._result(), messages_of(self._output)[0]):
            self._echo = self._echo | {"store": False}
        yield self._event(f"response.{self._head['status']}", response=self._result())

    def _result(self) -> Json:
        return self._head | self._echo | {"output": list(self._output)}

    def _item(self, block: Block, status: str) -> Json:
        """Without its part."""
        item = {"id": self._id_of(block), "status": status}
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": []}
        call = {"type": "function_call", "call_id": block.call_id, "arguments": block.text}
        return item | call | self._namespaced.get(block.name, {"name": block.name})

    def _part(self, block: Block) -> Json:
        part = {"type": self._type_of(block), "text": block.text}
        return part | (
            {"annotations": [], "logprobs": list(block.logprobs)} if block.kind == "text" else {}
        )

    def _type_of(self, block: Block) -> str:
        return "output_text" if block.kind == "text" else self._thinking_type

    def _id_of(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._token}{block.index}"

    def _about(self, block: Block, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        if block.kind != "call":
            place[f"{_EVENTS[self._type_of(block)][0]}_index"] = 0
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}
