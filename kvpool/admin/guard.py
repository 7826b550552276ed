"""Refuses a request that lacks the token, is too large or has fields that no route would read."""

import secrets
from collections.abc import Callable
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvpool.admin.protocol import MAX_BODY_BYTES
from kvpool.config import format_size

_NO_TOKEN = "The admin token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
_TOO_LARGE = f"The body is over the limit of {format_size(MAX_BODY_BYTES)}."
_HAS_QUERY = "No route takes a query string. Send its fields as a JSON body, with POST."
_GET_HAS_BODY = "A GET takes no body. Send its fields with POST."


def refusal(status: int, message: str) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else {}
    # A message may quote a name that is not valid Unicode.
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status, headers)


class RequestGuard:
    """ASGI middleware. FastAPI's own dependencies run only after it has read the whole body."""

    def __init__(self, app: ASGIApp, token: Callable[[], str]) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, _TOO_LARGE)
            return message

        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            token.strip().encode(), self._token().encode()
        ):
            return await refusal(HTTPStatus.UNAUTHORIZED, _NO_TOKEN)(scope, receive, send)
        if (length := int(headers.get("content-length", 0))) > MAX_BODY_BYTES:
            return await refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, _TOO_LARGE)(scope, receive, send)
        if scope["query_string"]:  # If it were ignored, `/v1/clear?dry_run=true` would erase.
            return await refusal(HTTPStatus.BAD_REQUEST, _HAS_QUERY)(scope, receive, send)
        if scope["method"] == "GET" and (length or "transfer-encoding" in headers):
            return await refusal(HTTPStatus.BAD_REQUEST, _GET_HAS_BODY)(scope, receive, send)
        # Every body is JSON, also when it is labelled as a form, as by `curl -d`.
        others = [header for header in scope["headers"] if header[0] != b"content-type"]
        scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self._app(scope, receive_within_limit, send)
