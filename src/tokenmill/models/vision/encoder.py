"""Runs a family's tower and projector on a device."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tokenmill.backends.machine import compute_dtype, device_errors
from tokenmill.backends.protocol import Backend, BackendOptions
from tokenmill.backends.selection import open_backend
from tokenmill.errors import SetupError
from tokenmill.models.config import UnsupportedError
from tokenmill.models.vision.family import Pixels, Tiles, VisionFamily
from tokenmill.models.vision.siglip import SiglipLayers
from tokenmill.weights.protocol import Checkpoint

_OPTIONAL_WRAPPERS = re.compile(
    r"^model\.(?:(?:language_model\.)+(?=visual\.))?"
    r"|(?<=vision_tower\.)vision_model\.|(?<=embed_vision\.)multimodal_embedder\."
)
"""Releases of transformers differ in whether a tensor's name has these."""

_TILES_AT_ONCE = {"cpu": 1, "cuda": 8}
"""One tile fills a CPU and stays in its cache."""

_Read = Callable[[str, tuple[int, ...]], Tensor]


class Encoder:
    """A picture's embeddings depend on that picture alone: no batch ever mixes two."""

    def __init__(
        self,
        family: VisionFamily,
        checkpoint: Checkpoint,
        device: torch.device,
        kernels: BackendOptions | None = None,
    ) -> None:
        """With `kernels`, SigLIP's layers run on that back end."""
        self.family = family
        self._device = device
        self._backend: Backend | None = None
        read = _reader(checkpoint)
        on_kernels = self._replace_layers(read, kernels) if kernels else None
        self._dtype = _load_weights(family, read, device)
        number_format = str(self._dtype).removeprefix("torch.")
        self.description = f"{family.name} tower {on_kernels or f'on {device} in {number_format}'}"
        self._scale, self._mean, self._deviation = self._normalization()
        self._between_layers: Callable[[], None] = lambda: None
        for part in family.parts.values():
            for layers in (each for each in part.modules() if isinstance(each, nn.ModuleList)):
                for layer in layers:
                    layer.register_forward_pre_hook(lambda *_: self._between_layers())
        self._stream = None
        if device.type == "cuda":
            # On a stream of its own, the engine's steps do not queue behind a picture.
            self._stream = torch.cuda.Stream(device)
            torch.cuda.synchronize(device)
            self._warm_up()

    def cut(self, picture: Pixels) -> Tiles:
        """Safe on any thread."""
        return self.family.cut(picture)

    def encode(self, tiles: Tiles, between_layers: Callable[[], None] = lambda: None) -> Tensor:
        """Gives `[tiles, tokens of a tile, width]` on the CPU. For one thread at a time."""
        results, self._between_layers = [], between_layers
        on_stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with device_errors(), torch.no_grad(), on_stream:
            for pixels in torch.from_numpy(tiles.pixels).split(_TILES_AT_ONCE[self._device.type]):
                results.append(self.family.forward(self._normalized(pixels)).cpu())
        embeddings = torch.cat(results)
        num_rows = embeddings.shape[:2].numel()
        num_tokens = tiles.token_ids.count(self.family.image_token_id)
        if num_rows != num_tokens:
            raise RuntimeError(f"the vision tower gave {num_rows} rows for {num_tokens} tokens")
        if not embeddings.isfinite().all():
            raise FloatingPointError("the vision tower gave values that are not finite")
        return embeddings

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    def _replace_layers(self, read: _Read, kernels: BackendOptions) -> str | None:
        """Gives how they now run, unless they have stayed in torch."""
        if not (prefix := self.family.siglip):
            return None
        tower: Any = self.family.parts[prefix]
        # Older releases of transformers have a wrapper around the tower.
        tower, backend = getattr(tower, "vision_model", tower), open_backend(kernels)
        try:
            tower.encoder = layers = SiglipLayers(
                tower.config,
                lambda name, shape: read(f"{prefix}.encoder.{name}", shape),
                backend,
                lambda: self._between_layers(),
            )
        except UnsupportedError:
            backend.close()
            return None
        self._backend = backend
        return f"in {layers.layouts} on {backend.description}"

    def _normalized(self, pixels: Tensor) -> Tensor:
        levels = pixels.to(self._device).float() * self._scale
        return ((levels - self._mean) / self._deviation).to(self._dtype)

    def _normalization(self) -> tuple[float, Tensor, Tensor]:
        settings = self.family.processor
        moments = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        mean, deviation = (
            torch.tensor(moment, dtype=torch.float32, device=self._device).view(-1, 1, 1)
            for moment in moments
        )
        return settings.rescale_factor if settings.do_rescale else 1.0, mean, deviation

    def _warm_up(self) -> None:
        """Loads the GPU's kernels before a caller waits for them. A square has the most tiles."""
        try:
            self.encode(self.cut(np.full((3, 64, 64), 128, np.uint8)))
        except MemoryError as error:
            raise SetupError(
                f"The vision tower does not fit on {self._device} beside the language model. "
                "Use a larger GPU, or TOKENMILL_QUANTIZE=int8."
            ) from error


def _reader(checkpoint: Checkpoint) -> _Read:
    stored = {_plain(name): name for name in checkpoint.tensors}
    return lambda name, shape: checkpoint.read(stored.get(_plain(name), _plain(name)), shape)


def missing_or_spare(family: VisionFamily, checkpoint: Checkpoint) -> list[str]:
    """The tensors in which a checkpoint of nothing but a tower differs from the family's parts."""
    wanted = {
        (_plain(f"{prefix}.{key}"), tuple(blank.shape))
        for prefix, part in family.parts.items()
        for key, blank in part.state_dict().items()
    }
    stored = {(name, info.shape) for name, info in checkpoint.tensors.items()}
    return sorted(name for name, _ in wanted ^ stored)


def _load_weights(family: VisionFamily, read: _Read, device: torch.device) -> torch.dtype:
    """Gives the type that they now have."""
    dtype = None
    for prefix, part in family.parts.items():
        weights = {}
        for key, blank in part.state_dict().items():
            stored = read(f"{prefix}.{key}", tuple(blank.shape))
            dtype = dtype or tower_dtype(stored.dtype, device)
            weights[key] = stored.to(device, dtype, copy=True)
        part.load_state_dict(weights, assign=True)
        part.to(device).eval().requires_grad_(False)
    assert dtype is not None
    return dtype


def _plain(name: str) -> str:
    return _OPTIONAL_WRAPPERS.sub("", name).replace("vision_embedder.", "embed_vision.")


def tower_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The checkpoint's own where the device is fast in it."""
    has_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return stored if has_bf16 and stored == torch.bfloat16 else compute_dtype(stored, device)
