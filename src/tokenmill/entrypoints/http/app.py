"""Every route but Cog's, as an ASGI application that our server or Ray Serve can run."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import SecretStr
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.entrypoints.anthropic.errors import count_in
from tokenmill.entrypoints.anthropic.translation import MESSAGES_PATH, read_message_request
from tokenmill.entrypoints.anthropic.writer import MessageWriter
from tokenmill.entrypoints.http.admission import Uploads, overloaded
from tokenmill.entrypoints.http.guard import Guard, caller_of
from tokenmill.entrypoints.http.replies import (
    EventStream,
    json_in_pieces,
    json_response,
    while_connected,
)
from tokenmill.entrypoints.http.sockets import is_loopback
from tokenmill.entrypoints.openai.blocks import BlockWriter, Chat
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.embeddings import TEXT_PATHS, TextCall
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.entrypoints.openai.models import model_list, model_object
from tokenmill.entrypoints.openai.tokens import detokenize, tokenize
from tokenmill.entrypoints.openai.translation import CHAT_PATH, TEXT_PATH
from tokenmill.entrypoints.responses.store import stores_for
from tokenmill.entrypoints.responses.translation import RESPONSES_PATH, read_response_request
from tokenmill.entrypoints.responses.writer import ResponseWriter
from tokenmill.errors import Code
from tokenmill.inputs.json_values import parse_document
from tokenmill.runtime.completions import Json
from tokenmill.runtime.prediction import pause_among
from tokenmill.runtime.service import MAX_QUEUE, Service
from tokenmill.runtime.settings import NO_KEY, Settings

AnyChat = TypeVar("AnyChat", bound=Chat)


def create_app(
    service: Service,
    settings: Settings,
    max_queue: int = MAX_QUEUE,
    uploads: Uploads | None = None,
    is_stopping: Callable[[], bool] = lambda: False,
) -> Starlette:
    routes = _Routes(service, max_queue, uploads or Uploads(), len(settings.accepted_keys))
    return Guard(settings).application(
        [
            ("POST", CHAT_PATH, partial(routes.complete, CHAT_PATH)),
            ("POST", TEXT_PATH, partial(routes.complete, TEXT_PATH)),
            ("POST", RESPONSES_PATH, routes.respond),
            ("GET", RESPONSES_PATH + "/resp_{id}", routes.stored),
            ("DELETE", RESPONSES_PATH + "/resp_{id}", routes.forget),
            ("POST", MESSAGES_PATH, routes.message),
            ("POST", MESSAGES_PATH + "/count_tokens", routes.count_tokens),
            *(("POST", path, partial(routes.pool, path)) for path in TEXT_PATHS),
            ("GET", "/v1/models", routes.models),
            ("GET", "/v1/models/{name:path}", routes.model),
            ("POST", "/tokenize", routes.tokenize),
            ("POST", "/detokenize", routes.detokenize),
            ("GET", "/health", partial(routes.health, is_stopping)),
            ("GET", "/metrics", partial(_metrics, service)),
        ]
    )


def create_metrics_app(service: Service, settings: Settings) -> Starlette:
    """For `metrics_port`, which is for a scraper that has no key."""
    # On loopback with no key anywhere, the guard still stops DNS rebinding.
    if settings.api_key or not is_loopback(settings.metrics_host):
        settings = settings.model_copy(update={"api_key": (SecretStr(NO_KEY),)})
    return Guard(settings).application([("GET", "/metrics", partial(_metrics, service))])


async def _metrics(service: Service, request: Request) -> Response:
    if not service.telemetry:
        raise ApiError(404, "This server has no metrics of its own.")
    return Response(service.telemetry.page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Routes:
    def __init__(self, service: Service, max_queue: int, uploads: Uploads, num_keys: int) -> None:
        self._service, self._max_queue, self._uploads = service, max_queue, uploads
        self._num_admitted, self._num_streams = Counter[str | None](), 0
        self._num_keys, self._num_open = num_keys, Counter[str | None]()
        self._stores = stores_for(num_keys)

    async def health(self, is_stopping: Callable[[], bool], request: Request) -> Response:
        if is_stopping() or self._service.fault():
            message = "The server is shutting down." if is_stopping() else "The engine has failed."
            raise ApiError(503, message, code=Code.ENGINE_ERROR.value)
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return json_response(model_list(self._service))

    async def model(self, request: Request) -> Response:
        return json_response(model_object(self._service, request.path_params["name"]))

    async def pool(self, path: str, request: Request) -> Response:
        async with self._admitted(request, partial(TextCall.read, path)) as call:
            work = call.run(self._service, caller_of(request))
            pooled = await while_connected(request.receive, work)
        return json_in_pieces(call.reply(pooled))

    async def tokenize(self, request: Request) -> Response:
        async with self._admitted(request) as body:
            work = tokenize(self._service, body, caller_of(request))
            return json_response(await while_connected(request.receive, work))

    async def detokenize(self, request: Request) -> Response:
        async with self._admitted(request) as body:
            return json_response(await detokenize(self._service, body))

    async def count_tokens(self, request: Request) -> Response:
        async with self._admitted(request, read_message_request) as chat:
            try:
                work = tokenize(self._service, chat.body, caller_of(request), chat.field_names)
                count = (await while_connected(request.receive, work))["count"]
            except ApiError as error:  # Callers count in order to learn whether a prompt fits.
                if (count := count_in(error)) is None:
                    raise
            return json_response({"input_tokens": count})

    async def complete(self, path: str, request: Request) -> Response:
        return await self._generate(request, path, lambda body: Chat(body, {}), lambda *_: None)

    async def message(self, request: Request) -> Response:
        return await self._generate(
            request, CHAT_PATH, read_message_request, lambda run, _: MessageWriter(run)
        )

    async def respond(self, request: Request) -> Response:
        store = self._stores[caller_of(request)]
        write = partial(ResponseWriter, store=store, session=request.scope.get("session", ""))
        read = partial(read_response_request, store)
        return await self._generate(request, CHAT_PATH, read, write)

    async def stored(self, request: Request) -> Response:
        return json_response(self._stored(request))

    async def forget(self, request: Request) -> Response:
        response = self._stored(request)
        self._stores[caller_of(request)].delete(response)
        return json_response({"id": response["id"], "object": "response", "deleted": True})

    def _stored(self, request: Request) -> Json:
        if found := self._stores[caller_of(request)].get(f"resp_{request.path_params['id']}"):
            return found
        raise ApiError(404, "This server holds no such response for this key.", code="not_found")

    async def _generate(
        self,
        request: Request,
        path: str,
        read: Callable[[Any], AnyChat],
        new_writer: Callable[[Completion, AnyChat], BlockWriter | None],
    ) -> Response:
        """`read` translates the body into one for `path`, whose answer a writer may reword."""
        caller = caller_of(request)
        with ExitStack() as stack:
            async with self._admitted(request, read) as chat:
                group = stack.enter_context(self._group_for(caller))
                completion = Completion(
                    self._service, path, chat.body, caller, group, chat.field_names
                )
                stack.callback(completion.close)
                await while_connected(request.receive, completion.start())
                writer = new_writer(completion, chat)
                del chat
            if not completion.request.stream:
                work = (writer or completion).whole()
                return json_response(await while_connected(request.receive, work))
            chunks, on_end = self._paced(completion), stack.pop_all().close
            if writer:
                return EventStream(writer.events(chunks), on_end, writer.failure)
            return EventStream(chunks, on_end)

    @contextmanager
    def _group_for(self, caller: str | None) -> Iterator[bytes | None]:
        """A key's requests past what a step holds get one share, so no other key waits for all."""
        self._num_open[caller] += 1
        is_surplus = self._num_open[caller] > self._service.model_info.limits.max_sequences
        try:
            yield caller.encode() if caller and is_surplus and self._num_keys > 1 else None
        finally:
            self._num_open[caller] -= 1

    async def _paced(self, completion: Completion) -> AsyncGenerator[Json, None]:
        self._num_streams += 1
        try:
            async with aclosing(
                completion.chunks(lambda: pause_among(self._num_streams))
            ) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            self._num_streams -= 1

    @asynccontextmanager
    async def _admitted(
        self, request: Request, read: Callable[[Any], Any] = lambda body: body
    ) -> AsyncIterator[Any]:
        """Gives the body, as read. Within the block, it takes one of its caller's places."""
        caller = caller_of(request)
        async with self._uploads.body_of(request) as content:
            if self._num_admitted[caller] + self._service.num_queued() >= self._max_queue:
                if self._service.telemetry:
                    self._service.telemetry.count("failed", Code.OVERLOADED, None)
                raise overloaded("The queue is full")
            self._num_admitted[caller] += 1
            try:
                yield await self._uploads.parsed(lambda data: read(parse_document(data)), content)
            finally:
                self._num_admitted[caller] -= 1
