"""`/tokenize` and `/detokenize`, with vLLM's fields. Both raise `ApiError`."""

from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from tokenmill.entrypoints.openai.errors import as_api_error, bad_field
from tokenmill.entrypoints.openai.models import lora_input, require_generation
from tokenmill.entrypoints.openai.spellings import fields_of, refuse_others, take_flag
from tokenmill.entrypoints.openai.translation import CHAT_PATH, translate
from tokenmill.errors import RequestError
from tokenmill.inputs.combinations import check_token_ids
from tokenmill.inputs.schema import read_inputs
from tokenmill.output.logprobs import spelled
from tokenmill.processing.caller import ONLY_CALLER
from tokenmill.processing.length import COUNTED_ON_REQUEST
from tokenmill.runtime.completions import Json
from tokenmill.runtime.lanes import on_a_thread
from tokenmill.runtime.prediction import Prediction
from tokenmill.runtime.service import Service
from tokenmill.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.runtime.pooling import ServedPooler


async def tokenize(
    service: Service,
    body: object,
    caller: str | None = ONLY_CALLER,
    field_names: dict[str, str] | None = None,
) -> Json:
    served, fields = _served(service, body), fields_of(body)
    wants_strings = take_flag(fields, "return_token_strs")
    if "messages" in fields:
        require_generation(service, body)
        token_ids, count = await _of_chat(service, fields, caller, field_names)
    else:
        token_ids, count = await on_a_thread("long", partial(_of_text, served.tokenizer, fields))
    reply = {"count": count, "max_model_len": served.limits.context_length, "tokens": token_ids}
    if wants_strings:
        strings = (spelled(served.tokenizer.token_bytes[i]) for i in token_ids)
        reply["token_strs"] = await on_a_thread("long", partial(list, strings))
    return reply


async def detokenize(service: Service, body: object) -> Json:
    return await on_a_thread("long", partial(_text_of, service, body))


def _text_of(service: Service, body: object) -> Json:
    served, fields = _served(service, body), fields_of(body)
    refuse_others(fields, {"tokens"})
    if "tokens" not in fields:
        raise bad_field("tokens", "tokens is missing. Add it.")
    try:
        token_ids = read_inputs({"prompt_token_ids": fields["tokens"]}).prompt_token_ids
        check_token_ids("prompt_token_ids", token_ids, served.limits.vocab_size)
    except RequestError as error:
        raise as_api_error(error, {"prompt_token_ids": "tokens"}) from None
    return {"prompt": served.tokenizer.decode(token_ids)}


def _served(service: Service, body: object) -> "Service | ServedPooler":
    """Whose tokenizer `model` stands for. All adapters share the first model's."""
    lora_input(service, body)
    model = body.get("model") if isinstance(body, dict) else None
    return service.pooler_named(model) or service


def _of_text(tokenizer: Tokenizer, fields: Json) -> tuple[list[int], int]:
    """Unvalidated, because a caller may want to count a text that the model cannot take."""
    wants_start = take_flag(fields, "add_special_tokens", default=True)
    refuse_others(fields, {"prompt"})
    text = fields.get("prompt")
    if not isinstance(text, str) or len(text) > COUNTED_ON_REQUEST:
        raise bad_field(
            "prompt", f"prompt should be a string of at most {COUNTED_ON_REQUEST} characters."
        )
    token_ids = tokenizer.encode(text)
    if wants_start:
        token_ids = tokenizer.with_start(token_ids)
    return token_ids, len(token_ids)


async def _of_chat(
    service: Service, fields: Json, caller: str | None, names: dict[str, str] | None
) -> tuple[list[int], int]:
    if fields.get("add_special_tokens") is False:  # The template decides, as in vLLM by default.
        del fields["add_special_tokens"]
    request = translate(CHAT_PATH, fields | {"dry_run": True}, service.limits.context_length, names)
    try:
        with closing(Prediction(service, caller=caller)) as prediction:
            async for _ in prediction.adeltas(await prediction.avalidate(request.prompts[0])):
                pass
    except RequestError as error:
        raise as_api_error(error, request.field_names) from None
    return prediction.metrics["prompt_token_ids"], prediction.metrics["input_token_count"]
