"""The one port of `tokenmill serve`: Cog's routes, guarded and passed on, and all the others.

It runs in the worker, beside the engine, so that OpenAI's streams take no further hop.
"""

import asyncio
import json
import logging
import os
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.entrypoints.cog import webhooks
from tokenmill.entrypoints.cog.lifeline import PREDICTIONS_FOLDER, Lifeline
from tokenmill.entrypoints.cog.schema import read_signature
from tokenmill.entrypoints.cog.tickets import CONTEXT_KEY, Ticket, Tickets
from tokenmill.entrypoints.cog.upstream import CogReply, ask_cog
from tokenmill.entrypoints.http.admission import Uploads, overloaded
from tokenmill.entrypoints.http.guard import Guard, caller_of
from tokenmill.entrypoints.http.replies import error_response, json_response, while_connected
from tokenmill.entrypoints.openai.errors import ApiError, bad_field
from tokenmill.errors import Code, RequestError
from tokenmill.inputs.json_values import parse_document
from tokenmill.runtime.settings import Settings

_WHOLE_BODY_BYTES = 2**16
_SHORT_TEXT = 1024
_START_SECONDS = 60.0
"""Cog has ended a prediction by itself if it has not started it by then."""
_LOOKUP_SECONDS = 2.0
_HELD_FOR_EACH_FREE = 7
"""One of several keys may hold so many of Cog's slots for each that it leaves to the others."""
_ONLY_IF_RUNNING = {"input": {"prompt": 0}}
"""Cog answers a PUT from the running prediction. If that has just ended, it refuses this body."""

log = logging.getLogger(__name__)


class _Body(BaseModel):
    """Other fields never reach Cog. So no caller can set its `context`, or a URL for uploads."""

    id: str | None = Field(None, max_length=255)
    input: Any = None
    webhook: str | None = Field(None, max_length=8192)
    webhook_events_filter: list[Literal["start", "output", "logs", "completed"]] = Field(
        ["start", "output", "logs", "completed"], max_length=16
    )


class Front:
    """An ASGI application."""

    def __init__(self, settings: Settings, lifeline: Lifeline, tickets: Tickets) -> None:
        self.uploads = Uploads()
        self._settings, self._lifeline, self._tickets = settings, lifeline, tickets
        self._ask = partial(ask_cog, lifeline.links.cog)
        self._input_names = read_signature().inputs.keys()
        self._num_slots = int(os.environ["COG_MAX_CONCURRENCY"])
        self._lookups = ThreadPoolExecutor(8, "tokenmill-lookup")
        self._guard = Guard(settings, _as_cog_would)
        self._app = self._guard.application(
            [
                ("GET", "/", self._pass_on),
                ("GET", "/openapi.json", self._pass_on),
                ("GET", "/health-check", self._health_check),
                ("POST", "/predictions", self._predict),
                ("PUT", "/predictions/{id:path}", self._predict),
                ("POST", "/predictions/{id:path}/cancel", self._cancel),
                ("POST", "/shutdown", self._shut_down),
            ]
        )
        self.add_routes(error_response(ApiError(503, "The model is loading. Retry in a moment.")))

    def add_routes(self, others: ASGIApp) -> None:
        """`others` gets every path that is not Cog's, and has a guard of its own."""
        self._app.router.default = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _pass_on(self, request: Request) -> Response:
        return await self._ask("GET", request.scope["path"])

    async def _health_check(self, request: Request) -> Response:
        """Anyone may ask, but the log of set-up names the operator's files and Cog's address."""
        reply = await self._ask("GET", "/health-check")
        reply.replace(self._lifeline.links.cog, "a private address")
        health = json.loads(await reply.read())
        try:
            self._guard.identify(request)
        except ApiError:
            health.get("setup", {}).pop("logs", None)
        return json_response(health)

    async def _shut_down(self, request: Request) -> Response:
        log.info("%s asked for /shutdown.", request.client.host if request.client else "A caller")
        self._lifeline.ask_to_stop()
        return json_response({})

    async def _cancel(self, request: Request) -> Response:
        if ticket := await self._started(caller_of(request), request.path_params["id"]):
            return await self._ask("POST", f"/predictions/{ticket.cog_id}/cancel")
        return json_response({}, 404)

    async def _predict(self, request: Request) -> Response:
        caller = caller_of(request)
        async with self.uploads.body_of(request) as content:
            body = _read(
                await self.uploads.parsed(parse_document, content) if content else {}, request
            )
            await self._check_webhook(body.webhook)
            prediction_id = f"pred_{secrets.token_hex(16)}" if body.id is None else body.id
            while running := await self._started(caller, prediction_id):
                if reply := await self._join(running, request):
                    return reply
            self._leave_slots_for_others(caller)
            for_cog, held_back = self._split(body.input, len(content) <= _WHOLE_BODY_BYTES)
            ticket = Ticket(caller, prediction_id, held_back)
            self._tickets.issue(ticket)
        sent = {"id": ticket.cog_id, "input": for_cog, "context": {CONTEXT_KEY: ticket.cog_id}}
        if body.webhook:
            sent["webhook"] = webhooks.by_relay(self._lifeline.links.relay, body.webhook, ticket)
            sent["webhook_events_filter"] = body.webhook_events_filter
        del body
        return await self._start(ticket, sent, request)

    async def _start(self, ticket: Ticket, sent: dict[str, Any], request: Request) -> CogReply:
        loop, seconds = asyncio.get_running_loop(), 0.0
        try:
            asking = self._ask("POST", "/predictions", sent, request.headers)
            reply = await while_connected(request.receive, asking)
            seconds = _START_SECONDS if reply.status_code < 300 else 0.0
        except ClientDisconnect:
            seconds = 2.0  # If Cog has the request at all, it is about to cancel it.
            raise
        finally:
            loop.call_later(seconds, self._tickets.withdraw, ticket.cog_id)
            # Cog makes a folder for each prediction, and never removes it.
            loop.call_later(_START_SECONDS, self._tidy, ticket)
        reply.replace(ticket.cog_id, ticket.id)
        return reply

    async def _join(self, ticket: Ticket, request: Request) -> CogReply | None:
        """Answers from the running prediction, or gives None if that has ended meanwhile."""
        if request.method == "POST":
            message = "id is that of a prediction of yours that still runs. Choose another."
            raise ApiError(409, message, code=Code.INVALID_ARGUMENT.value)
        path = f"/predictions/{ticket.cog_id}"
        reply = await self._ask("PUT", path, _ONLY_IF_RUNNING, request.headers)
        if reply.status_code == 422:
            await reply.read()
            await asyncio.sleep(0.01)
            return None
        reply.replace(ticket.cog_id, ticket.id)
        return reply

    async def _started(self, caller: str | None, prediction_id: str) -> Ticket | None:
        """Waits for a prediction that is on its way to the worker, since Cog may not know it."""
        while ticket := self._tickets.find(caller, prediction_id):
            if not self._tickets.is_waiting(ticket):
                break
            await asyncio.sleep(0.01)
        return ticket

    def _leave_slots_for_others(self, caller: str | None) -> None:
        callers = self._tickets.callers()
        is_greedy = callers.count(caller) > _HELD_FOR_EACH_FREE * (self._num_slots - len(callers))
        if is_greedy and len(self._settings.accepted_keys) > 1:
            raise overloaded("The free slots are kept for other keys")

    def _tidy(self, ticket: Ticket) -> None:
        if self._tickets.find(ticket.caller, ticket.id) is ticket:
            asyncio.get_running_loop().call_later(_START_SECONDS, self._tidy, ticket)
        else:
            shutil.rmtree(PREDICTIONS_FOLDER / ticket.cog_id, ignore_errors=True)

    def _split(
        self, inputs: dict[str, object], is_small: bool
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Gives the inputs for Cog, and those that go on the ticket as they were sent."""
        for_cog, held_back = {}, {}
        for name, value in inputs.items():
            is_long = isinstance(value, str) and len(value) > _SHORT_TEXT
            is_plain = name in self._input_names and not (is_long or isinstance(value, list | dict))
            if is_plain or (is_small and name in self._input_names):
                for_cog[name] = value
            if not is_plain:
                held_back[name] = value
        return for_cog, held_back

    async def _check_webhook(self, url: str | None) -> None:
        """Tells the caller at once. The relay checks again, so a slow lookup can be left behind."""
        if url:
            loop = asyncio.get_running_loop()
            with suppress(TimeoutError):
                lookup = loop.run_in_executor(self._lookups, webhooks.check, url, self._settings)
                await asyncio.wait_for(lookup, _LOOKUP_SECONDS)


def _read(parsed: object, request: Request) -> _Body:
    invalid = partial(ApiError, 422, code=Code.INVALID_ARGUMENT.value)
    if not isinstance(parsed, dict):
        raise bad_field(None, 'The body should be an object, such as {"input": {"prompt": "Hi"}}.')
    fields = {name: parsed[name] for name in _Body.model_fields if name in parsed}
    if "id" in request.path_params:
        if fields.get("id") not in (None, request.path_params["id"]):
            raise invalid("id must match the id in the URL.")
        fields["id"] = request.path_params["id"]
    try:
        body = _Body(**fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid(f"{first['loc'][0]} has a bad value. {first['msg']}.") from None
    body.input = {} if body.input is None else body.input
    if not isinstance(body.input, dict):
        raise invalid("input should be an object.")
    return body


def _as_cog_would(error: ApiError) -> Response:
    message, code = error.body["error"]["message"], error.body["error"]["code"]
    if known := next((each for each in Code if each == code), None):
        message = str(RequestError(known, message))
    status = 409 if error.status == 429 else error.status
    return json_response({"status": "failed", "error": message}, status, error.headers)
