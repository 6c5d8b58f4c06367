"""`LLM.embed` and `LLM.rerank`, with the tokens, limits and errors that every entrypoint has."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.doc_examples import doc_examples
from tests.support.hub import model_folder
from tests.support.tiny_encoders import relative_errors
from tokenmill import LLM, RequestError, SetupError
from tokenmill.processing import texts as limits

WORDS = st.lists(st.sampled_from(["a", "Bc", "dEf", "[SEP]", "?"]), max_size=45).map(" ".join)


def tokens_of(llm, task, **inputs):
    processor = llm._service.pooler_for(task).processor
    return [text for part in processor.tokenize(processor.validate(inputs, True)) for text in part]


def refused(code, message):
    return pytest.raises(RequestError, match=f"^{code} .*{message}")


@pytest.fixture(scope="module")
def oracle(folders):
    return transformers.AutoTokenizer.from_pretrained(folders[0])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(query=WORDS.filter(bool), text=WORDS.filter(bool), side=st.sampled_from(["left", "right"]))
def test_texts_and_pairs_are_framed_and_cut_as_by_transformers(llm, oracle, query, text, side):
    oracle.truncation_side = side
    cut = {"truncation": True, "max_length": 40, "return_token_type_ids": True}
    (single,) = tokens_of(llm, "embed", texts=[text], truncate=side)
    assert (
        single.token_ids.tolist() == oracle(text.lower().replace("[sep]", "[SEP]"), **cut).input_ids
    )
    assert single.second_start == len(single.token_ids)
    (pair,), expected = (
        tokens_of(llm, "rerank", query=query, texts=[text], truncate=side),
        oracle(query, text, **cut),
    )
    assert pair.token_ids.tolist() == expected.input_ids
    assert pair.second_start == expected.token_type_ids.count(0)


def test_vectors_have_unit_length_and_the_same_bits_in_any_company(llm, embedder):
    texts = [" ".join("abcdefg"[: n % 7] * (n % 5)) for n in range(300)]
    vectors = embedder.embed(iter(texts))
    assert (vectors.shape, vectors.dtype) == ((300, 48), np.float32)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-6)
    assert np.array_equal(llm.embed(texts[::-1])[::-1], vectors)
    assert np.array_equal(embedder.embed(texts[13]), vectors[13])
    assert embedder.embed([]).shape == (0, 48)
    short = embedder.embed(texts[13], dimensions=5)
    assert short == pytest.approx(vectors[13, :5] / np.linalg.norm(vectors[13, :5]), abs=1e-6)


def test_a_prompt_goes_first_and_survives_a_cut_on_the_left(embedder):
    for name, prompt in {"query": "ask", "document": "read", "title": "name it"}.items():
        assert np.array_equal(embedder.embed("b", prompt_name=name), embedder.embed(f"{prompt} b"))
    cut = embedder.embed("a " * 50 + "b " * 35, prompt_name="query", truncate="left")
    assert np.array_equal(cut, embedder.embed("ask" + " b" * 35))
    with refused("E1100", "prompt_name .*query, document, passage, title"):
        embedder.embed("b", prompt_name="summary")


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer_config.json", {"truncation_side": "left"}),
        (
            "tokenizer.json",
            {
                "truncation": {
                    "direction": "Left",
                    "max_length": 9,
                    "strategy": "LongestFirst",
                    "stride": 0,
                }
            },
        ),
    ],
)
def test_a_model_s_own_cuts_are_followed(embedder, folders, tmp_path, file, change):
    folder = shutil.copytree(folders[0], tmp_path / "own")
    for name, content in {
        file: change,
        "sentence_bert_config.json": {"tokenizer_args": {"model_max_length": 5}},
        "config_sentence_transformers.json": {"truncate_dim": 7},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | content))
    with LLM(folder) as own:
        cut = own.embed("a b c d e", truncate=True, prompt_name="query")
        assert np.array_equal(cut, embedder.embed("c d e")[:7])
        assert np.array_equal(own.embed("a", dimensions=9), embedder.embed("a", dimensions=9))


def test_a_long_text_is_named_unless_it_may_be_cut(llm):
    with refused("E1002", r"texts\[1\] has 41 tokens, and the limit is 40"):
        llm.embed(["a " * 38, "a " * 39])
    with refused("E1002", r"texts\[0\] has 20000000 characters"):
        llm.embed("a " * 10**7)
    with refused("E1002", r"texts\[0\], with the query, has 41 tokens"):
        llm.rerank("a " * 19, ["a " * 19])
    assert np.array_equal(llm.embed("a " * 10**7, truncate=True), llm.embed("a " * 38))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_cost_a_text_its_tokens(llm, monkeypatch, side):
    padded = f"a{' ' * 9000}b{' ' * 9000}c"
    assert np.array_equal(llm.embed(padded, truncate=side), llm.embed("a b c"))
    assert llm.rerank(padded, [padded], truncate=side) == llm.rerank("a b c", ["a b c"])
    with refused("E1002", r"texts\[0\] has too few tokens"):
        llm.embed(f"a{' ' * 10**6}b", truncate=side)
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 20_000)
    with refused("E1100", "more than 20000 characters"):
        llm.generate(texts=[padded] * 2, truncate=side)


@pytest.mark.parametrize(
    ("inputs", "code", "message"),
    [
        ({"query": "a"}, "E1001", "texts is empty"),
        ({"texts": ["a", 5]}, "E1100", r"texts\[1\] should be a valid string"),
        ({"texts": ["\ud800"]}, "E1100", r"texts\[0\]"),
        ({"texts": ["a"] * 2049}, "E1100", "more than 2048"),
        ({"texts": "a", "dimensions": 49}, "E1100", "at most 48"),
        ({"texts": "a", "query": "b", "dimensions": 2}, "E1100", "for embeddings"),
        ({"texts": "a", "prompt": "b"}, "E1100", "prompt is for generating"),
        ({"prompt": "a", "dimensions": 2}, "E1100", "dimensions is for embedding"),
        ({"prompt": "a", "truncate": "right"}, "E1100", "off or left"),
    ],
)
def test_bad_inputs_are_named(llm, inputs, code, message):
    with refused(code, message):
        llm.generate(**inputs)


@pytest.mark.parametrize("limit", ["MAX_CHARACTERS", "MAX_TOKENS"])
def test_only_a_program_s_own_call_may_pass_the_limits_of_a_request(llm, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 100)
    with refused("E1100", "texts has more than 100"):
        llm.generate(texts=["a b c"] * 30)
    assert len(llm.embed(["a b c"] * 3000)) == 3000


def test_the_inputs_of_a_prediction_give_the_same_numbers_as_json(llm):
    vectors, ranked, chat = llm.batch(
        [
            {"texts": '["a", "b c"]', "temperature": 0.7},
            {"texts": ["a", "b c", "a"], "query": "d"},
            {"prompt": "Hi", "max_tokens": 2},
        ]
    )
    rows = [each["embedding"] for each in json.loads(vectors.text)["data"]]
    assert np.array_equal(np.array(rows, np.float32), llm.embed(["a", "b c"]))
    assert (vectors.metrics["input_token_count"], chat.metrics["output_token_count"]) == (7, 2)
    scores = llm.rerank("d", ["a", "b c", "a"]).tolist()
    order = sorted(range(3), key=lambda index: -scores[index])
    expected = [{"index": index, "relevance_score": scores[index]} for index in order]
    assert json.loads(ranked.text)["results"] == expected


def test_the_examples_in_the_docs(llm):
    embedded, ranked = (json.loads(e.text) for e in llm.batch(doc_examples("embeddings.md")))
    assert (len(embedded["data"][0]["embedding"]), len(ranked["results"])) == (32, 2)


def test_each_model_says_what_it_is_for(llm, embedder, tiny_model):
    with refused("E1004", "embedder cannot generate.*LLM.embed"):
        embedder.generate(prompt="Hi")
    with refused("E1004", "embedder cannot rerank"):
        embedder.rerank("a", ["b"])
    with refused("E1004", "reranker cannot embed.*LLM.rerank"):
        llm.embed("a", model="reranker")
    with refused("E1100", "model should name"):
        llm.embed("a", model="other")
    with LLM(tiny_model) as chat, refused("E1004", "cannot embed.*EXTRA_MODELS"):
        chat.embed("a")


def test_settings_that_cannot_be_followed_stop_the_set_up(folders, tiny_model, tmp_path):
    namesake = shutil.copytree(folders[0], tmp_path / "embedder")
    for given_settings, message in [
        ({"extra_models": [tiny_model]}, "EXTRA_MODELS.* no embedder or reranker"),
        ({"extra_models": [namesake]}, "Another model is served as embedder"),
        ({"extra_models": "./nowhere"}, "EXTRA_MODELS.* does not exist"),
        ({"tensor_parallel": 2}, "one device"),
        ({"context_length": 3}, "no room"),
    ]:
        with pytest.raises(SetupError, match=message):
            LLM(folders[0], **given_settings)


@torch.no_grad()
def test_real_weights_agree_with_transformers():
    name, texts = (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        ["Naïve BREAD in 東京.", "Paris is in France."],
    )
    folder, query = model_folder(name), "Where is Paris?"
    pairs = transformers.AutoTokenizer.from_pretrained(folder)(
        [query] * 2, texts, padding=True, return_tensors="pt"
    )
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits
    with LLM(folder) as reranker:
        scores = reranker.rerank(query, texts)
    assert relative_errors(scores, logits[:, 0].numpy()) < 1e-3
    assert scores[0] < 0 < scores[1]


@torch.no_grad()
def test_a_real_embedder_gives_the_unit_mean_of_256_tokens_as_its_files_say():
    folder = model_folder("sentence-transformers/all-MiniLM-L6-v2")
    texts = ["Naïve BREAD in 東京.", "", " " * 9000 + "cats", "first " * 200 + "last " * 200]
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    states = transformers.AutoModel.from_pretrained(folder)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((states * batch.attention_mask[..., None]).sum(1))
    with LLM(folder) as embedder:
        assert relative_errors(embedder.embed(texts, truncate=True), expected.numpy()).max() < 2e-3
