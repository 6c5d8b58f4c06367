"""What the longest legal replies cost others: memory, and the longest turn of the event loop.

A turn is timed in the whole process's CPU seconds while the engine is idle, so a busy machine
changes it little.
"""

import argparse
import asyncio
import gc
import resource
import sys
import time

from tokenmill import LLM
from tokenmill.entrypoints.http.replies import json_response
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.translation import CHAT_PATH, TEXT_PATH

_CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
_PROMPTS = [list(range(start, start + 1400)) for start in range(100, 1700, 100)]
REQUESTS = {
    "chat": (CHAT_PATH, _CHAT | {"n": 16, "max_tokens": 1488, "ignore_eos": True}),
    "echo": (TEXT_PATH, {"prompt": _PROMPTS, "echo": True, "logprobs": 20, "max_tokens": 1}),
}


async def measure(llm: LLM, path: str, body: dict) -> dict[str, float]:
    """The reply is read only once the engine has finished, which is the worst case."""
    completion, sent, longest = Completion(llm._service, path, body), [], 0.0
    await completion.start()
    while (stats := llm._service.generator_for().engine.stats()).num_running or stats.num_waiting:
        await asyncio.sleep(0.1)

    async def send(message: dict) -> None:
        sent.append(len(message.get("body", b"")))

    async def reply() -> None:
        await json_response(await completion.whole())({}, None, send)

    task = asyncio.create_task(reply())
    while not task.done():
        started = time.process_time()
        await asyncio.sleep(0.001)
        longest = max(longest, time.process_time() - started)
    task.result()
    return {"reply, MB": sum(sent) / 1e6, "longest turn, s": longest}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_replies", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("request", choices=REQUESTS)
    options = parser.parse_args()
    with LLM(options.model) as llm:
        llm.generate(prompt="Hi", max_tokens=2)
        sys.setswitchinterval(0.001)  # As in a server.
        gc.freeze()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        figures = asyncio.run(measure(llm, *REQUESTS[options.request]))
        growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    for name, value in (figures | {"peak memory growth, MB": growth / 1e3}).items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
