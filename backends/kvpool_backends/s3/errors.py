"""Turns obstore's errors, which carry the server's answer only as text, into kvpool's."""

import html
import re

from kvpool.errors import StoreBusyError, StoreError

_FULL = re.compile(r"(?i)quota|StorageFull")
_WRONG_KEY = re.compile(
    r"InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|No such key: |Invalid signature"
)
_WRONG_REGION = re.compile(r"AuthorizationHeaderMalformed|PermanentRedirect|redirect without LOCATION")


class NoSuchObjectError(StoreError):
    """The bucket is there, and the object is not."""


class WrongSizeError(StoreError):
    """An object is not as long as its name says."""


class WriteRefusedError(StoreError):
    """The server works, and takes no objects from this client."""


def explain(error: Exception, bucket: str, region: str, is_write: bool) -> StoreError:
    """Returns the error to raise. Its message ends a sentence, and has no part of a signed request."""
    text = str(error).partition("\n\nDebug source")[0]
    status = int(match[1]) if (match := re.search(r"status code: (\d{3})", text)) else 0
    code, message = _field("Code", text), _field("Message", text)
    answer = " ".join(filter(None, [str(status), code, message and f"({message})"]))
    if code == "NoSuchBucket":
        return StoreError(f"the bucket {bucket} does not exist; create it, or correct s3.bucket")
    if isinstance(error, FileNotFoundError) or "(code: NoSuchKey)" in text:
        return NoSuchObjectError("the server answers 404, and may be no S3 server; check s3.endpoint")
    if status == 416:
        return WrongSizeError(answer)
    if status in (429, 503):
        return StoreBusyError(f"the server throttles requests: {answer}")
    if status == 507 or _FULL.search(code + message):
        return WriteRefusedError(f"the bucket {bucket} is full: {answer}. Lower s3.capacity")
    if _WRONG_REGION.search(text):
        right = _field("Region", text)
        remedy = f"set s3.region to {right}" if right not in ("", region) else "correct s3.region"
        return StoreError(f"the bucket {bucket} is not in the region {region}; {remedy}")
    if _WRONG_KEY.search(text):
        return StoreError(f"the server rejects the credentials: {answer}")
    if status in (401, 403):
        kind, verb = (WriteRefusedError, "write to") if is_write else (StoreError, "use")
        return kind(f"the credentials may not {verb} the bucket {bucket}: {answer}")
    if status >= 500:
        return StoreBusyError(f"the server answers {answer}")
    if status:
        return StoreError(f"the server answers {answer}")
    # The cause of a failed connection is only in the debug text.
    causes = re.findall(
        r'message: "([^"]+)"|(TimedOut|InvalidCertificate|InvalidMessage|dns error)', str(error)
    )
    return StoreError(
        f"the request failed: {''.join(causes[-1]) if causes else text.rpartition(' - ')[2][:300]}"
    )


def _field(name: str, text: str) -> str:
    match = re.search(f"<{name}>([^<]*)<", text)
    return "".join(filter(str.isprintable, html.unescape(match[1])))[:200] if match else ""
