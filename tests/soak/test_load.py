"""64 clients, a pool too small for them, cancels, disconnects and bad inputs."""

import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.soak.witness import fingerprint, witnessed
from tests.support.server import Result
from tests.support.waiting import wait_until

CLIENTS = 64
SECONDS = 480
"""No prediction starts later than this, and the test then fails."""
STARVED_SECONDS = 60
ACTIONS = {"json": 35, "sse": 40, "bad": 10, "cancel": 8, "disconnect": 7}


@dataclass
class Sent:
    number: int
    action: str
    inputs: dict
    result: Result | None
    """None after a disconnect."""
    seconds: float


def send(server, traffic, number):
    rng = traffic.rng("action", number)
    [action] = rng.choices(list(ACTIONS), list(ACTIONS.values()))
    inputs, code = traffic.bad(number) if action == "bad" else (traffic.good(number), None)
    started = time.monotonic()
    if action in ("json", "bad"):
        result = server.predict(**inputs)
    elif action == "sse":
        result = server.stream(**inputs).finish()
    else:
        inputs["max_tokens"] = 120
        result = interrupt(server, rng, action, number, inputs)
    sent = Sent(number, action, inputs, result, time.monotonic() - started)
    check(sent, code)
    return sent


def interrupt(server, rng, action, number, inputs):
    """At once, while validating or queued, or in the middle of the output."""
    stream = server.stream(f"soak-{number}", **inputs)
    if rng.random() < 0.5:
        next(stream, None)
    time.sleep(rng.choice([0, 0.01, 0.1]))
    if action == "disconnect":
        return stream.close()
    server.cancel(f"soak-{number}")
    return stream.finish()


def check(sent, code):
    result = sent.result
    if result is None:
        return
    if sent.action == "bad":
        assert (result.status, result.code) == ("failed", code), sent
    elif result.status == "succeeded":
        assert result.metrics["seed"] == sent.number, sent
    else:
        assert (sent.action, result.status, result.error) == ("cancel", "canceled", ""), sent


def check_against_a_quiet_server(server, sent):
    alone = server.predict(**sent.inputs)
    if sent.result.status == "succeeded":
        assert fingerprint(sent.result) == fingerprint(alone), sent
    else:
        assert alone.text.startswith(sent.result.text), sent


def test_nothing_is_lost_hung_starved_crossed_or_leaked(server, traffic, is_full_size):
    total, warm_up, num_compared = (10_000, 2000, 1000) if is_full_size else (500, 250, 60)
    started = time.monotonic()
    preemptions = server.metric("preemptions_total")
    ended = server.metric("predictions_total")

    def send_in_time(number):
        assert time.monotonic() < started + SECONDS, f"Out of time at prediction {number}."
        return send(server, traffic, number)

    sent, resident, num_witnessed = [], [], 0
    for numbers in (range(warm_up), range(warm_up, total)):
        with witnessed(server) as witness, ThreadPoolExecutor(CLIENTS) as clients:
            sent += clients.map(send_in_time, numbers)
        num_witnessed += len(witness)
        server.wait_until_idle()
        resident.append(sum(process.memory_info().rss for process in server.processes()) / 1e6)
    warm, final = resident
    seconds = time.monotonic() - started
    preemptions = server.metric("preemptions_total") - preemptions

    waits = sorted(one.seconds for one in sent)
    outcomes = Counter(one.result.status if one.result else "disconnected" for one in sent)
    print(
        f"\n{total} predictions in {seconds:.0f} s: {dict(outcomes)}\n"
        f"seconds each: median {statistics.median(waits):.2f}, "
        f"p99 {waits[len(waits) * 99 // 100]:.2f}, longest {waits[-1]:.2f}\n"
        f"{preemptions:.0f} preemptions; the witness ran {num_witnessed} times\n"
        f"resident memory: {warm:.0f} MB after {warm_up}, {final:.0f} MB at the end "
        f"({final / warm - 1:+.1%})"
    )
    assert preemptions > 0
    assert outcomes["canceled"] > 0
    assert waits[-1] < STARVED_SECONDS
    assert final < 1.05 * warm
    assert server.health() == "READY"
    assert "Traceback" not in server.log()

    wait_until(lambda: server.metric("predictions_total") - ended - num_witnessed == total)

    answered = [one for one in sent if one.result and one.action != "bad"]
    for one in traffic.rng("compare", 0).sample(answered, num_compared):
        check_against_a_quiet_server(server, one)
