"""What `model` may name: the served model, an installed LoRA adapter, or an extra model."""

from functools import partial

from tokenmill.entrypoints.openai.errors import ApiError, as_api_error, bad_field
from tokenmill.errors import RequestError
from tokenmill.runtime.completions import Json
from tokenmill.runtime.service import Service

_MAX_QUOTED_NAME = 100


def model_object(service: Service, name: str) -> Json:
    """Raises `ApiError`."""
    served = {
        "id": service.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "tokenmill",
        "max_model_len": service.limits.context_length,
    }
    if pooler := service.pooler_named(name):
        return served | {"id": pooler.name, "max_model_len": pooler.limits.context_length}
    adapter = adapter_named(service, name)
    return served | ({"id": adapter, "parent": service.model_name} if adapter else {})


def model_list(service: Service) -> Json:
    adapters = service.generator.loras.names() if service.generator else []
    names = [service.model_name, *(each.name for each in service.poolers), *adapters]
    objects = {each["id"]: each for each in map(partial(model_object, service), names)}
    return {"object": "list", "data": list(objects.values())}


def adapter_named(service: Service, model: str) -> str | None:
    """None for any other model. Once there is a choice, a misspelt name must not get the first."""
    if not model or model in service.model_aliases or service.pooler_named(model):
        return None
    has_choice = len(service.poolers) + bool(service.generator) > 1
    if service.generator:
        loras = service.generator.loras
        if loras.is_installed(model):
            return model
        has_choice = has_choice or bool(loras.names()) or loras.has_folder(model)
    if not has_choice:
        return None
    message = (
        f"The model {model[:_MAX_QUOTED_NAME]!a} does not exist. "
        f"Use {service.model_name}, or another that GET /v1/models lists."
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


def require_generation(service: Service, body: object) -> None:
    """Raises `ApiError` if a body's `model` is an embedder or a reranker."""
    try:
        service.generator_for(body.get("model") if isinstance(body, dict) else None)
    except RequestError as error:
        raise as_api_error(error) from None
