"""llama.cpp's C interface, driven as its batched benchmark drives it: prompts, then full steps."""

import time

import llama_cpp
import numpy as np

from benchmarks.worker import Stream


class Adapter:
    def __init__(self, path: str, threads: int) -> None:
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            path.encode(), llama_cpp.llama_model_default_params()
        )
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)
        self._params = llama_cpp.llama_context_default_params()
        self._params.n_threads = self._params.n_threads_batch = threads
        self._params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._shape: tuple[int, int] | None = None

    def prepare(self, num_sequences: int, length: int) -> None:
        """A context of just the workload's size is llama.cpp's quickest."""
        if self._shape == (num_sequences, length):
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
            return
        if self._shape:
            llama_cpp.llama_free(self._context)
            llama_cpp.llama_batch_free(self._batch)
        self._shape = (num_sequences, length)
        self._params.n_seq_max = num_sequences
        self._params.n_ctx = self._params.n_batch = num_sequences * length
        self._context = llama_cpp.llama_init_from_model(self._model, self._params)
        self._batch = llama_cpp.llama_batch_init(num_sequences * length, 0, 1)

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
        rows = self._decode([text[:-1]], 0, every_row=True)
        return [
            float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum(dtype=np.float64)))
            for row, token in zip(rows, text[1:], strict=True)
        ]

    def _step(self, feeds: list[list[int]], position: int) -> list[int]:
        return [int(row.argmax()) for row in self._decode(feeds, position)]

    def _decode(
        self, feeds: list[list[int]], position: int, every_row: bool = False
    ) -> list[np.ndarray]:
        batch, length = self._batch, len(feeds[0])
        batch.n_tokens = len(feeds) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row] = feeds[sequence][offset]
            batch.pos[row] = position + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence
            batch.logits[row] = every_row or offset == length - 1
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        rows = range(batch.n_tokens) if every_row else range(length - 1, batch.n_tokens, length)
        logits = (llama_cpp.llama_get_logits_ith(self._context, row) for row in rows)
        return [np.ctypeslib.as_array(row, (self._vocab_size,)) for row in logits]
