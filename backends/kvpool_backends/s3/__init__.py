"""A bucket on S3, or on a server that speaks its protocol, as a kvpool store."""

from kvpool_backends.s3.backend import S3Backend

__all__ = ["S3Backend"]
