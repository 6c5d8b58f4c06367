"""vLLM's CPU back end in process, with the prefix cache off."""

import time
from itertools import count

from vllm import LLM, SamplingParams

from benchmarks.worker import Stream


class Adapter:
    def __init__(self, folder: str, threads: int, **options: str | int) -> None:
        llm = LLM(folder, max_model_len=2304, enable_prefix_caching=False, **options)
        self._engine, self._ids = llm.llm_engine, map(str, count())

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        options = SamplingParams(
            temperature=0, max_tokens=num_tokens, ignore_eos=True, detokenize=False
        )
        streams: dict[str, Stream] = {}
        for prompt in prompts:
            streams[name := next(self._ids)] = []
            self._engine.add_request(name, {"prompt_token_ids": prompt}, options)
        while self._engine.has_unfinished_requests():
            for result in self._engine.step():
                stream, now = streams[result.request_id], time.perf_counter()
                stream += [(token, now) for token in result.outputs[0].token_ids[len(stream) :]]
        return list(streams.values())
