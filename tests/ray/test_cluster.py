"""Two replicas on one private cluster, of which one is killed."""

import ipaddress
import operator
import os
import subprocess
import time
from contextlib import closing, suppress
from functools import partial
from unittest.mock import patch

import openai
import psutil
import pytest
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import HTTPOptionsSchema

from tests.support.batches import count_lines, mixed_lines, without_timings, write_lines
from tests.support.server import TOKENMILL, clean_environment, free_port
from tests.support.waiting import wait_until
from tokenmill.entrypoints.batch.input_file import InputFile
from tokenmill.entrypoints.batch.runner import answer_lines
from tokenmill.entrypoints.ray.cluster import private_cluster
from tokenmill.entrypoints.ray.serve import Replica, Router
from tokenmill.errors import SetupError
from tokenmill.ray import build_openai_app
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.runtime.settings import Settings

KEY = "sk-a-test-key"


@pytest.fixture(scope="module")
def address():
    with private_cluster(num_cpus=2) as address:
        yield address


@pytest.fixture(scope="module")
def service(tiny_model):
    with closing(Service(tiny_model, Settings(threads=1))) as service:
        yield service


def processes(title=""):
    """Among this process's own descendants."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def cpu_shares(replicas):
    for replica in replicas:
        replica.cpu_percent()
    time.sleep(0.3)
    return [replica.cpu_percent() for replica in replicas]


def busier_of(first, second):
    return first if operator.gt(*cpu_shares([first, second])) else second


def on_loopback(deployment):
    """Each Serve replica opens a port of Ray's own on every interface, and no option stops it."""

    class OnLoopback(deployment):
        def __init__(self, *args):
            from ray.serve._private import replica

            add_port = replica.add_port_to_grpc_server
            replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
            super().__init__(*args)

    OnLoopback.__name__ = deployment.__name__
    return OnLoopback


def test_a_batch_equals_one_processs_though_a_replica_is_killed(
    address, service, tiny_model, tmp_path
):
    # The slow lines come last, so that both replicas still have work when the first are written.
    slow = {"prompt": "Hi", "seed": 0, "temperature": 0, "min_tokens": 1200, "max_tokens": 1200}
    lines = [*mixed_lines(54), *[slow, {"prompt": ""}, {"prompt": ""}] * 4]
    source, out = write_lines(tmp_path / "in", lines), tmp_path / "out"
    expected = [each.text for each in answer_lines(service, InputFile.scan(source))]
    out.write_text("".join(expected[:6])[:-9])
    options = ["--model", tiny_model, "--replicas", "2", "--ray-address", address]
    with subprocess.Popen(
        [*TOKENMILL, "batch", source, out, *options],
        env=clean_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            wait_until(lambda: count_lines(out) > 5 or job.poll(), "an answer", 240)
            assert job.poll() is None, job.stdout.read()
            busier_of(*processes("ray::MapWorker")).kill()
            log = job.communicate(timeout=240)[0]
        finally:
            job.kill()
    assert job.returncode == 0, log
    assert "the task will be retried" in log
    assert "66 of 66 lines are done, 14 with an error." in log
    assert without_timings(out.read_text()) == without_timings("".join(expected))


class TestServe:
    @pytest.fixture(scope="class")
    @staticmethod
    def client(address, tiny_model):
        port = free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        classes = {each.__name__: on_loopback(each) for each in (Replica, Router)}
        with patch.multiple("tokenmill.entrypoints.ray.serve", **classes):
            app = build_openai_app({"model": str(tiny_model), "replicas": "2", "api_key": KEY})
        serve.run(app, route_prefix="/llm")
        url = f"http://127.0.0.1:{port}/llm/v1"
        with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120) as client:
            yield client

    @staticmethod
    def chat(client, *texts, session=None, **options):
        roles = ("user", "assistant")
        return client.chat.completions.create(
            model="any",
            messages=[{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)],
            extra_headers={"X-Session-Id": session} if session else {},
            **{"seed": 1, "max_tokens": 6} | options,
        )

    def test_it_answers_and_refuses_as_one_server_does(self, client, service):
        prediction = Prediction(service)
        inputs = {"prompt": "Hi", "seed": 1, "max_tokens": 6, "temperature": 1, "top_p": 1}
        text = "".join(prediction.stream(prediction.validate(inputs)))
        assert self.chat(client, "Hi").choices[0].message.content == text
        chunks = self.chat(client, "Hi", stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert [model.id for model in client.models.list()] == [service.model_name]
        with pytest.raises(openai.BadRequestError, match="temperature should be"):
            self.chat(client, "Hi", temperature=-1, stream=True)
        with pytest.raises(openai.AuthenticationError):
            self.chat(client.with_options(api_key="wrong"), "Hi")
        with pytest.raises(openai.PermissionDeniedError):
            self.chat(client.with_options(default_headers={"Origin": "https://other.test"}), "Hi")
        health = str(client.base_url).replace("/v1/", "/health")
        assert client.with_options(api_key="wrong").get(health, cast_to=object) == {"status": "ok"}

    def test_an_open_host_needs_a_key(self, client, monkeypatch):
        """Serve only reports this host. It still listens on loopback."""
        replicas = serve.get_deployment_handle("Replica", "default")
        Router(replicas, {})
        monkeypatch.setattr(_get_global_client().http_config, "host", HTTPOptionsSchema().host)
        with pytest.raises(SetupError, match="TOKENMILL_API_KEY"):
            Router(replicas, {})
        for key in (KEY, "none"):
            Router(replicas, {"api_key": key})

    def test_a_conversation_returns_to_its_prefix_and_others_are_spread(self, client):
        def is_cached(*texts, session=None):
            usage = self.chat(client, *texts, session=session, max_tokens=1).usage
            return usage.prompt_tokens_details.cached_tokens > 64

        for text in (f"{number}{' word' * 64}" for number in range(8)):
            assert (is_cached(text), is_cached(text, "Yes.", "Go on.")) == (False, True)
        # One prompt in many sessions: it is new once to each replica.
        misses = (n for n in range(40) if not is_cached(" same" * 64, session=str(n)))
        assert 0 == next(misses) < next(misses)

    def test_a_response_is_found_on_the_replica_that_made_it(self, client):
        ask = partial(client.responses.create, model="any", max_output_tokens=1)
        for number in range(6):
            second = ask(input="Go on.", previous_response_id=ask(input=str(number)).id)
            assert client.responses.retrieve(second.id).output_text == second.output_text

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_client_that_leaves_frees_its_replica(self, client, stream):
        replicas = processes("ServeReplica:default:Replica")
        endless = {"max_tokens": 60_000, "extra_body": {"ignore_eos": True}}
        if stream:
            with self.chat(client, "Hi", stream=True, **endless) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                self.chat(client, "Hi", timeout=1, **endless)
        wait_until(lambda: max(cpu_shares(replicas)) < 5, "the request to be cancelled", 15)

    def test_the_cluster_stays_on_loopback(self, client):
        ends = [
            end.ip.removeprefix("::ffff:")
            for process in [psutil.Process(), *processes()]
            for connection in process.net_connections()
            for end in (connection.laddr, connection.raddr)
            if end and (process.pid != os.getpid() or connection.status == "LISTEN")
        ]
        assert ends
        assert [ip for ip in ends if not ipaddress.ip_address(ip).is_loopback] == []
        assert processes("dashboard/dashboard.py") == []

    def test_a_killed_replica_costs_only_its_own_streams(self, client):
        sessions = [str(number) for number in range(8)]
        text = self.chat(client, "Hi").choices[0].message.content
        endless = {"stream": True, "max_tokens": 60_000, "extra_body": {"ignore_eos": True}}
        replicas = processes("ServeReplica:default:Replica")
        with self.chat(client, "Hi", **endless) as chunks:
            next(chunks)
            busier_of(*replicas).kill()
            for session in sessions:
                assert self.chat(client, "Hi", session=session).choices[0].message.content == text
            with pytest.raises(openai.APIError, match="replica that had this request was lost"):
                list(chunks)
