"""Drives llama.cpp and its fork as their batched benchmark does: prompts, then full steps."""

import time
from abc import ABC, abstractmethod

import numpy as np

from benchmarks.worker import Stream


class Lockstep(ABC):
    @abstractmethod
    def prepare(self, num_sequences: int, length: int) -> None:
        """Makes an empty context of just the workload's size, which is the quickest."""

    @abstractmethod
    def _decode(self, feeds: list[list[int]], position: int, every_row: bool) -> int: ...

    @abstractmethod
    def _logits(self, row: int) -> np.ndarray: ...

    def generate(self, prompts: list[list[int]], num_tokens: int) -> list[Stream]:
        streams: list[Stream] = [[] for _ in prompts]
        feeds, position = prompts, 0
        for _ in range(num_tokens):
            tokens = self._step(feeds, position)
            now = time.perf_counter()
            for stream, token in zip(streams, tokens, strict=True):
                stream.append((token, now))
            position += len(feeds[0])
            feeds = [[token] for token in tokens]
        return streams

    def score(self, text: list[int]) -> list[float]:
        self.prepare(1, len(text))
        rows = self._rows([text[:-1]], 0, every_row=True)
        return [
            float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum(dtype=np.float64)))
            for row, token in zip(rows, text[1:], strict=True)
        ]

    def _step(self, feeds: list[list[int]], position: int) -> list[int]:
        return [int(row.argmax()) for row in self._rows(feeds, position)]

    def _rows(
        self, feeds: list[list[int]], position: int, every_row: bool = False
    ) -> list[np.ndarray]:
        if status := self._decode(feeds, position, every_row):
            raise RuntimeError(f"llama_decode returned {status}.")
        length = len(feeds[0])
        step = 1 if every_row else length
        return [self._logits(row) for row in range(step - 1, len(feeds) * length, step)]
