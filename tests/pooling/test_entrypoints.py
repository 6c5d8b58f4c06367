"""Embeddings and reranking through HTTP, Cog, batches and the command line."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx2
import numpy as np
import openai
import pytest

from tests.openai.calls import KEY, serving
from tests.support.batches import openai_line, write_lines
from tests.support.server import running_server
from tests.support.waiting import wait_until
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.cli import inspect
from tokenmill.runtime.settings import Settings

TEXTS = ["a b", "", "cde f"]


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm._service, Settings(api_key=KEY)) as (client, _):
        yield client


def post(client, path, key=KEY, **body):
    url = client.base_url.copy_with(path=path)
    reply = httpx2.post(str(url), json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60)
    return reply.status_code, reply.json()


def vectors_in(reply):
    assert [each["index"] for each in reply["data"]] == [*range(len(reply["data"]))]
    return np.array([each["embedding"] for each in reply["data"]], np.float32)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])
def test_openai_s_client_gets_the_bits_of_the_library(client, llm, encoding):
    for texts in (TEXTS, TEXTS * 200):
        reply = client.embeddings.create(model="embedder", input=texts, user="me", **encoding)
        assert np.array_equal(vectors_in(reply.model_dump()), llm.embed(texts))
        assert (reply.model, reply.usage.total_tokens) == ("embedder", 4 * len(texts))
    short = client.embeddings.create(model="embedder", input='["a"]', dimensions=3, **encoding)
    assert np.array_equal(vectors_in(short.model_dump()), llm.embed(['["a"]'], dimensions=3))


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(client, llm, path):
    scores, documents = llm.rerank("g", TEXTS).tolist(), [TEXTS[0], TEXTS[1], {"text": TEXTS[2]}]
    status, reply = post(
        client, path, query="g", documents=documents, top_n=2, return_documents=True
    )
    assert (status, reply["model"]) == (200, "reranker")
    assert reply["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(scores)[:0:-1]
    ]


@pytest.mark.parametrize(
    "spelling", [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}]
)
def test_other_servers_ways_to_truncate(client, llm, spelling):
    _, reply = post(client, "/v1/embeddings", input="a " * 99, input_type="query", **spelling)
    assert np.array_equal(vectors_in(reply), llm.embed(["ask" + " a" * 35]))


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "code"),
    [
        ("embeddings", {}, 400, "input", "E1001"),
        ("embeddings", {"input": [[1, 2]]}, 400, "input", "E1100"),
        ("embeddings", {"input": {"a": 1}}, 400, "input", "E1100"),
        ("embeddings", {"input": ["a", None]}, 400, "input[1]", "E1100"),
        ("embeddings", {"input": ["a", "a " * 99]}, 400, "input[1]", "context_length_exceeded"),
        ("embeddings", {"input": "a", "encoding_format": []}, 400, "encoding_format", "E1100"),
        ("embeddings", {"input": "a", "truncate": 3}, 400, "truncate", "E1100"),
        ("embeddings", {"input": "a", "dimension": 3}, 400, "dimension", "E1100"),
        ("embeddings", {"input": "a", "model": "chat"}, 400, "model", "E1004"),
        ("embeddings", {"input": "a", "model": "reranker"}, 400, "model", "E1004"),
        ("embeddings", {"input": "a", "model": "other"}, 404, "model", "model_not_found"),
        ("rerank", {"documents": ["a"]}, 400, "query", "E1001"),
        ("rerank", {"query": "a", "documents": "b"}, 400, "documents", "E1100"),
        ("rerank", {"query": "a", "documents": [{}]}, 400, "documents[0]", "E1100"),
        ("rerank", {"documents": [{"title": "a", "text": "b"}]}, 400, "documents[0]", "E1100"),
        ("rerank", {"max_tokens_per_doc": 0}, 400, "max_tokens_per_doc", "E1100"),
        ("rerank", {"query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n", "E1100"),
        ("completions", {"prompt": "a", "model": "embedder"}, 400, "model", "E1004"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "model", "model_not_found"),
    ],
)
def test_a_bad_body_gets_a_code_and_the_field_s_name(client, path, body, status, param, code):
    found, reply = post(client, f"/v1/{path}", **body)
    assert (found, reply["error"]["param"], reply["error"]["code"]) == (status, param, code)


@pytest.mark.parametrize(("places", "engine_places"), [(1, 9), (9, 1)])
def test_a_full_queue_is_one_key_s_and_no_fault(llm, monkeypatch, caplog, places, engine_places):
    engine, go = llm._service.pooler_for("embed").engine, Event()
    run, settings = engine._model.run, Settings(api_key=[KEY, f"{KEY}2"])
    monkeypatch.setattr(engine._model, "run", lambda *given: go.wait(60) and run(*given))
    monkeypatch.setattr(engine, "_max_queue", engine_places)
    with serving(llm._service, settings, max_queue=places) as (client, _):
        with ThreadPoolExecutor() as pool:
            first = pool.submit(post, client, "/v1/embeddings", input=["a"] * 17)
            wait_until(lambda: engine._live)
            status, refusal = post(client, "/v1/embeddings", input="a")
            other = pool.submit(post, client, "/v1/embeddings", f"{KEY}2", input=["a"] * 17)
            wait_until(lambda: len(engine._live) == 2 or other.done())
            go.set()
        assert (status, first.result()[0], other.result()[0]) == (429, 200, 200)
    assert refusal["error"]["message"].endswith("The queue is full. A retry in a moment can help.")
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("limit", "kept"), [(2, 2), (4096, 36)])
def test_cohere_s_limit_cuts_each_document(client, llm, limit, kept):
    body = {"query": "g", "documents": ["a " * 99], "max_tokens_per_doc": limit}
    (result,) = post(client, "/v2/rerank", **body)[1]["results"]
    assert result["relevance_score"] == llm.rerank("g", ["a " * kept]).item()


def test_documents_that_come_back_count_whole(client):
    body = {"query": "a", "documents": ["a " * 2_000_001] * 2, "truncate": True}
    assert post(client, "/v1/rerank", **body)[0] == 200
    status, reply = post(client, "/v1/rerank", **body, return_documents=True)
    assert (status, reply["error"]["param"]) == (400, "documents")


def test_every_model_is_listed_and_counts_its_own_tokens(client):
    listed = {each.id: each.max_model_len for each in client.models.list()}
    assert (list(listed), listed["embedder"]) == (["chat", "embedder", "reranker"], 40)
    assert client.models.retrieve("reranker").id == "reranker"
    _, counted = post(client, "/tokenize", model="embedder", prompt="a b")
    assert counted == {"count": 4, "max_model_len": 40, "tokens": [0, 4, 5, 2]}


def test_a_batch_takes_both_formats(llm, tmp_path):
    lines = [
        {"texts": TEXTS},
        openai_line("e", "/v1/embeddings", input=TEXTS),
        openai_line("r", "/v1/rerank", query="g", documents=TEXTS),
        openai_line("long", "/v1/embeddings", input="a " * 99),
    ]
    source = InputFile.scan(write_lines(tmp_path / "in.jsonl", lines))
    own, *others = (json.loads(each.text) for each in answer_lines(llm._service, source))
    embedded, ranked, long = (each["response"] for each in others)
    for reply in (json.loads(own["text"]), embedded["body"]):
        assert np.array_equal(vectors_in(reply), llm.embed(TEXTS))
    assert ranked["body"]["results"][0]["relevance_score"] == llm.rerank("g", TEXTS).max()
    assert long["status_code"] == 400


def test_inspect_gives_an_embedder_s_own_limit(folders, capsys):
    inspect.run(str(folders[0]), as_json=False)
    lines = capsys.readouterr().out
    assert "It embeds texts" in lines
    assert "Context   40 tokens" in lines
    assert "Cache" not in lines


def test_a_server_of_an_embedder_answers_cog_and_openai(folders, llm):
    with running_server(folders[0], extra_models=folders[1]) as server:
        embedded, ranked = server.predict(texts=TEXTS * 100), server.predict(query="g", texts=TEXTS)
        assert np.array_equal(vectors_in(json.loads(embedded.text)), llm.embed(TEXTS * 100))
        assert embedded.metrics["input_token_count"] == 1200
        assert json.loads(ranked.text)["results"][0]["index"] == llm.rerank("g", TEXTS).argmax()
        assert server.predict(prompt="Hi").code == "E1004"
        assert server.predict(texts=["a " * 99]).code == "E1002"
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            assert len(client.embeddings.create(model="embedder", input=TEXTS).data) == 3
            for path in ("/v1/chat/completions", "/v1/messages"):
                chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
                status, reply = post(client, path, **chat)
                assert (status, "cannot generate" in reply["error"]["message"]) == (400, True)
            assert post(client, "/detokenize", tokens=[4]) == (200, {"prompt": "a"})
        assert server.metric("predictions_total", outcome="pooled") == 3
