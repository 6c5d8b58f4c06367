"""`tokenmill predict`, `check`, and the ways that `serve` fails to start."""

import json
import re
import socket
import sys
from importlib.metadata import version
from unittest.mock import patch

import torch
import typer
from typer.testing import CliRunner

from tests.support.hub import model_folder, model_name
from tests.support.server import free_port, run_tokenmill
from tokenmill.entrypoints.cli.main import app
from tokenmill.entrypoints.cog.schema import predictor_file, read_signature
from tokenmill.runtime.settings import Settings

SLOW_IMPORTS = ("transformers", "torch._dynamo", "triton", "PIL", "cog", "huggingface_hub")


def test_predict_prints_the_answer_alone(tmp_path):
    model_folder()
    (tmp_path / "prompt.txt").write_bytes("What is the capital of France?\r\n".encode("utf-16"))
    flags = ["-i", "prompt=@prompt.txt", "-i", "temperature=0", "-i", "max_tokens=20"]
    result = run_tokenmill("predict", *flags, cwd=tmp_path, model=model_name())
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == "The capital of France is Paris.\n"


def test_predict_with_json_prints_the_prediction_and_imports_little(tiny_model, tmp_path):
    result = run_tokenmill(
        *["predict", "--json", "@-"],
        stdin='{"prompt": "鱻", "min_tokens": 3, "max_tokens": 3}',
        command=[sys.executable, "-X", "importtime", "-m", "tokenmill.entrypoints.cli.main"],
        cwd=tmp_path,
        model=tiny_model,
    )
    prediction = json.loads(result.stdout)
    assert prediction["status"] == "succeeded"
    assert prediction["output"]
    assert prediction["metrics"]["output_token_count"] == 3
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & set(SLOW_IMPORTS)


def test_a_failure_prints_the_coded_error_alone(tiny_model, tmp_path):
    flags = ["-i", "prompt=" + " a" * 300, "-i", "prompt_template={prompt}"]
    result = run_tokenmill(
        "predict", *flags, "--model", tiny_model, cwd=tmp_path, kv_cache_tokens=256
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(
        "E1002 PromptTooLong: Prompt length (300) exceeds maximum input length (255)"
    )
    assert result.stderr.count("\n") == 1


def test_the_predictor_can_be_called_without_cogs_server(tiny_model, tmp_path):
    script = f"""
import asyncio, runpy
predictor = runpy.run_path({str(predictor_file())!r})["Predictor"]()
predictor.setup({str(tiny_model)!r})
print("".join(asyncio.run(predictor.predict(prompt="Hi", choices=["yes"]))))
"""
    result = run_tokenmill(command=[sys.executable, "-c", script], cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "yes\n"), result.stderr


def test_check_reports_the_back_end_kernels_limits_and_speed(tiny_model, tmp_path):
    result = run_tokenmill("check", tiny_model, cwd=tmp_path, context_length=300)
    assert result.returncode == 0, result.stderr
    for words in ("chosen because", "Kernels   ok", "Served context: 300", "for 16 at once"):
        assert words in result.stdout
    # The self-check's made-up model has a number format too, which is not the one in use.
    in_use = "b?float16" if torch.cuda.is_available() else "int16"
    (named,) = re.findall(r"\b(?:bf|b?float|int)\d+\b(?<!-bf16)", result.stdout)
    assert re.fullmatch(in_use, named)


def test_serve_ends_with_the_reason_when_set_up_fails(tiny_model, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    result = run_tokenmill("serve", "--port", free_port(), cwd=tmp_path, model=".")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("model.safetensors is missing")


def test_serve_names_a_bad_setting_and_a_busy_port(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        serve = ("serve", "--port", taken.getsockname()[1])
        assert "Change --host or --port" in run_tokenmill(*serve, cwd=tmp_path).stderr
        assert "TOKENMILL_THREADS" in run_tokenmill(*serve, cwd=tmp_path, threads=0).stderr


def test_every_setting_is_a_flag_that_wins_over_its_variable(tiny_model, monkeypatch):
    serve = typer.main.get_command(app).commands["serve"]
    flags = {each for param in serve.params for each in param.opts}
    assert {f"--{name.replace('_', '-')}" for name in Settings.model_fields} - flags == {"--model"}
    monkeypatch.setenv("TOKENMILL_CONTEXT_LENGTH", "100")
    for flags, expected in ((["--context-length", "200", "--no-speculation"], 200), ([], 100)):
        with patch.dict("os.environ"):
            result = CliRunner().invoke(app, ["inspect", str(tiny_model), "--json", *flags])
        assert json.loads(result.stdout)["context_length"] == expected


def test_the_help_explains_every_setting_whole_on_a_narrow_terminal():
    assert not [n for n, f in Settings.model_fields.items() if not f.description and n != "model"]
    text = CliRunner().invoke(app, ["serve", "--help"], terminal_width=80).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert "--max-model-len" in "".join(text.split())
    assert text.index("\nServer:") < text.index("\n  --api-key KEY")


def test_one_error_gives_our_name_for_each_of_vllm_s_flags(monkeypatch):
    flags = "--model a --max-model-len=9 -tp 2 --no-enable-prefix-caching --tool_call_parser hermes"
    result = CliRunner().invoke(app, ["serve", *flags.split()])
    assert result.exit_code == 2
    for words in (
        "first argument",
        "Use --context-length.",
        "Use --tensor-parallel.",
        "Use --prefix-cache.",
        "is not needed",
    ):
        assert words in result.stderr
    for flag in ("--task", "--runner", "--hf-overrides", "--tokenizer"):
        assert f"{flag} is vLLM's" in CliRunner().invoke(app, ["serve", flag, "a"]).stderr
    monkeypatch.setenv("VLLM_API_KEY", "a")
    assert "Set TOKENMILL_API_KEY" in str(CliRunner().invoke(app, ["serve"]).exception)


def test_the_version_and_the_inputs_are_shown_without_a_model(tmp_path):
    assert run_tokenmill("--version", cwd=tmp_path).stdout == f"tokenmill {version('tokenmill')}\n"
    lines = run_tokenmill("predict", "--help", cwd=tmp_path).stdout.splitlines()
    assert {word for line in lines for word in line.split()[:1]} >= read_signature().inputs.keys()
