"""64 clients on both APIs, too few pages and slots, cancels, disconnects, bad inputs and faults."""

import json
import os
import re
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest

from tests.soak import openai_door
from tests.soak.memory import megabytes
from tests.soak.setups import SETUPS, soaking
from tests.soak.traffic import is_cut_short
from tests.soak.witness import fingerprint, witnessed
from tests.support.server import Result
from tests.support.waiting import wait_until

IS_FULL_SIZE = os.environ.get("SOAK") == "1"
CLIENTS = 64
FEW_CLIENTS = 3
"""For a tenth of the requests, since only a small batch gets drafts."""
STARVED_SECONDS = 60
WARM_UP_REQUESTS = 2000
ACTIONS = {"whole": 34, "stream": 38, "bad": 10, "fault": 3, "cancel": 8, "disconnect": 7}
OPENAI_SHARE = 0.4
IN_USE = ("kv_window_pages_in_use", "states_in_use", "lora_slots_in_use")


@dataclass
class Sent:
    number: int
    action: str
    is_openai: bool
    inputs: dict
    result: Result | None = None
    """None after a disconnect."""
    seconds: float = 0.0


@pytest.fixture(params=[name for name in SETUPS if IS_FULL_SIZE or name != "windows"])
def soaked(request, tmp_path):
    """A setup, and its server."""
    setup = SETUPS[request.param]
    if setup.family is None:
        yield setup, request.getfixturevalue("server")
    else:
        with soaking(setup, tmp_path) as server:
            yield setup, server


def send(server, setup, traffic, number):
    rng, has_vision = traffic.rng("action", number), setup.family is None
    [action] = rng.choices(list(ACTIONS), list(ACTIONS.values()))
    inputs, code = traffic.good(number, has_vision), None
    if action == "bad":
        inputs, code = traffic.bad(number, has_vision)
    elif action == "fault":
        # The adapter leaves NaN in its pages, and top_k 13 makes faulty_predict.py's steps raise.
        cause = {"lora": "overflowing"} if has_vision or rng.random() < 0.5 else {"top_k": 13}
        inputs, code = {"prompt": "A", "seed": number, "max_tokens": 8} | cause, "E2000"
    elif action in ("cancel", "disconnect"):
        inputs["max_tokens"] = 120
    if inputs.get("lora") == "changing" and rng.random() < 0.3:
        server.adapters.replace(number)

    is_openai = rng.random() < OPENAI_SHARE and action != "cancel" and code != "E1003"
    sent, started = Sent(number, action, is_openai, inputs), time.monotonic()
    is_stream = action == "stream" or (action != "whole" and rng.random() < 0.5)
    if action in ("cancel", "disconnect"):
        sent.result = interrupt(server, rng, sent, is_stream)
    elif is_openai:
        sent.result = openai_door.predict(server, inputs, is_stream)
    else:
        sent.result = server.stream(**inputs).finish() if is_stream else server.predict(**inputs)
    sent.seconds = time.monotonic() - started
    check(sent, code)
    return sent


def send_all(server, setup, traffic, numbers, num_clients):
    with ThreadPoolExecutor(num_clients) as clients:
        return list(clients.map(lambda number: send(server, setup, traffic, number), numbers))


def interrupt(server, rng, sent, is_stream):
    """At once, while validating or queued, or in the middle of the output."""
    reads_first, pause = rng.random() < 0.5, rng.choice([0, 0.01, 0.1])
    if sent.is_openai:
        with closing(openai_door.begin(server, sent.inputs, is_stream)) as connection:
            if reads_first and is_stream:
                with connection.getresponse() as response:
                    response.readline()
            return time.sleep(pause)
    stream = server.stream(f"soak-{sent.number}", **sent.inputs)
    if reads_first:
        next(stream, None)
    time.sleep(pause)
    if sent.action == "disconnect":
        return stream.close()
    server.cancel(f"soak-{sent.number}")
    return stream.finish()


def check(sent, code):
    result = sent.result
    if result is None:
        return
    if code:
        assert (result.status, result.code) == ("failed", code), sent
    elif result.status == "succeeded":
        assert result.metrics["seed"] == sent.number, sent
    elif is_cut_short(sent.inputs, result):
        assert not sent.is_openai, sent
    else:
        assert (sent.action, result.status, result.error) == ("cancel", "canceled", ""), sent


def check_against_a_quiet_server(server, sent):
    inputs = sent.inputs
    if sent.is_openai and "tools" in inputs:  # Cog would sort their keys, which are in the prompt.
        inputs = inputs | {"tools": json.dumps(inputs["tools"])}
    alone, result = server.stream(**inputs).finish(), sent.result
    if result.status != "succeeded":
        assert alone.text.startswith(result.text), sent
    elif sent.is_openai:
        text = alone.text
        if "tool_calls" in alone.metrics:  # Cog's text ends in a line with the calls.
            text = text.rpartition('{"tool_calls":')[0]
        assert text in (result.text, result.text + "\n" * ("tool_calls" in alone.metrics)), sent
        assert result.metrics.items() <= alone.metrics.items(), sent
    else:
        assert fingerprint(result) == fingerprint(alone), sent


def check_the_log(server, setup):
    """Each E2000 is logged with its cause, which must be one that the test has planted."""
    causes = set(re.findall(r"(?:^|\\n)(\w+(?:Error|Exception))\b", server.log(), re.MULTILINE))
    assert causes <= {"InjectedError", "RequestError"}
    assert setup.family is None or "retrying in parts" in server.log()


@pytest.mark.only_if(sys.platform == "linux")
def test_nothing_is_lost_hung_starved_crossed_or_leaked(soaked, traffic):
    setup, server = soaked
    total, warm_up, num_compared = 250, 150, 30
    if IS_FULL_SIZE:
        total = -(-int(os.environ.get("SOAK_REQUESTS", 12_000)) // len(SETUPS))
        warm_up, num_compared = min(WARM_UP_REQUESTS, total // 2), min(400, total // 10)
    started = time.monotonic()
    preemptions = server.metric("preemptions_total")
    ended = server.metric("predictions_total")

    sent, resident, num_witnessed = [], [], 0
    for first in range(0, total, warm_up):
        numbers = range(first, min(first + warm_up, total))
        with witnessed(server) as witness:
            split = len(numbers) * 9 // 10
            sent += send_all(server, setup, traffic, numbers[:split], CLIENTS)
            sent += send_all(server, setup, traffic, numbers[split:], FEW_CLIENTS)
        num_witnessed += len(witness)
        server.wait_until_idle()
        wait_until(lambda: not any(map(server.metric, IN_USE)), "every window, state and slot")
        resident.append(megabytes(server))
    warm, peak = resident[0], max(resident[1:])
    seconds = time.monotonic() - started
    preemptions = server.metric("preemptions_total") - preemptions
    drafted = server.metric("drafted_tokens_total")

    waits = sorted(one.seconds for one in sent)
    outcomes = Counter(one.result.status if one.result else "disconnected" for one in sent)
    print(
        f"\n{total} predictions in {seconds:.0f} s: {dict(outcomes)}\n"
        f"seconds each: median {statistics.median(waits):.2f}, "
        f"p99 {waits[len(waits) * 99 // 100]:.2f}, longest {waits[-1]:.2f}\n"
        f"{preemptions:.0f} preemptions, {drafted:.0f} drafted tokens; "
        f"the witness ran {num_witnessed} times\n"
        f"MB after every {warm_up}: {', '.join(f'{each:.0f}' for each in resident)} "
        f"(at most {peak / warm - 1:+.1%})"
    )
    assert preemptions > 0
    assert drafted > 0 or setup.family is None
    assert outcomes["canceled"] > 0
    assert waits[-1] < STARVED_SECONDS
    assert server.health() == "READY"
    check_the_log(server, setup)

    # The OpenAI API turns away an unknown model, or a caller who has left, before any prediction.
    unsure = sum(one.is_openai and (not one.result or one.result.code == "E1601") for one in sent)
    least = ended + num_witnessed + total - unsure
    wait_until(lambda: least <= server.metric("predictions_total") <= least + unsure)

    answered = [one for one in sent if one.result and one.result.status != "failed"]
    repeatable = [one for one in answered if one.inputs.get("lora") != "changing"]
    for one in traffic.rng("compare", 0).sample(repeatable, num_compared):
        check_against_a_quiet_server(server, one)

    # The other servers' lazy pools are still filling when the small test ends.
    if IS_FULL_SIZE or setup.family is None:
        assert peak < 1.05 * warm
