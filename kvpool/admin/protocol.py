"""What the admin API and its client agree on."""

from http import HTTPStatus

from kvpool.errors import ConfigError, KVPoolError, StoreError, UnsupportedError
from kvpool.tools.prompts.model import NoRecordError

PREFIX = "/v1/"
MAX_BODY_BYTES = 2**24
"""That is room for a prompt of two million tokens."""

STATUS_OF_ERROR: dict[type[KVPoolError], HTTPStatus] = {
    ConfigError: HTTPStatus.BAD_REQUEST,
    NoRecordError: HTTPStatus.NOT_FOUND,
    UnsupportedError: HTTPStatus.NOT_IMPLEMENTED,
    StoreError: HTTPStatus.SERVICE_UNAVAILABLE,
    KVPoolError: HTTPStatus.CONFLICT,
}
"""An error has the status of the first of these that it is."""
