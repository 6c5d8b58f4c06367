"""The routes, as an ASGI application that uvicorn or Ray Serve can run."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tokenmill.entrypoints.openai.admission import Admission
from tokenmill.entrypoints.openai.completion import Completion
from tokenmill.entrypoints.openai.errors import ApiError, as_api_error
from tokenmill.entrypoints.openai.models import adapter_named, model_list, model_object
from tokenmill.entrypoints.openai.responses import (
    EventStream,
    error_response,
    json_response,
    while_connected,
)
from tokenmill.entrypoints.openai.tokens import detokenize, tokenize
from tokenmill.entrypoints.openai.translation import CHAT_PATH, TEXT_PATH
from tokenmill.errors import Code
from tokenmill.runtime.completions import Json
from tokenmill.runtime.service import MAX_QUEUE, Service
from tokenmill.runtime.settings import Settings
from tokenmill.runtime.stream_pacing import pause_among

_Handler = Callable[[Request], Awaitable[Response]]


def create_app(service: Service, settings: Settings, max_queue: int = MAX_QUEUE) -> FastAPI:
    routes = _Routes(service, max_queue)
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    app.add_route("/health", _guarded(routes.health, None), ["GET"])
    for method, path, handler in (
        ("POST", CHAT_PATH, partial(routes.complete, CHAT_PATH)),
        ("POST", TEXT_PATH, partial(routes.complete, TEXT_PATH)),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("POST", "/tokenize", partial(routes.convert, tokenize)),
        ("POST", "/detokenize", partial(routes.convert, detokenize)),
    ):
        app.add_route(path, _guarded(handler, settings), [method])
    return app


class _Routes:
    def __init__(self, service: Service, max_queue: int) -> None:
        self._service = service
        self._admission = Admission(service, max_queue)
        self._num_streams = 0

    async def health(self, request: Request) -> Response:
        if self._service.engine.fault():
            raise ApiError(503, "The engine has failed.", code=Code.ENGINE_ERROR.value)
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        return json_response(model_list(self._service))

    async def model(self, request: Request) -> Response:
        adapter = adapter_named(self._service, request.path_params["name"])
        return json_response(model_object(self._service, adapter))

    async def convert(self, work: Callable[[Service, object], Json], request: Request) -> Response:
        loop, service = asyncio.get_running_loop(), self._service
        async with self._admission.body_of(request) as body:
            reply = await loop.run_in_executor(service.validators, work, service, body)
        return json_response(reply)

    async def complete(self, path: str, request: Request) -> Response:
        with ExitStack() as stack:
            async with self._admission.body_of(request) as body:
                completion = Completion(self._service, path, body)
                del body
                stack.callback(completion.close)
                await while_connected(request.receive, completion.start())
            if completion.request.stream:
                return EventStream(self._paced(completion), stack.pop_all().close)
            return json_response(await while_connected(request.receive, completion.whole()))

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


def _guarded(handler: _Handler, settings: Settings | None) -> _Handler:
    """Lets no exception reach the web server, whose log would quote it. None needs no key."""

    async def endpoint(request: Request) -> Response:
        try:
            if settings:
                check_key(request, settings)
            return await handler(request)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as error:
            return error_response(as_api_error(error))

    return endpoint


def check_key(request: Request, settings: Settings) -> None:
    """Raises `ApiError`, unless no key is set."""
    if not settings.api_key or not settings.accepted_keys:
        return
    key = settings.accepted_keys[0].encode()
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if not (secrets.compare_digest(given.strip(), key) and given and scheme.lower() == b"bearer"):
        message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key")


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"{error.detail}. This server has POST {CHAT_PATH}, {TEXT_PATH}, /tokenize and "
        "/detokenize, and GET /v1/models and /health."
    )
    body = ApiError(error.status_code, message).body
    return json_response(body, error.status_code, error.headers)
