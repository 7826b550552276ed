"""Runs operations on another machine's pool, through its admin API."""

import json

import httpx
import msgspec

from kvpool.admin.operations import Operation, PoolAccess, Report
from kvpool.admin.protocol import MAX_BODY_BYTES, PREFIX, STATUS_OF_ERROR
from kvpool.backend import hide_secrets
from kvpool.config import format_size
from kvpool.errors import ConfigError, KVPoolError, StoreError

_CONNECT_SECONDS = 10.0
_ANSWER_SECONDS = 3600.0
"""An erasure or a reload of a large pool takes minutes."""
_ERRORS = {status.value: kind for kind, status in STATUS_OF_ERROR.items()}


class RemotePool(PoolAccess):
    """The pool of the node server whose admin API is at one address."""

    def __init__(self, url: str, token: str) -> None:
        url = url.strip().rstrip("/").removesuffix(PREFIX.rstrip("/"))
        url = url if "://" in url else f"http://{url}"
        self._name = f"The admin API at {hide_secrets(url)}"
        try:
            self._http = httpx.Client(
                base_url=url + PREFIX,
                headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
                timeout=httpx.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
            )
        except (httpx.InvalidURL, ValueError):
            raise ConfigError("--server takes an address such as http://10.0.0.2:9411.") from None

    def run(self, operation: Operation) -> Report:
        if len(body := json.dumps(vars(operation), separators=(",", ":"))) > MAX_BODY_BYTES:
            raise ConfigError(f"{self._name} takes no request over {format_size(MAX_BODY_BYTES)}.")
        try:
            response = self._http.post(operation.path, content=body)
            answer = msgspec.json.decode(response.content, type=Report)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise StoreError(
                f"{self._name} did not answer: {str(error).rstrip('.') or 'no cause given'}."
            ) from None
        except (msgspec.DecodeError, UnicodeError):
            answer = {}
        if response.is_success and answer:
            return answer
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise ConfigError(f"{self._name} refused the token.")
        if not isinstance(message := answer.get("error"), str):
            raise StoreError(
                f"{self._name} answered with status {response.status_code}, and not as kvpool does."
            )
        raise _ERRORS.get(response.status_code, KVPoolError)(message)

    def close(self) -> None:
        self._http.close()
