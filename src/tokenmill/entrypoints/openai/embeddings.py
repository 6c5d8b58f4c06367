"""OpenAI's embeddings, and the reranking of Cohere and Jina. All of it raises `ApiError`."""

import secrets
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tokenmill.entrypoints.openai.errors import as_api_error, bad_field
from tokenmill.entrypoints.openai.models import adapter_named
from tokenmill.entrypoints.openai.spellings import fields_of, given_fields, refuse_others, take_flag
from tokenmill.errors import RequestError
from tokenmill.processing.caller import ONLY_CALLER
from tokenmill.processing.texts import MAX_CHARACTERS
from tokenmill.runtime.completions import Json
from tokenmill.runtime.output_formats import to_json
from tokenmill.runtime.service import Service
from tokenmill.runtime.text_prediction import Pooled, TextPrediction

if TYPE_CHECKING:
    from tokenmill.models.pooling.recipe import Task

TEXT_PATHS: dict[str, "Task"] = {
    "/v1/embeddings": "embed",
    **dict.fromkeys(("/v1/rerank", "/v2/rerank"), "rerank"),
}
_TRUNCATIONS = {"true": True, "end": "right", "start": "left", "false": "off", "none": "off"}


@dataclass(slots=True)
class TextCall:
    """A body, as the inputs that it stands for and the shape of its reply."""

    task: "Task"
    model: str
    inputs: Json
    field_names: dict[str, str]
    in_base64: bool = False
    top_n: int | None = None
    tokens_per_text: int | None = None
    documents: list[str] | None = None
    """Kept only if the reply is to repeat them."""

    @classmethod
    def read(cls, path: str, body: object) -> Self:
        fields = fields_of(body)
        call = cls(TEXT_PATHS[path], given_fields(body).get("model", ""), {}, {})
        call._take(fields, "cache_salt")
        call._take(fields, "prompt_name", "input_type")
        call._take(fields, "truncate", "truncation")
        if isinstance(given := call.inputs.get("truncate"), str | bool):
            call.inputs["truncate"] = _TRUNCATIONS.get(word := str(given)[:8].lower(), word)
        if (limit := fields.pop("truncate_prompt_tokens", None)) is not None:
            if limit != -1:
                message = "truncate_prompt_tokens should be -1, which cuts at the model's limit."
                raise bad_field("truncate_prompt_tokens", message)
            call.inputs.setdefault("truncate", True)
        (call._read_embedding if call.task == "embed" else call._read_reranking)(fields)
        refuse_others(fields, set())
        return call

    def _take(self, fields: Json, name: str, spelling: str = "") -> None:
        spelling = spelling if spelling in fields else name
        if spelling in fields:
            self.inputs[name], self.field_names[name] = fields.pop(spelling), spelling

    def _read_embedding(self, fields: Json) -> None:
        self._take(fields, "dimensions")
        texts, self.field_names["texts"] = fields.pop("input", []), "input"
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            # Clients that send ids make them with OpenAI's tokenizer, so vectors would be wrong.
            raise bad_field(
                "input",
                "input should be text, and not token ids. "
                "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            )
        self.inputs["texts"] = [texts] if isinstance(texts, str) else texts
        if (encoding := fields.pop("encoding_format", "float")) not in ("float", "base64"):
            raise bad_field("encoding_format", "encoding_format should be float or base64.")
        self.in_base64 = encoding == "base64"

    def _read_reranking(self, fields: Json) -> None:
        self._take(fields, "query")
        documents, self.field_names["texts"] = fields.pop("documents", []), "documents"
        if not isinstance(documents, list):
            raise bad_field("documents", "documents should be a list of strings.")
        self.inputs["texts"] = [_text_of(*each) for each in enumerate(documents)]
        if (limit := fields.pop("max_tokens_per_doc", None)) is not None:
            if type(limit) is not int or limit < 1:
                raise bad_field("max_tokens_per_doc", "max_tokens_per_doc should be 1 or more.")
            self.tokens_per_text = limit
            self.inputs.setdefault("truncate", "right")
        if type(top_n := fields.pop("top_n", 0)) is not int or top_n < 0:
            raise bad_field("top_n", "top_n should be a whole number. 0 gives all documents.")
        self.top_n = top_n or None
        repeats = take_flag(fields, "return_documents")
        self.documents = list(self.inputs["texts"]) if repeats else None
        # They are kept and sent whole, however little of them the model reads.
        if sum(len(e) for e in self.documents or () if isinstance(e, str)) > MAX_CHARACTERS:
            message = f"documents has more than {MAX_CHARACTERS} characters to return."
            raise bad_field("documents", f"{message} Split the request, or unset return_documents.")

    async def run(self, service: Service, caller: str | None = ONLY_CALLER) -> Pooled:
        # An adapter generates, as the model does that it adapts.
        model = service.model_name if adapter_named(service, self.model) else self.model
        try:
            with closing(TextPrediction(service, caller=caller)) as prediction:
                await prediction.start(
                    self.inputs, self.task, model, tokens_per_text=self.tokens_per_text
                )
                self.inputs.clear()
                return await prediction.result()
        except RequestError as error:
            raise as_api_error(error, self.field_names) from None

    def reply(self, pooled: Pooled) -> Iterator[str]:
        """The response's JSON, in parts."""
        if self.task == "embed":
            yield from pooled.pieces(self.in_base64)
            return
        ranking = pooled.ranking(self.top_n)
        results = ranking.pop("results")
        yield to_json({"id": f"rerank-{secrets.token_hex(12)}", **ranking})[:-1] + ',"results":['
        for number, result in enumerate(results):
            document = (
                {"document": {"text": self.documents[result["index"]]}} if self.documents else {}
            )
            yield "," * (number > 0) + to_json(result | document)
        yield "]}"


def _text_of(index: int, document: object) -> object:
    if not isinstance(document, dict):
        return document
    if len(document) > 1:
        name = f"documents[{index}]"
        raise bad_field(name, f"{name} should have only text. Join what is to be ranked in it.")
    return document.get("text")
