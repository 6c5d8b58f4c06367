"""GLM-4.7-Flash: a small DeepSeek V3, whose config lists the layers that have experts."""

from tokenmill.models.config import UnsupportedError
from tokenmill.models.deepseek import DeepseekV3
from tokenmill.models.loading.builder import Builder


class Glm4MoeLite(DeepseekV3):
    name, class_name = "GLM-4 MoE Lite", "Glm4MoeLiteForCausalLM"
    defaults = DeepseekV3.defaults | {
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
    }

    def __init__(self, build: Builder) -> None:
        if listed := build.config["mlp_layer_types"]:
            num_dense = build.config["first_k_dense_replace"] = listed.count("dense")
            if set(listed[num_dense:]) - {"sparse"}:
                raise UnsupportedError("its mlp_layer_types do not have all dense layers first")
        super().__init__(build)
