"""A chat's `logprobs.content` is its content, token by token."""

import random

import pytest

from tests.chat.formats import model
from tests.output.test_processor import KINDS
from tests.processing.harness import oracle_for, tokenizer_in
from tests.support import tokenizers as saved
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.output.processor import OutputOptions, OutputProcessor


def read(options, token_ids, finish_reason="eos"):
    """The content, and for each of its tokens the place in the output and the bytes."""
    processor, deltas = OutputProcessor(options, Generation(lambda _: None)), []
    updates = [Update([Token(i, -place)]) for place, i in enumerate(token_ids)]
    for update in [*updates, Update([], finish_reason)]:
        if not processor.finish_reason:
            deltas.append(processor.process(update))
    tokens = [(-int(e["logprob"]), data) for delta in deltas for e, data in delta.content_logprobs]
    return "".join(delta.content for delta in deltas), tokens


@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_join_to_their_content(kind, tmp_path):
    folder, draw = KINDS[kind](tmp_path), random.Random(0)
    tokenizer = tokenizer_in(folder)
    words = [oracle_for(folder).encode(text) for text in saved.AWKWARD_TEXTS]
    for _ in range(300):
        token_ids = draw.choice(words)[:20] + draw.choices(
            range(min(tokenizer.vocab_size, 400)), k=4
        )
        stops = tuple(draw.sample(["e", "o t", "é", "鱻", "  "], draw.randrange(2)))
        options = OutputOptions(
            tokenizer.token_bytes,
            tokenizer.special_ids,
            stops,
            include_stop=draw.random() < 0.5,
            logprobs=True,
        )
        content, tokens = read(options, token_ids)
        assert b"".join(data for _, data in tokens) == content.encode()
        places = [place for place, _ in tokens]
        assert places == sorted(set(places))
        if kind == "byte-level" and "\ufffd" not in content:
            assert all(tokenizer.token_bytes[token_ids[at]].startswith(data) for at, data in tokens)


CALL = '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "before", "answer", "after", "inputs"),
    [
        ("Qwen 3.5", "one two 鱻\n</think>\n\n", "one two 鱻", "", {}),
        ("Qwen 3.5", "yes</think>\n\n", "yes", "", {"choices": ["yes"]}),
        ("Hermes", "<think>one</think>", "one", f"{CALL}", {"tools": [{"name": "ring"}]}),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>final<|end|><|start|>assistant<|channel|>final<|message|>",
            "final",
            "",
            {},
        ),
    ],
)
def test_thinking_calls_and_the_end_token_are_left_out(name, before, answer, after, inputs):
    chat = model(name)
    validated = chat.ask(logprobs=0, **inputs)
    head, body, tail = map(chat.tokenizer.encode, (before, answer, after))
    content, tokens = read(validated.output, [*head, *body, *tail, *chat.tokenizer.end_ids[:1]])
    assert content == answer
    assert tokens == [(len(head) + at, chat.tokenizer.token_bytes[i]) for at, i in enumerate(body)]
