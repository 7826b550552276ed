"""The node server and then each engine restart under load. No request fails, and no prefix is lost."""

import itertools

import pytest

from tests.soak.cluster import serve
from tests.soak.load import Load
from tests.support.harness import wait_until
from tests.support.node_server import node_server
from tests.support.process import tracebacks

pytestmark = pytest.mark.engine


def test_a_rolling_restart_fails_no_request_and_loses_no_prefix(tmp_path):
    local = {"tiers": ["disk"], "tier_wait": 30, "flush_timeout": 100}
    with node_server(local=local, disk={"path": str(tmp_path)}, timeout=30) as node:
        engines = {name: serve(node.settings, wait=False) for name in ("one", "other")}
        started, salts = list(engines.values()), itertools.count()

        def keeps_answering(load, names):
            goal = {name: load.answered[name] + 2 for name in names}
            wait_until(lambda: load.problems or all(load.answered[n] >= goal[n] for n in names), "answers")
            assert load.problems == []

        def saved_by(load, name):
            """A salt under which this engine alone has computed the first prompt."""
            salt = f"kept-{next(salts)}"
            assert load.ask(name, 0, salt) == 0
            return salt

        def shares(load, writer, reader):
            return load.ask(reader, 0, saved_by(load, writer)) == 128

        try:
            for engine in started:
                engine.ready()
            with Load(engines, rate=8, families=2, clients=4) as load:
                keeps_answering(load, engines)
                with load.without("one", drain=True):
                    before_all = saved_by(load, "one")
                    engines["one"].forget()
                node.stop()
                keeps_answering(load, engines)
                node.start()
                for pair in itertools.permutations(engines):
                    wait_until(lambda pair=pair: shares(load, *pair), "hits on the new node server")

                for name in list(engines):
                    with load.without(name, drain=True):
                        last = saved_by(load, name)
                        engines[name].close()
                        started.append(serve(node.settings))
                        engines[name] = started[-1]
                        keeps_answering(load, engines.keys() - {name})
                    assert (load.ask(name, 0, before_all), load.ask(name, 0, last)) == (128, 128)
                    keeps_answering(load, engines)
        finally:
            for engine in started:
                engine.kill()
    assert (load.problems, load.interrupted) == ([], 0)
    assert [text for engine in started for text in tracebacks(engine.log)] == []
