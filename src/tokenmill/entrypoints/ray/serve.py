"""The Ray Serve application: a router that picks a replica, and replicas that run the API."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Scope

from tokenmill.entrypoints.http.admission import MAX_HELD_BYTES, Uploads, overloaded
from tokenmill.entrypoints.http.app import create_app
from tokenmill.entrypoints.http.failures import body_for, log_failure, path_of
from tokenmill.entrypoints.http.guard import Guard
from tokenmill.entrypoints.http.replies import framed, last_line
from tokenmill.entrypoints.http.sockets import require_key_beyond_loopback
from tokenmill.entrypoints.openai.errors import ApiError
from tokenmill.entrypoints.ray.affinity import session_of, session_of_response
from tokenmill.entrypoints.ray.placement import (
    cluster_nodes,
    load_replica,
    settings_to_send,
    share_out,
)
from tokenmill.errors import Code, RequestError, SetupError
from tokenmill.inputs.json_values import parse_document
from tokenmill.runtime.service import MAX_QUEUE
from tokenmill.runtime.settings import read_settings

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# What an engine runs at once. A request that would wait goes to another replica instead.
_REQUESTS_ON_CPUS = 64
_REQUESTS_ON_GPUS = 256
_ATTEMPTS = 3
_SCOPE_KEYS = ("type", "http_version", "method", "query_string", "headers")

log = logging.getLogger(__name__)


def build(args: Mapping[str, Any]) -> serve.Application:
    overrides = dict(args)
    # `serve run` gives every value as a string.
    count = str(overrides.pop("replicas", 1))
    if not count.isdecimal() or (replicas := int(count)) < 1:
        raise SetupError(f"replicas should be a whole number from 1, but is {count!r}.")
    settings = read_settings(**overrides)
    given = settings_to_send(settings)
    # `serve run` builds the application before it joins a cluster.
    share = share_out(
        cluster_nodes() if ray.is_initialized() else [_this_machine()], replicas, settings
    )
    if not ray.is_initialized():
        given["threads"] = share.num_cpus
    if share.num_fitting < replicas:
        log.warning("There is room for %d of %d replicas.", share.num_fitting, replicas)
    each = _REQUESTS_ON_GPUS if share.num_gpus else _REQUESTS_ON_CPUS
    engines = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": share.num_cpus, "num_gpus": share.num_gpus},
        max_ongoing_requests=each,
        max_queued_requests=MAX_QUEUE,
        logging_config={"enable_access_log": False},
        graceful_shutdown_timeout_s=settings.shutdown_seconds,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER,  # type: ignore[arg-type]
            request_router_kwargs={"num_fallback_replicas": max(2, replicas - 1)},
        ),
    )
    router = serve.deployment(
        Router,
        ray_actor_options={"num_cpus": 0},
        # More than it can ever hold, so that the replicas' queue is the only one.
        max_ongoing_requests=2 * (replicas * each + MAX_QUEUE),
        graceful_shutdown_timeout_s=settings.shutdown_seconds,
    )
    return router.bind(engines.bind(given, replicas), given)


def _this_machine() -> dict[str, float]:
    import torch

    from tokenmill.backends.machine import available_threads

    return {"CPU": available_threads(), "GPU": torch.cuda.device_count()}


class Replica:
    def __init__(self, given: dict[str, Any], replicas: int) -> None:
        self._service, settings = load_replica(given, replicas)
        self._service.waits_for_room = False
        self._app = create_app(self._service, settings)

    async def respond(self, scope: Scope, body: bytes) -> AsyncGenerator[list[Message], None]:
        """ASGI messages, as many at a time as are ready, since each trip through Ray costs."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        sent: asyncio.Queue[Message] = asyncio.Queue()
        task = asyncio.create_task(self._app(scope, received.get, sent.put))
        task.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while not (task.done() and sent.empty()):
                messages = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                if any(messages):
                    yield [message for message in messages if message]
            task.result()
        finally:
            task.cancel()

    def check_health(self) -> None:
        if fault := self._service.fault():
            raise RuntimeError(fault)


class Router:
    def __init__(self, replicas: DeploymentHandle[Any], given: dict[str, Any]) -> None:
        settings = read_settings(**given)
        # A config file's host is 0.0.0.0 by default. Only Serve's client can tell what it is.
        client: Any = _get_global_client()
        if (host := client.http_config.host) is not None:
            require_key_beyond_loopback(host, settings)
        # A body stays here until its answer begins, in case its replica is lost.
        self._guard, self._uploads = Guard(settings), Uploads(4 * MAX_HELD_BYTES)
        self._replicas = replicas.options(method_name="respond", stream=True)

    async def __call__(self, request: Request) -> Response:
        return await self._guard.answer(request, self._read)

    async def _read(self, request: Request) -> Response:
        if "caller" not in request.scope:  # Anyone may ask for the health, so no body is read.
            return await self._forward(request, b"", None)
        async with self._uploads.body_of(request) as body:
            session = request.headers.get("x-session-id")
            session = session and session_of({"prompt_cache_key": session})
            session = session or session_of_response(path_of(request.scope))
            session = session or await self._uploads.parsed(_session_in, body)
            return await self._forward(request, bytes(body), session)

    async def _forward(self, request: Request, body: bytes, session: str | None) -> Response:
        scope = {key: request.scope[key] for key in _SCOPE_KEYS}
        scope |= {"path": path_of(request.scope), "session": session or ""}
        replicas = self._replicas.options(session_id=session) if session else self._replicas
        # Until the client has a byte, another replica can take a lost one's place.
        for _ in range(_ATTEMPTS):
            messages = _messages_of(replicas.remote(scope, body))
            try:
                start = await anext(messages)
                headers = {name.decode(): value.decode() for name, value in start["headers"]}
                if headers.get("content-type", "").startswith("text/event-stream"):
                    events = _events(messages, scope | {"request_id": headers["x-request-id"]})
                    return StreamingResponse(events, start["status"], headers)
                content = b"".join([message["body"] async for message in messages])
                return Response(content, start["status"], headers)
            except BackPressureError:
                raise overloaded("The queue is full") from None
            except (RayActorError, DeploymentUnavailableError):
                continue
        raise _replica_lost()


def _session_in(body: bytearray) -> str | None:
    with suppress(RequestError, RecursionError):  # The replica will say what is wrong.
        return session_of(parse_document(body))
    return None


async def _messages_of(response: Any) -> AsyncGenerator[Message, None]:
    try:
        async for messages in response:
            for message in messages:
                yield message
    except (asyncio.CancelledError, GeneratorExit):
        response.cancel()
        raise


async def _events(
    messages: AsyncGenerator[Message, None], scope: Scope
) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(messages):
            async for message in messages:
                yield message["body"]
    except RayActorError:
        log_failure(scope, error := _replica_lost())
        yield framed(body_for(scope, error)) + last_line(scope)


def _replica_lost() -> ApiError:
    message = "The replica that had this request was lost. A retry can help."
    return ApiError(503, message, code=Code.ENGINE_ERROR.value)
