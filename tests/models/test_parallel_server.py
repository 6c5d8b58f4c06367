"""Two real gloo ranks inside Cog's worker."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.models.checkpoints import load
from tests.support.hub import model_folder
from tests.support.scoring import score
from tests.support.server import is_alive, running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.waiting import wait_until

PROMPT = "The mill stood where the river narrowed, and it ground the wheat of every farm."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("llama"),
        tokenizer_from=model_folder(),
        max_position_embeddings=32768,
    )


def ranks_of(server):
    """The worker has other children too, such as those that compute masks."""
    children = server.worker().children()
    return [each for each in children if "tokenmill.models.parallel.rank" in each.cmdline()]


def passes_the_documented_probe(server):
    page = (Path(__file__).parents[2] / "examples" / "kubernetes.yaml").read_text()
    script = textwrap.dedent(re.search(r" +import json.*?sys.exit.*?\n", page, re.DOTALL)[0])
    script = script.replace("http://127.0.0.1:5000", server.url)
    assert server.url in script
    probe = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert not probe.stderr
    return probe.returncode == 0


def test_ranks_match_one_process_and_a_killed_rank_fails_requests_and_the_health_check(folder):
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROMPT).ids
    with running_server(folder, tensor_parallel=2, backend="cpu", kv_cache_tokens=32768) as server:
        ranks = ranks_of(server)
        assert len(ranks) == 2
        result = server.predict(
            prompt=PROMPT,
            prompt_template="{prompt}",
            min_tokens=12,
            max_tokens=12,
            seed=1,
            logprobs=0,
            prompt_logprobs=True,
        )
        assert result.status == "succeeded", result.error
        output = result.metrics["logprobs"]
        single = load(folder, "cpu")
        single.open_cache(4)
        expected = score(single, ids + [token["id"] for token in output]).tolist()
        single.close()
        served = result.metrics["prompt_logprobs"] + [token["logprob"] for token in output]
        assert served == pytest.approx(expected, abs=2e-3)
        assert passes_the_documented_probe(server)

        stream = server.stream(prompt=PROMPT, min_tokens=30000, max_tokens=30000)
        next(stream)
        ranks[1].kill()
        assert stream.finish().code == "E2000"
        assert server.health() == "UNHEALTHY"
        assert not passes_the_documented_probe(server)
        assert server.predict(prompt=PROMPT).status != "succeeded"
        wait_until(lambda: not any(map(is_alive, ranks)), "the other rank's end", 10)


def test_ranks_die_with_a_killed_worker(folder):
    with running_server(
        folder, tensor_parallel=2, backend="reference", kv_cache_tokens=64
    ) as server:
        ranks = ranks_of(server)
        assert len(ranks) == 2
        server.worker().kill()
        wait_until(lambda: not any(map(is_alive, ranks)), "the ranks' end", 10)
