"""The embedders and rerankers of a service: its own model, if that is one, and `EXTRA_MODELS`."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tokenmill.engine.pooling import PoolingEngine
from tokenmill.errors import SetupError
from tokenmill.hub.names import served_name
from tokenmill.models.checkpoint import read_config
from tokenmill.models.options import ModelOptions
from tokenmill.models.pooling.loader import load_pooling_model
from tokenmill.models.pooling.recipe import is_pooling
from tokenmill.models.protocol import PoolingModel, Text
from tokenmill.processing.processor import Limits
from tokenmill.processing.texts import TextProcessor
from tokenmill.runtime.model_files import ModelFiles, find_extras
from tokenmill.runtime.settings import Settings
from tokenmill.tokenizer.texts import TextTokenizer
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.weights.side_files import DOWNLOAD_AGAIN


class ServedPooler:
    """One loaded embedder or reranker. Raises `SetupError`."""

    def __init__(
        self,
        folder: Path,
        name: str,
        aliases: set[str | None],
        options: ModelOptions,
        max_queue: int,
        max_input_tokens: int | None = None,
    ) -> None:
        self.name, self.aliases = name, aliases
        with ExitStack() as on_failure:
            model = load_pooling_model(folder, options)
            on_failure.callback(model.close)
            self.info, self.recipe = info, recipe = model.info, model.recipe
            tokenizer = TextTokenizer(folder, recipe.task == "rerank", recipe.lowercases)
            self.tokenizer: Tokenizer = tokenizer
            limit = min(max_input_tokens or info.context_length, info.context_length)
            if limit < tokenizer.num_special + 2:
                raise SetupError(f"A limit of {limit} tokens leaves no room for a text. Raise it.")
            if self.tokenizer.vocab_size > info.vocab_size:
                raise SetupError(
                    f"The tokenizer in {folder} has {self.tokenizer.vocab_size} tokens, and the "
                    f"model only {info.vocab_size}. Use the one that was saved with these weights."
                )
            self.processor = TextProcessor(tokenizer, recipe, limit, model.width)
            self.limits = Limits(limit, limit, info.vocab_size)
            _warm_up(model, tokenizer)
            self.engine = PoolingEngine(model, max_queue)
            on_failure.pop_all()

    @property
    def description(self) -> str:
        return (
            f"{self.name} {self.recipe.purpose}, of up to {self.processor.max_tokens} tokens each: "
            f"{self.info.description}."
        )


def _warm_up(model: PoolingModel, tokenizer: TextTokenizer) -> None:
    (ids,) = tokenizer.encode_all(["a"])
    text = Text(*tokenizer.framed(ids[:1], ids[:1]))
    if not np.isfinite(model.run([text], lambda: None)).all():
        raise SetupError(f"The model gives numbers that are not finite. {DOWNLOAD_AGAIN}")


def load_poolers(
    folder: Path, files: ModelFiles, settings: Settings, options: ModelOptions, max_queue: int
) -> Iterator[ServedPooler]:
    """The service's own model comes first, if it is one. The caller shuts their engines down."""
    taken = {settings.served_model_name, served_name(folder)}
    if is_pooling(files.weights, read_config(files.weights)):
        if files.adapter or files.draft:
            raise SetupError("An embedder or a reranker takes no LoRA adapter and no draft model.")
        name, aliases = settings.served_model_name or served_name(folder), taken | {settings.model}
        yield ServedPooler(folder, name, aliases, options, max_queue, settings.max_input_tokens)
    for given, extra in find_extras(folder, settings).items():
        try:
            if not is_pooling(extra, read_config(extra)):
                raise SetupError(
                    "It is no embedder or reranker. Only the first model may generate."
                )
            if (name := served_name(extra)) in taken:
                raise SetupError(f"Another model is served as {name}. Rename one of the folders.")
            taken.add(name)
            # The other settings are the first model's, and would change vectors that are stored.
            own = ModelOptions(options.backend)
            yield ServedPooler(extra, name, {name, given}, own, max_queue)
        except SetupError as error:
            raise SetupError(
                f"{given}, of TOKENMILL_EXTRA_MODELS, cannot be used. {error}"
            ) from None
