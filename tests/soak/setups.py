"""The servers that are soaked. Each has both APIs, adapters and too small a pool."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import transformers

from tests.media.tiny_vision import SMOL_VLM, save_tiny_vision
from tests.support.adapters import WEIGHTS, random_factors, write_adapter
from tests.support.hub import model_folder
from tests.support.server import as_in_an_image, free_port, running_server
from tests.support.tiny_models import save_tiny_model
from tokenmill.backends.protocol import BackendOptions
from tokenmill.models.loader import ModelOptions, load_model

POOL_TOKENS = 512
"""Room for about eight of the requests, where 64 are sent at once."""
RANKS = {"a": 16, "b": 3, "c": 8, "d": 1, "e": 33}
NUM_SLOTS = 3


@dataclass(frozen=True)
class Setup:
    family: str | None = None
    """None is a vision model. The others get a draft model, and faults in their steps."""
    settings: dict = field(default_factory=dict)


SETUPS = {
    "vision": Setup(),
    "hybrid": Setup("qwen3_5_moe", {"quantize": "int4"}),
    "windows": Setup("gpt_oss", {"quantize": "int8", "kv_cache_dtype": "int8"}),
}


class Adapters:
    def __init__(self, folder, model):
        self.folder = folder
        loaded = load_model(model, ModelOptions(BackendOptions("reference", max_loras=1)))
        self._shapes = loaded.info.adapter_shapes
        loaded.close()
        for seed, (name, rank) in enumerate(RANKS.items()):
            write_adapter(folder / name, random_factors(self._shapes, rank, seed))
        write_adapter(folder / "changing", random_factors(self._shapes))
        # A huge embedding would be normed to zero, and no NaN would reach the cache.
        layers = {name: each for name, each in self._shapes.items() if name.startswith("layers.")}
        write_adapter(folder / "overflowing", random_factors(layers), lora_alpha=1e38)
        write_adapter(folder / "dora", {}, use_dora=True)

    def replace(self, seed):
        """Gives `changing` weights that the server has never seen."""
        new = write_adapter(self.folder / f".{seed}", random_factors(self._shapes, seed=seed))
        (new / WEIGHTS).replace(self.folder / "changing" / WEIGHTS)
        shutil.rmtree(new)


@contextmanager
def soaking(setup, folder):
    """Gives a server that also has `openai_port` and `adapters`."""
    model, options = folder / "model", dict(setup.settings)
    if setup.family is None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder(SMOL_VLM))
        save_tiny_vision(model, "idefics3", tokenizer)
    else:
        save_tiny_model(model, setup.family, tokenizer_from=model_folder())
        options["draft_model"] = model  # Other random weights would have no draft accepted.
        options |= as_in_an_image(folder, Path(__file__).with_name("faulty_predict.py"))
    adapters, openai_port = Adapters(folder / "loras", model), free_port()
    with running_server(
        model,
        backend="cpu",  # which promises the same bytes under any load
        kv_cache_tokens=POOL_TOKENS,
        allow_private_urls=True,
        enable_prompt_embeds=True,
        lora_dir=adapters.folder,
        max_loras=NUM_SLOTS,
        openai_host="127.0.0.1",
        openai_port=openai_port,
        **options,
    ) as server:
        server.adapters, server.openai_port = adapters, openai_port
        yield server
