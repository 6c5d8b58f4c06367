"""One request's output as the caller gets it: pieces of text, then the facts about them."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.errors import as_request_error
from tokenmill.output.delta import Delta, ToolCallDelta
from tokenmill.output.detokenizer import new_detokenizer
from tokenmill.output.logprobs import logprobs_entry
from tokenmill.output.options import OutputOptions
from tokenmill.output.stops import StopScanner
from tokenmill.output.tool_calls import CallSplitter


class OutputProcessor:
    """Iterate it once, plainly or with `async for`. The last delta has a finish reason.

    Tokens that are already waiting come as one delta. A stop string or an error cancels the
    generation. Only `RequestError` is raised.
    """

    def __init__(self, options: OutputOptions, generation: Generation) -> None:
        self.finish_reason: str | None = None
        """The engine's reason (`cancelled` among them), `stop` or `tool_call`."""
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.logprobs: list[dict[str, Any]] | None = [] if options.logprobs else None
        self.tool_calls: list[dict[str, Any]] = []
        self._options = options
        self._generation = generation
        self._detokenizer = new_detokenizer(options.token_bytes)
        self._stops = StopScanner(options.stops, options.include_stop) if options.stops else None
        self._calls = CallSplitter(options.call_format) if options.call_format else None

    def __iter__(self) -> Iterator[Delta]:
        for update in self._generation:
            yield self.process(update)
            if self.finish_reason:
                return

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async for update in self._generation:
            yield self.process(update)
            if self.finish_reason:
                return

    def process(self, update: Update) -> Delta:
        num_before = self.num_output_tokens
        try:
            text = self._read(update.tokens)
            if update.finish_reason and not self.finish_reason:
                text += self._finish(update.finish_reason)
        except Exception as error:
            self._generation.cancel()
            coded = as_request_error(error, "turning tokens into text")
            raise coded from coded.__cause__
        if self.finish_reason and not update.finish_reason:
            self._generation.cancel()
        calls = [
            ToolCallDelta(index, call["name"], json.dumps(call["arguments"], ensure_ascii=False))
            for index, call in enumerate(self.tool_calls)
        ]
        logprobs = (self.logprobs or [])[num_before:]
        return Delta(text, text, "", calls, logprobs, self.finish_reason)

    def _read(self, tokens: list[Token]) -> str:
        options, detokenizer, stops = self._options, self._detokenizer, self._stops
        text = ""
        for token in tokens:
            self.num_output_tokens += 1
            if self.logprobs is not None:
                self.logprobs.append(logprobs_entry(token, options.token_bytes))
            if token.id in options.stop_ids and self._may_stop():
                return text + self._stop_at(token.id)
            if token.id in options.hidden_ids:
                continue
            piece = detokenizer.add(token.id)
            if stops and not piece and self._held_text_stops(stops):
                piece = detokenizer.flush()
            text += self._sift(piece) if stops or self._calls else piece
            if self.finish_reason:
                break
        return text

    def _stop_at(self, hidden_id: int) -> str:
        text = self._finish("stop")
        if self._options.include_stop and self._stops and not self._stops.has_stopped:
            text += self._options.token_bytes[hidden_id].decode(errors="replace")
        return text

    def _held_text_stops(self, stops: StopScanner) -> bool:
        """Llama 2 spells a line break as a byte token, and a stop on it must not come late."""
        held = self._detokenizer.held_text(stops.longest)
        return bool(held) and self._may_stop() and stops.would_stop(held)

    def _may_stop(self) -> bool:
        return self.num_output_tokens > self._options.min_tokens

    def _sift(self, piece: str) -> str:
        return self._until_stop(self._calls.feed(piece) if self._calls else piece)

    def _until_stop(self, piece: str) -> str:
        if self._stops:
            piece = self._stops.feed(piece, self._may_stop())
            if self._stops.has_stopped:
                self.finish_reason = "stop"
        return piece

    def _finish(self, reason: str) -> str:
        if reason == "cancelled":
            # Half a character or stop string is text that the whole answer would not have had.
            self.finish_reason = reason
            return ""
        text = self._sift(self._detokenizer.flush())
        if self._calls and not self.finish_reason:
            text += self._until_stop(self._calls.flush())
            self.tool_calls = self._calls.calls()
        if self._stops:
            text += self._stops.flush()
        if not self.finish_reason:
            self.finish_reason = "tool_call" if self.tool_calls and reason == "eos" else reason
        return text
