"""llama.cpp's C interface, through its Python bindings."""

import llama_cpp
import numpy as np

from benchmarks.engines.lockstep import Lockstep


class Adapter(Lockstep):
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

    def _decode(self, feeds: list[list[int]], position: int, every_row: bool) -> int:
        batch, length = self._batch, len(feeds[0])
        batch.n_tokens = len(feeds) * length
        for row in range(batch.n_tokens):
            sequence, offset = divmod(row, length)
            batch.token[row] = feeds[sequence][offset]
            batch.pos[row] = position + offset
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = sequence
            batch.logits[row] = every_row or offset == length - 1
        return llama_cpp.llama_decode(self._context, batch)

    def _logits(self, row: int) -> np.ndarray:
        logits = llama_cpp.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(logits, (self._vocab_size,))
