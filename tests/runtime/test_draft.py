"""`DRAFT_MODEL`, from the setting on."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tokenmill import LLM
from tokenmill.errors import SetupError


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "draft")


def test_a_draft_with_an_added_token_drafts_and_changes_nothing(tiny, tiny_model, copy):
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|own|>"])
    tokenizer.save(str(copy / "tokenizer.json"))
    inputs = {"prompt": "Hello", "max_tokens": 30, "seed": 1}
    with LLM(tiny_model, draft_model=str(copy), kv_cache_tokens=1024) as llm:
        assert llm.generate(**inputs).text == tiny.generate(**inputs).text
        assert llm._service.generator.engine.stats().drafted_tokens > 0


def test_another_tokenizer_fails_set_up_with_the_reason(tiny_model, copy):
    saved = json.loads((copy / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (copy / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(SetupError, match=r"DRAFT_MODEL.*another tokenizer.* is 'b'.* is 'a'"):
        LLM(tiny_model, draft_model=str(copy))


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "does not exist"), ({"speculation": False}, "SPECULATION is off")]
)
def test_other_faults_name_the_setting(tiny_model, tmp_path, settings, reason):
    with pytest.raises(SetupError, match=f"TOKENMILL_DRAFT_MODEL.*{reason}"):
        LLM(tiny_model, draft_model=str(tmp_path / "missing"), **settings)
