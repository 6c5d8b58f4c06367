"""What programs may rely on. Add to these tables at a release; never change or remove an entry."""

from contextlib import closing

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

import tokenmill
from tokenmill.engine.scheduler import EngineStats
from tokenmill.entrypoints.cli.main import app
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.errors import Code, RequestError
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings
from tokenmill.runtime.telemetry import Telemetry

INPUTS = {
    "prompt": ("string", ""),
    "system_prompt": ("string", ""),
    "prompt_template": ("string", None),
    "messages": ("string array", None),
    "image": ("string array", None),
    "prompt_embeds": ("string", None),
    "max_tokens": ("integer", None),
    "min_tokens": ("integer", None),
    "temperature": ("number", 0.7),
    "top_p": ("number", 0.95),
    "top_k": ("integer", 0),
    "min_p": ("number", 0.0),
    "presence_penalty": ("number", 0.0),
    "frequency_penalty": ("number", 0.0),
    "repetition_penalty": ("number", 1.0),
    "stop_sequences": ("string array", None),
    "include_stop_sequence": ("boolean", False),
    "output_special_tokens": ("boolean", False),
    "seed": ("integer", None),
    "truncate": ("string", "off"),
    "time_limit": ("number", None),
    "json_schema": ("string object", None),
    "regex": ("string", None),
    "choices": ("string array", None),
    "tools": ("string array", None),
    "tool_choice": ("string object", "auto"),
    "logprobs": ("integer", None),
    "prompt_logprobs": ("boolean", False),
    "dry_run": ("boolean", False),
    "max_new_tokens": ("integer", None),
    "min_new_tokens": ("integer", None),
}
METRICS = {
    "input_token_count": int,
    "output_token_count": int,
    "cached_token_count": int,
    "finish_reason": str,
    "seed": int,
    "time_to_first_token": float,
    "tokens_per_second": float,
    "max_input_tokens": int,
    "context_length": int,
    "logprobs": list,
    "prompt_logprobs": list,
    "tool_calls": list,
}
PROMETHEUS = {
    "gauge": "requests_waiting requests_running kv_pages kv_pages_in_use",
    "counter": "prompt_tokens cached_tokens output_tokens drafted_tokens accepted_tokens "
    "preemptions predictions errors",
    "histogram": "time_to_first_token_seconds",
}
ERRORS = {
    "E1001 PromptRequired",
    "E1002 PromptTooLong",
    "E1003 BadPromptTemplate",
    "E1100 InvalidArgument",
    "E1101 InvalidArgumentMinTokens",
    "E1102 InvalidArgumentMaxTokens",
    "E1301 ImageTooLarge",
    "E1302 ImageUnreadable",
    "E1303 ImageFetchFailed",
    "E1304 ImagesNotSupported",
    "E1401 BadPromptEmbeds",
    "E1501 BadConstraint",
    "E2000 EngineError",
    "E2001 Overloaded",
    "E2002 OutOfMemory",
}
COMMANDS = {
    "predict": {"-i": None, "--input": None, "--json": None},
    "serve": {"--host": "127.0.0.1", "--port": 5000},
    "download": {"model": None, "--revision": None},
    "check": {},
}
SETTINGS = {
    "model": None,
    "backend": "auto",
    "quantize": None,
    "batch_invariant": False,
    "threads": None,
    "tensor_parallel": 1,
    "context_length": None,
    "max_input_tokens": None,
    "kv_cache_tokens": None,
    "prefix_cache": "on",
    "speculation": True,
    "max_image_bytes": 20 * 2**20,
    "allow_private_urls": False,
    "enable_prompt_embeds": False,
    "metrics_port": None,
    "metrics_host": "0.0.0.0",
    "shutdown_seconds": 20.0,
}
EXPORTS = {"LLM", "RequestError", "Result", "SetupError"}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_keeps_its_types_and_its_default(name):
    (types, default), schema = INPUTS[name], read_signature().inputs[name]
    assert set(types.split()) <= {each["type"] for each in schema.get("anyOf", [schema])}
    assert schema["default"] == default


def test_a_prediction_keeps_its_metrics(tiny_model):
    inputs = {"prompt": "Hi", "logprobs": 1, "prompt_logprobs": True, "seed": 0}
    inputs |= {"tools": [{"name": "ring"}], "tool_choice": "ring"}
    with closing(Service(tiny_model, Settings(kv_cache_tokens=1024))) as service:
        prediction = Prediction(service)
        list(prediction.stream(prediction.validate(inputs)))
    metrics = prediction.metrics
    assert {name: type(metrics[name]) for name in METRICS} == METRICS
    assert metrics["finish_reason"] == "tool_call"
    assert metrics["tool_calls"] == [{"name": "ring", "arguments": {}}]
    assert metrics["logprobs"][0].keys() >= {"token", "id", "logprob", "top"}
    assert {type(each) for each in metrics["prompt_logprobs"]} == {float}


def test_prometheus_keeps_its_metrics():
    with closing(Telemetry(EngineStats)) as telemetry:
        page = telemetry.page().decode()
    served = {(family.type, family.name) for family in text_string_to_metric_families(page)}
    for kind, names in PROMETHEUS.items():
        assert {(kind, f"tokenmill_{name}") for name in names.split()} <= served


def test_errors_keep_their_codes_and_names():
    assert {str(RequestError(code, "why")).removesuffix(": why") for code in Code} >= ERRORS


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_options_and_needs_no_new_one(name):
    parameters = typer.main.get_command(app).commands[name].params
    defaults = {spelling: each.default for each in parameters for spelling in each.opts}
    assert defaults.items() >= COMMANDS[name].items()
    assert {each.opts[0] for each in parameters if each.required} <= COMMANDS[name].keys()


def test_settings_keep_their_names_and_defaults():
    assert Settings.model_config["env_prefix"] == "TOKENMILL_"
    assert {name: Settings.model_fields[name].default for name in SETTINGS} == SETTINGS


def test_exactly_these_names_are_exported():
    assert {getattr(tokenmill, name).__name__ for name in tokenmill.__all__} == EXPORTS
