"""The entry point of an autostarted node server, which `launch.start` runs. People run `kvpool serve`."""

import os
import sys

from kvpool.server.launch import run_detached

# The server's parent exits, so whoever kills the engine's process tree no longer finds the server in it.
if os.fork():
    os._exit(0)
run_detached(int(sys.argv[1]))
