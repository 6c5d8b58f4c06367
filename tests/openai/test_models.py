"""`model` and /v1/models, with and without adapters."""

import json

import openai
import pytest

from tests.openai.calls import CHAT, KEY, QUESTION, send, serving
from tests.support.adapters import random_factors, write_adapter
from tokenmill import LLM
from tokenmill.runtime.settings import Settings

ASK = {"messages": QUESTION, "seed": 1, "max_tokens": 6, "temperature": 1, "top_p": 1}


def test_model_names_an_adapter_once_there_is_one(tiny_model, tmp_path):
    with (
        LLM(tiny_model, kv_cache_tokens=1024, lora_dir=tmp_path) as llm,
        serving(llm._service, Settings(openai_host="127.0.0.1", api_key=KEY)) as (client, _),
    ):

        def ask(model, **fields):
            completion = client.chat.completions.create(model=model, **ASK, extra_body=fields)
            return completion.model, completion.choices[0].message.content

        served, plain = ask("pirate")
        assert (served, plain) == (tiny_model.name, llm.generate(**ASK).text)
        (tmp_path / "run" / "checkpoint-500").mkdir(parents=True)
        with pytest.raises(openai.NotFoundError):
            ask("run")

        write_adapter(tmp_path / "pirate", random_factors(llm._service.model_info.adapter_shapes))
        write_adapter(tmp_path / "dora", {}, use_dora=True)
        listed = [(model.id, model.to_dict().get("parent")) for model in client.models.list()]
        assert listed == [(served, None), ("dora", served), ("pirate", served)]
        assert client.models.retrieve("pirate").id == "pirate"

        adapted = ("pirate", llm.generate(**ASK, lora="pirate").text)
        assert ask("pirate") == ask(served, lora="pirate") == adapted and adapted[1] != plain
        assert ask(served) == ask(str(tiny_model)) == (served, plain)
        assert ask("pirate", lora_scale=0) == ("pirate", plain)
        chunks = client.chat.completions.create(model="pirate", **ASK, stream=True)
        assert {chunk.model for chunk in chunks} == {"pirate"}
        formatted = llm.generate(**ASK, lora="pirate", output_format="json")
        assert json.loads(formatted.text)["model"] == "pirate"

        for path, fields, expected in (
            (CHAT, {"model": "prate", "stream": True}, (404, "model", "model_not_found")),
            ("/tokenize", {"model": "prate"}, (404, "model", "model_not_found")),
            (CHAT, {"lora": "prate"}, (404, "lora", "E1601")),
            (CHAT, {"model": "dora", "stream": True}, (400, "model", "E1602")),
            (CHAT, {"model": "pirate", "lora": "dora"}, (400, "lora", "E1100")),
        ):
            response = send(client, path, ASK | fields)
            error = response.json()["error"]
            assert (response.status_code, error["param"], error["code"]) == expected
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("prate")
