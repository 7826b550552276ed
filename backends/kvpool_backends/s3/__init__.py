"""S3 as a kvpool store."""

from kvpool.backend import Backend


class S3Backend(Backend):
    """Not built yet, and so cannot be opened."""

    name = "s3"
