"""What `model` may name: the served model, or an installed LoRA adapter."""

from tokenmill.entrypoints.openai.errors import ApiError, bad_field
from tokenmill.runtime.completions import Json
from tokenmill.runtime.service import Service

_MAX_QUOTED_NAME = 100


def model_object(service: Service, adapter: str | None) -> Json:
    served = {
        "id": adapter or service.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "tokenmill",
        "max_model_len": service.limits.context_length,
    }
    return served | ({"parent": service.model_name} if adapter else {})


def model_list(service: Service) -> Json:
    adapters = [name for name in service.loras.names() if name not in service.model_aliases]
    return {"object": "list", "data": [model_object(service, each) for each in (None, *adapters)]}


def adapter_named(service: Service, model: str) -> str | None:
    """None for the served model. Once there are adapters, a misspelt name must not get it."""
    if not model or model in service.model_aliases:
        return None
    if service.loras.is_installed(model):
        return model
    if not service.loras.names() and not service.loras.has_folder(model):
        return None
    message = (
        f"The model {model[:_MAX_QUOTED_NAME]!a} does not exist. "
        f"Use {service.model_name}, or an adapter that GET /v1/models lists."
    )
    raise ApiError(404, message, "model", "model_not_found")


def lora_input(service: Service, body: object) -> Json:
    """The input that a body's `model` stands for, if any. Raises `ApiError`."""
    if not isinstance(body, dict) or not isinstance(body.get("model"), str):
        return {}
    if (adapter := adapter_named(service, body["model"])) is None:
        return {}
    if body.get("lora") not in (None, "", adapter):
        raise bad_field("lora", "lora and model name different adapters. Send only one of them.")
    return {"lora": adapter}
