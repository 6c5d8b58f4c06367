"""One request's output as the caller gets it: pieces of text, then the facts about them."""

from dataclasses import dataclass
from typing import Any

from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.output.delta import Delta
from tokenmill.output.detokenizer import new_detokenizer
from tokenmill.output.logprobs import ContentTokens, logprobs_entry
from tokenmill.output.reasoning import Kind, Phase, ReasoningOptions, ReasoningSplitter, Segment
from tokenmill.output.stops import StopScanner
from tokenmill.output.tool_calls import CallOptions, CallSplitter
from tokenmill.tokenizer.token_bytes import TokenBytes


@dataclass(frozen=True, slots=True)
class OutputOptions:
    """How one request's tokens become text and metrics."""

    token_bytes: TokenBytes
    hidden_ids: frozenset[int] = frozenset()
    """Tokens that add no text."""
    stops: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    """Hidden tokens whose spelling is one of the stops."""
    stop_token_ids: frozenset[int] = frozenset()
    """The caller's own end tokens, at which the engine ends the output, even in its thinking."""
    include_stop: bool = False
    min_tokens: int = 0
    """A stop string that ends within this many tokens is ordinary text."""
    is_shaped: bool = False
    """Whether a constraint or a forced call gives the answer a shape, which a part of it lacks."""
    logprobs: bool = False
    calls: CallOptions | None = None
    """Set when the output may hold tool calls."""
    reasoning: ReasoningOptions | None = None
    """Set when it may hold thinking."""


class OutputProcessor:
    """Give it each update of the generation. The last delta has a finish reason.

    A stop string cancels the generation.
    """

    def __init__(self, options: OutputOptions, generation: Generation) -> None:
        self.finish_reason: str | None = None
        """The engine's reason (`cancelled` among them), `stop` or `tool_call`."""
        self.has_ended_in_thinking = False
        self.num_output_tokens = 0
        self.logprobs: list[dict[str, Any]] | None = [] if options.logprobs else None
        self.tool_calls: list[dict[str, Any]] = []
        self._options = options
        self._generation = generation
        self._detokenizer = new_detokenizer(options.token_bytes)
        self._stops = StopScanner(options.stops, options.include_stop) if options.stops else None
        self._calls = CallSplitter(options.calls) if options.calls else None
        self._reasoning = ReasoningSplitter(options.reasoning) if options.reasoning else None
        self._content = ContentTokens() if options.logprobs else None
        self._delta = Delta()

    @property
    def num_reasoning_tokens(self) -> int:
        return self._reasoning.num_tokens if self._reasoning else 0

    def process(self, update: Update) -> Delta:
        delta = self._delta = Delta()
        num_before = self.num_output_tokens
        self._read(update.tokens)
        if update.finish_reason and not self.finish_reason:
            self._finish(update.finish_reason)
        if self.finish_reason and not update.finish_reason:
            self._generation.cancel()
        if self._calls:
            delta.tool_calls = self._calls.parser.take_deltas()
        if self.logprobs:
            delta.logprobs = self.logprobs[num_before:]
        if self._content:
            delta.content_logprobs = self._content.take(is_last=bool(self.finish_reason))
        delta.finish_reason = self.finish_reason
        if self.finish_reason not in (None, "eos", "tool_call"):
            delta.is_cut = self._options.is_shaped or bool(self._calls and self._calls.has_started)
        return delta

    def _read(self, tokens: list[Token]) -> None:
        options, detokenizer, stops = self._options, self._detokenizer, self._stops
        for token in tokens:
            self.num_output_tokens += 1
            if self.logprobs is not None:
                self.logprobs.append(logprobs_entry(token, options.token_bytes))
            is_stop = token.id in options.stop_ids and self._may_stop()
            if is_stop or token.id in options.stop_token_ids:
                self._stop_at(token.id)
                return
            piece = "" if token.id in options.hidden_ids else detokenizer.add(token.id)
            if stops and not piece and self._held_text_stops(stops):
                piece = detokenizer.flush()
            if self._content and self.logprobs:
                data = b"" if token.id in options.hidden_ids else options.token_bytes[token.id]
                self._content.add_token(self.logprobs[-1], data, piece)
            self._split(piece)
            if self.finish_reason:
                return

    def _stop_at(self, token_id: int) -> None:
        self._finish("stop")
        if self._stops and self._stops.has_stopped:
            return
        self._delta.stop = text = self._options.token_bytes[token_id].decode(errors="replace")
        if self._options.include_stop:
            if self._content and self.logprobs:
                self._content.add_token(self.logprobs[-1], b"", text)
            self._add_content(text)

    def _held_text_stops(self, stops: StopScanner) -> bool:
        """Llama 2 spells a line break as a byte token, and a stop on it must not come late."""
        held = self._detokenizer.held_text(stops.longest)
        return bool(held) and self._may_stop() and stops.would_stop(held)

    def _may_stop(self) -> bool:
        is_thinking = self._reasoning and self._reasoning.phase is Phase.THINKING
        return not is_thinking and self.num_output_tokens > self._options.min_tokens

    def _split(self, piece: str) -> None:
        """The thinking comes out first, then the calls. Stops see what is left."""
        reasoning, calls = self._reasoning, self._calls
        if not reasoning or reasoning.is_done:
            self._add_answer(piece)
            return
        self._add(reasoning.feed(piece))
        if calls and calls.has_started:  # In a call's arguments, markers are text.
            self._add(reasoning.flush())

    def _add(self, segments: list[Segment]) -> None:
        for kind, text in segments:
            if not text or self.finish_reason:
                continue
            if kind is Kind.ANSWER or (self._calls and self._calls.has_started):
                self._add_answer(text)
            elif kind is Kind.REASONING:
                self._add_thinking_text(text)
                self._delta.reasoning += text
                if self._calls:
                    self._calls.think(text)
            else:
                self._add_markup(text, is_end=kind is Kind.END)

    def _add_markup(self, text: str, is_end: bool) -> None:
        self._flush_answer()
        if self._calls and text.strip():
            self._calls.pass_marker(is_end)
        # A stop that names the end of the thinking can be meant for nothing else.
        if is_end and self._may_stop() and text in map(str.strip, self._options.stops):
            self.finish_reason, self._delta.stop = "stop", text
            text = text if self._options.include_stop else ""
        self._add_thinking_text(text)

    def _add_thinking_text(self, text: str) -> None:
        """Programs parse the plain output of a constrained request, so it is the answer alone."""
        assert self._options.reasoning
        if self._content:
            self._content.settle(text, is_content=False)
        if not self._options.reasoning.is_constrained:
            self._delta.text += text

    def _add_answer(self, piece: str) -> None:
        if not self._calls:
            self._add_until_stop(piece)
            return
        for kind, text in self._calls.feed(piece):
            if kind is Kind.ANSWER:
                self._add_until_stop(text)
            else:
                self._delta.text += text

    def _add_until_stop(self, piece: str) -> None:
        if self._stops:
            piece = self._stops.feed(piece, self.num_output_tokens > self._options.min_tokens)
            if self._stops.has_stopped:
                self.finish_reason, self._delta.stop = "stop", self._stops.stop
        self._add_content(piece)

    def _add_content(self, text: str) -> None:
        self._delta.text += text
        self._delta.content += text
        if self._content:
            self._content.settle(text, is_content=True)

    def _flush_answer(self) -> None:
        if self._calls and not self.finish_reason:
            self._add_until_stop(self._calls.flush())
        if self._stops:
            self._add_content(self._stops.flush())

    def _finish(self, reason: str) -> None:
        # After a cancel, half a character or stop is text that the whole answer would not have had.
        if reason != "cancelled":
            if rest := self._detokenizer.flush():
                if self._content:
                    self._content.add_rest(rest)
                self._split(rest)
            if self._reasoning:
                self.has_ended_in_thinking = self._reasoning.phase is Phase.THINKING
                self._add(self._reasoning.flush())
            self._flush_answer()
            if self._calls and not self.finish_reason:
                self.tool_calls = self._calls.finish(reason == "eos")
        if not self.finish_reason:
            self.finish_reason = "tool_call" if self.tool_calls and reason == "eos" else reason
