"""An engine of 0.1.0 that is still running after an upgrade starts the node server by this name."""

import kvpool.server.__main__  # noqa: F401
