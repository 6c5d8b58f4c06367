"""What llama.cpp's converter makes of each family's vision tower, and how to undo that.

What an mmproj file leaves unsaid is as in all of the family's published models.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tokenmill.weights.gguf.header import Header
from tokenmill.weights.gguf.metadata import Config

_ATTENTION = {f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"}


class Projector(ABC):
    architectures: ClassVar[tuple[str, ...]]
    """Those of the language models that it can serve."""
    tokens: ClassVar[Mapping[str, tuple[str, ...]]]
    """The config's keys for token ids, with the spellings that will do, best first."""
    names: dict[str, str]
    """transformers' name for each module or tensor. In a layer's, `{}` stands for its number."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """The image settings that set a picture's cost, and for which the weights allow any value."""
    trained_in: ClassVar = torch.bfloat16

    def __init__(self, header: Header, text: Config) -> None:
        self.header, self.text = header, text

    def __call__(self, key: str, default: Any = None) -> Any:
        if (value := self.header.metadata.get(f"clip.vision.{key}", default)) is None:
            raise LookupError(f"clip.vision.{key} is missing")
        return value

    @abstractmethod
    def config(self) -> Config:
        """The whole model's config.json, but for its token ids."""

    @abstractmethod
    def image_settings(self) -> Config:
        """preprocessor_config.json, but for the mean and deviation."""

    def width(self) -> int:
        """That of the embeddings that it gives."""
        return int(self("projection_dim"))

    def layer_number(self, module: str, number: int) -> int:
        return number

    def restore(self, name: str, values: Tensor) -> Tensor:
        """`name` is the file's."""
        return values

    def layer_sizes(self) -> Config:
        return {
            "hidden_size": self("embedding_length"),
            "intermediate_size": self("feed_forward_length"),
            "num_hidden_layers": self("block_count"),
            "num_attention_heads": self("attention.head_count"),
            "patch_size": self("patch_size"),
        }


class _Siglip(Projector):
    tower: ClassVar[str]
    projection: ClassVar[dict[str, str]]

    def __init__(self, header: Header, text: Config) -> None:
        super().__init__(header, text)
        # Early converters swapped the names of the MLP's two layers.
        is_swapped = header.tensors["v.blk.0.ffn_up.weight"].shape[-1] != self("embedding_length")
        up, down = ("fc2", "fc1") if is_swapped else ("fc1", "fc2")
        layer = _ATTENTION | {"attn_out": "self_attn.out_proj", "ffn_up": f"mlp.{up}"}
        layer |= {"ffn_down": f"mlp.{down}", "ln1": "layer_norm1", "ln2": "layer_norm2"}
        own = {f"v.blk.{{}}.{key}": f"encoder.layers.{{}}.{name}" for key, name in layer.items()}
        own |= {"v.patch_embd": "embeddings.patch_embedding", "v.post_ln": "post_layernorm"}
        own |= {"v.position_embd": "embeddings.position_embedding"}
        self.names = {key: f"{self.tower}.{name}" for key, name in own.items()}
        self.names |= self.projection

    def vision_config(self) -> Config:
        eps = self("attention.layer_norm_epsilon")
        return self.layer_sizes() | {"image_size": self("image_size"), "layer_norm_eps": eps}


class Idefics3(_Siglip):
    architectures, tower = ("llama",), "vision_model"
    tokens: ClassVar = {"image_token_id": ("<image>",)}
    projection: ClassVar = {"mm.model.fc": "connector.modality_projection.proj"}
    adjustable = ("size", "do_image_splitting")

    def config(self) -> Config:
        return {
            "model_type": "idefics3",
            "vision_config": self.vision_config(),
            "scale_factor": self("projector.scale_factor"),
        }

    def image_settings(self) -> Config:
        side = self("image_size")
        longest = self("preproc_image_size", 4 * side)
        return {"max_image_size": {"longest_edge": side}, "size": {"longest_edge": longest}}


class Llava(_Siglip):
    """LLaVA 1.5. CLIP's tower is SigLIP's with a class token. The file has only the layers used."""

    architectures, tower, trained_in = ("llama",), "vision_tower", torch.float16
    # The original models have no token for a picture, so one that no text becomes stands in.
    tokens: ClassVar = {"image_token_index": ("<image>", "<unk>", "<|reserved_special_token_0|>")}
    projection: ClassVar = {
        "v.class_embd": "vision_tower.embeddings.class_embedding",
        "v.pre_ln": "vision_tower.pre_layrnorm",
        "mm.0": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    }

    def width(self) -> int:
        return self.header.tensors["mm.2.weight"].shape[0]

    def config(self) -> Config:
        if self("image_grid_pinpoints", ()):
            raise ValueError(
                "it cuts pictures into tiles as LLaVA 1.6 does, which is not supported"
            )
        activation = "gelu" if self.header.metadata.get("clip.use_gelu") else "quick_gelu"
        vision = {"model_type": "clip_vision_model", "hidden_act": activation}
        return {
            "model_type": "llava",
            "vision_config": self.vision_config() | vision,
            "vision_feature_layer": self("feature_layer", -1),
        }

    def image_settings(self) -> Config:
        """A picture is padded to a square, as in training and in llama.cpp."""
        side = self("image_size")
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        return sizes | {"image_processor_type": "LlavaImageProcessor", "do_pad": True}


class Gemma3(_Siglip):
    architectures, tower = ("gemma3",), "vision_tower"
    tokens: ClassVar = {
        "boi_token_index": ("<start_of_image>",),
        "eoi_token_index": ("<end_of_image>",),
        # Most files end their vocabulary just before it, and its embedding is never used.
        "image_token_index": ("<image_soft_token>", "<pad>"),
    }
    projection: ClassVar = {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }

    def config(self) -> Config:
        side = self("image_size") // self("patch_size") // self("projector.scale_factor", 4)
        vision = self.vision_config()
        return {"model_type": "gemma3", "vision_config": vision, "mm_tokens_per_image": side**2}

    def image_settings(self) -> Config:
        return {"size": dict.fromkeys(("height", "width"), self("image_size"))}

    def restore(self, name: str, values: Tensor) -> Tensor:
        return values - 1 if name == "mm.soft_emb_norm.weight" else values


_GEMMA4_LINEARS = _ATTENTION | {"attn_out": "self_attn.o_proj"}
_GEMMA4_LINEARS |= {f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}
_GEMMA4_LAYER = _GEMMA4_LINEARS | {
    **{f"{key}.weight": f"{name}.linear.weight" for key, name in _GEMMA4_LINEARS.items()},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}


class Gemma4(Projector):
    architectures, adjustable = ("gemma4",), ("max_soft_tokens",)
    tokens: ClassVar = {
        "boi_token_id": ("<|image>",),
        "eoi_token_id": ("<image|>",),
        "image_token_id": ("<|image|>",),
    }
    names = {  # noqa: RUF012
        **{
            f"v.blk.{{}}.{key}": f"vision_tower.encoder.layers.{{}}.{name}"
            for key, name in _GEMMA4_LAYER.items()
        },
        **{f"v.std_{each}": f"vision_tower.std_{each}" for each in ("bias", "scale")},
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "mm.input_projection": "embed_vision.embedding_projection",
    }

    def config(self) -> Config:
        tensors = self.header.tensors
        (head_dim,) = tensors["v.blk.0.attn_k_norm.weight"].shape
        vision = self.layer_sizes() | {
            "head_dim": head_dim,
            "num_key_value_heads": tensors["v.blk.0.attn_k.weight"].shape[0] // head_dim,
            "position_embedding_size": tensors["v.position_embd.weight"].shape[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
        return self.around("gemma4", vision)

    def around(self, model_type: str, vision: Config) -> Config:
        vision["rms_norm_eps"] = self("attention.layer_norm_epsilon")
        vision["pooling_kernel_size"] = self("projector.scale_factor", 3)
        # Only in the small models, which have these inputs, is an image read left to right.
        sight = None if self.text["hidden_size_per_layer_input"] else "vision"
        text = self.text | {"use_bidirectional_attention": sight}
        return {"model_type": model_type, "vision_config": vision, "text_config": text}

    def image_settings(self) -> Config:
        pooled = self("projector.scale_factor", 3)
        return {"patch_size": self("patch_size"), "pooling_kernel_size": pooled}

    def restore(self, name: str, values: Tensor) -> Tensor:
        if name == "v.patch_embd.weight":
            return values.permute(0, 2, 3, 1).flatten(1)
        return values.reshape(()) if name.endswith(("_min", "_max")) else values


class Gemma4Unified(Gemma4):
    names = {  # noqa: RUF012
        "v.patch_norm.1": "embed_vision.patch_ln1",
        "v.patch_embd": "embed_vision.patch_dense",
        "v.patch_norm.2": "embed_vision.patch_ln2",
        "v.position_embd.weight": "embed_vision.pos_embedding",
        "v.patch_norm.3": "embed_vision.pos_norm",
        "mm.input_projection": "embed_vision.embedding_projection",
    }

    def config(self) -> Config:
        _, count, width = self.header.tensors["v.position_embd.weight"].shape
        vision = {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": count}
        return self.around("gemma4_unified", vision | {"patch_size": self("patch_size")})

    def restore(self, name: str, values: Tensor) -> Tensor:
        if name == "v.patch_embd.weight" or name.startswith("v.patch_norm.1."):
            # The file has a plane for each colour, and transformers has the colours of each pixel.
            return values.reshape(*values.shape[:-1], 3, -1).mT.flatten(-2)
        return values.transpose(0, 1) if name == "v.position_embd.weight" else values


_QWEN_LAYER = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
_QWEN_LAYER |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
_QWEN_TOKENS_OF_A_PICTURE = 64, 16_384


class Qwen3VL(Projector):
    architectures = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    adjustable = ("size", "min_pixels", "max_pixels")
    tokens: ClassVar = {"image_token_id": ("<|image_pad|>",)}
    names = {  # noqa: RUF012
        **{f"v.blk.{{}}.{key}": f"visual.blocks.{{}}.{name}" for key, name in _QWEN_LAYER.items()},
        **{
            f"v.deepstack.{{}}.{key}": f"visual.deepstack_merger_list.{{}}.{name}"
            for key, name in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        },
        "v.patch_embd": "visual.patch_embed.proj",
        "v.patch_embd.weight.1": "visual.patch_embed.proj.weight",
        "v.position_embd": "visual.pos_embed",
        "v.post_ln": "visual.merger.norm",
        "mm.0": "visual.merger.linear_fc1",
        "mm.2": "visual.merger.linear_fc2",
    }

    @property
    def taps(self) -> list[int]:
        return [layer for layer, is_tap in enumerate(self("is_deepstack_layers", [])) if is_tap]

    def config(self) -> Config:
        model_type, vision = self.text["model_type"].removesuffix("_text"), self.layer_sizes()
        if bool(self.taps) != model_type.startswith("qwen3_vl"):
            raise ValueError(f"it is for {'Qwen3-VL' if self.taps else 'Qwen 3.5'}")
        vision |= {
            "depth": vision.pop("num_hidden_layers"),
            "num_heads": vision.pop("num_attention_heads"),
            "out_hidden_size": self("projection_dim"),
            "num_position_embeddings": self.header.tensors["v.position_embd.weight"].shape[0],
            "spatial_merge_size": self("spatial_merge_size", 2),
            "deepstack_visual_indexes": self.taps,
        }
        return {"model_type": model_type, "vision_config": vision}

    def image_settings(self) -> Config:
        area = (self("patch_size") * self("spatial_merge_size", 2)) ** 2
        least, most = (area * count for count in _QWEN_TOKENS_OF_A_PICTURE)
        edges = self("image_min_pixels", least), self("image_max_pixels", most)
        return {"size": dict(zip(("shortest_edge", "longest_edge"), edges, strict=True))}

    def layer_number(self, module: str, number: int) -> int:
        return self.taps.index(number) if module == "deepstack" else number


PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": Idefics3,
    "mlp": Llava,
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "gemma4uv": Gemma4Unified,
    "qwen3vl_merger": Qwen3VL,
}
"""The projectors, by the type that a file names."""
