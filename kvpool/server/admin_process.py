"""Runs the admin API in a child of the node server. Everything here runs on the event loop.

The child is one more client of the server, so no HTTP request can hold up a lookup. It inherits the listening
socket, reads the token and the settings as lines of JSON, and ends when its input does.
"""

import asyncio
import json
import os
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec

from kvpool.config import Settings
from kvpool.errors import ConfigError
from kvpool.server.admin_settings import AdminSettings
from kvpool.utils.log import RateLimitedLogger
from kvpool.utils.threads import Backoff

log = RateLimitedLogger(__name__)

_STABLE_SECONDS = 60.0


@dataclass(frozen=True)
class AdminPlan:
    """Settings that have passed every check, with the socket on which to serve them."""

    settings: Settings
    listener: socket.socket
    token: str
    certificate: bytes
    """A renewed one has the old path, and needs a new child."""

    @property
    def admin(self) -> AdminSettings:
        admin: AdminSettings = self.settings.section("local").admin
        return admin

    def line(self) -> bytes:
        source = self.settings.source.with_inline(
            {"local": {"socket": self.settings.section("local").socket}}
        )
        return json.dumps({"token": self.token, "source": asdict(source)}, default=str).encode() + b"\n"


class AdminProcess:
    """Keeps one child running for as long as the settings want the API."""

    def __init__(self) -> None:
        self._plan: AdminPlan | None = None
        self._child: asyncio.subprocess.Process | None = None
        self._supervising: asyncio.Task[None] | None = None

    def prepare(self, settings: Settings) -> AdminPlan | None:
        """Returns what `apply` needs, and changes nothing. Raises `ConfigError` for bad settings."""
        admin: AdminSettings = settings.section("local").admin
        if not admin.port:
            return None
        if not (find_spec("fastapi") and find_spec("uvicorn")):
            raise ConfigError("local.admin needs an HTTP library: pip install 'kvpool[admin]'.")
        token, certificate = admin.read_token(), _checked_certificate(admin)
        if self._plan and self._plan.admin.port == admin.port:
            if self._plan.admin.host != admin.host:
                raise ConfigError("local.admin.host can change only with the port, or at a restart.")
            return replace(self._plan, settings=settings, token=token, certificate=certificate)
        return AdminPlan(settings, _listen(admin), token, certificate)

    def discard(self, plan: AdminPlan | None) -> None:
        """Frees the port of a plan that will not be applied."""
        if plan and not (self._plan and plan.listener is self._plan.listener):
            plan.listener.close()

    def changes_secrets(self, plan: AdminPlan | None) -> bool:
        """Whether a file has a new token or certificate."""
        old = self._plan
        return bool(old and plan and (old.token, old.certificate) != (plan.token, plan.certificate))

    def apply(self, plan: AdminPlan | None) -> None:
        """Follows a plan, or with None ends the API. A child that goes first answers what it has begun."""
        old, self._plan = self._plan, plan
        if old and plan and (old.listener, old.certificate) == (plan.listener, plan.certificate):
            if self._child and self._child.stdin:
                self._child.stdin.write(plan.line())
            return
        if self._supervising:
            self._supervising.cancel()
        if old and not (plan and plan.listener is old.listener):
            old.listener.close()
        self._child, self._supervising = None, asyncio.create_task(self._supervise()) if plan else None

    async def _supervise(self) -> None:
        backoff = Backoff(0.5, _STABLE_SECONDS)
        while plan := self._plan:
            scheme = "https" if plan.certificate else "http"
            log.info("The admin API is at %s://%s:%d.", scheme, plan.admin.host, plan.admin.port)
            started, listener = time.monotonic(), plan.listener.fileno()
            with suppress(OSError):
                child = self._child = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "kvpool.admin", str(listener)),
                    stdin=subprocess.PIPE,
                    pass_fds=[listener],
                    start_new_session=True,  # Ctrl-C and a hang-up are for the server.
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                )
                assert child.stdin is not None
                try:
                    child.stdin.write((self._plan or plan).line())
                    await child.wait()
                finally:
                    child.stdin.close()
            log.fault("The admin API's process has ended, and will be started again.")
            if time.monotonic() - started > _STABLE_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.next_pause())


def _listen(admin: AdminSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in admin.host else socket.AF_INET
    try:
        return socket.create_server((admin.host, admin.port), family=family)
    except (OSError, TypeError, UnicodeError) as error:
        raise ConfigError(
            f"local.admin: cannot listen on {admin.host!r} port {admin.port}: {error}."
        ) from None


def _checked_certificate(admin: AdminSettings) -> bytes:
    if admin.cert_file is None:
        return b""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(admin.cert_file, admin.key_file, password="")
        return admin.cert_file.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"local.admin.cert_file and key_file must be a PEM certificate and its unencrypted key: {error}."
        ) from None
