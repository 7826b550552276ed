"""The `s3` section."""

import re
from typing import Annotated

from pydantic import Field, field_validator

from kvpool.config import SettingsSection, Size

DEFAULT_CAPACITY = 100 * 2**30

_BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_PREFIX_PART = re.compile(r"(?!\.\.?\Z)[\w.=+@-]+", re.ASCII)
_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?(/[\w./-]*)?", re.ASCII | re.I
)
_LONGEST_PREFIX = 512


class S3Settings(SettingsSection):
    """The settings of the s3 store. Its messages quote no value, since a URL may hold a password."""

    bucket: str = Field(
        "", description="A bucket that exists: `NAME`, or `s3://NAME/PREFIX` for a part of it. Required."
    )
    endpoint: str = Field(
        "", description="The server's URL. Unset: the one that AWS's own tools would use, usually Amazon's."
    )
    region: str = Field(
        "", description="The bucket's region. Unset: that of `AWS_REGION` or the profile, else `us-east-1`."
    )
    capacity: Annotated[Size, Field(ge=2**20)] | None = Field(
        None,
        description="The most that all clients together keep in the bucket. Unset: the capacity that the "
        "pool last had, or 100 GiB for a new one.",
    )

    @property
    def bucket_name(self) -> str:
        return self.bucket.partition("/")[0]

    @property
    def prefix(self) -> str:
        return self.bucket.partition("/")[2]

    @field_validator("bucket")
    @classmethod
    def _name_and_prefix(cls, given: str) -> str:
        path = re.sub(r"(?i)\A(s3a?://|arn:aws[\w-]*:s3:::)", "", given.strip())
        name, *parts = [part for part in path.split("/") if part] or [""]
        if given and not _BUCKET.fullmatch(name):
            raise ValueError("write it as NAME or s3://NAME/PREFIX. A server's URL goes in s3.endpoint")
        if not all(map(_PREFIX_PART.fullmatch, parts)) or len(path) > _LONGEST_PREFIX:
            raise ValueError(
                f"its prefix may have up to {_LONGEST_PREFIX} letters, digits, slashes and characters of "
                "._-=+@, and no part that is . or .."
            )
        return "/".join([name, *parts])

    @field_validator("endpoint")
    @classmethod
    def _server_url(cls, given: str) -> str:
        url = given.strip().rstrip("/")
        if "@" in url:
            raise ValueError("it takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if url.lower().startswith("s3://"):
            raise ValueError("an s3:// address goes in s3.bucket")
        if url and not ((match := _ENDPOINT.fullmatch(url)) and int(match["port"] or 0) < 2**16):
            raise ValueError("write it as https://HOST[:PORT], or with http:// for a server without TLS")
        return re.sub(r"\A\w+", lambda scheme: scheme[0].lower(), url)

    @field_validator("region")
    @classmethod
    def _region_name(cls, given: str) -> str:
        if not re.fullmatch(r"[\w.-]*", region := given.strip(), re.ASCII):
            raise ValueError("write it as its code, such as eu-west-1")
        return region
