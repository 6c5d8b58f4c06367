"""Whether and how a model thinks, and what the inputs about its thinking mean for its template."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from tokenmill.chat.template import PROBE, ChatTemplate, JsonObject
from tokenmill.inputs.fields import invalid
from tokenmill.inputs.hints import ignore_hint
from tokenmill.inputs.schema import Inputs
from tokenmill.output.reasoning import Phase, ReasoningFormat, ReasoningOptions

THINK_TAGS = ReasoningFormat("<think>", "</think>", gap="\n\n")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    headers=(
        "<|channel|>final<|message|>",
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    has_channels=True,
)
_FORMATS = {
    "<|channel|>analysis": HARMONY,
    "<|begin|>assistant<|think|>": ReasoningFormat(
        "<|think|>", "<|end|><|begin|>assistant", headers=("<|content|>",), has_channels=True
    ),
    "to=self<|message|>": ReasoningFormat(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        headers=(" to=user<|message|>",),
        has_channels=True,
    ),
    "<|content_thinking|>": ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|><|message_model|>",
        headers=("<|content_text|>",),
        footers=("<|end_message|>", "<|message_model|>"),
        has_channels=True,
    ),
    "<|open|>think<|sep|>": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        headers=("<|open|>response<|sep|>",),
        footers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        has_channels=True,
    ),
    "<|inner_suffix|>": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "<channel|>": ReasoningFormat("<|channel>thought", "<channel|>", has_channels=True),
    "[/THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "</seed:think>": ReasoningFormat("<seed:think>", "</seed:think>"),
    "</mm:think>": ReasoningFormat("<mm:think>", "</mm:think>"),
    "<ifm|think>": ReasoningFormat("<ifm|think>", "</ifm|think>"),
    "<think:opensource>": ReasoningFormat("<think:opensource>", "</think:opensource>"),
    "<|END_THINKING|>": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    "[BEGIN FINAL RESPONSE]": ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", footers=("[END FINAL RESPONSE]",)
    ),
    "<think></think> and write your response between <response>": ReasoningFormat(
        "<think>", "</think>", headers=("<response>",), footers=("</response>",)
    ),
    "</think>": THINK_TAGS,
    "<think>": THINK_TAGS,
}
"""Each format, by a text that the template holds or prints, or a token that the tokenizer has."""

_MAX_SPACE = 8
_SWITCHES = ("enable_thinking", "thinking")
_BUDGETS = {"low": 1024, "medium": 4096, "high": None}
"""What an effort means where the template knows no levels."""
_CANNOT_THINK = "the wish for thinking, which neither the template nor the tokenizer knows"


@dataclass(frozen=True, slots=True)
class Thinking:
    """What one request asks of the model's thinking."""

    format: ReasoningFormat
    variables: JsonObject
    """The template's variables, from `chat_template_kwargs` and `reasoning_effort`."""
    max_tokens: int | None
    is_expected: bool

    @property
    def num_telling_bytes(self) -> int:
        """How much of the prompt's end shows whether it has opened or closed the thinking."""
        return max(len(self.format.start), len(self.format.end)) + _MAX_SPACE

    def options(self, prompt_end: str, continued: str, is_free: bool) -> ReasoningOptions | None:
        """`continued` is the text of a message that the model goes on with. It ends the prompt.

        An answer that is not free obeys a constraint, or is a forced call.
        """
        form, is_expected = self.format, self.is_expected
        if prompt_end.rstrip().endswith(form.start) or (
            continued and prompt_end.rfind(form.start) > prompt_end.rfind(form.end)
        ):
            phase, is_expected = Phase.THINKING, True
        elif continued.strip() or (prompt_end.rstrip().endswith(form.end) and not form.header):
            phase = Phase.ANSWER
        else:
            phase = Phase.UNDECIDED
        if not is_expected and not is_free:
            return None
        if not is_expected and not form.has_channels:
            form = replace(form, headers=(), footers=())
        return ReasoningOptions(form, phase, is_expected, not is_free)


class ReasoningModel:
    def __init__(self, template: ChatTemplate | None, token_spellings: set[str]) -> None:
        self._template = template
        # Some templates put their markers together from pieces.
        source = template.source + self._prompt() if template else ""
        named = [form for sign, form in _FORMATS.items() if sign in source]
        spelled = [form for sign, form in _FORMATS.items() if sign in token_spellings]
        self._is_in_template = bool(named)
        self._can_think = bool(named or spelled)
        # Fine-tunes write think tags under templates that know nothing of them.
        self._markers = (*named, *spelled, THINK_TAGS)[0]

    @cached_property
    def format(self) -> ReasoningFormat:
        """The markers, with the white space that the template puts around the thinking."""
        form, template = self._markers, self._template
        if not template or not self._is_in_template:
            return form
        question = template.say("user", "a")
        thought = dict.fromkeys(("reasoning_content", "thinking"), "b")
        turn = template.probe([question, template.say("assistant", PROBE) | thought])
        gap = re.search(rf"{re.escape(form.end)}(\s*){PROBE}", turn)
        after_prompt = turn.removeprefix(template.probe([question], opens_turn=True))
        lead = re.match(rf"(\s*){re.escape(form.start)}", after_prompt)
        return replace(form, lead=lead[1] if lead else "", gap=gap[1] if gap else form.gap)

    def without_template(self, inputs: Inputs) -> Thinking:
        if inputs.chat_template_kwargs or (inputs.reasoning_effort and self._can_think):
            name = "chat_template_kwargs" if inputs.chat_template_kwargs else "reasoning_effort"
            raise invalid(f"{name} is for a chat template, and none is in use. Leave it out.")
        if inputs.reasoning_effort in _BUDGETS:
            ignore_hint(_CANNOT_THINK)
        budget = inputs.max_reasoning_tokens
        return Thinking(self.format, {}, budget, self._can_think and budget is not None)

    def with_template(self, inputs: Inputs, template: ChatTemplate) -> Thinking:
        variables = dict(inputs.chat_template_kwargs)
        effort = inputs.reasoning_effort
        is_on = self._wish(inputs)
        template.check_variables(name for name in variables if name not in _SWITCHES)
        if is_on and not (self._can_think or self._switches or self._has_levels):
            ignore_hint(_CANNOT_THINK)
            effort = is_on = None
        if is_on is not None:
            variables |= dict.fromkeys(self._switches, is_on)

        budget = inputs.max_reasoning_tokens
        if effort and template.mentions("reasoning_effort"):
            # A template that knows levels prints whatever it is given.
            level = "low" if effort == "none" and self._has_levels else effort
            if variables.setdefault("reasoning_effort", level) != level:
                raise invalid("reasoning_effort and chat_template_kwargs disagree. Send it once.")
        if effort in _BUDGETS and budget is None and not self._has_levels:
            budget = _BUDGETS[effort]
        if is_on is False and not self._switches and self._can_think:
            budget = 0

        is_switched_on = not self._switches or (self._is_on_by_default if is_on is None else is_on)
        is_asked_for = self._can_think and bool(is_on or budget)
        is_expected = (self._is_in_template or is_asked_for) and is_switched_on
        return Thinking(self.format, variables, budget, is_expected)

    def _wish(self, inputs: Inputs) -> bool | None:
        """Whether the caller wants thinking. Either name of the switch does for any template."""
        given = inputs.chat_template_kwargs
        wishes = {f"chat_template_kwargs.{k}": given[k] for k in _SWITCHES if k in given}
        for name, wish in wishes.items():
            if not isinstance(wish, bool):
                raise invalid(f"{name} should be true or false.")
        if inputs.reasoning_effort:
            wishes["reasoning_effort"] = inputs.reasoning_effort != "none"
        if len(set(wishes.values())) > 1:
            raise invalid(f"{' and '.join(wishes)} disagree. Send one of them.")
        return next(iter(wishes.values()), None)

    def _prompt(self, **variables: object) -> str:
        if not (template := self._template):
            return ""
        return template.probe([template.say("user", "a")], opens_turn=True, variables=variables)

    @cached_property
    def _switches(self) -> list[str]:
        return [s for s in _SWITCHES if self._prompt(**{s: True}) != self._prompt(**{s: False})]

    @cached_property
    def _is_on_by_default(self) -> bool:
        return self._prompt() != self._prompt(**dict.fromkeys(self._switches, False))

    @cached_property
    def _has_levels(self) -> bool:
        on = dict.fromkeys(self._switches, True)
        prompts = {self._prompt(reasoning_effort=level, **on) for level in _BUDGETS}
        return len(prompts) == len(_BUDGETS)
