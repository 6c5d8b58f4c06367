"""Real weights through Cog's server on the `cuda` back end: on a card, or else interpreted."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from tests.backends.cuda.support.slow import RUNS_SLOW
from tests.support.hub import model_folder
from tests.support.server import as_in_an_image, running_server
from tests.support.tiny_models import load_oracle

HAS_CARD = torch.cuda.is_available()
SYSTEM, PROMPT = "Be brief.", "Capital of France?"
NUM_TOKENS = 7 if HAS_CARD else 4


def start_arguments(folder):
    if HAS_CARD:
        return {}
    arguments = as_in_an_image(folder, Path(__file__).parent / "support" / "interpreted_predict.py")
    root = Path(__file__).parents[3]
    arguments["env"] |= {
        "TRITON_INTERPRET": "1",
        "PYTHONPATH": os.pathsep.join([str(root), str(root / "src")]),
        "OMP_NUM_THREADS": "1",
    }
    return arguments


@pytest.mark.only_if(HAS_CARD or RUNS_SLOW)
def test_a_chat_request_gets_the_greedy_tokens_of_transformers(tmp_path):
    folder = model_folder()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    made = load_oracle(folder).generate(**prompt, max_new_tokens=NUM_TOKENS, do_sample=False)
    expected = made[0, prompt["input_ids"].shape[1] :].tolist()

    arguments = start_arguments(tmp_path)
    with running_server(folder, backend="cuda", kv_cache_tokens=256, **arguments) as server:
        result = server.predict(
            prompt=PROMPT, system_prompt=SYSTEM, temperature=0, max_tokens=NUM_TOKENS, logprobs=0
        )
        assert result.status == "succeeded", server.log()
        assert "in CUDA graphs" in server.log()
    assert [entry["id"] for entry in result.metrics["logprobs"]] == expected
    assert result.text == tokenizer.decode(expected)
