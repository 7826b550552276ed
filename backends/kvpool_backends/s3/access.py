"""Finds the credentials, region and endpoint as AWS's own tools do, and makes obstore's client with them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpool.errors import StoreError
from kvpool.keys import FORMAT_VERSION
from kvpool_backends.s3.settings import S3Settings

if TYPE_CHECKING:
    from obstore.store import S3Store

ROOT = f"kvpool{FORMAT_VERSION}"
"""Every name starts with the user's prefix, and then this."""
REQUEST_TIMEOUTS = 10
"""In units of `timeout`. The adapter gives up far sooner, so this only frees the thread of a lost request."""
LEAST_REQUEST_SECONDS = 30.0
RETRIES = 4


class Access:
    """The way into one bucket. Any thread may call `client`; at worst, two of them each make one."""

    def __init__(self, settings: S3Settings, timeout: float) -> None:
        """It may ask a credential service, and raises `StoreError` if there are no credentials."""
        from botocore.session import Session

        # It would say where it found the credentials at each attempt to connect, all through an outage.
        if (botocore_log := logging.getLogger("botocore.credentials")).level == logging.NOTSET:
            botocore_log.setLevel(logging.WARNING)
        self._settings, self._timeout = settings, timeout
        with _reading_aws_settings():
            session = Session()
            named = settings.region or os.environ.get("AWS_REGION") or session.get_config_variable("region")
            self.region: str = named or "us-east-1"
            self._credentials = session.get_credentials()
            if self._credentials is None:
                raise StoreError(
                    "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                    "AWS_PROFILE, or give the machine a role"
                )
            endpoint = settings.endpoint or session.create_client("s3", self.region).meta.endpoint_url
            style = (session.get_config_variable("s3") or {}).get("addressing_style")
            bundle = session.get_config_variable("ca_bundle")
            self._trusted = {"root_certificate": Path(bundle).read_bytes()} if bundle else {}
        # Some providers take the bucket's name only in the host's. obstore wants it in the endpoint then.
        scheme, _, rest = endpoint.partition("://")
        self._is_virtual_host = style == "virtual"
        self._endpoint = f"{scheme}://{settings.bucket_name}.{rest}" if self._is_virtual_host else endpoint
        self._latest: tuple[object, S3Store] | None = None

    def client(self) -> "S3Store":
        """Returns a client whose credentials are valid now. botocore renews those that expire."""
        with _reading_aws_settings():
            credentials = self._credentials.get_frozen_credentials()
        if self._latest is None or self._latest[0] != credentials:
            self._latest = credentials, self._make_client(credentials)
        return self._latest[1]

    def _make_client(self, credentials: Any) -> "S3Store":
        from obstore.store import S3Store

        timeout = timedelta(seconds=self._timeout)
        config: Any = {
            "bucket": self._settings.bucket_name,
            "endpoint": self._endpoint,
            "aws_endpoint_url_s3": self._endpoint,  # Or else obstore lets the variable of that name win.
            "virtual_hosted_style_request": self._is_virtual_host,
            "region": self.region,
            "access_key_id": credentials.access_key,
            "secret_access_key": credentials.secret_key,
            "unsigned_payload": True,  # Every value has a checksum already.
        }
        options: Any = {
            "allow_http": True,
            "connect_timeout": timeout,
            "timeout": max(REQUEST_TIMEOUTS * timeout, timedelta(seconds=LEAST_REQUEST_SECONDS)),
        }
        pause = min(timeout / 100, timedelta(milliseconds=30))
        return S3Store(
            prefix=f"{self._settings.prefix}/{ROOT}".lstrip("/"),
            config=config | ({"session_token": credentials.token} if credentials.token else {}),
            client_options=options | self._trusted,
            retry_config={
                "max_retries": RETRIES,
                "retry_timeout": timeout / 4,
                "backoff": {"init_backoff": pause, "max_backoff": 8 * pause, "base": 3},
            },
        )


@contextmanager
def _reading_aws_settings() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        raise StoreError(f"AWS's credentials or settings cannot be used: {error}") from None
