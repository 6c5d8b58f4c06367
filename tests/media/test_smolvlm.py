"""Real weights. The tower runs on two pictures of five tiles, and transformers' on one."""

import json

import pytest
import torch
import transformers

from tests.media.asking import ask, oracle_inputs, oracle_scores, serving
from tests.media.pictures import banner, data_url, file_of, noise
from tests.media.tiny_vision import SMOL_VLM
from tests.support.doc_examples import doc_examples
from tests.support.hub import model_folder
from tests.support.processors import without_bf16

SIGN = banner("OPEN", background=(0, 0, 0, 0))
QUESTION = "What does the sign say?"


@pytest.fixture(scope="module")
def service():
    with serving(model_folder(SMOL_VLM), allow_private_urls=True) as service:
        yield service


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(model_folder(SMOL_VLM))


@pytest.mark.parametrize(
    ("size", "num_tokens"), [((400, 90), 332), ((64, 48), 862), ((1, 1), 1127), ((2, 900), 335)]
)
def test_prompt_ids_are_those_of_transformers(service, processor, size, num_tokens):
    picture = noise(*size)
    ours = ask(service, image=data_url(picture), prompt=QUESTION, dry_run=True).prompt_ids
    assert ours == oracle_inputs(processor, [picture], QUESTION)["input_ids"][0].tolist()
    borders = [place for place, token in enumerate(ours) if token == processor.fake_image_token_id]
    assert borders[-1] - borders[0] + 1 == num_tokens


def test_the_answer_agrees_with_transformers(service, processor):
    answer = ask(service, image=data_url(SIGN), prompt=QUESTION, max_tokens=16)
    inputs = oracle_inputs(processor, [banner("OPEN").convert("RGB")], QUESTION)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(
        model_folder(SMOL_VLM), dtype=torch.float32
    )
    expected = oracle_scores(oracle, inputs, answer.ids).max(dim=-1)
    assert "open" in answer.text.lower()
    assert answer.ids == expected.indices.tolist()
    # transformers' own bfloat16 is up to 0.24 from its float32 on text.
    torch.testing.assert_close(torch.tensor(answer.logprobs), expected.values, atol=0.24, rtol=0)

    with without_bf16(), serving(model_folder(SMOL_VLM)) as precise:
        closer = ask(precise, image=data_url(SIGN), prompt=QUESTION, max_tokens=16)
    # Relative, since the likeliest token's is near zero.
    torch.testing.assert_close(torch.tensor(closer.logprobs), expected.values, atol=1e-3, rtol=0.1)


def test_the_examples_in_the_docs(service, web):
    url = web.site().url(file_of(SIGN))
    examples = json.dumps(doc_examples("images.md")).replace("https://example.com/sign.png", url)
    by_url, two, follow_up = (ask(service, **example) for example in json.loads(examples))
    assert "open" in by_url.text.lower()
    assert "red" in two.text.lower()
    assert "black" in follow_up.text.lower()
    assert follow_up.num_cached >= 332
