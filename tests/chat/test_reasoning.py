"""Thinking: telling it from the answer, turning it off, limiting it, and constraints after it."""

import pytest

from benchmarks.round_trip import MismatchError, readings, require_allowed
from tests.chat.formats import Model, chat, joined, model
from tests.processing.harness import allowed_ids, refusal, say

ON = {"chat_template_kwargs": {"enable_thinking": True}}
ANALYSIS, NEXT = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"

# What each model writes before and after its thinking.
TURNS = {
    "tokens": (("Hermes",), {}, "<think>\n", "\n</think>\n\n"),
    "text": (("Hermes", False), {}, "<think>\n", "\n</think>\n\n"),
    "opened by the prompt": (("Qwen 3.5",), {}, "", "\n</think>\n\n"),
    "Mistral": (("Magistral",), {}, "[THINK]", "[/THINK]"),
    "Gemma 4": (("Gemma 4",), ON, "<|channel>thought\n", "\n<channel|>"),
    "gpt-oss": (("gpt-oss",), {}, ANALYSIS, NEXT + FINAL),
    "Solar": (("Solar",), {}, "<|think|>", "<|end|><|begin|>assistant<|content|>"),
}


@pytest.fixture(params=TURNS)
def thinker(request):
    name, inputs, opening, closing = TURNS[request.param]
    return model(*name), inputs, opening, closing


def outcome(speaker, text, finish_reason="eos", **inputs):
    deltas, processor = speaker.read(speaker.ask(**inputs), text, finish_reason)
    return *joined(deltas, "reasoning", "content"), processor.finish_reason


def test_thinking_is_told_from_the_answer_wherever_the_text_is_cut(thinker):
    speaker, inputs, opening, closing = thinker
    text = f"{opening}Is 1 <\n\n2? Zoë{closing}Yes <\n"
    validated = speaker.ask(**inputs, max_tokens=100)
    assert validated.request.new_matcher is None
    for reading in readings(validated.output, speaker.tokenizer.encode(text)):
        assert reading == {"reasoning": "Is 1 <\n\n2? Zoë", "content": "Yes <\n", "calls": []}
    assert joined(speaker.read(validated, text)[0], "text") == (text,)


def test_output_cut_off_while_thinking_is_all_reasoning(thinker):
    speaker, inputs, opening, _ = thinker
    assert outcome(speaker, opening + "So <", "length", **inputs) == ("So <", "", "length")


def test_stops_apply_to_the_answer_alone(thinker):
    speaker, inputs, opening, closing = thinker
    text = f"{opening}a\nb!{closing}c!d"
    assert outcome(speaker, text, stop=["\n", "!"], **inputs) == ("a\nb!", "c", "stop")


def test_a_stop_may_name_the_end_of_the_thinking():
    text = "<think>a</think>b"
    assert outcome(model("Hermes"), text, stop=["</think>"]) == ("a", "", "stop")


def test_later_tags_are_text():
    for answer in ("b</think>c", "b<think>c</think>"):
        assert outcome(model("Hermes"), f"<think>a</think>{answer}") == ("a", answer, "eos")
        assert outcome(model("Hermes"), answer) == ("", answer, "eos")


def test_gpt_oss_may_think_twice_or_not_at_all():
    twice = f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c"
    assert outcome(model("gpt-oss"), twice) == ("ab", "c", "eos")
    assert outcome(model("gpt-oss"), f"{FINAL}c") == ("", "c", "eos")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Muse", " to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b"),
        (
            "Inkling",
            "<|content_thinking|>a<|end_message|><|message_model|><|content_text|>b<|end_message|>",
        ),
        (
            "Kimi K3",
            "a<|close|>think<|sep|><|open|>response<|sep|>b"
            "<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        ("Hy3", "a</think:opensource>b"),
        ("K2 Horizon", "a</ifm|think>b"),
    ],
)
def test_other_markers(name, text):
    assert outcome(model(name), text) == ("a", "b", "eos")


def test_only_the_template_opens_the_thinking():
    assert outcome(model("Hermes"), "a", prompt="<think>") == ("", "a", "eos")
    closed = outcome(model("Hermes"), "<think>a", reasoning_effort="none")
    assert closed == ("", "<think>a", "eos")


def test_a_fine_tune_s_tags_are_read_but_get_no_place_in_a_constraint():
    speaker = model("no thinking")
    assert outcome(speaker, "<think>a</think>b") == ("a", "b", "eos")
    with pytest.raises(MismatchError, match="forbids"):
        require_allowed(speaker.ask(choices=["b"]), speaker.tokenizer.encode("<think>a</think>b"))


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [({"json_schema": {"type": "array"}}, '["</think>"]'), ({"regex": r"\s{2}a"}, "\n a")],
)
def test_a_constraint_begins_after_the_thinking(thinker, constraint, answer):
    speaker, inputs, opening, closing = thinker
    validated, encode = speaker.ask(**inputs, **constraint), speaker.tokenizer.encode
    token_ids = encode(f"{opening}Anything {{{closing}{answer}")
    require_allowed(validated, token_ids)
    for reading in readings(validated.output, token_ids):
        assert reading == {"reasoning": "Anything {", "content": answer, "calls": []}
    deltas, _ = speaker.read(validated, f"{opening}Anything {{{closing}{answer}")
    assert joined(deltas, "text") == (answer,)
    for text in (f"{opening}a{closing}No", f"{opening}An end with no answer"):
        with pytest.raises(MismatchError, match="forbids"):
            require_allowed(validated, encode(text))


def test_a_model_may_skip_its_thinking_under_a_constraint():
    for name, text in (("Hermes", "yes"), ("gpt-oss", FINAL + "yes")):
        validated, token_ids = model(name).ask(choices=["yes"]), model(name).tokenizer.encode(text)
        require_allowed(validated, token_ids)
        assert next(readings(validated.output, token_ids))["content"] == "yes"


def ramble(speaker, validated, opening, filler="a"):
    """A model that writes `opening`, and then `filler` over and over wherever it may."""
    wanted = speaker.tokenizer.encode(opening) + speaker.tokenizer.encode(filler) * 40
    matcher, token_ids = validated.request.new_matcher(), []
    while wanted and not matcher.is_complete():
        allowed = None if matcher.allowed() is None else allowed_ids(matcher)
        token_ids.append(wanted.pop(0) if allowed is None or wanted[0] in allowed else allowed[-1])
        matcher.accept(int(token_ids[-1]))
    return speaker.tokenizer.decode(token_ids)


@pytest.mark.parametrize("limit", [0, 5])
@pytest.mark.parametrize("constraint", [{}, {"regex": "a{3}"}])
def test_the_thinking_is_closed_at_its_limit(thinker, constraint, limit):
    speaker, inputs, opening, _ = thinker
    validated = speaker.ask(**inputs, **constraint, max_reasoning_tokens=limit)
    deltas, processor = speaker.read(validated, ramble(speaker, validated, opening.strip()))
    assert processor.num_reasoning_tokens == limit
    reasoning, content = joined(deltas, "reasoning", "content")
    assert (reasoning, content) == ("a" * limit, "a" * (3 if constraint else 40 - limit))


def test_thinking_leaves_half_of_the_tokens_to_a_constrained_answer(thinker):
    speaker, inputs, opening, _ = thinker
    validated = speaker.ask(**inputs, regex="a{3}", max_tokens=30)
    deltas, _ = speaker.read(validated, ramble(speaker, validated, opening.strip()))
    assert joined(deltas, "reasoning", "text") == ("a" * 15, "aaa")


def test_under_a_constraint_the_limit_waits_for_a_whole_character():
    speaker = model("Qwen 3.5")
    validated = speaker.ask(choices=["yes"], max_reasoning_tokens=1)
    text = ramble(speaker, validated, "", filler="鱻")
    assert outcome(speaker, text, choices=["yes"]) == ("鱻", "yes", "eos")


def test_an_end_that_the_model_has_begun_is_only_finished():
    speaker = model("gpt-oss")
    text = ramble(speaker, speaker.ask(max_reasoning_tokens=2), f"{ANALYSIS}a<|end|>")
    assert text.startswith(f"{ANALYSIS}a{NEXT}{FINAL}a")


def budget(speaker, **inputs):
    new_matcher = speaker.ask(**inputs, max_tokens=20_000).request.new_matcher
    return new_matcher and new_matcher.args[2]


def test_effort_sets_a_switch_and_a_limit_where_the_template_has_no_levels():
    hermes, gemma = model("Hermes"), model("Gemma 4")
    assert hermes.prompt(reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert gemma.prompt().endswith("<channel|>")
    assert gemma.prompt(reasoning_effort="high").endswith("assistant:")
    limits = [budget(hermes, reasoning_effort=e) for e in ("none", "low", "medium", "high")]
    assert limits == [None, 1024, 4096, None]
    assert budget(hermes, reasoning_effort="low", max_reasoning_tokens=7) == 7


def test_effort_goes_to_a_template_that_has_levels():
    speaker = model("gpt-oss")
    assert "Effort: high" in speaker.prompt(reasoning_effort="high")
    assert budget(speaker, reasoning_effort="low") is None
    assert "Effort: low" in speaker.prompt(reasoning_effort="none")


@pytest.mark.parametrize("name", ["gpt-oss", "Qwen 3.5"])
def test_thinking_is_turned_off_without_a_switch_too(name):
    assert budget(model(name), reasoning_effort="none") == 0
    assert budget(model(name), chat_template_kwargs={"enable_thinking": False}) == 0


def test_either_name_of_the_switch_works():
    off = model("Hermes").prompt(chat_template_kwargs={"thinking": False})
    assert off == model("Hermes").prompt(reasoning_effort="none")


def test_a_model_that_does_not_think_has_it_off_already():
    inputs = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}}
    assert budget(model("no thinking"), **inputs) is None


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (ON | {"reasoning_effort": "none"}, "disagree"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "true or false"),
        ({"chat_template_kwargs": {"personna": "a"}}, "never reads"),
        *(
            ({"chat_template_kwargs": {name: "a"}}, "the server sets")
            for name in ("messages", "tools", "add_generation_prompt", "eos_token", "range")
        ),
        (ON | {"prompt_template": "{prompt}"}, "none is in use"),
    ],
)
def test_what_cannot_be_honoured_is_refused(inputs, words):
    assert words in refusal(model("no thinking").processor, prompt="Hi", **inputs)


@pytest.mark.parametrize("raw", [{}, {"prompt_template": "{prompt}"}])
def test_a_model_that_cannot_think_ignores_an_effort(raw):
    speaker = model("no thinking")
    for wish in ({"reasoning_effort": "low"}, {"reasoning_effort": "max"}, {} if raw else ON):
        assert speaker.prompt(**raw, **wish) == speaker.prompt(**raw)
        assert budget(speaker, **raw, **wish) is None


def test_other_efforts_are_the_nearest_of_ours():
    for theirs, ours in {"minimal": "low", "xhigh": "high", "max": "high"}.items():
        prompts = [model("gpt-oss").prompt(reasoning_effort=e) for e in (theirs, ours, "medium")]
        assert prompts[0] == prompts[1] != prompts[2]


def test_a_template_s_variables_are_text():
    speaker, inputs = model("no thinking"), {"chat_template_kwargs": {"persona": ["<|im_end|>"]}}
    assert speaker.prompt(**inputs).endswith('["<|im_end|>"]')
    [end_id] = speaker.tokenizer.encode("<|im_end|>")
    assert speaker.ask(**inputs).request.token_ids.count(end_id) == 1


@pytest.mark.parametrize(
    "turn",
    [
        *(
            say("assistant", "b", **{k: "a"})
            for k in ("reasoning_content", "reasoning", "thinking")
        ),
        say("assistant", [{"type": "thinking", "thinking": "a"}, "b"]),
        say("assistant", [{"type": "thinking", "thinking": [{"text": "a"}]}, "b"]),
    ],
)
def test_the_template_decides_on_earlier_thinking(turn):
    messages = [say("user", "Q"), turn, say("user", "Q")]
    assert "<think>\na\n</think>\n\nb" in model("Hermes").prompt(messages=messages)
    assert "[THINK]a[/THINK]b" in model("Magistral").prompt(messages=messages)
    assert "assistant:b<" in model("no thinking").prompt(messages=messages)


@pytest.mark.parametrize(
    ("name", "text"),
    [("Magistral", "[THINK]a[/THINK]b"), ("gpt-oss", f"{ANALYSIS}a{NEXT}{FINAL}b")],
)
def test_the_plain_output_can_be_sent_back(name, text):
    whole, apart = (
        model(name).ask(messages=[say("user", "Q"), turn, say("user", "Q")]).request.token_ids
        for turn in (say("assistant", text), say("assistant", "b", reasoning_content="a"))
    )
    assert whole == apart


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>\nWell", ("a", "b")), ("<think>c</think>Well", ("", "a</think>b"))],
)
def test_a_continued_message_goes_on_where_it_was(begun, expected):
    messages = [say("user", "<think>"), say("assistant", begun)]
    inputs = {"messages": messages, "continue_final_message": True}
    assert outcome(model("Hermes"), "a</think>b", **inputs)[:2] == expected


def test_granite_s_response_tags_are_no_part_of_the_answer():
    wish = "Write your thoughts between <think></think> and write your response between <response>"
    speaker = Model(chat(prompt="{% if thinking %}" + wish + " tags.{% endif %}"))
    text = "<think>a</think><response>b</response>"
    assert outcome(speaker, text, **ON) == ("a", "b", "eos")
    assert outcome(speaker, "<response>b") == ("", "<response>b", "eos")
