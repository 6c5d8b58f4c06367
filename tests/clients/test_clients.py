"""Real clients against a server on loopback. `make test-clients` installs them, and runs this."""

import json
import os
import shutil
import subprocess
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.openai.calls import KEY, serving
from tests.support.hub import model_folder
from tests.support.scripts import follow_script
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

pytestmark = pytest.mark.only_if("TEST_CLIENTS" in os.environ)

CLIENTS, HERE = Path(os.environ.get("TEST_CLIENTS", "")).absolute(), Path(__file__).parent
GRANITE, VISION = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
NO_OTHER_HOST = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
PICTURE_TESTS = {
    "open-responses": "image-input",
    "anthropic": "anth-image-input",
    "openai-chat": "chat-image-input",
}
KNOWN_FAILURES = {"error-handling", "chat-error-handling"}
"""These want a request with no `model` to be refused, and here that gets the served model."""


def run(command, home, cwd=None, stdin="", **variables):
    """With none of the user's own keys, addresses or settings."""
    path = f"{CLIENTS}/bin:{CLIENTS}/node_modules/.bin:{Path(shutil.which('node')).parent}:/bin"
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    environment = {"PATH": path, "HOME": str(home)} | keys | NO_OTHER_HOST | variables
    options = {"input": stdin, "capture_output": True, "text": True}
    return subprocess.run(command, cwd=cwd or home, env=environment, **options)


@contextmanager
def greedy_server(model, folder):
    """The clients keep their defaults, so it is the model's config that makes a run repeat."""
    for file in model_folder(model).iterdir():
        (folder / file.name).symlink_to(file)
    config = json.loads((path := folder / "generation_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(config | {"do_sample": False, "max_new_tokens": 400}))
    with running_server(folder, api_key=KEY, kv_cache_tokens=8192, speculation=False) as server:
        yield f"http://127.0.0.1:{server.port}"


def comply(url, home, with_pictures):
    """Prints llm-comply's counts for the tests with or without a picture. Gives the failed."""
    failed = {}
    for api, picture in PICTURE_TESTS.items():
        command = ["llm-comply", "--format", api, "-u", f"{url}/v1", "-k", KEY, "-m", "any"]
        report = run([*command, "--json", *["--filter", picture] * with_pictures], home).stdout
        results = [r for r in json.loads(report)["results"] if with_pictures or r["id"] != picture]
        assert results
        counts = Counter("warned" if r.get("warnings") else r["status"] for r in results)
        failed |= {r["id"]: r["errors"] for r in results if r["status"] == "failed"}
        print(f"llm-comply, {api}: {dict(counts)}")
    print(f"Failed: {failed}")
    return failed


def test_llm_comply_with_pictures(tmp_path):
    """This comes first, so that the two models are not in memory together."""
    with greedy_server(VISION, tmp_path) as url:
        assert not comply(url, tmp_path, with_pictures=True)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with greedy_server(GRANITE, tmp_path_factory.mktemp("granite")) as url:
        yield url


@pytest.mark.parametrize(("script", "num_clients"), [("loops.py", 10), ("loops.mjs", 2)])
def test_a_streamed_tool_loop(granite, tmp_path, script, num_clients):
    program = ["python"] if script.endswith("py") else ["node", "--input-type=module"]
    result = run([*program, "-", granite], tmp_path, CLIENTS, (HERE / script).read_text())
    outcomes = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(outcomes) == num_clients, result.stderr
    failed = []
    for each in outcomes:
        text = "".join(pieces := each.get("pieces", []))
        print(f"{each['client']}: {each.get('error') or (each['cities'], len(pieces), text)}")
        if "error" in each or each["cities"] != ["Paris"] or "21" not in text or len(pieces) < 2:
            failed.append(each["client"])
    assert not failed


def test_llm_comply(granite, tmp_path):
    assert comply(granite, tmp_path, with_pictures=False).keys() == KNOWN_FAILURES


def claude_code(url, notes):
    command = ["claude", "--print", "What is in notes.txt?", "--model", "any"]
    return command, {"name": "Read", "arguments": {"file_path": str(notes)}}


def codex(url, notes):
    settings = [
        *('model_provider="ours"', "check_for_update_on_startup=false"),
        *("analytics.enabled=false", "features.plugins=false"),
        f'model_providers.ours={{name="ours",base_url="{url}/v1",env_key="OPENAI_API_KEY"}}',
    ]
    command = ["codex", "exec", "--skip-git-repo-check", "--model", "any"]
    command += [*(f"--config={each}" for each in settings), "What is in notes.txt?"]
    return command, {"name": "exec_command", "arguments": {"cmd": "cat notes.txt"}}


@pytest.mark.parametrize("agent", [claude_code, codex])
def test_a_coding_agent_s_second_turn_comes_from_the_cache(agent, tmp_path, monkeypatch):
    """The prompt, the template and the cache are real. The tiny model follows a script."""
    folder = save_tiny_model(
        tmp_path / "model", tokenizer_from=model_folder(GRANITE), max_position_embeddings=32768
    )
    (project := tmp_path / "project").mkdir()
    (notes := project / "notes.txt").write_text("Bees hum.\n")
    with (
        closing(Service(folder, Settings(kv_cache_tokens=65536))) as service,
        serving(service, Settings(api_key=KEY)) as (_, server),
    ):
        command, call = agent(server.url, notes)
        turns, answers = [], iter([f"<|tool_call|>{json.dumps([call])}", "It is about bees."])

        def submit_all(requests):
            with monkeypatch.context() as patch:
                follow_script(service, patch, next(answers))
                generations = service.generator.engine.submit_all(requests)
            turns.append((requests[0].token_ids, generations[0]))
            return generations

        monkeypatch.setattr(service.generator.engine, "submit_all", submit_all)
        result = run(command, tmp_path, project, ANTHROPIC_BASE_URL=server.url)
        assert "It is about bees." in result.stdout, result.stdout + result.stderr
        _, (prompt, second) = turns
        print(f"{agent.__name__}: {second.num_cached_tokens} of {len(prompt)} tokens were cached")
        assert "Bees hum." in service.tokenizer.decode(list(prompt))
        assert second.num_cached_tokens >= 0.9 * len(prompt)
