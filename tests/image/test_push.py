"""What `make push` pushes, pulled again and started with no route out."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests

from tests.support.docker import container_of, docker, inspect, layers_of, run
from tests.support.hub import SMALLEST
from tests.support.server import TIMEOUT
from tests.support.waiting import wait_until
from tokenmill.backends.cuda.card import REPLICATE_CARDS
from tokenmill.entrypoints.cog.schema import openapi_schema, read_signature

pytestmark = pytest.mark.only_if(os.environ.get("TEST_COG"))

ASK = {"prompt": "What is the capital of France?", "temperature": 0, "max_tokens": 12}
ENDLESS = {"prompt": "Count.", "min_tokens": 8000, "max_tokens": 8000}
HARDENED = ["--read-only", "--user", "1000", "--cap-drop", "ALL"]


def push(checkout, image, config):
    run("make", "push", f"IMAGE={image}", f"ARGS=-f {config}", cwd=checkout)
    docker("rmi", image)
    docker("pull", image)
    return image


@pytest.fixture(scope="module")
def cpu_image(checkout, registry):
    return push(checkout, f"{registry}/tokenmill-cpu", "cog.cpu.yaml")


@pytest.fixture(scope="module")
def gpu_image(checkout, registry):
    return push(checkout, f"{registry}/tokenmill-gpu", "cog.yaml")


@pytest.fixture(scope="module")
def container(cpu_image):
    with container_of(cpu_image, openai_port=8000, api_key="key", metrics_port=9090) as container:
        assert container.start() == "READY", container.log()
        yield container


def canceled(container):
    text = requests.get(f"http://{container.host}:9090/metrics", timeout=TIMEOUT).text
    counts = re.findall(r'^tokenmill_predictions_total\{.*"canceled".*\} (\S+)', text, re.MULTILINE)
    return sum(map(float, counts))


def test_a_new_container_compiles_nothing_and_has_no_route_out(container):
    assert "Paris" in container.predict(**ASK).text
    assert "C kernels for avx" in container.log()
    assert "Compiling" not in container.log()
    assert not re.findall(r"A \S+\.(?:so|pyc)$", docker("diff", container.name), re.MULTILINE)
    routes = docker("exec", container.name, "cat", "/proc/net/route").splitlines()[1:]
    assert "00000000" not in [route.split()[1] for route in routes]


def test_cog_predict_answers_from_the_image_with_nothing_compiled(cpu_image):
    result = run("cog", "predict", cpu_image, *(f"-i{key}={value}" for key, value in ASK.items()))
    assert "Paris" in "".join(json.loads(result.stdout))
    assert "C kernels for avx" in result.stderr
    assert "Compiling" not in result.stderr


def test_our_copy_of_the_schema_is_the_real_one(container):
    real = container.get("/openapi.json")
    assert real == openapi_schema(read_signature(), real["info"]["version"])


def test_a_stream_is_live(container):
    stream = container.stream(**ENDLESS)
    assert next(stream)
    assert stream.result is None
    stream.close()
    wait_until(lambda: canceled(container) == 1, "the cancel")


def test_early_cancels_are_heard(container):
    before = canceled(container)
    for _ in range(20):
        container.stream(**ENDLESS).close()
    wait_until(lambda: canceled(container) == before + 20, "every cancel")


def test_64_predictions_at_once_have_their_own_ids_and_the_bytes_that_they_have_alone(container):
    def predict(seed):
        body = {
            "input": {"prompt": "Tell a story.", "seed": seed, "min_tokens": 24, "max_tokens": 24}
        }
        return requests.post(f"{container.url}/predictions", json=body, timeout=TIMEOUT).json()

    with ThreadPoolExecutor(64) as callers:
        answers = list(callers.map(predict, range(64)))
    assert [answer.get("metrics", answer).get("seed") for answer in answers] == list(range(64))
    assert len({answer["id"] for answer in answers}) == 64
    for seed in (0, 31, 63):
        assert "".join(answers[seed]["output"]) == "".join(predict(seed)["output"])


def test_the_openai_api_needs_the_key_and_names_the_model(container):
    client = openai.OpenAI(base_url=f"http://{container.host}:8000/v1", api_key="key")
    assert [model.id for model in client.models.list()] == [SMALLEST]
    messages = [{"role": "user", "content": ASK["prompt"]}]
    answer = client.chat.completions.create(model=SMALLEST, messages=messages, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_docker_stop_lets_an_answer_finish(cpu_image):
    with container_of(cpu_image) as container:
        assert container.start() == "READY"
        stream = container.stream(**ENDLESS, time_limit=3)
        next(stream)
        docker("stop", "--time", "60", container.name)
        assert stream.finish().status == "succeeded"
        assert inspect(container.name)["State"]["ExitCode"] == 0


@pytest.mark.parametrize("is_prebuilt", [True, False], ids=["make push", "cog build"])
def test_a_hardened_container_runs_the_tuned_kernels(cpu_image, is_prebuilt):
    hide = [] if is_prebuilt else ["--tmpfs", "/src/src/tokenmill/backends/cpu/prebuilt"]
    with container_of(cpu_image, *HARDENED, "--tmpfs", "/tmp:noexec", *hide) as container:
        assert container.start() == "READY", container.log()
        assert "Paris" in container.predict(**ASK).text
        assert "C kernels for avx" in container.log()
        assert container.log().count("Compiling") == (not is_prebuilt)


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [(HARDENED, {}, "temporary"), ([], {"openai_port": 8000}, "TOKENMILL_API_KEY")],
    ids=["nowhere to write", "an open port"],
)
def test_a_container_that_cannot_serve_fails_its_set_up(cpu_image, options, settings, cause):
    with container_of(cpu_image, *options, **settings) as container:
        assert container.start() == "SETUP_FAILED"
        assert cause in container.get("/health-check")["setup"]["logs"]


def test_a_change_of_code_pushes_no_weights(checkout, cpu_image):
    def layers(tag):
        host, name = cpu_image.split("/")
        accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        url = f"http://{host}/v2/{name}/manifests/{tag}"
        manifest = requests.get(url, headers=accept, timeout=TIMEOUT).json()
        return {layer["digest"]: layer["size"] for layer in manifest["layers"]}

    before = layers("latest")
    with (checkout / "src/tokenmill/errors.py").open("a") as source:
        source.write("# A change.\n")
    push(checkout, cpu_image, "cog.cpu.yaml")
    pushed = sum(size for digest, size in layers("latest").items() if digest not in before)
    assert 0 < pushed < (checkout / "weights/model.safetensors").stat().st_size / 20


def test_the_gpu_image_holds_cuda_once_and_serves_without_a_card(gpu_image):
    find = ["find", "/", "-xdev", "-type", "f", "-name", "libcublas.so*"]
    assert len(docker("run", "--rm", gpu_image, *find).split()) == 1
    for size, step in layers_of(gpu_image):
        print(f"{size / 1e6:8.0f} MB  {step[:90]}")
    with container_of(gpu_image) as container:
        assert container.start() == "READY", container.log()
        assert "Paris" in container.predict(**ASK).text
        assert "Compiling" not in container.log()


@pytest.mark.parametrize("card", REPLICATE_CARDS)
def test_a_start_of_the_gpu_image_on_a_simulated_card_compiles_nothing(gpu_image, card):
    tests = ["--volume", f"{Path(__file__).parents[1]}:/src/tests:ro"]
    start = ["python", "-m", "tests.backends.cuda.support.starting", "start", "weights", card, "{}"]
    prebuilt = "src/tokenmill/backends/cuda/prebuilt"
    output = docker("run", "--rm", "--network", "none", *tests, gpu_image, *start, prebuilt)
    seen = json.loads(output.splitlines()[-1])
    assert (seen["kernels"], seen["modules"]) == ([], [])
    assert min(seen["found"], seen["launches"]) > 0


def test_the_licences_that_the_notice_on_heic_names_are_in_the_image(container):
    notice = docker("exec", container.name, "cat", "src/tokenmill/media/NOTICE")
    licences = re.findall(r"/usr/share/[\w/-]+", notice)
    assert "LESSER GENERAL PUBLIC" in docker("exec", container.name, "cat", *licences)
