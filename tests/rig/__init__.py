"""vLLM's real scheduler and real connectors over CPU tensors, at any parallel layout, in one process.

    with Engine(Setup("window", tp=8, blocks=256), pool(backend="disk", disk={"path": path})) as engine:
        engine.generate(prompt(200))         # Steps until the request and its saves have ended.
        engine.forget()                      # Empties the engine's own prefix cache.
        assert engine.generate(prompt(200)).external == 192

`Setup` names a cache family and a layout, and vLLM's planner and view builders make the caches. Each rank has
its own worker connector, driven by vLLM's `ActiveKVConnector`; metadata is pickled both ways and merged by
`KVOutputAggregator`. The ranks take their turns on the caller's thread, and a connector's own threads and
store are real. In place of `pool(...)`, any `--kv-transfer-config` works as a dict, and so does None.

A stand-in model fills each page with words derived from weights, token prefix, layer and head, and raises
`WrongBytes` if a page that it attends to holds any others. With `model=False` no page is touched.
`add`, `step` and `abort` drive an engine by hand.
"""

from tests.rig.engine import Engine, Result, pool, prompt
from tests.rig.model import WrongBytes
from tests.rig.setups import Setup

__all__ = ["Engine", "Result", "Setup", "WrongBytes", "pool", "prompt"]
