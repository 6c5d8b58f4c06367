"""The one guard of every route. It checks the key, a page's origin and the Host header."""

import re
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from hashlib import sha256
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from tokenmill.entrypoints.http.failures import (
    ID_HEADERS,
    body_for,
    log_failure,
    path_of,
    request_id_for,
)
from tokenmill.entrypoints.http.replies import json_response
from tokenmill.entrypoints.http.sockets import WEBHOOK_HEADER
from tokenmill.entrypoints.openai.errors import ApiError, as_api_error
from tokenmill.runtime.settings import Settings

Handler = Callable[[Request], Awaitable[Response]]

_HEALTH_PATHS = ("/health", "/health-check")
# No stranger's DNS answers for these, so they cannot be rebound to loopback.
_LOCAL_HOST = re.compile(r"(|([\w.-]+\.)?localhost\.?|[\d.]+|\[[\da-f:.]+\])(:\d*)?")


class Guard:
    """`show` words an error for routes that are neither OpenAI's nor Anthropic's."""

    def __init__(
        self, settings: Settings, show: Callable[[ApiError], Response] | None = None
    ) -> None:
        # Digests have one length, so that the time of a comparison tells nothing.
        self._digests = [sha256(key.encode()).digest() for key in settings.accepted_keys]
        self._is_open = bool(settings.api_key) and not self._digests
        self._origins = settings.cors_origins
        self._show = show

    def application(self, routes: Iterable[tuple[str, str, Handler]]) -> Starlette:
        """Each route is a method, a path and a handler, which finds its caller by `caller_of`."""
        table = [
            Route(path, partial(self.answer, handler=handler), methods=[method])
            for method, path, handler in routes
        ]

        async def no_such_route(request: Request, error: Exception) -> Response:
            assert isinstance(error, HTTPException)
            paths = ", ".join(dict.fromkeys(route.path_format for route in table))
            message = f"{error.detail}. The routes include {paths}."
            refusal = ApiError(
                error.status_code, message, code=HTTPStatus(error.status_code).name.lower()
            )
            refusal.headers = dict(error.headers or {})

            async def refuse(_: Request) -> Response:
                raise refusal

            return await self.answer(request, refuse)

        app = Starlette(routes=table, exception_handlers={HTTPException: no_such_route})
        app.router.redirect_slashes = False  # That redirect would come before the guard.
        return app

    async def answer(self, request: Request, handler: Handler) -> Response:
        """Lets no exception reach the web server, whose log would quote it."""
        origin, scope = request.headers.get("origin"), request.scope
        scope["request_id"] = request_id_for(request)
        is_probe = path_of(scope) in _HEALTH_PATHS
        try:
            if request.method == "OPTIONS" and origin:
                response = self._preflight(request)
            else:
                if not is_probe:
                    scope["caller"] = self.identify(request)
                response = await handler(request)
        except ClientDisconnect:
            response = Response(status_code=499)
        except Exception as error:
            response = self._refusal(scope, refusal := as_api_error(error))
            if not is_probe:
                log_failure(scope, refusal)
        for name in ID_HEADERS:  # Behind Ray's router, the replica has set and logged its own.
            response.headers.setdefault(name, scope["request_id"])
        if origin and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers["Vary"] = "Origin"
        return response

    def identify(self, request: Request) -> str | None:
        """Names the caller, or gives None for one who may be a stranger. Raises `ApiError`."""
        self._check_origin(request)
        if WEBHOOK_HEADER in request.headers:
            raise ApiError(403, "A webhook may not call this server.", code="forbidden_webhook")
        if self._digests:
            return self._check_key(request)
        if self._is_open:
            return None
        # A page whose own name now leads to loopback sends no Origin with a GET.
        host = request.headers.get("host", "").lower()
        if not _LOCAL_HOST.fullmatch(host) and host.split(":")[0] != socket.gethostname().lower():
            message = (
                "Without a key, this server answers only to a loopback name. "
                "Behind a proxy, set TOKENMILL_API_KEY to a key, or to none."
            )
            raise ApiError(403, message, code="forbidden_host")
        return "loopback"

    def _refusal(self, scope: Scope, error: ApiError) -> Response:
        if self._show:
            return self._show(error)
        return json_response(body_for(scope, error), error.status, error.headers)

    def _check_key(self, request: Request) -> str:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        sent = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        for key in sent:
            digest = sha256(key.encode("latin-1").strip()).digest()
            if sum(secrets.compare_digest(digest, known) for known in self._digests):
                return digest.hex()
        message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
        raise ApiError(401, message, code="invalid_api_key")

    def _allows(self, origin: str) -> bool:
        return "*" in self._origins or origin.lower() in self._origins

    def _check_origin(self, request: Request) -> None:
        if not all(map(self._allows, request.headers.getlist("origin"))):
            message = "Pages of this origin may not call the server. See TOKENMILL_CORS_ORIGINS."
            raise ApiError(403, message, code="forbidden_origin")

    def _preflight(self, request: Request) -> Response:
        """A browser sends no key with this."""
        self._check_origin(request)
        wanted = request.headers.get("access-control-request-headers", "*")
        allowed = {
            "Methods": "GET, POST, PUT, DELETE",
            "Headers": wanted,
            "Private-Network": "true",
        }
        headers = {f"Access-Control-Allow-{name}": value for name, value in allowed.items()}
        return Response(status_code=204, headers=headers | {"Access-Control-Max-Age": "600"})


def caller_of(request: Request) -> str | None:
    caller: str | None = request.scope["caller"]
    return caller
