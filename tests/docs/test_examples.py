"""The examples that need no server, with a tiny model in place of the one that they name."""

import json
import re
import shlex
import sys
from unittest.mock import patch

import pytest
import torch
import typer
import yaml
from typer.testing import CliRunner

from tests.support.doc_examples import PAGES, README, ROOT, code_blocks, shell_examples
from tests.support.hub import model_folder
from tests.support.tiny_models import save_tiny_model
from tokenmill import LLM
from tokenmill.entrypoints.cli.main import app
from tokenmill.runtime.settings import PREFIX, read_settings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its context is short, since a random model's answer runs to the end of it."""
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, tokenizer_from=model_folder(), max_position_embeddings=96)


@pytest.fixture
def localized(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENMILL_MODEL", str(model))
    return lambda text: re.sub(r"HuggingFaceTB/[\w.-]+", str(model), text)


def tokenmill(arguments, **options):
    with patch.dict("os.environ"):  # A flag sets its variable.
        result = CliRunner().invoke(app, arguments, catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result


def test_every_command_in_the_manual_parses_and_has_valid_settings():
    commands = typer.main.get_command(app).commands
    examples = [each for page in PAGES for each in shell_examples(page, "tokenmill")]
    assert len(examples) > 12
    for variables, (name, *arguments) in examples:
        commands[name].make_context(name, arguments)
        ours = {k: v for k, v in variables.items() if k.startswith(PREFIX)}
        read_settings(**{k.removeprefix(PREFIX).lower(): v for k, v in ours.items()})


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        pytest.param(*each, id=each[1][0])
        for each in shell_examples("serve.md", "tokenmill")
        if each[1][0] != "serve"
    ],
)
def test_a_command_on_the_serve_page(variables, arguments, localized, tmp_path):
    (tmp_path / "question.txt").write_text("Is Paris in France?\n")
    result = tokenmill(list(map(localized, arguments)), env=variables, input="Hi\n")
    if arguments[0] == "inspect":
        assert result.stdout.startswith("Served    tuned")
    elif "choices=yes" in arguments:
        assert result.stdout in ("yes\n", "no\n")
    elif "--json" in arguments:
        assert len(json.loads(result.stdout)["metrics"]["logprobs"][0]["top"]) == 2
    else:
        assert len(result.stdout) > 20


def test_the_session_on_the_batch_page(localized, tmp_path):
    (session,) = code_blocks("batch.md", "console")
    cat, command = (part.splitlines() for part in localized(session).split("$ ")[1:])
    (tmp_path / "in.jsonl").write_text("\n".join(cat[1:]) + "\n")
    arguments = shlex.split(command[0])[1:]
    assert tokenmill(arguments).stderr.splitlines() == command[1:]

    with (tmp_path / "in.jsonl").open("a") as file:
        file.writelines(code_blocks("batch.md", "json"))
    tokenmill(arguments)
    good, bad, openai = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (good["id"], bad["id"], bad["error"][:5]) == ("fr", 2, "E1001")
    assert (openai["custom_id"], openai["response"]["status_code"]) == ("a", 200)


def test_the_program_in_the_readme(localized, capsys):
    (code,) = code_blocks(README, "python")
    exec(localized(code), {})
    assert len(capsys.readouterr().out) > 20


def test_the_arguments_on_the_ray_page_are_settings():
    (config,) = map(yaml.safe_load, code_blocks("ray.md", "yaml"))
    (application,) = config["applications"]
    ((_, (_, import_path, *flags)),) = shell_examples("ray.md", "serve")
    assert import_path == application["import_path"] == "tokenmill.ray:build_openai_app"
    for given in (application["args"], dict(flag.split("=") for flag in flags)):
        assert int(given.pop("replicas")) > 1
        assert read_settings(**given).model == given["model"]


def test_the_training_example_saves_an_adapter_that_has_learnt_and_is_served(
    model, localized, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["train_lora.py", "weights/loras/pirate"])
    exec(localized((ROOT / "examples" / "train_lora.py").read_text()), names := {})
    token_ids, reply = names["prompt"] + names["reply"], names["reply"]
    trained = names["model"](torch.tensor([token_ids]), labels=names["labels"]).loss.item()
    with LLM(model, backend="reference") as llm:

        def loss(lora):
            inputs = {"prompt_token_ids": token_ids, "prompt_logprobs": True, "max_tokens": 0}
            scores = llm.generate(**inputs, lora=lora).metrics["prompt_logprobs"]
            return -sum(scores[-len(reply) :]) / len(reply)

        assert loss("pirate") == pytest.approx(trained, abs=2e-4)
        assert trained < loss(None) - 0.01
