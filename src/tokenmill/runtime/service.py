"""Assembles the models that every entrypoint shares."""

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.hub.files import ADAPTER_CONFIG
from tokenmill.hub.names import served_name
from tokenmill.processing.generation_config import read_generation_config
from tokenmill.runtime.model_files import ModelFiles
from tokenmill.runtime.options import model_options
from tokenmill.runtime.settings import Settings

if TYPE_CHECKING:
    from tokenmill.engine.engine import Engine
    from tokenmill.engine.pooling import PoolingEngine
    from tokenmill.engine.scheduler import EngineStats
    from tokenmill.models.pooling.recipe import Task
    from tokenmill.runtime.generator import ServedGenerator
    from tokenmill.runtime.pooling import ServedPooler
    from tokenmill.runtime.telemetry import Telemetry

MAX_QUEUE = 1024
_WAYS = {
    "generate": "send a prompt or messages",
    "embed": "send texts, or call /v1/embeddings or LLM.embed",
    "rerank": "send a query and texts, or call /v1/rerank or LLM.rerank",
}


class Service:
    """A loaded model that is ready for predictions. Raises `SetupError`."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        max_queue: int = MAX_QUEUE,
        memory_share: float = 1.0,
    ) -> None:
        """`memory_share` is of the host's free memory, where replicas share a machine."""
        self.model_name = settings.served_model_name or served_name(folder)
        self.model_aliases = {self.model_name, served_name(folder), settings.model}
        self.prefix_cache = settings.prefix_cache
        self.started_at = int(time.time())
        files = ModelFiles.find(folder, settings)
        _check_lora_dir(settings.lora_dir)
        generation = read_generation_config(files.weights, files.adapter)
        self.waits_for_room = max_queue == sys.maxsize
        """In place of E2001, for callers that are this program's own and could only retry."""
        self.telemetry: Telemetry | None = None
        """A server sets it, and each prediction from then on is counted."""
        # All on one thread: of two that import transformers at once, one gets an empty module.
        with ExitStack() as on_failure:
            from tokenmill.backends.machine import return_freed_memory
            from tokenmill.runtime.generator import ServedGenerator
            from tokenmill.runtime.pooling import load_poolers

            options = model_options(settings, files.adapter)
            self.poolers: list[ServedPooler] = []
            # These go first, so that the cache is sized for the memory that they leave.
            for pooler in load_poolers(folder, files, settings, options, max_queue):
                on_failure.callback(pooler.engine.shutdown)
                self.poolers.append(pooler)
            first: ServedGenerator | ServedPooler
            self.generator: ServedGenerator | None = None
            """None where the service's own model embeds or reranks."""
            if self.poolers and self.poolers[0].name == self.model_name:
                first = self.poolers[0]
            else:
                first = self.generator = ServedGenerator(
                    files, generation, settings, options, max_queue, memory_share
                )
            on_failure.pop_all()
        self.model_info, self.tokenizer, self.limits = first.info, first.tokenizer, first.limits
        return_freed_memory()

    def describe(self) -> list[str]:
        own = self.generator.describe() if self.generator else []
        return [*own, *(each.description for each in self.poolers)]

    def pooler_named(self, model: object) -> "ServedPooler | None":
        """`model` is whatever a request gave."""
        poolers = self.poolers if isinstance(model, str) else []
        return next((each for each in poolers if model in each.aliases), None)

    def pooler_for(self, task: "Task", model: str = "") -> "ServedPooler":
        """The one of that name, or else the first that does the task. Raises E1004."""
        named = self.pooler_named(model)
        candidates = [named] if named else [] if model in self.model_aliases else self.poolers
        for each in candidates:
            if each.recipe.task == task:
                return each
        if named or not self.generator:
            raise _wrong_task(candidates[0].name, candidates[0].recipe.task, task)
        raise _wrong_task(self.model_name, "generate", task)

    def generator_for(self, model: object = None) -> "ServedGenerator":
        """Raises E1004 if the model of that name, or else the first, embeds or reranks."""
        named = self.pooler_named(model)
        if self.generator and not named:
            return self.generator
        wrong = named or self.poolers[0]
        raise _wrong_task(wrong.name, wrong.recipe.task, "generate")

    def stats(self) -> "EngineStats":
        """Requests and prompt tokens are those of all the models."""
        total, *others = (each.stats() for each in self._engines)
        return replace(
            total,
            num_waiting=total.num_waiting + sum(each.num_waiting for each in others),
            num_running=total.num_running + sum(each.num_running for each in others),
            prompt_tokens=total.prompt_tokens + sum(each.prompt_tokens for each in others),
        )

    def num_queued(self) -> int:
        """See `Engine.num_queued`. An embedder's requests wait where they were admitted."""
        return self.generator.engine.num_queued() if self.generator else 0

    def fault(self) -> str | None:
        """Why one of the models can serve no request any more, if that is so."""
        return next(filter(None, (each.fault() for each in self._engines)), None)

    @property
    def _engines(self) -> "list[Engine | PoolingEngine]":
        return [each.engine for each in (self.generator, *self.poolers) if each]

    def close(self, grace_seconds: float = 0.0) -> None:
        """Running predictions may finish within the grace period; the rest get E2000."""
        deadline = time.monotonic() + grace_seconds
        for engine in self._engines:
            engine.shutdown(max(0.0, deadline - time.monotonic()))
        if self.generator:
            self.generator.close()


def _wrong_task(name: str, own: str, wanted: str) -> RequestError:
    cure = "Name a model that can" if wanted == "generate" else "Name one of EXTRA_MODELS that can"
    return RequestError(
        Code.WRONG_TASK, f"{name} cannot {wanted}. {cure}, or use this one to {own}: {_WAYS[own]}."
    )


def _check_lora_dir(folder: Path) -> None:
    """With no adapter installed, any `model` on the OpenAI API gets the base model."""
    default = Settings.model_fields["lora_dir"].default
    if (folder / ADAPTER_CONFIG).exists():
        raise SetupError(
            f"TOKENMILL_LORA_DIR is {folder}, which is itself an adapter. Only its subfolders are "
            "served, so move the adapter into one, or give the folder above it."
        )
    # By its end, because `serve` hands its worker the default as a whole path.
    if not folder.is_dir() and not folder.match(str(default)):
        raise SetupError(f"TOKENMILL_LORA_DIR is {folder}, but there is no such folder. Make it.")
