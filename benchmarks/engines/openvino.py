"""OpenVINO GenAI, through its continuous-batching pipeline or its stateful one."""

import time
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.worker import Stream


class Adapter:
    def __init__(
        self, path: str, threads: int, batched_tokens: int | None, properties: dict[str, Any]
    ) -> None:
        properties = {"INFERENCE_NUM_THREADS": threads, **properties}
        self._is_stateful = batched_tokens is None
        if batched_tokens is None:
            self._pipeline = genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **properties)
            return
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = batched_tokens
        scheduler.cache_size = 1
        scheduler.enable_prefix_caching = False
        self._pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        config = genai.GenerationConfig(max_new_tokens=num_tokens, ignore_eos=True)
        ids = np.array(prompts, np.int64)
        return self._stateful(ids, config) if self._is_stateful else self._continuous(ids, config)

    def _stateful(self, ids: np.ndarray, config: genai.GenerationConfig) -> list[Stream]:
        inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        result = self._pipeline.generate(inputs, config)
        end = time.perf_counter()
        milliseconds = result.perf_metrics.raw_metrics.m_new_token_times
        times = [end - (milliseconds[-1] - each) / 1000 for each in milliseconds]
        return [list(zip(tokens, times, strict=True)) for tokens in result.tokens]

    def _continuous(self, ids: np.ndarray, config: genai.GenerationConfig) -> list[Stream]:
        handles = [
            self._pipeline.add_request(row, openvino.Tensor(ids[row : row + 1]), config)
            for row in range(len(ids))
        ]
        streams: list[Stream] = [[] for _ in handles]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            now = time.perf_counter()
            for stream, handle in zip(streams, handles, strict=True):
                while handle.can_read():
                    for output in handle.read().values():
                        stream += ((token, now) for token in output.generated_ids)
        return streams
