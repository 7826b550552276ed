"""A client and a node server of different releases, over a disk tier. It needs neither vLLM nor torch.

`test_upgrade.py` covers autostart and the Python API.
"""

import json
import subprocess
import sys

import psutil
import pytest

from kvpool.testing import make_keys
from tests.conftest import servers_in
from tests.support.node_server import KVPOOL, node_server
from tests.support.released_kvpool import installation, released_kvpool, released_python

pytestmark = pytest.mark.slow

TIER_FAULTS = {"store_errors", "checksum_rejections", "breaker_open"}

CLIENT = """
import json, sys
import kvpool
from kvpool.config import load_settings
from kvpool.store import Client, Role, open_store

config, action, *names = sys.argv[1:]
keys = [bytes.fromhex(name) for name in names]
store = open_store(Client(load_settings(config), Role.WORKER))
found = list(store.exists(keys))
if hasattr(store, "promote_ahead"):
    store.promote_ahead("request", keys)
lease = store.reserve(keys) if action == "save" else store.acquire(keys)
right = []
for index, key in enumerate(keys):
    if lease.offsets[index] >= 0:
        view = lease.view(index)
        payload = (key * len(view))[: len(view)]
        if action == "save":
            view.data[:] = payload
        right.append(view.tobytes() == payload)
(store.commit if action == "save" else store.release)(lease)
store.close()
print(json.dumps({"package": kvpool.__file__, "found": found, "right": right}))
"""


def output_of(*command):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("released_server", [True, False], ids=["released-server", "released-client"])
def test_a_client_saves_loads_inspects_and_stops_the_other_releases_server(tmp_path, released_server):
    if released_server:
        server_command, client_command, python = released_kvpool(), KVPOOL, (sys.executable, "-P")
    else:
        server_command, client_command = KVPOOL, released_kvpool()
        python = (*released_python(optimised=False), "-I")
    settings = {"local": {"tiers": ["disk"]}, "disk": {"path": tmp_path}, "timeout": 30, "lookup_timeout": 30}
    keys, unsaved = make_keys(4), make_keys(1)

    with node_server("4MiB", command=server_command, **settings) as server:

        def client(action, keys):
            result = json.loads(
                output_of(*python, "-c", CLIENT, server.config, action, *map(bytes.hex, keys))
            )
            assert result["package"].startswith(str(installation(optimised=False))) != released_server
            return result["found"], result["right"]

        def command(*arguments):
            return output_of(*client_command, *arguments, "-c", server.config)

        assert client("save", keys) == ([0] * 4, [True] * 4)
        assert client("load", keys + unsaved) == ([1] * 4 + [0], [True] * 4)

        status = json.loads(command("status", "--json"))
        assert (status["pid"], status["objects"], status["tiers"]["memory"]["hits"]) == (server.pid, 4, 4)
        assert TIER_FAULTS & status["tiers"]["disk"].keys() == (set() if released_server else TIER_FAULTS)
        assert "4 MiB of memory, over disk" in command("status")

        assert json.loads(command("stop", "--json"))["pid"] == server.pid
        assert server.process.wait(60) == 0
        server.start()
        assert client("load", keys) == ([2] * 4, [True] * 4), "the stop flushed memory to the disk"
        assert json.loads(command("status", "--json"))["bad_requests"] == 0


def test_a_released_engine_that_outlives_an_upgrade_starts_the_new_server(runtime_dir):
    """It has the release in memory, and the interpreter that it starts finds the checkout on disk."""
    code = f"""
import sys
sys.executable = {sys.executable!r}
from kvpool.config import Settings
from kvpool_local import launch
launch.start(Settings.of({{"local": {{"memory": "4MiB"}}}}))
"""
    output_of(*released_python(optimised=False), "-I", "-c", code)
    [server] = servers_in(runtime_dir)
    assert "kvpool_local" in psutil.Process(server).cmdline()
    assert json.loads(output_of(*KVPOOL, "status", "--json"))["pid"] == server
