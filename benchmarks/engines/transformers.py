"""transformers' `generate` on one batch. Prompts are of one length, so nothing is padded."""

import time

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

from benchmarks.worker import Stream


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.steps: list[tuple[list[int], float]] = []

    def put(self, value: torch.Tensor) -> None:
        self.steps.append((value.tolist(), time.perf_counter()))

    def end(self) -> None:
        del self.steps[0]  # The prompts.


class Adapter:
    def __init__(self, folder: str, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()
        self._model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        ids, clock = torch.tensor(prompts), _Clock()
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=num_tokens,
            do_sample=False,
            streamer=clock,
        )
        return [[(step[row], seen) for step, seen in clock.steps] for row in range(len(prompts))]
