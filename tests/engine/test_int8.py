"""What int8 costs real weights on the `cpu` back end."""

from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.generations import drain
from tests.support.hub import SMOL, model_folder
from tokenmill.backends.protocol import BackendOptions
from tokenmill.engine.request import Request
from tokenmill.models.loader import load_model
from tokenmill.models.options import ModelOptions


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_perplexity_stays_within_one_and_a_half_percent(start, name):
    folder, text = model_folder(name), " ".join((topics["calls"] + topics["execmodel"]).split())
    english = tuple(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)
    requests = [Request(english[at : at + 500], 0, prompt_logprobs=0) for at in range(0, 3000, 500)]

    def logprobs(quantize):
        engine = start(load_model(folder, ModelOptions(BackendOptions("cpu"), quantize=quantize)))
        generations = [engine.submit(request) for request in requests]
        for generation in generations:
            drain(generation)
        return torch.tensor(
            [[token.logprob for token in each.prompt_logprobs] for each in generations]
        )

    exact, quantized = logprobs(None), logprobs("int8")
    assert not torch.equal(exact, quantized)
    assert (exact.mean() - quantized.mean()).exp() < 1.015
