"""Tokenmill's engine as `LLM` sets it up, speculation included, but with the prefix cache off."""

from benchmarks.engines import tokenmill
from tokenmill import LLM


class Adapter(tokenmill.Adapter):
    def __init__(self, folder: str, threads: int) -> None:
        self._llm = LLM(folder, backend="cpu", threads=threads, prefix_cache=False)
        self._engine = self._llm._service.generator_for().engine
        if copy := self._llm._service.generator_for().draft_copy:
            copy.is_settled.wait()
