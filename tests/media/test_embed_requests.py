"""Requests with `prompt_embeds`, from inputs to text."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.media.asking import ask, serving
from tests.media.payloads import payload_of
from tests.media.refusals import refused
from tests.support.doc_examples import code_blocks
from tests.support.hub import SMALLEST, model_folder, model_name
from tests.support.tiny_models import load_oracle, save_tiny_model
from tokenmill.models.checkpoint import open_checkpoint

PROMPT = "What is the capital of France?"


@pytest.fixture(scope="module")
def service():
    with serving(model_folder(), backend="cpu", enable_prompt_embeds=True) as service:
        yield service


def own_embeddings(service, prompt):
    table = open_checkpoint(model_folder()).read("model.embed_tokens.weight", (49152, 576))
    return table[ask(service, prompt=prompt, dry_run=True).prompt_ids]


def output_of(answer):
    return answer.ids, answer.logprobs


def test_the_examples_in_the_docs_give_the_prompts_answer(service):
    blocks = code_blocks("images.md", "python")
    expected, names = ask(service, prompt=PROMPT), {}
    assert len(blocks) == 2
    assert "Paris" in expected.text
    for block in blocks:
        exec(block.replace(SMALLEST, model_name()), names)
        assert output_of(ask(service, **names.pop("request")["input"])) == output_of(expected)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "bloom"])
def test_they_stand_where_inputs_embeds_do_in_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, family, tokenizer_from=model_folder())
    with serving(folder, backend="reference", enable_prompt_embeds=True) as service:
        expected = ask(service, prompt=PROMPT)
        embeds = load_oracle(folder).get_input_embeddings()(torch.tensor(expected.prompt_ids))
        answer = ask(service, prompt_embeds=payload_of(embeds))
    assert answer.ids == expected.ids
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_the_prefix_cache_knows_them_by_content(service):
    embeds = own_embeddings(service, "Name a colour.")
    other = embeds.clone()
    other[1] = other[5]
    first, recast, changed = (
        ask(service, prompt_embeds=payload_of(tensor)) for tensor in (embeds, embeds.float(), other)
    )
    assert (first.num_cached, recast.num_cached, changed.num_cached) == (0, 32, 0)
    assert output_of(first) == output_of(recast) != output_of(changed)


def test_penalties_count_the_output(service):
    prompt = "Repeat after me: go go go go go go go go"
    payload = payload_of(own_embeddings(service, prompt))
    length = {"min_tokens": 24, "max_tokens": 24}
    penalties = {"presence_penalty": 2, "frequency_penalty": 2}
    plain = ask(service, prompt_embeds=payload, **length)
    penalized = ask(service, prompt_embeds=payload, **length, **penalties)
    assert penalized.ids == ask(service, prompt=prompt, **length, **penalties).ids != plain.ids
    varied = ask(service, prompt_embeds=payload, **length, repetition_penalty=2)
    assert len(set(varied.ids)) > len(set(plain.ids))


def test_same_seed_same_bytes_in_a_batch_with_text_and_with_bad_payloads(service):
    prompts = ["Tell me a story.", "Why is the sky blue? Answer at length.", "Hi"]
    sampled = {"temperature": 1, "seed": 7, "min_tokens": 12, "max_tokens": 12}
    alone = [output_of(ask(service, prompt=prompt, **sampled)) for prompt in prompts]
    requests = [{"prompt": prompt} for prompt in prompts]
    requests += [{"prompt_embeds": payload_of(own_embeddings(service, p))} for p in prompts]
    with ThreadPoolExecutor(6) as callers:
        answers = callers.map(lambda request: ask(service, **request, **sampled), requests)
        with refused("E1401", "nan"):
            ask(service, prompt_embeds=payload_of(torch.full((4, 576), torch.nan)))
        assert [output_of(answer) for answer in answers] == alone * 2
