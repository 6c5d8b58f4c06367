"""How one request's tokens become text and metrics."""

from dataclasses import dataclass

from tokenmill.output.reasoning import ReasoningOptions
from tokenmill.output.tool_calls import CallOptions
from tokenmill.tokenizer.token_bytes import TokenBytes


@dataclass(frozen=True, slots=True)
class OutputOptions:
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
