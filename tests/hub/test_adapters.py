"""An adapter as the model: it and its base are fetched and found."""

import json
import re

import pytest

from tests.hub.repositories import SHARDED, SINGLE, contents
from tests.support.adapters import save_with_peft
from tests.support.tiny_models import save_tiny_model
from tests.support.tokenizers import byte_level_pipeline, save_pipeline
from tokenmill.entrypoints.cli import inspect
from tokenmill.errors import SetupError
from tokenmill.hub.adapters import find_base, is_adapter, text_files
from tokenmill.hub.download import download
from tokenmill.hub.locate import find_model
from tokenmill.runtime.model_files import ModelFiles


def adapter_on(base, **config):
    config = json.dumps({"base_model_name_or_path": base} | config).encode()
    return {"adapter_config.json": config, "adapter_model.safetensors": b"x"}


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_download_fetches_both_and_a_later_one_replaces_both(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = tmp_path / "weights"
    own = adapter_on("test/single") | {"chat_template.jinja": b"own"}
    hub.models["test/adapter"] = own | {"training_args.bin": b"x", "checkpoint-1/a.json": b"x"}
    download("test/single", None, weights)
    write(weights / "loras", {"notes.txt": b"mine"})
    mine = {"loras/notes.txt": b"mine"}

    download("test/adapter", None, weights)
    assert {k: v for k, v in contents(weights).items() if "base/" not in k} == own | mine
    assert contents(weights / "base") == SINGLE
    hub.num_requests = 0
    assert (find_base(find_model(None), None), hub.num_requests) == (weights / "base", 0)

    download("test/adapter", None, weights, base_model="test/sharded")
    assert contents(weights / "base") == SHARDED
    download("test/single", None, weights)
    assert contents(weights) == SINGLE | mine and not (weights / "base").exists()


def test_a_hub_id_is_cached_with_its_base(hub):
    hub.models["test/adapter"] = adapter_on("test/single")
    folder = find_model("test/adapter")
    assert contents(find_base(folder, None)) == SINGLE
    hub.num_requests = 0
    assert contents(find_base(find_model("test/adapter"), None)) == SINGLE
    assert hub.num_requests == 0
    assert contents(find_base(folder, "test/sharded")) == SHARDED


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        (adapter_on("test/none"), "no such model.*(BASE_MODEL|base-model)"),
        (adapter_on("/trainer/model"), "folder.*(BASE_MODEL|base-model)"),
        (adapter_on("test/single", revision="gone"), "no such revision"),
        (adapter_on("test/adapter"), "an adapter too"),
        (adapter_on(None), "has no base_model_name_or_path"),
    ],
)
def test_a_base_that_cannot_be_had_is_explained(hub, tmp_path, files, complaint):
    hub.models["test/adapter"] = files
    with pytest.raises(SetupError, match=complaint):
        download("test/adapter", None, tmp_path / "weights")
    assert not (tmp_path / "weights").exists() and "adapter_model.safetensors" not in hub.sent
    with pytest.raises(SetupError, match=complaint):
        find_base(write(tmp_path / "adapter", files), None)


@pytest.mark.parametrize(
    "files",
    [
        adapter_on("unsloth/single-bnb-4bit", revision="of-the-4-bit-copy"),
        adapter_on("unsloth/single-unsloth-bnb-4bit"),
        adapter_on("unsloth/single", revision="unsloth"),
    ],
)
def test_the_base_as_unsloth_names_it(hub, tmp_path, files, caplog):
    hub.models |= {"unsloth/single": SINGLE, "test/adapter": files}
    download("test/adapter", None, tmp_path / "weights")
    assert contents(tmp_path / "weights" / "base") == SINGLE
    assert contents(find_base(write(tmp_path / "adapter", files), None)) == SINGLE
    assert caplog.text.count("bitsandbytes") == (b"bnb" in files["adapter_config.json"])


@pytest.mark.parametrize(
    ("others", "is_bare"),
    [
        (["config.json", "pytorch_model_fsdp.bin"], True),  # Axolotl with FSDP
        (["pytorch_model.bin"], True),  # TRL's value head
        (["config.json", "pytorch_model.bin"], False),
        (["config.json", "model.safetensors.index.json"], False),
    ],
)
def test_a_trainers_other_files_make_no_whole_model(tmp_path, others, is_bare):
    folder = write(tmp_path / "a", adapter_on("test/single") | dict.fromkeys(others, b"{}"))
    assert is_adapter(folder) == is_bare


def test_a_cut_off_base_is_no_model(hub, tmp_path):
    hub.models["test/adapter"] = adapter_on("test/single")
    hub.serve_bytes = 100_000
    with pytest.raises(SetupError, match="resumes"):
        download("test/adapter", None, tmp_path / "weights")
    with pytest.raises(SetupError, match="did not finish"):
        find_model(str(tmp_path / "weights"))


def test_an_adapter_is_not_served_on_the_base_of_an_unfinished_download(hub, tmp_path):
    hub.models |= {"test/old": adapter_on("test/single"), "test/new": adapter_on("test/sharded")}
    download("test/old", None, weights := tmp_path / "weights")
    hub.refusal = (
        500,
        lambda method, path: method == "GET" and "single" in path and "safet" in path,
    )
    with pytest.raises(SetupError, match="HTTP 500"):
        download("test/new", None, weights, draft_model="test/single")
    assert contents(weights / "base") == SHARDED
    with pytest.raises(SetupError, match="did not finish"):
        find_model(str(weights))


BASE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@pytest.mark.parametrize(
    ("own", "inherited"),
    [
        ({}, BASE_FILES),
        ({"chat_template.jinja": b"own"}, BASE_FILES[:3]),
        ({"tokenizer.model": b"own"}, ("config.json", "chat_template.jinja")),
    ],
)
def test_the_adapters_text_files_win(tmp_path, own, inherited):
    base = write(tmp_path / "base", dict.fromkeys(BASE_FILES, b"base"))
    adapter = write(tmp_path / "adapter", own | {"config.json": b"never read"})
    with text_files(adapter, base) as folder:
        assert contents(folder) == dict.fromkeys(inherited, b"base") | own


@pytest.mark.parametrize(
    ("own", "setting", "expected"),
    [
        ({}, None, "base"),
        ({"tokenizer_config.json": '{"chat_template": null}'}, None, "base"),
        ({"tokenizer_config.json": '{"chat_template": "own"}'}, None, "own"),
        ({"chat_template.jinja": "own"}, None, "own"),
        ({"chat_template.jinja": "own"}, "set", "set"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_settings_template_wins_and_then_the_adapters(
    tmp_path, own, setting, expected, encoding
):
    base = save_pipeline(tmp_path / "base", byte_level_pipeline(), chat_template="base")
    adapter = write(
        tmp_path / "adapter", {name: text.encode(encoding) for name, text in own.items()}
    )
    (template := tmp_path / "set.jinja").write_text("set", encoding)
    files = ModelFiles(base, adapter, chat_template=setting and template)
    assert files.tokenizer().chat_templates == {"default": expected}


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"use_dora": True}, "tuned.*on test/base.*would share a batch"),
        ({"vocab_size": 309}, "tuned.*tables of 309 tokens, so it changes 2 of"),
        ({"modules_to_save": ["norm"]}, "tuned.*would be refused, because it replaces"),
        ({"r": 200}, "refused.*has rank 200"),
    ],
)
def test_inspect_plans_from_headers_what_set_up_does_from_files(
    hub, tmp_path, capsys, config, said
):
    base = save_tiny_model(tmp_path / "base", intermediate_size=512, tie_word_embeddings=False)
    save_with_peft(adapter := tmp_path / "adapter", base, **config)
    named = json.loads((adapter / "adapter_config.json").read_text())
    named["base_model_name_or_path"] = "test/base"
    (adapter / "adapter_config.json").write_text(json.dumps(named))
    hub.models |= {"test/base": contents(base), "test/adapter": contents(adapter)}
    inspect.run("test/adapter", as_json=False)
    outlined = capsys.readouterr().out
    assert re.search(said, outlined, re.DOTALL), outlined
    assert hub.sent["model.safetensors"] < (base / "model.safetensors").stat().st_size / 4
    find_base(find_model("test/adapter"), None)
    inspect.run("test/adapter", as_json=False)
    whole = capsys.readouterr().out
    assert re.search(said, whole, re.DOTALL) and "No weight was fetched" not in whole
    assert re.findall("Weights.*", whole) == re.findall("Weights.*", outlined)
