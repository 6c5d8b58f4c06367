"""What a family's file defines."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from tokenmill.backends.protocol import Step
from tokenmill.backends.step import Batch, Ints
from tokenmill.models.config import Config, UnsupportedError
from tokenmill.models.heads import Classifier
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.source import Naming


class Family(ABC):
    """The class describes a kind of model, and an instance is one rank's part of one.

    The constructor also runs with no weights, to check a config and to size the model. An
    instance must not keep its `Builder`, which holds stored tensors.
    """

    name: ClassVar[str]
    class_name: ClassVar[str]
    """transformers' class, which a checkpoint's `auto_map` may name too."""
    defaults: ClassVar[dict[str, Any]]
    """The config's switches that the family reads, with transformers' values for those left out."""
    spellings: ClassVar[Config] = {}
    """From Llama's name for a key to the family's own."""
    fixed: ClassVar[Config] = {}
    """Keys that the family takes for granted. Another value is unsupported."""
    naming: ClassVar[Naming] = Naming()
    overflows_float16: ClassVar[bool] = False

    def __init__(self, build: Builder) -> None:
        self.config, self.ops = build.config, build.ops

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """The final hidden states of the rows that the step asks for: `[rows, hidden_size]`."""

    def place_embeddings(self, batch: Batch) -> Batch:
        """Puts all that goes with `batch.embeddings` where the family's layers read it."""
        return batch

    def positions(self, token_ids: Ints, second_start: int) -> Ints:
        """For pooling: each token's row in the learned table of positions. See `Text`."""
        return np.arange(len(token_ids), dtype=np.int32)

    @classmethod
    def modernize(cls, config: Config) -> Config:
        """Rewrites what older releases of transformers spelled in other ways."""
        return config

    @classmethod
    def text_config(cls, wrapper: Config) -> dict[str, Any]:
        """The language model's keys, from the config of a vision model that holds this family."""
        if "num_hidden_layers" in wrapper and not wrapper.get("text_config"):
            raise UnsupportedError("its language model is not described in a text_config")
        tied = {"tie_word_embeddings": True} if wrapper.get("tie_word_embeddings") else {}
        return {**(wrapper.get("text_config") or {}), **tied}


class Encoder(Family):
    """Its tokens all see each other, so it cannot generate. It embeds or reranks."""

    @abstractmethod
    def classifier(self, build: Builder) -> Classifier:
        """The head of transformers' class for sequence classification, with one label."""
