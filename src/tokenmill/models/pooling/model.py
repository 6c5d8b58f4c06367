"""An embedder or a reranker on one back end, as the engine sees it."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tokenmill.backends.protocol import Backend, Pause
from tokenmill.backends.step import packed_batch
from tokenmill.models.architecture import Architecture
from tokenmill.models.family import Encoder
from tokenmill.models.heads import ACTIVATIONS, HostLayer, Pooler, affine
from tokenmill.models.loading.builder import Builder
from tokenmill.models.loading.shard import Shard
from tokenmill.models.loading.source import WeightSource
from tokenmill.models.pooling.recipe import DenseModule, Recipe
from tokenmill.models.protocol import Floats, ModelInfo, PoolingModel, Text
from tokenmill.models.tuned import describe
from tokenmill.weights.checkpoint import SafetensorsCheckpoint


class TunedPoolingModel(PoolingModel):
    """Owns its back end, and closes it."""

    def __init__(
        self,
        architecture: Architecture,
        recipe: Recipe,
        context_length: int,
        read: WeightSource,
        backend: Backend,
    ) -> None:
        build = Builder(architecture.config, Shard(), read, backend, context_length=context_length)
        build.keeps_cache = False
        self._family = family = architecture.family(build)
        self._backend, self.recipe, self.spare = backend, recipe, build.spare
        if recipe.task == "rerank":
            assert isinstance(family, Encoder)
            mode, layers = family.classifier(build)
            self._pooler, self._layers = Pooler((mode,)), [*layers, ACTIVATIONS[recipe.activation]]
            self.width = 1
        else:
            self._pooler, self._layers = Pooler(recipe.modes), []
            self.width = architecture.hidden_size * len(recipe.modes)
            for module in recipe.dense_modules:
                self._layers += _read_dense(module, self.width)
                self.width = module.shape[0]
        self.info = ModelInfo(
            backend=backend.name,
            description=describe(architecture, backend, build.formats, context_length),
            vocab_size=architecture.vocab_size,
            hidden_size=architecture.hidden_size,
            context_length=context_length,
            attention_break_even=0,
            limits=backend.limits,
            kv_cache_specs=(),
        )
        max_rows = max(context_length, backend.limits.max_tokens)
        self._encode = backend.compile_encoder(family.forward, max_rows)

    def run(self, texts: Sequence[Text], pause: Pause) -> Floats:
        token_ids = [text.token_ids for text in texts]
        positions = [self._family.positions(text.token_ids, text.second_start) for text in texts]
        wanted = [self._pooler.rows(len(text.token_ids), text.num_skipped) for text in texts]
        hidden = self._encode(packed_batch(token_ids, positions, wanted), pause)
        results, start = np.empty((len(texts), self.width), np.float32), 0
        for result, rows in zip(results, wanted, strict=True):
            pooled = self._pooler(hidden[start : start + len(rows)], rows)
            result[:] = reduce(lambda x, layer: layer(x), self._layers, pooled)
            start += len(rows)
        return results

    def close(self) -> None:
        self._backend.close()


def _read_dense(module: DenseModule, num_inputs: int) -> list[HostLayer]:
    checkpoint, num_outputs = SafetensorsCheckpoint(module.folder), module.shape[0]
    weight = checkpoint.read("linear.weight", (num_outputs, num_inputs))
    bias = checkpoint.read("linear.bias", (num_outputs,)) if module.has_bias else None
    return [affine(weight, bias), ACTIVATIONS[module.activation]]
