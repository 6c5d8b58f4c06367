"""A batch's output is one model's answers to one input, however often the job is run."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.adapters import random_factors, write_adapter
from tests.support.batches import count_lines, mixed_lines, openai_line, write_lines
from tests.support.hub import model_folder
from tokenmill.entrypoints.batch.output_file import OutputFile
from tokenmill.entrypoints.batch.provenance import Provenance
from tokenmill.entrypoints.cli.batch import batch
from tokenmill.errors import SetupError
from tokenmill.runtime.settings import Settings

FIRST_RELEASE = Path(__file__).parent / "first_release"
"""`tokenmill batch` of commit 7caca57 wrote its output, with SmolLM2-135M-Instruct."""


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setenv("TOKENMILL_THREADS", "1")
    monkeypatch.setenv("TOKENMILL_KV_CACHE_TOKENS", "1024")


@pytest.fixture
def job(tiny_model, tmp_path):
    """Its model, its input, and an output that was cut off in its last line."""
    model = shutil.copytree(tiny_model, tmp_path / "model")
    source, out = write_lines(tmp_path / "in", mixed_lines(8)), tmp_path / "out"
    batch(source, out, str(model))
    out.write_bytes(out.read_bytes()[:-9])
    return model, source, out


def refusal(source, out, model):
    before = out.read_bytes()
    with pytest.raises(SetupError) as caught:
        batch(source, out, str(model))
    assert out.read_bytes() == before
    return str(caught.value)


def test_a_job_goes_on_with_a_copy_of_its_model_anywhere(job, tmp_path, monkeypatch):
    model, source, out = job
    monkeypatch.setenv("TOKENMILL_SPECULATION", "0")
    batch(source, out, str(shutil.copytree(model, tmp_path / "moved", copy_function=shutil.copy)))
    makers = [json.loads(line)["made_by"] for line in out.read_text().splitlines()]
    assert [each["model"] for each in makers] == ["model"] * 7 + ["moved"]
    assert len({each["files"] for each in makers}) == 1


def test_another_model_or_setting_is_refused(job, monkeypatch):
    model, source, out = job
    assert "was made with the model model." in refusal(source, out, model_folder())
    for name in ("model.safetensors", "generation_config.json", "tokenizer_config.json"):
        whole = (model / name).read_bytes()
        (model / name).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        assert "other files of model" in refusal(source, out, model)
        (model / name).write_bytes(whole)
    (model.parent / "own.jinja").write_text("{{ messages[0].content }}")
    changes = {"QUANTIZE": "int8", "CONTEXT_LENGTH": "99", "TEMPLATE_DATE": "2026-01-02"}
    for name, value in (changes | {"CHAT_TEMPLATE": str(model.parent / "own.jinja")}).items():
        with monkeypatch.context() as changed:
            changed.setenv(f"TOKENMILL_{name}", value)
            assert f"TOKENMILL_{name} unset" in refusal(source, out, model)
    batch(source, out, str(model))
    assert "was made with" in refusal(source, out, model_folder()), "even once it is finished"


@pytest.mark.parametrize(
    "line",
    [
        {"prompt": "a", "lora": "one", "max_tokens": 1},
        openai_line("c", "/v1/completions", model="one"),
    ],
)
def test_only_an_adapter_that_a_line_used_must_stay(
    service, tiny_model, tmp_path, monkeypatch, line
):
    def install(name, seed):
        factors = random_factors(service.model_info.adapter_shapes, seed=seed)
        write_adapter(tmp_path / "loras" / name, factors)

    monkeypatch.setenv("TOKENMILL_LORA_DIR", str(tmp_path / "loras"))
    source, out = write_lines(tmp_path / "in", [line]), tmp_path / "out"
    install("one", 0)
    batch(source, out, str(tiny_model))
    install("two", 1)
    batch(source, out, str(tiny_model))
    install("one", 2)
    assert "other files of the adapter one" in refusal(source, out, tiny_model)


def test_a_model_in_the_hubs_cache_equals_its_copy(tmp_path):
    copy = shutil.copytree(model_folder(), tmp_path / "copy")
    cached, copied = (Provenance(Settings(model=str(each))) for each in (model_folder(), copy))
    assert copied.difference(cached.of_line(None)) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines[:300],
        lambda lines: [*lines, {"prompt": "more"}],
        lambda lines: [{"prompt": "already answered"}, *lines[1:]],
        lambda lines: [*lines[:-1], {"prompt": "not read yet"}],
    ],
    ids=["shortened", "appended", "first", "last"],
)
def test_an_input_that_changes_during_the_run_is_a_failure(
    tiny_model, tmp_path, monkeypatch, change
):
    lines = [{"prompt": "", "id": "x" * 100}] * 1000
    source, write = write_lines(tmp_path / "in", lines), OutputFile.write

    def write_and_change(output, answer):
        if not output.num_lines:
            write_lines(source, change(lines))
        write(output, answer)

    monkeypatch.setattr(OutputFile, "write", write_and_change)
    with pytest.raises(SetupError, match="has changed during the run"):
        batch(source, tmp_path / "out", str(tiny_model))


def test_an_output_of_the_first_release_goes_on(tiny_model, tmp_path, capsys):
    *kept, last = (FIRST_RELEASE / "out.jsonl").read_bytes().splitlines(keepends=True)
    out = tmp_path / "out"
    out.write_bytes(b"".join(kept) + last[:50])
    batch(FIRST_RELEASE / "in.jsonl", out, str(tiny_model))
    assert capsys.readouterr().err.endswith("6 of 6 lines are done, 3 with an error.\n")
    assert out.read_bytes().startswith(b"".join(kept))
    assert count_lines(out) == 6
    assert json.loads(out.read_bytes().splitlines()[-1])["id"] == json.loads(last)["id"]
