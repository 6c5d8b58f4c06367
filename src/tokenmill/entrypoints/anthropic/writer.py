"""A chat's answer as Anthropic's `message` object, and the events that build it."""

import secrets
from collections.abc import Iterator
from json import JSONDecodeError

from tokenmill.entrypoints.anthropic.errors import error_body
from tokenmill.entrypoints.openai.blocks import Block, BlockWriter
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.output.tool_calls import parse_arguments
from tokenmill.runtime.completions import Json

_SIGNATURE = "unsigned"
"""Clients send back only thinking that has a signature. Nothing checks it."""
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_NO_END = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_UNCOUNTED = dict.fromkeys(
    ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
)


class MessageWriter(BlockWriter):
    def __init__(self, completion: Completion) -> None:
        super().__init__(completion)
        request = completion.first_request
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": completion.first_prediction.model_name,
            "content": [],
            **_NO_END,
            "usage": _usage(len(request.token_ids), 0, 0),
            "seed": request.seed,
        }

    def failure(self, error: ApiError) -> Iterator[Json]:
        yield error_body(error)

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message}

    def _opened(self, block: Block) -> Iterator[Json]:
        empty = _content(block) | ({"signature": ""} if block.kind == "thinking" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grown(self, block: Block, piece: str, logprobs: list[Json]) -> Json:
        kind, key = _DELTAS[block.kind]
        return _delta(block, {"type": kind, key: piece})

    def _closed(self, block: Block, is_cut: bool) -> Iterator[Json]:
        if block.kind == "thinking":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, usage: Json) -> Iterator[Json]:
        end: Json = _NO_END | {"stop_reason": _STOP_REASONS[self._choice["finish_reason"]]}
        if self._completion.first_prediction.outcome == "context":
            end["stop_reason"] = "model_context_window_exceeded"
        elif end["stop_reason"] == "end_turn" and (stop := self._choice.get("stop_reason")):
            end |= {"stop_reason": "stop_sequence", "stop_sequence": stop}
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        counts = _usage(usage["prompt_tokens"], cached, usage["completion_tokens"])
        self._message = self._message | end | {"usage": counts}
        yield {"type": "message_delta", "delta": end, "usage": counts}
        yield {"type": "message_stop"}

    def _result(self) -> Json:
        return self._message | {"content": list(map(_content, self._blocks))}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _content(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text, "citations": None}
    try:
        arguments = parse_arguments(block.text)
    except JSONDecodeError:  # The call has only begun, or a limit has cut it short.
        arguments = {}
    call = {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    return call | {"caller": {"type": "direct"}}


def _usage(num_prompt: int, num_cached: int, num_output: int) -> Json:
    """Here `input_tokens` leaves out those from the cache."""
    return _UNCOUNTED | {
        "input_tokens": num_prompt - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": num_output,
    }
