"""The admin API: a route for each operation."""

import inspect
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import MISSING, dataclass, fields
from http import HTTPStatus
from importlib import metadata
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import Response

from kvpool.admin.guard import RequestGuard, refusal
from kvpool.admin.operations import OPERATIONS, ClearData, ListPins, Operation, OwnPool, Report, ShowStatus
from kvpool.admin.protocol import PREFIX, STATUS_OF_ERROR
from kvpool.config import Settings
from kvpool.errors import KVPoolError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdminState:
    """What a reload of the node server may change."""

    settings: Settings
    token: str


@dataclass
class AdminError:
    """The body of every answer that is not a success."""

    error: str


def make_app(state: Callable[[], AdminState]) -> FastAPI:
    app = FastAPI(
        title="kvpool admin API",
        description="Each answer is what the command of that name prints with `--json`.",
        version=metadata.version("kvpool"),
        docs_url=None,  # Those pages would load scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,  # To `curl --fail`, a redirect looks like an erasure that is done.
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # For the description. The guard checks it.
        responses={status: {"model": AdminError} for status in ("4XX", "5XX")},
    )
    app.add_middleware(RequestGuard, token=lambda: state().token)
    for kind in OPERATIONS:
        _add_routes(app, kind, state)

    @app.exception_handler(KVPoolError)
    def failed(_: Request, error: KVPoolError) -> Response:
        return refusal(
            next(code for kind, code in STATUS_OF_ERROR.items() if isinstance(error, kind)), str(error)
        )

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> Response:
        is_lost = error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
        return refusal(error.status_code, error.detail + ". /openapi.json lists the routes." * is_lost)

    @app.exception_handler(RequestValidationError)
    def malformed(_: Request, error: RequestValidationError) -> Response:
        """Names the fields, and does not repeat their values as FastAPI would."""
        causes = (f"{'.'.join(map(str, each['loc']))[:80]}: {each['msg']}" for each in error.errors()[:5])
        return refusal(HTTPStatus.BAD_REQUEST, f"{'; '.join(causes)}.")

    return app


def _add_routes(app: FastAPI, kind: type[Operation], state: Callable[[], AdminState]) -> None:
    def run(operation: Operation) -> Report:
        with closing(OwnPool(state().settings)) as pool:
            return pool.run(operation)

    def post(request: Request, operation: Operation | None) -> Report:
        report = run(operation or kind())
        if isinstance(operation, ClearData) and not operation.dry_run:
            named = {name: report[name] for name in ("namespace", "tenant", "all") if name in report}
            log.info("The admin API has erased %s for %s.", named, request.client and request.client.host)
        return report

    needs_body = any(each.default is MISSING for each in fields(kind))
    body: Any = Annotated[kind, Body()]
    post.__annotations__["operation"] = body
    post.__defaults__ = None if needs_body else (None,)
    described: dict[str, Any] = {"summary": kind.path, "description": inspect.getdoc(kind)}
    app.post(PREFIX + kind.path, operation_id=kind.__name__, **described)(post)
    if kind in (ShowStatus, ListPins):
        app.get(PREFIX + kind.path, operation_id=f"Get{kind.__name__}", **described)(lambda: run(kind()))
