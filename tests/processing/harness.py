"""An input processor with no model, and an engine stand-in that writes under a constraint."""

import random
from functools import cache

import numpy as np
import pytest

from tests.support.hub import SMOL, model_folder
from tokenmill.backends.step import Token
from tokenmill.engine.generation import Generation, Update
from tokenmill.errors import RequestError
from tokenmill.media.media import Media, MediaOptions
from tokenmill.output.processor import OutputProcessor
from tokenmill.processing.processor import InputProcessor, Limits
from tokenmill.tokenizer.tokenizer import load_tokenizer

GPT2 = "openai-community/gpt2"

tokenizer_in = cache(load_tokenizer)


@cache
def processor_for(folder=None, context=2048, max_input=1024, media=None, vocab_size=None):
    folder = folder or model_folder(SMOL)
    tokenizer = tokenizer_in(folder)
    media = media or Media(model_folder(SMOL), 8, "cpu", MediaOptions(enable_prompt_embeds=True))
    return InputProcessor(
        tokenizer, Limits(context, max_input, vocab_size or tokenizer.vocab_size), media
    )


@cache
def oracle_for(folder=None):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder or model_folder(SMOL))


def chat_ids(messages, folder=None, **options):
    """What transformers makes of a chat."""
    return oracle_for(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def ids_for(folder=None, **inputs):
    return list(processor_for(folder).validate(inputs).request.token_ids)


def text_for(folder=None, **inputs):
    return oracle_for(folder).decode(ids_for(folder, **inputs))


def refusal(processor=None, /, **inputs):
    with pytest.raises(RequestError) as caught:
        (processor or processor_for()).validate(inputs)
    return str(caught.value)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def allowed_ids(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))


def deltas_of(processor):
    for update in processor._generation:
        yield processor.process(update)
        if processor.finish_reason:
            return


def transcribe(order, token_ids, finish_reason="eos"):
    generation = Generation(lambda _: None)
    generation.deliver(Update([Token(int(i)) for i in token_ids], finish_reason))
    processor = OutputProcessor(order.output, generation)
    return "".join(delta.text for delta in deltas_of(processor)), processor


def write(order, pick, max_tokens=400):
    """Follows the order's constraint as the engine does. `pick` chooses among the allowed ids."""
    matcher, token_ids = order.request.new_matcher(), []
    while len(token_ids) < max_tokens:
        token_ids.append(int(pick(allowed_ids(matcher))))
        if token_ids[-1] in order.request.end_token_ids:
            return transcribe(order, token_ids)
        matcher.accept(token_ids[-1])
        if matcher.is_complete():
            return transcribe(order, token_ids)
    return transcribe(order, token_ids, "length")


def at_random(order, seed):
    """Any allowed token, but often one that closes something, so that the output ends."""
    draw = random.Random(seed)
    closers = _closers(order.output.token_bytes.__getitem__, order.request.end_token_ids)

    def pick(allowed):
        closing = [
            i for i in closers if allowed[min(allowed.searchsorted(i), len(allowed) - 1)] == i
        ]
        return draw.choice(closing if closing and draw.random() < 0.3 else allowed)

    return pick


def _closers(bytes_of, end_ids):
    return [*end_ids, *(i for i in range(500) if bytes_of(i) in (b'"', b"]", b"}", b",", b"@"))]


def spelling(order, text):
    """A model that wants to write `text` in its longest tokens, and then to end."""
    rest = text.encode()

    def pick(allowed):
        nonlocal rest
        if not rest:
            assert order.request.end_token_ids[0] in allowed, "The constraint forbids the end"
            return order.request.end_token_ids[0]
        bytes_of = order.output.token_bytes
        texts = set(allowed.tolist()) - set(order.request.end_token_ids)
        fitting = [i for i in texts if rest.startswith(bytes_of[i])]
        assert fitting, f"The constraint forbids {rest!r}"
        best = max(fitting, key=lambda i: len(bytes_of[i]))
        rest = rest[len(bytes_of[best]) :]
        return best

    return pick
