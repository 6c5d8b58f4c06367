"""What one caller's request costs the others, on a real server: `python -m benchmarks.isolation`.

Beside each costly request a stream runs and short requests arrive, through Cog's routes and
OpenAI's in turn. A request that has not ended after `--each` seconds is hung up on, and what that
costs counts too. After the named requests, a seeded search draws others and varies the worst.
Memory is that of all the server's processes, with shared pages counted once. It includes the pages
of the KV pool that are used for the first time, so it rises with `--each`, up to the pool's size.
"""

import argparse
import http.client
import random
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from itertools import count

from benchmarks.costly_requests import NAMED, draw, encode, vary
from tests.soak.memory import megabytes
from tests.support.hub import model_folder
from tests.support.server import running_server

TARGETS = {"First token, s": 0.5, "Pause, s": 0.25, "Memory, MB": 500}
_AFTERMATH_SECONDS = 0.7
_TOKEN = re.compile(rb'^data:.*"(chunk|content)": ?"[^"]')


def _connect(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    connection.connect()
    return connection


def _ask(connection, is_cog, text, **fields):
    fields["messages"] = [{"role": "user", "content": text}]
    connection.request("POST", *encode(fields, is_cog, is_stream=True))
    response = connection.getresponse()
    assert response.status == 200, (response.status, response.read())
    return filter(_TOKEN.search, response)


def _plain(length):
    """The bias makes every token the same visible one, so each has an event."""
    return {"min_tokens": length, "max_tokens": length, "logit_bias": {"260": 100}}


def _longest_pause(server, is_cog, started, done):
    longest = 0.0
    while not done.is_set():
        with closing(_connect(server)) as connection:
            tokens = _ask(connection, is_cog, "Count.", **_plain(2000))
            next(tokens)
            started.set()
            last = time.perf_counter()
            while not done.is_set() and next(tokens, None):
                now = time.perf_counter()
                longest, last = max(longest, now - last), now
    return longest


def _longest_start(server, done):
    longest = 0.0
    for number in count():
        started = time.perf_counter()
        with closing(_connect(server)) as connection:
            tokens = _ask(connection, number % 2, f"Say {random.randrange(10**6)}.", **_plain(1))
            next(tokens)
            longest = max(longest, time.perf_counter() - started)
            list(tokens)
        if done.wait(0.1):
            break
    return longest


def _most_megabytes(server, done):
    most = megabytes(server)
    while not done.wait(0.2):
        most = max(most, megabytes(server))
    return most


def _send(connection, request, reading, hung_up):
    """Says how the request ended."""
    path, body, headers = request
    with closing(connection), suppress(OSError, http.client.HTTPException):
        sent = memoryview(body)[: -1 if reading == "stalled" else None]
        connection.request("POST", path, sent, headers | {"Content-Length": str(len(body))})
        if reading in ("unread", "stalled"):
            hung_up.wait()
            return "hung up"
        response, ends = connection.getresponse(), b""
        while piece := response.read1(1 << 20):
            ends = ends[:2000] + ends[-2000:] + piece[:2000] + piece[-2000:]
        if not hung_up.is_set():
            code = re.search(rb"\bE[12]\d{3}\b|context_length_exceeded", ends)
            return code[0].decode() if code else str(response.status)
    return "hung up"


def measure(server, costly, rng, seconds):
    """The three measures of `TARGETS`, and how the costly request ended."""
    if costly.reading == "stalled":
        requests = [costly.encode(rng)] * costly.copies
    else:
        requests = [costly.encode(rng) for _ in range(costly.copies)]
    started, hung_up, done = (threading.Event() for _ in range(3))
    with ThreadPoolExecutor(3 + len(requests)) as threads:
        try:
            pause = threads.submit(_longest_pause, server, rng.random() < 0.5, started, done)
            assert started.wait(120), pause.exception(0)
            before = megabytes(server)
            start = threads.submit(_longest_start, server, done)
            memory = threads.submit(_most_megabytes, server, done)
            sockets, sending = [], []
            for request in requests:
                sockets.append((connection := _connect(server)).sock)
                sending.append(threads.submit(_send, connection, request, costly.reading, hung_up))
            wait(sending or [pause], seconds * costly.turns)
            hung_up.set()
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            time.sleep(_AFTERMATH_SECONDS)
        finally:
            hung_up.set()
            done.set()
    server.wait_until_idle()
    endings = ", ".join(sorted({each.result() for each in sending}))
    return (start.result(), pause.result(), memory.result() - before), endings


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.isolation", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="id or path")
    parser.add_argument("--each", type=float, default=5, help="seconds for one request")
    parser.add_argument("--search", type=float, default=100, help="seconds for the search")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern that the named requests must match")
    options = parser.parse_args()
    rng, results = random.Random(options.seed), []

    def run(costly):
        measures, endings = measure(server, costly, rng, options.each)
        results.append((measures, costly))
        figures = "{:.2f} | {:.2f} | {:.0f}".format(*measures)
        print(f"| {costly} | {endings} | {figures} |", flush=True)

    def badness(result):
        return max(got / most for got, most in zip(result[0], TARGETS.values(), strict=True))

    is_path = options.model.startswith(("/", "."))
    with running_server(options.model if is_path else model_folder(options.model)) as server:
        print(f"| Beside | It ended | {' | '.join(TARGETS)} |\n|---|---|---|---|---|")
        for costly in NAMED:
            if re.search(options.only, str(costly)):
                run(costly)
        first, end = len(results), time.monotonic() + options.search
        while time.monotonic() < end:
            is_varied = len(results) - first >= 6 and rng.random() < 0.5
            run(vary(rng, max(results[first:], key=badness)[1]) if is_varied else draw(rng))

    print("\n| Measure | Target | Worst | Beside |\n|---|---|---|---|")
    for index, (name, target) in enumerate(TARGETS.items()):
        measures, costly = max(results, key=lambda result: result[0][index])
        print(f"| {name} | {target} | {measures[index]:.3g} | {costly} |")
    raise SystemExit(max(map(badness, results)) >= 1)


if __name__ == "__main__":
    main()
