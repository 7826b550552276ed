"""The processes of a soak, and the faults that they suffer.

    engine "direct" ---------------------------------+
    engine "tiered" --- node server "mortal" --------+--- Mooncake: a master and a storage node
    engine "mortal" --- node server "lasting" -------+

Whatever is not mortal is only ever frozen, so it runs from start to end and a leak in it adds up.
The direct engine schedules asynchronously, and the tiered one moves its KV layer by layer.
"""

import json
import signal
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.soak.usage import family
from tests.support.harness import Server, connector
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode

TIMEOUT = 2
"""The deadline of a call to a store. Each fault lasts longer."""


def serve(settings, *more, wait=True):
    """An engine whose own cache holds 3,000 tokens, so that most of its hits are the pool's."""
    flags = [
        "--enable-prompt-tokens-details",
        "--num-gpu-blocks-override",
        192,
        "--disable-uvicorn-access-log",
    ]
    flags += [*more, "--kv-transfer-config", json.dumps(connector(**settings))]
    env = {"TORCHCPU_ASYNC_SCHED": 1} if "--async-scheduling" in more else {}
    return Server("llama", *flags, env=env, wait=wait)


@contextmanager
def frozen(pid):
    processes = family(pid)

    def send(number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


class Cluster(ExitStack):
    def start(self):
        # Every store is smaller than what the load saves in a minute, so each of them evicts.
        self.master = self.enter_context(Master("--client_ttl=2", "--default_kv_lease_ttl=2000"))
        self.storage = self.enter_context(StorageNode(self.master, "32MB"))
        common = {"mooncake": self.master.section, "timeout": TIMEOUT, "staging_memory": "16MiB"}
        self.nodes = {
            name: self.enter_context(node_server("8MiB", local={"tiers": ["mooncake"]}, **common))
            for name in ("mortal", "lasting")
        }
        engine = {"lookup_timeout": 1, "byte_format": "canonical"}
        self._settings = {
            "direct": {"backend": "mooncake"} | common | engine,
            "tiered": self.nodes["mortal"].settings | engine | {"layerwise": True, "hold_timeout": TIMEOUT},
            "mortal": self.nodes["lasting"].settings | engine,
        }
        self.engines, self._last_words = {}, ""
        self.callback(lambda: [engine.kill() for engine in self.engines.values()])
        for name, settings in self._settings.items():
            more = ["--async-scheduling"] if name == "direct" else []
            self.engines[name] = serve(settings, *more, wait=False)
        for engine in self.engines.values():
            engine.ready()

    def lasting(self):
        """The ids of the processes that are never killed, by name."""
        engines = {f"engine {name}": self.engines[name].pid for name in ("direct", "tiered")}
        return engines | {"node server": self.nodes["lasting"].pid}

    def faults(self, load, chance):
        """By name, functions that each break something for a while and then mend it."""

        def outage():
            time.sleep(TIMEOUT * chance.uniform(1.1, 1.5))

        def freeze(*pids):
            with frozen(chance.choice(pids)):
                outage()

        def restart(server):
            server.kill()
            outage()
            server.start()

        def restart_engine():
            with load.without("mortal", drain=False):
                self._last_words += self.engines["mortal"].log
                self.engines["mortal"].kill()
                self.engines["mortal"] = serve(self._settings["mortal"])

        return {
            "kill the master": lambda: restart(self.master),
            "freeze the master": lambda: freeze(self.master.process.pid),
            "kill the storage node": lambda: restart(self.storage),
            "freeze the storage node": lambda: freeze(self.storage.process.pid),
            "kill a node server": lambda: restart(self.nodes["mortal"]),
            "freeze a node server": lambda: freeze(*(node.pid for node in self.nodes.values())),
            "kill an engine": restart_engine,
            "freeze an engine": lambda: freeze(*(engine.pid for engine in self.engines.values())),
        }

    def outstanding(self):
        """What is held, by whom. Once the load has ended, that must come to nothing."""
        held = {f"blocks of engine {n}": e.metric("vllm:kvpool_held_blocks") for n, e in self.engines.items()}
        for name, node in self.nodes.items():
            status = node.status()
            held |= {f"{what} bytes of node server {name}": status[what] for what in ("leased", "reserved")}
        return {what: amount for what, amount in held.items() if amount}

    def logs(self):
        logs = {f"engine {name}": engine.log for name, engine in self.engines.items()}
        logs["killed engines"] = self._last_words
        return logs | {f"node server {name}": node.log.read_text() for name, node in self.nodes.items()}
