"""The process that `launch.start` runs. People run `kvpool serve`."""

import os
import sys

from kvpool.server.launch import detached

# The server's parent exits, so whoever kills the engine's process tree no longer finds the server in it.
if os.fork():
    os._exit(0)
detached(int(sys.argv[1]))
