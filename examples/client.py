"""Streams an answer from a Tokenmill server, and retries while the server is full.

python examples/client.py "Why is the sky blue?" --url http://127.0.0.1:5000
"""

import argparse
import json
import random
import sys
import time

import requests


class PredictionError(Exception):
    pass


def stream(url, inputs, patience_seconds=60):
    """Yields the output in pieces. Leaving the loop early cancels the prediction."""
    with _start(url, inputs, patience_seconds) as response:
        for event, data in _events(response):
            if event == "output":
                yield data["chunk"]
            elif event == "completed" and data["status"] == "succeeded":
                return
            elif event in ("completed", "error"):
                raise PredictionError(data.get("error") or data["status"])
    raise PredictionError("The connection closed before the prediction ended.")


def _start(url, inputs, patience_seconds):
    give_up = time.monotonic() + patience_seconds
    delay = 0.05
    while True:
        response = requests.post(
            f"{url}/predictions",
            json={"input": inputs},
            headers={"Accept": "text/event-stream"},
            stream=True,
            timeout=60,  # between two reads; Cog sends a keep-alive every 15 seconds
        )
        if response.ok:
            return response
        with response:
            # Cog has no queue: 409 means that every slot is taken, and 503 that it is starting.
            if response.status_code not in (409, 503) or time.monotonic() > give_up:
                raise PredictionError(f"HTTP {response.status_code}: {response.text}")
        time.sleep(random.uniform(0, delay))
        delay = min(2 * delay, 2)


def _events(response):
    event = None
    # Lines are split as bytes: as text, they would also split at characters such as U+2028.
    for line in response.iter_lines(chunk_size=None):
        field, _, value = line.decode().partition(":")
        if field == "event":
            event = value.strip()
        elif field == "data":
            yield event, json.loads(value)


def main():
    parser = argparse.ArgumentParser(description="Stream an answer from a Tokenmill server.")
    parser.add_argument("prompt")
    parser.add_argument("--url", default="http://127.0.0.1:5000")
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()
    inputs = {"prompt": options.prompt, "max_tokens": options.max_tokens}
    try:
        for piece in stream(options.url, inputs):
            print(piece, end="", flush=True)
    except (PredictionError, requests.RequestException) as error:
        sys.exit(str(error))
    print()


if __name__ == "__main__":
    main()
