"""How a request's output is read, and what holds the model to that."""

from collections.abc import Callable, Sequence
from functools import partial

from tokenmill.chat.prompt_format import PromptFormat, PromptPlan
from tokenmill.engine.request import EMBEDDED, Matcher
from tokenmill.grammar.budget import ThinkingBudget
from tokenmill.grammar.checks import SchemaChecks, Validators
from tokenmill.grammar.compiler import Compiler
from tokenmill.grammar.grammar import answer_constraint, fit_grammar
from tokenmill.inputs.schema import Inputs
from tokenmill.output.processor import OutputOptions
from tokenmill.output.reasoning import ReasoningOptions
from tokenmill.tokenizer.tokenizer import Tokenizer

NewMatcher = Callable[[], Matcher]


class OutputPlanner:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_format: PromptFormat,
        compiler: Compiler,
        validators: Validators,
        vocab_size: int,
    ) -> None:
        self._tokenizer, self._format, self._vocab_size = tokenizer, prompt_format, vocab_size
        self._compiler, self._validators = compiler, validators
        self._end_ids = frozenset(i for i in tokenizer.end_ids if i < vocab_size)
        self._special_ids = tokenizer.special_ids | self._end_ids
        self._control_ids = {
            tokenizer.added_tokens[i]: i for i in tokenizer.special_ids - self._end_ids
        }

    def plan(
        self,
        inputs: Inputs,
        prompt_plan: PromptPlan,
        token_ids: list[int],
        model_stops: Sequence[str],
        cancelled: Callable[[], bool],
        caller: str | None,
        scope: bytes,
    ) -> tuple[OutputOptions, NewMatcher | None, SchemaChecks | None]:
        reasoning = self._reasoning(inputs, prompt_plan, token_ids)
        grammar, new_matcher = fit_grammar(
            inputs, prompt_plan.call_format, reasoning, self._compiler, cancelled, caller, scope
        )
        schemas = None
        if grammar and grammar.subjects:
            schemas = SchemaChecks.of(grammar, self._validators, cancelled, caller)
        hidden_ids = self._hidden_ids(inputs, is_constrained=grammar is not None)
        is_shaped = answer_constraint(inputs) is not None
        stops = [*inputs.stop_sequences, *(() if is_shaped else model_stops)]
        if inputs.json_schema is not None:
            stops = []  # JSON ends by itself, and a stop could only break it.
        output = OutputOptions(
            token_bytes=self._tokenizer.token_bytes,
            hidden_ids=hidden_ids,
            stops=tuple(dict.fromkeys(stops)),
            stop_ids=hidden_ids & self._ids_spelled(stops),
            stop_token_ids=frozenset((*inputs.stop_token_ids, *prompt_plan.end_ids))
            - self._end_ids,
            include_stop=inputs.include_stop_sequence,
            is_shaped=is_shaped or inputs.tool_choice not in ("auto", "none"),
            logprobs=inputs.logprobs is not None,
            calls=grammar.calls if grammar else None,
            reasoning=reasoning,
        )
        return output, new_matcher, schemas

    def with_budget(
        self, new_matcher: NewMatcher | None, output: OutputOptions, budget: int | None
    ) -> NewMatcher | None:
        """Closes the thinking after `budget` tokens."""
        reasoning = output.reasoning
        if reasoning is None or budget is None or not reasoning.may_think:
            return new_matcher
        # Left to itself, gpt-oss could begin to think again.
        closing = reasoning.format.end + ("" if new_matcher else reasoning.format.header)
        closing_ids = self._tokenizer.encode(closing)
        return partial(ThinkingBudget, new_matcher, output, budget, closing_ids, self._vocab_size)

    def _reasoning(
        self, inputs: Inputs, prompt_plan: PromptPlan, token_ids: list[int]
    ) -> ReasoningOptions | None:
        continued = inputs.messages[-1].text if inputs.continue_final_message else ""
        size = len(continued.encode()) + prompt_plan.thinking.num_telling_bytes
        last_ids = (i for i in token_ids[-size:] if i != EMBEDDED)
        spelled = b"".join(self._tokenizer.token_bytes[i] for i in last_ids)
        is_free = answer_constraint(inputs) is None and inputs.tool_choice in ("auto", "none")
        return prompt_plan.thinking.options(
            spelled[-size:].decode(errors="ignore"), continued, is_free
        )

    def _hidden_ids(self, inputs: Inputs, is_constrained: bool) -> frozenset[int]:
        """A constraint sees the text of every token that it allows, but for an end token's."""
        if is_constrained:
            return self._end_ids
        if inputs.output_special_tokens:
            return frozenset()
        # Without its markers, the thinking would run into the answer.
        return self._special_ids - self._format.reasoning_ids

    def _ids_spelled(self, stops: Sequence[str]) -> set[int]:
        """The control tokens that stops spell, but for end tokens, which end the output anyway."""
        return {self._control_ids[stop] for stop in stops if stop in self._control_ids}
