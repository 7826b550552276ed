"""The server's pool in this process, over a tier whose faults the test decides."""

import subprocess
import sys


def test_a_client_does_not_load_the_servers_index():
    script = "import sys, kvpool_local; assert 'kvpool_eviction._index' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
