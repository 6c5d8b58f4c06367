import asyncio
from contextlib import closing
from fractions import Fraction

import pytest
from starlette.requests import Request
from starlette.responses import Response

from tokenmill import SetupError
from tokenmill.backends import machine
from tokenmill.entrypoints.http.admission import Uploads
from tokenmill.entrypoints.http.guard import Guard
from tokenmill.entrypoints.ray import build_openai_app, placement
from tokenmill.entrypoints.ray.affinity import session_of, session_of_response
from tokenmill.entrypoints.ray.placement import Share, load_replica, settings_to_send, share_out
from tokenmill.entrypoints.ray.serve import Router
from tokenmill.runtime.settings import Settings

CARDS = {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("nodes", "replicas", "settings", "share"),
    [
        ([{"CPU": 16}], 3, {}, Share(5, 0, 3)),
        ([{}, {"CPU": 16}, {"CPU": 16}], 2, {}, Share(16, 0, 2)),
        ([{"CPU": 16}, {"CPU": 8}], 3, {}, Share(8, 0, 3)),
        ([{"CPU": 16}], 2, {"threads": 3}, Share(3, 0, 5)),
        ([{"CPU": 2}], 3, {}, Share(1, 0, 2)),
        ([{"CPU": 64}, CARDS], 2, {}, Share(8, 1, 4)),
        ([CARDS], 2, {"tensor_parallel": 2}, Share(16, 2, 2)),
        ([CARDS], 5, {}, Share(1, 1, 4)),
        ([CARDS], 2, {"backend": "cpu"}, Share(16, 0, 2)),
        ([{"CPU": 8}], 1, {"backend": "cuda"}, Share(1, 1, 0)),
    ],
)
def test_machines_are_shared_out(nodes, replicas, settings, share):
    assert share_out(nodes, replicas, Settings(**settings)) == share


def test_replicas_get_what_was_set_here_and_a_folder_by_its_whole_path(tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    monkeypatch.setenv("TOKENMILL_QUANTIZE", "int8")
    given = settings_to_send(Settings(model=tiny_model.name))
    assert (given["model"], given["quantize"]) == (str(tiny_model), "int8")
    assert "kv_cache_tokens" not in given
    assert settings_to_send(Settings(model="/on/the/workers"))["model"] == "/on/the/workers"


def test_replicas_find_the_adapters_and_the_draft_that_are_here(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "lora_dir" not in settings_to_send(Settings())
    for name in ("weights/loras", "ggufs"):
        (tmp_path / name).mkdir(parents=True)
    given = settings_to_send(Settings(model=str(tiny_model), draft_model="ggufs:Q8_0"))
    assert given["lora_dir"] == str(tmp_path / "weights" / "loras")
    assert given["draft_model"] == f"{tmp_path / 'ggufs'}:Q8_0"


def test_replicas_on_one_machine_divide_its_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "_HOST_CACHE_SHARE", 2**-12)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 2**34)
    monkeypatch.setattr(placement, "_cpu_share", lambda: Fraction(1, 4))
    monkeypatch.setattr(placement, "configure_logging", lambda _: None)

    def num_pages(replicas, **settings):
        given = {"model": str(tiny_model), "backend": "cpu", **settings}
        with closing(load_replica(given, replicas)[0]) as service:
            return service.generator.engine.stats().num_pages

    alone = num_pages(1)
    assert (num_pages(2), num_pages(8)) == (alone // 2, alone // 4)
    assert num_pages(8, kv_cache_tokens=16 * alone) == alone


@pytest.mark.parametrize(
    ("args", "complaint"),
    [({"replicas": "0"}, "replicas should be"), ({"modle": "x"}, "no setting named modle")],
)
def test_the_application_names_a_bad_argument(args, complaint):
    with pytest.raises(SetupError, match=complaint):
        build_openai_app(args)


def test_a_session_lasts_through_its_turns_and_is_not_shared_by_a_system_prompt():
    def chat(*texts, **fields):
        roles = ("system", "user", "assistant", "user")
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        return session_of({"messages": messages, **fields})

    assert chat("s", "a") == chat("s", "a", "b", "c") != chat("s", "b")
    assert chat("s", "a", prompt_cache_key="k") == chat("s", "b", prompt_cache_key="k")
    for start, more in (("a" * 2000, "b"), ([1] * 300, [2])):
        first, longer, other = (session_of({"prompt": p}) for p in (start, start + more, more))
        assert first == longer != other
    assert {session_of(body) for body in ([], {"messages": 1}, {"prompt": []})} == {None}


def test_a_response_s_id_leads_back_to_its_session():
    question = {"role": "user", "content": "a"}
    session = session_of({"input": "a"})
    assert session == session_of({"input": [question, {"type": "reasoning"}]})
    assert session != session_of({"input": "b"})
    response_id = f"resp_{'0' * 32}{session}"
    assert session_of({"previous_response_id": response_id, "input": "b"}) == session
    assert session_of_response(f"/v1/responses/{response_id}") == session


def test_the_router_reads_no_body_from_a_caller_without_a_key():
    router, forwarded = Router.__new__(Router), []

    async def forward(request, body, session):
        forwarded.append(body)
        return Response()

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    router._guard, router._uploads = Guard(Settings(api_key="k")), Uploads()
    router._forward = forward
    for path, headers in (("/health", []), ("/tokenize", [(b"x-api-key", b"k")])):
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        asyncio.run(router(Request(scope, receive)))
    assert forwarded == [b"", b"{}"]
